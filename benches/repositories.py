#!/usr/bin/env python3
"""Time `runner init --repo` on Python projects, and scoring one answer against a cold run of all their tests.

An answer that fails is a made-up bug with one more comment, and one that passes is its repair with that comment. The
time of each is a mean over the tasks, on one thread, less what `runner score` takes for the first. The cold run is
plain pytest on a fresh copy. All are CPU times. This interpreter needs pytest and the projects' dependencies.
"""

import difflib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import argument_parser, count, execute, print_header, print_row

ONE_THREAD = {"RAYON_NUM_THREADS": "1"}


def cold_secs(project: Path) -> float:
    shutil.copytree(project, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    # Some tests may fail.
    command = ["sh", "-c", 'cd copy; "$0" -m pytest -q -o addopts=; true', sys.executable]
    return execute(command, {"PYTHONPATH": "src"}).cpu_secs


def scoring_secs(runner: Path, experiment: str, tasks: list[dict[str, str]], field: str) -> float:
    with open("answers.jsonl", "w") as answers:
        for task in tasks:
            comment = f"--- a/{task['path']}\n+++ b/{task['path']}\n@@ -0,0 +1 @@\n+# Tried.\n"
            old, new = (task[name].split("\n") for name in ("buggy_code", field))
            change = "\n".join(difflib.unified_diff(old, new, task["path"], task["path"], n=10_000, lineterm=""))
            print(json.dumps({"task_id": task["id"], "completion": comment + change}), file=answers)
    scored = execute([runner, "score", experiment, "--answers", "answers.jsonl"], ONE_THREAD)
    for row in map(json.loads, scored.stdout.splitlines()):
        if row["solved"] != (field == "fixed_code") or not row["outcome"]["total"]:
            sys.exit(f"the {field} of {row['task_id']} has the outcome {row['outcome']}")
    return scored.cpu_secs


def answer_secs(runner: Path, experiment: str, tasks: list[dict[str, str]], field: str) -> float:
    first, all_of_them = (scoring_secs(runner, experiment, some, field) for some in (tasks[:1], tasks))
    return (all_of_them - first) / (len(tasks) - 1)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("projects", type=lambda path: Path(path).resolve(), nargs="+")
    parser.add_argument("--max-tasks", type=count, default=40)
    args = parser.parse_args()
    print_header(
        "Project", "Tasks", "Making them (s)", "Fails (s)", "Passes (s)", "Cold pytest (s)", "Share that fails"
    )
    for project in args.projects:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            options = ["--python", sys.executable, f"--max-tasks={args.max_tasks}"]
            making = execute([args.runner, "init", "--repo", project, *options]).cpu_secs
            rows = map(json.loads, Path(f"{project.name}.tasks.jsonl").read_text().splitlines())
            tasks = [row for row in rows if "buggy_code" in row]
            fails = answer_secs(args.runner, f"{project.name}.toml", tasks, "buggy_code")
            passes = answer_secs(args.runner, f"{project.name}.toml", tasks[:5], "fixed_code")
            cold = cold_secs(project)
            times = [f"{making:.0f}", f"{fails:.2f}", f"{passes:.1f}", f"{cold:.1f}"]
            print_row(project.name, len(tasks), *times, f"{fails / cold:.0%}")


if __name__ == "__main__":
    main()
