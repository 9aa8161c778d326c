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
ROOT = Path(__file__).parents[1]
INTERPRETER_BYTES = 64 * MIB

Runner = Callable[[], Turn]


def peers_turn(name: str, threads: int, *job: Any) -> Turn:
    import torch

    import peer_turns

    torch.set_num_threads(threads)
    library, _, compiled = name.partition("-")
    options = {} if library == "fsdp" else {"compiles": bool(compiled)}
    turn: Turn = getattr(peer_turns, f"{library}_turn")(*job, **options)
    return turn


def peak_flops(threads: int) -> float:
    said = subprocess.check_output([ROOT / "build/release/kernel_bench", str(threads), "1", "none"])
    return 1e9 * float(re.findall(rb"peak (\d+)", said)[0])


def seconds_to_start(output: Path) -> float:
    """Of the README's command with one step, less that step."""
    words = [sys.executable, "-m", "longtune", "sft", "--use_peft", "--max_steps=1"]
    words += ["--model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct", "--overwrite_output_dir"]
    words += [f"--dataset_name={ROOT}/examples/chat.jsonl", f"--output_dir={output}"]
    began = time.perf_counter()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - began
    return seconds - float(json.loads((output / "metrics.jsonl").read_text())["seconds"])


class Bench:
    def __init__(self, model: workload.Model, options: argparse.Namespace) -> None:
        self._model, self._options = model, options

    def against_peers(self, case: Case) -> None:
        peers = {name: self._peer(name, case) for name in self._options.peers}
        name, first = self._fastest(peers, case)
        half = {"device_memory": first.peak_bytes // 2 - INTERPRETER_BYTES, "offload": "none"}
        ours = self._ours(case, **half if case.peer_checkpoints else {})
        self._compare(case, {"longtune": ours, name: peers[name]}, first)

    def ranks(self) -> None:
        """Both compute each layer's row-wise work twice. Their attention differs in length."""
        case = Case("Two ranks: one sample of 8,192 tokens, against two of 4,096", 8192, ranks=2)
        theirs = {"FSDP2": self._peer("fsdp", Case("", 4096, peer_checkpoints=True))}
        _, first = self._fastest(theirs, case)
        ours = self._ours(case, devices=2, threads=1, layout={"context": 2, "keep": "attention"})
        self._compare(case, {"longtune": ours} | theirs, first)

    def offload(self) -> None:
        case = Case("LoRA, 2,048 tokens, everything on the host", 2048)
        here = {"on the device": self._ours(case, offload="none")}
        _, first = self._fastest(here, case)
        away = {"on the host": self._ours(case, layout={"homes": "host"})}
        self._compare(case, away | here, first)

    def planner(self) -> None:
        case = Case("LoRA, 2,048 tokens, the planner's layout against the best one tried", 2048)
        layouts = [{"tile_tokens": tile, "keep": "all"} for tile in (128, 256, 512, 1024, 2048)]
        layouts += [{"keep": "attention"}, {"keep": "input"}]
        tried = {json.dumps(layout): self._ours(case, layout=layout) for layout in layouts}
        name, first = self._fastest(tried, case)
        self._compare(case, {"planned": self._ours(case), name: tried[name]}, first)

    def start(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _, *cached = (seconds_to_start(Path(folder)) for _ in range(1 + self._options.rounds))
        print(f"\nA whole run less its one step, tokens cached: {statistics.median(cached):.1f} s")

    def _ours(self, case: Case, **options: Any) -> Runner:
        settings = {"threads": self._options.threads} | options
        turn = functools.partial(longtunes_turn, self._model, case, self._options.steps, **settings)
        return lambda: workload.in_fresh_process(turn)

    def _peer(self, name: str, case: Case) -> Runner:
        job = self._model, case, self._options.steps
        turn = functools.partial(peers_turn, name, self._options.threads, *job)
        return lambda: workload.in_fresh_process(turn, KEEP_FREED_PAGES)

    def _fastest(self, runners: Mapping[str, Runner], case: Case) -> tuple[str, Turn]:
        print(f"\n{case.title}", flush=True)
        turns = {}
        for name, runner in runners.items():
            turns[name] = runner()
            speed = case.tokens(self._model) / turns[name].seconds
            print(f"  tried {name}: {speed:.1f} tokens/s", flush=True)
        return min(turns.items(), key=lambda item: item[1].seconds)

    def _compare(self, case: Case, runners: Mapping[str, Runner], others_first: Turn) -> None:
        """The second of the two has had its first turn. Who goes first then alternates."""
        ours, other = runners
        turns = {ours: [runners[ours]()], other: [others_first]}
        peaks = [peak_flops(self._options.threads)]
        for number in range(1, self._options.rounds):
            for name in (ours, other) if number % 2 else (other, ours):
                turns[name].append(runners[name]())
            peaks.append(peak_flops(self._options.threads))
        for name, some in turns.items():
            print(f"  {name}: {self._summary(case, some, statistics.median(peaks))}")
        ratios = [b.seconds / a.seconds for a, b in zip(turns[ours], turns[other], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  ratio {statistics.median(ratios):.2f} ({spread})", flush=True)

    def _summary(self, case: Case, turns: list[Turn], peak: float) -> str:
        tokens = case.tokens(self._model)
        seconds = statistics.median(turn.seconds for turn in turns)
        memory = case.ranks * max(turn.peak_bytes for turn in turns)
        share = case.operations(self._model) / seconds / peak
        return (
            f"{tokens / seconds:.1f} tokens/s, "
            + (f"{share:.0%} of {peak / 1e9:.0f} GFLOP/s, " if case.ranks == 1 else "")
            + f"{memory / MIB:,.0f} MiB ({memory / KIB / tokens:,.0f} KiB a token)"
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
