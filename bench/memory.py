"""Measures the memory that each further token takes, beside what the plan says.

The model has SmolLM2-135M's shape, in float32, with LoRA on q and v. Each length takes one step in
a new process.
"""

import argparse
import functools

import workload


def measure(model: workload.Model, length: int, keep: str) -> tuple[int, int]:
    """The bytes of the plan's arenas, and the process's peak."""
    step = functools.partial(
        workload.train_with_longtune, model, length, 1, use_peft=True, layout={"keep": keep}
    )
    result = workload.in_fresh_process(step)
    plan = result["plan"]
    planned = plan["device"]["arena_bytes"] + plan["host"]["arena_bytes"]
    peak = result["measured"][0]["process_peak_bytes"]
    print(
        f"{length:8,}{plan['layout']['tile_tokens']:8,}"
        f"{planned / workload.MIB:12,.1f}{peak / workload.MIB:14,.1f}",
        flush=True,
    )
    return planned, peak


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 8192], help="in tokens")
    parser.add_argument(
        "--keep", choices=["all", "attention", "input"], default="input", help="what layers keep"
    )
    options = parser.parse_args()
    short, long = options.lengths
    if not 2 <= short < long:
        parser.error("--lengths must rise, and start at 2 or more")

    print(f"{'tokens':>8}{'tile':>8}{'plan MiB':>12}{'process MiB':>14}")
    with workload.random_model() as model:
        before, after = (measure(model, length, options.keep) for length in (short, long))
    planned, taken = (
        (b - a) / (long - short) / workload.KIB for a, b in zip(before, after, strict=True)
    )
    print(
        f"Each further token takes {taken:.1f} KiB, and the plan says {planned:.1f} KiB "
        f"({taken / planned - 1:+.1%})."
    )


if __name__ == "__main__":
    main()
