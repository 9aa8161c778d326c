"""A long text, tokenized in windows, gets the ids that it gets in one piece."""

import random

import pytest
import transformers

from longtune.tokenization import long_text
from real_tokenizers import KINDS, WORDS, tokenizer_of


def awkward_text(generator, length):
    """Words, and runs that are longer than a window."""
    parts = []
    while sum(map(len, parts)) < length:
        run = generator.choice(["a", " ", "\n", "=", "12345", "你", "🙂", "e\u0301", "</s>", " \n"])
        parts.append(run * generator.choice([1, 2, 7, 50, 901]))
        gaps = generator.choices([" ", "", "\n", ", ", "\n\n"], k=generator.randrange(80))
        parts += [generator.choice(WORDS) + gap for gap in gaps]
    return "".join(parts)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "_WINDOW_CHARACTERS", 400)
    monkeypatch.setattr(long_text, "_CONTEXT_CHARACTERS", 40)


def assert_same_as_in_one_piece(tokenizer, seed):
    generator = random.Random(seed)
    text = awkward_text(generator, 30_000)
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    edges = sorted(generator.sample(range(len(text) + 1), 20))
    spans = list(zip(edges[::2], edges[1::2], strict=True))
    ids, found = long_text.tokenize_with_spans(tokenizer, text, spans)
    assert list(ids) == whole["input_ids"]
    for (first, last), tokens in zip(spans, found, strict=True):
        offsets = enumerate(whole["offset_mapping"])
        overlapping = [
            at for at, (start, end) in offsets if min(start, end - 1) < last and end > first
        ]
        assert list(range(*tokens)) == overlapping


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_same_ids_and_spans(kind):
    for seed in range(3):
        assert_same_as_in_one_piece(tokenizer_of(kind), seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_so_do_real_tokenizers(name, monkeypatch):
    monkeypatch.setattr(long_text, "_WINDOW_CHARACTERS", 2500)
    monkeypatch.setattr(long_text, "_CONTEXT_CHARACTERS", 512)
    for seed in range(10):
        assert_same_as_in_one_piece(transformers.AutoTokenizer.from_pretrained(name), seed)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "unigram"])
@pytest.mark.parametrize("unit", ["the sky is blue ", "a", "12345", " ", "你好"])
def test_a_bpe_tokenizer_never_sees_much_more_than_a_window(kind, unit, monkeypatch):
    tokenizer, text, sizes = tokenizer_of(kind), "no" + unit * (5000 // len(unit)), []
    expected = tokenizer(text, add_special_tokens=False)["input_ids"]
    call = type(tokenizer).__call__

    def counted(self, part, **options):
        sizes.append(len(part))
        return call(self, part, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counted)
    assert list(long_text.tokenize(tokenizer, text)) == expected
    assert max(sizes) < 600
