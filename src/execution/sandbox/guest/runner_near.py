"""Runs a test again with one of its inputs changed a little, and reports what its assertions then see."""

import ast
import collections
import contextlib
import copy
import inspect
import io
import linecache
import os
import random
import re
import signal
import time
import types
import zlib
from collections.abc import Iterator
from typing import Any, Callable

import pytest
from _pytest.runner import runtestprotocol
from runner_answer import Send, printable
from runner_inputs import MAX_DEPTH, is_input, neighbours, replaced, substitutes, texts_in, variants

# Not an identifier, so that no test's names meet it.
PROBE = "@probe"
MAX_ITEMS, MAX_REPEATS, MAX_STALLS = 50, 10, 2
MAX_TEXT_LENGTH = 200
# Even a slow test is run on so many substitutes for a part.
LEAST_SUBSTITUTES = 5
STALL_SECS, SLOWDOWN = 0.5, 10
RAISED, MISSED = "raised", "missed"
KINDS: "dict[type, str]" = {bool: "flag", int: "number", float: "number"}


class Stalled(BaseException):
    pass


class Opaque:
    """Stands for an input. Code that does more than pass it on ends the run."""

    def stall(self, *_: Any) -> Any:
        raise Stalled

    __getattribute__ = __bool__ = __eq__ = __hash__ = __repr__ = stall


def shown(value: Any, depth: int = 0) -> str:
    """The same text for values that are equal but for rounding, wherever they lie in memory."""
    kind: Any = type(value)
    if kind is Opaque:
        return kind.__name__
    if kind is float:
        return str(int(value)) if value.is_integer() else f"{value:.6g}"
    if depth < MAX_DEPTH and kind in (list, tuple):
        return f"{len(value)}[{','.join(shown(item, depth + 1) for item in value[:MAX_ITEMS])}]"
    if depth < MAX_DEPTH and kind is dict:
        return shown(sorted(shown(pair, depth + 1) for pair in value.items()), depth)
    if depth < MAX_DEPTH and kind.__repr__ is object.__repr__:
        return f"{kind.__name__}{shown(getattr(value, '__dict__', None), depth + 1)}"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def digest(value: Any) -> str:
    """That of a number starts with `#`."""
    try:
        text = shown(value).replace(os.path.dirname(os.getcwd()), "")
    except Exception as error:
        text = type(error).__name__
    return f"{'#' if type(value) in (int, float) else ''}{zlib.crc32(text.encode(errors='replace')):x}"


