#!/usr/bin/env python3
"""Time a GRPO step in `runner` and in tuned TRL, back to back, on the work in bench.toml.

Prints each one's median step time, without the first step, and its peak resident memory. `runner` also runs with
completions that share nothing, which would not change TRL's time. It needs tests/peers/requirements.txt, and an
otherwise idle machine.
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import (
    ALL_DISTINCT,
    HERE,
    MIB,
    MODEL,
    argument_parser,
    count,
    execute,
    print_header,
    print_row,
    run_bench,
    spread,
    typical,
)

# What keeps PyTorch and its libraries to AVX2.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PROMPTS = HERE / "bench_prompts.jsonl"


def write_prompts(model: str, length: int, path: Path) -> None:
    """The benchmark's prompts, run together and cut to `length` tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = Path(model) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file) if file.exists() else hf_hub_download(model, file.name))
    texts = [json.loads(line)["text"] for line in PROMPTS.read_text().splitlines()]
    with path.open("w") as out:
        for index in range(len(texts)):
            text = tokenizer.decode(tokenizer.encode("\n".join(texts[index:] + texts[:index])).ids[:length])
            if len(tokenizer.encode(text)) != length:
                sys.exit(f"the prompts do not give {length} tokens")
            print(json.dumps({"id": f"p{index}", "text": text}), file=out)


def main() -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--prompt-tokens", type=count, help="instead of 256")
    parser.add_argument("--new-tokens", type=count, default=64)
    parser.add_argument("--prompts-per-step", type=count, default=2)
    parser.add_argument("--steps", type=int, choices=range(2, 10), default=3)
    parser.add_argument("--avx2", action="store_true", help="keep both trainers to AVX2, in f32")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder) / "prompts.jsonl" if args.prompt_tokens else PROMPTS
        if args.prompt_tokens:
            write_prompts(args.model, args.prompt_tokens, prompts)
        settings = [f"model.name={args.model}", f"tasks.prompts.path={prompts}", f"grpo.max_steps={args.steps}"]
        flags = [f"--model={args.model}", f"--prompts={prompts}", f"--steps={args.steps}"]
        settings += [f"grpo.{end}_completion_length={args.new_tokens}" for end in ("min", "max")]
        settings.append(f"grpo.prompts_per_step={args.prompts_per_step}")
        flags += [f"--new-tokens={args.new_tokens}", f"--prompts-per-step={args.prompts_per_step}"]
        environment = {"CUDA_VISIBLE_DEVICES": ""}
        if args.avx2:
            settings += ["model.kernels=avx2", "model.dtype=f32"]
            flags.append("--dtype=float32")
            environment |= AVX2_ONLY

        of_memory, of_distinct = (
            ["runner (MiB)", "TRL (MiB)", "TRL / runner"],
            ["All distinct (s)", "TRL / that", "MiB"],
        )
        print_header("runner (s)", "TRL (s)", "TRL / runner", *of_memory, *of_distinct, "TRL ran in")
        rounds = []
        for _ in range(args.repeats):
            steps, ours = run_bench(args.runner, "model.device=cpu", *settings)
            theirs = execute([sys.executable, HERE / "trl_grpo_bench.py", *flags], environment)
            hot_steps, hot = run_bench(args.runner, "model.device=cpu", ALL_DISTINCT, *settings)
            report = json.loads(theirs.stdout.splitlines()[-1])
            secs, peaks = (typical(steps), report["step_time"]), (ours.peak_bytes / MIB, theirs.peak_bytes / MIB)
            distinct = typical(hot_steps), secs[1] / typical(hot_steps), hot.peak_bytes / MIB
            rounds.append((*secs, secs[1] / secs[0], *peaks, peaks[1] / peaks[0], *distinct))
            print_row(*(f"{value:.2f}" for value in rounds[-1]), f"{report['dtype']}, {report['gflops']} GFLOP/s")
    print_row(*(spread(column) for column in zip(*rounds, strict=True)), "median (range)")


if __name__ == "__main__":
    main()
