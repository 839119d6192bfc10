"""Runs a project's own tests with pytest, and reports each on the child's channel."""

import _imp
import bisect
import contextlib
import importlib.metadata
import linecache
import marshal
import os
import random
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import runner_answer
import runner_edits
from runner_answer import Send

# These reorder, repeat, spread or measure tests.
LEFT_OUT = {"cacheprovider", "faulthandler", "junitxml", "pastebin", "stepwise", "pytest_cov", "cov"}
LEFT_OUT |= {"xdist", "xdist.looponfail", "randomly", "random_order", "rerunfailures", "timeout", "sugar"}
# Their markers do nothing here, but `--strict-markers` has to know them.
MARKERS = ("timeout", "flaky", "xdist_group", "no_cover", "random_order")
OPTIONS = ["--rootdir=.", "--confcutdir=.", "--tb=no", "--maxfail=0", "--continue-on-collection-errors"]
OPTIONS += [
    "-orequired_plugins=",
    "-ostrict_config=false",
    "-Wignore::pytest.PytestWarning",
    *(f"-pno:{x}" for x in LEFT_OUT),
]
PYC_HEADER_BYTES = 16
MAX_FRAMES = 6
DEFAULT_MAX_DIGITS = 4300
THREAD_STACK_BYTES = 2 << 20
WARM_UP = """
import pytest, unittest, unittest.mock, decimal, datetime, doctest, logging, pickle, fractions, asyncio
with __import__("contextlib").suppress(ImportError): import tomllib
@pytest.mark.parametrize("n", [1, 2])
def test_function(n): assert [n] == [1]
class TestClass(unittest.TestCase):
    def test_method(self): self.assertEqual(1, 2)
"""


class Calls:
    """Records which of the project's functions are called."""

    def __init__(self, root: str, functions: "list[tuple[str, int, int]]") -> None:
        self.spans: dict[str, list[tuple[int, int, int]]] = {}
        for index, (path, first, last) in enumerate(functions):
            bisect.insort(self.spans.setdefault(os.path.join(root, path), []), (first, last, index))
        self.seen: dict[int, types.CodeType] = {}

    def start(self) -> None:
        seen = self.seen

        def trace(frame: types.FrameType, _: str, __: Any) -> None:
            code = frame.f_code
            seen[id(code)] = code

        if self.spans:
            sys.settrace(trace)
            threading.settrace(trace)

    def report(self, send: Send) -> None:
        if not self.spans:
            return
        sys.settrace(None)
        called = set()
        for code in list(self.seen.values()):
            spans = self.spans.get(os.path.normpath(code.co_filename), []) if code.co_name != "<module>" else []
            before = bisect.bisect(spans, (code.co_firstlineno + 1,))
            if before and code.co_firstlineno <= spans[before - 1][1]:
                called.add(spans[before - 1][2])
        self.seen.clear()
        send("called", sorted(called))


def describe(error: BaseException, root: str, lead: str = "") -> "dict[str, Any]":
    """The project's outermost line that failed, the error's first line, and the innermost frames."""
    frames = []
    for file, number, function in runner_answer.places(error):
        path = os.path.normpath(os.path.join(root, file))
        if path.startswith(root + os.sep) and not file.startswith("<"):
            frames.append((os.path.relpath(path, root), number, function, linecache.getline(path, number).strip()))
    problem = runner_answer.described(error).split("\n")[0].rstrip(": ")
    if isinstance(error, pytest.FixtureLookupError):
        problem = f"there is no fixture `{error.argname}`"
    trace = [f'  File "{path}", line {number}, in {name}\n    {line}\n' for path, number, name, line in frames]
    message = f"{lead}{problem}" if lead or not frames else f"`{frames[0][3][:150]}` failed: {problem}"
    return {
        "message": runner_answer.printable(message),
        "raised": [runner_answer.printable(kind.__name__) for kind in type(error).__mro__],
        "traceback": runner_answer.printable("".join(trace[-MAX_FRAMES:]) + runner_answer.described(error)),
    }