class Probe:
    """What a rewritten test calls. A site is a constant of the test, an argument, or a global that it reads."""

    def __init__(self) -> None:
        self.sites: dict[str, Any] = {}
        self.lines: dict[str, list[int]] = {}
        self.begin({})

    def begin(self, changed: "dict[str, Any]") -> None:
        self.changed = changed
        self.has_stalled = False
        self.values: dict[str, str] = {}
        self.counts: collections.Counter[int] = collections.Counter()

    def input(self, site: str, value: Any) -> Any:
        if site not in self.changed:
            return value
        return Opaque() if self.changed[site] is Opaque else copy.deepcopy(self.changed[site])

    def swaps(self, site: str) -> "list[dict[str, Any]]":
        """The input changes places with the one before it or after it, if that is of its kind."""
        value = self.sites[site]
        names = list(self.sites)
        at = names.index(site)
        others = [name for name in names[max(at - 1, 0) : at + 2] if type(self.sites[name]) is type(value)]
        return [{site: self.sites[name], name: value} for name in others if digest(self.sites[name]) != digest(value)]

    def argument(self, site: str, value: Any) -> Any:
        """A test may change a list that it is given."""
        if is_input(value):
            with contextlib.suppress(Exception):
                value = copy.deepcopy(value)
                self.sites.setdefault(site, copy.deepcopy(value))
        return self.input(site, value)

    def note(self, key: int, prefix: str, describe: "Callable[[], str]") -> None:
        self.counts[key] += 1
        if self.counts[key] <= MAX_REPEATS:
            self.values[f"{prefix}{key}.{self.counts[key]}"] = describe()

    def see(self, key: int, value: Any) -> Any:
        self.note(key, "", lambda: digest(value))
        return value

    def result(self, key: int, value: Any) -> Any:
        """Of a call, whatever the test asserts of it. To look at one that holds an opaque input would end the run."""
        if all(one is not Opaque for one in self.changed.values()):
            self.note(key, "result ", lambda: digest(value))
        return value

    @contextlib.contextmanager
    def expecting(self, key: int, manager: Any) -> "Iterator[Any]":
        """Reports whether the block raises the class of error that the manager expects, with whatever message."""
        raised = None
        try:
            with manager as entered:
                try:
                    yield entered
                except BaseException as error:
                    raised = error
                    raise
        except BaseException as error:
            has_its_class = raised is not None and error is not raised
            self.note(key, "raises ", lambda: RAISED if has_its_class else MISSED)
            raise
        self.note(key, "raises ", lambda: RAISED)

    def manager(self, key: int, manager: Any) -> Any:
        return self.expecting(key, manager) if "Raises" in type(manager).__name__ else manager

    def raises(self, key: int, helper: Any, kind: Any, function: Any, /, *arguments: Any, **keywords: Any) -> None:
        """For `raises(kind, function, ...)`, which has no block."""
        if not callable(function):
            helper(kind, function, *arguments, **keywords)
            return
        with self.expecting(key, helper(kind)):
            function(*arguments, **keywords)

    def holds(self, key: int, value: Any) -> None:
        self.see(key, bool(value))

    def check(self, key: int, helper: "Callable[..., Any]", /, *arguments: Any, **keywords: Any) -> None:
        try:
            helper(*arguments, **keywords)
            self.see(key, True)
        except AssertionError:
            self.see(key, False)

    def __enter__(self) -> None:
        random.seed(0)

    def __exit__(self, _: Any, error: "BaseException | None", trace: "types.TracebackType | None") -> bool:
        """`end` stands for every value that the test did not reach. A `!` marks an error of the code."""
        self.has_stalled = isinstance(error, Stalled)
        if error is None or trace is None:
            self.values["end"] = ""
        elif isinstance(error, pytest.fail.Exception) or (
            isinstance(error, AssertionError) and "not raised" in str(error)
        ):
            self.values["end"] = f"line {trace.tb_lineno}"
        else:
            self.values["end"] = "!" + digest(error)
        return True


