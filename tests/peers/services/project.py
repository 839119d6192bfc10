"""A folder with a tiny random model and an experiment, and the `runner` commands that work on it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[3] / "benches"))
from random_model import ensure_model, shape

BINARY = str(Path(os.environ["RUNNER_BINARY"]).resolve())
# For the `mpiexec` that is installed beside this interpreter.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)
EXPERIMENT = """
name = "tiny"
model = { name = "./model", dtype = "f32" }
lora = { r = 4, alpha = 16 }
tasks.all = { type = "file", path = "tasks.jsonl", holdout = 0.3 }
prompt.text = "{{ task.text }}"
reward.solved_when = "(answer.text | length) % 2 == 0"
reward.terms.size = { type = "expr", value = "(answer.text | length) % 5" }
reward.terms.gate = { type = "python", function = "gate.py:gate" }
eval = { every_steps = 3, suites.holdout = { temperature = 1.0, pass_at = [2] } }
sft = { completion = "ok", max_steps = 2, prompts_per_step = 2, learning_rate = 1e-2 }
curriculum.stages = { early = { start_step = 0, tasks = ["all"] }, late = { start_step = 3, tasks = ["all"] } }

[grpo]
max_steps = 6
prompts_per_step = 2
num_generations = 4
max_completion_length = 8
beta = 0.1
learning_rate = 1e-2
save_steps = 2
"""
# Lets a test catch a run in the middle: it waits after three GRPO steps for as long as the file `closed` exists.
# It takes its time while the file `slow` does.
GATE = """
import pathlib, time

def gate(completions, trainer_state, **_):
    is_due = trainer_state.global_step >= 3 and len(completions) in (4, 8)
    time.sleep(0.2 * pathlib.Path(__file__).with_name("slow").exists())
    while is_due and pathlib.Path(__file__).with_name("closed").exists():
        time.sleep(0.05)
    return [0.0] * len(completions)
"""
STEPS_AT_GATE = 5


def wait_until(holds, secs=120):
    deadline = time.monotonic() + secs
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rows(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def summary(run):
    path = run / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def assert_same_samples(alone, shared):
    """Sums over ranks round otherwise, so the figures are close where the episodes are equal."""
    assert summary(shared)["status"] == "completed" and summary(shared)["suites"] == summary(alone)["suites"]
    assert rows(shared / "episodes.jsonl") == rows(alone / "episodes.jsonl")
    for one, other in zip(rows(alone / "metrics.jsonl"), rows(shared / "metrics.jsonl"), strict=True):
        for name in one.keys() - {"completions/drafted_ratio"}:
            if not isinstance(one[name], float):
                assert other[name] == one[name], name
            elif not re.search("time|sampling/", name):
                assert other[name] == pytest.approx(one[name], rel=1e-4, abs=0 if name == "grad_norm" else 1e-5), name


class Project:
    def __init__(self, folder):
        self.folder, self.gate = folder, folder / "closed"
        # The tests' folders lie side by side, and writing a model takes some seconds.
        ensure_model(shape("llama", 259, 32, 64, 1, 2, 1), folder.parent / "tiny-model", os.environ["PEERS_PYTHON"])
        shutil.copytree(folder.parent / "tiny-model", folder / "model")
        tasks = [json.dumps({"id": f"t{n}", "text": f"Fix {n}"}) + "\n" for n in range(30)]
        (folder / "tasks.jsonl").write_text("".join(tasks))
        (folder / "a.toml").write_text(EXPERIMENT)
        (folder / "gate.py").write_text(GATE)

    def start(self, *arguments):
        return subprocess.Popen([BINARY, *arguments], cwd=self.folder)

    def runner(self, *arguments, status=0):
        done = subprocess.run([BINARY, *arguments], cwd=self.folder, capture_output=True, text=True, timeout=240)
        assert done.returncode == status, done.stdout + done.stderr
        return done
