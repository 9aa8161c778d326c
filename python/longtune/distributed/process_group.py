"""A rank's place in a run on several devices, and its process group in PyTorch's c10d."""

import datetime
import functools
import ipaddress
import itertools
import os
import socket
from typing import Any, NamedTuple

from longtune.errors import InputError, MachineError

LOOPBACK = "127.0.0.1"
# A step may take days. Whether the others are alive is for the engine's watch to say.
_PATIENCE = datetime.timedelta(days=20)
_TIME_TO_GATHER = datetime.timedelta(minutes=10)
_runs = itertools.count()
_abandoned: list[object] = []


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1
    local_number: int = 0
    local_ranks: int = 1


def own_rank() -> Rank:
    """As torchrun, or our own launcher, has set it."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Rank()
    try:
        return Rank(*(int(os.environ[name]) for name in names))
    except (KeyError, ValueError):
        raise InputError(
            f"WORLD_SIZE is set, but not all of {', '.join(names)} are numbers. Start the ranks "
            "with torchrun, or unset it and give --devices."
        ) from None


def distributed() -> Any:
    """c10d would follow a lost connection with pages of stack traces."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch.distributed

    return torch.distributed


def store_of_run(store: Any, run: int) -> Any:
    """torchrun's store keeps its keys over a restart, and a program may make several runs."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed().PrefixStore(f"longtune/{restarts}/{run}", store)


@functools.cache
def _store() -> Any:
    try:
        return next(distributed().rendezvous("env://", timeout=_TIME_TO_GATHER))[0]
    except (RuntimeError, ValueError) as error:
        raise MachineError(f"The ranks cannot meet: {str(error).splitlines()[0]}") from None


def has_met() -> bool:
    """Whether this process has reached the other ranks' store."""
    return _store.cache_info().currsize > 0


class Group:
    """It is not PyTorch's default group, so a program may have one of its own."""

    def __init__(self, rank: Rank) -> None:
        run = next(_runs)
        self.name = f"longtune-{run}"
        self._rank = rank
        self._store = store_of_run(_store(), run)
        self._group = distributed().ProcessGroup(self._store, rank.number, rank.ranks)
        distributed().distributed_c10d._register_process_group(self.name, self._group)

    def connect(self, cuda: bool) -> None:
        dist = distributed()
        try:
            gloo = dist.ProcessGroupGloo._Options()
            gloo._devices = [self._gloo_device()]
            self._add("cpu", dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo, gloo)
            if cuda:
                if self._on_one_host():
                    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
                nccl = dist.ProcessGroupNCCL.Options()
                self._add("cuda", dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL, nccl)
        except (RuntimeError, OSError) as error:
            raise MachineError(
                f"Rank {self._rank.number} cannot connect to the others: "
                f"{str(error).splitlines()[0]}. GLOO_SOCKET_IFNAME names the interface to use."
            ) from None

    def close(self, *, orderly: bool) -> None:
        """Both ending a group and dropping it may wait for the other ranks."""
        distributed().distributed_c10d._unregister_process_group(self.name)
        if orderly:
            self._group.shutdown()
        else:
            _abandoned.append(self._group)

    def _add(self, device: str, kind: Any, make: Any, options: Any) -> None:
        import torch

        options._timeout = _PATIENCE
        store = distributed().PrefixStore(device, self._store)
        backend = make(store, self._rank.number, self._rank.ranks, options)
        self._group._register_backend(torch.device(device), kind, backend)

    def _on_one_host(self) -> bool:
        return self._rank.local_ranks == self._rank.ranks

    def _gloo_device(self) -> Any:
        create = distributed().ProcessGroupGloo.create_device
        if self._on_one_host():
            return create(hostname=LOOPBACK)
        if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            return create(interface=interfaces.split(",")[0])
        return create(hostname=self._address_towards_the_first_host())

    def _address_towards_the_first_host(self) -> str:
        family, _, _, _, first = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1)[0]
        if self._rank.number == self._rank.ranks - 1:
            self._store.set("first host", first[0])
        elif ipaddress.ip_address(first[0]).is_loopback:  # A host may know its own name so.
            return str(self._store.get("first host").decode())
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(first)  # This sends nothing, and only looks the route up.
            return str(probe.getsockname()[0])