class Rewriter(ast.NodeTransformer):
    """Passes a test's inputs through the probe, and has its assertions report to it in place of failing."""

    def __init__(self, probe: Probe, known: "dict[str, Any]") -> None:
        self.probe, self.known, self.count, self.is_asserting = probe, known, 0, False

    @staticmethod
    def call(method: str, first: Any, *rest: ast.expr) -> ast.Call:
        return ast.Call(
            ast.Attribute(ast.Name(PROBE, ast.Load()), method, ast.Load()), [ast.Constant(first), *rest], []
        )

    def keyed(self, method: str, *rest: ast.expr) -> ast.Call:
        self.count += 1
        return self.call(method, self.count, *rest)

    def site(self, name: str, value: Any, node: ast.expr) -> ast.expr:
        if not is_input(value):
            return node
        self.probe.sites[name] = value
        self.probe.lines.setdefault(name, []).append(node.lineno)
        return self.call("input", name, node)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        self.count += 1
        return self.site(f"constant {self.count}", node.value, node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = isinstance(node.ctx, ast.Load) and not node.id.startswith("__")
        return self.site(f"global {node.id}", self.known.get(node.id), node) if is_read else node

    def visit_JoinedStr(self, node: ast.AST) -> ast.AST:
        return node

    visit_TemplateStr = visit_match_case = visit_JoinedStr

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if self.is_asserting:
            node.left = self.keyed("see", node.left)
            node.comparators = [self.keyed("see", part) for part in node.comparators]
        return node

    def visit_Call(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        return self.keyed("result", node)

    visit_Await = visit_Call

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        for item in node.items:
            item.context_expr = self.keyed("manager", item.context_expr)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        self.is_asserting = True
        test = self.visit(node.test)
        self.is_asserting = False
        return ast.copy_location(ast.Expr(self.keyed("holds", test)), node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Constant):
            return node
        call = node.value
        if not isinstance(call, ast.Call):
            self.generic_visit(node)
            return node
        self.generic_visit(call)
        # A helper may assert, whatever its name.
        call.args = [part if isinstance(part, ast.Starred) else self.keyed("see", part) for part in call.args]
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        expects_an_error = name in ("raises", "assertRaises") and len(call.args) > 1
        if expects_an_error or name.startswith("assert"):
            node.value = self.keyed("raises" if expects_an_error else "check", call.func, *call.args)
            node.value.keywords = call.keywords
        return node


def watched(body: "list[ast.stmt]") -> ast.stmt:
    return ast.With([ast.withitem(ast.Name(PROBE, ast.Load()))], body)


def rewrite_function(function: Any, probe: Probe) -> bool:
    """Give the function new code, so that its decorators still apply. Returns whether it could."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_freevars or inspect.isgeneratorfunction(function):
        return False
    nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    functions = (node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)))
    by_line = {part.lineno: one for one in functions for part in (one, *one.decorator_list)}
    node = by_line.get(code.co_firstlineno)
    if node is None:
        return False
    own = {*code.co_varnames, *code.co_cellvars}
    rewriter = Rewriter(probe, {name: value for name, value in function.__globals__.items() if name not in own})
    taken: list[ast.stmt] = [
        ast.Assign([ast.Name(name, ast.Store())], rewriter.call("argument", name, ast.Name(name, ast.Load())))
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    ]
    node.body, node.decorator_list = [watched(taken + [rewriter.visit(statement) for statement in node.body])], []
    module = compile(ast.fix_missing_locations(ast.Module([node], [])), code.co_filename, "exec", dont_inherit=True)
    function.__globals__[PROBE] = probe
    function.__code__ = next(one for one in module.co_consts if getattr(one, "co_name", "") == node.name)
    return True


def rewrite_doctest(test: Any, probe: Probe) -> "Callable[[], None]":
    """Each example reports its value and what it prints, and one that should raise reports that."""
    rewriter, examples = Rewriter(probe, {}), []
    for example in test.examples:
        tree = ast.increment_lineno(ast.parse(example.source), (test.lineno or 0) + example.lineno)
        body = [rewriter.visit(statement) for statement in tree.body]
        if body and isinstance(body[-1], ast.Expr):
            body[-1].value = rewriter.keyed("see", body[-1].value)
        examples.append((compile(ast.fix_missing_locations(ast.Module(body, [])), "", "exec"), example.exc_msg))

    def run() -> None:
        names = {**test.globs, PROBE: probe}
        with probe:
            for index, (code, raises) in enumerate(examples):
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    with contextlib.suppress(Exception) if raises else contextlib.nullcontext():
                        exec(code, names)
                        printed.write(".")
                    probe.see(-index, printed.getvalue())

    return run


@contextlib.contextmanager
def alarm(secs: float) -> "Iterator[None]":
    """It counts CPU time, so a busy machine changes no verdict."""

    def ring(*_: Any) -> None:
        raise Stalled

    before = signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, secs)
    try:
        with contextlib.suppress(Stalled):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


Values = Callable[["dict[str, Any]"], "dict[str, str]"]


class Plugin:
    def __init__(self, send: Send, runs: int, lines: "list[int]", parts: "list[str]") -> None:
        self.send = send
        self.most_runs = runs
        self.lines = lines
        self.parts = parts

    def distance(self, own: "list[int]") -> int:
        """From a line at which the bug fails a test. An argument has no lines, and comes first."""
        return min((abs(line - other) + 1 for line in own for other in self.lines or [0]), default=0)

    def pytest_runtest_protocol(self, item: Any) -> None:
        probe = Probe()
        try:
            if hasattr(item, "dtest"):
                self.report(probe, rewrite_doctest(item.dtest, probe))
            elif rewrite_function(inspect.unwrap(getattr(item.function, "__func__", item.function)), probe):
                # With its parent as the next item, the fixtures that tests share stay.
                self.report(probe, lambda: runtestprotocol(item, False, item.parent))
        except (SyntaxError, AttributeError, RecursionError):
            return

    def report(self, probe: Probe, run: "Callable[[], Any]") -> None:
        def values(changed: "dict[str, Any]", secs: float) -> "dict[str, str]":
            probe.begin(changed)
            with alarm(secs):
                run()
            return {} if probe.has_stalled else probe.values

        began = time.process_time()
        first = values({}, 0.0)
        secs = STALL_SECS + SLOWDOWN * (time.process_time() - began)
        again = values({}, secs)
        inputs = dict(sorted(probe.sites.items(), key=lambda pair: self.distance(probe.lines.get(pair[0], []))))
        if self.parts:
            sites = self.change_parts(inputs, lambda changed: values(changed, secs))
        else:
            sites = self.change_inputs(inputs, probe, lambda changed: values(changed, secs))
        probe.begin({})
        unsteady = [key for key in {*first, *again} if first.get(key) != again.get(key)]
        self.send("value", {"own": first, "unsteady": unsteady, "sites": sites})

    def change_inputs(self, inputs: "dict[str, Any]", probe: Probe, values: Values) -> "dict[str, dict[str, Any]]":
        sites: dict[str, dict[str, Any]] = {}
        runs: list[dict[str, str]] = []
        for site, value in inputs.items():
            if len(runs) >= self.most_runs or runs.count({}) >= MAX_STALLS:
                break
            texts = [printable(text[:MAX_TEXT_LENGTH]) for text in texts_in(value)[:MAX_ITEMS]]
            near = [values({site: other}) for other in neighbours(value)]
            sites[site] = {"kind": KINDS.get(type(value), "other"), "texts": texts, "near": near}
            runs += near
        # These tell less, so they come second, with as many runs again.
        runs = [one for one in runs if not one]
        for count, (site, found) in enumerate(sites.items()):
            if count + len(runs) >= self.most_runs or runs.count({}) >= MAX_STALLS:
                break
            found["variants"] = [values({site: other}) for other in variants(inputs[site])]
            found["swaps"] = [values(changed) for changed in probe.swaps(site)]
            found["opaque"] = values({site: Opaque})
            runs += found["variants"] + found["swaps"]
        return sites

    def change_parts(self, inputs: "dict[str, Any]", values: Values) -> "dict[str, dict[str, Any]]":
        """A part changes in all inputs at once, since they may have to share it, and then in each alone."""
        together = {}
        alone = {}
        for part in sorted(self.parts, key=len, reverse=True):
            changes = []
            for other in substitutes(part)[: max(self.most_runs // 2, LEAST_SUBSTITUTES)]:
                changed = {site: new for site, old in inputs.items() if (new := replaced(old, part, other)) is not old}
                changes += [changed] if changed else []
            holders = [site for site in inputs if any(site in changed for changed in changes)]
            if holders:
                together[part] = changes
            for site in holders if len(holders) > 1 else []:
                alone[f"{part} in {site}"] = [{site: changed[site]} for changed in changes if site in changed]
        sites = {}
        runs: list[dict[str, str]] = []
        for name, changes in {**together, **alone}.items():
            if len(runs) >= 2 * self.most_runs or runs.count({}) >= MAX_STALLS:
                break
            near = [values(changed) for changed in changes]
            sites[printable(name)] = {"near": near}
            runs += near
        return sites
