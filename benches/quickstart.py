#!/usr/bin/env python3
"""Time the whole quickstart in `runner` and in tuned TRL, back to back, once for each seed.

The time is the whole command's, with the model cached. It needs tests/peers/requirements.txt, and an idle machine.
TRL has the default allocator here, since with one that keeps freed memory it can outgrow 23 GB in so long a job.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import HERE, MIB, argument_parser, execute, print_header, print_row


def results(suite: dict[str, Any]) -> tuple[int, int, int, str]:
    final = suite["final"]
    return suite["baseline"]["solved"], final["solved"], final["count"], f"{final['mean_reward']:.3f}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1, 2])
    args = parser.parse_args()
    print_header("Seed", "Trainer", "Time (s)", "Peak (MiB)", "Solved before", "After", "Of", "Mean reward after")
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            run, experiment = Path(folder) / "run", HERE.parent / "experiments" / "quickstart.toml"
            ours = execute([args.runner, "run", experiment, "--out", run, f"--set=seed={seed}"])
            suite = json.loads((run / "summary.json").read_text())["suites"]["holdout"]
            print_row(seed, "runner", f"{ours.secs:.0f}", ours.peak_bytes // MIB, *results(suite))
            theirs = execute([sys.executable, HERE / "trl_quickstart.py", args.runner, run])
            suite = json.loads(theirs.stdout.splitlines()[-1])
            print_row(seed, "TRL", f"{theirs.secs:.0f}", theirs.peak_bytes // MIB, *results(suite))


if __name__ == "__main__":
    main()
