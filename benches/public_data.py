#!/usr/bin/env python3
"""Train SmolLM2-360M on AgentDebugger's published bugs with their own split, once for each seed.

HumanEvalFix is only evaluated. Bring your own copies of both data sets.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from measure import HERE, argument_parser, execute

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def from_agentdebugger(bug: Row) -> Row:
    cases = [
        (f"{bug['function_name']}({', '.join(map(repr, case['input']))})", case["expected_output"])
        for case in bug["test_cases"]
    ]
    # The expected values are JSON, so a tuple has to equal a list.
    tests = [f"assert json.loads(json.dumps({call})) == {expected!r}" for call, expected in cases]
    return {
        **{field: bug[field] for field in ("id", "buggy_code", "original_code")},
        "example": "assert {} == {!r}".format(*cases[0]),
        "tests": "\n".join(["import json", *tests]),
    }


def from_humanevalfix(task: Row) -> Row:
    lines = map(str.strip, (task["example_test"] + task["test"]).splitlines())
    example = next(line for line in lines if line.startswith("assert"))
    return {
        "id": task["task_id"],
        "buggy_code": (task["declaration"] + task["buggy_solution"]).strip(),
        "original_code": (task["declaration"] + task["canonical_solution"]).strip(),
        "example": example.replace("candidate", task["entry_point"]),
        "tests": task["test"],
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("agentdebugger", type=Path, help="the folder with bugs_tier*.jsonl and split.json")
    parser.add_argument("humanevalfix", type=Path, help="HumanEvalPack's Python part, as JSON Lines")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    bugs = [from_agentdebugger(bug) for path in sorted(args.agentdebugger.glob("bugs_*")) for bug in read_rows(path)]
    split = json.loads((args.agentdebugger / "split.json").read_text())
    train, heldout = ([bug for bug in bugs if bug["id"] in split[side]] for side in ("train", "heldout"))
    write_rows(args.out / "train.jsonl", train)
    write_rows(args.out / "train_functions.jsonl", ({**bug, "id": f"{bug['id']}-mutant"} for bug in train))
    write_rows(args.out / "heldout.jsonl", heldout)
    write_rows(args.out / "humanevalfix.jsonl", map(from_humanevalfix, read_rows(args.humanevalfix)))
    experiment, runs = shutil.copy(HERE / "public_data.toml", args.out), args.out / "runs"
    for seed in args.seeds:
        execute([args.runner, "run", experiment, "--out", runs / f"seed-{seed}", f"--set=seed={seed}"])
    for suite in ("heldout", "humanevalfix") if args.seeds else ():
        print(execute([args.runner, "compare", runs, "--metric", f"{suite}.solve_rate"]).stdout)


if __name__ == "__main__":
    main()
