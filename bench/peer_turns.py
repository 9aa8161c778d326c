"""The peers' turns at a case."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from torch.distributed.fsdp import fully_shard

import workload
from cases import Case, Turn
from peer import Peer
from workload import Model

BETA = 0.1


class _Unpadded(Peer):
    """One sample at a time, and logits only where they are trained."""

    def __init__(self, model: Model, case: Case, *, compiles: bool = False) -> None:
        super().__init__(model, 1, lora=case.lora, checkpointing=case.peer_checkpoints)
        self._samples = case.samples(model)
        self._prefers = case.command == "dpo"
        self.network.train(not self._prefers)  # DPO has no dropout.
        for layer in self.layers if compiles else []:
            layer.compile(dynamic=case.length is None)

    def _loss(self) -> Any:
        sums, counts = zip(*map(self._surprisal, self._samples), strict=True)
        if not self._prefers:
            return sum(sums) / sum(counts)
        # The reference's scores are constants, which cost nothing in a step.
        chosen, rejected = (
            torch.stack([each - each.detach() for each in sums]).view(-1, 2).unbind(1)
        )
        return -torch.nn.functional.logsigmoid(BETA * (rejected - chosen)).mean()

    def _surprisal(self, sample: dict[str, list[int]]) -> tuple[torch.Tensor, int]:
        targets = torch.tensor([label for label in sample["labels"][1:] if label >= 0])
        ids = torch.tensor([sample["input_ids"][:-1]])
        logits = self.network(input_ids=ids, logits_to_keep=len(targets), use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), len(targets)


def transformers_turn(model: Model, case: Case, steps: int, *, compiles: bool) -> Turn:
    peer = _Unpadded(model, case, compiles=compiles)
    return Turn.of([peer.step() for _ in range(1 + steps)])


def _tokenizer(words: int) -> Any:
    """Each id is a word, spelled as its number. The first is EOS."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(words)}, "1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    eos = tokenizers.AddedToken("0", single_word=True)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos)


def trl_turn(model: Model, case: Case, steps: int, *, compiles: bool) -> Turn:
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times[-1] += time.perf_counter()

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
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            max_length=None,
            max_steps=1 + steps,
            per_device_train_batch_size=len(rows),
            learning_rate=workload.LEARNING_RATE,
            activation_checkpointing=case.peer_checkpoints,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **more,
        )
        trainer = kind(
            _Unpadded(model, case, compiles=compiles).network,
            args=settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=_tokenizer(model.shape["vocab_size"]),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Turn.of(times)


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
