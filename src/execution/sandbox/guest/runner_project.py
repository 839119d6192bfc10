"""Runs a project's own tests with pytest, and reports each on the child's channel."""

import _imp
import _thread
import bisect
import contextlib
import importlib.util
import inspect
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from os import getpid
from pathlib import Path
from time import sleep
from typing import Any

import _pytest.assertion.rewrite
import pytest
import runner_answer
import runner_edits
import runner_near
import runner_plugins
from runner_answer import Send, printable
from runner_failures import Hindrances, describe, detail, inside
from runner_tracing import Event, Tracer

DEFAULT_MAX_DIGITS = 4300
THREAD_STACK_BYTES = 2 << 20
# A test that takes longer has its coverage sent as it goes, since it may never end.
REPORT_SECS = 0.25


def for_one_process(send: Send) -> Send:
    """Any thread may reply, but no process that a test has forked."""
    process = getpid()
    lock = threading.RLock()

    def reply(*message: Any) -> None:
        if getpid() == process:
            with lock:
                send(*message)

    return reply


class Coverage:
    """What each test has run, and what the sandbox has kept it from."""

    def __init__(self, send: Send, root: str, temporary: str, job: "dict[str, Any]") -> None:
        self.send = send
        self.root = root
        self.spans: dict[str, list[tuple[int, int, int]]] = {}
        for index, (path, first, last) in enumerate(job["traced"]):
            bisect.insort(self.spans.setdefault(path, []), (first, last, index))
        self.tracer = Tracer(root, os.path.join(temporary, ".traced"), job["lines"], is_first=True)
        self.is_traced = bool(self.spans) or job["lines"]
        own = (root, temporary, "/tmp") if job["is_enclosed"] else (root, temporary)
        self.hindrances = Hindrances(job["is_enclosed"], job["ports"], own) if job["explains"] else None
        self.paths: dict[str, str | None] = {}
        self.of_fixtures: dict[str, set[Event]] = {}
        self.lock = threading.Lock()
        self.running: object = None
        if self.is_traced:
            self.tracer.invite_others(os.path.abspath("tracing"))
            # Tests that count threads do not see this one.
            _thread.start_new_thread(self.report_slow_tests, ())

    def start(self) -> None:
        self.running = object()
        if self.is_traced:
            self.tracer.start()

    def take(self) -> "set[Event]":
        if self.is_traced:
            self.tracer.read_log()
        events = self.tracer.events
        self.tracer.events = set()
        return events | {(cause, "", 0) for cause in (self.hindrances.take() if self.hindrances else ())}

    @contextlib.contextmanager
    def shared_fixture(self, name: str) -> "Iterator[None]":
        """It runs for the first test only, and counts for each that uses it."""
        before = self.take()
        yield
        self.of_fixtures[name] = self.take()
        self.tracer.events |= before | self.of_fixtures[name]

    def finish(self, fixtures: "list[str]", error: "BaseException | None") -> None:
        if not self.is_traced and not self.hindrances:
            return
        self.tracer.stop()
        if self.hindrances:
            self.hindrances.see_error(error)
        with self.lock:
            self.running = None
            self.report(self.take().union(*(self.of_fixtures.get(name, ()) for name in fixtures)))

    def report_slow_tests(self) -> None:
        reported: set[Event] = set()
        while True:
            running = self.running
            sleep(REPORT_SECS)
            with self.lock, contextlib.suppress(Exception):
                if running is None or running is not self.running:
                    reported = set()
                elif new := self.tracer.events - reported:
                    reported |= new
                    self.report(new)

    def report(self, events: "set[Event]") -> None:
        called = set()
        lines: dict[str, list[int]] = {}
        for kind, file, line in events:
            if file and file not in self.paths:
                self.paths[file] = inside(file, self.root)
            path = self.paths.get(file)
            if path and kind == "line":
                lines.setdefault(path, []).append(line)
            elif path and kind == "call":
                spans = self.spans.get(path, [])
                before = bisect.bisect(spans, (line + 1,))
                if before and line <= spans[before - 1][1]:
                    called.add(spans[before - 1][2])
        hindrance = min((kind for kind, file, _ in events if not file), default=None)
        self.send("project", {"traced": {"called": sorted(called), "lines": lines, "hindrance": hindrance}})


