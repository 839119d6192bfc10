"""Repeats a run's training with TRL's own trainers, given the same settings and the logged episodes."""

from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel

import replay
from lab import Lab, in_table
from replay import Row

GRPO = {
    "max_steps": 4,
    "num_generations": replay.GROUP,
    "max_completion_length": replay.MAX_NEW,
    "temperature": replay.TEMPERATURE,
    "beta": replay.BETA,
    "learning_rate": replay.LEARNING_RATE,
}
SFT = {"max_steps": 4, "learning_rate": 1e-3, "shuffle_dataset": False}
# Divides the number of tasks: TRL makes a short batch at the end of an epoch.
SFT_BATCH = 3
# Replies of unequal length tell a mean over tokens from a mean over rows.
REPLY = "é {{ task.text }}"
QUIET = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none", "disable_tqdm": True}
METRICS = ["loss", "grad_norm", "learning_rate", "kl", "reward", "reward_std", "frac_reward_zero_std"]
METRICS += [f"clip_ratio/{side}_mean" for side in ("low", "high", "region")]
METRICS += ["completions/mean_length", "completions/clipped_ratio"]
UPDATE_TOLERANCE = 0.01


def grpo_settings(options: Row) -> Row:
    """Our keys for TRL's `options`. Micro-batches of 3 split the groups, while TRL takes a step's rows at once."""
    table = {**GRPO, **options, "prompts_per_step": replay.PROMPTS, "micro_batch_size": 3}
    return {"grpo": None, **in_table("grpo", table)}


def sft_settings(options: Row) -> Row:
    table = {**SFT, **options, "completion": REPLY, "prompts_per_step": SFT_BATCH, "micro_batch_size": 2}
    return {"grpo": None, **in_table("sft", table)}


def repeat_grpo(model: torch.nn.Module, run: Path, options: Row) -> list[Row]:
    """Trains `model` in place, checks the run's metrics against TRL's, and returns them."""
    episodes, size = replay.read_rows(run / "episodes.jsonl", "grpo"), replay.PROMPTS * replay.GROUP
    rounds = (episodes[start : start + size] for start in range(0, len(episodes), size))

    def rollout(_prompts: list[str], _trainer: trl.GRPOTrainer) -> Row:
        batch = next(rounds)
        ids = {key: [episode["turns"][0][key] for episode in batch] for key in ("prompt_ids", "completion_ids")}
        return {**ids, "logprobs": None, "logged": [episode["reward"] for episode in batch]}

    def reward(logged: list[float], **_: object) -> list[float]:
        return logged

    trainer = trl.GRPOTrainer(
        model=model,
        args=trl.GRPOConfig(**arguments(run, size), **{**GRPO, **options}),
        processing_class=replay.build_tokenizer(),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * len(episodes)}),
        rollout_func=rollout,
        reward_funcs=reward,
    )
    metrics = train_and_compare(trainer, run, "grpo")
    assert next(rounds, None) is None, "the run sampled more often than TRL does"
    return metrics


def repeat_sft(model: torch.nn.Module, lab: Lab, run: Path, options: Row) -> None:
    """Trains `model` in place, and checks the run's metrics against TRL's."""
    tokenizer = replay.build_tokenizer()

    def example(text: str) -> Row:
        return {"prompt": replay.conversation(text), "completion": [{"role": "assistant", "content": f"é {text}"}]}

    config = trl.SFTConfig(**arguments(run, SFT_BATCH), **{**SFT, **options}, train_sampling_strategy="sequential")
    dataset = Dataset.from_list([example(text) for text in lab.tasks.values()])
    trainer = trl.SFTTrainer(model=model, args=config, processing_class=tokenizer, train_dataset=dataset)
    train_and_compare(trainer, run, "sft")


def arguments(run: Path, batch_size: int) -> Row:
    logging = {"output_dir": str(run.with_name("trl")), "logging_steps": 1, "save_strategy": "no"}
    return {**QUIET, **logging, "per_device_train_batch_size": batch_size}


def train_and_compare(trainer: trl.GRPOTrainer | trl.SFTTrainer, run: Path, phase: str) -> list[Row]:
    trainer.train()
    ours = replay.read_rows(run / "metrics.jsonl", phase)
    for row, expected in zip(ours, [row for row in trainer.state.log_history if "loss" in row], strict=True):
        if row.get("kl", 0) is None:
            # With every completion masked, a mean over no tokens is null for us and 0 for TRL.
            assert row["completions/clipped_ratio"] == 1
            assert expected.pop("kl") == 0
        for name in (name for name in METRICS if name in expected):
            absolute = 1e-9 if name == "learning_rate" else 1e-5
            assert row[name] == pytest.approx(expected[name], rel=2e-3, abs=absolute), f"{name}, step {row['step']}"
    return ours


def trained_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    is_adapted = isinstance(model, PeftModel)
    return {name: w.detach().clone() for name, w in model.named_parameters() if ".default." in name or not is_adapted}


def assert_same_update(start: dict[str, torch.Tensor], expected: torch.nn.Module, saved: torch.nn.Module) -> None:
    """Compares tensor by tensor, so that a wrong norm or bias cannot hide among the matrices."""
    theirs, ours = trained_weights(expected), trained_weights(saved)
    assert ours.keys() == theirs.keys() == start.keys()
    errors = {name: float((ours[name] - theirs[name]).norm() / (theirs[name] - start[name]).norm()) for name in start}
    print(f"worst: tensor_update={max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error < UPDATE_TOLERANCE}
