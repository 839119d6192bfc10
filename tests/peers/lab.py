"""A folder with a tiny model, an adapter and tasks, and the `runner` commands that work on it."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel

import replay
from replay import Row

BINARY = str(Path(os.environ["RUNNER_BINARY"]).resolve())
LOGPROB_TOLERANCE = replay.TOLERANCES["f32"]["logprob"]
# Shorter than the replay's tasks, which keeps TRL quick.
TEXTS = [f"Fix número {i}: " + "x = x + 1; " * i for i in range(6)]
GREEDY_SUITE = {"eval.suites.all.split": "train", "eval.suites.all.max_completion_length": 12}


def runner(*arguments: str | Path) -> str:
    done = subprocess.run([BINARY, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_table(table: str, settings: Row) -> Row:
    return {f"{table}.{key}": value for key, value in settings.items()}


def overrides(settings: Row) -> list[str]:
    """Command-line flags for dotted keys. None removes a key, before any is set."""
    return [
        f"--unset={key}" if value is None else f"--set={key}={json.dumps(value)}" for key, value in settings.items()
    ]


class Lab:
    def __init__(self, folder: Path, arch: str = "llama", texts: list[str] = TEXTS, **config: object) -> None:
        folder.mkdir(exist_ok=True)
        arguments = replay.parse_args([BINARY, "--arch", arch, "--config", json.dumps(config)])
        replay.build_inputs(folder, arguments)
        self.tasks = {f"t{index}": text for index, text in enumerate(texts)}
        replay.write_tasks(folder, self.tasks)
        self.folder, self.model, self.adapter = folder, folder / "model", folder / "adapter"
        self.experiment = folder / "replay.toml"

    def save(self, model: PreTrainedModel, name: str, **options: object) -> Path:
        model.save_pretrained(self.folder / name, **options)
        replay.build_tokenizer().save_pretrained(self.folder / name)
        return self.folder / name

    def save_4_bit(self, dtype: torch.dtype = torch.float32, **options: object) -> Path:
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
        model = AutoModelForCausalLM.from_pretrained(
            self.model, quantization_config=config, dtype=dtype, device_map="cpu"
        )
        return self.save(model, "nf4")

    def train(self, settings: Row) -> Path:
        """Returns the run directory."""
        return self._launch("run", self.experiment, settings)

    def evaluate(self, settings: Row, run: Path | None = None) -> list[Row]:
        """Returns a greedy episode for each task, from a run's final weights or else from the experiment's model."""
        out = self._launch("eval", run or self.experiment, {**GREEDY_SUITE, **settings})
        episodes = replay.read_rows(out / "episodes.jsonl", "eval")
        assert {episode["task_id"] for episode in episodes} == set(self.tasks)
        return episodes

    def evaluate_checkpoint(self, path: Path) -> list[Row]:
        return self.evaluate({"model.name": str(path), "model.adapter": None, "model.quantization": None})

    def _launch(self, command: str, target: Path, settings: Row) -> Path:
        out = Path(tempfile.mkdtemp(dir=self.folder)) / command
        runner(command, target, "--out", out, *overrides(settings))
        return out


@torch.no_grad()
def assert_same_logprobs(model: torch.nn.Module, episodes: list[Row], tolerance: float = LOGPROB_TOLERANCE) -> None:
    turns = [episode["turns"][0] for episode in episodes]
    gaps = [replay.completion_logprobs(model, turn, temperature=1.0) - torch.tensor(turn["logprobs"]) for turn in turns]
    worst = float(torch.cat(gaps).abs().max())
    print(f"worst: logprob={worst:.1e}")
    assert worst < tolerance
