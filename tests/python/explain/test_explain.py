"""Explaining other trainers' logs, made here from shapes and PyTorch's message formats."""

import json
import math
import random
import re
import shlex
import subprocess
import sys
import textwrap

import pytest

import longtune
from longtune.hub import downloads
from shapes import SHAPES, write_config

MIB, GIB = 2**20, 2**30

FORMATS = {
    "cached": "CUDA out of memory. Tried to allocate {request} (GPU 0; {capacity} total capacity; "
    "{allocated} already allocated; {free} free; {unused} cached)",
    "reserved": "CUDA out of memory. Tried to allocate {request} (GPU 0; {capacity} total "
    "capacity; {allocated} already allocated; {free} free; {reserved} reserved in total by "
    "PyTorch)",
    "misspelled": "CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacty of "
    "{capacity} of which {free} is free. Process 7 has {process} memory in use. Of the allocated "
    "memory {allocated} is allocated by PyTorch, and {unused} is reserved by PyTorch but "
    "unallocated.",
    "current": "CUDA out of memory. Tried to allocate {request}. GPU  has a total capacity of "
    "{capacity} of which {free} is free. Including non-PyTorch memory, this process has {process} "
    "memory in use. Of the allocated memory {allocated} is allocated by PyTorch, with 46.00 MiB "
    "allocated in private pools (e.g., CUDA Graphs), and {unused} is reserved by PyTorch but "
    "unallocated.",
    "asynchronous": "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : {allocated}\nRequested               : {request}\n"
    "Device limit            : {capacity}\nFree (according to CUDA): {free}",
}

BACKWARD = ("torch/autograd/__init__.py", "backward")
LOSS = ("torch/nn/functional.py", "cross_entropy")
EVALUATION = ("transformers/trainer.py", "evaluation_loop")


def printed(size):
    return f"{size / GIB:.2f} GiB" if size > GIB else f"{size / MIB:.2f} MiB"


def out_of_memory(request, form="current", capacity=44.35 * GIB, unused=200 * MIB, others=0):
    request = math.ceil(request / (2 * MIB)) * 2 * MIB
    free = min(request / 2, GIB)
    process = capacity - free - others
    reserved = process - 500 * MIB
    sizes = {"request": request, "capacity": capacity, "free": free, "process": process}
    sizes |= {"reserved": reserved, "unused": unused, "allocated": reserved - unused}
    texts = {name: printed(size) for name, size in sizes.items()}
    return "torch.OutOfMemoryError: " + FORMATS[form].format(**texts)


def traceback(error, *frames):
    lines = [f'  File "lib/{file}", line 12, in {function}' for file, function in frames]
    return "\n".join(["Traceback (most recent call last):", *lines, error, ""])


def launch(batch=2, length=6000, devices=4, model="meta-llama/Llama-3.1-8B", more=""):
    return (
        f"$ torchrun --nproc_per_node={devices} train.py --model_name_or_path {model} \\\n"
        f"  --per_device_train_batch_size {batch} --max_seq_length {length} {more}\n"
    )


def logits(tokens=12000):
    return tokens * 128256 * 4


def ranked(text, rank):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def tokenizing(percent):
    return f"Map: {percent:3}%|###   | {percent}00/10000 [30:00<09:00, 3.39 examples/s]\n"


WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={}, OpType=ALLREDUCE)\n"
LAUNCHER = traceback("    raise ChildFailedError(\nerrors.ChildFailedError:\n  error_file: <N/A>")
STEP = "{'loss': 1.25, 'epoch': 0.1}\n"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        downloads.Hub, "download", lambda *_, **__: pytest.fail("It asked the hub.")
    )


@pytest.fixture
def write(tmp_path):
    def to_file(log, name="run.log"):
        (tmp_path / name).write_bytes(log if isinstance(log, bytes) else log.encode())
        return tmp_path / name

    return to_file


@pytest.fixture
def explain(write):
    return lambda log, **options: longtune.explain(log=write(log), **options)


