"""TRL's settings: each field is a key or has its own advice, and the ways to sample are transformers'."""

import dataclasses
import json
import subprocess

import pytest
import torch
import trl
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from lab import BINARY, Lab, in_table, runner
from replay import TEMPERATURE, load_base, load_policy, read_rows


@pytest.mark.parametrize(("table", "config"), [("grpo", trl.GRPOConfig), ("sft", trl.SFTConfig)])
def test_every_field_is_a_key_or_has_advice(tmp_path, table, config):
    keys = json.loads(runner("schema"))["properties"][table]["properties"]
    names = [field.name for field in dataclasses.fields(config) if field.init and not field.name.startswith("_")]
    assert len(names) > 100
    unexplained = {}
    for name in (name for name in names if name not in keys):
        (tmp_path / "a.toml").write_text(f"tasks.all = {{ type = 'inline', rows = [{{}}] }}\n{table}.{name} = 1")
        done = subprocess.run([BINARY, "check", tmp_path / "a.toml"], capture_output=True, text=True)
        if done.returncode != 2 or f"`{table}.{name}` is TRL's" not in done.stderr or "unknown key" in done.stderr:
            unexplained[name] = done.stderr
    assert not unexplained


@torch.no_grad()
def steps_of(model, turn):
    """For each sampled token: the tokens before it, the logits, and the token."""
    ids = torch.tensor([turn["prompt_ids"] + turn["completion_ids"]])
    logits = model(input_ids=ids).logits
    return [(ids[:, :at], logits[:, at - 1], ids[0, at]) for at in range(len(turn["prompt_ids"]), ids.shape[1])]


def test_repetition_penalty_picks_transformers_tokens(tmp_path):
    lab = Lab(tmp_path)
    model, penalize = load_policy(load_base(lab.model), lab.adapter), RepetitionPenaltyLogitsProcessor(1.7)
    episodes = lab.evaluate({"eval.suites.all.repetition_penalty": 1.7})
    steps = [step for episode in episodes for step in steps_of(model, episode["turns"][0])]
    assert all(penalize(before, logits.clone()).argmax() == token for before, logits, token in steps)
    assert any(logits.argmax() != token for _, logits, token in steps)


def test_min_p_keeps_transformers_tokens(tmp_path):
    lab = Lab(tmp_path)
    grpo = {"min_p": 0.3, "repetition_penalty": 1.3, "learning_rate": 0, "num_generations": 8}
    episodes = read_rows(lab.train(in_table("grpo", grpo)) / "episodes.jsonl", "grpo")
    model, penalize = load_policy(load_base(lab.model), lab.adapter), RepetitionPenaltyLogitsProcessor(1.3)
    shares = []
    for turn in (episode["turns"][0] for episode in episodes):
        for (before, logits, token), logged in zip(steps_of(model, turn), turn["logprobs"], strict=True):
            assert logged == pytest.approx(float((logits / TEMPERATURE).log_softmax(-1)[0, token]), abs=2e-3)
            kept = MinPLogitsWarper(0.2999)(before, penalize(before, logits.clone()) / TEMPERATURE).softmax(-1)
            shares.append(float(kept[0, token] / kept.max()))
    assert 0.2999 <= min(shares) < 0.32
