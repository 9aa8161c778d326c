"""What an encoder should compute: Transformers in float64 under an explicit mask, text by text."""

import functools

import peft
import torch
import transformers

import reference
from tiny import NO_LOSS

MARKER = "!@#$%^&*()"


def hidden_states(decoder, ids, bidirectional=True):
    count = len(ids)
    distance = torch.arange(count)[:, None] - torch.arange(count)
    seen = torch.ones(count, count, dtype=torch.bool) if bidirectional else distance >= 0
    window = getattr(decoder.config, "sliding_window", None) or count

    def mask(allowed):
        return torch.where(allowed, 0, -torch.inf).to(decoder.dtype)[None, None]

    masks = mask(seen & (distance.abs() < window))
    if hasattr(decoder.config, "layer_types"):
        masks = {"full_attention": mask(seen), "sliding_attention": masks}
    return decoder(torch.tensor([ids]), attention_mask=masks, use_cache=False).last_hidden_state[0]


def _normed(norm, x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)


class Encoder:
    """`merged` is folded into the model, and `adapter` wraps the decoder with or without a head."""

    def __init__(self, folder, adapter=None, merged=None, pooling="mean", bidirectional=True):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.pooling, self.bidirectional = pooling, bidirectional
        self.model = reference.load(folder)
        self.head, self.decoder = self.model.lm_head, self.model.model
        for name, norm in self.model.named_modules():
            if name.endswith("norm"):  # Transformers' own would round to float32.
                norm.forward = functools.partial(_normed, norm)
        if merged:
            self._wrapped(merged).merge_and_unload()
            self.model.requires_grad_()
        if adapter:
            self.model.requires_grad_(False)
            self.model = self._wrapped(adapter).double()

    def _wrapped(self, adapter):
        is_bare = peft.PeftConfig.from_pretrained(adapter).task_type is None
        model = self.decoder if is_bare else self.model
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()

    def vector(self, text):
        instruction, _, text = text.rpartition(MARKER)
        ids = self.tokenizer(instruction + text)["input_ids"]
        count = len(self.tokenizer(text, add_special_tokens=False)["input_ids"])
        states = hidden_states(self.decoder, ids, self.bidirectional)[-count:]
        weights = {
            "mean": torch.ones(count),
            "weighted_mean": torch.arange(1, count + 1),
            "last_token": torch.eye(count)[-1],
        }[self.pooling].double()
        return weights @ states / weights.sum()

    def vectors(self, texts):
        return torch.stack([self.vector(text) for text in texts])

    def scores(self, rows, scale=50):
        negatives = [row.get("negative", []) for row in rows]
        candidates = [row["positive"] for row in rows] + [
            text for some in negatives for text in (some if isinstance(some, list) else [some])
        ]
        queries = self.vectors([row["query"] for row in rows])
        return scale * torch.cosine_similarity(queries[:, None], self.vectors(candidates), dim=-1)

    def contrast(self, rows, scale=50):
        loss = torch.nn.functional.cross_entropy(self.scores(rows, scale), torch.arange(len(rows)))
        return self._with_gradients(loss)

    def predict(self, rows):
        states = [hidden_states(self.decoder, row["input_ids"])[:-1] for row in rows]
        targets = torch.tensor([label for row in rows for label in row["labels"][1:]])
        return self._with_gradients(
            torch.nn.functional.cross_entropy(
                self.head(torch.cat(states)), targets, ignore_index=NO_LOSS
            )
        )

    def _with_gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        gradients = {name: weight.grad for name, weight in reference.trained(self.model).items()}
        return loss.item(), {name: found for name, found in gradients.items() if found is not None}
