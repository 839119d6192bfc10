#!/usr/bin/env python3
"""Every check that needs a GPU, in at most 8 minutes and with no network. Please send us what it prints.

It needs the GPU build of `runner`, tests/peers/requirements.txt, and 19 GB of disk for random weights.
`--rehearse` runs the same code on the CPU with a tiny model, which checks this script and nothing else.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from measure import argument_parser, print_header, print_row, training_metrics
from random_model import SHAPES, ensure_model, shape

HERE = Path(__file__).parent
BUDGET_SECS = 8 * 60
TINY = shape("qwen2", 1000, 64, 128, 2, 4, 2)
# What the driver takes for itself is in neither trainer's figure. The 12 GB limit has to allow for it.
DRIVER_BYTES = 600 << 20
REPLAYS = [("qwen2", "f32", "none"), ("llama3", "bf16", "none"), ("qwen3", "f16", "none"), ("qwen2", "f16", "nf4")]
REPLAYS += [("llama", "f32", "nf4")]

# Whether a check was met, and its figures.
Verdict = tuple[bool, str]


class Failed(Exception):
    pass


@dataclass
class Bench:
    runner: Path
    folder: Path
    rehearse: bool
    deadline: float

    @property
    def device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    def execute(self, command: Sequence[object], fine: Sequence[int] = (0,)) -> str:
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
        try:
            left = self.deadline - time.monotonic()
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, env=environment, timeout=left
            )
        except subprocess.TimeoutExpired:
            raise Failed("time ran out") from None
        if done.returncode not in fine:
            print(done.stdout, done.stderr[-3000:], file=sys.stderr)
            raise Failed(f"exit status {done.returncode}; the messages are above")
        return done.stdout

    def doctor(self) -> list[dict[str, str]]:
        return list(json.loads(self.execute([self.runner, "doctor", "--json", "--device", self.device], fine=(0, 1))))

    def replay(self, arch: str, dtype: str, quantization: str) -> Verdict:
        options = ["--device", self.device, "--arch", arch, "--dtype", dtype, "--quantization", quantization]
        lines = self.execute(
            [sys.executable, HERE.parent / "tests/peers/replay.py", self.runner, *options], fine=(0, 1)
        )
        verdict = next((line for line in lines.splitlines() if line.startswith(("agrees", "DIFFERS"))), None)
        if verdict is None:
            raise Failed("the run failed; try tests/peers/replay.py with " + " ".join(options))
        return verdict.startswith("agrees"), verdict

    def model(self, name: str) -> Path:
        ensure_model(TINY if self.rehearse else SHAPES[name], self.folder / name)
        return self.folder / name

    @property
    def tokens(self) -> tuple[int, int]:
        """In a prompt, and in a completion."""
        return (16, 8) if self.rehearse else (512, 256)

    def prompts(self) -> Path:
        """Each letter is one token."""
        rows = (json.dumps({"text": (letters * 256)[: self.tokens[0]]}) for letters in ("ab", "cd", "ef", "gh"))
        (self.folder / "prompts.jsonl").write_text("\n".join(rows))
        return self.folder / "prompts.jsonl"

    def train(self, name: str, settings: dict[str, object]) -> tuple[float, int, str]:
        """Returns the step time, the peak memory, and where both went."""
        lengths = dict.fromkeys(["grpo.min_completion_length", "grpo.max_completion_length"], self.tokens[1])
        common = {"model.name": self.model(name), "model.device": self.device, "tasks.prompts.path": self.prompts()}
        run, assignments = self.folder / f"{name}-run", {**common, **lengths, **settings}
        options = [f"--set={key}={value}" for key, value in assignments.items()]
        self.execute([self.runner, "run", HERE / "bench.toml", "--out", run, *options])
        summary, steps = json.loads((run / "summary.json").read_text()), training_metrics(run)[1:]
        parts = [f"{key[5:]} {median(step[key] for step in steps):.2f}" for key in steps[0] if key.startswith("time/")]
        peak = summary["peak_memory_bytes" if self.rehearse else "peak_gpu_memory_bytes"]
        notes = [", ".join(parts), f"estimate {summary['estimated_memory_bytes'] / 1e9:.2f} GB", *summary["warnings"]]
        return median(step["step_time"] for step in steps), peak, "; ".join(notes)

    def versus_trl(self) -> Verdict:
        secs, peak, notes = self.train("Qwen2.5-1.5B", {"model.dtype": "bf16", "grpo.prompts_per_step": 4})
        print(f"runner: {secs:.2f} s a step, {peak / 1e9:.2f} GB; {notes}", file=sys.stderr)
        options = ["--model", self.model("Qwen2.5-1.5B"), "--prompts", self.prompts(), "--new-tokens", self.tokens[1]]
        options += ["--prompts-per-step", 4, "--micro-batch-size", 8, "--dtype", "bfloat16"]
        printed = self.execute([sys.executable, HERE / "trl_grpo_bench.py", *options])
        trl: dict[str, Any] = json.loads(printed.splitlines()[-1])
        speed, share = trl["step_time"] / secs, peak / (trl["peak_mib"] << 20)
        figures = f"{speed:.2f} times as fast ({secs:.2f} s, TRL {trl['step_time']} s), in {share:.0%} of the memory"
        return speed >= 3 and share <= 0.5, f"{figures} ({peak >> 20} MiB, TRL {trl['peak_mib']} MiB); {notes}"

    def seven_billion(self) -> Verdict:
        settings = {"model.quantization": "nf4", "model.max_memory_gb": 12, "grpo.prompts_per_step": 1}
        secs, peak, notes = self.train("Qwen2.5-7B", {**settings, "grpo.max_steps": 2})
        return peak + DRIVER_BYTES <= 12e9, f"{peak / 1e9:.2f} GB of tensors, {secs:.2f} s a step; {notes}"


def attempt(check: Callable[[], Verdict]) -> tuple[str, str]:
    try:
        met, figures = check()
    except Failed as failure:
        return "FAILED", str(failure)
    return "met" if met else "MISSED", figures


def run_checks(bench: Bench) -> dict[str, tuple[str, str]]:
    findings = bench.doctor()
    for finding in findings:
        print(f"{finding['check']}: {finding['status']}: {finding['detail']}")
    if any(finding["check"] == "gpu" and finding["status"] == "failed" for finding in findings):
        sys.exit("there is no GPU to check")
    is_sound = all(finding["status"] == "ok" for finding in findings if finding["check"] == "self-check")
    results = {"Every kernel passes its check": attempt(lambda: (is_sound, "see above"))}
    has_bf16 = bench.rehearse or any(finding["detail"] == "cuda, in bf16" for finding in findings)

    # Nothing is timed yet, so the replays and the writing of the weights can share the machine.
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 2) // 2)) as pool:
        writing = [pool.submit(bench.model, name) for name in ("Qwen2.5-7B", "Qwen2.5-1.5B")]
        cases = [case for case in REPLAYS if has_bf16 or case[1] != "bf16"]
        verdicts = pool.map(attempt, (partial(bench.replay, *case) for case in cases))
        results |= {
            f"The replay agrees: {', '.join(case)}": verdict for case, verdict in zip(cases, verdicts, strict=True)
        }
        for model in writing:
            model.result()
    results["Qwen2.5-7B's shape trains in nf4 within 12 GB"] = attempt(bench.seven_billion)
    versus = attempt(bench.versus_trl) if has_bf16 else ("not run", "this GPU has no bf16")
    return results | {"Qwen2.5-1.5B's shape: 3 times TRL's speed in half its memory": versus}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rehearse", action="store_true")
    args, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = run_checks(Bench(args.runner, Path(folder), args.rehearse, started + BUDGET_SECS - 10))
    print()
    print_header("Check", "Result", "Figures")
    for check, (result, figures) in results.items():
        print_row(check, "rehearsed" if args.rehearse and result != "FAILED" else result, figures)
    print(f"\n{time.monotonic() - started:.0f} s in all")
    bad = ["FAILED"] if args.rehearse else ["FAILED", "MISSED"]
    sys.exit(any(result in bad for result, _ in results.values()))


if __name__ == "__main__":
    main()
