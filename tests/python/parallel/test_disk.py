"""Offloading to the disk changes no bit, and leaves no file."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

import longtune
import ranks
import runs
import shapes
import tiny
import tolerance

SIZES = {"tile_tokens": 16, "row_tokens": 96, "query_tiles": 2}
ON_DISK = runs.words(layout={"homes": "disk"})


def test_a_run_from_the_disk_saves_and_resumes_to_the_same_bits(train, adapter_or_none, tmp_path):
    options = {
        "adapter": adapter_or_none,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    near = train(layout=SIZES | {"homes": "device"}, **options)
    options |= {"layout": SIZES | {"homes": "disk"}, "offload_dir": tmp_path / "new" / "folder"}
    far = train(**options)
    resumed = train(resume_from_checkpoint=far.folder / "checkpoint-2", **options)
    for run in (far, resumed):
        tolerance.assert_same_bits(run.weights, near.weights)
    assert list(options["offload_dir"].iterdir()) == []


def test_ranks_give_the_same_bits_from_any_home(model, tmp_path):
    options = runs.DEFAULTS | {
        "model_name_or_path": model,
        "dataset": tiny.rows(),
        "context_parallel": 3,
    }
    jobs = [
        options | {"layout": SIZES | {"homes": home}, "output_dir": tmp_path / home}
        for home in ("device", "host", "disk")
    ]
    ranks.run_all(3, tmp_path, jobs)
    for home in ("host", "disk"):
        tolerance.assert_same_bits(
            runs.read_weights(tmp_path / home), runs.read_weights(tmp_path / "device")
        )


def test_the_planner_uses_the_disk_only_when_it_may(model, tmp_path):
    def plan(**options):
        return longtune.plan(model_name_or_path=model, max_length=10**6, batch_size=1, **options)

    reserve = plan()["host"]["reserve_bytes"]
    budgets = {"device_memory": "16MiB", "host_memory": reserve + 2**28 + 2**26}
    assert "It fits with --offload disk." in plan(**budgets)["advice"]
    assert not plan(offload="host", offload_dir=tmp_path, **budgets)["fits"]
    for allowed in ({"offload_dir": tmp_path}, {"offload": "disk"}):
        made = plan(**budgets | allowed)
        assert made["fits"]
        assert made["disk"]["bytes"] > 0


def test_the_room_is_taken_at_the_start_and_given_back_after_a_kill(job, out, tmp_path):
    folder = tmp_path / "offload"
    words = [*job, *ON_DISK, f"--offload_dir={folder}"]
    planned = subprocess.run(
        [*runs.PROGRAM, "plan", "sft", *words, "--json"], capture_output=True, check=True
    )
    with subprocess.Popen(
        [*runs.PROGRAM, "sft", *words, "--max_steps=999999"], stdout=subprocess.DEVNULL
    ) as run:
        try:
            ranks.wait_until((out / "metrics.jsonl").exists, 60)
            descriptors = Path(f"/proc/{run.pid}/fd").iterdir()
            [file] = [
                each for each in descriptors if each.exists() and str(folder) in os.readlink(each)
            ]
            assert file.stat().st_blocks * 512 >= json.loads(planned.stdout)["disk"]["bytes"]
        finally:
            run.kill()
    assert list(folder.iterdir()) == []


def test_a_disk_without_room_ends_the_run_before_its_first_step(job, out):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))

    words = [*runs.PROGRAM, "sft", *job, *ON_DISK]
    done = subprocess.run(
        words, capture_output=True, text=True, check=False, preexec_fn=limit_files
    )
    [message] = done.stderr.splitlines()
    assert (done.returncode, "Cannot keep a file in" in message) == (4, True)
    assert not out.exists()


def test_a_job_that_the_disk_cannot_hold_does_not_fit(command, tmp_path):
    model = shapes.write_config(tmp_path, "Llama-3.1-8B")
    words = runs.words(
        model_name_or_path=model, max_length=2**31 - 1, batch_size=1, host_memory="1TiB"
    )
    command("plan", "sft", *words, *ON_DISK).assert_refused(
        "of disk space", "free in --offload_dir", code=3
    )


@pytest.mark.parametrize("verb", [["sft"], ["plan", "sft"]], ids=" ".join)
def test_a_file_is_no_folder_to_offload_to(command, job, model, verb):
    command(*verb, *job, f"--offload_dir={model}/config.json").assert_refused("is a file")
