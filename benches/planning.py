#!/usr/bin/env python3
"""Time `runner plan` on the quickstart with 10,000 and with 100,000 tasks, and measure its peak memory.

The tasks are the quickstart's own, repeated under a new function name each, so that no two prompts are alike.
"""

import json
import tempfile
from pathlib import Path
from statistics import median

from measure import HERE, MIB, argument_parser, execute, print_header, print_row, spread

EXPERIMENTS = HERE.parent / "experiments"


def write_tasks(path: Path, size: int) -> None:
    rows = [json.loads(line) for line in (EXPERIMENTS / "data/quickstart.jsonl").read_text("utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for index in range(size):
            row = rows[index % len(rows)]
            name = f"{row['function_name']}_{index}"
            code = {
                key: row[key].replace(f"{row['function_name']}(", f"{name}(") for key in ("buggy_code", "fixed_code")
            }
            print(json.dumps({**row, **code, "id": name, "function_name": name}), file=file)


def main() -> None:
    args = argument_parser(__doc__, repeats=5).parse_args()
    print_header("Tasks", "File (MiB)", "Time (s)", "Peak (MiB)")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tasks.jsonl"
        for size in (10_000, 100_000):
            write_tasks(path, size)
            command: list[str | Path] = [
                args.runner,
                "plan",
                EXPERIMENTS / "quickstart.toml",
                f"--set=tasks.bugs.path={path}",
            ]
            command += ["--unset=sft", "--unset=tasks.extra"]
            runs = [execute(command) for _ in range(args.repeats)]
            peak = median(run.peak_bytes for run in runs)
            print_row(f"{size:,}", path.stat().st_size // MIB, spread([run.secs for run in runs]), int(peak // MIB))


if __name__ == "__main__":
    main()
