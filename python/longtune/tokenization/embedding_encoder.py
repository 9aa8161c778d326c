"""Turns the rows of an embedding model's data into tokens, as LLM2Vec does."""

from array import array
from collections.abc import Callable, Iterable
from functools import cache

from longtune.data import fields as read
from longtune.data.columns import ColumnReader
from longtune.data.e5 import MARKER
from longtune.data.excluded_rows import is_excluded_row
from longtune.data.fields import Fields, MissingKeysError
from longtune.data.notes import Notes
from longtune.data.sources import Row
from longtune.errors import InputError
from longtune.tokenization.labels import NO_LOSS, Encoded, labelled
from longtune.tokenization.long_text import tokenize
from longtune.tokenization.row_encoder import plain_ids, text_ids
from longtune.tokenization.tokenizer import Tokenizer


class EmbeddingEncoder:
    def __init__(
        self,
        get_tokenizer: Callable[[], Tokenizer],
        field: str,
        template: str,
        columns: Iterable[str],
        is_multimodal: Callable[[], bool] = lambda: False,
    ) -> None:
        self.notes = Notes()
        self.columns = ColumnReader(columns, self.notes, field, is_multimodal)
        self._tokenizer = cache(get_tokenizer)
        self._field = field
        self._before, _, self._after = template.partition("{}")

    def encode_text(self, row: Row) -> list[Encoded]:
        with self.columns.opened(row) as fields:
            if "input_ids" in fields:
                return [plain_ids(fields)]
            return [self._pooled(self._field, self._text_of(fields), _instruction_of(fields))]

    def encode_contrast(self, row: Row) -> list[Encoded]:
        """The query, its positive, and any negatives."""
        with self.columns.opened(row) as fields:
            if is_excluded_row(fields, self.notes):
                return []
            if "query" not in fields and "positive" not in fields:
                raise MissingKeysError(
                    "'query' with 'positive'; plain text is for --objective mntp"
                )
            for key in fields:
                if str(key).lower().startswith("neg") and key.lower() != "negative":
                    raise InputError(
                        f"{key!r} would not be read. Name it 'negative', or remove it."
                    )
            negatives = fields.get("negative") or []  # A table's empty cell is none.
            return [
                self._pooled("query", fields.get("query"), _instruction_of(fields)),
                self._pooled("positive", fields.get("positive")),
                *(
                    self._pooled("negative", text)
                    for text in (negatives if isinstance(negatives, list | tuple) else [negatives])
                ),
            ]

    def encode_to_mask(self, row: Row) -> list[Encoded]:
        """Special tokens get no label, and so are never masked."""
        with self.columns.opened(row) as fields:
            if is_excluded_row(fields, self.notes):
                return []
            if "input_ids" in fields and "labels" in fields:
                return [plain_ids(fields)]
            if "input_ids" in fields:
                ids, _ = plain_ids(fields)
            else:
                ids = text_ids(self._tokenizer(), self._text_of(fields), self.notes)
            special = set(self._tokenizer().all_special_ids)
            return [(ids, array("i", (NO_LOSS if token in special else token for token in ids)))]

    def _text_of(self, fields: Fields) -> str:
        if fields and self._field not in fields:
            raise MissingKeysError(
                f"{self._field!r} (or the key that --dataset_text_field names) or 'input_ids'",
            )
        return read.string(fields, self._field)

    def _pooled(self, name: str, text: object, instruction: str = "") -> Encoded:
        """Labels the tokens to pool: as many of the last ones as the text has by itself."""
        if not isinstance(text, str):
            raise read.bad_value(repr(name), text, "a string")
        if MARKER in instruction or text.count(MARKER) > (0 if instruction else 1):
            raise InputError(f"{name!r} has more than one instruction: {MARKER} ends one.")
        if MARKER in text:
            instruction, _, text = text.partition(MARKER)
        if not text.strip():
            raise InputError(f"{name!r} is empty. Fill it in, or remove the row.")
        if self._before or self._after:
            instruction, text = self._before + instruction.lstrip(), text.rstrip() + self._after
        ids = text_ids(self._tokenizer(), instruction + text, self.notes)
        skipped = max(len(ids) - len(tokenize(self._tokenizer(), text)), 0)
        return labelled(ids, start=skipped)


def _instruction_of(fields: Fields) -> str:
    instruction = read.string(fields, "instruction").strip() if "instruction" in fields else ""
    return f"{instruction} " if instruction else ""


def mask_token_and_vocabulary_size(tokenizer: Tokenizer, kind: str) -> tuple[int, int]:
    """For masked next-token prediction. `kind` is the value of --mask_token_type."""
    token = "_" if kind == "blank" else tokenizer.eos_token
    if (mask := tokenizer.get_vocab().get(token)) is None:
        raise InputError(f"The tokenizer has no token for --mask_token_type {kind}. Try the other.")
    return mask, len(tokenizer)
