"""Times training in longtune against the fastest peer, in turn, on the same data and threads.

The model has SmolLM2-135M's shape, in float32. Each turn is a new process, which warms up with one
step. Every peer has an allocator that keeps freed pages. Each takes a turn in the first round, and
the fastest goes on.
"""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import workload
from cases import Case, Turn, longtunes_turn
from workload import KEEP_FREED_PAGES, KIB, MIB, positive

AGAINST_PEERS = {
    "lora": Case("LoRA, 2,048 tokens", 2048),
    "full": Case("Full, 2,048 tokens", 2048, lora=False),
    "long": Case("LoRA, 8,192 tokens, in half the peer's memory", 8192, peer_checkpoints=True),
    "chat": Case("Chat rows, batch 8"),
    "dpo": Case("DPO on chat rows, batch 8", command="dpo"),
}
AGAINST_ITSELF = ["ranks", "offload", "planner", "start"]
PEERS = ["transformers", "transformers-compiled", "trl", "trl-compiled"]
KERNEL_BENCH = Path(__file__).parents[1] / "build" / "release" / "kernel_bench"
INTERPRETER_BYTES = 64 * MIB

Runner = Callable[[], Turn]


def peers_turn(name: str, threads: int, *job: Any) -> Turn:
    import torch

    import rivals

    torch.set_num_threads(threads)
    library, _, compiled = name.partition("-")
    options = {} if library == "fsdp" else {"compiles": bool(compiled)}
    turn: Turn = getattr(rivals, f"{library}_turn")(*job, **options)
    return turn


class Bench:
    def __init__(self, model: workload.Model, options: argparse.Namespace) -> None:
        self._model, self._options = model, options
        said = subprocess.check_output(
            [KERNEL_BENCH, str(options.threads), "1", "nothing"], text=True
        )
        self._peak = 1e9 * float(re.findall(r"peak (\d+)", said)[0])
        print(f"{options.threads} threads, with a peak of {self._peak / 1e9:.0f} GFLOP/s")

    def against_peers(self, case: Case) -> None:
        peers = {name: self._peer(name, case) for name in self._options.peers}
        name, first = self._fastest(peers, case)
        half = {"device_memory": first.peak_bytes // 2 - INTERPRETER_BYTES}
        ours = self._ours(case, **half if case.peer_checkpoints else {})
        self._compare(case, {"longtune": ours, name: peers[name]}, first)

    def ranks(self) -> None:
        case = Case("Two ranks: one sample of 8,192 tokens, against two of 4,096", 8192)
        print(f"\n{case.title}", flush=True)
        theirs = self._peer("fsdp", Case("", 4096, peer_checkpoints=True))
        first = theirs()
        ours = self._ours(
            case, devices=2, context_parallel=2, threads=1, layout={"keep": "attention"}
        )
        self._compare(case, {"longtune": ours, "FSDP2": theirs}, first)

    def offload(self) -> None:
        case = Case("LoRA, 2,048 tokens, everything on the host", 2048)
        _, first = self._fastest(
            {"on the device": (here := self._ours(case, offload="none"))}, case
        )
        self._compare(
            case,
            {"on the host": self._ours(case, layout={"homes": "host"}), "on the device": here},
            first,
        )

    def planner(self) -> None:
        case = Case("LoRA, 2,048 tokens, the planner's layout against the best one tried", 2048)
        layouts = [
            {"tile_tokens": tile, "keep": keep}
            for tile in (256, 512, 2048)
            for keep in ("all", "attention")
        ]
        tried = {json.dumps(layout): self._ours(case, layout=layout) for layout in layouts}
        name, first = self._fastest(tried, case)
        self._compare(case, {"planned": self._ours(case), name: tried[name]}, first)

    def start(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(__file__).parents[1] / "examples" / "chat.jsonl"
            words = [
                sys.executable,
                "-m",
                "longtune",
                "sft",
                f"--dataset_name={data}",
                "--use_peft",
            ]
            words += ["--model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct", "--max_steps=1"]
            words += [f"--output_dir={folder}", "--overwrite_output_dir", "--save_strategy=no"]
            seconds = []
            for _ in range(1 + self._options.rounds):
                began = time.perf_counter()
                subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
                step = json.loads(Path(folder, "metrics.jsonl").read_text())["seconds"]
                seconds.append(time.perf_counter() - began - step)
        print(
            f"\nA whole run less its one step, tokens cached: {statistics.median(seconds[1:]):.1f} s"
        )

    def _ours(self, case: Case, **options: Any) -> Runner:
        settings = {"threads": self._options.threads} | options
        turn = functools.partial(longtunes_turn, self._model, case, self._options.steps, **settings)
        return lambda: workload.in_fresh_process(turn)

    def _peer(self, name: str, case: Case) -> Runner:
        turn = functools.partial(
            peers_turn, name, self._options.threads, self._model, case, self._options.steps
        )
        return lambda: workload.in_fresh_process(turn, KEEP_FREED_PAGES)

    def _fastest(self, runners: Mapping[str, Runner], case: Case) -> tuple[str, Turn]:
        print(f"\n{case.title}", flush=True)
        turns = {}
        for name, runner in runners.items():
            turns[name] = runner()
            print(
                f"  tried {name}: {case.tokens(self._model) / turns[name].seconds:.1f} tokens/s",
                flush=True,
            )
        return min(turns.items(), key=lambda item: item[1].seconds)

    def _compare(self, case: Case, runners: Mapping[str, Runner], others_first: Turn) -> None:
        """The second of the two has had its first turn. Who goes first then alternates."""
        ours, other = runners
        turns = {ours: [runners[ours]()], other: [others_first]}
        for number in range(1, self._options.rounds):
            for name in (ours, other) if number % 2 else (other, ours):
                turns[name].append(runners[name]())
        tokens = case.tokens(self._model)
        for name, some in turns.items():
            seconds = statistics.median(turn.seconds for turn in some)
            peak = max(turn.peak_bytes for turn in some)
            share = f"{case.operations(self._model) / seconds / self._peak:.0%} of peak, " * (
                name != "FSDP2"
            )
            print(
                f"  {name}: {tokens / seconds:.1f} tokens/s, {share}{peak / MIB:,.0f} MiB a process ({peak / KIB / tokens:,.0f} KiB a token)"
            )
        ratios = [b.seconds / a.seconds for a, b in zip(turns[ours], turns[other], strict=True)]
        print(
            f"  ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def main() -> None:
    everything = [*AGAINST_PEERS, *AGAINST_ITSELF]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=everything, default=everything, help="to run")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="to try")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each takes")
    parser.add_argument("--steps", type=positive, default=2, help="timed steps in a turn")
    parser.add_argument("--layers", type=positive, default=30, help="fewer, for a quick look")
    parser.add_argument(
        "--threads", type=positive, default=workload.usable_threads(), help="for all"
    )
    options = parser.parse_args()
    with workload.random_model(
        workload.SMOLLM2_135M | {"num_hidden_layers": options.layers}
    ) as model:
        bench = Bench(model, options)
        for name in options.cases:
            bench.against_peers(AGAINST_PEERS[name]) if name in AGAINST_PEERS else getattr(
                bench, name
            )()


if __name__ == "__main__":
    main()
