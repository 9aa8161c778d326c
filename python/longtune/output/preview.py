"""Formats a sample for --preview, with the trained tokens marked."""

from collections.abc import Sequence

from longtune.tokenization.labels import NO_LOSS, constant_runs
from longtune.tokenization.tokenizer import Tokenizer

_MOST_TOKENS = 600  # shown of one span of trained or untrained tokens
_CONTEXT_TOKENS = 4  # Some tokenizers drop a text's first space.


def marked(tokenizer: Tokenizer | None, ids: Sequence[int], labels: Sequence[int]) -> str:
    """The sample's text, or its ids if there is no tokenizer."""

    def text_of(start: int, end: int) -> str:
        if tokenizer is None:
            return "".join(f"{token} " for token in ids[start:end])
        first = max(start - _CONTEXT_TOKENS, 0)
        before, whole = (
            str(tokenizer.decode(list(ids[first:last]), clean_up_tokenization_spaces=False))
            for last in (start, end)
        )
        return whole[len(before) :]

    parts = []
    for counts, (start, end) in constant_runs(map(NO_LOSS.__ne__, labels)):
        if (excess := end - start - _MOST_TOKENS) > 0:
            half = _MOST_TOKENS // 2
            ends = text_of(start, start + half), text_of(end - half, end)
            text = f" ... ({excess:,} more tokens) ... ".join(ends)
        else:
            text = text_of(start, end)
        parts.append(f"⟦{text}⟧" if counts else text)
    return "".join(parts)
