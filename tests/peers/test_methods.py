"""Distillation, rejection fine-tuning and dynamic sampling, against their losses written in PyTorch."""

import pytest
import torch

from lab import Lab, in_table
from replay import build_tokenizer, completion_logprobs, conversation, load_base, load_policy, read_rows
from trainers import assert_same_update, trained_weights

RATE = 2e-3
STEPS = {
    "max_steps": 3,
    "prompts_per_step": 3,
    "num_generations": 4,
    "max_completion_length": 20,
    "temperature": 0.8,
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "adam_epsilon": 1e-4,
    "max_grad_norm": 0.0,
}
SOLVED = {"reward.solved_when": "reward >= 2"}


def repeat(lab, settings, phase, token_losses):
    """Trains with runner, and again on its episodes. The loss is the mean of what `token_losses` gives for each."""
    run = lab.train({"grpo": None, **in_table(phase, STEPS), **settings})
    policy = load_policy(load_base(lab.model), lab.adapter)
    start, weights = trained_weights(policy), [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=RATE, eps=1e-4, weight_decay=0.0)
    episodes = read_rows(run / "episodes.jsonl", phase)
    for metrics in read_rows(run / "metrics.jsonl", phase):
        losses = [token_losses(policy, episode) for episode in episodes if episode["step"] == metrics["step"]]
        loss = torch.cat([loss for loss in losses if loss is not None]).mean()
        optimizer.zero_grad()
        loss.backward()
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
        grad_norm = torch.cat([weight.grad.flatten() for weight in weights]).norm().item()
        assert metrics["grad_norm"] == pytest.approx(grad_norm, rel=1e-3)
        optimizer.step()
    assert_same_update(start, policy, load_policy(load_base(lab.model), run / "final"))
    return episodes


def test_distillation_from_a_teacher_of_another_family_with_a_padded_head(tmp_path):
    lab, teacher = Lab(tmp_path / "student"), Lab(tmp_path / "teacher", "qwen3", vocab_size=272, hidden_size=192).model
    frozen = load_base(teacher)

    def reverse_kl(policy, episode):
        own = completion_logprobs(policy, episode["turns"][0])
        with torch.no_grad():
            gap = own - completion_logprobs(frozen, episode["turns"][0])
        return gap * (own - own.detach()).exp()

    repeat(lab, {"teacher.name": str(teacher)}, "distill", reverse_kl)


def test_rejection_fine_tuning(tmp_path):
    def cross_entropy(policy, episode):
        return -completion_logprobs(policy, episode["turns"][0], temperature=1.0) if episode["advantage"] else None

    repeat(Lab(tmp_path), SOLVED, "rft", cross_entropy)


def test_a_teachers_answers_are_learned_in_the_students_chat_template(tmp_path):
    lab, teacher, tokenizer = Lab(tmp_path / "student"), Lab(tmp_path / "teacher", "qwen2").model, build_tokenizer()

    def cross_entropy(policy, episode):
        if not episode["advantage"]:
            return None
        asked = conversation(lab.tasks[episode["task_id"]])
        answered = [*asked, {"role": "assistant", "content": episode["turns"][0]["completion"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(answered)["input_ids"]
        return -completion_logprobs(policy, {"prompt_ids": prompt, "completion_ids": whole[len(prompt) :]}, 1.0)

    repeat(lab, {**SOLVED, "teacher.name": str(teacher), "rft.answers_from": "teacher"}, "rft", cross_entropy)


def test_dynamic_sampling_divides_by_the_tokens_of_the_groups_that_it_keeps(tmp_path):
    def policy_loss(policy, episode):
        if episode["advantage"] is None:
            return None
        own = completion_logprobs(policy, episode["turns"][0])
        return -episode["advantage"] * (own - own.detach()).exp()

    reward = {"reward.terms.size.value": "(answer.text | length) % 5 if task.id < 't3' else 1"}
    episodes = repeat(Lab(tmp_path), {**reward, "grpo.dynamic_sampling": 4}, "grpo", policy_loss)
    assert any(episode["advantage"] is None for episode in episodes)
