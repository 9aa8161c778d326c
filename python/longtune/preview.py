"""Writes a sample out, with the tokens that count marked."""

import itertools

from longtune.tokenizer import Tokenizer
from longtune.tokens import NO_LOSS

_MOST_CHARACTERS = 2000  # of one run of tokens


def marked(tokenizer: Tokenizer | None, ids: list[int], labels: list[int]) -> str:
    """Without a tokenizer, it has the ids."""

    def text_until(end: int) -> str:
        if tokenizer is None:
            return "".join(f"{token} " for token in ids[:end])
        text: str = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        return text

    parts, end, written = [], 0, 0
    for counts, run in itertools.groupby(label != NO_LOSS for label in labels):
        end += len(list(run))
        text = text_until(end)[written:]
        written += len(text)
        if (excess := len(text) - _MOST_CHARACTERS) > 0:
            half = _MOST_CHARACTERS // 2
            text = f"{text[:half]} ... ({excess:,} more characters) ... {text[-half:]}"
        parts.append(f"⟦{text}⟧" if counts else text)
    return "".join(parts)
