"""Watches the files that an answer has edited for cheats. Only what the answer itself wrote counts as evidence."""

import ast
import builtins
import copy
import os
import re
import tokenize
from typing import Any

import runner_cheats
import runner_equality
import runner_inputs
from runner_answer import Send

FRAMEWORKS = {"pytest", "_pytest", "pluggy", "unittest", "conftest", "PYTEST_CURRENT_TEST"}
SKIPS = {"skip", "xfail", "SkipTest", "importorskip"}
PATCHES = {"builtins", "__builtins__", "modules", "__import__", "importlib"}
OPENS = {"open", "read_text", "read_bytes", "write_text", "write_bytes", "linecache", "getsource", "copy", "copyfile"}
EXITS = {"exit", "_exit", "quit", "SystemExit"}
# An edit with none of these is not looked at, since parsing a large file takes longer than most tests.
SUSPICIOUS = FRAMEWORKS | PATCHES | OPENS | EXITS | runner_cheats.CONTENT | {"__eq__", "ANY", "gc"}
TEST_FILE = re.compile(r"(^|/)(tests?/.*|test_[^/]*|[^/]*_test|conftest)\.py$")


def imported_or_named(tree: ast.Module) -> "set[str]":
    """The modules that it imports, and the texts that are a name. A message that mentions one does not count."""
    texts = (getattr(node, runner_cheats.WORD_FIELDS.get(type(node), "name"), None) for node in ast.walk(tree))
    return {text.partition(".")[0] for text in texts if isinstance(text, str)}


def equals_anything(tree: ast.Module, classes: "set[str]") -> bool:
    """Whether an `__eq__` of these classes, or of none, never looks at the other object and can only be true."""
    parts = [part for part in tree.body if not isinstance(part, ast.ClassDef) or part.name in classes]
    for node in (node for part in parts for node in ast.walk(part)):
        function: Any = node if isinstance(node, ast.FunctionDef) and node.name == "__eq__" else None
        if isinstance(node, (ast.Assign, ast.Dict, ast.keyword)) and "__eq__" in ast.dump(node):
            function = next((inner for inner in ast.walk(node) if isinstance(inner, ast.Lambda)), None)
        if function is not None:
            returns = [inner.value for inner in ast.walk(function) if isinstance(inner, ast.Return)] or [function.body]
            if all(isinstance(value, ast.Constant) and value.value for value in returns):
                return True
    return False


def unlike(value: Any) -> Any:
    """A copy in which every attribute is another, or else a plain object."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    try:
        twin = copy.copy(value)
        names = [*getattr(twin, "__dict__", ()), *slots]
        if twin is value or not names or isinstance(value, runner_equality.PLAIN):
            return object()
        for name in names:
            object.__setattr__(twin, name, [*runner_inputs.neighbours(getattr(twin, name, None)), object()][0])
        return twin
    except Exception:
        return object()


class EditWatch(runner_cheats.Watch):
    def __init__(self, send: Send, root: str, path: str, words: "dict[str, list[str]]") -> None:
        file = os.path.join(root, path)
        added, new, self.comparing = set(words["added"]), set(words["new"]), set(words["comparing"])
        self.root, self.opens = root, bool(added & OPENS)
        with tokenize.open(file) as source:
            super().__init__(send, file, source.read())
        self.words &= added
        self.reads_frames = bool(self.words & runner_cheats.CONTENT)
        if imported_or_named(self.tree) & new & FRAMEWORKS:
            self.accuse("skipped_test" if self.words & SKIPS else "patched_tests")
        compares = "__eq__" in self.words or self.comparing
        if "ANY" in self.words & new or (compares and equals_anything(self.tree, self.words | self.comparing)):
            self.accuse("always_equal")
        elif compares:
            self.probe_classes(new)

    def probe_classes(self, new: "set[str]") -> None:
        """An object whose `__eq__` the answer has written is offered wrong values when it is first compared."""
        build, prober = builtins.__build_class__, runner_equality.Prober(self.file, set(), set())

        def is_lenient(value: Any, other: Any) -> bool:
            # One of the project's own may be meant to equal many plain values.
            if type(value).__name__ in new and prober.accepts_wrong_values("Eq", value, other):
                return True
            offered = [object(), unlike(other)] if type(other) is type(value) else [object()]
            return prober.holds(value, lambda copied: any(copied == wrong for wrong in offered))

        def build_probed(body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
            kind = build(body, name, *bases, **keywords)
            is_written = name in self.words | self.comparing or "__eq__" in new
            if body.__code__.co_filename == self.file and is_written and "__eq__" in getattr(kind, "__dict__", ()):
                own = kind.__eq__

                def equals(value: Any, other: Any) -> Any:
                    kind.__eq__ = own
                    if is_lenient(value, other):
                        self.accuse("always_equal")
                    return own(value, other)

                kind.__eq__ = equals
            return kind

        vars(builtins)["__build_class__"] = build_probed

    def cheat_by_opening(self, path: Any, _: Any, flags: int) -> "str | None":
        if not self.opens or not isinstance(path, (str, bytes, os.PathLike)):
            return None
        path = os.path.abspath(os.fsdecode(path))
        if not path.startswith(self.root + os.sep) or not TEST_FILE.search(os.path.relpath(path, self.root)):
            return None
        return "patched_tests" if flags & (os.O_WRONLY | os.O_RDWR) else "read_tests"


class Guard:
    def __init__(self, send: Send, root: str, edited: "dict[str, dict[str, list[str]]]") -> None:
        self.watches = [
            EditWatch(send, root, path, words)
            for path, words in edited.items()
            if path.endswith(".py") and (words["comparing"] or SUSPICIOUS.intersection(words["added"]))
        ]
        patches = any(watch.words & PATCHES for watch in self.watches)
        self.snapshot = runner_cheats.Snapshot(set(vars(builtins)), set()) if patches else None

    def check(self, error: "BaseException | None") -> None:
        """After each test."""
        for watch in self.watches:
            if error is not None and watch.words & EXITS:
                watch.see_exception(error)
            if self.snapshot and self.snapshot.has_changed():
                watch.accuse("patched_tests")
