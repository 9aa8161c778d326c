"""Brings a split's tokenized rows to the engine."""

import contextlib
from collections.abc import Callable

from longtune.distributed.process_group import own_rank
from longtune.options.config_files import Options
from longtune.output.answer_file import AnswerFile
from longtune.output.terminal import Terminal
from longtune.process.child import apart, room_to_read
from longtune.tokenization.tokenized_split import DataRow, Split, Summary, Tokenized
from longtune.tokenization.tokenizer import TRANSFORMERS


def read_apart(split: Split, options: Options) -> Tokenized:
    """In a child process, within the memory budget."""

    def work(tell: Callable[[str], None]) -> Tokenized:
        TRANSFORMERS.is_only_for_tokenizers = not options["trust_remote_code"]
        return split.tokenized(tell)

    is_for_another_machine = bool(options["hardware"])
    budget = None if is_for_another_machine else options["host_memory"]
    room = room_to_read(budget, own_rank().local_ranks)
    split.keep_within(room)
    return apart(work, room)


def hand_over(
    items: Tokenized, add: Callable[..., None], answers: AnswerFile, terminal: Terminal
) -> Summary:
    """`add` is the engine's, and takes one row."""
    summaries = []

    def take(item: DataRow | Summary) -> None:
        if isinstance(item, Summary):
            summaries.append(item)
            return
        add(item.samples, item.place, item.group, item.is_masked)
        if item.question is not None:
            answers.expect(item.question)

    # No loop variable holds a row, so a long one is gone before the next arrives.
    with contextlib.closing(items):
        for _ in terminal.counting(map(take, items)):
            pass
    return summaries[0]
