"""Times greedy answers from SmolLM2-135M-Instruct in longtune, and in Transformers' generate.

Both compute in float32, from the same files. The prompts are equally long and no answer ends
early, so the peer needs no padding. The times are from the prompts to the last token.
With --load_in_4bit, longtune on 4-bit weights is compared with longtune on the bfloat16 ones.
"""

import argparse
import contextlib
import functools
import io
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import huggingface_hub

import workload
from workload import positive

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 16

Answers = tuple[float, list[list[int]]]  # the seconds, and the tokens


def prompts(count: int) -> list[list[int]]:
    ids = workload.Model(Path(), workload.SMOLLM2_135M, "", "").sample(count * PROMPT_TOKENS)
    return [ids[start : start + PROMPT_TOKENS] for start in range(0, len(ids), PROMPT_TOKENS)]


def copy_without_stop_tokens(folder: Path) -> None:
    for name in ("config.json", "model.safetensors"):
        shutil.copy(huggingface_hub.hf_hub_download(MODEL, name), folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))


def with_longtune(model: Path, count: int, options: argparse.Namespace, **more: bool) -> Answers:
    import longtune

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = Path(folder) / "answers.jsonl"
        result = longtune.generate(
            model_name_or_path=model,
            dataset=[{"input_ids": ids} for ids in prompts(count)],
            output_file=path,
            max_new_tokens=options.tokens,
            device="cpu",
            threads=options.threads,
            **more,
        )
        rows = map(json.loads, path.read_text().splitlines())
        return result["seconds"], [row["completion_ids"] for row in rows]


def with_transformers(model: Path, count: int, options: argparse.Namespace) -> Answers:
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids = torch.tensor(prompts(count))
    answer = functools.partial(
        peer.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False
    )
    with torch.inference_mode():
        answer(max_new_tokens=4)  # a warm-up, which longtune does not get
        began = time.perf_counter()
        tokens = answer(max_new_tokens=options.tokens)
        return time.perf_counter() - began, tokens[:, PROMPT_TOKENS:].tolist()


def compare(model: Path, count: int, options: argparse.Namespace) -> None:
    sides: list[tuple[Callable[..., Answers], dict[str, str]]] = [
        (with_longtune, {}),
        (with_transformers, workload.KEEP_FREED_PAGES),
    ]
    if options.load_in_4bit:
        sides = [(functools.partial(with_longtune, load_in_4bit=True), {}), (with_longtune, {})]
    rounds = []
    for number in range(options.rounds):
        turns = {
            function: workload.in_fresh_process(
                functools.partial(function, model, count, options), environment
            )
            for function, environment in sides[:: -1 if number % 2 else 1]
        }
        rounds.append((turns[sides[0][0]], turns[sides[1][0]]))
    ours, theirs = (
        count * options.tokens / statistics.median(turn[0] for turn in side)
        for side in zip(*rounds, strict=True)
    )
    ratios = [peer[0] / own[0] for own, peer in rounds]
    equal = sum(own == peer for own, peer in zip(rounds[0][0][1], rounds[0][1][1], strict=True))
    print(
        f"{count:2} at once: {ours:.0f} against {theirs:.0f} tokens a second, "
        f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{equal} of {count} answers equal."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--prompts", type=positive, nargs="+", default=[1, 16], help="at once")
    parser.add_argument("--load_in_4bit", action="store_true", help="against bfloat16 weights")
    parser.add_argument("--tokens", type=positive, default=128, help="in each answer")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each takes")
    parser.add_argument(
        "--threads", type=positive, default=workload.usable_threads(), help="for both"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy_without_stop_tokens(Path(folder))
        for count in options.prompts:
            compare(Path(folder), count, options)


if __name__ == "__main__":
    main()
