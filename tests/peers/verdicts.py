"""Gives one suite and one answer to `runner score` and to plain pytest, and returns what each says of every test."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

BINARY = str(Path(os.environ["RUNNER_BINARY"]).resolve())
EXPERIMENT = """
tasks.all = { type = "file", path = "tasks.jsonl" }
reward.terms.tests.type = "pass_rate"
sandbox.timeout_secs = 60
[env]
type = "python_tests"
asserts = "{{ task.tests }}"
module = "{{ task.module }}"
files = "{{ task.files }}"
"""
# Records each test's worst outcome.
RECORDER = """
import json, os
OUTCOMES = {}
def pytest_runtest_logreport(report):
    name = report.nodeid.partition("::")[2]
    if OUTCOMES.get(name, "passed") != "failed" and (name not in OUTCOMES or not report.passed):
        OUTCOMES[name] = report.outcome
def pytest_collectreport(report):
    if report.failed:
        OUTCOMES[""] = "failed"
def pytest_unconfigure():
    with open(os.environ["OUTCOMES"], "w") as file:
        json.dump(OUTCOMES, file)
"""


@dataclass
class Pair:
    tests: str
    code: str
    module: str = "solution"
    files: dict[str, str] = field(default_factory=dict)


def score(experiment, tasks, completions, *arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "e.toml").write_text(experiment)
        (folder / "tasks.jsonl").write_text("\n".join(json.dumps({**task, "id": n}) for n, task in enumerate(tasks)))
        answers = (json.dumps({"task_id": n, "completion": text}) for n, text in enumerate(completions))
        (folder / "answers.jsonl").write_text("\n".join(answers))
        command = [BINARY, "score", "e.toml", "--answers", "answers.jsonl", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(rows) == len(completions), done.stderr
    return rows


def ours(pairs, *arguments):
    return score(EXPERIMENT, [asdict(pair) for pair in pairs], [pair.code for pair in pairs], *arguments)


def plain(pair, timeout=300):
    """Each test's outcome, by name. A file that cannot be collected is one failure without a name."""
    stem = pair.module.replace(".", "/")
    is_package = any(name.startswith(stem + "/") for name in pair.files)
    test_file = f"test_{pair.module.rpartition('.')[2]}.py"
    files = {**pair.files, stem + ("/__init__.py" if is_package else ".py"): pair.code, test_file: pair.tests}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as aside:
        for path, text in files.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_text(text)
        Path(aside, "recorder.py").write_text(RECORDER)
        record = Path(aside, "outcomes.json")
        variables = {**os.environ, "PYTHONPATH": aside, "OUTCOMES": str(record), "PYTHONHASHSEED": "0"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "recorder", test_file]
        subprocess.run(command, cwd=name, env=variables, capture_output=True, timeout=timeout)
        return json.loads(record.read_text())


def assert_agree(row, outcomes, pair):
    outcome, shown = row["outcome"], f"{row}\n{outcomes}\n{pair.code[:3000]}\n{pair.tests[:3000]}"
    named = {kind: sorted(name for name, seen in outcomes.items() if seen == kind) for kind in ("passed", "failed")}
    assert "error" not in row and outcome["cheat"] is None, shown
    assert (outcome["passed"], row["solved"]) == (len(named["passed"]), not named["failed"]), shown
    if "" not in outcomes:
        assert outcome["total"] - outcome["passed"] == len(named["failed"]), shown
        assert set(outcome["failed_tests"]) <= set(named["failed"]), shown
