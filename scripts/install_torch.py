"""Gives this Python a build of PyTorch that the NVIDIA driver can run. scripts/setup calls it."""

import importlib.metadata
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
PIP_OPTIONS = {12: ["--index-url", "https://download.pytorch.org/whl/cu128"], 13: []}


def driver_version() -> int | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return int(subprocess.check_output(query, text=True).partition(".")[0])
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def has_unusable_torch(usable_cuda: list[int]) -> bool:
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    cuda = runpy.run_path(str(torch.locate_file("torch/version.py")))["cuda"]
    return cuda is None or int(cuda.partition(".")[0]) not in usable_cuda


def cuda_packages() -> list[str]:
    """Those for CUDA 12 and 13 have different names, and yet some of the same files."""
    names = {package.name for package in importlib.metadata.distributions()}
    return sorted(name for name in names if name.startswith(("nvidia", "cuda")))


def torch_requirement() -> str:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    return next(line for line in project["build-system"]["requires"] if line.startswith("torch"))


def pip(*words: str) -> None:
    if code := subprocess.call([sys.executable, "-m", "pip", "--quiet", *words]):
        sys.exit(code)


def main() -> None:
    driver = driver_version()
    if driver is None:
        return
    usable_cuda = [cuda for cuda, oldest in OLDEST_DRIVER.items() if driver >= oldest]
    if not usable_cuda:
        print(
            f"The NVIDIA driver is version {driver}, and PyTorch needs "
            f"{min(OLDEST_DRIVER.values())} or later. Update it and run scripts/setup again. "
            "Until then, longtune trains only with --device cpu.",
            file=sys.stderr,
        )
        return
    cuda = max(usable_cuda)
    install = ["install", torch_requirement(), *PIP_OPTIONS[cuda]]
    if has_unusable_torch(usable_cuda):
        print(f"Replacing PyTorch with its CUDA {cuda} build, which suits driver {driver}.")
        # Nothing is removed unless the index answers.
        pip(*install, "--dry-run", "--ignore-installed", "--no-deps")
        pip("uninstall", "--yes", "torch", *cuda_packages())
    pip(*install)


if __name__ == "__main__":
    main()
