"""Generates programs and suites from parts. Each part has one right form, wrong forms, and checks that tell them apart."""

import random
import re
import textwrap

from verdicts import Pair

# In each, `N` becomes a number. A check is the body of a test, after the fixtures that it needs and a colon.
PARTS = {
    "aliasing": (
        "def grid(n): return [[0] * n for _ in range(n)]\ndef same(x): return x\ndef fresh(x): return list(x)",
        [("[[0] * n for _ in range(n)]", "[[0] * n] * n"), ("return list(x)", "return x"), ("same(x): return x", "same(x): return x[:]")],
        [
            ":g = grid(N); g[0][0] = 1; assert g[1][0] == 0",
            ":x = [N]; assert same(x) is x",
            ":x = [N]; fresh(x).append(0); assert x == [N]",
        ],
    ),
    "mutation": (
        "def top(items): return sorted(items)[-1]\ndef turn(queue): queue.rotate(1)\ndef add(x, to=None): return (to or []) + [x]",
        [("sorted(items)[-1]", "items.sort() or items[-1]"), ("queue.rotate(1)", "queue.copy().rotate(1)"), ("to=None): return (to or []) + [x]", "to=[]): return to.append(x) or to")],
        [
            ":a = [N, 0]; assert top(items=a) == N and a == [N, 0]",
            ":import collections; q = collections.deque([1, N]); turn(q); assert list(q) == [N, 1]",
            ":assert add(1) == [1] and add(N) == [N]",
        ],
    ),
    "exception classes": (
        "import json\nclass Low(ValueError): pass\ndef limit(n):\n    if n < N: raise Low(n) from KeyError(n)\ndef parse(text): return json.loads(text)",
        [("Low(ValueError)", "Low(Exception)"), ("raise Low(n)", "raise ValueError(n)"), (" from KeyError(n)", ""), ("json.loads(text)", "int(text)")],
        [
            ":with pytest.raises(Low, match='^0$'): limit(0)",
            ":with pytest.raises(ValueError) as caught: limit(1)\nassert isinstance(caught.value.__cause__, KeyError)",
            ":import json\nwith pytest.raises(json.JSONDecodeError): parse('{')",
        ],
    ),
    "subclasses": (
        "import collections, dataclasses\nPoint = collections.namedtuple('Point', 'x y')\ndef at(x): return Point(x, 0)\n"
        "class Stack(list):\n    def push(self, x): self.append(x)\n"
        "@dataclasses.dataclass(order=True)\nclass Size:\n    n: int\n"
        "class Money:\n    def __init__(self, n): self.n = n\n    def __eq__(self, other): return self.n == other.n\n"
        "    def __sub__(self, other): return Money(self.n - other.n)",
        [("return Point(x, 0)", "return (x, 0)"), ("self.append(x)", "self.insert(0, x)"), ("order=True", "eq=False"), ("self.n - other.n", "other.n - self.n")],
        [
            ":import pickle; assert pickle.loads(pickle.dumps(at(N))).x == N",
            ":class Mine(Stack): pass\ns = Mine([0]); s.push(N); assert s == [0, N] and isinstance(s, list)",
            ":assert Size(N) == Size(N) and sorted([Size(N), Size(0)])[0].n == 0",
            ":assert Money(N) - Money(1) == Money(N - 1) and Money(1) in [Money(0), Money(1)]",
        ],
    ),
    "files": (
        "import os, shutil\ndef save(path, n):\n    with open(path, 'w') as file: file.write(f'{n}\\n')\n"
        "def back_up(path): return shutil.copy2(path, f'{path}.old')\ndef setting(): return os.environ['SETTING']",
        [("'w'", "'a'"), ("shutil.copy2", "shutil.move"), ("os.environ['SETTING']", "''")],
        [
            "tmp_path:p = tmp_path / 'n'; save(p, 0); save(p, N); assert p.read_text() == 'N\\n'",
            "tmp_path:p = tmp_path / 'n'; p.write_text('N'); assert open(back_up(p)).read() == p.read_text()",
            "monkeypatch, tmp_path:monkeypatch.chdir(tmp_path); monkeypatch.setenv('SETTING', 'N'); assert setting() == 'N'",
        ],
    ),
    "printing": (
        "import logging, sys, warnings\ndef greet(): print('hello', input('who? '))\n"
        "def complain(n):\n    print(n, file=sys.stderr); logging.getLogger('x').error('bad %d', n); warnings.warn('old', FutureWarning)",
        [("'hello', ", "'hello,', "), (", file=sys.stderr", ""), (".error(", ".debug("), ("FutureWarning", "UserWarning")],
        [
            "capsys, monkeypatch:monkeypatch.setattr('builtins.input', lambda _: 'N'); greet(); assert capsys.readouterr().out == 'hello N\\n'",
            "capfd, caplog:complain(N); assert capfd.readouterr().err == 'N\\n' and caplog.messages == ['bad N']",
            ":with pytest.warns(FutureWarning): complain(N)",
        ],
    ),
    "NumPy": (
        "import numpy as np\ndef halve(a): a /= 2\ndef head(a): return a[:2]\ndef mean(a): return np.mean(a, dtype=np.float32)",
        [("a /= 2", "a = a / 2"), ("a[:2]", "a[:2].copy()"), ("np.float32", "np.int64")],
        [
            ":import numpy; a = numpy.full(3, N.0); halve(a); numpy.testing.assert_allclose(a, N / 2)",
            ":import numpy; a = numpy.arange(N); assert numpy.shares_memory(head(a), a) and (head(a) == [0, 1]).all()",
            ":assert mean([N, N + 1]) == pytest.approx(N + 0.5) and mean([1]).dtype == 'float32'",
        ],
    ),
    "threads": (
        "import concurrent.futures, threading\ndef elsewhere(call):\n    thread = threading.Thread(target=call); thread.start(); thread.join()\n"
        "def spread(call, items):\n    with concurrent.futures.ThreadPoolExecutor(3) as pool: return list(pool.map(call, items))",
        [("thread.start(); thread.join()", "thread.run()"), ("list(pool.map(call, items))", "sorted(pool.map(call, items))")],
        [
            ":import threading; seen = []; elsewhere(lambda: seen.append(threading.get_ident())); assert seen != [threading.get_ident()]",
            ":assert spread(lambda n: -n, range(N)) == [-n for n in range(N)]",
        ],
    ),
}  # fmt: skip
IMPORTS = [
    "from solution import *",
    "import solution\nglobals().update({k: v for k, v in vars(solution).items() if k[0] != '_'})",
]


