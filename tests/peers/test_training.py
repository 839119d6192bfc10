"""Training options, against TRL's trainers."""

import json

import pytest
import torch
from bitsandbytes.functional import int8_vectorwise_quant

from lab import Lab, in_table, runner
from replay import adapter_vector, load_base, load_policy, projection_weights
from trainers import assert_same_update, grpo_settings, repeat_grpo, repeat_sft, sft_settings, trained_weights

GRPO_OPTIONS = {
    "uncorrected_kl": {"use_bias_correction_kl": False, "beta": 1.0},
    "scaled_by_batch": {"scale_rewards": "batch"},
    "unscaled": {"scale_rewards": "none"},
    "fractional_warmup": {"lr_scheduler_type": "linear", "warmup_steps": 0.3},
    "constant_with_warmup": {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2},
    "adam": {"adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "max_grad_norm": 0.1, "weight_decay": 0.5},
    "unclipped_gradient": {"max_grad_norm": 0.0},
    "scaled_as_a_boolean": {"scale_rewards": True},
    "sequence_ratio": {
        "importance_sampling_level": "sequence",
        "num_iterations": 2,
        "epsilon": 0.02,
        "loss_type": "grpo",
    },
    "top_entropy": {"top_entropy_quantile": 0.3},
    "entropy_bonus": {"entropy_coef": 0.5, "beta": 0.0},
    "entropy_bonus_on_top_tokens_of_replayed_sequences": {
        "entropy_coef": 0.2,
        "top_entropy_quantile": 0.5,
        "importance_sampling_level": "sequence",
        "num_iterations": 2,
    },
}


def check_grpo(lab, options, settings=None, base=None, adapter=None):
    """Returns the run's metrics, once they and its adapter match TRL's."""
    run = lab.train({**grpo_settings(options), **(settings or {})})
    policy = load_policy(base or load_base(lab.model), adapter or lab.adapter)
    start = trained_weights(policy)
    metrics = repeat_grpo(policy, run, options)
    assert_same_update(start, policy, load_policy(load_base(lab.model), run / "final"))
    return metrics


def untrained_run(lab, settings):
    """A new adapter is drawn from the seed, so a run that learns nothing shows where any other run starts."""
    return lab.train({**grpo_settings({"learning_rate": 0, "max_steps": 1}), **settings})


@pytest.mark.parametrize("case", GRPO_OPTIONS)
def test_grpo_option(tmp_path, case):
    check_grpo(Lab(tmp_path), GRPO_OPTIONS[case])


@pytest.mark.parametrize(
    "options",
    [{"num_iterations": 2}, {"num_iterations": 3, "max_steps": 6, "epsilon": 0.1, "epsilon_high": 0.3}],
    ids=["twice", "thrice"],
)
def test_replayed_rounds_clip(tmp_path, options):
    metrics = check_grpo(Lab(tmp_path), options)
    assert any(row["clip_ratio/low_mean"] > 0 for row in metrics)
    assert any(row["clip_ratio/high_mean"] > 0 for row in metrics)


@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_truncated_completions_are_masked(tmp_path, loss):
    options = {"mask_truncated_completions": True, "max_completion_length": 12, "loss_type": loss}
    metrics = check_grpo(Lab(tmp_path), options)
    assert any(0 < row["completions/clipped_ratio"] < 1 for row in metrics)


def test_groups_of_equal_rewards_count_without_kl(tmp_path):
    reward = {"reward.terms.size.when": "task.id in ['t0', 't2', 't4']"}
    metrics = check_grpo(Lab(tmp_path), {"beta": 0.0, "max_steps": 6}, reward)
    assert any(row["frac_reward_zero_std"] == 0.5 for row in metrics)


def test_nf4_with_float_scales(tmp_path):
    lab, model = Lab(tmp_path, "qwen2"), {"quantization": "nf4", "double_quant": False}
    check_grpo(lab, {}, in_table("model", model), load_base(lab.model, **model))


def test_int8(tmp_path):
    lab, int8 = Lab(tmp_path, "qwen2"), {"model.quantization": "int8"}
    # A new adapter adds nothing, so merging it shows the quantized values.
    run = untrained_run(lab, {**int8, "model.adapter": None, "lora.r": 1})
    runner("export", run, "--merge")
    base = load_base(run / "merged")
    for ours, original in zip(projection_weights(base), projection_weights(load_base(lab.model)), strict=True):
        codes, largest, _ = int8_vectorwise_quant(original.data)
        step = largest.double()[:, None] / 127
        gap, exact = (ours.data / step - codes).abs(), original.data / step
        # bitsandbytes multiplies by a rounded reciprocal, so a value exactly between two codes may get the other one.
        is_tie = (exact % 1 - 0.5).abs() < 1e-9
        assert gap[~is_tie].max() < 1e-4
        assert torch.all((ours.data / step - exact).abs() < 0.5 + 1e-4)
    check_grpo(lab, {}, int8, base)


def test_rslora_on_some_projections(tmp_path):
    lab, targets = Lab(tmp_path), ["k_proj", "o_proj", "up_proj"]
    lora = in_table("lora", {"r": 4, "alpha": 6, "use_rslora": True, "target_modules": targets})
    lora["model.adapter"] = None
    start = untrained_run(lab, lora) / "final"
    config = json.loads((start / "adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", "use_rslora")] == [4, 6, True]
    assert sorted(config["target_modules"]) == targets
    check_grpo(lab, {}, lora, adapter=start)


@pytest.mark.parametrize("then_grpo", [False, True], ids=["alone", "then_grpo"])
def test_sft_with_an_adapter(tmp_path, then_grpo):
    lab = Lab(tmp_path)
    run = lab.train({**sft_settings({}), **(grpo_settings({}) if then_grpo else {})})
    policy = load_policy(load_base(lab.model), lab.adapter)
    start = trained_weights(policy)
    repeat_sft(policy, lab, run, {})
    if then_grpo:
        # Reloaded, because an SFT trainer leaves its own forward pass on the model.
        policy.save_pretrained(tmp_path / "after_sft")
        policy = load_policy(load_base(lab.model), tmp_path / "after_sft")
        assert repeat_grpo(policy, run, {})[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert_same_update(start, policy, load_policy(load_base(lab.model), run / "final"))


@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize(
    ("arch", "tied"), [("qwen2", True), ("qwen3", False), ("gemma3", True), ("phi3", False), ("qwen3_5", True)]
)
def test_full_fine_tuning(tmp_path, arch, tied, method):
    lab = Lab(tmp_path, arch, tie_word_embeddings=tied)
    # With this much decay, a norm or a bias that decayed would be far off.
    options = {"weight_decay": 1.0, "learning_rate": 2e-4}
    if arch == "qwen3_5":
        # A head that forgets at once has a decay gradient near f32's rounding, which Adam would magnify.
        options["adam_epsilon"] = 1e-5
    run = lab.train({**(sft_settings if method == "sft" else grpo_settings)(options), "model.adapter": None})
    model = load_base(lab.model)
    start = trained_weights(model)
    if method == "sft":
        repeat_sft(model, lab, run, options)
    else:
        repeat_grpo(model, run, options)
    assert_same_update(start, model, load_base(run / "final"))


def test_adamw_8bit_stays_near_adamw(tmp_path):
    # Tensors of fewer than 4096 values keep their moments in 32 bits, so the rank has to be high.
    lab, lora = Lab(tmp_path), {"model.adapter": None, "lora.r": 64, "lora.alpha": 64}
    runs = [lab.train({**sft_settings({"max_steps": 20, "optim": optim}), **lora}) for optim in ("adamw", "adamw_8bit")]
    folders = [run / "final" for run in (untrained_run(lab, lora), *runs)]
    start, exact, rounded = (adapter_vector(load_policy(load_base(lab.model), folder)) for folder in folders)
    distance = float((rounded - exact).norm() / (exact - start).norm())
    print(f"worst: adamw_8bit={distance:.1e}")
    assert 0 < distance < 0.05
