"""Scores completions that are given, without a model."""

from array import array

from longtune.rewards.judge import Judge
from longtune.rewards.keywords import TrainerState
from longtune.rewards.prompt_rows import PromptRows
from longtune.tokenization.prompt_row import PromptRow

TEXTS = ("a", "bb", "ccc", "dddd")


class Letters:
    """A tokenizer with a token for each character."""

    def decode(self, ids, skip_special_tokens):
        return "".join(map(chr, ids))


def split_of(*rows):
    split = PromptRows()
    for line, row in enumerate(rows, 1):
        prompt, columns = row["prompt"], {key: row[key] for key in row if key != "prompt"}
        is_chat = isinstance(prompt, list)
        split.add(
            PromptRow(f"a.jsonl, line {line}", prompt, is_chat, array("i"), columns).as_bytes()
        )
    return split


def judged(*functions, rows=({"prompt": "1"}, {"prompt": "2"}), texts=TEXTS, warnings=None):
    """Each row has an equal share of the texts as its completions."""
    judge = Judge(functions, [].append if warnings is None else warnings.append)
    split = split_of(*rows)
    numbers = [index * len(rows) // len(texts) for index in range(len(texts))]
    try:
        judge.check_rows(split, evaluation=False)
        ids = [list(map(ord, text)) for text in texts]
        return judge.score(split, numbers, ids, TrainerState(3, 10, 0.3), Letters())
    finally:
        judge.close()
        split.close()
