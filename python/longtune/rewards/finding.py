"""Finds the reward functions that --reward_funcs names, and gives each a name for its metrics."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from longtune.errors import InputError
from longtune.options.objects import RewardFunction, is_torch_module
from longtune.rewards import built_in
from longtune.rewards.failures import described


def named_functions(given: Iterable[str | RewardFunction]) -> dict[str, RewardFunction]:
    """The functions in their order. The second of one name is NAME_2."""
    functions: dict[str, RewardFunction] = {}
    for each in given:
        function = checked_function(each)
        name, count = name_of(function), 1
        while name in functions:
            count += 1
            name = f"{name_of(function)}_{count}"
        functions[name] = function
    return functions


def checked_function(given: str | RewardFunction) -> RewardFunction:
    function: RewardFunction = _find(given) if isinstance(given, str) else given
    if is_torch_module(function):
        raise InputError(
            f"--reward_funcs has a {type(function).__name__}, and longtune runs no reward models. "
            "Give a function that calls it on the completions, and returns their rewards."
        )
    if not callable(function):
        raise InputError(f"--reward_funcs has {given!r}, which is not a function.")
    return function


def name_of(function: RewardFunction) -> str:
    """As in TRL: a partial has its function's name, and an object that of its class."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _find(path: str) -> Any:
    if path in built_in.NAMES:
        return built_in.function_named(path)
    module_name, _, name = path.rpartition(".")
    if not module_name or not all(path.split(".")) or set(path) & set("/:"):
        raise InputError(
            f"--reward_funcs has {path!r}. Write MODULE.FUNCTION, such as my_rewards.score for a "
            f"function in my_rewards.py, or one of {', '.join(built_in.NAMES)}."
        )
    module = _imported(module_name, path)
    if not hasattr(module, name):
        where = getattr(module, "__file__", None) or module_name
        raise InputError(f"--reward_funcs {path}: {where} has no function {name!r}.")
    return getattr(module, name)


def _imported(name: str, path: str) -> ModuleType:
    """The working folder comes last in sys.path, so that no library imports one of its files."""
    folder = os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(_unshadowed(name, folder))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{name}.".startswith(f"{missing}."):
            raise InputError(
                f"--reward_funcs {path}: there is no module {name!r} in the working folder "
                f"({folder}), on PYTHONPATH or among the installed packages."
            ) from None
        raise InputError(
            f"--reward_funcs {path}: importing {name} raised {described(error)}."
        ) from error


def _unshadowed(name: str, folder: str) -> str:
    """The name to import. If a library has that of the folder's module, it is another."""
    top, dot, rest = name.partition(".")
    place = Path(folder, *name.split("."))
    if not (place.with_suffix(".py").is_file() or (place / "__init__.py").is_file()):
        return name
    if _places_of(top) & {os.path.join(folder, top), os.path.join(folder, f"{top}.py")}:
        return name
    alias = f"{top}_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    if alias not in sys.modules:
        _import_as(alias, Path(folder, top))
    return f"{alias}{dot}{rest}"


def _places_of(name: str) -> set[str | None]:
    """The file or the folders that importing a top-level name would read."""
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    return {spec.origin, *(spec.submodule_search_locations or [])} if spec else set()


def _import_as(alias: str, place: Path) -> None:
    files = filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py")))
    file = next(files, None)
    spec = importlib.util.spec_from_file_location(alias, file) if file else None
    if spec is None:  # a folder without __init__.py
        spec = importlib.machinery.ModuleSpec(alias, None)
        spec.submodule_search_locations = [str(place)]
    module = sys.modules[alias] = importlib.util.module_from_spec(spec)
    try:
        if file and spec.loader:
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[alias]
        raise
