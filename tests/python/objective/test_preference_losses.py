"""Each value of --loss_type has the loss, the gradients and the metrics of TRL's own trainers."""

import functools
import itertools

import pytest
import torch

import longtune
import probes
import ranks
import reference
import runs
import sums
import tiny
import tolerance

PAIRS = tiny.pairs()
BETA = 0.5
WITH_A_REFERENCE = [
    {"loss_type": ["sigmoid"]},
    {"loss_type": ["hinge"]},
    {"loss_type": ["ipo"]},
    {"loss_type": ["sigmoid_norm"]},
    {"loss_type": ["robust"], "label_smoothing": 0.2},
    {"loss_type": ["exo_pair"], "label_smoothing": 0.01},
    {"loss_type": ["udpo"], "label_smoothing": 0.3},
    {"loss_type": ["udpo"]},
    {"loss_type": ["nca_pair"]},
    {"loss_type": ["bco_pair"]},
    {"loss_type": ["sppo_hard"]},
    {"loss_type": ["apo_zero"]},
    {"loss_type": ["apo_down"]},
    {"loss_type": ["discopop"]},
    {"loss_type": ["discopop"], "discopop_tau": 0.7},
    {"loss_type": ["sigmoid", "sft"]},
]
WITHOUT_A_REFERENCE = [
    {"loss_type": ["sft"]},
    {"loss_type": ["simpo"]},
    {"loss_type": ["simpo"], "cpo_alpha": 0, "simpo_gamma": 1.4, "label_smoothing": 0.1},
    {"loss_type": ["orpo"]},
]
MIXTURE = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}


def name_of(options):
    return " ".join([*options["loss_type"], *list(options)[1:]])


def padded(rows, filler):
    return torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in rows], batch_first=True, padding_value=filler
    )


class Peer:
    """TRL's trainers on PAIRS, with the models in float64."""

    def __init__(self, model, start, folder, adapter=None):
        self.load = functools.partial(reference.load, model, adapter)
        self.start, self.folder = start, folder

    def step(self, options):
        """Returns the loss, the gradients and the metrics."""
        model = self.load()
        compute = self.alone if options["loss_type"] in (["simpo"], ["orpo"]) else self.dpo
        loss, metrics = compute(model, options)
        loss.backward()
        gradients = {name: weight.grad for name, weight in reference.trained(model).items()}
        return loss.item(), gradients, metrics

    def trainer(self, kind, config, options, *models):
        import datasets
        import transformers

        plain = {"use_cpu": True, "bf16": False, "report_to": [], "remove_unused_columns": False}
        return kind(
            *models,
            args=config(output_dir=str(self.folder), beta=BETA, **plain, **options),
            train_dataset=datasets.Dataset.from_list(
                [{"prompt": "Is it? ", "chosen": "Yes.", "rejected": "No."}]
            ),
            processing_class=transformers.AutoTokenizer.from_pretrained(
                self.start, pad_token="</s>"
            ),
        )

    def dpo(self, model, options):
        import trl

        trainer = self.trainer(
            trl.DPOTrainer, trl.DPOConfig, options, model, reference.load(self.start)
        )
        loss = trainer.compute_loss(model.train(), trainer.data_collator(PAIRS))
        return loss, {name: value for name, [value] in trainer._metrics["train"].items()}

    def alone(self, model, options):
        from trl.experimental import cpo, orpo

        if options["loss_type"] == ["orpo"]:
            trainer = self.trainer(orpo.ORPOTrainer, orpo.ORPOConfig, {}, model)
        else:
            options = options | {"loss_type": "simpo"}
            trainer = self.trainer(cpo.CPOTrainer, cpo.CPOConfig, options, model)
        batch = {}
        for side in ("chosen", "rejected"):
            parts = [(pair["prompt_ids"], pair[f"{side}_ids"]) for pair in PAIRS]
            batch[f"{side}_input_ids"] = padded([p + a for p, a in parts], 0)
            batch[f"{side}_attention_mask"] = padded([[1] * len(p + a) for p, a in parts], 0)
            batch[f"{side}_labels"] = padded([[-100] * len(p) + a for p, a in parts], -100)
        return trainer.get_batch_loss_metrics(model, batch)


