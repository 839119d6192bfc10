#!/usr/bin/env python3
"""Print each part of a step on bench.toml beside the least time that this machine could take for it.

The completions are made to differ, so that none is shared.

A part's limit is its matrix products at the machine's rate, or reading its weights at the memory's, whichever is
longer. Both rates are PyTorch's best, measured in the same run. Attention is counted at the f32 rate, and element-wise
work as free. It needs tests/peers/requirements.txt.
"""

import json
import timeit
from pathlib import Path

from measure import ALL_DISTINCT, BENCH, MODEL, argument_parser, execute, print_header, print_row, run_bench, typical
from trl_grpo_bench import matmul_gflops

PROMPT_TOKENS = 256
# AdamW reads a weight, its gradient and two moments, and writes three of those.
UPDATE_BYTES = 7 * 4


def bytes_per_second() -> float:
    import torch

    values = torch.ones(1 << 27)
    return float(values.nbytes / min(timeit.repeat(values.sum, number=1, repeat=10)))


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = argument_parser(__doc__)
    parser.add_argument("--set", action="append", default=[], help="such as model.dtype=f32")
    args = parser.parse_args()
    plan = json.loads(execute([args.runner, "plan", BENCH, "--json", *(f"--set={each}" for each in args.set)]).stdout)
    steps, _ = run_bench(args.runner, "grpo.max_steps=6", ALL_DISTINCT, *args.set)
    dtype = "bfloat16" if plan["experiment"]["model"]["dtype"] == "bf16" else "float32"
    rate, exact_rate, bandwidth = 1e9 * matmul_gflops(dtype), 1e9 * matmul_gflops("float32"), bytes_per_second()

    shape, grpo = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text()), plan["experiment"]["grpo"]
    head = shape["vocab_size"] * shape["hidden_size"]
    layers, adapter = plan["model"]["parameters"] - head, plan["model"]["trainable_parameters"]
    length = grpo["max_completion_length"]
    prompt_tokens = grpo["prompts_per_step"] * PROMPT_TOKENS
    completion_tokens = grpo["prompts_per_step"] * grpo["num_generations"] * length

    def attention(tokens: int, keys: float) -> float:
        return float(4 * tokens * keys * shape["hidden_size"] * shape["num_hidden_layers"] / exact_rate)

    of_prompts, of_completions = (
        attention(prompt_tokens, PROMPT_TOKENS / 2),
        attention(completion_tokens, PROMPT_TOKENS + length / 2),
    )
    of_layers, of_head = 2 * layers / rate, 2 * head * completion_tokens / rate
    of_adapter, tokens = 2 * adapter / exact_rate, prompt_tokens + completion_tokens
    decoding = completion_tokens * (of_layers + of_adapter) + of_head + of_completions
    frozen_pass = tokens * of_layers + of_prompts + of_completions
    limits = {
        "prefill": prompt_tokens * (of_layers + of_adapter) + of_prompts,
        "decode": max(decoding, length * plan["estimate"]["weights_bytes"] / bandwidth),
        "score": 0.0,
        "reference": frozen_pass + of_head,
        # This holds the head's pass in both directions.
        "forward": 2 * of_head + (0 if grpo["reuse_activations"] else frozen_pass + tokens * of_adapter),
        "backward": tokens * (of_layers + 2 * of_adapter) + 2.5 * (of_prompts + of_completions),
        "check": 0.0,
        "update": UPDATE_BYTES * adapter / bandwidth,
    }
    print(f"{rate / 1e9:.0f} GFLOP/s in {dtype}, {exact_rate / 1e9:.0f} in float32, {bandwidth / 1e9:.0f} GB/s\n")
    print_header("Part", "Time (s)", "Limit (s)", "Limit / time")
    rows = [(part, typical(steps, f"time/{part}"), limit) for part, limit in limits.items()]
    for part, secs, limit in [*rows, ("step", typical(steps), sum(limits.values()))]:
        print_row(part, f"{secs:.2f}", f"{limit:.2f}", f"{limit / secs:.0%}")


if __name__ == "__main__":
    main()
