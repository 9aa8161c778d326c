"""As a program: kills runs at seeded points, and has each resume to its end.

Ranks are forked from here, since starting PyTorch would take most of the time.
"""

import json
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import longtune


def start(ranks, options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    processes = []
    for rank in range(ranks):
        if process := os.fork():
            processes.append(process)
            continue
        os.environ |= place | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        try:
            longtune.sft(**options, resume_from_checkpoint="auto")
        except BaseException as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)
    return processes


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)
    return time.monotonic()


def finish(processes):
    assert not any(os.waitpid(process, 0)[1] for process in processes)


def main(ranks, points, folder, options):
    if ranks > 1:
        import torch.distributed  # noqa: F401

    def claimed(name):
        processes = start(ranks, options | {"output_dir": folder / name})
        return processes, wait_for((folder / name).exists)

    processes, began = claimed("unbroken")
    seconds = wait_for((folder / "unbroken" / "run.json").exists) - began
    finish(processes)
    generator, in_a_save = random.Random(0), 0
    for point in range(points):
        processes, _ = claimed(str(point))
        time.sleep(generator.uniform(0, seconds))
        for process in processes:
            os.kill(process, signal.SIGKILL)
        for process in processes:
            os.waitpid(process, 0)
        in_a_save += any((folder / str(point)).glob(".partial-*"))
        finish(start(ranks, options | {"output_dir": folder / str(point)}))
    (folder / "in_a_save").write_text(str(in_a_save))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]))
