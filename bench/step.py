"""Times the same training step in longtune, and in Transformers with PEFT at their best.

The model has SmolLM2-135M's shape, in float32. A step is forward, backward, clipping and AdamW on
one sample. The two take turns, each in a new process, and each warms up with one step.
"""

import argparse
import functools
import resource
import statistics
from dataclasses import dataclass

import workload
from workload import KEEP_FREED_PAGES, positive


@dataclass
class Measurement:
    tokens_per_second: float
    peak_bytes: int


def measured(step_seconds: list[float], length: int) -> Measurement:
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * workload.KIB
    return Measurement(workload.tokens_per_second(length, step_seconds), peak_bytes)


def time_longtune(model: workload.Model, options: argparse.Namespace) -> Measurement:
    result = workload.train_with_longtune(
        model, options.length, 1 + options.steps, use_peft=not options.full, threads=options.threads
    )
    return measured([line["seconds"] for line in result["metrics"]], options.length)


def time_transformers(model: workload.Model, options: argparse.Namespace) -> Measurement:
    import torch

    from peer import Peer

    torch.set_num_threads(options.threads)
    peer = Peer(model, options.length, lora=not options.full)
    return measured([peer.step() for _ in range(1 + options.steps)], options.length)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--length", type=positive, default=2048, help="tokens in the sample")
    parser.add_argument("--full", action="store_true", help="train all weights, without LoRA")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each takes")
    parser.add_argument("--steps", type=positive, default=2, help="timed steps in a turn")
    parser.add_argument(
        "--threads", type=positive, default=workload.usable_threads(), help="for both"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    method = "full fine-tuning" if options.full else "LoRA on q and v"
    print(f"{options.length:,} tokens, float32, {method}, {options.threads} threads")
    peers = {"longtune": (time_longtune, {}), "Transformers": (time_transformers, KEEP_FREED_PAGES)}
    results: dict[str, list[Measurement]] = {name: [] for name in peers}
    with workload.random_model() as model:
        for number in range(1, options.rounds + 1):
            # Who goes first alternates, so that a drifting machine favours neither.
            for name in list(peers)[:: 1 if number % 2 else -1]:
                function, environment = peers[name]
                turn = workload.in_fresh_process(
                    functools.partial(function, model, options), environment
                )
                results[name].append(turn)
                print(f"Round {number}: {name} {turn.tokens_per_second:.1f} tokens/s", flush=True)

    print(f"\n{'':14}{'median tokens/s':>16}{'peak MiB':>10}")
    for name, turns in results.items():
        speed = statistics.median(turn.tokens_per_second for turn in turns)
        peak = max(turn.peak_bytes for turn in turns)
        print(f"{name:14}{speed:16.1f}{peak / workload.MIB:10,.0f}")
    ratios = [
        ours.tokens_per_second / theirs.tokens_per_second
        for ours, theirs in zip(*results.values(), strict=True)
    ]
    print(
        f"longtune is {statistics.median(ratios):.2f} times as fast "
        f"(the median of the rounds, which gave {min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