class MovedModel:
    """A model one step away from its reference. At the reference, most losses look alike."""

    def __init__(self, folder):
        self.start = tiny.write_model(folder / "model", **tiny.FAMILIES["llama-ungrouped"])
        tiny.write_tokenizer(self.start)
        self._first = runs.DEFAULTS | probes.probe(self.start, PAIRS, folder / "first", beta=BETA)
        self._first["lr_scheduler_type"] = "constant"
        longtune.dpo(**self._first | {"learning_rate": 0.001})
        self.checkpoint = folder / "first" / "checkpoint-1"
        self.peer = Peer(self.checkpoint, self.start, folder / "trl")

    def probe(self, options, output_dir, **layout):
        if options in WITHOUT_A_REFERENCE:
            start = {"model_name_or_path": self.checkpoint}
        else:
            start = {"max_steps": 2, "resume_from_checkpoint": self.checkpoint}
        where = {"output_dir": output_dir, "layout": {"tile_tokens": 16} | layout}
        return self._first | start | where | options

    def check(self, job, expected, record):
        loss, gradients, _ = expected
        after = runs.read_weights(job["output_dir"] / f"checkpoint-{job['max_steps']}")
        moved = runs.changes(runs.read_weights(self.checkpoint), after)
        found = {name: change / -probes.PROBING_RATE for name, change in moved.items()}
        [found_loss] = runs.logged(job["output_dir"], "loss")
        record("loss_error", abs(found_loss - loss))
        record("error", max(tolerance.relative_error(found[n], g) for n, g in gradients.items()))
        assert found_loss == pytest.approx(loss, abs=tolerance.LOSS)
        tolerance.assert_tensors_close(found, gradients, tolerance.GRADIENT)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    return MovedModel(tmp_path_factory.mktemp("moved"))


@pytest.fixture
def dpo(model, out):
    return functools.partial(
        runs.train, "dpo", model_name_or_path=model, dataset=PAIRS, output_dir=out
    )


@pytest.mark.parametrize("options", WITH_A_REFERENCE + WITHOUT_A_REFERENCE, ids=name_of)
def test_loss_gradients_and_metrics_are_trls(moved, out, record_property, options):
    job = moved.probe(options, out, row_tokens=90)
    longtune.dpo(**job)
    _, _, metrics = expected = moved.peer.step(options)
    moved.check(job, expected, record_property)
    if options["loss_type"] == ["sft"]:
        return  # TRL's rewards come from a reference model, which this run does not have.
    if options.get("cpo_alpha") == 0:
        del metrics["nll_loss"]  # TRL logs 0.
    for name, value in metrics.items():
        if name.startswith(("rewards/", "logps/", "log_odds", "nll_loss")):
            close = pytest.approx([value], rel=tolerance.FLOAT32_ROUNDING, abs=tolerance.LOSS)
            assert runs.logged(out, name) == close, name


@pytest.mark.slow
def test_on_three_ranks(moved, tmp_path, record_property):
    losses, axes = [MIXTURE, {"loss_type": ["orpo"]}], ["data", "context", "tensor"]
    cases = list(itertools.product(losses, axes, [90, 50]))
    jobs = [
        moved.probe(options, tmp_path / str(number), row_tokens=row, **{axis: 3})
        for number, (options, axis, row) in enumerate(cases)
    ]
    ranks.run_all(3, tmp_path, [{"command": "dpo"} | job for job in jobs])
    for job, (options, *_) in zip(jobs, cases, strict=True):
        moved.check(job, moved.peer.step(options), record_property)


def test_orpo_with_lora(model, adapter, out, tmp_path):
    """A frozen head computes its logits once, and weighs each token's gradient afterwards."""
    options = {"loss_type": ["orpo"]}
    job = probes.probe(model, PAIRS, out, adapter=adapter, beta=BETA, **options)
    runs.train("dpo", **job)
    loss, gradients = probes.probed(job)
    expected_loss, expected, _ = Peer(model, model, tmp_path / "trl", adapter).step(options)
    assert loss == pytest.approx(expected_loss, abs=tolerance.LOSS)
    tolerance.assert_tensors_close(gradients, expected, tolerance.GRADIENT)


def test_orpo_adds_to_a_loss_with_a_reference(dpo, tmp_path):
    """The pairs have a turn of the user inside each answer, which only ORPO's first term sees."""
    rows = [
        {"prompt": turns[:1], "chosen": turns[1:], "rejected": [turns[3], turns[2], turns[1]]}
        for turns in [tiny.conversation("Hello?", "Yes.", "And then?", "Nothing more.")]
    ]
    both, orpo, sigmoid = (
        dpo(dataset=rows, output_dir=tmp_path / losses, loss_type=losses, max_steps=1)
        for losses in ("orpo,sigmoid", "orpo", "sigmoid")
    )
    assert both.logged("loss") == pytest.approx(
        [orpo.logged("loss")[0] + sigmoid.logged("loss")[0]]
    )
    for name in ("logps/chosen", "logps/rejected"):
        assert both.logged(name) == pytest.approx(sigmoid.logged(name))
    runs.assert_peak_is_the_plan(both)


