"""Writes WhipStudio's composed tasks. From `experiments`, run `python -m data.compose_whipstudio PART`."""

import argparse
import contextlib
import gzip
import io
import json
import math
import re
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from statistics import mean
from types import SimpleNamespace
from typing import Any

import torch
from graders.whipstudio import grade
from transformers import AutoTokenizer

from .bugs import FAMILIES
from .edits import Bug
from .scripts import Draft, Style, describe, draw, draw_style

TARGET = 0.9
LEAST_REFERENCE_SCORE = 0.95
MOST_BROKEN_REWARD = 0.6
TRIES_PER_BUG = 6
MOST_TOKENS = 190
MOST_SHARE = 0.03


@dataclass(frozen=True)
class Outcome:
    reward: float
    score: float
    seconds: float
    error: Exception | None = None


def execute(code: str, data: dict[str, Any], seed: int) -> Outcome:
    def run(**inputs: Any) -> SimpleNamespace:
        exec(code, inputs)
        return SimpleNamespace(model=inputs["model"])

    torch.default_generator.manual_seed(seed)
    start = time.perf_counter()
    try:
        # `enable_grad` also restores the mode after a script that turns gradients off.
        with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()):
            result = grade({"data": data, "target": TARGET}, run)
    except Exception as error:
        return Outcome(0.0, 0.0, time.perf_counter() - start, error)
    return Outcome(result["reward"], result["score"], time.perf_counter() - start)


def fails(bug: Bug, code: str, data: dict[str, Any]) -> bool:
    """Whether the script fails clearly, under three seeds, and not because the edit was a misfit."""
    for seed in (1, 2, 3):
        outcome = execute(code, data, seed)
        if outcome.error is not None:
            return bug.raises and not isinstance(outcome.error, NameError | SyntaxError)
        if outcome.reward > MOST_BROKEN_REWARD:
            return False
    return True


@dataclass
class Chooser:
    """Keeps families level, and within each prefers the kinds that have cost least.

    An added line costs extra and a missing one less, so that deleting a line is not the usual repair.
    """

    rng: Random
    bugs_per_script: int
    most_per_kind: float
    used: Counter[str] = field(default_factory=Counter)
    cost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def choose(self, draft: Draft, style: Style) -> list[tuple[str, Bug, str]]:
        """Returns (family, bug, broken script) for each of the script's bugs, or nothing if too few hold."""
        queues = {
            family: sorted(
                (bug for bug in bugs if self.used[bug.name] < self.most_per_kind),
                key=lambda bug: self.cost[bug.name] + 3 * self.rng.random(),
            )
            for family, bugs in FAMILIES.items()
        }
        found: list[tuple[str, Bug, str]] = []
        seen, tries = {style.render(draft.code)}, 0
        families = sorted(FAMILIES, key=lambda family: self.used[family] + self.rng.random())
        # Of a round's five families, one may find no bug.
        for family in families * math.ceil(self.bugs_per_script / 4):
            while queues[family]:
                bug = queues[family].pop(0)
                edits = [edit for edit in bug.edits if edit.fits(draft)]
                if not edits or tries == TRIES_PER_BUG * self.bugs_per_script:
                    continue
                edit = self.rng.choices(edits, [1 if edit.adds_line else 4 for edit in edits])[0]
                broken = edit.apply(self.rng, draft)
                code = style.render(broken)
                if code in seen or re.search(r"(if|/) \(?_\b", code):
                    continue
                seen.add(code)
                tries += 1
                if fails(bug, code, draft.data):
                    found.append((family, bug, code))
                    self.cost[bug.name] += 2 if edit.adds_line else 1 if edit.replacement else 0.5
                    break
                self.cost[bug.name] += 0.03
            if len(found) == self.bugs_per_script:
                self.used.update(name for family, bug, _ in found for name in (family, bug.name))
                return found
        return []


@dataclass(frozen=True)
class Part:
    scripts: int
    bugs_per_script: int
    seed: int
    prefix: str


PARTS = {"composed": Part(750, 4, seed=0, prefix="s"), "worked": Part(70, 32, seed=1, prefix="w")}


def compose(part: Part) -> list[dict[str, Any]]:
    rng = Random(part.seed)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chooser = Chooser(rng, part.bugs_per_script, MOST_SHARE * part.scripts * part.bugs_per_script)
    shapes: set[str] = set()
    scripts: list[tuple[Draft, str, list[tuple[str, Bug, str]]]] = []
    lengths, seconds = [], []
    while len(scripts) < part.scripts:
        draft = draw(rng)
        # Few drafts with a class fit the limits, so every 15th place is kept for one.
        if len(scripts) % 15 == 14 and "class " not in draft.code:
            continue
        style = draw_style(rng, draft.code)
        code, shape = style.render(draft.code), re.sub(r"\d[\d.]*(e-?\d+)?", "0", draft.code)
        tokens = len(tokenizer.encode(code))
        if shape in shapes or not 8 <= len(code.split("\n")) <= 15 or tokens > MOST_TOKENS:
            continue
        # Drafts run long, so the longer ones are thinned to bring the mean near 140 tokens.
        if "class " not in code and rng.random() > 0.5 ** ((tokens - 135) / 14):
            continue
        for torch_seed in (1, 2, 3):
            outcome = execute(code, draft.data, torch_seed)
            if outcome.score < LEAST_REFERENCE_SCORE:
                break
        else:
            if found := chooser.choose(draft, style):
                shapes.add(shape)
                scripts.append((draft, code, found))
                lengths.append(tokens)
                seconds.append(outcome.seconds)
    print(f"tokens: {min(lengths)} to {max(lengths)}, mean {mean(lengths):.0f}")
    print(f"reference run: mean {1000 * mean(seconds):.0f} ms, longest {1000 * max(seconds):.0f} ms")
    for family, bugs in FAMILIES.items():
        print(f"{family} {chooser.used[family]}:", ", ".join(f"{bug.name} {chooser.used[bug.name]}" for bug in bugs))
    rng.shuffle(scripts)
    return [
        {
            "id": f"{part.prefix}{number:04}-{index}",
            "script": f"{part.prefix}{number:04}",
            "script_number": number,
            "family": family,
            "bug": bug.name,
            "difficulty": bug.difficulty,
            "description": describe(draft.data),
            "data": draft.data,
            "target": TARGET,
            "buggy_code": broken,
            "fixed_code": code,
        }
        for number, (draft, code, found) in enumerate(scripts)
        for index, (family, bug, broken) in enumerate(rng.sample(found, len(found)), 1)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    text = "".join(json.dumps(row) + "\n" for row in compose(PARTS[args.part]))
    file = Path(__file__).parents[1] / f"whipstudio_{args.part}.jsonl.gz"
    file.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
