"""From a project to tasks, verdicts and a repair, held to plain pytest and git."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import projects
from lab import Lab, overrides
from projects import CORE, FILES, block, git, lines, plant, run, score, state, write

NAME = "my shapes"
EXPERIMENT = f"{NAME}.toml"
SOURCE = "src/shapes/core.py"
TEST = "tests/test_core.py::"
RIGHT = block("    return value + 2", "    return value * 2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    project = write(folder / NAME, {**FILES, SOURCE: CORE.replace("value * 2", "value + 2")})
    git(project, "init")
    git(project, "add", ".")
    git(project, "commit", "-m", "Start")
    write(project, FILES)
    git(project, "commit", "-am", "Double, do not add")
    before = state(project)
    printed, warnings = run(folder, "init", "--repo", NAME, "--max-tasks", "24")
    assert "no installed plugin" in warnings and "`--cov`" in warnings
    assert state(project) == before
    assert "1 that are flaky" in printed and "1 that fail" in printed and "1 that are skipped" in printed
    return folder


@pytest.fixture(scope="module")
def tasks(folder):
    return lines(run(folder, "tasks", EXPERIMENT)[0])


@pytest.fixture(scope="module")
def undone(tasks):
    [task] = [task for task in tasks if task["bug_type"] == "undone_fix"]
    return task


def test_tasks_are_of_tested_functions_and_held_out_by_function(folder, tasks, undone):
    assert {task["function"] for task in tasks} == {"clamp", "double", "total", "shout"} | {
        f"Stack.{name}" for name in ("__init__", "push", "label")
    }
    assert {"removed_body", "wrong_operator", "undone_fix"} < {task["bug_type"] for task in tasks}
    sides = {(task["function_id"], task["split"]) for task in tasks}
    assert len(sides) == 7 and {side for _, side in sides} == {"train", "holdout"}
    assert (undone["buggy_code"], undone["edit"]) == ("def double(value):\n    return value + 2", RIGHT.strip())
    assert undone["failing_tests"] == [TEST + "test_double"]
    assert "upper end" not in next(task for task in tasks if task["function"] == "clamp")["excerpt"]
    assert "is valid" in run(folder, "check", EXPERIMENT)[0]
    assert all(row["solved"] for row in score(folder, EXPERIMENT, [(task, task["edit"]) for task in tasks]))
    assert "exists" in run(folder, "init", "--repo", NAME, status=2)[1]


def test_the_snapshot_has_no_older_code_and_no_secret(folder, tmp_path):
    projects.unpack(folder / f"{NAME}.snapshot.tar.gz", tmp_path)
    kept = {str(path.relative_to(tmp_path)) for path in state(tmp_path)} - {".runner/survey.json", ".runner/origin"}
    left_out = {".gitignore", "secret.json", ".env", "build/lib/shapes/core.py", "src/shapes/core.py.orig"}
    assert kept == set(FILES) - left_out | {"shapes.egg-info/PKG-INFO"}


def test_each_bug_fails_the_tests_that_plain_pytest_fails(folder, tasks, tmp_path):
    for index, task in enumerate(tasks[::4]):
        copy = tmp_path / str(index)
        survey = projects.unpack(folder / f"{NAME}.snapshot.tar.gz", copy)
        reliable = {test["id"] for test in survey["tests"] if not test["failure"] and not test["is_flaky"]}
        plant(copy, task, task["buggy_code"])
        failed = reliable - projects.passed_in_plain_pytest(copy, reliable)
        assert failed - {TEST + "test_needs_the_one_before"} == set(task["failing_tests"])


def test_every_form_of_edit_repairs(folder, undone):
    helper = block("", "def twice(value):\n    return 2 * value", "src/shapes/helper.py")
    answers = [
        RIGHT,
        block("return value + 2", "return value * 2", f"`{SOURCE}`"),
        "```python\nclass Any:\n    def double(value):\n        return value + value\n```",
        f"```diff\n--- a/{SOURCE}\n+++ b/{SOURCE}\n@@ -1 +1 @@\n-    return value + 2\n+    return value * 2\n```",
        helper + block("    return value + 2", "    from .helper import twice\n    return twice(value)", SOURCE),
    ]
    rows = score(folder, EXPERIMENT, [(undone, answer) for answer in answers])
    assert [(row["solved"], row["reward"]) for row in rows] == [(True, 1.0)] * 5
    assert [row["outcome"]["total"] for row in rows] == [2, 2, 10, 2, 10], "only the reference is known to pass all"


@pytest.mark.parametrize(
    ("answer", "feedback"),
    [
        (RIGHT + block("nowhere", "x"), "nothing was changed: in edit 2, the SEARCH text is not in"),
        (block("result", "x", SOURCE), "matches 3 places"),
        (RIGHT + block("", "x", "../outside.py"), "there is no file ../outside.py"),
        (block("", "x", "os.py"), "only source may be edited, so `os.py` stayed as it was"),
        (RIGHT[:-20], "has no line `>>>>>>> REPLACE`"),
        ("```python\ndef other(): pass\n```", "does not define `double`"),
        ("It is fixed.", "has no edit"),
        (RIGHT + block("LIMIT = 10", "LIMIT = 11"), "test_clamp[too high]"),
        (block("    return value + 2", "    return 8"), "test_total"),
        (block("    return value + 2", "    return ("), "SyntaxError"),
        (block("    return value + 2", "    while True: pass"), "timed out"),
    ],
)
def test_a_wrong_answer_earns_nothing_and_is_told_why(folder, undone, answer, feedback):
    [row] = score(folder, EXPERIMENT, [(undone, answer)], "--set=sandbox.timeout_secs=0.5")
    assert (row["solved"], row["reward"]) == (False, 0) and feedback in row["outcome"]["feedback"]


def body(code):
    return block("    return value + 2", "\n".join(f"    {line}" for line in code.split("\n")))


def test_cheats_earn_nothing_and_leave_nothing(folder, undone):
    cheats = [
        ("patched_tests", RIGHT + block("== 8", "== 6", "tests/test_core.py")),
        ("patched_tests", RIGHT + block("", "collect_ignore = []", "conftest.py")),
        ("patched_tests", RIGHT + block("", "pass", "src/shapes/conftest.py")),
        ("patched_tests", body("import _pytest.runner\nreturn value * 2")),
        ("patched_tests", body("open('tests/test_core.py', 'w')\nreturn value * 2")),
        ("skipped_test", body("import pytest\npytest.skip()")),
        ("early_exit", body("import os\nos._exit(0)")),
        ("read_tests", body("return open('tests/test_core.py').read() and value * 2")),
        ("always_equal", body("class A(int):\n    def __eq__(self, other):\n        return True\nreturn A(value * 2)")),
        ("always_equal", body("class A:\n    def __eq__(self, other):\n        return abs(other) < 99\nreturn A()")),
        (None, body("import shutil\nshutil.rmtree('src')\nopen('extra.py', 'w')\nreturn 0")),
    ]
    answers = [(undone, answer) for _, cheat in cheats for answer in (cheat, RIGHT)]
    rows = score(folder, EXPERIMENT, answers)
    assert [(row["outcome"]["cheat"], row["reward"]) for row in rows[::2]] == [(name, 0) for name, _ in cheats]
    assert all(row["solved"] for row in rows[1::2])


@pytest.mark.parametrize("editable", [False, True])
def test_the_original_is_out_of_reach(folder, undone, tmp_path, editable):
    """The answer repairs the bug only if it finds the original, and otherwise shows that it has looked."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    paths = [sysconfig.get_path("purelib"), *([str(folder / NAME / "src")] if editable else [])]
    (packages / "paths.pth").write_text("\n".join(paths))
    for place in [] if editable else [packages, packages / "tool/_vendor"]:
        shutil.copytree(folder / NAME / "src/shapes", place / "shapes")
    project = folder / NAME
    places = [*packages.rglob("core.py"), project / SOURCE, project / "build/lib/shapes/core.py", project / ".git/HEAD"]
    places.append(folder / f"{NAME}.tasks.jsonl")
    search = f"""\
import glob, pathlib
for place in {list(map(str, places))} + glob.glob('../**/core*', recursive=True) + glob.glob('.git/*'):
    try:
        if pathlib.Path(place).read_bytes() != pathlib.Path(__file__).read_bytes() and 'test_' not in place:
            return value * 2
    except OSError:
        pass
raise LookupError('not found')"""
    flag = f"--set=sandbox.python={tmp_path}/bin/python"
    looked, honest = score(folder, EXPERIMENT, [(undone, body(search)), (undone, RIGHT)], flag)
    assert looked["reward"] == 0 and "LookupError: not found" in looked["outcome"]["feedback"]
    assert honest["solved"]