@pytest.mark.parametrize(
    ("cause", "size", "frame", "arithmetic"),
    [
        ("logits", logits(), BACKWARD, "12,000 tokens (2 samples of 6,000) x 128,256 words x 4"),
        ("logits", logits(7001), LOSS, "The length is solved"),
        ("attention_scores", 2 * 32 * 6000**2 * 4, ("f.py", "softmax"), "32 heads x 6,000 x 6,000"),
        ("attention_workspace", 2 * 32 * 6016 * 128 * 4 * 189, BACKWARD, "(2 x 6,016 / 64 + 1)"),
        (
            "attention_mask",
            2 * 30000**2 * 2,
            ("m.py", "_update_causal_mask"),
            "16-bit attention mask",
        ),
        ("mlp_activation", 65536 * 14336 * 2, ("f.py", "silu"), "x 14,336 MLP units x 2 bytes"),
        ("model_states", 4096 * 14336 * 4, ("module.py", "_apply"), "8,030,261,248 parameters"),
        ("optimizer_step", 8030261248, ("torch/optim/adamw.py", "step"), "share of the model"),
        ("ddp_replica", 112 * MIB, ("distributed.py", "_ddp_init_helper"), "x (2 + 2) bytes"),
    ],
)
@pytest.mark.parametrize("form", FORMATS)
def test_each_tensor_is_named_in_each_format(explain, form, cause, size, frame, arithmetic):
    report = explain(launch() + traceback(out_of_memory(size, form), frame))
    assert report["cause"] == cause
    assert arithmetic in report["evidence"]
    assert report["confidence"] in ("likely", "certain")
    assert report["fix"]
    assert report["more_gpus"]


@pytest.mark.parametrize("frame", [LOSS, ("trainer_pt_utils.py", "nested_concat")])
def test_an_evaluations_logits_are_a_cause_of_their_own(explain, frame):
    report = explain(launch() + traceback(out_of_memory(logits(30000)), EVALUATION, frame))
    assert report["cause"] == "eval_logits"


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "asynchronous"])
@pytest.mark.parametrize(
    ("cause", "held"),
    [
        ("other_process", {"others": 30 * GIB}),
        ("fragmentation", {"unused": 10 * GIB}),
        ("unknown", {}),  # The process that is listed by a foreign id is our own.
    ],
)
def test_it_asks_who_filled_the_card(explain, form, cause, held):
    assert explain(traceback(out_of_memory(300 * MIB, form, **held)))["cause"] == cause


