#!/usr/bin/env python3
"""Time `runner init --repo` on Python projects, and scoring one answer against a cold run of all their tests.

An answer's time is the mean over the tasks' own repairs, on one thread, less what `runner score` takes for the first.
The cold run is plain pytest on a fresh copy. This interpreter needs pytest and the projects' dependencies.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import argument_parser, count, execute, print_header, print_row

ONE_THREAD = {"RAYON_NUM_THREADS": "1"}


def cold_secs(project: Path, copy: Path) -> float:
    shutil.copytree(project, copy, ignore=shutil.ignore_patterns("__pycache__"))
    command, started = [sys.executable, "-m", "pytest", "-q", "-o", "addopts="], time.perf_counter()
    subprocess.run(command, cwd=copy, env={**os.environ, "PYTHONPATH": "src"}, capture_output=True)
    return time.perf_counter() - started


def scoring_secs(runner: Path, experiment: str, tasks: list[dict[str, str]]) -> float:
    rows = [json.dumps({"task_id": task["id"], "completion": task["edit"]}) + "\n" for task in tasks]
    Path("answers.jsonl").write_text("".join(rows))
    scored = execute([runner, "score", experiment, "--answers", "answers.jsonl"], ONE_THREAD)
    if not all(json.loads(line)["solved"] for line in scored.stdout.splitlines()):
        sys.exit(f"a repair of {experiment} is not solved")
    return scored.secs


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("projects", type=lambda path: Path(path).resolve(), nargs="+")
    parser.add_argument("--max-tasks", type=count, default=40)
    args = parser.parse_args()
    print_header("Project", "Tasks", "Making them (s)", "An answer (s)", "Cold pytest (s)", "Share")
    for project in args.projects:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            options = ["--python", sys.executable, f"--max-tasks={args.max_tasks}"]
            making = execute([args.runner, "init", "--repo", project, *options]).secs
            tasks = [json.loads(line) for line in Path(f"{project.name}.tasks.jsonl").read_text().splitlines()]
            first, both = (scoring_secs(args.runner, f"{project.name}.toml", tasks[:1] + more) for more in ([], tasks))
            each, cold = (both - first) / len(tasks), cold_secs(project, Path("copy"))
            print_row(project.name, len(tasks), f"{making:.0f}", f"{each:.2f}", f"{cold:.1f}", f"{each / cold:.0%}")


if __name__ == "__main__":
    main()
