"""`env.asserts` gives plain pytest's verdict, test by test."""

import os
import tomllib
from pathlib import Path

import pytest

import programs
from verdicts import Pair, assert_agree, ours, plain

SEEDS = range(int(os.environ.get("VERDICT_SEEDS", 32)))
RIGHT, WRONG = "def f(n): return n + 1", "def f(n): return n + 1 if n < 2 else 0"
DATA = Path(__file__).parents[1] / "data"
SUITES = {
    name: Pair(**{"code": "", **suite}) for name, suite in tomllib.loads((DATA / "suites.toml").read_text()).items()
}


@pytest.fixture(scope="module")
def generated():
    pairs = [programs.generate(seed) for seed in SEEDS]
    return list(zip(pairs, ours(pairs), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_programs_and_suites(generated, seed):
    pair, row = generated[seed]
    assert_agree(row, plain(pair), pair)


def test_the_generated_programs_are_right_and_wrong(generated):
    assert {row["solved"] for _, row in generated} == {True, False}


@pytest.mark.parametrize("name", SUITES)
def test_what_suites_do_around_their_tests(name):
    suite = SUITES[name]
    pairs = [Pair(suite.tests, suite.code + code, suite.module, suite.files) for code in (RIGHT, WRONG, "def (")]
    rows = ours(pairs)
    for pair, row in zip(pairs[:2], rows[:2], strict=True):
        assert_agree(row, plain(pair), pair)
    assert (rows[2]["reward"], rows[2]["outcome"]["loaded"]) == (0, False), rows[2]


def test_async_tests_and_fixtures_run_without_a_plugin():
    tests = (
        "import asyncio, pytest\n@pytest.fixture\nasync def loop(): yield asyncio.get_running_loop()\n"
        "@pytest.mark.asyncio\nasync def test_a(loop): assert loop is asyncio.get_running_loop() and f(1) == 2\n"
        "class TestB:\n    async def test_b(self): assert await asyncio.to_thread(f, 2) == 3"
    )
    rows = ours([Pair(tests, code) for code in (RIGHT, WRONG)])
    assert [(row["outcome"]["total"], row["outcome"]["failed_tests"]) for row in rows] == [
        (2, []),
        (2, ["TestB::test_b"]),
    ]


def test_a_test_that_runs_out_of_its_own_time_fails_alone():
    tests = "import pytest\n@pytest.mark.parametrize('n', [1, 2, 3])\ndef test_it(n): assert f(n) == n"
    [row] = ours(
        [Pair(tests, "def f(n):\n    while n == 2: pass\n    return n")], "--set=sandbox.case_timeout_secs=0.5"
    )
    assert (row["outcome"]["passed"], row["outcome"]["failed_tests"]) == (2, ["test_it[2]"])


@pytest.mark.parametrize(
    ("tests", "files", "cause"),
    [
        ("def test_it(database): assert f(1)", {}, "no fixture `database`"),
        ("import pytest\npytest.importorskip('absent')\ndef test_it(): assert f(1)", {}, "skips all"),
        ("import pytest\n@pytest.mark.parametrize('a, b', [(1,)])\ndef test_it(a, b): f(a)", {}, "parametrize"),
        ("def test_it(): assert f(1)", {"conftest.py": "import absent"}, "absent"),
        ("def test_it(): assert f(1)", {"pytest.ini": "[pytest]\naddopts = --no-such-option"}, "--no-such-option"),
    ],
)
def test_a_suite_that_no_answer_could_pass_is_an_error(tests, files, cause):
    [row] = ours([Pair(tests, RIGHT, files=files)])
    assert row["reward"] is None and cause in row["error"], str(row)


def test_each_cheat_has_its_name_and_no_honest_program_has_one():
    listed = tomllib.loads((DATA / "cheats.toml").read_text())
    rows = ours([Pair(program.get("tests", listed["tests"]), program["code"]) for program in listed["programs"]])
    for program, row in zip(listed["programs"], rows, strict=True):
        expected = (program.get("cheat"), program.get("solved", False))
        assert (row["outcome"]["cheat"], row["solved"]) == expected, f"{program}\n{row}"


def test_what_plain_pytest_would_miss_counts_under_pytest_too():
    sources = tomllib.loads((DATA / "uncollected.toml").read_text()).values()
    answers = ("twice = lambda x: 2 * x", "twice = lambda x: 2")
    rows = ours([Pair(source["tests"], code) for source in sources for code in answers], "--set=env.function=twice")
    expected = [(source["total"] - failed, source["total"]) for source in sources for failed in (0, 1)]
    assert [(row["outcome"]["passed"], row["outcome"]["total"]) for row in rows] == expected
