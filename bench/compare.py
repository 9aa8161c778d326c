"""Times training in longtune against the fastest peer, in turn, on the same data and threads.

The model has SmolLM2-135M's shape, in float32. Each turn is a new process, which warms up with one
step. Every peer has an allocator that keeps freed pages. Each takes a turn in the first round, and
the fastest goes on. The flattened one is Transformers with the batch as one row.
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
from dataclasses import replace
from pathlib import Path
from typing import Any

import workload
from cases import Case, Turn, fits, longtunes_turn
from workload import KEEP_FREED_PAGES, KIB, MIB, positive

AGAINST_PEERS = {
    "lora": Case("LoRA, 2,048 tokens", 2048),
    "full": Case("Full, 2,048 tokens", 2048, lora=False),
    "long": Case("LoRA, 8,192 tokens, in half the peer's memory", 8192, peer_checkpoints=True),
    "chat": Case("Chat rows, batch 8"),
    "dpo": Case("DPO on chat rows, batch 8", command="dpo"),
}
OTHER_CASES = ["kernels", "ranks", "offload", "planner", "start"]
PEERS = [name + how for name in ("transformers", "flattened", "trl") for how in ("", "-compiled")]
ROOT = Path(__file__).parents[1]
KERNEL_BENCH = ROOT / "build/release/kernel_bench"
INTERPRETER_BYTES = 64 * MIB

Options = dict[str, Any]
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
    said = subprocess.check_output([KERNEL_BENCH, str(threads), "1", "none"])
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

    def run(self, name: str) -> None:
        if name in AGAINST_PEERS:
            self._against_peers(AGAINST_PEERS[name])
        else:
            getattr(self, name)()

    def kernels(self) -> None:
        print(flush=True)
        subprocess.run([KERNEL_BENCH, str(self._options.threads)], check=True)

    def ranks(self) -> None:
        """Both keep only each layer's input. Their attention differs in length."""
        case = Case("Two ranks: one sample of 8,192 tokens, against two of 4,096", 8192, ranks=2)
        ours = self._ours(case, devices=2, threads=1, layout={"context": 2, "keep": "input"})
        theirs = {"FSDP2": self._peer("fsdp", Case("", 4096, peer_checkpoints=True))}
        self._compare(case, "longtune", lambda _: ours, theirs)

    def offload(self) -> None:
        for name in ("lora", "full"):
            case = AGAINST_PEERS[name]
            self._layout_against(
                replace(case, title=f"{case.title}, with everything on the host"),
                ("on the host", {"layout": {"homes": "host"}}),
                {"on the device": {"offload": "none"}},
            )

    def planner(self) -> None:
        """The budget is too small to keep everything on the device, so each choice has a price."""
        budget = {"device_memory": "1GiB"}
        homes = [{"homes": "device"}, {"homes": {"activations": "host"}}]
        layouts = [
            {"keep": keep, "tile_tokens": tile} | home
            for keep, home in zip(("attention", "all"), homes, strict=True)
            for tile in (256, 512, 1024, 2048)
        ]
        self._layout_against(
            Case("LoRA, 2,048 tokens in 1 GiB: the planner's layout against the best tried", 2048),
            ("planned", budget),
            {json.dumps(layout): budget | {"layout": layout} for layout in layouts},
        )

    def start(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _, *cached = (seconds_to_start(Path(folder)) for _ in range(1 + self._options.rounds))
        print(f"\nA whole run less its one step, tokens cached: {statistics.median(cached):.1f} s")

    def _against_peers(self, case: Case) -> None:
        def ours(peers_turns: list[Turn]) -> Runner:
            if not case.peer_checkpoints:
                return self._ours(case)
            half = min(turn.peak_bytes for turn in peers_turns) // 2
            return self._ours(case, device_memory=half - INTERPRETER_BYTES, offload="none")

        names = [name for name in self._options.peers if not (case.length and "flat" in name)]
        self._compare(case, "longtune", ours, {name: self._peer(name, case) for name in names})

    def _layout_against(
        self, case: Case, ours: tuple[str, Options], others: Mapping[str, Options]
    ) -> None:
        name, options = ours
        fitting = {
            other: self._ours(case, **settings)
            for other, settings in others.items()
            if fits(self._model, case, **settings)
        }
        self._compare(case, name, lambda _: self._ours(case, **options), fitting)

    def _ours(self, case: Case, **options: Any) -> Runner:
        settings = {"threads": self._options.threads} | options
        turn = functools.partial(longtunes_turn, self._model, case, self._options.steps, **settings)
        return lambda: workload.in_fresh_process(turn)

    def _peer(self, name: str, case: Case) -> Runner:
        job = self._model, case, self._options.steps
        turn = functools.partial(peers_turn, name, self._options.threads, *job)
        return lambda: workload.in_fresh_process(turn, KEEP_FREED_PAGES)

    def _compare(
        self,
        case: Case,
        ours: str,
        our_runner: Callable[[list[Turn]], Runner],
        others: Mapping[str, Runner],
    ) -> None:
        """`our_runner` gets the others' first turns. Who goes first then alternates."""
        print(f"\n{case.title}", flush=True)
        tried = {}
        for name, runner in others.items():
            turn = tried[name] = runner()
            speed = case.tokens(self._model) / turn.seconds
            print(f"  {name}: {speed:.1f} tokens/s, {turn.peak_bytes / MIB:,.0f} MiB", flush=True)
        other = min(tried, key=lambda name: tried[name].seconds)
        runners = {ours: our_runner(list(tried.values())), other: others[other]}
        turns = {ours: [runners[ours]()], other: [tried[other]]}
        peaks = [peak_flops(self._options.threads)]
        for number in range(1, self._options.rounds):
            for name in (ours, other) if number % 2 else (other, ours):
                turns[name].append(runners[name]())
            peaks.append(peak_flops(self._options.threads))
        for name, some in turns.items():
            print(f"  median of {name}: {self._summary(case, some, statistics.median(peaks))}")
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
    everything = [*AGAINST_PEERS, *OTHER_CASES]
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
    if not KERNEL_BENCH.exists():
        parser.error(f"{KERNEL_BENCH} is missing. scripts/test builds it.")
    shape = workload.SMOLLM2_135M | {"num_hidden_layers": options.layers}
    with workload.random_model(shape) as model:
        for name in options.cases:
            Bench(model, options).run(name)


if __name__ == "__main__":
    main()
