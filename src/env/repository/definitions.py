"""Finds the functions and methods of Python source, and shortens one for a prompt."""

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any, Union

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef]
MAX_SUMMARY_LINES = 4


def definitions(node: ast.AST, prefix: str = "") -> "Iterator[tuple[str, Function]]":
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            yield from definitions(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


def named(source: str) -> "Iterator[tuple[str, Function]]":
    counts: Counter[str] = Counter()
    for name, node in definitions(ast.parse(source)):
        counts[name] += 1
        yield (name if counts[name] == 1 else f"{name}#{counts[name]}"), node


def functions(path: str, source: str) -> "list[dict[str, Any]]":
    return [
        {
            "path": path,
            "name": name,
            "first_line": min(part.lineno for part in (node, *node.decorator_list)),
            "line": node.lineno,
            "last_line": node.end_lineno,
            "tests": [],
            "runs_on_import": False,
        }
        for name, node in named(source)
    ]


def parse_function(code: str) -> Function:
    """The code may be indented. Line 2 of the tree is its first."""
    return next(definitions(ast.parse(("if 1:\n" if code[0].isspace() else "\n") + code)))[1]


def excerpt(code: str) -> str:
    """The function with only the first paragraph of its docstring."""
    function, lines = parse_function(code), code.split("\n")
    if ast.get_docstring(function) is None:
        return code
    first, last = function.body[0].lineno - 2, (function.body[0].end_lineno or 0) - 2
    blank = next((index for index in range(first + 1, last) if not lines[index].strip()), last)
    end = min(blank, first + MAX_SUMMARY_LINES)
    if end >= last:
        return code
    return "\n".join([*lines[: end - 1], lines[end - 1] + lines[last].rstrip()[-3:], *lines[last + 1 :]])
