#!/usr/bin/env python3
"""Time a step on bench.toml with episodes of one turn and of four, back to back, for each distinct token.

Distinct tokens are the nodes of the prefix tree of a step's transcripts: prompts, completions and feedback.
"""

import tempfile
from pathlib import Path

from measure import BENCH, argument_parser, execute, print_header, print_row, spread, training_metrics
from sharing import distinct_tokens, groups_by_step, transcript

FEEDBACK = "# That is not right yet. The tests still fail, so look again at each line and try once more."


def secs_per_token(runner: Path, *settings: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run, flags = Path(folder) / "run", [f"--set={each}" for each in [*settings, "log.token_ids=true"]]
        execute([runner, "run", BENCH, "--out", run, *flags])
        steps = [groups for step, groups in groups_by_step(run).items() if step > 1]
        tokens = sum(distinct_tokens(transcript(episode) for group in groups for episode in group) for groups in steps)
        return float(sum(step["step_time"] for step in training_metrics(run)[1:]) / tokens)


def main() -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("--set", action="append", default=[], help="such as grpo.temperature=3")
    args = parser.parse_args()
    rounds = []
    for _ in range(args.repeats):
        one = secs_per_token(args.runner, *args.set)
        four = secs_per_token(
            args.runner, "grpo.max_turns=4", f"prompt.feedback={FEEDBACK}", "grpo.max_steps=2", *args.set
        )
        rounds.append((1000 * one, 1000 * four, four / one))
    print_header("One turn (ms)", "Four turns (ms)", "Four / one")
    print_row(*(spread(column) for column in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
