"""A busy machine changes no verdict."""

import os
import subprocess
import sys

from verdicts import score

EXPERIMENT = """
tasks.all = { type = "file", path = "tasks.jsonl" }
env = { type = "python_tests", asserts = "def test_it(): assert f() == 1" }
reward.terms.tests.type = "pass_rate"
sandbox.timeout_secs = 0.3
"""
# It needs a third of its limit.
ANSWER = """import time
def f():
    end = time.process_time() + 0.1
    while time.process_time() < end: pass
    return 1"""


def test_right_answers_are_solved_beside_six_busy_processes_on_one_core(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(6)]
    try:
        rows = score(EXPERIMENT, [{}] * 200, [ANSWER] * 200)
    finally:
        os.sched_setaffinity(0, cores)
        for process in busy:
            process.kill()
            process.wait()
    assert [row["solved"] for row in rows] == [True] * 200