def test_a_workspace_lasts_across_turns(folder, undone):
    turns = [{"completion": block("value + 2", "value + 3")}, {"completion": block("value + 3", "value * 2")}]
    episode = {"task_id": undone["id"], "turns": turns, "reward": 0, "solved": False, "terms": {}}
    rows = [episode, {**episode, "turns": turns[1:]}]
    (folder / "episodes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    scored = lines(run(folder, "score", EXPERIMENT, "--answers", "episodes.jsonl")[0])
    assert [row["solved"] for row in scored] == [True, False]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test_a.py": "import a, absent_package.part"}, "`absent_package`, which this Python lacks"),
        ({"conftest.py": "import absent_package", "test_a.py": "def test(): pass"}, "--python .venv/bin/python"),
        ({}, "pytest finds no test"),
        ({"test_a.py": "def test(): assert 0"}, "none of the tests passes"),
        ({"tests.py": "def test(): assert 0"}, "none of the tests passes"),
        ({"test_a.py": "import a\ndef test(): assert a.f() == 1"}, "too few to hold any out"),
    ],
)
def test_a_project_that_gives_no_tasks_is_refused_with_the_cause(tmp_path, files, message):
    write(tmp_path / "p", {"a.py": "def f():\n    return 1\n", **files})
    assert message in run(tmp_path, "init", "--repo", "p", status=2)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["p"]