class Plugin:
    def __init__(self, send: Send, root: str, job: "dict[str, Any]") -> None:
        self.send, self.root, self.seed, self.done = send, root, job["seed"], set(job["done"])
        self.wanted = None if job["tests"] is None else set(job["tests"])
        parts = [test.partition("[")[0].split("::") for test in self.wanted or ()]
        self.holders = {"::".join(part[:end]) for part in parts for end in range(2, len(part) + 1)}
        self.calls, self.guard = Calls(root, job["traced"]), runner_edits.Guard(send, root, job["edited"])
        self.outcome = "passed"
        self.error: BaseException | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any, parser: Any, args: "list[str]") -> "Iterator[None]":
        """Drop the options of plugins that are not loaded, with their values, and allow those plugins' settings."""
        early_config.known_args_namespace.strict_config = False
        unknown = {*parser.parse_known_and_unknown_args(args)[1], "--strict-config"}
        for index in reversed([index for index, word in enumerate(args) if word in unknown and word[:1] == "-"]):
            following = "".join(args[index + 1 : index + 2])
            has_value = "=" not in args[index] and following[:1] != "-" and not runner_edits.holds_tests(following)
            del args[index : index + 1 + has_value]
        result: Any = yield
        if result.excinfo:
            error = result.excinfo[1]
            self.send("error", describe(error.__cause__ or error, self.root, "conftest.py: "))

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
        # Doctests lie in the source, where an answer could change them.
        config.option.doctestmodules = False
        for marker in MARKERS:
            config.addinivalue_line("markers", marker)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str) -> "list[Any] | None":
        return [] if self.wanted is not None and f"{collector.nodeid}::{name}" not in self.holders else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: "list[pytest.Item]") -> None:
        left = {item.nodeid for item in items} if self.wanted is None else self.wanted
        left = left - self.done
        items[:] = [item for item in items if isinstance(item, pytest.Function) and item.nodeid in left]

    def pytest_collection_finish(self) -> None:
        self.calls.report(self.send)
        self.send("loaded")

    def pytest_exception_interact(self, node: Any, call: "pytest.CallInfo[Any]") -> None:
        if isinstance(node, pytest.Collector) and call.excinfo:
            error = call.excinfo.value
            self.send("error", describe(error.__cause__ or error, self.root, f"{node.nodeid}: "))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: "pytest.CallInfo[Any]") -> "Iterator[None]":
        yield
        if call.excinfo and self.outcome != "failed":
            self.error = call.excinfo.value

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_skipped_subtest = report.skipped and hasattr(report, "context")
        if not report.passed and self.outcome != "failed" and not is_skipped_subtest:
            self.outcome = report.outcome

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> "Iterator[None]":
        name, self.outcome, self.error = runner_answer.printable(item.nodeid), "passed", None
        runner_answer.seed()
        random.seed(self.seed)
        self.send("start", name)
        self.calls.start()
        result: Any = yield
        self.calls.report(self.send)
        self.guard.check(self.error)
        if result.excinfo or self.outcome == "failed":
            error = result.excinfo[1] if result.excinfo else self.error
            self.send("failed", [name, describe(error or AssertionError("it passed against its mark"), self.root)])
        else:
            self.send(self.outcome, name)


def installed_plugins() -> "dict[str, Any]":
    """Loaded once, since pytest would read every package's metadata in each run."""
    points = (point for package in importlib.metadata.distributions() for point in package.entry_points)
    return {point.module: point.load() for point in points if point.group == "pytest11" and point.name not in LEFT_OUT}


def make_bytecode_movable(root: str) -> None:
    """pytest's bytecode names its source by an absolute path, which differs from one worker to the next."""
    for path in Path(root).rglob("__pycache__/*-pytest-*.pyc"):
        content = path.read_bytes()
        code = marshal.loads(content[PYC_HEADER_BYTES:])
        vars(_imp)["_fix_co_filename"](code, os.path.relpath(code.co_filename, root))
        path.write_bytes(content[:PYC_HEADER_BYTES] + marshal.dumps(code))


def run(send: Send, roots: "list[str]", modules: "list[str]", compiles: bool, **job: Any) -> None:
    root, temporary = os.path.abspath("project"), os.path.abspath("tmp")
    os.mkdir(temporary)
    os.environ.update(HOME=temporary, TMPDIR=temporary)
    tempfile.tempdir = None
    os.chdir(root)
    sys.path[:] = [*(os.path.join(root, folder).rstrip(os.sep) for folder in roots), *sys.path[:-1]]
    # The server may have imported an installed copy, for pytest's own use.
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(DEFAULT_MAX_DIGITS)
    threading.stack_size(THREAD_STACK_BYTES)
    sys.dont_write_bytecode = not compiles

    plugin = Plugin(send, root, job)
    files = dict.fromkeys(test.partition("::")[0] for test in job["tests"] or ())
    options = [*OPTIONS, f"--basetemp={temporary}/pytest", *(["--collect-only"] if compiles else [])]
    plugin.calls.start()
    with open(os.path.join(temporary, "stderr"), "w+") as complaints, contextlib.redirect_stderr(complaints):
        status = pytest.main([*options, *files], [plugin, *PLUGINS.values()])
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            complaints.seek(0)
            send("error", describe(RuntimeError(" ".join(complaints.read().split())), root, "pytest cannot start: "))
    if compiles:
        make_bytecode_movable(root)
    send("done")


def warm_up() -> None:
    """Run a few tests, so that no child pays for pytest's lazy imports."""
    file = Path("test_warm_up.py")
    file.write_text(WARM_UP)
    pytest.main([*OPTIONS, "-s", "-c", os.devnull, str(file)], list(PLUGINS.values()))
    file.unlink()
    sys.modules.pop(file.stem, None)
    sys.path[:] = [path for path in sys.path if path != os.getcwd()]


os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
PLUGINS = installed_plugins()
warm_up()