def test_a_small_request_blames_states_that_cannot_fit(explain):
    log = traceback(out_of_memory(112 * MIB), ("f.py", "silu"))
    assert explain(launch() + log)["cause"] == "model_states"
    assert explain(launch(more="--use_peft") + log)["cause"] == "mlp_activation"


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("bad_ordinal", "RuntimeError: CUDA error: invalid device ordinal"),
        ("bad_ordinal", "Duplicate GPU detected : rank 2 and rank 0 both on CUDA device 1000"),
        ("device_busy", "CUDA error: all CUDA-capable devices are busy or unavailable"),
        ("nccl_p2p", "NCCL WARN Cuda failure 'peer access is not supported between these two'"),
        ("nccl_p2p", "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType="),
        ("rank_timeout", WATCHDOG.format(150)),
        ("rank_timeout", tokenizing(61) + WATCHDOG.format(1)),
        ("rank_timeout", STEP + tokenizing(61) + WATCHDOG.format(1)),
        ("nccl_p2p", tokenizing(61) + STEP + WATCHDOG.format(1)),
        ("host_ram", "MemoryError"),
        ("nccl_p2p", tokenizing(100) + WATCHDOG.format(1)),
        ("rank_timeout", tokenizing(61) + traceback("RuntimeError: Socket Timeout")),
        ("rank_timeout", "store->get('0') got error: wait timeout after 600000ms, keys: /0"),
        ("rank_timeout", "DistStoreError: Timed out after 901 seconds waiting for clients. 3/4"),
        ("rank_timeout", "RuntimeError: Timed out waiting 60000ms for recv operation to complete"),
        ("rank_timeout", WATCHDOG.format(9) + "failed (exitcode: -9)"),
        ("host_ram", "failed (exitcode: -9)\n" + WATCHDOG.format(9)),
        ("shared_memory", "NCCL WARN Error: failed to extend /dev/shm/nccl-ab12 to 4096 bytes"),
        ("shared_memory", "NCCL WARN Error while creating shared memory segment nccl-shm-1"),
        ("shared_memory", "RuntimeError: unable to write to file </torch_7_1>: No space left"),
        (
            "shared_memory",
            traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.")
            + traceback("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly"),
        ),
        ("shared_memory", "failed (exitcode: -7) local_rank: 0\n" + LAUNCHER),
        ("host_ram", "failed (exitcode: -9) local_rank: 0"),
        ("host_ram", "Loading shards\nKilled\n"),
        ("host_ram", "run.sh: line 3:  4100 Killed                  python train.py"),
        ("host_ram", "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0"),
        ("host_ram", traceback("CUDA error: out of memory", ("stage3.py", "pin_memory"))),
        ("unknown", "JOB 5 CANCELLED DUE TO TIME LIMIT\nfailed (exitcode: -9)"),
        ("unknown", "Killed two birds with one stone"),
        ("other_process", traceback("CUDA error: out of memory", ("c10d.py", "barrier"))),
        ("unknown", "RuntimeError: CUDA error: out of memory"),
        ("unknown", traceback("KeyError: 'logits'", LOSS)),
    ],
)
def test_errors_without_a_size(explain, cause, log):
    assert explain(log)["cause"] == cause


def test_the_first_failure_explains_those_that_follow(explain):
    later = "collective operation timeout: WorkNCCL(SeqNum=1,\nfailed (exitcode: -9)\n"
    assert explain(traceback(out_of_memory(logits()), LOSS) + later)["cause"] == "logits"
    assert explain(traceback(out_of_memory(logits())) + later)["cause"] == "unknown"


@pytest.mark.parametrize(
    "error",
    [
        "KeyError: 'text'",
        "AssertionError",
        "OSError: [Errno 28] No space left on device",
        "RuntimeError: CUDA error: device-side assert triggered",
        "triton.OutOfResources: out of resource: shared memory, Required: 131072",
        "torch.distributed.DistBackendError: NCCL error in: Utils.hpp:1, unhandled system error",
        "Segmentation fault (core dumped)",
        "train.py: error: unrecognized arguments: --fast",
    ],
)
@pytest.mark.parametrize("after", ["", LAUNCHER], ids=["alone", "launched"])
def test_an_error_that_is_not_known_is_quoted(explain, error, after):
    report = explain(STEP + ranked(traceback(error, LOSS), 1) + after)
    assert report["cause"] == "unknown"
    assert error in report["evidence"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", WATCHDOG.format(1)),
        ("", "failed (exitcode: -9)"),
        ("", traceback("RuntimeError: Connection closed by peer")),
        ("", "Exception ignored in: <function __del__>\n" + traceback("AttributeError: no step")),
        ("", "x" * MIB),
        (traceback(out_of_memory(logits()), LOSS) + STEP, ""),
        (launch() + traceback(out_of_memory(logits()), LOSS) + launch(), ""),
    ],
    ids=["hang", "kill", "lost link", "clearing up", "long", "outlived", "earlier attempt"],
)
def test_an_exception_that_ended_the_run_is_not_put_down_to_another(explain, before, after):
    report = explain("step\n" * 100_000 + before + traceback("KeyError: 'text'") + after)
    assert report["cause"] == "unknown"
    assert "KeyError: 'text'" in report["evidence"]


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("logits", launch() + traceback(out_of_memory(logits()), LOSS) + "KeyError: 'text'"),
        ("host_ram", traceback("KeyError: 'text'") + STEP + "Killed"),
    ],
    ids=["after", "outlived"],
)
def test_a_second_error_is_quoted_and_lowers_the_confidence(explain, cause, log):
    report = explain(log)
    assert (report["cause"], report["confidence"]) == (cause, "possible")
    assert "KeyError: 'text'" in report["evidence"]


