#!/usr/bin/env python3
"""Time how long `runner score` takes, on one thread, for a completion with five trivial cases or pytest functions.

Start-up is excluded by differencing two runs: one of a single completion, and one of `--completions` more.
The figure is the median, over `--repeats` such pairs, of the difference per completion.
Beside each pair, a cold `python3 -m pytest` runs the same five functions, so `python3` needs pytest.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from measure import argument_parser, count, execute, print_header, print_row

CASES = ", ".join(f"{{ input = [{x}], expected_output = {x + 1} }}" for x in range(5))
TESTS = "from solution import increment\n" + "".join(
    f"def test_{x}():\n    assert increment({x}) == {x + 1}\n" for x in range(5)
)
EXPERIMENT = f"""\
tasks.one = {{ type = "inline", rows = [{{ id = "increment", cases = [{CASES}], tests = {json.dumps(TESTS)} }}] }}
reward.terms.tests = {{ type = "pass_rate" }}
[env]
type = "python_tests"
"""
FORMS = {
    "five cases": 'function = "increment"\ncases = "{{ task.cases }}"',
    "five pytest functions": 'asserts = "{{ task.tests }}"',
}


def time_scoring(runner: Path, experiment: Path, size: int) -> float:
    # Each completion differs, so that no cache can answer for the sandbox.
    completions = (f"def increment(x{index}):\n    return x{index} + 1\n" for index in range(size))
    answers = experiment.with_name("answers.jsonl")
    answers.write_text("".join(json.dumps({"task_id": "increment", "completion": text}) + "\n" for text in completions))
    finished = execute([runner, "score", experiment, "--answers", answers], {"RAYON_NUM_THREADS": "1"})
    if [json.loads(line)["reward"] for line in finished.stdout.splitlines()] != [1] * size:
        sys.exit("a correct completion did not get the full reward")
    return finished.secs


def main() -> None:
    parser = argument_parser(__doc__, repeats=7)
    parser.add_argument("--completions", type=count, default=256)
    args = parser.parse_args()

    each: dict[str, list[float]] = {form: [] for form in (*FORMS, "cold pytest")}
    start_up: dict[str, list[float]] = {form: [] for form in each}
    with tempfile.TemporaryDirectory() as folder:
        experiment, tests = Path(folder) / "sandbox.toml", Path(folder) / "test_solution.py"
        tests.write_text(TESTS)
        tests.with_name("solution.py").write_text("def increment(x):\n    return x + 1\n")
        cold: list[str | Path] = ["python3", "-m", "pytest", "-q", tests]
        # The first run compiles pytest's own modules.
        execute(cold, {})
        for _ in range(args.repeats):
            for form, settings in FORMS.items():
                experiment.write_text(EXPERIMENT + settings)
                short, long = (time_scoring(args.runner, experiment, size) for size in (1, 1 + args.completions))
                each[form].append((long - short) / args.completions)
                start_up[form].append(short)
            each["cold pytest"].append(execute(cold, {}).secs)
    print_header("Tests", "Median per completion (ms)", "Fastest (ms)", "Slowest (ms)", "Start-up (ms)")
    for form, times in each.items():
        figures = (median(times), min(times), max(times), median(start_up[form] or [0]))
        print_row(form, *(f"{1000 * secs:.2f}" for secs in figures))


if __name__ == "__main__":
    main()
