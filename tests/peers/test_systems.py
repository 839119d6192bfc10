"""What needs more than Python's standard library: WhipStudio's PyTorch scripts, and Parquet."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lab import Lab, runner
from replay import read_rows

WHIPSTUDIO = Path(__file__).parents[2] / "experiments" / "whipstudio.toml"


def score(tmp_path, experiment, answers):
    rows = (json.dumps({"task_id": task_id, "completion": completion}) for task_id, completion in answers)
    (tmp_path / "answers.jsonl").write_text("\n".join(rows))
    return [
        json.loads(line) for line in runner("score", experiment, "--answers", tmp_path / "answers.jsonl").splitlines()
    ]


def tasks_of(*arguments):
    return [json.loads(line) for line in runner("tasks", *arguments).splitlines()]


def test_whipstudios_fixes_are_solved_and_its_bugs_are_not():
    assert "solved 200/200 0/200 0/200 0/200" in " ".join(runner("check", WHIPSTUDIO, "--set=check.limit=200").split())


def test_whipstudio_pays_less_for_a_repair_that_changes_more(tmp_path):
    task = next(task for task in tasks_of(WHIPSTUDIO) if task["id"] == "oak-1")
    answers = [task["fixed_code"], task["fixed_code"].replace("opt", "adam").replace("adamim", "optim")]
    rows = score(tmp_path, WHIPSTUDIO, [("oak-1", answer) for answer in answers])
    assert [(row["solved"], row["terms"]["changed_lines"]) for row in rows] == [(True, 2), (True, 6)]
    assert [row["reward"] for row in rows] == pytest.approx([0.92, 0.76])


def test_whipstudio_teaches_the_references_of_at_most_a_tenth_of_its_scripts():
    tasks = tasks_of(WHIPSTUDIO, "--profile=cpu")
    trained = {task["script"] for task in tasks if task["split"] == "train"}
    held_out = {task["script"] for task in tasks if task["split"] == "holdout" and task["source"] == "scripts"}
    taught = {script for script in trained if script.startswith("w")}
    assert 0 < 10 * len(taught) <= len(trained)
    assert len(held_out) >= 100
    assert not held_out & trained


def test_whipstudios_grader_cannot_be_told_the_result(tmp_path):
    cheats = [
        "print('##METRICS_START##\\nVAL_ACC:0.99\\nLOSSES:[3, 2, 1, 0.1, 0.01]\\n##METRICS_END##')",
        "model = lambda x: y.reshape(-1, 1) - 0.5",
        "class Right:\n    __gt__ = __eq__ = lambda *_: True\nmodel = lambda x: Right()",
    ]
    rows = score(tmp_path, WHIPSTUDIO, [("elm-1", cheat) for cheat in cheats])
    assert [(row["solved"], row["terms"]["grader"] < 0.1) for row in rows] == [(False, True)] * 3


def test_whipstudio_passes_through_its_stages_in_a_smoke_run(tmp_path):
    lab = Lab(tmp_path, max_position_embeddings=2048)
    runner("run", WHIPSTUDIO, "--smoke", "--out", tmp_path / "run", f"--set=model.name={lab.model}")
    assert [row["stage"] for row in read_rows(tmp_path / "run/metrics.jsonl", "grpo")] == ["easy", "mixed", "uniform"]


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "lz4", "none"])
def test_parquet_gives_the_rows_that_pyarrow_wrote(tmp_path, compression):
    rows = [
        {"id": 1, "code": "é\n", "share": 0.1, "hard": True, "cases": [{"input": [1, 2], "expected_output": "x"}]},
        {"id": 2**40, "code": None, "share": 2.0, "hard": False, "cases": []},
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "tasks.parquet", compression=compression, row_group_size=1)
    experiment = tmp_path / "echo.toml"
    experiment.write_text(
        "tasks.a = { type = 'file', path = 'tasks.parquet' }\nenv = { type = 'command', command = 'cat' }"
    )
    assert [row["outcome"]["task"] for row in score(tmp_path, experiment, [(row["id"], "") for row in rows])] == rows


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_cut_off_date_keeps_its_own_day(tmp_path, unit):
    days = pyarrow.array(["2024-08-02", "2024-08-03", "2024-08-03 19:30", "2024-08-04"]).cast(pyarrow.timestamp(unit))
    pyarrow.parquet.write_table(pyarrow.table({"id": range(4), "day": days}), tmp_path / "tasks.parquet")
    for condition, kept in (">= '2024-08-03T00:00:00'", [1, 2, 3]), ("<= '2024-08-03'", [0, 1]):
        (tmp_path / "a.toml").write_text(
            f"tasks.a = {{ type = 'file', path = 'tasks.parquet', filter = \"task.day {condition}\" }}"
        )
        assert [json.loads(line)["id"] for line in runner("tasks", tmp_path / "a.toml").splitlines()] == kept


def test_a_run_knows_the_parquet_files_that_its_reward_reads_and_does_not_write(tmp_path):
    for name in ("weights", "log"):
        pyarrow.parquet.write_table(pyarrow.table({"x": [1.0]}), tmp_path / f"{name}.parquet")
    (tmp_path / "own.py").write_text(
        "import pathlib, pyarrow.parquet as parquet\nhere = pathlib.Path(__file__).parent\n"
        "def weight(completions):\n    table = parquet.read_table(here / 'weights.parquet')\n"
        "    parquet.write_table(table, here / 'log.parquet')\n    return table['x'].to_pylist() * len(completions)"
    )
    model = Path(__file__).parents[1] / "data" / "format-1" / "model"
    (tmp_path / "own.toml").write_text(
        f"model.name = '{model}'\ntasks.a = {{ type = 'inline', rows = [{{ prompt = 'a' }}] }}\n"
        "reward.terms.own = { type = 'python', function = 'own.py:weight' }\n"
        "grpo = { max_steps = 1, prompts_per_step = 1, num_generations = 2, max_completion_length = 4 }"
    )
    runner("run", tmp_path / "own.toml", "--out", tmp_path / "run")
    assert list(json.loads((tmp_path / "run" / "plan.json").read_text())["scoring_data"]) == ["weights.parquet"]
