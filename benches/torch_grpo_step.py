#!/usr/bin/env python3
"""Time a plain GRPO step in PyTorch, transformers and PEFT on the work in bench.toml; print one JSON line.

It does what TRL's trainer does, for a machine that has no TRL. The first step is left out as warm-up.
"""

import argparse
import json
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP, BETA = 8, 0.04


def logprobs(model: Any, ids: torch.Tensor, count: int) -> torch.Tensor:
    logits = model(input_ids=ids, logits_to_keep=count + 1, use_cache=False).logits[:, :-1].float()
    return logits.gather(-1, ids[:, -count:, None]).squeeze(-1) - logits.logsumexp(-1)


def step(model: Any, tokenizer: Any, optimizer: Any, prompts: torch.Tensor, count: int) -> None:
    rows = prompts.repeat_interleave(GROUP, 0)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": count, "max_new_tokens": count}
    with torch.no_grad():
        sequences = model.generate(input_ids=rows, attention_mask=torch.ones_like(rows), **sampling)
    for group in sequences.split(GROUP):
        rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(group[:, -count:])])
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).to(group.device)[:, None]
        with torch.no_grad(), model.disable_adapter():
            reference = logprobs(model, group, count)
        own = logprobs(model, group, count)
        gap = reference - own
        losses = BETA * (gap.exp() - gap - 1) - (own - own.detach()).exp() * advantages
        (losses.sum() / (len(sequences) * count)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    # Reading it also waits for the GPU.
    assert float(norm) >= 0, "the gradient is not a number"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument(
        "prompts", type=Path, help="JSON lines with a `text`, all equally long and all used in each step"
    )
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    half = torch.bfloat16 if on_gpu and torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    device, dtype = ("cuda", half) if on_gpu else ("cpu", torch.float32)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-5, fused=True)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [json.loads(line)["text"] for line in args.prompts.read_text().splitlines()]
    prompts, times = torch.tensor(tokenizer(texts)["input_ids"], device=device), []
    for _ in range(args.steps):
        started = time.perf_counter()
        step(model, tokenizer, optimizer, prompts, args.new_tokens)
        times.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"torch": torch.__version__, "step_time": statistics.median(times[1:]), "peak_mib": peak >> 20}))


if __name__ == "__main__":
    main()
