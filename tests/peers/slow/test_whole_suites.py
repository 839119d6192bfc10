"""On real projects, `init --repo` keeps the tests that plain pytest passes.

`RUNNER_PROJECTS` names a folder of checkouts. Beside each `NAME` is `NAME.venv`, with what its tests need.
"""

import os
import subprocess
from pathlib import Path

import pytest

import projects

FOLDER = os.environ.get("RUNNER_PROJECTS")
NAMES = sorted(path.stem for path in Path(FOLDER).glob("*.venv")) if FOLDER else []
LEAST_KEPT = 0.98


@pytest.mark.parametrize("name", NAMES)
def test_the_suite_is_kept(name, tmp_path):
    root = Path(FOLDER, name).resolve()
    python = root.with_name(f"{name}.venv") / "bin/python"
    before = projects.state(root)
    printed, _ = projects.run(tmp_path, "init", "--repo", root, "--python", python, "--max-tasks=6")
    assert projects.state(root) == before
    survey = projects.unpack(tmp_path / f"{name}.snapshot.tar.gz", tmp_path / "snapshot")
    kept = {test["id"] for test in survey["tests"] if not test["failure"] and not test["is_flaky"]}

    ignored = ["git", "-C", root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]
    paths = subprocess.run(ignored, capture_output=True, text=True, check=True).stdout.split("\0")
    taken = [path for path in paths if (tmp_path / "snapshot" / path).is_file()]
    # A project that has no metadata in git gets made-up one.
    assert [path for path in taken if not path.endswith(".egg-info/PKG-INFO")] == []

    passed = projects.passed_in_own_pytest(root, python, tmp_path)
    print(f"\n{name}: {len(passed & kept)} of {len(passed)} kept; lost: {sorted(passed - kept)[:8]}\n{printed}")
    assert passed and len(passed & kept) >= LEAST_KEPT * len(passed)