@pytest.mark.parametrize("beta", [1e4, sums.slow(1e12)])
def test_huge_margins_stay_finite(moved, out, beta):
    every = sorted({name for each in WITH_A_REFERENCE for name in each["loss_type"]})
    options = {"loss_type": [*every, "simpo", "orpo"], "label_smoothing": 0.1, "beta": beta}
    steps = {"learning_rate": 0.1, "max_grad_norm": 1, "max_steps": 4}
    longtune.dpo(**moved.probe(options, out) | steps)
    assert max(map(abs, runs.logged(out, "rewards/margins"))) > 1000


def test_evaluation_does_not_depend_on_the_batch_size(dpo, tmp_path):
    options = {"loss_type": ["orpo", "sft"], "eval_dataset": PAIRS, "learning_rate": 0}
    whole, parts = (
        dpo(output_dir=tmp_path / str(size), batch_size=size, max_steps=1, **options)
        for size in (4, 3)
    )
    for name in ("loss", "nll_loss"):
        for run in (whole, parts):
            assert run.logged(f"eval_{name}") == pytest.approx(whole.logged(name))


@pytest.mark.parametrize("loss_type", sums.first_is_quick(["simpo", "orpo", "sft"]))
def test_without_a_reference_nothing_is_scored_and_a_resume_is_exact(
    dpo, out, tmp_path, capfd, loss_type
):
    options = {"loss_type": loss_type, "batch_size": 3, "max_steps": 4, "learning_rate": 1e-3}
    unbroken = dpo(output_dir=tmp_path / "unbroken", **options)
    dpo(stop_after_n_steps=2, save_strategy="steps", **options)
    resumed = dpo(resume_from_checkpoint=True, **options)
    tolerance.assert_same_bits(resumed.weights, unbroken.weights)
    assert resumed.logged("loss") == unbroken.logged("loss")
    assert not list(out.rglob("*reference*"))
    assert "reference model" not in capfd.readouterr().out


@pytest.mark.parametrize(("first", "second"), [("simpo", "sigmoid"), ("sigmoid", "orpo")])
def test_a_resume_cannot_gain_or_lose_the_reference(dpo, first, second):
    dpo(loss_type=first, max_steps=1, save_strategy="steps")
    with pytest.raises(longtune.InputError, match="--loss_type that needs no reference model"):
        dpo(loss_type=second, max_steps=2, resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "exo_pair"}, "exo_pair needs a value above 0"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "robust needs a value below 0.5"),
        ({"loss_type": "udpo", "label_smoothing": 0.6}, "udpo needs a value below 0.5"),
        ({"loss_type": "ipo sft", "loss_weights": 1}, "1 value, but --loss_type ipo sft needs 2"),
        ({"loss_type": ["sigmoid", "aot"]}, "aot is not supported: its result depends on how"),
        ({"loss_type": "aot_unpaired"}, "aot_unpaired is not supported"),
        ({"loss_type": "kto"}, "must be one of: sigmoid, hinge"),
        ({"loss_type": []}, "--loss_type is empty"),
    ],
)
def test_a_bad_combination_is_refused(dpo, options, message):
    with pytest.raises(longtune.InputError, match=message):
        dpo(**options)


def test_an_option_that_the_losses_ignore_is_named(dpo, capfd):
    dpo(loss_type="discopop", discopop_tau=0.1, label_smoothing=0.1, simpo_gamma=1, max_steps=1)
    said = "No effect with --loss_type discopop: label_smoothing, simpo_gamma."
    assert said in capfd.readouterr().out


def test_a_config_file_may_follow_the_losses(command, job, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("loss_weights: [1, 2, 3]")
    command("dpo", *job, "--loss_type", "ipo", "sft", config).assert_refused("ipo sft needs 2")


def test_spin_takes_a_loss_without_a_reference(model, out):
    rows = [{"messages": tiny.conversation(f"Is {n} even?", "Perhaps.")} for n in range(4)]
    options = {"iterations": 2, "max_new_tokens": 4, "max_steps": 1, "loss_type": "simpo"}
    run = runs.train("spin", model_name_or_path=model, dataset=rows, output_dir=out, **options)
    assert len(run.logged("nll_loss")) == 2
