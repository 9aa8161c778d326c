"""Small tokenizers of the kinds that real models have, and the chat templates that TRL ships."""

import functools
import io
import re
from pathlib import Path

import sentencepiece
import tokenizers
import transformers
import trl
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

KINDS = ("bytes", "digit-groups", "one-word", "unigram")
_SENTENCE = "the sky is blue yes no positive negative Sentiment: Answer: think final one two user"
WORDS = [
    *_SENTENCE.split(),
    "assistant",
    "system",
    "123",
    "4567",
    "<b>",
    "été",
    "你好",
    "🙂",
    "a" * 8,
]
_CORPUS = [" ".join(WORDS), "\n\n".join(WORDS), "    ".join(WORDS)] * 3
_DIGIT_GROUPS = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARK = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]"  # noqa: RUF001
_TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def shipped(name):
    return (_TEMPLATES / f"{name}.jinja").read_text("utf-8")


def shipped_names():
    """Of text models. The others take only lists of parts as content."""
    names = sorted(path.stem for path in _TEMPLATES.glob("*.jinja"))
    return [name for name in names if not re.match("idefics|smolvlm|llava", name)]


def tokenizer_of(kind, template=None, around="<s> $A"):
    """The template's own marks are special tokens in it."""
    core = tokenizers.Tokenizer.from_str(_trained(kind))
    special = [(token, core.token_to_id(token)) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=around, special_tokens=special)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(re.findall(_MARK, template or ""))), special_tokens=True)
    return tokenizer


def write_sentencepiece(folder):
    """As Llama 2's, with no tokenizer.json. Returns SentencePiece's own reader of it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=100,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@functools.cache
def _trained(kind):
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    if kind in ("bytes", "digit-groups"):  # GPT-2's and SmolLM's, and Llama 3's
        core = tokenizers.Tokenizer(models.BPE())
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "bytes")]
        if kind == "digit-groups":
            steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(_DIGIT_GROUPS), "isolated"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    else:  # Llama 2's and Mistral's, for which a whole text is one word, and T5's
        core = tokenizers.Tokenizer(models.BPE() if kind == "one-word" else models.Unigram())
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        options["initial_alphabet"] = ["\n", "\t", *map(chr, range(33, 127))]
        trainer = trainers.BpeTrainer(**options)
        if kind == "unigram":
            trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    core.train_from_iterator(_CORPUS, trainer)
    if kind == "one-word":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return core.to_str()