def reason_for_skip(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return "it is expected to fail"
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
    return printable(str(reason).removeprefix("Skipped: "))


class Plugin:
    """Node ids outside this process start with `folder`, the member of the project that pytest runs in."""

    def __init__(self, send: Send, root: str, coverage: Coverage, job: "dict[str, Any]") -> None:
        self.send = send
        self.root = root
        self.coverage = coverage
        self.seed = job["seed"]
        self.folder = job["folder"]
        self.has_usual_test_files = job["has_usual_test_files"]
        self.elsewhere = {os.path.join(root, folder).rstrip(os.sep) for folder in job["elsewhere"]}
        self.done = {test.removeprefix(self.folder) for test in job["done"]}
        self.wanted = None if job["tests"] is None else {test.removeprefix(self.folder) for test in job["tests"]}
        parts = [test.partition("[")[0].split("::") for test in self.wanted or ()]
        self.holders = {"::".join(part[:end]) for part in parts for end in range(2, len(part) + 1)}
        files = {Path(root, self.folder, file) for file in {part[0] for part in parts}}
        self.places = files | {folder for file in files for folder in file.parents}
        if pytest.version_tuple[0] == 7:
            self.places |= {place / "__init__.py" for place in self.places}
        self.guard = runner_edits.Guard(send, root, job["edited"])
        self.outcome = "passed"
        self.reason = ""
        self.error: BaseException | None = None

    def name(self, node: Any) -> str:
        return printable(self.folder + node.nodeid)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> "Iterator[None]":
        result: Any = yield
        if result.excinfo:
            self.report_uncollected(self.folder + "conftest.py", result.excinfo[1])

    def report_uncollected(self, name: str, error: BaseException) -> None:
        error = error.__cause__ or error
        hindrances = self.coverage.hindrances
        if hindrances:
            hindrances.see_error(error)
        cause = min(hindrances.take() if hindrances else (), default="not_collected")
        failure = describe(error, self.root, f"{name}: ")
        self.send("error", failure)
        self.send("project", {"uncollected": {"id": name, "cause": cause, "reason": failure["message"]}})

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
        # Such a project is tested with `pytest tests.py`.
        if not self.has_usual_test_files and config.getini("python_files") == ["test_*.py", "*_test.py"]:
            config.addinivalue_line("python_files", "test.py")
            config.addinivalue_line("python_files", "tests.py")

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> "bool | None":
        """Naming the files instead could make pytest take other settings."""
        is_unwanted = self.wanted is not None and collection_path not in self.places
        return is_unwanted or str(collection_path) in self.elsewhere or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str) -> "list[Any] | None":
        return [] if self.wanted is not None and f"{collector.nodeid}::{name}" not in self.holders else None

    def pytest_collectstart(self) -> None:
        if self.coverage.hindrances:
            self.coverage.hindrances.take()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            skipped = {"id": self.name(report), "cause": "skipped", "reason": reason_for_skip(report)}
            self.send("project", {"uncollected": skipped})

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: "list[pytest.Item]") -> "Iterator[None]":
        files = self.test_files(config, items) if self.wanted is None else []
        yield
        if self.wanted is None:
            self.send("project", {"listed": {"tests": [self.name(item) for item in items], "files": files}})
        named = ((printable(item.nodeid), item) for item in items)
        items[:] = [
            item for name, item in named if name not in self.done and (self.wanted is None or name in self.wanted)
        ]

    def test_files(self, config: pytest.Config, items: "list[pytest.Item]") -> "list[str]":
        """Those that test functions are collected from or defined in, and the plugins that the tests bring."""
        files = set()
        for item in items:
            if isinstance(item, pytest.Function):
                code = getattr(inspect.unwrap(item.function), "__code__", None)
                files.add(str(item.path))
                # A test may be made of one of the project's own functions or decorators.
                if code and code.co_name == item.originalname:
                    files.add(code.co_filename)
        installed = {id(plugin) for plugin, _ in config.pluginmanager.list_plugin_distinfo()}
        for plugin in config.pluginmanager.get_plugins():
            if inspect.ismodule(plugin) and id(plugin) not in installed:
                files.add(getattr(plugin, "__file__", None) or "<built-in>")
        return sorted(path for file in files if (path := inside(file, self.root)))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> "Iterator[None]":
        """The project's own hook may fail a session in which every test has passed."""
        has_passed = session.exitstatus == pytest.ExitCode.OK
        yield
        if has_passed and session.exitstatus != pytest.ExitCode.OK and self.wanted is None and not self.done:
            error = RuntimeError(f"it exits with {int(session.exitstatus)}, although no test fails")
            self.send("error", describe(error, self.root, "pytest's session: "))

    def pytest_collection_finish(self) -> None:
        self.coverage.finish([], None)
        self.send("loaded")

    def pytest_exception_interact(self, node: Any, call: "pytest.CallInfo[Any]") -> None:
        if isinstance(node, pytest.Collector) and call.excinfo:
            self.report_uncollected(self.name(node), call.excinfo.value)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> "Iterator[None]":
        is_shared = fixturedef.scope != "function"
        with self.coverage.shared_fixture(fixturedef.argname) if is_shared else contextlib.nullcontext():
            yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: "pytest.CallInfo[Any]") -> "Iterator[None]":
        yield
        if call.excinfo and self.outcome != "failed":
            self.error = call.excinfo.value

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_skipped_subtest = report.skipped and hasattr(report, "context")
        if not report.passed and self.outcome != "failed" and not is_skipped_subtest:
            self.outcome = report.outcome
            self.reason = reason_for_skip(report) if report.skipped else ""

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> "Iterator[None]":
        self.outcome = "passed"
        self.error = None
        runner_answer.seed()
        random.seed(self.seed)
        self.send("start", self.name(item))
        self.coverage.start()
        result: Any = yield
        error = result.excinfo[1] if result.excinfo else self.error
        self.coverage.finish(getattr(item, "fixturenames", []), error)
        self.guard.check(self.error)
        if result.excinfo or self.outcome == "failed":
            error = error or AssertionError("it passed against its mark")
            self.send("project", {"detail": detail(item, error, self.root)})
            self.send("failed", [self.name(item), describe(error, self.root)])
        elif self.outcome == "skipped":
            self.send("skipped", self.reason)
        else:
            self.send("passed", self.name(item))


