"""Builds the Python package for scripts/gpu-check: with no network, apt or pip, under build/."""

import filecmp
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu-check"
SITE = FOLDER / "site"
# All that the build reads.
INPUTS = ["CMakeLists.txt", "cmake", "include", "src", "libraries"]


def files_in(folder: Path, names: list[str]) -> set[Path]:
    paths = (path for name in names for path in (folder / name, *(folder / name).rglob("*")))
    return {path.relative_to(folder) for path in paths if path.is_file()}


def copy_changes(tree: Path, copy: Path) -> None:
    """Leaves a file of the copy alone unless its contents differ.

    ninja goes by dates, and a tree that is sent to another machine for each command may arrive with
    new ones, or with those of another clock.
    """
    files = files_in(tree, INPUTS)
    for file in files_in(copy, INPUTS) - files:
        (copy / file).unlink()
    for file in files:
        if not (copy / file).exists() or not filecmp.cmp(tree / file, copy / file, shallow=False):
            (copy / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tree / file, copy / file)


def cmake(*arguments: str | Path) -> None:
    if subprocess.run(["cmake", *arguments], check=False).returncode:
        sys.exit(1)


def main() -> None:
    # pip puts CMake and ninja beside the interpreter, which need not be on the path.
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    if missing := [program for program in ("cmake", "ninja") if not shutil.which(program)]:
        sys.exit(f"The build needs {' and '.join(missing)}, from apt or pip.")
    source, objects = FOLDER / "source", FOLDER / "objects"
    copy_changes(ROOT, source)
    settings = {
        "LONGTUNE_PYTHON": "ON",
        "LONGTUNE_PACKAGE": "OFF",
        "LONGTUNE_FETCH_FROM": "",
        "Python_EXECUTABLE": sys.executable,
        # The packed libraries share a folder of headers, so none may come from the system instead.
        "CMAKE_PREFIX_PATH": source / "libraries" / "usr",
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    cmake("-S", source, "-B", objects, "-G", "Ninja", *definitions)
    cmake("--build", objects, "--target", "python", "--", "-k", "0")  # Shows every file's errors.
    shutil.rmtree(SITE, ignore_errors=True)
    shutil.copytree(ROOT / "python", SITE)
    cmake("--install", objects, "--component", "python", "--prefix", SITE)


if __name__ == "__main__":
    main()