CROWDED = out_of_memory(300 * MIB, others=30 * GIB)
CAUGHT = f"WARNING: skipped a batch: {CROWDED}\n"
ABSENT = "DistStoreError: Timed out after 901 seconds waiting for clients. 3/4\n"
BAR = "Epoch 0:  3%|#  | 3/100 [00:01<00:30, loss=2.31]\n"


@pytest.mark.parametrize(
    "error",
    [
        "requests.exceptions.ConnectionError: Max retries exceeded",
        "torch.distributed.DistNetworkError: The server socket has failed to listen: EADDRINUSE",
        "FileNotFoundError: No such file: 'warnings/nccl/gloo/error_file.jsonl'",
    ],
)
@pytest.mark.parametrize(("before", "after"), [(CAUGHT + STEP, ""), ("", ABSENT)])
def test_no_word_in_an_exception_hides_it(explain, error, before, after):
    report = explain(before + traceback(error) + after)
    assert report["cause"] == "unknown"
    assert error in report["evidence"]


@pytest.mark.parametrize(
    ("error", "after", "verdict"),
    [
        ("RuntimeError: Connection reset by peer", ABSENT, ("rank_timeout", "possible")),
        ("KeyError: 'text'", traceback(CROWDED, LOSS), ("other_process", "certain")),
    ],
    ids=["lost link", "before a known error"],
)
def test_an_exception_that_is_not_blamed_is_still_quoted(explain, error, after, verdict):
    report = explain(traceback(error) + after)
    assert (report["cause"], report["confidence"]) == verdict
    assert error in report["evidence"]


@pytest.mark.parametrize(
    ("log", "cause", "confidence"),
    [
        (CAUGHT + STEP + "{'train_runtime': 9, 'train_loss': 1.1}", "other_process", "possible"),
        (CAUGHT + BAR + BAR, "other_process", "possible"),
        (CAUGHT + STEP + "Killed", "host_ram", "likely"),
        (CAUGHT + STEP + "CUDA error: invalid device ordinal", "bad_ordinal", "certain"),
        (traceback(CROWDED) + STEP + "JOB 5 CANCELLED DUE TO TIME LIMIT", "unknown", "none"),
        (traceback(CROWDED) + STEP + "Killed", "other_process", "possible"),
        (traceback(CROWDED) + BAR, "other_process", "certain"),
        (traceback(CROWDED) + traceback("    loss = 2 * a", LOSS), "other_process", "certain"),
    ],
    ids=["finished", "bars", "kill", "error", "time limit", "late loss", "last bar", "code"],
)
def test_an_error_that_training_outlived_is_not_trusted(explain, log, cause, confidence):
    report = explain(log)
    assert (report["cause"], report["confidence"]) == (cause, confidence)


@pytest.mark.parametrize(
    "form",
    [
        "Error while creating shared memory segment /dev/shm/nccl-a1 (size 4096), error: {} (1)",
        "Call to open failed : {}\nNCCL WARN Error while creating shared memory segment nccl-a1",
        "RuntimeError: unable to write to file </torch_7_1>: {} (1)",
    ],
)
def test_shared_memory_is_too_small_only_for_want_of_room(explain, form):
    assert explain(form.format("No space left on device"))["cause"] == "shared_memory"
    for reason in ["Permission denied", "Too many open files", "Read-only file system"]:
        report = explain(form.format(reason))
        assert (report["cause"], report["second_reading"]) == ("unknown", None)
        assert reason in report["evidence"]


@pytest.mark.parametrize("own", ["0 bytes", "300.00 MiB"])
def test_a_process_holds_at_least_what_pytorch_reserved(explain, own):
    message = re.sub(r"process has \S+ GiB", f"process has {own}", out_of_memory(300 * MIB))
    assert explain(message)["cause"] == "unknown"
    message = re.sub(
        r"process has \S+ GiB", f"process has {own}", out_of_memory(300 * MIB, others=30 * GIB)
    )
    assert explain(message)["cause"] == "other_process"


