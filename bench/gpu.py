"""Holds longtune's memory and speed on a GPU to their targets, beside Transformers with PEFT.

The model has Llama-3.2-1B's shape, in bfloat16, with LoRA on q and v. Each run is a new process,
and nothing else may use the card meanwhile. The exit code is 1 if a target is missed.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import workload
from card import Card, first_gpu
from workload import GIB, Model, Result

STEPS_AT_LENGTH = {8192: 9, 32768: 4, 131072: 2}
LONG = {500_000: 1}
TARGET_LENGTH = min(STEPS_AT_LENGTH)
TARGET_RATIO = 1.3
# The fastest first.
PEER_SETTINGS = {
    "Transformers": {},
    "Transformers with gradient checkpointing": {"checkpointing": True},
    "The same with a chunked loss": {"checkpointing": True, "chunked_loss": True},
}


@dataclass
class OurRun:
    tokens_per_second: float
    arena_bytes: int
    reserve_bytes: int
    taken_bytes: int

    @property
    def kept_to_plan(self) -> bool:
        """Less than the arena would mean that another card was watched."""
        return 0 <= self.taken_bytes - self.arena_bytes <= self.reserve_bytes


@dataclass
class PeerRun:
    tokens_per_second: float
    attention_kernels: list[str]


def attempt(name: str, function: Callable[[], Result]) -> Result | None:
    """After a failure, the other runs still have something to tell."""
    try:
        return workload.in_fresh_process(function)
    except Exception as error:
        cause = "out of memory" if isinstance(error, MemoryError) else repr(error)
        print(f"  {name} failed: {cause}")
        return None


def run_longtune(model: Model, card: Card, length: int, steps: int) -> OurRun | None:
    train = functools.partial(workload.train_with_longtune, model, length, steps, use_peft=True)
    with card.watching() as free_bytes:
        result = attempt("longtune", train)
    if result is None:
        return None
    plan = result["plan"]
    run = OurRun(
        workload.tokens_per_second(length, [line["seconds"] for line in result["metrics"]]),
        plan["device"]["arena_bytes"],
        plan["device"]["reserve_bytes"],
        max(free_bytes) - min(free_bytes),
    )
    print(
        f"  longtune: {run.tokens_per_second:,.0f} tokens/s, with {plan['layout']}\n"
        f"  Planned: an arena of {run.arena_bytes / GIB:.2f} GiB and a reserve of "
        f"{run.reserve_bytes / GIB:.2f} GiB. Measured: {run.taken_bytes / GIB:.2f} GiB, which is "
        f"{(run.taken_bytes - run.arena_bytes) / GIB:.2f} GiB beyond the arena."
    )
    return run


def time_peer(model: Model, length: int, steps: int, setting: str) -> PeerRun:
    import torch

    from peer import Peer

    try:
        peer = Peer(model, length, lora=True, **PEER_SETTINGS[setting])
        speed = workload.tokens_per_second(length, [peer.step() for _ in range(steps)])
        return PeerRun(speed, peer.attention_kernels())
    except torch.OutOfMemoryError:
        raise MemoryError from None


def run_peer(model: Model, length: int, steps: int, settings: list[str]) -> PeerRun | None:
    """Drops from `settings` those that fail, since they would at a greater length too."""
    for name in settings.copy():
        if run := attempt(name, functools.partial(time_peer, model, length, steps, name)):
            print(f"  {name}: {run.tokens_per_second:,.0f} tokens/s")
            print(f"  Its attention: {', '.join(run.attention_kernels) or 'not recognized'}")
            return run
        settings.remove(name)
    return None


def check(model: Model, card: Card, *, long: bool) -> dict[str, bool]:
    """Whether each target is met."""
    runs, ratios, settings = [], {}, list(PEER_SETTINGS)
    for length, steps in (LONG if long else STEPS_AT_LENGTH).items():
        print(f"{length:,} tokens")
        runs.append(ours := run_longtune(model, card, length, steps))
        if not long and (theirs := run_peer(model, length, steps, settings)) and ours:
            ratios[length] = ours.tokens_per_second / theirs.tokens_per_second
            print(f"  longtune is {ratios[length]:.2f} times as fast.")
    verdicts = {
        "Every run finishes, never out of memory": all(runs),
        "The reserve is never exceeded": all(run and run.kept_to_plan for run in runs),
    }
    if not long:
        target = f"{TARGET_RATIO} times the peer's speed at {TARGET_LENGTH:,} tokens"
        verdicts[target] = ratios.get(TARGET_LENGTH, 0) >= TARGET_RATIO
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help=f"one step of {max(LONG):,} tokens")
    options = parser.parse_args()
    name, uuid = workload.in_fresh_process(first_gpu)
    print(f"{name}: Llama-3.2-1B's shape, bfloat16, LoRA on q and v")
    with workload.random_model(workload.LLAMA_3_2_1B, "cuda", "bfloat16") as model:
        verdicts = check(model, Card(uuid), long=options.long)
    for target, met in verdicts.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
