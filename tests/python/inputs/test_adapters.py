"""Adapters that PEFT loads are loaded with its result, or refused for the true reason."""

import dataclasses

import peft
import pytest
import safetensors.torch
import torch
import transformers

import longtune
import probes
import ranks
import reference
import runs
import tiny
import tolerance
from encoders import Encoder

# It lacks layers and modules, and has several ranks and scales.
UNEVEN = {
    "target_modules": ["q_proj", "o_proj", "down_proj"],
    "exclude_modules": ["layers.0.self_attn.q_proj", "1.mlp.down_proj"],
    "rank_pattern": {r"layers\.[01]\.self_attn.o_proj": 7, "2.self_attn.q_proj": 1, "o_proj": 2},
    "alpha_pattern": {"^model.layers.2.mlp.down_proj": 11, "1.self_attn.o_proj": 2},
    "use_rslora": True,
}
PLACEMENTS = {
    "full name": {"target_modules": ["model.layers.1.self_attn.q_proj"]},
    "pattern": {"target_modules": r"^(model(?=\.).*\.[02]\..*\.(?:v|up)_proj)$"},
    "layer 0": {"target_modules": ["k_proj"], "layers_to_transform": 0},
    "layers and a full name": {
        "target_modules": ["v_proj", "model.layers.0.mlp.up_proj"],
        "layers_to_transform": [1, 2],
        "layers_pattern": "layers",
    },
    "excluded by a pattern": {"exclude_modules": r".*\.1\..*|.*gate_proj"},
    "uneven": UNEVEN,
}


@pytest.fixture(scope="module")
def uneven(model, tmp_path_factory):
    return tiny.write_adapter(tmp_path_factory.mktemp("uneven"), model, **UNEVEN)


def edit(adapter, **changes):
    with tiny.editing(adapter / "adapter_config.json") as config:
        config.update(changes)


def assert_merges_as_in_peft(model, adapter, folder):
    longtune.merge(adapter=adapter, output_dir=folder)
    expected = reference.load(model, adapter).merge_and_unload().state_dict()
    tolerance.assert_tensors_close(runs.read_weights(folder), expected, tolerance.FLOAT32_ROUNDING)


@pytest.mark.parametrize("fields", PLACEMENTS.values(), ids=PLACEMENTS)
def test_an_adapter_on_some_modules_trains_is_saved_and_merges(model, tmp_path, out, fields):
    adapter = tiny.write_adapter(tmp_path / "adapter", model, **fields)
    probes.assert_parity(model, tiny.rows(), out, adapter=adapter)
    assert_merges_as_in_peft(model, adapter, tmp_path / "merged")
    assert_merges_as_in_peft(model, out, tmp_path / "merged again")


def test_what_it_lacks_stays_absent_through_steps_and_a_resume(model, uneven, train, out):
    options = {"learning_rate": 1e-2, "weight_decay": 0.1}
    peer = reference.load(model, uneven)
    log = reference.train(peer, [tiny.rows()] * 3, **options)
    options |= {"adapter": uneven, "max_steps": 3, "batch_size": len(tiny.LENGTHS)}
    run = train(**options)
    expected = [line["loss"] for line in log]
    assert run.logged("loss") == pytest.approx(expected, abs=tolerance.LATER_LOSS)
    assert run.result["plan"]["trained_parameters"] == peer.get_nb_trainable_parameters()[0]
    options |= {"output_dir": out, "save_strategy": "steps", "resume_from_checkpoint": "auto"}
    train(stop_after_n_steps=1, **options)
    tolerance.assert_same_bits(train(**options).weights, run.weights)


def test_it_answers_as_in_peft(model, uneven, tmp_path):
    prompts, path = tiny.prompts(), tmp_path / "answers.jsonl"
    longtune.generate(adapter=uneven, dataset=prompts, output_file=path, max_new_tokens=4)
    ids = [prompt["input_ids"] for prompt in prompts]
    assert runs.completions(path) == reference.greedy_answers(model, ids, uneven, max_new_tokens=4)