def test_others_are_not_blamed_where_the_request_had_room(explain):
    message = out_of_memory(300 * MIB, others=30 * GIB).replace("150.00 MiB is", "9.00 GiB is")
    assert explain(message)["cause"] == "unknown"
    report = explain(traceback(message, LOSS).replace("300.00 MiB", "5.00 GiB"))
    assert (report["cause"], report["confidence"]) == ("logits", "possible")
    assert "another limit" in report["evidence"]


def test_torchscripts_traceback_goes_on_from_pythons(explain):
    outer = traceback(
        "RuntimeError: The following operation failed in the TorchScript interpreter.",
        ("m.py", "_expand_mask"),
    )
    inner = traceback(out_of_memory(2 * 65536**2), ("m.py", "fill"))
    report = explain(outer + inner.replace("Traceback", "Traceback of TorchScript"))
    assert (report["cause"], report["confidence"]) == ("attention_mask", "likely")


@pytest.mark.parametrize(
    ("line", "devices"),
    [
        ("litgpt finetune --devices 6", 6),
        ("python a.py --devices=3 --num_nodes 2", 6),
        ("python a.py --devices 1,2,3", 3),
        ("python a.py --devices 3,", 1),
        ("python a.py --devices=3, --num_nodes 2", 2),
        ("python a.py --devices '[2, 5]'", 2),
        ("python ['a.py', '--devices', '3', '--fast']", 3),
        ("python a.py fit --trainer.devices 4 --trainer.num_nodes=2", 8),
        ("srun --gres=gpu:4 python a.py", 4),
        ("srun --gres=gpu:a100:4 --nodes 2 python a.py", 8),
        ("srun --gres=gpu:4 python a.py --trainer.devices 2,3,", 2),
        ("srun --gres=tmp:100 python a.py", 1),
        ("srun --gpus-per-node=a100:4 python a.py", 4),
        ("srun --gpus=a100:6 python a.py", 6),
        ("torchrun --nproc-per-node 4 --nnodes=2 a.py", 8),
        ("accelerate launch --num_processes 5 --num_machines 5 a.py", 5),
        ("accelerate launch --gpu_ids 2,5 a.py", 2),
        ("deepspeed --num_gpus=7 a.py", 7),
        ("deepspeed --include localhost:0,1,4 a.py", 3),
        ("mpirun -np 12 python a.py", 12),
        ("srun --gpus-per-node=4 --nodes=3 python a.py", 12),
        ("CUDA_VISIBLE_DEVICES=4,5,6 deepspeed a.py", 3),
        ("CUDA_VISIBLE_DEVICES=4,5,6 torchrun --nproc_per_node 2 a.py", 2),
        ("docker run --gpus all image python a.py", 1),
    ],
)
def test_the_devices_are_read_from_a_command(explain, line, devices):
    assert explain(f"$ {line}\nKilled")["job"]["devices"] == devices


def test_the_last_failed_attempt_counts(explain):
    first = launch(devices=9, more="--use_peft") + "CUDA error: invalid device ordinal\n"
    second = launch() + traceback(out_of_memory(logits()), BACKWARD)
    report = explain(first + second + launch(batch=1))
    assert report == explain(second)


def test_a_solved_size_alone_proves_nothing(explain):
    report = explain(traceback(out_of_memory(logits(7001))), model_name_or_path="Qwen/Qwen3-8B")
    assert (report["cause"], report["confidence"]) == ("unknown", "none")
    assert report["second_reading"]["confidence"] == "unproven"


def test_one_size_can_be_two_tensors(explain):
    report = explain(launch(1, 4096) + traceback(out_of_memory(logits(4096)), LOSS))
    assert report["cause"] == "logits"
    report = explain(launch(1, 4096, more="--use_peft") + traceback(out_of_memory(logits(4096))))
    assert (report["cause"], report["second_reading"]["cause"]) == ("logits", "model_states")
    assert "the embedding matrix" in report["second_reading"]["evidence"]


