"""GRPO has the loss and gradients of float64 and of TRL, on the completions that it sampled."""

import pytest
import torch

import longtune
import policy
import probes
import ranks
import reference
import runs
import sums
import tiny
import tolerance

VARIANTS = {
    "dapo, KL, temperature": {"beta": 0.3, "temperature": 0.7, "epsilon_high": 0.28},
    "grpo, sequence ratios": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 0.02,
        "beta": 0.1,
    },
    "dr_grpo, masked, delta": {
        "loss_type": "dr_grpo",
        "mask_truncated_completions": True,
        "epsilon": 0.03,
        "delta": 1.08,
        "beta": 0.2,
        "use_bias_correction_kl": False,
    },
    "dapo": {},
    "dapo, masked": {"mask_truncated_completions": True},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
}
QUICK = list(VARIANTS)[:3]
SPLIT = {"tile_tokens": 16, "row_tokens": 96}
MESHES = [{"context": 3}, {"data": 3}, {"tensor": 3}]


class FourthStep:
    """The second pass over the second round, where the current, old and first models all differ."""

    def __init__(self, model, adapter, folder, **more):
        self._model, self._adapter, self.folder = model, adapter, folder
        self.options = policy.job(
            model,
            folder,
            adapter=adapter,
            num_iterations=2,
            optim="sgd",
            max_grad_norm=0,
            save_strategy="steps",
            save_steps=1,
            **more,
        )
        probe = {"learning_rate": probes.PROBING_RATE, "resume_from_checkpoint": True}
        self.jobs = [
            self.options | {"max_steps": 3, "learning_rate": 0.1},
            self.options | {"max_steps": 4} | probe,
        ]

    def run(self):
        for job in self.jobs:
            longtune.grpo(**job)
        return self

    def model_after(self, step):
        checkpoint = self.folder / f"checkpoint-{step}"
        if self._adapter:
            return reference.load(self._model, checkpoint)
        return reference.load(checkpoint)

    def logged(self, key):
        return runs.logged(self.folder, key)[3]

    def gradients(self):
        before, after = (reference.trained(self.model_after(step)) for step in (3, 4))
        moved = runs.changes(before, after)
        return {name: change.detach() / -probes.PROBING_RATE for name, change in moved.items()}

    def check(self, record):
        expected = policy.Reference(
            self.options,
            policy.rounds(self.folder)[1],
            now=self.model_after(3),
            old=self.model_after(2),
            start=reference.load(self._model, self._adapter),
        )
        gradients = self.gradients()
        errors = [tolerance.relative_error(gradients[n], g) for n, g in expected.gradients.items()]
        record("errors", (abs(self.logged("loss") - expected.loss), max(errors)))
        assert self.logged("loss") == pytest.approx(expected.loss, abs=tolerance.LOSS)
        tolerance.assert_tensors_close(gradients, expected.gradients, tolerance.GRADIENT)


@pytest.mark.parametrize(
    ("variant", "method"),
    sums.product(VARIANTS, ["full", "lora"], quick=sums.each_once(QUICK, ["full", "lora"])),
)
def test_a_step_is_that_of_float64(model, adapter, out, variant, method, record_property):
    own = adapter if method == "lora" else None
    step = FourthStep(model, own, out, layout=SPLIT, **VARIANTS[variant]).run()
    assert step.logged("clip_ratio/region_mean") > 0
    step.check(record_property)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([(QUICK[0], MESHES[0])], id="on a ring"),
        sums.slow([(variant, mesh) for variant in VARIANTS for mesh in MESHES], id="all"),
    ],
)
def test_a_step_on_three_devices_is_that_of_float64(tmp_path, cases, record_property):
    model = policy.write_model(tmp_path / "model", num_key_value_heads=3)
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    steps = [
        FourthStep(
            model,
            adapter if number % 2 else None,
            tmp_path / str(number),
            layout=SPLIT | mesh,
            **VARIANTS[variant],
        )
        for number, (variant, mesh) in enumerate(cases)
    ]
    ranks.run_all(3, tmp_path, [job | {"command": "grpo"} for step in steps for job in step.jobs])
    for step in steps:
        step.check(record_property)


