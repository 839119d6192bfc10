#!/usr/bin/env python3
"""Time GRPO on a GPU with real repairs and real tests, on a machine that has no pretrained weights.

Random weights of Qwen2.5-1.5B's shape first learn HumanEvalFix's answers by heart. They then write what a good repair
model would: short answers of uneven length, which mostly copy the prompt. Bring your own copy of the data set. A second
call with the same folder reuses the model.
"""

import json
import shutil
from pathlib import Path
from statistics import mean

from measure import HERE, argument_parser, execute, print_header, print_row, training_metrics
from public_data import from_humanevalfix, read_rows, write_rows
from random_model import SHAPES, ensure_model

# In SmolLM2's tokenizer.
END_OF_TURN = 2
COLUMNS = [
    "step_time",
    *(f"time/{part}" for part in ("prefill", "decode", "score", "reference", "forward", "backward")),
    *(f"completions/{figure}" for figure in ("mean_length", "max_length", "drafted_ratio")),
    "reward",
]


def write_base(tokenizer: Path, folder: Path) -> None:
    ensure_model(SHAPES["Qwen2.5-1.5B"], folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": END_OF_TURN, "pad_token_id": None}))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("humanevalfix", type=Path, help="HumanEvalPack's Python part, as JSON Lines")
    parser.add_argument("tokenizer", type=Path, help="a folder with SmolLM2's tokenizer")
    parser.add_argument("out", type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_rows(args.out / "humanevalfix.jsonl", map(from_humanevalfix, read_rows(args.humanevalfix)))
    run = [args.runner, "run", shutil.copy(HERE / "gpu_repairs.toml", args.out)]
    taught = args.out / "taught"
    if not taught.exists():
        write_base(args.tokenizer, args.out / "base")
        execute([*run, "--unset=grpo", "--unset=lora", "--out", taught])
    print_header("prompts", "seconds in all", *COLUMNS)
    for prompts in (4, 16):
        settings = ["--unset=sft", f"--set=model.name={taught / 'final'}", f"--set=grpo.prompts_per_step={prompts}"]
        secs = execute([*run, *settings, "--out", args.out / "timed"]).secs
        steps = training_metrics(args.out / "timed")[1:]
        print_row(prompts, f"{secs:.1f}", *(f"{mean(step[name] for step in steps):.3f}" for name in COLUMNS))
        shutil.rmtree(args.out / "timed")


if __name__ == "__main__":
    main()
