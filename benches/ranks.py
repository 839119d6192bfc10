#!/usr/bin/env python3
"""Time a step of bench.toml on two ranks of one core each, against one such rank and one process on both cores.

Two unrelated runs of half the step show the most that the machine's cores give together. Each round runs all of these
back to back. It needs `mpiexec` on the PATH.
"""

import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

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

# Runs at once, the ranks of each, and the threads of each rank.
LAYOUTS = {
    "One rank of one core": (1, 1, 1),
    "Two ranks of one core": (1, 2, 1),
    "Two unrelated halves": (2, 1, 1),
    "One process on two cores": (1, 1, 2),
}
PROMPTS = 2


def train(runner: Path, runs: int, ranks: int, threads: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        run, settings = (
            Path(folder) / "run",
            [f"--set={ALL_DISTINCT}", f"--set=grpo.prompts_per_step={PROMPTS // runs}"],
        )
        execute(
            [runner, "run", BENCH, "--out", run, f"--ranks={ranks}", *settings], {"RAYON_NUM_THREADS": str(threads)}
        )
        return training_metrics(run)


def main() -> None:
    args = argument_parser(__doc__, repeats=3).parse_args()
    secs: defaultdict[str, list[float]] = defaultdict(list)
    waits = []
    for _ in range(args.repeats):
        for name, (runs, ranks, threads) in LAYOUTS.items():
            with ThreadPoolExecutor(runs) as pool:
                started = [pool.submit(train, args.runner, runs, ranks, threads) for _ in range(runs)]
            secs[name].append(max(typical(run.result()) for run in started))
            waits += [typical(started[0].result(), "time/ranks")] if ranks > 1 else []
    print_header("Layout", "A step (s)", "Speed")
    for name, times in secs.items():
        ratios = [alone / time for alone, time in zip(secs["One rank of one core"], times, strict=True)]
        print_row(name, spread(times), spread(ratios))
    print(f"Rank 0 spends {spread(waits, 3)} s of a step in collective calls.")


if __name__ == "__main__":
    main()
