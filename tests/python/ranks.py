"""Runs longtune on several processes. As a program, it is one rank of `run_all`."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import longtune

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def torchrun(ranks):
    """The words that start so many ranks on this host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [*TORCHRUN, f"--nproc_per_node={ranks}", f"--master_port={port}"]


def run_all(ranks, folder, jobs):
    """Runs the jobs (options, and a `command` if not sft) in one launch: ranks start slowly."""
    path = folder / "jobs.json"
    path.write_text(json.dumps(list(jobs), default=str))
    done = subprocess.run([*torchrun(ranks), __file__, path], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()


def _read_about(process, name):
    """Nothing for a process or a thread that has gone meanwhile."""
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:
        return b""


def descendants(process):
    threads = []
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{process}/task")
    lists = (_read_about(process, f"task/{thread}/children") for thread in threads)
    found = [int(child) for children in lists for child in children.split()]
    return found + [deeper for child in found for deeper in descendants(child)]


def is_running(process):
    """Its files stay open until the last of its threads has gone."""
    try:
        states = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/stat")]
    except OSError:  # A thread is leaving.
        return Path(f"/proc/{process}").exists()
    return any(state.rpartition(")")[2].split()[0] != "Z" for state in states)


def rank_of(process):
    variables = _read_about(process, "environ").split(b"\0")
    return next((int(each[5:]) for each in variables if each.startswith(b"RANK=")), None)


def listening_addresses(process):
    """In hexadecimal, as the kernel lists them."""
    sockets = set()
    for descriptor in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [Path(f"/proc/{process}/net/{name}") for name in ("tcp", "tcp6")]
    lines = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return {f[1].split(":")[0] for f in lines if f[3] == "0A" and f"socket:[{f[9]}]" in sockets}


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"it did not happen in {seconds} s"
        time.sleep(0.05)


def signal_until_it_ends(process, number, seconds):
    def has_ended():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
        return not is_running(process)

    wait_until(has_ended, seconds)


class TwoHosts:
    """Two network namespaces with a cable between them."""

    FIRST = "10.77.0.1"

    def __init__(self):
        self.names = [f"longtune-{os.getpid()}-{host}" for host in range(2)]

    def connect(self):
        """False where this process may not make namespaces."""
        if not shutil.which("ip") or self._ip(f"netns add {self.names[0]}", check=False):
            return False
        first, second = self.names
        self._ip(f"netns add {second}")
        self._ip(f"-n {first} link add cable type veth peer name cable netns {second}")
        for host, name in enumerate(self.names):
            self._ip(f"-n {name} address add 10.77.0.{host + 1}/24 dev cable")
            self._ip(f"-n {name} link set cable up")
            self._ip(f"-n {name} link set lo up")
        return True

    def torchrun(self, host, ranks):
        place = ["--nnodes=2", f"--node_rank={host}", f"--master_addr={self.FIRST}"]
        inside = ["ip", "netns", "exec", self.names[host]]
        return [*inside, *TORCHRUN, f"--nproc_per_node={ranks}", *place]

    def cut(self):
        self._ip(f"-n {self.names[1]} link set cable down")

    def remove(self):
        for name in self.names:
            self._ip(f"netns delete {name}", check=False)

    @staticmethod
    def _ip(words, check=True):
        return subprocess.run(["ip", *words.split()], capture_output=True, check=check).returncode


if __name__ == "__main__":
    for options in json.loads(Path(sys.argv[1]).read_text()):
        getattr(longtune, options.pop("command", "sft"))(**options)
