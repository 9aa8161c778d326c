"""Whole steps of every command on PyTorch's real CUDA code, over a driver that records its calls.

The stand-in checks the CUDA back end against what we believe of PyTorch, and these tests against
PyTorch itself. No kernel computes, so they say nothing about values.
"""

import functools
import itertools
import re

import pytest

import recorder
import runs
import sums
import tiny

MIB = 2**20
# Allowances within the reserve: for the context and for cuBLAS's kernels, which the mock does not
# take, and for the rounding of PyTorch's allocator.
UNUSED_ALLOWANCE_BYTES = (640 + 256) * MIB
ROUNDING_BYTES = 32 * MIB

TF32_MATMUL = ("matmul", "compute", "tf32")

TILES = {"tile_tokens": 32}
TEXTS = [{"text": "a text to encode " * count} for count in (1, 4, 2, 3, 1, 2)]
TRIPLES = [{"query": f"q{n} " * n, "positive": "yes " * n, "negative": "no"} for n in range(1, 5)]
EXAMPLES = [{"messages": tiny.conversation(f"question {n}", "answer " * n)} for n in range(1, 5)]
PAIRS = tiny.pairs([(9, 30, 41), (25, 7, 20)])  # of 89 and 77 tokens
SAMPLING = {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
EIGHT_BIT = {"optim": "adamw_8bit", "save_strategy": "steps"}
QLORA_ON_EXPERTS = {
    "use_peft": True,
    "load_in_4bit": True,
    "lora_dropout": 0,
    "lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
# Temporaries are largest with a real model's heads, in a full tile of many samples.
LONG = {
    "model": "wide",
    "dataset": tiny.rows([8192] + [256] * 32),
    "layout": {"tile_tokens": 8192, "row_tokens": 8192},
}
# Two tiles that are a little longer than a fixed shape, in an arena with room for the trials.
RAGGED = {
    "model": "wide",
    "dataset": tiny.rows([3900]),
    "layout": {"tile_tokens": 2048, "row_tokens": 32768},
}


def job(command, ranks=1, *, waits=(1, 1, 1), model="small", **options):
    """`waits` is how often the host waits for the device in each step."""
    return {"command": command, "ranks": ranks, "waits": waits, "model": model, "options": options}


def training(command, ranks, dataset, **options):
    """Three steps, each on all samples."""
    steps = {"batch_size": len(dataset), "max_steps": 3, "layout": TILES, "output_dir": "."}
    return job(command, ranks, dataset=dataset, **runs.DEFAULTS | steps | options)


def sft(ranks=1, dataset=None, **options):
    return training("sft", ranks, dataset or tiny.rows(), **options)


def dpo(ranks=1, *, rows, **options):
    """The reference model's pass comes first, and waits twice like any that only goes forward."""
    return training("dpo", ranks, PAIRS, waits=(2, *[1 + rows] * 3), **options)


def spin(ranks=1, **options):
    """Generation, and then DPO on one row."""
    options |= {"iterations": 1, "max_new_tokens": 4, "layout": {**TILES, "row_tokens": 1024}}
    return training("spin", ranks, EXAMPLES, waits=(1, 1, 1, 2, 2, 2, 2), **options)


def contrast(ranks=1, **options):
    return training("embed", ranks, TRIPLES, waits=(2, 2, 2), **options)


def mntp(ranks=1, **options):
    return training("embed", ranks, TEXTS, objective="mntp", max_length=32, **options)


def encode(ranks=1, dataset=TEXTS, **options):
    batches = {"dataset": dataset * 3, "batch_size": len(dataset), "waits": (2, 2, 2)}
    return job("encode", ranks, output_file="vectors.npy", **batches | options)


def generate(ranks=1, **options):
    """The prompts take two steps. No mark ends the last step of a generation."""
    prompts = {"dataset": tiny.prompts([40, 5, 9]), "layout": TILES, "max_new_tokens": 3}
    return job("generate", ranks, output_file="answers.jsonl", **prompts | options)


def chat(ranks=1, **options):
    return job("chat", ranks, max_new_tokens=4, **options) | {"typed": "Hello\n"}


JOBS = {
    "sft": sft(eval_dataset=tiny.rows(), eval_steps=3, save_strategy="steps"),
    "sft-lora": sft(use_peft=True, lora_dropout=0.1),
    "sft-host": sft(layout={**TILES, "keep": "input", "homes": "host"}),
    "sft-lora-disk": sft(use_peft=True, layout={**TILES, "keep": "attention", "homes": "disk"}),
    "sft-qlora-ring": sft(2, use_peft=True, load_in_4bit=True, context_parallel=2),
    "sft-long": sft(**LONG),
    "sft-ragged": sft(**RAGGED),
    "sft-by-matmuls": sft(**RAGGED | {"model": "heads-of-512"}),
    "sft-long-plain": sft(**LONG, backend="torch", use_peft=True, lora_dropout=0.1),
    "sft-8bit-tensor-host": sft(2, **EIGHT_BIT, layout={**TILES, "tensor": 2, "homes": "host"}),
    "sft-8bit-sharded": sft(2, **EIGHT_BIT, layout={**TILES, "data": 2}),
    "sft-8bit-plain": sft(2, **EIGHT_BIT, backend="torch", layout={**TILES, "tensor": 2}),
    "sft-ring": sft(2, context_parallel=2),
    "sft-sharded-disk": sft(2, layout={**TILES, "data": 2, "homes": "disk"}),
    "sft-lora-tensor": sft(2, use_peft=True, tensor_parallel=2),
    "sft-beside-lora-ring": sft(
        2,
        use_peft=True,
        context_parallel=2,
        trainable_token_indices=[5, 9],
        lora_modules_to_save=["norm"],
    ),
    "sft-experts": sft(model="experts", router_aux_loss_coef=0.1),
    "sft-experts-qlora-tensor": sft(2, model="experts", tensor_parallel=2, **QLORA_ON_EXPERTS),
    "sft-hybrid": sft(**RAGGED | {"model": "hybrid"}),
    "sft-hybrid-lora-ring": sft(2, model="hybrid", use_peft=True, context_parallel=2),
    "sft-hybrid-plain": sft(model="hybrid", backend="torch"),
    "dpo": dpo(rows=2, layout={**TILES, "row_tokens": 96}),
    "dpo-ring": dpo(2, rows=1, layout={**TILES, "context": 2, "row_tokens": 256}),
    "spin": spin(),
    "spin-ring": spin(2, context_parallel=2),
    "contrast": contrast(use_peft=True, layout={**TILES, "row_tokens": 32}),
    "contrast-sharded": contrast(2, layout={**TILES, "data": 2}),
    "mntp": mntp(),
    "mntp-tensor": mntp(2, tensor_parallel=2),
    "encode-long": encode(**LONG),
    "encode-ring": encode(2, context_parallel=2),
    "generate-host": generate(layout={**TILES, "homes": {"weights": "host"}}),
    "generate-tensor": generate(2, tensor_parallel=2, **SAMPLING),
    "generate-plain": generate(backend="torch", **SAMPLING),
    "generate-4-bit": generate(load_in_4bit=True),
    "generate-4-bit-plain": generate(load_in_4bit=True, backend="torch"),
    "generate-experts": generate(model="experts", load_in_4bit=True),
    # The longest prompt stops at its bookmark, which takes one more step. Every recorded token is
    # 0, so the tokenizer gets another EOS.
    "generate-hybrid": generate(model="hybrid", waits=(1,) * 4, eos_token="~"),
    "generate-hybrid-plain": generate(
        model="hybrid", waits=(1,) * 4, eos_token="~", backend="torch"
    ),
    "chat": chat(),
    "chat-pipeline": chat(2, pipeline_parallel=2),
}
# Between them, the other jobs have each command, each kind of layout and each home.
SLOW = {"sft-lora-disk", "dpo-ring", "spin-ring", "contrast", "mntp-tensor", "encode-ring", "chat"}
SLOW |= {"sft-hybrid-lora-ring", "sft-hybrid-plain", "generate-hybrid-plain"}
FUSED = [name for name, each in JOBS.items() if "backend" not in each["options"]]
ON_TWO_RANKS = [name for name, each in JOBS.items() if each["ranks"] == 2]

# A run on a new card begins with the self-test, and would stop there. So these come first.
SELF_TESTS = {f"self-test-{kind}": job("doctor", backend=kind) for kind in ("auto", "torch")}
# Trials of attention wait, and run PyTorch's kernels. Later jobs find their verdicts.
TRIALS = {"trials": sft(**RAGGED)}
TRIED_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
# With FlashAttention-3 the card is a new one, so it goes through both again.
WITH_FLASH_3 = {
    name: each | {"flash_3": True}
    for name, each in {
        "flash-3-self-test": job("doctor"),
        "flash-3-trials": sft(**RAGGED),
        "flash-3": sft(**RAGGED),
    }.items()
}
SLOW |= WITH_FLASH_3.keys()

# The plain form of the experts' matmuls waits for the routing, so this is not among the jobs.
PLAIN_EXPERTS = {"plain-experts": sft(**LONG | {"model": "wide-experts"}, backend="torch")}
SLOW |= PLAIN_EXPERTS.keys()

FAULTS = {
    "none": "None",
    "item": "x[0, 0].item()",
    "clone": "x.clone()",
    "transposed clone": "x.t().contiguous()",
    "cast": "x.float()",
    "allocation": f"x.new_empty({64 * MIB})",
}
FAULTY = {"faulty": sft(max_steps=len(FAULTS)) | {"faults": list(FAULTS.values())}}
BROKEN_LINKS = {
    "loses": sft(2) | {"link": "loses"},
    "hangs": generate(2, connect_timeout=3) | {"link": "hangs"},
}
SLOW |= {"hangs", "sft-8bit-tensor-host", "sft-8bit-plain", "sft-experts-qlora-tensor"}


def cases(names):
    return [sums.slow(name) if name in SLOW else name for name in names]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("recorded")
    # All logits are 0, so a greedy answer is token 0 again and again.
    small = tiny.FAMILIES["qwen3-biases-windows"] | {"num_hidden_layers": 2, "eos_token_id": 1}
    tiny.write_tokenizer(tiny.write_gpu_model(folder / "small", **small))
    tiny.write_gpu_model(
        folder / "wide",
        hidden_size=64,
        num_hidden_layers=1,
        max_position_embeddings=8192,
        **TRIED_HEADS,
    )
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 512}
    tiny.write_gpu_model(
        folder / "heads-of-512",
        hidden_size=64,
        num_hidden_layers=1,
        max_position_embeddings=8192,
        **heads,
    )

    experts = tiny.MIXTURES["gpt_oss"] | {"eos_token_id": 1}
    tiny.write_tokenizer(tiny.write_gpu_model(folder / "experts", **experts))
    experts |= {"intermediate_size": 2048, "max_position_embeddings": 8192}
    tiny.write_gpu_model(folder / "wide-experts", **experts)

    hybrid = tiny.HYBRIDS["qwen3_5"] | {"eos_token_id": 1, "max_position_embeddings": 8192}
    hybrid |= TRIED_HEADS
    hybrid |= {"linear_num_value_heads": 24, "linear_key_head_dim": 128}  # Tiles have two pieces.
    tiny.write_tokenizer(tiny.write_gpu_model(folder / "hybrid", **hybrid))

    def placed(name, each):
        options = each["options"] | {"device": "cuda", "devices": each["ranks"]}
        if each["command"] != "doctor":
            options |= {"model_name_or_path": folder / each["model"], "threads": 1}
        for output in {"output_dir", "output_file"} & options.keys():
            options[output] = folder / name / options[output]
        return each | {"options": options}

    jobs = SELF_TESTS | TRIALS | JOBS | PLAIN_EXPERTS | WITH_FLASH_3 | FAULTY | BROKEN_LINKS
    if not pytestconfig.getoption("all"):
        jobs = {name: each for name, each in jobs.items() if name not in SLOW}
    return recorder.record(folder, {name: placed(name, each) for name, each in jobs.items()})


@pytest.fixture
def ranks(recordings, name):
    """The job's recordings. Only those of a whole run are worth reading."""
    for rank in recordings[name]:
        assert rank.result is not None, rank.output
    return recordings[name]


def of_kind(calls, *kinds):
    return [call for call in calls if call[0] in kinds]


def host_waits(calls):
    """The driver also waits in freeing or pinning memory, and in a copy of memory not pinned."""
    unpinned_copies = [call for call in of_kind(calls, "copy") if "pageable" in call]
    return len(of_kind(calls, "wait", "free", "pin", "unpin") + unpinned_copies)


# What the fused back end asks of PyTorch, besides matmuls.
EXPECTED_KERNELS = {
    "fill": r"FillFunctor",
    "attention": r"flash_fwd_kernel",
    "cudnn": r"^cudnn$",
    "transpose": r"gpu_kernel_impl_nocast<.*direct_copy_kernel_cuda.*lambda\(float\)",
    "backward": r"flash_bwd_dot_do_o_kernel",
    "rest of backward": r"flash_bwd_(dq_dk_dv|convert_dq)",
    "sum over a group of heads": r"reduce_kernel<.*sum_functor<c10::BFloat16",
}


@functools.cache
def purpose_of(kernel):
    return next((use for use, text in EXPECTED_KERNELS.items() if re.search(text, kernel)), None)


def is_a_rings_sum(call):
    return call[:2] == ("kernel", "other") and "CUDAFunctor_add" in call[2]


def unasked_work(calls):
    """PyTorch's copies and kernels, but for the expected ones.

    The only copy among those transposes the log-sum-exp: once after the attention of a tile with
    one block, and once before attention's backward.
    """
    copies = [call for call in of_kind(calls, "copy") if call[1] == "pytorch" or call[2] == call[3]]
    kernels = [call for call in of_kind(calls, "kernel") if purpose_of(call[2]) != "fill"]
    kernels = list(itertools.filterfalse(is_a_rings_sum, kernels))
    purposes = [None, *(purpose_of(kernel[2]) for kernel in kernels), None]

    def is_asked(before, own, after):
        if own == "transpose":
            return before in ("attention", "cudnn") or after in ("backward", "cudnn")
        return own is not None

    return copies + [
        kernel for at, kernel in enumerate(kernels) if not is_asked(*purposes[at : at + 3])
    ]


def allocations(calls):
    return [int(size) for _, _, size in of_kind(calls, "allocate")]


def bytes_over_the_plan(rank):
    """How far the most that was taken from the card exceeds the arena and the reserve."""
    signs = {"allocate": 1, "free": -1}
    changes = (signs[kind] * int(size) for kind, _, size in of_kind(rank.calls, *signs))
    device = rank.result["plan"]["device"]
    planned = device["arena_bytes"] + device["reserve_bytes"] - UNUSED_ALLOWANCE_BYTES
    return max(itertools.accumulate(changes)) - planned


@pytest.mark.parametrize("name", cases(JOBS))
def test_pytorch_accepts_every_call_and_matmuls_sum_in_float32(ranks, name):
    """Only a fused delta rule may round float32 factors to TF32, and later jobs may not."""
    has_tf32 = JOBS[name]["model"] == "hybrid" and name in FUSED
    for card, rank in enumerate(ranks):
        assert of_kind(rank.calls, "context") == [("context", str(card))]
        for call in of_kind(rank.calls, "kernel", "fused", "set"):
            assert call[1] == ("other" if is_a_rings_sum(call) else "compute")
        for step in rank.steps:
            matmuls = set(of_kind(step, "matmul")) - ({TF32_MATMUL} if has_tf32 else set())
            assert matmuls == {("matmul", "compute", "float32")}
        assert any(TF32_MATMUL in step for step in rank.steps) == has_tf32


@pytest.mark.parametrize("name", cases(JOBS))
def test_the_host_waits_only_for_a_steps_results(ranks, name):
    for rank in ranks:
        assert tuple(map(host_waits, rank.steps)) == JOBS[name]["waits"]


@pytest.mark.parametrize("name", cases(FUSED))
def test_pytorch_copies_nothing_unasked(ranks):
    for rank in ranks:
        assert of_kind(rank.calls, "fused"), rank.output
        assert unasked_work(rank.calls) == []


@pytest.mark.parametrize("name", cases(JOBS | PLAIN_EXPERTS))
def test_pytorchs_allocator_stays_within_the_reserve(ranks):
    for rank in ranks:
        assert bytes_over_the_plan(rank) <= 0
        # The temporaries were taken before, so the first step adds only room for small blocks.
        assert sum(sum(allocations(step)) for step in rank.steps) <= ROUNDING_BYTES
        assert not any(map(allocations, rank.steps[1:]))


@pytest.mark.parametrize("name", cases(ON_TWO_RANKS))
def test_what_one_rank_sends_the_other_receives(ranks):
    assert all(of_kind(step, "send", "receive") for step in ranks[0].steps[-3:])
    for own, other in itertools.permutations(range(2)):
        sends = of_kind(ranks[own].calls, "send")
        assert {peer for _, peer, _ in sends} == {str(other)}
        receives = [("receive", str(own), size) for _, _, size in sends]
        assert of_kind(ranks[other].calls, "receive") == receives
        assert of_kind(ranks[own].calls, "communicator") == [("communicator", str(own))]


@pytest.mark.parametrize("name", ["sft-sharded-disk"])
def test_a_rings_sum_waits_for_its_addend_and_does_not_stop_the_compute_stream(ranks):
    calls = ranks[0].steps[-1]
    sums = [at for at, call in enumerate(calls) if is_a_rings_sum(call)]
    assert sums
    for at in sums:
        assert calls[at - 2 : at] == [("group_end",), ("order", "other")]
    # Before its exchange, a sum waits for the compute stream, which in the end waits for the sum.
    for before, at in itertools.pairwise([0, *sums]):
        assert calls[before:at].count(("order", "other")) >= 2
    assert ("order", "compute") in calls[sums[-1] :]


@pytest.mark.parametrize("name", ["sft-ring"])
def test_all_ranks_plan_with_the_speeds_that_they_measured(ranks):
    first, second = (rank.result["plan"] for rank in ranks)
    assert first == second
    speeds = first["measured_speeds"]
    assert speeds.keys() == {"host_copy_bytes_a_second", "within_host_bytes_a_second"}
    assert "Measured on all ranks at once" in ranks[0].output


def test_bytes_that_do_not_arrive_end_the_run(recordings):
    """No launcher holds the ranks' store here, so the second may hear only that the first left."""
    first, second = recordings["loses"]
    assert "MachineError" in first.output
    assert re.search(r"received other bytes.*\n.*export NCCL_P2P_DISABLE=1", first.output)
    assert second.result is None
    assert second.steps == []


@pytest.mark.slow
def test_a_first_exchange_that_hangs_ends_the_run_with_one_message(recordings):
    outputs = [rank.output for rank in recordings["hangs"]]
    assert all("The rank ended with 4." in output for output in outputs)
    for said in ("did not finish in 3 s", "export NCCL_P2P_DISABLE=1"):
        assert "".join(outputs).count(said) == 1


@pytest.mark.parametrize("name", SELF_TESTS)
def test_a_card_that_computes_nothing_fails_the_self_test(ranks):
    [rank] = ranks
    assert not rank.result["ok"]
    assert "The self-test of fill failed" in rank.result["error"]


@pytest.mark.parametrize("name", TRIALS)
def test_a_card_that_computes_nothing_fails_the_trials_of_attention(ranks):
    """PyTorch and cuDNN's front end have then accepted each shape, within the reserve."""
    [rank] = ranks
    faults = [each["fault"] for each in rank.result["attention"]]
    assert ["differ from the reference" in fault for fault in faults] == [True] * 18, faults
    assert bytes_over_the_plan(rank) <= 0
    assert not any(cudnn_calls(step) for step in rank.steps)


def cudnn_calls(calls):
    return calls.count(("kernel", "compute", "cudnn"))


@pytest.mark.parametrize("name", ["sft-ragged"])
def test_cudnn_gets_every_block_of_a_long_sample_and_builds_its_graphs_once(ranks):
    [rank] = ranks
    assert [cudnn_calls(step) for step in rank.steps] == [2 * 3] * 3
    assert [len(of_kind(step, "graph")) for step in rank.steps] == [2 * 2, 0, 0]


@pytest.mark.parametrize("name", cases(["flash-3"]))
def test_flash_attention_3_gets_the_strips_that_cudnn_leaves(ranks):
    [rank] = ranks
    assert bytes_over_the_plan(rank) <= 0
    for step in rank.steps:
        assert (step.count(("mark", "flash_3")), cudnn_calls(step)) == (2 * 4, 2 * 3)
        assert not any("flash" in kernel for _, _, kernel in of_kind(step, "kernel"))
        assert host_waits(step) == 1


@pytest.mark.parametrize("name", FAULTY)
def test_deliberate_faults_are_noticed(ranks):
    [rank] = ranks
    steps = dict(zip(FAULTS, rank.steps, strict=True))

    def noticed_by(check):
        return [fault for fault, step in steps.items() if check(step)]

    assert noticed_by(lambda step: host_waits(step) != 1) == ["item"]
    assert noticed_by(unasked_work) == ["item", "clone", "transposed clone", "cast"]
    assert noticed_by(lambda step: sum(allocations(step)) > ROUNDING_BYTES) == ["allocation"]
    assert bytes_over_the_plan(rank) > 0
