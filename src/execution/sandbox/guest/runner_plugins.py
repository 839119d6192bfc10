"""Loads pytest's installed plugins once, in the server, and leaves out those that reorder, repeat or measure tests."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

LEFT_OUT = {"faulthandler", "pastebin", "stepwise", "pytest_cov", "cov", "xdist", "xdist.looponfail", "randomly"}
LEFT_OUT |= {"random_order", "rerunfailures", "timeout", "sugar"}
# Their markers do nothing here, but `--strict-markers` has to know them.
MARKERS = ("timeout", "flaky", "xdist_group", "no_cover", "random_order")
OPTIONS = ["--rootdir=.", "--tb=no", "--continue-on-collection-errors", "-orequired_plugins=", "-ostrict_config=false"]
OPTIONS += [f"-pno:{name}" for name in sorted(LEFT_OUT)]
# Settings of plugins that are left out give the first, and plugins that the server has loaded the second.
OPTIONS += ["-Wignore::pytest.PytestConfigWarning", "-Wignore::pytest.PytestAssertRewriteWarning"]
WARM_UP = """
import pytest, unittest, unittest.mock, decimal, datetime, doctest, logging, pdb, pickle, fractions, asyncio
with __import__("contextlib").suppress(ImportError): import tomllib
@pytest.mark.parametrize("n", [1, 2])
def test_function(n): assert [n] == [1]
class TestClass(unittest.TestCase):
    def test_method(self): self.assertEqual(1, 2)
"""


class NeedsProject(BaseException):
    """Not an `Exception`, so that no plugin takes the project for missing."""


class Barrier:
    """Keeps the server from importing the project, whose code its children would then find in memory."""

    def __init__(self, modules: "set[str]") -> None:
        self.modules = modules

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name in self.modules:
            raise NeedsProject


class Distribution:
    """An installed package with plugins, read once. Those that cannot be imported now are left to each run."""

    def __init__(self, package: importlib.metadata.Distribution) -> None:
        self.package = package
        self.metadata = package.metadata
        self.entry_points = [point for point in package.entry_points if point.group == "pytest11"]
        try:
            for point in self.entry_points:
                if point.name not in LEFT_OUT:
                    point.load()
            self.is_loaded = True
        except (NeedsProject, Exception):
            self.is_loaded = False
        # pytest rewrites the assertions in these.
        self.files = [] if self.is_loaded else package.files

    def __getattr__(self, name: str) -> Any:
        return getattr(self.package, name)


def holds_tests(argument: str) -> bool:
    """Whether a word of pytest's command line is a place to look for tests, and not an option's value."""
    return os.path.exists(argument) and "test" in os.path.basename(argument.rstrip("/"))


class Start:
    """Starts pytest with these packages' plugins, where it would read every package's metadata."""

    def __init__(self, packages: "list[Distribution]") -> None:
        self.packages: list[Distribution] | None = packages
        self.dropped: set[str] = set()
        self.distributions = importlib.metadata.distributions
        vars(importlib.metadata)["distributions"] = self.listed

    def listed(self, **options: Any) -> Any:
        return self.distributions(**options) if self.packages is None or options else iter(self.packages)

    def finish(self) -> None:
        self.packages = None
        vars(importlib.metadata)["distributions"] = self.distributions

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any, parser: Any, args: "list[str]") -> "Iterator[None]":
        """Drop the options of plugins that are not loaded, with their values, and allow those plugins' settings."""
        self.finish()
        early_config.known_args_namespace.strict_config = False
        unknown = {*parser.parse_known_and_unknown_args(args)[1]}
        yield
        # A `conftest.py` may have added some of them.
        unknown &= {*parser.parse_known_and_unknown_args(args)[1]}
        unknown.add("--strict-config")
        for index in reversed([index for index, word in enumerate(args) if word in unknown and word[:1] == "-"]):
            following = "".join(args[index + 1 : index + 2])
            takes_value = "=" not in args[index] and args[index] != "--strict-config"
            has_value = takes_value and following[:1] != "-" and not holds_tests(following)
            if args[index] != "--strict-config":
                self.dropped.add(args[index].partition("=")[0] if args[index][:2] == "--" else args[index][:2])
            del args[index : index + 1 + has_value]

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        vars(config.option).update(xmlpath=None, usepdb=False, benchmark_disable=True)
        for marker in MARKERS:
            config.addinivalue_line("markers", marker)

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        """As xdist gives it where it starts no workers."""
        return "master"

    @pytest.fixture
    def no_cover(self) -> None:
        """As pytest-cov has it."""


class Recorder:
    """Stands for pytest's parser and its groups, and notes the options that a plugin adds."""

    def __init__(self) -> None:
        self.options: set[str] = set()

    def __getattr__(self, _: str) -> "Recorder":
        return self

    def __call__(self, *names: Any, **_: Any) -> "Recorder":
        self.options.update(name for name in names if isinstance(name, str) and name.startswith("-"))
        return self


def options_left_out() -> "set[str]":
    """Those of the plugins that are installed and not loaded. It imports them, so the tests must be over."""
    modules = [f"_pytest.{name}" for name in LEFT_OUT]
    modules += [point.module for package in PACKAGES for point in package.entry_points if point.name in LEFT_OUT]
    recorder = Recorder()
    for module in modules:
        with contextlib.suppress(Exception):
            add = importlib.import_module(module).pytest_addoption
            add(*[recorder] * add.__code__.co_argcount)
    return recorder.options


def warm_up(packages: "list[Distribution]") -> None:
    """Run a few tests, so that no child pays for pytest's lazy imports."""
    file = Path("test_warm_up.py")
    file.write_text(WARM_UP)
    start = Start(packages)
    with contextlib.suppress(NeedsProject):
        pytest.main([*OPTIONS, "--confcutdir=.", "-pno:cacheprovider", "-s", "-c", os.devnull, str(file)], [start])
    start.finish()
    file.unlink()
    sys.modules.pop(file.stem, None)
    sys.path[:] = [path for path in sys.path if path != os.getcwd()]


def load() -> "list[Distribution]":
    barrier = Barrier(set(os.environ.pop("RUNNER_PROJECT_MODULES", "").split()))
    sys.meta_path.insert(0, barrier)
    installed = importlib.metadata.distributions()
    packages = [Distribution(one) for one in installed if any(point.group == "pytest11" for point in one.entry_points)]
    warm_up([package for package in packages if package.is_loaded])
    sys.meta_path.remove(barrier)
    return packages


PACKAGES = load()