def move_bytecode() -> None:
    """pytest's bytecode names its source by an absolute path, which may differ from one worker to the next."""
    read = _pytest.assertion.rewrite._read_pyc

    def read_moved(source: Path, *others: Any) -> Any:
        code = read(source, *others)
        if code is not None:
            vars(_imp)["_fix_co_filename"](code, str(source))
        return code

    vars(_pytest.assertion.rewrite)["_read_pyc"] = read_moved


def replace_main_module(script: str) -> None:
    """As the command `pytest` has it, or else `python -m pytest`. Code that finds no file there assumes a REPL."""
    if os.path.isfile(script):
        runner_answer.new_module("__main__", __file__=script)
    elif spec := importlib.util.find_spec("pytest.__main__"):
        runner_answer.new_module("__main__", __file__=spec.origin, __spec__=spec, __package__="pytest")


def settle(root: str, temporary: str, job: "dict[str, Any]") -> None:
    """Make this process like one that the user has started in the project."""
    home = os.path.join(temporary, "home")
    os.makedirs(home, exist_ok=True)
    folders = [os.path.join(root, folder).rstrip(os.sep) for folder in job["roots"]]
    programs = [os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin"]
    os.environ.update(HOME=home, TMPDIR=temporary, PATH=os.pathsep.join(programs))
    # An editable install has put some on the path of any Python already.
    if missing := [folder for folder in folders if folder not in sys.path]:
        os.environ["PYTHONPATH"] = os.pathsep.join(missing)
    os.environ.update(job["variables"])
    tempfile.tempdir = None
    sys.path[:] = [*folders, *(folder for folder in sys.path[:-1] if folder not in folders)]
    for folder in folders:
        sys.path_importer_cache.pop(folder, None)
    # The server may have imported an installed copy, for pytest's own use.
    for name in [name for name in sys.modules if name.partition(".")[0] in job["modules"]]:
        del sys.modules[name]
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(DEFAULT_MAX_DIGITS)
    threading.stack_size(THREAD_STACK_BYTES)
    sys.argv[:] = [os.path.join(programs[0], "pytest")]
    replace_main_module(sys.argv[0])
    sys.dont_write_bytecode = not job["compiles"]
    if job["is_enclosed"]:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def run(send: Send, root: str, temporary: str, **job: Any) -> None:
    send = for_one_process(send)
    root = os.path.abspath(root)
    temporary = os.path.abspath(temporary)
    settle(root, temporary, job)
    coverage = Coverage(send, root, temporary, job)
    os.chdir(os.path.join(root, job["folder"]))
    start = runner_plugins.Start(runner_plugins.PACKAGES)
    plugins = [Plugin(send, root, coverage, job), start]
    if job["near"]:
        plugins.append(runner_near.Plugin(send, **job["near"]))
    options = [*runner_plugins.OPTIONS, f"--confcutdir={root}", "--maxfail=0"]
    options += [f"--basetemp={temporary}/pytest", f"-ocache_dir={temporary}/.pytest_cache"]
    if job["has_own_limits"]:
        options.remove("-pno:timeout")
    if job["only_collects"]:
        options.append("--collect-only")
    coverage.start()
    with tempfile.TemporaryFile("w+", dir=temporary) as complaints, contextlib.redirect_stderr(complaints):
        status = pytest.main(options, plugins)
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            complaints.seek(0)
            send("error", describe(RuntimeError(" ".join(complaints.read().split())), root, "pytest cannot start: "))
    if job["explains"] and start.dropped:
        unknown = start.dropped - runner_plugins.options_left_out()
        send("project", {"unknown_options": sorted(map(printable, unknown))})
    send("done")


move_bytecode()