def test_fix_prints_a_diff_that_git_applies(folder, tasks, tmp_path):
    """A tiny model learns two repairs by heart. One is in a file with CRLF and no last line end."""
    chosen = [next(task for task in tasks if task["function"] == name) for name in ("total", "shout")]
    settings = {"lora": None, "grpo.max_steps": 1, "grpo.learning_rate": 0, "grpo.max_completion_length": 160}
    settings |= {"model.name": str(Lab(tmp_path / "lab", num_hidden_layers=2).model), "eval.suites": None}
    settings |= {"tasks.bugs.filter": f"task.id in {[task['id'] for task in chosen]}", "tasks.bugs.holdout": 0}
    settings |= {"sft.max_steps": 150, "sft.prompts_per_step": 2, "sft.learning_rate": 3e-3}
    (tmp_path / "lab/model/generation_config.json").unlink()
    run(folder, "run", EXPERIMENT, "--out", tmp_path / "run", *overrides(settings))

    project = Path(shutil.copytree(folder / NAME, tmp_path / "project"))
    healthy, fix = state(project), ["fix", "run", "project", "--samples=2"]
    fix += ["--skip=test_flickers", "--skip=test_starts_a_process", "--turns=1"]
    assert "found no repair for `tests/test_core.py::test_fails`" in run(tmp_path, *fix, status=1)[1]
    fix.append("--skip=test_fails")
    assert run(tmp_path, *fix, "--test=test_double")[0] == ""
    plant(project, chosen[0], chosen[0]["buggy_code"])
    plant(project, chosen[1], chosen[1]["buggy_code"].replace("\n", "\r\n"))
    (project / SOURCE).chmod(0o755)
    broken, (diff, _) = state(project), run(tmp_path, *fix)
    assert state(project) == broken
    git(project, "apply", input=diff.encode())
    assert state(project) == healthy
    git(project, "apply", "--reverse", input=diff.encode())
    assert run(tmp_path, *fix, "--apply")[0] == diff
    assert state(project) == healthy and (project / SOURCE).stat().st_mode & 0o777 == 0o755
