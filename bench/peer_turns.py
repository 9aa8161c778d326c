"""The peers' turns at a case."""

import functools
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch.distributed.fsdp import fully_shard

import workload
from cases import Case, Turn
from peer import Peer
from workload import Model

BETA = 0.1
CHUNK_TOKENS = 512


def _speed_up_delta_rule() -> dict[str, int]:
    """Returns options for the forward pass. Call it before PyTorch starts its threads."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    torch.set_flush_denormal(True)  # Decays pass through the subnormal numbers on their way to 0.
    # With the loop over chunks compiled, one layer takes minutes to compile and over 20 GiB.
    rule = "torch_chunk_gated_delta_rule"
    setattr(qwen, rule, torch.compiler.disable(getattr(qwen, rule)))
    # The backward pass fills a whole tensor for each chunk, so 256 beats 64, 128 and also 512.
    return {"chunk_size": 256}


class _Unpadded(Peer):
    """Takes the samples one at a time, or as one row. Makes logits only where they are trained."""

    def __init__(
        self, model: Model, case: Case, *, compiles: bool = False, flattens: bool = False
    ) -> None:
        self._options = _speed_up_delta_rule() if "linear_key_head_dim" in model.shape else {}
        super().__init__(model, 1, lora=case.lora, checkpointing=case.peer_checkpoints)
        samples = case.samples(model)
        self._rows = [samples] if flattens else [[sample] for sample in samples]
        self._prefers = case.command == "dpo"
        self.network.train(not self._prefers)  # DPO has no dropout.
        self._cross_entropy = torch.nn.CrossEntropyLoss(reduction="none")
        for module in [*self.layers, self._cross_entropy] if compiles else []:
            module.compile(dynamic=len(self._rows) > 1)

    def _loss(self) -> Any:
        answers = [answer for row in self._rows for answer in self._surprisals(row)]
        if not self._prefers:
            return torch.cat(answers).mean()
        # The reference's scores are constants, which cost nothing in a step.
        sums = torch.stack([answer.sum() for answer in answers])
        chosen, rejected = (sums - sums.detach()).view(-1, 2).unbind(1)
        return -torch.nn.functional.logsigmoid(BETA * (rejected - chosen)).mean()

    def _surprisals(self, row: list[dict[str, list[int]]]) -> Any:
        """For each sample, those of its trained tokens."""
        inputs = [torch.tensor(sample["input_ids"][:-1]) for sample in row]
        labels = [torch.tensor(sample["labels"][1:]) for sample in row]
        targets = torch.cat(labels)
        trained = (targets >= 0).nonzero().flatten()
        logits = self.network(
            input_ids=torch.cat(inputs)[None],
            position_ids=torch.cat([torch.arange(len(ids)) for ids in inputs])[None],
            logits_to_keep=trained,
            use_cache=False,
            **self._options,
        ).logits.squeeze(0)
        counts = [int((each >= 0).sum()) for each in labels]
        return self._cross_entropy(logits, targets[trained]).split(counts)


class _Chunked(_Unpadded):
    """For one long sample. Each chunk's backward pass follows its logits, so none is made twice."""

    def _loss(self) -> Any:
        ((sample,),) = self._rows
        ids = torch.tensor(sample["input_ids"])
        hidden = self._base.model(input_ids=ids[None, :-1], use_cache=False).last_hidden_state[0]
        chunks = [chunk.requires_grad_() for chunk in hidden.detach().split(CHUNK_TOKENS)]
        for chunk, targets in zip(chunks, ids[1:].split(CHUNK_TOKENS), strict=True):
            surprisals = self._cross_entropy(self._base.lm_head(chunk), targets)
            (surprisals.sum() / len(hidden)).backward()
        # It has the loss's gradient, and not its value.
        return (hidden * torch.cat([chunk.grad for chunk in chunks])).sum()


def chunked_turn(model: Model, case: Case, steps: int, *, compiles: bool) -> Turn:
    peer = _Chunked(model, case, compiles=compiles)
    return Turn.of([peer.step() for _ in range(1 + steps)])


def transformers_turn(model: Model, case: Case, steps: int, **manner: bool) -> Turn:
    peer = _Unpadded(model, case, **manner)
    return Turn.of([peer.step() for _ in range(1 + steps)])


flattened_turn = functools.partial(transformers_turn, flattens=True)


def numbers_tokenizer(words: int) -> Any:
    """Each id is a word, spelled as its number. The first is EOS."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(words)}, "1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    eos = tokenizers.AddedToken("0", single_word=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos)


def trl_settings(folder: str, steps: int, batch_size: int) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 1 + steps,
        "per_device_train_batch_size": batch_size,
        "learning_rate": workload.LEARNING_RATE,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def timed_training(trainer: transformers.Trainer) -> Turn:
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times[-1] += time.perf_counter()

    trainer.add_callback(Clock())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return Turn.of(times)


def trl_turn(model: Model, case: Case, steps: int, *, compiles: bool) -> Turn:
    import datasets
    import trl

    rows: list[Any] = case.samples(model)
    kind, config, more = trl.SFTTrainer, trl.SFTConfig, {}
    if case.command == "dpo":  # It takes only text, and ends each answer with EOS itself.
        rows = [
            {
                key: "".join(f"{n} " for n in ids[: len(ids) - (key != "prompt")])
                for key, ids in row.items()
            }
            for row in case.rows(model)
        ]
        kind, config, more = trl.DPOTrainer, trl.DPOConfig, {"precompute_ref_log_probs": True}
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        settings = config(
            max_length=None,
            activation_checkpointing=case.peer_checkpoints,
            **trl_settings(folder, steps, len(rows)),
            **more,
        )
        trainer = kind(
            _Unpadded(model, case, compiles=compiles).network,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=numbers_tokenizer(model.shape["vocab_size"]),
        )
        return timed_training(trainer)


def _fsdp_rank(rank: int, model: Model, case: Case, steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    peer = _Unpadded(model, case)
    for module in itertools.chain(peer.layers, [peer.network]):
        fully_shard(module, mesh=mesh)
    peer.start_optimizer()
    (folder / str(rank)).write_text(" ".join(str(peer.step()) for _ in range(1 + steps)))


def fsdp_turn(model: Model, case: Case, steps: int) -> Turn:
    """Two ranks of one thread, each with the case's sample."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_fsdp_rank, (model, case, steps, Path(folder)), nprocs=2)
        return Turn.of(list(map(float, Path(folder, "0").read_text().split())))
