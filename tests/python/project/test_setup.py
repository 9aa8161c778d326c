"""Set-up's choice of PyTorch build, against stand-ins for nvidia-smi, pip and what is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "scripts" / "install_torch.py"
CUDA_13 = "install torch==2.11.*"
CUDA_12 = f"{CUDA_13} --index-url https://download.pytorch.org/whl/cu128"


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.write("pip.py", "import sys; print('pip', *sys.argv[2:])")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def add_driver(self, answer, code=0):
        script = f"#!/bin/sh\necho '{answer}'\necho '{answer}'\nexit {code}\n"  # two cards
        self.write("nvidia-smi", script).chmod(0o755)

    def add_torch(self, cuda):
        self.write("torch/version.py", f"cuda = {cuda!r}")
        for name in ("torch", "nvidia_cudnn", "numpy"):
            self.write(f"{name}-1.dist-info/METADATA", f"Name: {name}")

    def set_up(self):
        # Without the site's packages, only this folder's count as installed.
        paths = {"PATH": self.folder, "PYTHONPATH": self.folder}
        command = [sys.executable, "-S", SCRIPT]
        return subprocess.run(command, env=paths, capture_output=True, text=True, check=False)

    def pip_calls(self):
        done = self.set_up()
        assert (done.returncode, done.stderr) == (0, "")
        return [line[4:] for line in done.stdout.splitlines() if line.startswith("pip ")]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("driver", "install"),
    [("525.60.13", CUDA_12), ("535.104.05", CUDA_12), ("579.99", CUDA_12), ("580.65.06", CUDA_13)],
)
def test_the_driver_chooses_the_build(machine, driver, install):
    machine.add_driver(driver)
    assert machine.pip_calls() == [install]


def test_without_a_working_driver_nothing_is_chosen(machine):
    machine.add_torch(None)
    assert machine.pip_calls() == []
    machine.add_driver("NVIDIA-SMI has failed.", code=9)
    assert machine.pip_calls() == []


def test_an_older_driver_is_named_and_set_up_goes_on(machine):
    machine.add_driver("470.256.02")
    done = machine.set_up()
    assert (done.returncode, done.stdout) == (0, "")
    assert all(text in done.stderr for text in ("470", "525", "--device cpu"))


@pytest.mark.parametrize(
    ("driver", "cuda", "install"),
    [("535.1", "13.0", CUDA_12), ("535.1", None, CUDA_12), ("580.1", None, CUDA_13)],
)
def test_a_build_that_cannot_use_the_driver_is_replaced(machine, driver, cuda, install):
    machine.add_driver(driver)
    machine.add_torch(cuda)
    assert machine.pip_calls()[-2:] == ["uninstall --yes torch nvidia_cudnn", install]


@pytest.mark.parametrize(
    ("driver", "cuda"), [("535.1", "12.6"), ("580.1", "12.8"), ("590.1", "13.0")]
)
def test_a_build_that_can_use_the_driver_stays(machine, driver, cuda):
    machine.add_driver(driver)
    machine.add_torch(cuda)
    assert not any(call.startswith("uninstall") for call in machine.pip_calls())


def test_nothing_is_removed_when_the_index_does_not_answer(machine):
    machine.add_driver("535.1")
    machine.add_torch("13.0")
    machine.write("pip.py", "import sys; print(*sys.argv); sys.exit(1)")
    done = machine.set_up()
    assert done.returncode == 1
    assert "uninstall" not in done.stdout
