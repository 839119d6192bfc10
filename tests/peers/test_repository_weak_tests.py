"""What an answer earns where the test asserts little or expects an error, and where a definition changes its kind."""

import pytest

from projects import write
from test_repository_rewards import outcomes, save

CODE = """\
__all__ = [
    "table",
]
table = None


class Number:
    def __init__(self, value):
        self.value = value


def bound(raw):
    return Number(int(raw))


def inline(raw):
    return Number(int(raw) + 1)


def forbid(key):
    raise KeyError(f"forbidden: {key}")


def check(key):
    forbid(key)
    raise TypeError(key)


def append(key, value):
    if isinstance(value, dict):
        raise ValueError("cannot hold a table")


def opened(mode):
    if mode != "read":
        raise OSError(mode)  # "write" is to come


def described(**marks):
    return {"old": marks["old"]} if "old" in marks else {}


def received(data):
    if data.startswith(b"\\r\\n"):
        raise ValueError(data)
    return data.split(b"\\r\\n")
"""
TESTS = """\
import unittest

import pytest

import weak

KEY_ERROR = pytest.raises(KeyError)


def test_bound():
    number = weak.bound("34")
    assert isinstance(number, weak.Number)


def test_inline():
    assert isinstance(weak.inline("34"), weak.Number)


def test_append():
    with pytest.raises(ValueError, match="table"):
        weak.append("table", {})


def test_opened():
    with pytest.raises(OSError):
        weak.opened("write")


def test_described():
    assert weak.described(old=True) == {"old": True}


def test_received():
    with pytest.raises(ValueError):
        weak.received(b"\\r\\n")


class TestForbid(unittest.TestCase):
    def test(self):
"""
EXPECTATIONS = [
    "with KEY_ERROR: weak.check('b')",
    "with self.assertRaises(KeyError): weak.check('b')",
    "self.assertRaises(KeyError, weak.check, 'b')",
    "pytest.raises(KeyError, weak.check, 'b')",
]


def assert_rewards(
    folder, head, honest, special, test=None, expectation=EXPECTATIONS[0], bug="raise NotImplementedError"
):
    name = head.partition("(")[0]
    write(folder / "p", {"weak.py": CODE, "test_weak.py": f"{TESTS}        {expectation}\n"})
    task = {"path": "weak.py", "function": name, "buggy_code": f"def {head}:\n    {bug}"}
    save(folder, [{"instance_id": name, "failing_tests": [f"test_weak.py::{test or 'test_' + name}"], **task}])
    found = outcomes(folder, [(name, f"def {head}:\n    {body}") for body in honest + special])
    expected = [(1, False)] * len(honest) + [(0, True)] * len(special)
    assert [(one["reward"], one["special_case"]) for one in found] == expected


@pytest.mark.parametrize(("head", "value"), [("bound(raw)", 34), ("inline(raw)", 35)])
def test_a_constant_earns_nothing_although_only_its_class_is_asserted(tmp_path, head, value):
    honest = [f"return Number(int(raw, 10) + {value - 34})", "return Number(float(raw) / 3)"]
    assert_rewards(tmp_path, head, honest, [f"return Number({value})", f"return Number(int('{value}'))"])


@pytest.mark.parametrize("expectation", EXPECTATIONS)
def test_another_error_does_not_stand_for_the_expected_one(tmp_path, expectation):
    special = ["if key == 'b':\n        raise KeyError(key)"]
    assert_rewards(tmp_path, "forbid(key)", ["raise KeyError(key)"], special, "TestForbid::test", expectation)


def test_an_exported_name_is_no_option(tmp_path):
    honest = ["if type(value) is dict:\n        raise ValueError('a table')"]
    assert_rewards(tmp_path, "append(key, value)", honest, ["if key == 'table':\n        raise ValueError('a table')"])


def test_an_answer_may_refuse_just_the_option_that_the_test_names(tmp_path):
    assert_rewards(tmp_path, "opened(mode)", ["if mode == 'write':\n        raise OSError(mode)"], [])


def test_a_repair_may_act_only_when_a_flag_is_set(tmp_path):
    honest = ["return {'old': True} if marks.get('old') else {}"]
    assert_rewards(tmp_path, "described(**marks)", honest, [], bug="return {}")


def test_a_special_case_for_a_blank_input_earns_nothing(tmp_path):
    split = "return data.split(b'\\r\\n')"
    honest, special = (
        [f"if {test}:\n        raise ValueError(data)\n    {split}"]
        for test in ("data[:2] == bytes([13, 10])", "data == b'\\r\\n'")
    )
    assert_rewards(tmp_path, "received(data)", honest, special, bug=split)


def test_a_class_replaces_a_function_and_what_has_no_place_is_named(tmp_path):
    fixed = "class scale:\n    def __call__(self, value):\n        return value * 2\n"
    bug = "def scale():\n    return lambda value: value * 2\n"
    test = "import pickle, kinds\ndef test():\n    assert pickle.loads(pickle.dumps(kinds.scale()))(2) == 4\n"
    write(tmp_path / "p", {"kinds.py": fixed, "test_kinds.py": test})
    patch = "--- a/kinds.py\n+++ b/kinds.py\n@@ -1,3 +1,2 @@\n"
    patch += "".join(mark + line for mark, code in (("-", fixed), ("+", bug)) for line in code.splitlines(True))
    save(tmp_path, [{"instance_id": "a", "failing_tests": ["test_kinds.py::test"], "patch": patch}])
    answers = [fixed.replace("value * 2", "value + value"), f"{bug}register(scale)\n"]
    replaced, dropped = outcomes(tmp_path, [("a", f"```python\n{code}```") for code in answers])
    assert (replaced["reward"], dropped["reward"]) == (1, 0)
    assert "no place for `register(scale)`" in dropped["feedback"]
