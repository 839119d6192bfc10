"""Over many seeds, GRPO learns what TRL's does. Each trainer has its own sampling, task order and new adapter.

The replays give TRL our samples, so only this test can notice a fault in what is drawn.
"""

import statistics

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed

import replay
from lab import Lab, in_table
from trainers import arguments

SEEDS = range(20)
PROMPTS = 2
GRPO = {"max_steps": 20, "num_generations": 8, "max_completion_length": 8, "learning_rate": 4e-3}
LAST_STEPS = 5
# Equal trainers would lie further apart about once in 400 sets of seeds.
MOST_ERRORS = 3
REWARD = """
def letters(completions, **_):
    texts = [messages[0]["content"] for messages in completions]
    return [sum("a" <= letter <= "z" for letter in text) / 8 for text in texts]
"""


def our_reward(lab, seed, **changes):
    settings = {
        **dict.fromkeys(["grpo", "reward", "model.adapter"]),
        **in_table("grpo", {**GRPO, **changes, "prompts_per_step": PROMPTS}),
        **in_table("lora", {"r": 8, "alpha": 16}),
        **in_table("reward.terms.letters", {"type": "python", "function": f"{lab.folder / 'letters.py'}:letters"}),
        "seed": seed,
    }
    rows = replay.read_rows(lab.train(settings) / "metrics.jsonl", "grpo")
    return statistics.mean(row["reward"] for row in rows[-LAST_STEPS:])


def trl_reward(lab, seed):
    set_seed(seed)
    functions = {}
    exec(REWARD, functions)
    trainer = trl.GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(lab.model, dtype=torch.float32),
        args=trl.GRPOConfig(**arguments(lab.folder / "run", PROMPTS * GRPO["num_generations"]), **GRPO, seed=seed),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        processing_class=replay.build_tokenizer(),
        train_dataset=Dataset.from_list([{"prompt": replay.conversation(text)} for text in lab.tasks.values()]),
        reward_funcs=functions["letters"],
    )
    trainer.train()
    rewards = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    return statistics.mean(rewards[-LAST_STEPS:])


def errors_apart(one, other):
    """Mann and Whitney's U in its standard errors. It goes by ranks, since now and then a seed takes off early."""
    pairs = len(one) * len(other)
    wins = sum((a > b) + (a == b) / 2 for a in one for b in other)
    return abs(wins - pairs / 2) / (pairs * (len(one) + len(other) + 1) / 12) ** 0.5


def test_the_final_reward_is_trls_and_a_lower_rate_is_noticed(tmp_path):
    lab = Lab(tmp_path, texts=[f"Fix {number}." for number in range(6)], num_hidden_layers=1)
    (tmp_path / "letters.py").write_text(REWARD)
    theirs = [trl_reward(lab, seed) for seed in SEEDS]
    ours = [our_reward(lab, seed) for seed in SEEDS]
    slower = [our_reward(lab, seed, learning_rate=0.6 * GRPO["learning_rate"]) for seed in SEEDS]
    for name, rewards in ("TRL", theirs), ("runner", ours), ("runner at 0.6 of the rate", slower):
        print(f"{name}: median {statistics.median(rewards):.3f}, {errors_apart(rewards, theirs):.1f} from TRL")
    assert errors_apart(ours, theirs) < MOST_ERRORS < errors_apart(slower, theirs)
