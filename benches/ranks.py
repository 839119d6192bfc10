#!/usr/bin/env python3
"""Time a step of bench.toml on two ranks of one core each, against one such rank and one process on both cores.

It needs `mpiexec` on the PATH. Each round runs the three back to back.
"""

import tempfile
from collections import defaultdict
from pathlib import Path

from measure import (
    ALL_DISTINCT,
    BENCH,
    argument_parser,
    execute,
    print_header,
    print_row,
    spread,
    training_metrics,
    typical,
)

LAYOUTS = {"One rank of one core": (1, 1), "Two ranks of one core": (2, 1), "One process on two cores": (1, 2)}


def main() -> None:
    args = argument_parser(__doc__, repeats=3).parse_args()
    secs: defaultdict[str, list[float]] = defaultdict(list)
    waits = []
    for _ in range(args.repeats):
        for name, (ranks, threads) in LAYOUTS.items():
            with tempfile.TemporaryDirectory() as folder:
                run = Path(folder) / "run"
                command = [args.runner, "run", BENCH, "--out", run, f"--ranks={ranks}", f"--set={ALL_DISTINCT}"]
                execute(command, {"RAYON_NUM_THREADS": str(threads)})
                steps = training_metrics(run)
            secs[name].append(typical(steps))
            waits += [typical(steps, "time/ranks")] if ranks > 1 else []
    print_header("Layout", "A step (s)", "Speed")
    for name, times in secs.items():
        ratios = [alone / time for alone, time in zip(secs["One rank of one core"], times, strict=True)]
        print_row(name, spread(times), spread(ratios))
    print(f"Rank 0 spends {spread(waits, 3)} s of a step in collective calls.")


if __name__ == "__main__":
    main()
