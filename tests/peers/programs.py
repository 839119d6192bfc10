"""Generates programs and suites from the parts in `tests/data/program_parts.toml`."""

import random
import re
import textwrap
import tomllib
from pathlib import Path

from verdicts import Pair

PARTS = tomllib.loads((Path(__file__).parents[1] / "data/program_parts.toml").read_text())["parts"]
IMPORTS = [
    "from solution import *",
    "import solution\nglobals().update({k: v for k, v in vars(solution).items() if k[0] != '_'})",
]


def as_test(chance, number, check):
    fixtures, body = check.get("fixtures", ""), check["body"]
    once, twice = (textwrap.indent(body, "    " * depth) for depth in (1, 2))
    forms = [
        f"def test_{number}({fixtures}):\n{once}",
        f"class TestClass{number}:\n    def test_it(self, {fixtures}):\n{twice}",
        f"@pytest.mark.parametrize('label', ['a b', 1.5, None])\ndef test_{number}(label, {fixtures}):\n{once}",
        f"@pytest.fixture\ndef made{number}({fixtures}):\n{once}\n    yield\ndef test_{number}(made{number}): pass",
        f"@pytest.mark.xfail(strict={chance.random() < 0.5})\ndef test_{number}({fixtures}):\n{once}",
        f"@pytest.mark.skip\ndef test_skipped_{number}(): pass\ndef test_{number}({fixtures}):\n{once}",
    ]
    forms += [] if fixtures else [f"class Case{number}(unittest.TestCase):\n    def test_it(self):\n{twice}"] * 2
    return chance.choice(forms)


def generate(seed):
    """Each seed leads with another part, so that a few seeds cover them all."""
    chance, code, checks = random.Random(seed), [], []
    for index in dict.fromkeys([seed % len(PARTS), *chance.sample(range(len(PARTS)), 2)]):
        part = PARTS[index]
        code.append(part["code"].replace(*chance.choice(part["bugs"])) if chance.random() < 0.35 else part["code"])
        checks += part["checks"]
    chance.shuffle(checks)
    tests = [
        "import pytest, unittest",
        chance.choice(IMPORTS),
        *(as_test(chance, *check) for check in enumerate(checks)),
    ]
    number = str(chance.randrange(3, 40))
    return Pair(*(re.sub(r"\bN\b", number, "\n".join(lines)) + "\n" for lines in (tests, code)))
