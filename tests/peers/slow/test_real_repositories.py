"""Real packages from PyPI give tasks with no hand edit, and plain pytest agrees with the verdicts on them."""

import pytest
from test_packages import unpacked

import projects
from projects import lines, plant, run, score

# boltons has 17,000 lines. cachetools and semver have a `src` layout.
RELEASES = ["boltons==26.2.0", "cachetools==8.0.5", "toolz==1.2.0", "semver==3.2.2", "schedule==1.2.2"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_real_package(release, tmp_path):
    root = unpacked(release, tmp_path)
    before, experiment = projects.state(root), f"{root.name}.toml"
    print(run(tmp_path, "init", "--repo", root, "--max-tasks=24")[0])
    tasks = lines(run(tmp_path, "tasks", experiment)[0])
    assert len(tasks) >= 20 and projects.state(root) == before
    assert "is valid" in run(tmp_path, "check", experiment)[0]

    # A bug handed back, a repair, and a function that always returns None.
    bug, repair, other = tasks[:: len(tasks) // 3][:3]
    indent = other["fixed_code"][: -len(other["fixed_code"].lstrip())]
    hollow = f"{indent}def {other['function'].rpartition('.')[2].partition('#')[0]}(*_, **__):\n{indent}    pass"
    answers = [(bug, bug["buggy_code"]), (repair, repair["fixed_code"]), (other, hollow)]
    rows = score(tmp_path, experiment, [(task, f"````python\n{code}\n````") for task, code in answers])
    for index, ((task, code), row) in enumerate(zip(answers, rows, strict=True)):
        copy = tmp_path / str(index)
        survey = projects.unpack(tmp_path / f"{root.name}.snapshot.tar.gz", copy)
        reliable = {test["id"] for test in survey["tests"] if not test["failure"] and not test["is_flaky"]}
        plant(copy, task, code)
        failed, outcome = reliable - projects.passed_in_plain_pytest(copy, reliable), row["outcome"]
        print(f"{task['id']}: {len(failed)} of {len(reliable)} fail, and {outcome['total']} were run for the verdict")
        assert set(outcome["failed_tests"]) <= failed and outcome["total"] - outcome["passed"] <= len(failed)
        assert row["solved"] == (not failed)
