"""The suites of real packages from PyPI get plain pytest's verdict, as they are and with a bug put in."""

import subprocess
import sys
import tarfile

import pytest

from verdicts import Pair, assert_agree, ours, plain

# The release, its package's folder, the module that is the answer, a test file, and a replacement that breaks it.
SUITES = [
    ("inflection==0.6.1", "inflection", "inflection", "test_inflection.py", ("(11, 12, 13)", "(11, 12)")),
    ("schedule==1.2.2", "schedule", "schedule", "test_schedule.py", (">= self.next_run", "> self.next_run")),
    (
        "toolz==1.2.0",
        "toolz",
        "toolz.itertoolz",
        "toolz/tests/test_itertoolz.py",
        ("islice(seq, n, None)", "islice(seq, n + 1, None)"),
    ),
    (
        "toolz==1.2.0",
        "toolz",
        "toolz.functoolz",
        "toolz/tests/test_functoolz.py",
        ("    func(x)\n    return x", "    return func(x)"),
    ),
    (
        "cachetools==8.0.5",
        "src/cachetools",
        "cachetools.keys",
        "tests/test_keys.py",
        ("sorted(kwargs.items())", "list(kwargs.items())[:0]"),
    ),
    (
        "more-itertools==11.2.1",
        "more_itertools",
        "more_itertools.recipes",
        "tests/test_recipes.py",
        ("islice(iterable, n))", "islice(iterable, n + 1))"),
    ),
]


def unpacked(release, folder):
    name = release.partition("==")[0]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name, release]
    subprocess.run(pip, cwd=folder, check=True)
    [archive] = folder.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.mark.parametrize(("release", "package", "module", "tests", "bug"), SUITES, ids=[suite[2] for suite in SUITES])
def test_a_real_suite(release, package, module, tests, bug, tmp_path):
    root = unpacked(release, tmp_path)
    files = {
        str(path.relative_to((root / package).parent)): path.read_text() for path in (root / package).rglob("*.py")
    }
    stem = module.replace(".", "/")
    code = files[f"{stem}.py"] if f"{stem}.py" in files else files[f"{stem}/__init__.py"]
    assert bug[0] in code
    pairs = [Pair((root / tests).read_text(), answer, module, files) for answer in (code, code.replace(*bug))]
    rows = ours(pairs)
    for pair, row in zip(pairs, rows, strict=True):
        assert_agree(row, plain(pair), pair)
    passed = [row["outcome"]["passed"] for row in rows]
    print(f"{module}: {passed[0]} of {rows[0]['outcome']['total']} pass, and {passed[1]} with the bug")
    assert 0 < passed[1] < passed[0]
