"""Sweeps and ranks on a real Slurm, which `.ci/one-node-slurm` starts."""

import os
import re
import signal
import subprocess

import pytest

from project import BINARY, STEPS_AT_GATE, Project, assert_same_samples, rows, summary, wait_until

# Nothing in a path may be run by a shell, or expanded by Slurm.
OUT = "it's $(touch pwned) 100%j"


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queued():
    return slurm("squeue", "--noheader", "--array", "--format=%F_%K").split()


def job_of(cell):
    return (cell.parent / ".sweep" / f"{cell.name}.job").read_text()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "sweep.toml").write_text('extends = "a.toml"\nsweep.grid.seed = [1, 2, 3]\nslurm.mem = "1G"\n')
    yield project
    subprocess.run(["scancel", "--name", OUT], check=True)


def sweep(project, *arguments, status=0):
    return project.runner("sweep", "sweep.toml", "--launcher", "slurm", "--out", OUT, *arguments, status=status)


def cells_at_gate(project, count):
    def find():
        cells = sorted(path.parent for path in (project.folder / OUT).glob("*/summary.json"))
        return len(cells) == count and all(summary(cell)["steps"] == STEPS_AT_GATE for cell in cells) and cells

    return wait_until(find)


def assert_same_as_alone(project, cell, seed):
    alone = project.folder / f"alone-{seed}"
    project.runner("run", "a.toml", "--set", f"seed={seed}", "--out", alone)
    assert summary(cell)["status"] == "completed"
    assert rows(cell / "episodes.jsonl") == rows(alone / "episodes.jsonl")
    weights = "final/adapter_model.safetensors"
    assert (cell / weights).read_bytes() == (alone / weights).read_bytes()


def test_a_cancelled_cell_is_submitted_again_and_a_preempted_one_resumes(project):
    project.gate.touch()
    assert "submitted 3 cells" in sweep(project, "--set", "slurm.partition=test").stderr
    cancelled, preempted, untouched = cells = cells_at_gate(project, 3)
    assert "MinMemoryNode=1G" in slurm("scontrol", "show", "job", job_of(untouched))
    assert "3 unfinished cells are already queued or running" in sweep(project).stderr

    slurm("scancel", job_of(cancelled))
    slurm("scontrol", "requeue", job_of(preempted))
    wait_until(lambda: job_of(cancelled) not in queued())
    assert summary(cancelled)["status"] == "interrupted"
    assert "submitted 1 cells" in sweep(project).stderr
    project.gate.unlink()
    assert "all 3 cells have finished" in sweep(project, "--wait").stdout

    logs = [cell.with_name(f"{cell.name}.log").read_text() for cell in cells]
    assert [log.count(f"resuming after {STEPS_AT_GATE} steps") for log in logs] == [1, 1, 0]
    for seed, cell in enumerate(cells, 1):
        assert_same_as_alone(project, cell, seed)
    assert not list(project.folder.rglob("pwned"))


def test_a_cell_that_reaches_its_time_limit_queues_again_by_itself(project):
    project.gate.touch()
    limit = ["--set", "sweep.grid.seed=[1]", "--set", "slurm.time=10"]
    sweep(project, *limit)
    [cell] = cells_at_gate(project, 1)
    # The limit is now within `signal_secs`, so Slurm's next look at it sends the warning.
    slurm("scontrol", "update", f"JobId={job_of(cell)}", "TimeLimit=2")
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job_of(cell)))
    slurm("scontrol", "update", f"JobId={job_of(cell)}", "TimeLimit=10")
    project.gate.unlink()
    assert "submitted" not in sweep(project, *limit, "--wait").stderr
    assert_same_as_alone(project, cell, 1)


def test_failures_show_in_the_exit_status(project):
    assert "nowhere" in sweep(project, "--set", "slurm.partition=nowhere", status=2).stderr
    terms = "sweep.grid.reward.terms.gate.function=['gate.py:gate', 'broken.py:gate']"
    (project.folder / "broken.py").write_text("def gate(**_):\n    raise OSError('on purpose')\n")
    done = sweep(project, "--set", "sweep.grid.seed=[1]", "--set", terms, "--jobs", "1", "--wait", status=1)
    assert "1 of 2 cells did not finish" in done.stderr
    assert "failed: " in done.stdout and "completed" in done.stdout


def test_srun_starts_the_ranks_of_one_run_and_never_copies_that_train_alone(project):
    def srun(plugin, out):
        command = ["srun", f"--mpi={plugin}", "-n", "2", BINARY, "run", "a.toml", "--out", out]
        return subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=120)

    project.runner("run", "a.toml", "--out", "alone")
    assert "on each of 2 ranks" in srun("pmi2", "shared").stderr
    assert_same_samples(project.folder / "alone", project.folder / "shared")
    refused = srun("none", "copies")
    assert refused.returncode == 2 and "srun --mpi=pmi2 -n 2" in refused.stderr
    assert not (project.folder / "copies").exists()


def test_a_cell_of_two_ranks_queues_again_at_its_time_limit(project):
    project.gate.touch()
    settings = ["--set=sweep.grid.seed=[1]", "--set=slurm.ranks=2", "--set=slurm.cpus_per_task=1"]
    sweep(project, *settings)
    [cell] = cells_at_gate(project, 1)
    slurm("scancel", "--batch", "--signal=USR1", job_of(cell))
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job_of(cell)))
    project.gate.unlink()
    sweep(project, *settings, "--wait")
    log = cell.with_name(f"{cell.name}.log").read_text()
    assert log.count("on each of 2 ranks") == 2 and log.count("goes back in the queue") == 1
    project.runner("run", "a.toml", "--set=seed=1", "--out", "alone")
    assert_same_samples(project.folder / "alone", cell)


def test_a_rank_that_is_killed_under_srun_ends_the_job_and_is_named(project):
    project.gate.touch()
    command = ["srun", "--mpi=pmi2", "-n", "2", BINARY, "run", "a.toml", "--out", "run"]
    job = subprocess.Popen(command, cwd=project.folder, stderr=subprocess.PIPE, text=True)
    process = next(found[1] for line in job.stderr if (found := re.match(r"starting rank 1 \(process (\d+)", line)))
    wait_until(lambda: summary(project.folder / "run").get("steps") == STEPS_AT_GATE)
    os.kill(int(process), signal.SIGKILL)
    project.gate.unlink()
    assert re.search("rank 1 .* died or froze", job.communicate(timeout=60)[1]) and job.returncode != 0
    assert (project.folder / f"run/checkpoints/step-{STEPS_AT_GATE}").exists()
