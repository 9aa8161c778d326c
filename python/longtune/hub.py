"""Which files of a model or an adapter are downloaded: those that Transformers and PEFT read."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longtune.configs import read_mapping
from longtune.errors import InputError
from longtune.tokenizer import from_pretrained

if TYPE_CHECKING:
    from longtune.snapshot import Snapshot

_MODEL_CONFIG, _ADAPTER_CONFIG = _CONFIGS = ("config.json", "adapter_config.json")
# The last two are what an adapter or an encoder records beyond Transformers' fields.
_SETTINGS = ("generation_config.json", "longtune.json", "llm2vec_config.json")
# In both lists, the first that exists is taken.
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_SETTINGS = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
# What each class of tokenizer has beside tokenizer.json, or in its place.
_VOCABULARIES = {
    "GPT2Tokenizer": ("vocab.json", "merges.txt"),
    "LlamaTokenizer": ("tokenizer.model",),
    "Qwen2Tokenizer": ("vocab.json", "merges.txt"),
}
_SHARDS_AT_ONCE = 8


class Hub:
    """Keeps each name at one commit, so that a run's config and weights belong together."""

    def __init__(self, *, trust_remote_code: bool = False, shows_progress: bool = False) -> None:
        self._trusts_code = trust_remote_code
        self._shows_progress = shows_progress
        self._snapshots: dict[tuple[str, str, str], Snapshot] = {}

    def download(self, name: str, revision: str, subfolder: str, wanted: str) -> Path:
        """`wanted` is a name of `Wanted` in src/run/model_files.h. Returns the files' folder."""
        self._show_bars(False)  # Only weights take long enough for one.
        address = name, revision, subfolder
        if address not in self._snapshots:
            self._snapshots[address] = self._fetch_description(*address)
        snapshot = self._snapshots[address]
        self._show_bars(self._shows_progress and sys.stderr.isatty())
        if wanted == "model":
            self._fetch_model(snapshot)
        elif wanted == "adapter":
            snapshot.fetch_first(_ADAPTER_WEIGHTS)
        return snapshot.folder

    def _fetch_description(self, name: str, revision: str, subfolder: str) -> "Snapshot":
        from longtune.snapshot import Snapshot  # The hub's client is slow to import.

        snapshot = Snapshot(name, revision, subfolder, _CONFIGS)
        for file in (_ADAPTER_CONFIG, *_SETTINGS):
            snapshot.fetch(file)
        self._fetch_tokenizer(snapshot)
        return snapshot

    def _fetch_tokenizer(self, snapshot: "Snapshot") -> None:
        path = snapshot.fetch("tokenizer_config.json")
        if path is None and (snapshot.folder / _ADAPTER_CONFIG).exists():
            return  # The adapter uses its model's.
        config = read_mapping(path, "the tokenizer's config") if path else {}
        for file in (*_TOKENIZER_SETTINGS, *snapshot.files_in("additional_chat_templates")):
            if file.endswith((".json", ".jinja")):
                snapshot.fetch(file)
        kind = str(config.get("tokenizer_class")).removesuffix("Fast")
        found = [snapshot.fetch(file) for file in ("tokenizer.json", *_VOCABULARIES.get(kind, ()))]
        is_usual = any(found) and not config.keys() & {"auto_map", "fast_tokenizer_files"}
        if is_usual or not snapshot.is_online:
            return
        # Only the tokenizer's class knows its files, so Transformers fetches them, which takes
        # seconds. Rows of ids need no tokenizer, so a fault is reported when it is used.
        place = {"revision": snapshot.revision, "subfolder": snapshot.subfolder}
        with contextlib.suppress(InputError):
            from_pretrained(snapshot.name, self._trusts_code, **place)

    def _fetch_model(self, snapshot: "Snapshot") -> None:
        config = read_mapping(snapshot.fetch_first([_MODEL_CONFIG]), "the config")
        named = config.get("transformers_weights")
        weights = snapshot.fetch_first([str(named)] if named else _MODEL_WEIGHTS)
        if weights.name.endswith(".index.json"):
            with ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
                list(threads.map(lambda shard: snapshot.fetch_first([shard]), _shards_in(weights)))
        classes = config.get("auto_map") or {}
        if "AutoModelForCausalLM" in classes or self._trusts_code:
            _fetch_code(snapshot, classes)

    @staticmethod
    def _show_bars(shown: bool) -> None:
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        (enable_progress_bars if shown else disable_progress_bars)()


def _shards_in(index: Path) -> list[str]:
    """The index is checked when it is read from the folder, which names what is wrong with it."""
    places = read_mapping(index, "the index").get("weight_map")
    names = map(str, places.values() if isinstance(places, dict) else ())
    return sorted({name for name in names if "/" not in name and name.strip(".")})


def _fetch_code(snapshot: "Snapshot", classes: dict[str, Any]) -> None:
    """The modules of the config's own classes. They are saved with the result, and never run."""
    # "other/repository--module.Class" lives elsewhere.
    own = [name for name in classes.values() if isinstance(name, str) and "--" not in name]
    waiting, seen = {name.partition(".")[0] for name in own}, set()
    while waiting:
        from transformers.dynamic_module_utils import get_relative_imports

        module = waiting.pop()
        seen.add(module)
        if path := snapshot.fetch(f"{module}.py"):
            waiting |= set(get_relative_imports(path)) - seen
