"""Reward functions for tiny models, and GRPO's loss in float64."""

import json
from pathlib import Path

import torch
import transformers

import longtune
import reference
import runs
import tiny

PROMPTS = ["Hello there, what is it?", "A", "Seven and 3 make ", "Why not? " * 5]
OPTIONS = runs.DEFAULTS | {
    "reward_funcs": ["policy.low_ids", "policy.parity"],
    "num_generations": 4,
    "batch_size": 8,
    "max_completion_length": 30,
    "shuffle_dataset": False,
    "lr_scheduler_type": "constant",
}
del OPTIONS["shuffle"]


def low_ids(completion_ids, prompts, record=(None,), **_):
    """Also adds the round to the file that the column `record` names."""
    if record[0]:
        with Path(record[0]).open("a") as file:
            print(json.dumps({"prompts": prompts, "ids": completion_ids}), file=file)
    return [sum(token < 60 for token in ids) / len(ids) for ids in completion_ids]


def parity(completion_ids, **_):
    return [None if ids[0] % 4 == 0 else sum(ids) % 2 for ids in completion_ids]


def job(model, folder, **options):
    """The options of a run into the folder. Its rounds are recorded beside that."""
    rows = [{"prompt": prompt, "record": f"{folder}.rounds"} for prompt in PROMPTS]
    return OPTIONS | {"model_name_or_path": model, "dataset": rows, "output_dir": folder} | options


def train(model, folder, **options):

    return runs.Run(longtune.grpo(**job(model, folder, **options)))


def rounds(folder):
    return runs.read_rows(f"{folder}.rounds")


def write_model(folder, **fields):
    tiny.write_tokenizer(folder)
    return tiny.write_model(folder, **fields)


def advantages(round_, options):
    """The default ones. No test leaves a completion without any reward."""
    keywords = {"completion_ids": round_["ids"], "prompts": round_["prompts"]}
    both = zip(low_ids(**keywords), parity(**keywords), strict=True)
    rewards = torch.tensor([low + (odd or 0) for low, odd in both], dtype=torch.float64)
    groups = rewards.view(-1, options["num_generations"])
    return ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()


class Reference:
    """One step on a whole round. `start` is the model that training began with."""

    def __init__(self, options, round_, *, now, old, start):
        self._options = options
        folder = options["model_name_or_path"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stops = {tokenizer.eos_token_id, start.generation_config.eos_token_id}
        total, tokens, balance = 0, 0, []
        for prompt, ids, advantage in zip(
            round_["prompts"], round_["ids"], advantages(round_, options), strict=True
        ):
            row = {"input_ids": tokenizer.encode(prompt) + ids}
            balance.append(row)
            if options.get("mask_truncated_completions") and ids[-1] not in stops:
                continue
            with torch.no_grad():
                before, first = (self._log_probabilities(each, row, ids) for each in (old, start))
            terms = self._terms(self._log_probabilities(now, row, ids), before, first, advantage)
            total += terms.mean() if options.get("loss_type") == "grpo" else terms.sum()
            tokens += len(ids)
        count = len(round_["ids"])
        divisors = {"grpo": count, "dr_grpo": count * options["max_completion_length"]}
        loss = total / divisors.get(options.get("loss_type"), tokens)
        if coefficient := options.get("router_aux_loss_coef"):
            loss += coefficient * reference.balance_loss(now, balance)
        weights = reference.trained(now)
        found = torch.autograd.grad(loss, list(weights.values()))
        self.loss, self.gradients = loss.item(), dict(zip(weights, found, strict=True))

    def _log_probabilities(self, model, row, ids):
        logits = reference.logits(model.eval(), row)[-len(ids) - 1 : -1]
        everything = (logits / self._options.get("temperature", 1)).log_softmax(-1)
        return everything[range(len(ids)), ids]

    def _terms(self, now, old, start, advantage):
        get = self._options.get
        ratio = own_ratio = (now - old).exp()
        if get("importance_sampling_level") == "sequence":
            ratio = (now - old).mean().exp()
        epsilon = get("epsilon", 0.2)
        clipped = ratio.clamp(1 - epsilon, 1 + get("epsilon_high", epsilon))
        gain = torch.minimum(
            ratio.clamp(max=get("delta", torch.inf)) * advantage, clipped * advantage
        )
        divergence = (start - now).exp() - (start - now) - 1
        if get("use_bias_correction_kl", True):
            divergence = divergence * own_ratio
        return get("beta", 0) * divergence - gain
