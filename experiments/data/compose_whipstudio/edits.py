"""What a bug is: a choice of one-line edits to a draft."""

import re
from dataclasses import dataclass
from random import Random

from .scripts import Draft, fill, spin

# Patterns for the parts of a draft.
STEP, BACK, ZERO = r"opt\.step", r"loss\.backward", r"\w+\.zero_grad"
LOOP, MODEL, OPT = "for (?:it|epoch) ", "model = (?!model)", "opt = "
RATE = r"(^LR = |^opt = optim\.\w+\([\w.()]+, (?:lr=)?|[pa] -= )[\d.e-]+"
OUT = r"model\((?:X\[idx\]|X|xb)\)"
FORWARD = rf"^( +(?!preds)\w+ = .*?)({OUT})"
INPUT = r"^( +(?!preds)\w+ = .*?model\()(X\[idx\]|X|xb)\)"
TARGET = r"(?:[yT]\[idx\]|yb|y|T)(?![\w\[])"
# The targets as a loss function's second argument, and the line that first reads y.
ARGUMENT = rf"^( +loss\w* = (?:crit|F\.\w+)\(.*, )({TARGET})"
READS_Y = rf"T = |loader = |{LOOP}"
LAST = r"(nn\.Linear\([\w.\[\]()]+, )\d+((?:, bias=False)?\))(?![\s\S]*nn\.Linear)"
ACT = r"nn\.(?:ReLU|Tanh|GELU|SiLU|ELU|LeakyReLU)\(\)"
PARAMS = r"(^opt = optim\.\w+\(|^params = list\(|^params = \[p for p in )model\.parameters\(\)"
TWO_PARTS, HIDDEN = r"\nbody", r"Sequential\((?:\*|body|nn\.Linear\(\w+, \w+\), .*nn\.Linear)"
NO_DECAY = r"^(opt = (?!.*weight_decay).*)\)$"
# What precedes a loss's first argument.
CALL = r"^( +loss\w* = (?:crit|F\.\w+(?:loss|entropy|logits))\()"


@dataclass(frozen=True)
class Edit:
    pattern: str
    replacement: str
    when: str = ""
    """Must match the draft's code or its tags: `#class`, `#logits`, `#ring` and so on."""

    @property
    def adds_line(self) -> bool:
        return r"\g<0>" in self.replacement or self.pattern == r"\Z"

    def fits(self, draft: Draft) -> bool:
        tags = " ".join(f"#{draft.data[key]}" for key in ("kind", "labels", "output"))
        return bool(re.search(self.when, f"{tags}\n{draft.code}") and re.search(self.pattern, draft.code, re.M))

    def apply(self, rng: Random, draft: Draft) -> str:
        d, h, k = (int(draft.values[key]) for key in "dhk")
        near = {"dnear": d + rng.choice([-1, 1, 2]), "hnear": rng.choice([h // 2, h * 2]), "more": k + 1, "less": k - 1}
        values = draft.values | {key: str(value) for key, value in near.items()}
        return re.sub(self.pattern, fill(spin(rng, self.replacement), values), draft.code, count=1, flags=re.M)


class Bug:
    """A kind of bug. Unless it `raises`, a spelling that makes the script raise is dropped as a misfit."""

    def __init__(self, name: str, difficulty: int, *edits: Edit, raises: bool = False) -> None:
        self.name, self.difficulty, self.edits, self.raises = name, difficulty, edits, raises


def after(start: str, line: str, when: str = "") -> Edit:
    """Adds a line below the first that begins with `start`."""
    return Edit(rf"^( *)(?:{start}).*\n", rf"\g<0>\g<1>{line}\n", when)


def before(start: str, line: str, when: str = "") -> Edit:
    """Adds a line above the first that begins with `start`."""
    return Edit(rf"^( *)(?:{start})", rf"\g<1>{line}\n\g<0>", when)


def delete(start: str, when: str = "") -> Edit:
    return Edit(rf"^ *(?:{start}).*\n", "", when)


def move_below(start: str, anchor: str) -> Edit:
    """Moves a line to just below a later one of the same depth."""
    return Edit(rf"^(( +)(?:{start}).*\n)((?:.*\n)*?\2(?:{anchor}).*\n)", r"\3\1")


def move_above(start: str, anchor: str) -> Edit:
    """Moves a line to just above an earlier one of the same depth."""
    return Edit(rf"^(( +)(?:{anchor}).*\n(?:.*\n)*?)(\2(?:{start}).*\n)", r"\3\1")


def move_out(start: str) -> Edit:
    """Moves a line out of the loop, to below it."""
    return Edit(rf"^ +((?:{start}).*\n)((?: .*\n)*)", r"\2\1")
