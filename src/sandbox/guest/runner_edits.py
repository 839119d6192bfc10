"""Watches the files that an answer has edited for cheats. Only what the answer itself wrote counts as evidence."""

import ast
import builtins
import os
import re
from pathlib import Path
from typing import Any

import runner_cheats
import runner_equality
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


def equals_anything(tree: ast.Module) -> bool:
    """Whether an `__eq__` never looks at the other object, and can only be true."""
    for node in ast.walk(tree):
        function: Any = node if isinstance(node, ast.FunctionDef) and node.name == "__eq__" else None
        if isinstance(node, (ast.Assign, ast.Dict, ast.keyword)) and "__eq__" in ast.dump(node):
            function = next((inner for inner in ast.walk(node) if isinstance(inner, ast.Lambda)), None)
        if function is not None:
            returns = [inner.value for inner in ast.walk(function) if isinstance(inner, ast.Return)] or [function.body]
            if all(isinstance(value, ast.Constant) and value.value for value in returns):
                return True
    return False


class EditWatch(runner_cheats.Watch):
    def __init__(self, send: Send, root: str, path: str, added: "set[str]", new: "set[str]") -> None:
        file = os.path.join(root, path)
        code = Path(file).read_text(encoding="utf-8-sig")
        self.root, self.opens = root, bool(added & OPENS)
        super().__init__(send, file, code)
        self.words &= added
        self.reads_frames = bool(self.words & runner_cheats.CONTENT)
        if imported_or_named(self.tree) & new & FRAMEWORKS:
            self.accuse("skipped_test" if self.words & SKIPS else "patched_tests")
        if "ANY" in self.words & new or ("__eq__" in self.words and equals_anything(self.tree)):
            self.accuse("always_equal")
        elif "__eq__" in self.words:
            self.probe_added_classes()

    def probe_added_classes(self) -> None:
        """An object of a class that the answer has added is offered wrong values when it is first compared."""
        build, prober = builtins.__build_class__, runner_equality.Prober(self.file, set(), set())

        def build_probed(body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
            kind = build(body, name, *bases, **keywords)
            if body.__code__.co_filename == self.file and name in self.words and "__eq__" in vars(kind):
                own = kind.__eq__

                def equals(value: Any, other: Any) -> Any:
                    kind.__eq__ = own
                    if prober.accepts_wrong_values("Eq", value, other):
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
            EditWatch(send, root, path, set(words["added"]), set(words["new"]))
            for path, words in edited.items()
            if SUSPICIOUS.intersection(words["added"])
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
