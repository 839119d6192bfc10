#!/usr/bin/env python3
"""Time GRPO steps on real completions in `runner` and in tuned TRL, back to back.

Both go on from the adapter of RUN, a finished run of the quickstart, on the same tasks and with 128 new tokens allowed.
The time is the mean of the steps after the first. Only `runner`'s includes scoring. It needs
tests/peers/requirements.txt, and an otherwise idle machine.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

from measure import HERE, argument_parser, execute, print_header, print_row, spread, training_metrics
from trl_grpo_bench import KEEP_FREED_MEMORY


def main() -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("run", type=lambda path: Path(path).resolve(), metavar="RUN")
    parser.add_argument("--steps", type=int, choices=range(2, 10), default=4)
    args = parser.parse_args()
    settings = [f"model.adapter={args.run / 'final'}", "tasks.bugs.holdout=0", "check.before_run=off"]
    settings += ["grpo.max_completion_length=128", f"grpo.max_steps={args.steps}"]
    print_header("runner (s)", "TRL (s)", "TRL / runner", "Mean length")
    rounds = []
    for seed in range(args.repeats):
        with tempfile.TemporaryDirectory() as folder:
            run, flags = Path(folder) / "run", [f"--set={each}" for each in [*settings, f"seed={seed}"]]
            flags += ["--unset=sft", "--unset=eval"]
            execute([args.runner, "run", HERE.parent / "experiments" / "quickstart.toml", "--out", run, *flags])
            printed = execute([sys.executable, HERE / "trl_quickstart.py", args.runner, run], KEEP_FREED_MEMORY).stdout
            steps = training_metrics(run)[1:]
        ours, theirs = (
            mean(step["step_time"] for step in steps),
            mean(json.loads(printed.splitlines()[-1])["step_secs"][1:]),
        )
        rounds.append((ours, theirs, theirs / ours, mean(step["completions/mean_length"] for step in steps)))
        print_row(*(f"{value:.2f}" for value in rounds[-1]))
    print_row(*(spread(column) for column in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