@pytest.mark.slow
def test_so_it_does_on_several_ranks(model, uneven, tmp_path):
    steps = [
        probes.probe(model, tiny.rows(), tmp_path / axis, adapter=uneven, layout={axis: 2})
        for axis in ("data", "tensor")
    ]
    answers = {"command": "generate", "adapter": uneven, "dataset": tiny.prompts()}
    answers |= {"output_file": tmp_path / "a.jsonl", "max_new_tokens": 4, "layout": {"pipeline": 2}}
    ranks.run_all(2, tmp_path, [*steps, answers])
    _, expected = reference.loss_and_gradients(reference.load(model, uneven), tiny.rows())
    for step in steps:
        tolerance.assert_tensors_close(probes.probed(step)[1], expected, tolerance.GRADIENT)
    ids = [prompt["input_ids"] for prompt in tiny.prompts()]
    assert runs.completions(answers["output_file"]) == reference.greedy_answers(
        model, ids, uneven, max_new_tokens=4
    )


def test_one_made_on_a_bare_model_encodes_over_a_merged_one(model, uneven, tmp_path, out):
    config = peft.LoraConfig(
        target_modules=r"layers\.[02]\.mlp\..*_proj",
        rank_pattern={"^layers.2.mlp.up_proj": 2},
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    bare = tmp_path / "bare"
    peft.get_peft_model(transformers.AutoModel.from_pretrained(model), config).save_pretrained(bare)
    texts = ["One text", "Another"]
    rows = [{"query": text, "positive": text[::-1]} for text in texts]
    options = {"adapter": bare, "peft_model_name_or_path": uneven}
    runs.train("embed", dataset=rows, output_dir=out, max_steps=1, **options)
    for adapter in (bare, out):
        found = torch.from_numpy(longtune.encode(texts, **options | {"adapter": adapter}))
        expected = Encoder(model, adapter, uneven).vectors(texts).detach()
        assert tolerance.relative_error(found, expected) < 10 * tolerance.FLOAT32_ROUNDING


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("exclude_modules", ["v_proj"]),
        ("exclude_modules", r".*\.2\.self_attn.*"),
        ("target_modules", ".*_attn.*"),
        ("target_modules", ["q_proj", "proj"]),
        ("layers_to_transform", [0, 1]),
    ],
    ids=str,
)
def test_tensors_that_peft_would_leave_out_are_refused(command, job, own_adapter, key, value):
    edit(
        own_adapter,
        target_modules=[f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")],
    )
    edit(own_adapter, **{key: value})
    command("sft", *job, "--adapter", own_adapter).assert_refused(key, "PEFT would leave out")


def test_a_tensor_that_the_config_calls_for_must_be_there(command, job, own_adapter):
    kept = {name: w for name, w in runs.read_weights(own_adapter).items() if ".2." not in name}
    safetensors.torch.save_file(kept, own_adapter / "adapter_model.safetensors")
    command("sft", *job, "--adapter", own_adapter).assert_refused("no tensor", "layers.2")


@pytest.mark.parametrize("pattern", [r".*(?<!\.1)\.mlp\.up_proj", r"\A.*0\.mlp\.up_proj\Z"])
def test_the_tensors_speak_for_a_pattern_that_only_python_reads(model, tmp_path, capfd, pattern):
    adapter = tiny.write_adapter(tmp_path / "adapter", model, target_modules=pattern)
    assert_merges_as_in_peft(model, adapter, tmp_path / "merged")
    assert "cannot read the pattern in target_modules" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_fields_without_effect_are_accepted(tmp_path, capfd):
    model = tiny.write_model(tmp_path / "model")
    adapter = tiny.write_adapter(tmp_path / "adapter", model, bias="all")
    edit(adapter, fan_in_fan_out=True, init_lora_weights="eva", eva_config={"rho": 2}, own_note=1)
    assert_merges_as_in_peft(model, adapter, tmp_path / "merged")
    assert capfd.readouterr().err.count('ignores "own_note", which') == 1


def test_every_field_of_pefts_config_is_known(command, own_adapter):
    """Each is refused by name, or else taken without a warning."""
    path = own_adapter / "adapter_config.json"
    saved = path.read_text()
    for field in dataclasses.fields(peft.LoraConfig):
        path.write_text(saved)
        edit(own_adapter, **{field.name: True})
        outcome = command("plan", "sft", "--adapter", own_adapter, "--max_length=8")
        assert "ignores" not in outcome.err
        assert outcome.code == 0 or field.name in outcome.err


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["up_proj"]}, "up_proj")],
)
def test_another_method_is_named(command, job, model, tmp_path, fields, named):
    adapter = tiny.write_adapter(tmp_path / "adapter", model, **fields)
    command("sft", *job, "--adapter", adapter).assert_refused(named, "merge_and_unload")
