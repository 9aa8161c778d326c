"""`explain` names the cause of another trainer's failure, and says how sure it is."""

import json
import re

import pytest

from shapes import SHAPES
from trainer_logs import (
    BACKWARD,
    EVALUATION,
    FORMATS,
    GIB,
    LAUNCHER,
    LOSS,
    MIB,
    STEP,
    WATCHDOG,
    launch,
    logits,
    out_of_memory,
    ranked,
    tokenizing,
    traceback,
)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("cause", "size", "frame", "arithmetic"),
    [
        (
            "logits",
            logits(),
            BACKWARD,
            "12,000 tokens (2 samples of 6,000) x 128,256 vocabulary entries x 4",
        ),
        ("logits", logits(7001), LOSS, "The length is inferred"),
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


def test_a_hybrids_size_counts_its_linear_attention(explain, tmp_path):
    sizes = {"vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Qwen3.5-397B-A17B"] | sizes))
    log = launch(1, 1000) + traceback(out_of_memory(2 * 396_346_350_336))
    assert "the whole model" in explain(log, model_name_or_path=tmp_path)["evidence"]


def test_the_experts_of_one_layer_are_one_tensor(explain, tmp_path):
    sizes = {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    config = {"model_type": "qwen3_moe", **sizes, "num_attention_heads": 32, "head_dim": 128}
    config |= {"intermediate_size": 6144, "num_experts": 128, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    log = launch(1, 1000, more="--use_peft") + traceback(out_of_memory(768 * MIB))
    report = explain(log, model_name_or_path=tmp_path)
    assert "gate_up_proj of all experts of one layer" in report["evidence"]
    assert report["plan"]["fits"]