FAMILIES = tiny.FAMILIES | tiny.MIXTURES | tiny.HYBRIDS


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_step_of_float64(family, tmp_path, out, record_property):
    model = policy.write_model(tmp_path / "model", **FAMILIES[family])
    adapter = tiny.write_adapter(tmp_path / "adapter", model)
    FourthStep(model, adapter, out, layout=SPLIT, **VARIANTS[QUICK[0]]).run().check(record_property)


def test_the_reference_of_a_new_adapter_is_the_model_without_it(model, out):
    options = {"use_peft": True, "disable_dropout": True, "beta": 1, "learning_rate": 0.02}
    options |= {"lora_modules_to_save": ["lm_head"], "save_strategy": "steps", "save_steps": 1}
    run = policy.train(model, out, max_steps=2, **options)
    moved = reference.load(model, out / "checkpoint-1")
    expected = policy.Reference(
        policy.job(model, out, **options),
        policy.rounds(out)[1],
        now=moved,
        old=moved,
        start=reference.load(model),
    )
    assert run.logged("kl")[0] == 0
    assert run.logged("kl")[1] > 0.01
    assert run.logged("loss")[1] == pytest.approx(expected.loss, abs=tolerance.LOSS)


def trls_step(step, names, folder):
    """The loss, gradients and metrics that TRL finds for the step's completions."""
    import datasets
    import trl

    round_ = policy.rounds(step.folder)[1]
    shared = ["num_generations", "max_completion_length", "num_iterations", *names]
    config = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=len(round_["ids"]),
        use_cpu=True,
        bf16=False,
        report_to="none",
        **{name: step.options[name] for name in shared},
    )
    start = step.options["model_name_or_path"]
    rows = [{"prompt": prompt} for prompt in round_["prompts"]]
    trainer = trl.GRPOTrainer(
        str(step.folder / "checkpoint-2"),
        [policy.low_ids, policy.parity],
        config,
        datasets.Dataset.from_list(rows),
    )
    if trainer.ref_model is not None:
        trainer.ref_model.load_state_dict(reference.load(start).state_dict())
    trainer._generate_single_turn = lambda *_: (round_["ids"], None, None)
    trainer.current_gradient_accumulation_steps = 1
    model = trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)
    model.load_state_dict(step.model_after(3).state_dict())
    loss = trainer._compute_loss(model, inputs)
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    metrics = {name: value for name, [value] in trainer._metrics["train"].items()}
    return loss.item(), gradients, metrics


REWARDS = [
    {"reward_weights": [2.0, -0.5], "scale_rewards": "batch"},
    {"scale_rewards": "none"},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.3]},
    {},
]


@pytest.mark.parametrize(
    ("variant", "rewards"),
    sums.product(VARIANTS, REWARDS, quick=sums.each_once(QUICK, REWARDS[:3])),
)
def test_a_step_and_its_metrics_are_trls(model, out, tmp_path, variant, rewards, record_property):
    options = VARIANTS[variant] | rewards
    step = FourthStep(model, None, out, **options).run()
    loss, gradients, metrics = trls_step(step, options, tmp_path / "trl")

    record_property("loss_error", abs(step.logged("loss") - loss))
    assert step.logged("loss") == pytest.approx(loss, abs=tolerance.LOSS)
    tolerance.assert_tensors_close(step.gradients(), gradients, tolerance.GRADIENT)
    metrics["tokens"] = metrics.pop("num_tokens")
    assert {name: step.logged(name) for name in metrics} == pytest.approx(metrics, abs=1e-5)


def test_steps_that_share_a_round_divide_by_its_tokens(model, out):
    """With a model that stays as it is, their mean loss is that of one step on the whole round."""
    options = {"generation_batch_size": 16, "batch_size": 4, "max_steps": 4, "learning_rate": 0}
    losses = policy.train(model, out, **options).logged("loss")
    [round_] = policy.rounds(out)
    lengths = torch.tensor([len(ids) for ids in round_["ids"]])
    expected = -(policy.advantages(round_, policy.OPTIONS) * lengths).sum() / lengths.sum()
    assert len(set(losses)) == 4
    assert sum(losses) / 4 == pytest.approx(expected.item(), abs=tolerance.LOSS)
