"""Passes the metrics on to TensorBoard and wandb. A logger that fails is dropped with a warning."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from longtune.options.config_files import Options


class _TensorBoard:
    module = "torch.utils.tensorboard"

    def __init__(self, library: Any, options: Options, step: int) -> None:
        folder = options["logging_dir"] or Path(options["output_dir"], "runs")
        self._writer = library.SummaryWriter(str(folder), purge_step=step)

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    module = "wandb"

    def __init__(self, library: Any, options: Options, _: int) -> None:
        plain = {k: v for k, v in options.items() if isinstance(v, str | int | float)}
        self._run = library.init(name=options["run_name"], dir=options["output_dir"], config=plain)

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._run.log(dict(values), step=step)

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


class Loggers:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        """Imports the loggers' libraries now, so that the plan counts their memory."""
        self._options = options
        self._warn = warn
        self._libraries: dict[str, Any] = {}
        self._open: dict[str, Any] = {}
        asked = options["report_to"]
        for name, kind in _KINDS.items():
            if name in asked or ("all" in asked and importlib.util.find_spec(name)):
                with self._guarding(name, f" Run `pip install {name}`."):
                    self._libraries[name] = importlib.import_module(kind.module)

    def log(self, line: Mapping[str, Any]) -> None:
        """Logs a line of metrics, under the names that Transformers' Trainer gives them."""
        values = {
            key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}": value
            for key, value in line.items()
            if key != "step" and value is not None
        }
        for name, library in list(self._libraries.items()):
            with self._guarding(name):
                if name not in self._open:
                    self._open[name] = _KINDS[name](library, self._options, line["step"])
                self._open[name].log(values, line["step"])

    def close(self) -> None:
        for name, logger in self._open.items():
            has_warned = name not in self._libraries
            with contextlib.suppress(Exception) if has_warned else self._guarding(name):
                logger.close()

    @contextlib.contextmanager
    def _guarding(self, name: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._libraries.pop(name, None)
            self._warn(f"{name} failed ({error!r}), so the metrics do not go there.{advice}")