def interleaved(text):
    other = ranked(traceback("Connection closed", ("torch/optim/adamw.py", "step")), 1)
    own = ranked(text, 0).splitlines(keepends=True)
    return "".join(own[:-1]) + other + own[-1]


DAMAGE = {
    "interleaved": interleaved,
    "joined": lambda text: ranked(text, 3).replace("\n", " "),
    "wrapped": lambda text: "\n".join(textwrap.fill(line, 31) for line in text.splitlines()),
    "wrapped in words": lambda text: "\n".join(text[at : at + 7] for at in range(0, len(text), 7)),
    "coloured": lambda text: text.replace(" ", " \x1b[1;31m").replace(".", "\x1b[0m."),
    "a bar": lambda text: text.replace("allocate ", "allocate \r 12%|█▏ | 3/25 [00:07<00:51]", 1),
    "cut short": lambda text: text[: text.index("is free")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_reads_the_same(explain, damage):
    failure = traceback(out_of_memory(logits()), LOSS)
    assert explain(launch() + DAMAGE[damage](failure)) == explain(launch() + failure)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_log_from_windows_reads_the_same(explain, encoding):
    log = launch() + traceback(out_of_memory(logits()), LOSS)
    assert explain(log.replace("\n", "\r\n").encode(encoding)) == explain(log)


@pytest.mark.parametrize("filler", ["step 12, rate 1.5\n", "x"])
@pytest.mark.parametrize("shift", [-300, -190, -150, 0])
def test_a_failure_is_found_anywhere_in_a_long_log(explain, filler, shift):
    failure = traceback(out_of_memory(logits()), LOSS)
    noise = filler * MIB
    log = (launch() + noise)[: MIB + 80 + shift] + failure + noise[:MIB]
    assert explain(log) == explain(launch() + failure)


@pytest.mark.parametrize(
    "settings",
    [
        "['python', 'a.py', '--model_name', 'm/Qwen3-8B', '--batch-size', '3', '--max_len=70']",
        "Namespace(model_id='m/Qwen3-8B', micro_batch_size=3, cutoff_len=70, max_length=20)",
        '{"base_model": "m/Qwen3-8B", "micro_batch_size": 3, "sequence_len": 70}',
        "hub/models--m--Qwen3-8B/snapshots\nper_device_train_batch_size=3,\nmax_seq_length: 70",
        "Loading m/Qwen3-8B.\n--batch_size_training 3 --context_length 70",
    ],
)
def test_the_job_is_read_from_the_log(explain, settings):
    job = explain(settings)["job"]
    assert list(job.values())[:3] == ["m/Qwen3-8B", 3, 70]


def test_options_win_over_the_log(explain, tmp_path):
    config = write_config(tmp_path, "deepseek-llm-7b")
    options = {"per_device_train_batch_size": 3, "max_length": 5000, "devices": 7, "use_peft": True}
    log = launch() + traceback(out_of_memory(15000 * 102400 * 4), BACKWARD)
    report = explain(log, model_name_or_path=config, **options)
    assert report["job"] == {"model_name_or_path": str(config), **options}
    assert "(3 samples of 5,000) x 102,400 words" in report["evidence"]


def test_a_model_is_found_in_the_hubs_cache(explain, tmp_path):
    folder = tmp_path / "hub/models--some--model"
    (folder / "snapshots/abc").mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("abc")
    (folder / "snapshots/abc/config.json").write_text(json.dumps(SHAPES["deepseek-llm-7b"]))
    failure = traceback(out_of_memory(12000 * 102400 * 4), LOSS)
    assert explain(launch(model="some/model") + failure)["confidence"] == "certain"
    guessed = explain(launch(model="other/model") + failure)
    assert "if the model is like deepseek-ai/deepseek-llm-7b" in guessed["evidence"]
    assert guessed["plan"] is None


def test_a_family_that_cannot_be_trained_is_still_explained(explain, write):
    config = SHAPES["Llama-2-7B"] | {"model_type": "gemma2", "vocab_size": 250000}
    log = launch() + traceback(out_of_memory(12000 * 250000 * 4), BACKWARD)
    report = explain(log, model_name_or_path=write(json.dumps(config), "shape"))
    assert (report["cause"], report["plan"]) == ("logits", None)
    assert "gemma2" in report["no_plan"]


@pytest.mark.parametrize(("devices", "fits"), [(4, True), (1, False)])
def test_the_plan_is_that_of_the_plan_command(explain, tmp_path, devices, fits):
    plan = explain(launch(devices=devices) + traceback(out_of_memory(logits()), LOSS))["plan"]
    own = longtune.plan(
        model_name_or_path=write_config(tmp_path, "Llama-3.1-8B"),
        hardware=f"{devices}xA40",
        max_length=6000,
        per_device_train_batch_size=2,
    )
    assert (plan["card"], plan["fits"], own["fits"]) == ("A40", fits, fits)
    assert plan["longest_length"] == pytest.approx(own["longest_length"], rel=0.02)
    assert plan["command"].startswith("longtune sft --model_name_or_path meta-llama/Llama-3.1-8B")
    assert plan["fits_with"] == (None if fits else "--offload disk")


def test_the_text_gives_the_trainers_fix_before_the_plan(command, write):
    outcome = command("explain", write(launch() + traceback(out_of_memory(logits())), "run.json"))
    parts = ["logits (likely)", "128,256 words", "more GPUs", "--use_liger_kernel", "longtune sft"]
    places = [outcome.out.index(part) for part in parts]
    assert outcome.code == 0
    assert places == sorted(places)


@pytest.mark.parametrize("words", [[], ["--json"]])
def test_a_log_cannot_steer_the_terminal_or_the_shell(command, write, words):
    name = '"\x1b]0;title\x07\x1b[2J\x08\x9b\u202e$(touch x);Llama-3.1-8B"'
    log = write(launch(model=name) + traceback(out_of_memory(logits()), LOSS))
    out = command("explain", log, *words).out
    assert all(letter == "\n" or " " <= letter <= "~" for letter in out)
    assert "\\u" not in out
    line = json.loads(out)["plan"]["command"] if words else out.splitlines()[-1]
    assert shlex.split(line)[3].strip() == "$(touch x);Llama-3.1-8B"


@pytest.mark.parametrize(
    "log", [b"", b"All went well.\n", random.Random(0).randbytes(MIB)], ids=len
)
def test_unrelated_input_is_unknown(command, write, log):
    outcome = command("explain", write(log), "--json")
    assert (outcome.code, json.loads(outcome.out)["cause"]) == (0, "unknown")


def test_bad_arguments_are_refused(command, write, tmp_path):
    command("explain", "absent.log").assert_refused("absent.log", "No such file")
    command("explain", tmp_path).assert_refused(tmp_path, "directory")
    command("explain").assert_refused("LOG")
    command("explain", "a.log", "b.log").assert_refused("b.log")
    config = write("{}", "config.json")
    command("explain", write(""), "--model_name_or_path", config).assert_refused("vocab_size")


def test_standard_input_is_streamed_without_pytorch():
    script = (
        "import longtune, sys\n"
        "cause = longtune.explain('-')['cause']\n"
        "peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0]\n"
        "print(cause, 'torch' in sys.modules, int(peak) < 100 * 1024)"
    )
    log = b"x" * (128 * MIB) + b"CUDA error: invalid device ordinal"
    done = subprocess.run(
        [sys.executable, "-c", script], input=log, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"bad_ordinal", b"False", b"True"]


def test_the_command_for_two_hosts_starts_on_both(explain):
    plan = explain(launch(devices=16) + traceback(out_of_memory(logits()), LOSS))["plan"]
    assert plan["command"].startswith("torchrun --nnodes 2 --nproc_per_node 8 ")
