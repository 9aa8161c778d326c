"""Passes the metrics on to TensorBoard and wandb. A logger that fails is dropped with a warning."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from longtune.options.settings import Settings


class _TensorBoard:
    module = "torch.utils.tensorboard"

    def __init__(self, library: Any, settings: Settings, step: int) -> None:
        output = settings.output
        folder = output.logging_dir or Path(output.output_dir or "", "runs")
        self._writer = library.SummaryWriter(str(folder), purge_step=step)

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    module = "wandb"

    def __init__(self, library: Any, settings: Settings, _: int) -> None:
        plain = {k: v for k, v in settings.options.items() if isinstance(v, str | int | float)}
        output = settings.output
        self._run = library.init(name=output.run_name, dir=output.output_dir, config=plain)

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._run.log(dict(values), step=step)

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


class Loggers:
    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        """Imports the loggers' libraries now, so that the plan counts their memory."""
        self._settings = settings
        self._warn = warn
        self._libraries: dict[str, Any] = {}
        self._open: dict[str, Any] = {}
        asked = settings.output.report_to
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
                    self._open[name] = _KINDS[name](library, self._settings, line["step"])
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
