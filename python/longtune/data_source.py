"""Brings a split's tokenized rows to the engine."""

import contextlib
from collections.abc import Callable

from longtune.distributed.process_group import own_rank
from longtune.options.config_files import Options
from longtune.output.answer_file import AnswerFile
from longtune.output.terminal import Terminal
from longtune.process.child import memory_for_reading, run_in_child
from longtune.tokenization.tokenized_split import DataRow, SplitSummary, Tokenized, TokenizedSplit
from longtune.tokenization.tokenizer import TRANSFORMERS


def read_in_child(split: TokenizedSplit, options: Options) -> Tokenized:
    """In a child process, within the memory budget."""

    def work(set_place: Callable[[str], None]) -> Tokenized:
        TRANSFORMERS.is_only_for_tokenizers = not options["trust_remote_code"]
        return split.tokenized(set_place)

    is_for_another_machine = bool(options["hardware"])
    budget = None if is_for_another_machine else options["host_memory"]
    room = memory_for_reading(budget, own_rank().local_ranks)
    split.keep_within(room)
    return run_in_child(work, room)


def hand_over(
    items: Tokenized, add: Callable[..., None], answers: AnswerFile, terminal: Terminal
) -> SplitSummary:
    """`add` is the engine's, and takes one row."""
    summaries = []

    def take(item: DataRow | SplitSummary) -> None:
        if isinstance(item, SplitSummary):
            summaries.append(item)
            return
        add(item.samples, item.place, item.group, item.is_masked)
        if item.pending is not None:
            answers.expect(item.pending)

    # No loop variable holds a row, so a long one is gone before the next arrives.
    with contextlib.closing(items):
        for _ in terminal.counting(map(take, items)):
            pass
    return summaries[0]
