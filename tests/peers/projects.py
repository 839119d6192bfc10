"""A small Python project with the things that real ones have, and plain pytest's verdict on any project."""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

BINARY = str(Path(os.environ["RUNNER_BINARY"]).resolve())

CORE = '''\
import functools

LIMIT = 10


def clamp(value, low):
    """Keeps a value in range.

    The upper end is LIMIT.
    """
    return max(low, min(value, LIMIT))


def double(value):
    return value * 2


def total(values):
    result = 0
    for value in values:
        result += double(value)
    return result


class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)
        return len(self.items)

    @functools.cached_property
    def label(self):
        return "stack".upper()


def untested(value):
    return value + 1
'''
TESTS = """\
import importlib.metadata
import random
import subprocess
import unittest

import pytest
from shapes import core, text

SEEN = []


@pytest.mark.parametrize(("value", "expected"), [(-5, 0), (3, 3), (50, 10)], ids=["too low", "fits", "too high"])
def test_clamp(value, expected):
    assert core.clamp(value, 0) == expected


@pytest.mark.timeout(5)
def test_double():
    assert core.double(4) == 8


def test_total(numbers):
    assert core.total(numbers) == 12


def test_shout():
    assert text.shout("é a") == "É A!"


def test_limit():
    assert (core.LIMIT, importlib.metadata.version("shapes")) == (10, "1.0")


class TestStack(unittest.TestCase):
    def test_push(self):
        SEEN.append(1)
        self.assertEqual((core.Stack().push(7), core.Stack().label), (1, "STACK"))


def test_needs_the_one_before():
    assert SEEN and core.double(1) == 2


def test_flickers():
    assert random.random() < 0.5 * core.double(1) / 2


def test_starts_a_process():
    subprocess.run(["true"])


def test_fails():
    assert core.double(1) == 3


@pytest.mark.skip
def test_skipped():
    assert False
"""
FILES = {
    "pyproject.toml": '[project]\nname = "shapes"\nversion = "1.0"\n'
    '[tool.pytest.ini_options]\naddopts = "--cov shapes -n 2 -x --strict-config --strict-markers"\n'
    'asyncio_mode = "auto"\n',
    "src/shapes/__init__.py": "",
    "src/shapes/core.py": CORE,
    "src/shapes/text.py": 'def shout(words):\r\n    return words.upper() + "!"',
    "tests/conftest.py": "import pytest\n\n\n@pytest.fixture\ndef numbers():\n    return [1, 2, 3]\n",
    "tests/test_core.py": TESTS,
    ".gitignore": "secret.json\n",
    "secret.json": "{}",
    ".env": "KEY=1",
    "build/lib/shapes/core.py": CORE,
    "src/shapes/core.py.orig": CORE,
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def state(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def git(folder, *arguments, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "-C", folder, *identity, *arguments], check=True, capture_output=True, **options)


def run(folder, *arguments, status=0):
    done = subprocess.run([BINARY, *arguments], cwd=folder, capture_output=True, timeout=3600)
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def score(folder, experiment, answers, *flags):
    rows = [json.dumps({"task_id": task["id"], "completion": completion}) + "\n" for task, completion in answers]
    (folder / "answers.jsonl").write_text("".join(rows))
    return lines(run(folder, "score", experiment, "--answers", "answers.jsonl", *flags)[0])


def block(search, replace, path=""):
    return f"{path}\n<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


def plant(project, task, code):
    """Puts `code` in place of the task's function."""
    path = project / task["path"]
    old = path.read_bytes().decode().split("\n")
    first, length = task["line"] - 1, task["fixed_code"].count("\n") + 1
    path.write_bytes("\n".join([*old[:first], code, *old[first + length :]]).encode())


def unpack(snapshot, folder):
    with tarfile.open(snapshot) as files:
        files.extractall(folder, filter="data")
    return json.loads((folder / ".runner/survey.json").read_text())


def passed_in_plain_pytest(project, tests):
    """Those of the node ids that pass in a run of the whole suite."""
    report = project / "report.xml"
    command = [sys.executable, "-B", "-m", "pytest", "-q", "-o", "addopts=", f"--junitxml={report}"]
    environment = {**os.environ, "PYTHONPATH": str(project / "src"), "PYTHONHASHSEED": "0"}
    subprocess.run([*command, "--continue-on-collection-errors"], cwd=project, env=environment, capture_output=True)
    cases = ElementTree.parse(report).iter("testcase")
    passed = {(case.get("classname"), case.get("name")) for case in cases if not len(case)}

    def in_report(test):
        path, bracket, parameters = test.partition("[")
        file, *classes, name = path.split("::")
        return ".".join([file.removesuffix(".py").replace("/", "."), *classes]), name + bracket + parameters

    return {test for test in tests if in_report(test) in passed}


RECORDER = """
import json, os, pathlib
passed, others = set(), set()
def pytest_runtest_logreport(report):
    (passed if report.passed else others).add(report.nodeid)
def pytest_sessionfinish():
    pathlib.Path(__file__).with_name("passed.json").write_text(json.dumps(sorted(passed - others)))
"""


def passed_in_own_pytest(project, python, scratch):
    """The node ids that pass when the project's user runs pytest, with its own settings and no sandbox."""
    (scratch / "recorder.py").write_text(RECORDER)
    environment = {**os.environ, "PATH": f"{Path(python).parent}:{os.environ['PATH']}", "PYTHONPATH": str(scratch)}
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "COVERAGE_FILE": str(scratch / "coverage")}
    command = [python, "-m", "pytest", "-p", "recorder", f"-ocache_dir={scratch}/cache"]
    subprocess.run(command, cwd=project, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return set(json.loads((scratch / "passed.json").read_text()))
