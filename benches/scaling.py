#!/usr/bin/env python3
"""Measure how a step on bench.toml changes with quantization, cores and the amount of work, and how soon a run starts.

Each variant runs right after the plain benchmark, and is given as a ratio to it. It needs Linux's `taskset`.
"""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import HERE, argument_parser, execute, print_header, print_row, run_bench, spread, typical


def first_token_secs(runner: Path) -> float:
    """A whole command that loads the quickstart, samples one token, scores it and exits."""
    suite = "--set=eval.suites.holdout={ limit = 1, max_completion_length = 1 }"
    with tempfile.TemporaryDirectory() as folder:
        quickstart = HERE.parent / "experiments" / "quickstart.toml"
        return execute([runner, "eval", quickstart, suite, "--out", Path(folder) / "run"]).secs


def main() -> None:
    args = argument_parser(__doc__, repeats=3).parse_args()
    cores = sorted(os.sched_getaffinity(0))
    one_core = ["taskset", "--cpu-list", str(cores[0])]
    figures: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(args.repeats):
        steps, plain = run_bench(args.runner, "grpo.max_steps=2")

        nf4, _ = run_bench(args.runner, "model.quantization=nf4", "grpo.max_steps=2")
        figures["A step in nf4"].append(typical(nf4) / typical(steps))
        alone, _ = run_bench(args.runner, "grpo.max_steps=2", prefix=one_core)
        figures[f"Speed on {len(cores)} cores against one"].append(typical(alone) / typical(steps))

        more, longer = run_bench(args.runner, "grpo.max_steps=20")
        total = [sum(step["step_time"] for step in run) for run in (more, steps)]
        figures["Ten times the steps: time"].append(total[0] / total[1])
        figures["Ten times the steps: peak memory"].append(longer.peak_bytes / plain.peak_bytes)
        wider, _ = run_bench(args.runner, "grpo.max_steps=2", "grpo.prompts_per_step=20")
        figures["Ten times the prompts: time"].append(typical(wider) / typical(steps))
        figures["Seconds to the first token, at most"].append(first_token_secs(args.runner))

    print_header("Figure", "Median (range)")
    for name, values in figures.items():
        print_row(name, spread(values))


if __name__ == "__main__":
    main()
