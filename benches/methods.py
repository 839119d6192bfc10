#!/usr/bin/env python3
"""Give each training method the same time on the quickstart's tasks, and evaluate what it has reached.

The learning rate is constant, so a run that is stopped is as good as one that was planned that short. Loading and
evaluating are not counted. Runs that exist are kept, so several copies with other seeds can share `out`.
"""

import json
import subprocess
import time
from pathlib import Path
from statistics import mean

from measure import HERE, argument_parser, count, execute, print_header, print_row

SAMPLING = "max_steps = 100000, max_completion_length = 64, lr_scheduler_type = 'constant', prompts_per_step = 4"
GRPO = f"{SAMPLING}, num_generations = 8, learning_rate = 2e-4"
TEACHER = "teacher.name=HuggingFaceTB/SmolLM2-360M-Instruct"
METHODS = {
    "grpo": [f"grpo={{ {GRPO} }}"],
    "dynamic": [f"grpo={{ {GRPO}, dynamic_sampling = 3 }}"],
    "by-solve-rate": [f"grpo={{ {GRPO}, task_sampling = 'by_solve_rate' }}"],
    "rft": [f"rft={{ {GRPO} }}"],
    "teacher-rft": [
        TEACHER,
        f"rft={{ {SAMPLING}, num_generations = 2, learning_rate = 4e-4, answers_from = 'teacher' }}",
    ],
    "distill": [TEACHER, f"distill={{ {SAMPLING}, num_generations = 2, learning_rate = 4e-4 }}"],
}


def train(runner: Path, experiment: Path, run: Path, settings: list[str], secs: int) -> None:
    command: list[str | Path] = [runner, "run", experiment, "--out", run, *(f"--set={each}" for each in settings)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as training:
        while training.poll() is None and not (run / "summary.json").exists():
            time.sleep(0.05)
        time.sleep(secs * (training.poll() is None))
        training.terminate()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--secs", type=count, default=90)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tasks", type=count, default=48, help="few enough for each to come up again")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    quickstart, base = HERE.parent / "experiments" / "quickstart.toml", ["--unset=sft", "--unset=tasks.extra"]
    tasks = map(json.loads, execute([args.runner, "tasks", quickstart, *base]).stdout.splitlines())
    rows = [json.dumps(task) + "\n" for task in tasks if task.pop("split") == "train"]
    (args.out / "tasks.jsonl").write_text("".join(rows[:: len(rows) // args.tasks][: args.tasks]))
    experiment = args.out / "methods.toml"
    experiment.write_text(
        f"extends = {json.dumps(str(quickstart))}\nunset = ['sft', 'grpo', 'eval', 'tasks']\ncheck.before_run = 'off'\n"
        "tasks.bugs = { type = 'file', path = 'tasks.jsonl' }\n"
    )
    for seed in args.seeds:
        for method in args.methods:
            run, result = args.out / "trained" / f"{method}-{seed}", args.out / "evaluated" / f"{method}-{seed}"
            if not result.exists():
                train(args.runner, experiment, run, [f"seed={seed}", *METHODS[method]], args.secs)
                adapter = (
                    run.resolve() / "checkpoints" / f"step-{json.loads((run / 'summary.json').read_text())['steps']}"
                )
                weights = ["--unset=lora", f"--set=model.adapter={adapter}"]
                execute([args.runner, "eval", quickstart, "--out", result, *base, *weights])

    print_header("Method", "Steps", "Solved, by seed", "Mean", "Cut off")
    for method in args.methods:
        summaries = [
            [json.loads(path.read_text()) for path in sorted(args.out.glob(f"{kind}/{method}-*/summary.json"))]
            for kind in ("trained", "evaluated")
        ]
        finals = [summary["suites"]["holdout"]["final"] for summary in summaries[1]]
        solved, steps = [final["solved"] for final in finals], mean(summary["steps"] for summary in summaries[0])
        clipped = mean(final["clipped_ratio"] for final in finals)
        print_row(method, f"{steps:.0f}", ", ".join(map(str, solved)), f"{mean(solved):.1f}", f"{clipped:.0%}")


if __name__ == "__main__":
    main()