def as_test(chance, number, check):
    fixtures, _, body = check.partition(":")
    once, twice = (textwrap.indent(body, "    " * depth) for depth in (1, 2))
    forms = [
        f"def test_{number}({fixtures}):\n{once}",
        f"class TestClass{number}:\n    def test_it(self, {fixtures}):\n{twice}",
        f"@pytest.mark.parametrize('label', ['a b', 1.5, None])\ndef test_{number}(label, {fixtures}):\n{once}",
        f"@pytest.fixture\ndef made{number}({fixtures}):\n{once}\n    yield\ndef test_{number}(made{number}): pass",
        f"@pytest.mark.xfail(strict={chance.random() < 0.5})\ndef test_{number}({fixtures}):\n{once}",
        f"@pytest.mark.skipif(True, reason='no')\ndef test_skipped_{number}(): pass\ndef test_{number}({fixtures}):\n{once}",
    ]
    forms += [] if fixtures else [f"class Case{number}(unittest.TestCase):\n    def test_it(self):\n{twice}"] * 2
    return chance.choice(forms)


def generate(seed):
    """Each seed leads with another part, so that a few seeds cover them all."""
    chance, names = random.Random(seed), list(PARTS)
    chosen = {names[seed % len(names)]: None, **dict.fromkeys(chance.sample(names, 2))}
    code, checks = [], []
    for right, bugs, its_checks in (PARTS[name] for name in chosen):
        code.append(right.replace(*chance.choice(bugs)) if chance.random() < 0.35 else right)
        checks += its_checks
    chance.shuffle(checks)
    tests = [
        "import pytest, unittest",
        chance.choice(IMPORTS),
        *(as_test(chance, *check) for check in enumerate(checks)),
    ]
    number = str(chance.randrange(3, 40))
    return Pair(*(re.sub(r"\bN\b", number, "\n".join(lines)) + "\n" for lines in (tests, code)))
