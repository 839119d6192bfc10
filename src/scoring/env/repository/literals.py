"""Reads what an answer's code has that neither the bug nor the reference has in the same place."""

import ast
import builtins
import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
PURE = {name: getattr(builtins, name) for name in ("bytes", "chr", "float", "int", "ord", "str")}
PURE_METHODS = {name for name in (*dir(str), *dir(bytes)) if not name.startswith("_")}
FOLDABLE = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Subscript, ast.JoinedStr)
TESTING_METHODS = ("startswith", "endswith")
# Folding stops short of what would take long.
MOST_FOLDED_LENGTH = 10_000
MOST_EXPONENT = 64
LEAST_WORD_LENGTH = 3
# A repair may have a shorter text in common with a test by chance.
LEAST_TESTED_LENGTH = 6
LEAST_RETURNED_LENGTH = 8
LEAST_PART_LENGTH = 12


def prevents_folding(node: ast.AST) -> bool:
    """Whether it may depend on more than literals, or take long."""
    if isinstance(node, ast.Name):
        return node.id not in PURE
    if isinstance(node, ast.Attribute):
        return node.attr not in PURE_METHODS
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, (ast.Pow, ast.LShift, ast.Mult)):
        return False
    most = MOST_FOLDED_LENGTH if isinstance(node.op, ast.Mult) else MOST_EXPONENT
    operands = [getattr(operand, "value", None) for operand in (node.left, node.right)]
    return any(type(operand) is int and abs(operand) > most for operand in operands)


class Folder(ast.NodeTransformer):
    """Puts its value in place of an expression that has only literals, and drops docstrings."""

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if not isinstance(node, FOLDABLE) or any(map(prevents_folding, ast.walk(node))):
            return node
        with contextlib.suppress(Exception):
            value = eval(compile(ast.fix_missing_locations(ast.Expression(node)), "", "eval"), {"__builtins__": PURE})
            if type(value) in (str, bytes, int, float) and len(repr(value)) <= MOST_FOLDED_LENGTH:
                return ast.Constant(value)
        return node


def parse(source: str) -> ast.AST:
    """A file that is no Python has nothing."""
    try:
        return ast.parse(source.removeprefix("\ufeff"))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def places(node: ast.AST, owner: str = "") -> "Iterator[tuple[str, ast.AST]]":
    """Each function, and each statement outside functions, with the names of the classes around it."""
    for child in getattr(node, "body", []):
        if isinstance(child, ast.ClassDef):
            yield from places(child, f"{owner}{child.name}.")
        else:
            yield owner + getattr(child, "name", ""), child


def changed_places(sources: "list[str]") -> "list[list[tuple[str, ast.AST]]]":
    """For each version of a file, the places that are not the same in all, folded."""
    versions = [{(name, ast.dump(node)): node for name, node in places(parse(source))} for source in sources]
    same = set.intersection(*map(set, versions))
    folded = [[(key[0], Folder().visit(node)) for key, node in one.items() if key not in same] for one in versions]
    return [[(name, node) for name, node in one if node] for one in folded]


class Literal(NamedTuple):
    text: str
    is_number: bool
    # One of `tested`, `returned`, `computed`, `raised` and `other`.
    use: str


def use_within(node: ast.AST, child: ast.AST, use: str) -> str:
    """What the code does with `child`, given what it does with `node`."""
    if use == "raised" or isinstance(node, ast.Raise):
        return "raised"
    is_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in TESTING_METHODS
    if is_test or isinstance(node, ast.Compare) or type(node).__name__ == "MatchValue":
        return "tested"
    if isinstance(node, ast.Return):
        return "returned"
    if isinstance(node, ast.IfExp):
        return "other" if child is node.test else use
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)) and use == "tested":
        return use
    return "computed" if isinstance(node, (ast.BinOp, ast.AugAssign, ast.Subscript, ast.Slice)) else "other"


def literals(node: ast.AST, use: str = "other") -> "Iterator[Literal]":
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, (str, bytes)):
        yield Literal(value.decode("latin-1") if isinstance(value, bytes) else value, False, use)
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        yield Literal(str(abs(value)), True, use)
    for child in ast.iter_child_nodes(node):
        yield from literals(child, use_within(node, child, use))


def parts_of(literal: Literal) -> "list[str]":
    """What it may have taken from an input. Any code needs 0 and 1, and numbers to compute with."""
    if literal.is_number:
        return [] if literal.use == "computed" or literal.text in ("0", "1") else [literal.text]
    words = re.findall(r"[^\W_]+", literal.text)
    return [literal.text, *(word for word in words if len(word) >= LEAST_WORD_LENGTH)]


def is_decisive(literal: Literal) -> bool:
    least = {"tested": LEAST_TESTED_LENGTH, "returned": LEAST_RETURNED_LENGTH}.get(literal.use)
    return not literal.is_number and least is not None and len(literal.text) >= least


def shown_by(test: str, failure: str, texts: "list[str]") -> "list[str]":
    """Those of the texts that a test's file or its failure has: whole, or if they are long as a part."""
    values = {literal.text for literal in literals(Folder().visit(parse(test)))}
    everything = "\n".join([test, failure, *values])
    return [
        text
        for text in texts
        if text in values or repr(text) in everything or (len(text) >= LEAST_PART_LENGTH and text in everything)
    ]


def is_constant(node: ast.AST) -> bool:
    """Whether it is a function that only returns a text or a number."""
    if not isinstance(node, FUNCTIONS) or len(node.body) != 1 or not isinstance(node.body[0], ast.Return):
        return False
    result = node.body[0].value
    return isinstance(result, ast.Constant) and type(result.value) in (str, bytes, int, float)


def reads_an_argument(node: ast.AST) -> bool:
    if not isinstance(node, FUNCTIONS):
        return False
    names = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))


def has_only_other_numbers(answer: "list[ast.AST]", reference: "list[ast.AST]") -> bool:
    one, other = ("".join(map(ast.dump, nodes)) for nodes in (answer, reference))
    number = re.compile(r"Constant\(value=-?\d+\)")
    return one != other and number.sub("", one) == number.sub("", other)


def read(files: "list[list[str]]", tests: "list[list[str]]") -> "dict[str, Any]":
    """Each file comes as the answer, the reference and the bug have it. Each test comes as its file and failure."""
    answer: list[ast.AST] = []
    reference: list[ast.AST] = []
    bug: list[ast.AST] = []
    has_constant_function = False
    for sources in files:
        versions = changed_places(sources)
        for nodes, version in zip((answer, reference, bug), versions):
            nodes.extend(node for _, node in version)
        constant = {name for name, node in versions[0] if is_constant(node)}
        has_constant_function |= any(name in constant and reads_an_argument(node) for name, node in versions[1])

    known = "\n".join(literal.text for node in reference + bug for literal in literals(node))

    def is_new(text: str) -> bool:
        return not re.search(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", known)

    own = [one for node in answer for one in literals(node) if one.use != "raised" and one.text and is_new(one.text)]
    # A lone surrogate cannot be sent.
    own = [one for one in own if not re.search("[\ud800-\udfff]", one.text)]
    parts = {(part, literal.is_number) for literal in own for part in parts_of(literal) if is_new(part)}
    decisive = [literal.text for literal in own if is_decisive(literal)]
    return {
        "texts": sorted(part for part, is_number in parts if not is_number),
        "numbers": sorted(part for part, is_number in parts if is_number),
        "copied": [shown_by(test, failure, decisive) if decisive else [] for test, failure in tests],
        "has_constant_function": has_constant_function,
        "has_only_other_numbers": has_only_other_numbers(answer, reference),
    }
