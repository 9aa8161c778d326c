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
# A step may take days. Whether the others are alive is for the engine's watchdog to say.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=20)
_RENDEZVOUS_TIMEOUT = datetime.timedelta(minutes=10)
_runs = itertools.count()
_abandoned: list[object] = []


class Rank(NamedTuple):
    number: int = 0
    ranks: int = 1
    local_number: int = 0
    local_ranks: int = 1


def own_rank() -> Rank:
    """This process's rank, from the variables that torchrun or our own launcher has set."""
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
    """Imports torch.distributed, without the stack traces that follow a lost connection."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch.distributed

    return torch.distributed


def store_of_run(store: Any, run: int) -> Any:
    """The store under a prefix for this run, since keys outlive restarts and earlier runs."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed().PrefixStore(f"longtune/{restarts}/{run}", store)


@functools.cache
def _store() -> Any:
    try:
        return next(distributed().rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))[0]
    except (RuntimeError, ValueError) as error:
        raise MachineError(f"The ranks cannot meet: {str(error).splitlines()[0]}") from None


def has_joined() -> bool:
    """Whether this process has connected to the store that the ranks share."""
    return _store.cache_info().currsize > 0


class ProcessGroup:
    """One run's process group. It is not PyTorch's default group, which stays the user's."""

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
        """After an error the group is abandoned: ending or freeing it may wait for other ranks."""
        distributed().distributed_c10d._unregister_process_group(self.name)
        if orderly:
            self._group.shutdown()
        else:
            _abandoned.append(self._group)

    def _add(self, device: str, kind: Any, make: Any, options: Any) -> None:
        import torch

        options._timeout = _COLLECTIVE_TIMEOUT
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
        elif ipaddress.ip_address(first[0]).is_loopback:  # A host may resolve itself so.
            return str(self._store.get("first host").decode())
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(first)  # This sends nothing, and only looks the route up.
            return str(probe.getsockname()[0])
