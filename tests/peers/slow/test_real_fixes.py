"""Real projects' histories give tasks, and upstream's own patch, less its tests, earns the full reward on each.

`RUNNER_PROJECTS` is as for `test_whole_suites.py`. `RUNNER_TASKS` may name a folder that keeps what `init` writes.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from test_whole_suites import FOLDER, NAMES

from projects import lines, run, score

LEAST_FIXES = 30
TESTS = re.compile(r"(^|/)(tests?|testing)/|(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")


def output(root, *arguments):
    return subprocess.run(["git", "-C", root, *arguments], check=True, capture_output=True).stdout.decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(os.environ.get("RUNNER_TASKS") or tmp_path_factory.mktemp("tasks"))


def real_fixes(folder, name):
    root, tasks = Path(FOLDER, name).resolve(), folder / f"{name}.tasks.jsonl"
    if not tasks.exists():
        run(folder, "init", "--repo", root, "--python", root.with_name(f"{name}.venv"), "--max-tasks=24")
    return [task for task in lines(tasks.read_text()) if task["bug_type"] == "real_fix"]


@pytest.mark.parametrize("name", NAMES)
def test_upstreams_patch_earns_all(folder, name):
    root, answers = Path(FOLDER, name), []
    for task in real_fixes(folder, name):
        commits = [f"{task['commit']}^", task["commit"]]
        paths = output(root, "diff", "--name-only", "--no-renames", *commits).splitlines()
        patch = output(root, "diff", *commits, "--", *(path for path in paths if not TESTS.search(path)))
        # With a comment it is no longer the reference, and so meets every check that an answer can.
        source = re.findall(r"(?m)^\+\+\+ b/(.*\.py)$", task["edit"])[0]
        comment = f"--- a/{source}\n+++ b/{source}\n@@ -0,0 +1 @@\n+# Repaired.\n"
        answers += [(task, patch), (task, patch + comment), (task, comment)]
    rows = score(folder, f"{name}.toml", answers) if answers else []
    print(f"\n{name}: {len(rows) // 3} real fixes")
    for (task, _), row, expected in zip(answers, rows, [1, 1, 0] * (len(rows) // 3), strict=True):
        assert row["reward"] == expected, (task["id"], row["outcome"])


@pytest.mark.skipif(not NAMES, reason="RUNNER_PROJECTS is not set")
def test_there_are_enough(folder):
    assert sum(len(real_fixes(folder, name)) for name in NAMES) >= LEAST_FIXES
