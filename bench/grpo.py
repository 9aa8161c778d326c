"""Times a step of GRPO in longtune against TRL's, in turn: 8 completions of 128 tokens.

The model has SmolLM2-135M's shape and random weights, so its completions run to their limit. A step
is generating, the rewards, the forward and backward passes and the update. Each turn is a new
process, which warms up with one step. TRL is tried in each of its manners, with an allocator that
keeps freed pages and no gradient checkpointing, and the fastest goes on.
"""

import argparse
import contextlib
import functools
import io
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import workload
from cases import Turn
from workload import KEEP_FREED_PAGES, Model, positive

PROMPT_TOKENS = 48
SIZES = {"num_generations": 8, "max_completion_length": 128}
# What is compiled, and which key-value cache Transformers' generate uses.
MANNERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
    "compiled": {"compiles": True},
}


def even_ids(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [statistics.mean(token % 2 == 0 for token in ids) for ids in completion_ids]


def prompts(model: Model) -> list[dict[str, str]]:
    return [{"prompt": " ".join(map(str, model.sample(PROMPT_TOKENS)))}]


def write_tokenizer(model: Model) -> None:
    from peer_turns import numbers_tokenizer

    numbers_tokenizer(model.shape["vocab_size"]).save_pretrained(model.folder)


def longtunes_turn(model: Model, lora: bool, steps: int, threads: int) -> Turn:
    import longtune

    options = workload.longtune_options(model, 1 + steps) | SIZES
    options |= {"batch_size": SIZES["num_generations"], "threads": threads, "use_peft": lora}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        lines = longtune.grpo(
            train_dataset=prompts(model), reward_funcs=[even_ids], output_dir=folder, **options
        )["metrics"]
    if statistics.median(line["completions/clipped_ratio"] for line in lines[1:]) < 1:
        raise RuntimeError("Completions ended early, so the steps were too short.")
    return Turn.of([line["seconds"] for line in lines])


def trls_turn(model: Model, lora: bool, steps: int, threads: int, manner: str) -> Turn:
    import datasets
    import torch
    import transformers
    import trl

    from peer import Peer
    from peer_turns import timed_training, trl_settings

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    more = dict(MANNERS[manner])
    peer = Peer(model, 1, lora=lora)
    if more.pop("compiles", False):
        for layer in peer.layers:
            layer.compile()
        # TRL never compiles generation, where each layer would need graphs of its own.
        network: Any = peer.network
        network.generate = torch.compiler.set_stance("force_eager")(network.generate)
    with tempfile.TemporaryDirectory() as folder:
        settings = trl_settings(folder, steps, SIZES["num_generations"]) | SIZES | more
        return timed_training(
            trl.GRPOTrainer(
                peer.network,
                even_ids,
                trl.GRPOConfig(activation_checkpointing=False, **settings),
                datasets.Dataset.from_list(prompts(model)),
            )
        )


def compare(model: Model, lora: bool, options: argparse.Namespace) -> None:
    def runner(turn: Callable[..., Turn], *more: str) -> Callable[[], float]:
        job = functools.partial(turn, model, lora, options.steps, options.threads, *more)
        return lambda: workload.in_fresh_process(job, KEEP_FREED_PAGES if more else None).seconds

    print("\nLoRA" if lora else "\nFull", flush=True)
    tried = {}
    for manner in options.manners:
        tried[manner] = runner(trls_turn, manner)()
        print(f"  TRL, {manner}: {tried[manner]:.2f} s", flush=True)
    best = min(tried, key=tried.__getitem__)
    ours, theirs = [runner(longtunes_turn)()], [tried[best]]
    for _ in range(1, options.rounds):
        theirs.append(runner(trls_turn, best)())
        ours.append(runner(longtunes_turn)())
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    print(
        f"  longtune {statistics.median(ours):.2f} s; TRL, {best} {statistics.median(theirs):.2f} s"
    )
    print(f"  ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    methods = ["lora", "full"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods, help="to run")
    parser.add_argument("--manners", nargs="+", choices=MANNERS, default=[*MANNERS], help="to try")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="of both"
    )
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each takes")
    parser.add_argument("--steps", type=positive, default=1, help="timed steps in a turn")
    parser.add_argument(
        "--threads", type=positive, default=workload.usable_threads(), help="for both"
    )
    options = parser.parse_args()
    with workload.random_model(dtype="bfloat16") as stored:  # as SmolLM2's files are
        model = replace(stored, dtype=options.dtype)
        workload.in_fresh_process(functools.partial(write_tokenizer, model))
        for method in options.methods:
            compare(model, method == "lora", options)


if __name__ == "__main__":
    main()
