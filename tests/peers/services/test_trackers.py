"""The real TensorBoard, MLflow and wandb read back what a run logged, live and across a kill."""

import contextlib
import json
import os
import signal
import struct
import subprocess
import urllib.parse
import urllib.request

import pytest
from mlflow import MlflowClient

from project import STEPS_AT_GATE, Project, free_port, rows, summary, wait_until

SFT_STEPS = 2
KEY = "0123456789abcdef0123456789abcdef01234567"
NAME = "first <try> & co"


def fetch(address, route, body=None, **query):
    url = f"{address}/{route}?{urllib.parse.urlencode(query)}"
    request = urllib.request.Request(url, headers={"Content-Type": "text/plain"})
    try:
        with urllib.request.urlopen(request, body and json.dumps(body).encode(), timeout=20) as response:
            return response.read()
    except OSError:
        return None


@contextlib.contextmanager
def serving(*command, cwd):
    port = free_port()
    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], cwd=cwd, start_new_session=True)
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        command = ["mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"]
        with serving(*command, cwd=tmp_path_factory.mktemp("mlflow")) as address:
            wait_until(lambda: fetch(address, "health"), 240)
            patch.setenv("MLFLOW_TRACKING_URI", address)
            yield MlflowClient(address)


def mlflow_runs(client):
    experiment = client.get_experiment_by_name("repairs")
    return client.search_runs([experiment.experiment_id]) if experiment else []


@pytest.fixture(scope="module")
def run(tmp_path_factory, mlflow):
    """It is killed one step past a checkpoint, once every tracker has that step, and then made longer."""
    project = Project(tmp_path_factory.mktemp("trackers"))
    run = project.folder / "run"
    settings = ["log.report_to=['tensorboard', 'mlflow', 'wandb']", "log.project=repairs", f"log.run_name={NAME}"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": KEY}.items():
            patch.setenv(f"WANDB_{name}", value)
        project.gate.touch()
        process = project.start("run", "a.toml", "--out", "run", *(f"--set={setting}" for setting in settings))
        try:
            wait_until(lambda: summary(run).get("steps") == STEPS_AT_GATE)
            for tracker in ("tensorboard", "mlflow", "wandb"):
                sent = run / ".trackers" / f"{tracker}.sent"
                wait_until(lambda sent=sent: len(sent.read_text().split()) == len(rows(run / "metrics.jsonl")))
            [live] = mlflow_runs(mlflow)
            assert live.info.status == "RUNNING" and "grpo/reward" in live.data.metrics
        finally:
            process.kill()
            process.wait()
            project.gate.unlink()
        assert "resuming after 4 steps" in project.runner("resume", "run").stderr
        project.runner("resume", "run", "--set", "grpo.max_steps=8")
    assert not [warning for warning in summary(run)["warnings"] if "report" in warning or "whole run" in warning]
    return run


def assert_has_the_log(run, found, rename=lambda name: name, round_off=lambda value: value):
    """`found` has each series as (updates, value) pairs. A step that was redone keeps the times of its first try."""
    expected = {}
    for row in rows(run / "metrics.jsonl"):
        prefix = "/".join(filter(None, [row["phase"], row.get("suite")]))
        updates = row["step"] + SFT_STEPS * (row["phase"] == "grpo")
        for name, value in row.items():
            if isinstance(value, int | float) and name != "step":
                expected.setdefault(rename(f"{prefix}/{name}"), []).append((updates, round_off(value)))
    assert set(found) == set(expected) and len(expected["grpo/reward"]) == 8
    for name, series in expected.items():
        assert [step for step, _ in found[name]] == [step for step, _ in series], name
        redone = (STEPS_AT_GATE, 8) if "time" in name else ()
        assert [point for point in found[name] if point[0] not in redone] == [p for p in series if p[0] not in redone]


def test_mlflow_has_one_run_with_every_value(run, mlflow):
    [tracked] = mlflow_runs(mlflow)
    assert (tracked.info.run_name, tracked.info.status) == (NAME, "FINISHED")
    assert (tracked.data.params["lora.r"], tracked.data.params["grpo.max_steps"]) == ("4", "6")
    assert tracked.data.tags["grpo.max_steps"] == "8"
    histories = {name: mlflow.get_metric_history(tracked.info.run_id, name) for name in tracked.data.metrics}
    found = {name: sorted((point.step, point.value) for point in history) for name, history in histories.items()}
    assert_has_the_log(run, found, rename=lambda name: name.replace("@", "_at_"))


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_tensorboard_has_one_run_with_every_value(run, load_fast):
    with serving("tensorboard", "--logdir", ".", f"--load_fast={load_fast}", cwd=run) as address:

        def scalars(route, **query):
            return json.loads(fetch(address, f"data/plugin/scalars/{route}", **query) or "{}")

        wait_until(lambda: len(scalars("scalars", run="tensorboard", tag="grpo/reward")) == 8)
        wait_until(lambda: scalars("scalars", run="tensorboard", tag="eval/holdout/eval_time")[-1][1] == 10)
        [(name, tags)] = scalars("tags").items()
        found = {tag: [(step, value) for _, step, value in scalars("scalars", run=name, tag=tag)] for tag in tags}
        query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "startIndex": 0, "sliceSize": 9}
        [session] = json.loads(fetch(address, "data/plugin/hparams/session_groups", query))["sessionGroups"]
    assert_has_the_log(run, found, round_off=lambda value: struct.unpack("f", struct.pack("f", value))[0])
    assert [session["hparams"][key] for key in ("lora.r", "name", "model.dtype")] == [4, "tiny", "f32"]


def test_wandb_has_one_run_with_every_value(run):
    starts, found = [], {}
    for log in sorted((run / "wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        environment = {**os.environ, "WANDB_ERROR_REPORTING": "false"}
        printed = subprocess.check_output(["wandb", "leet", "inspect", "--json", log], env=environment, text=True)
        records = list(map(json.loads, printed.splitlines()))
        starts.append(next(record["run"] for record in records if record["type"] == "run"))
        for row in (record["history"]["item"] for record in records if record["type"] == "history"):
            for name in (name for name in row if "/" in name):
                found.setdefault(name, []).append((row["updates"], row[name]))
    assert len(starts) == 3 and len({start["run_id"] for start in starts}) == 1
    assert {(start["project"], start["display_name"], start["config"]["update"]["lora.r"]) for start in starts} == {
        ("repairs", NAME, 4)
    }
    assert_has_the_log(run, found)


def test_the_key_is_in_no_file(run):
    assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
