#!/usr/bin/env python3
"""Compare `runner plan`'s memory estimate with the peak resident memory of one training step.

The models have real shapes and random weights. They are written once into CACHE: 62 GB in all.
A positive error means that the estimate is above the measured peak.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measure import MIB, argument_parser, execute, print_header, print_row, training_metrics
from random_model import SHAPES, ensure_model

# Sampled text is mostly digits. Weighing each by a different root makes a tie within a group unlikely.
REWARD = " + ".join(
    f"{prime**0.5} * (answer.text | replace('{digit}', '') | length)"
    for digit, prime in enumerate([2, 3, 5, 7, 11, 13, 17, 19, 23, 29])
)


@dataclass(frozen=True)
class Configuration:
    model: str
    completions: int
    completion_tokens: int
    prompt_tokens: int
    dtype: str = "auto"
    quantization: str = "none"
    lora: bool = True
    sft: bool = False
    optim: str = "adamw"
    beta: float = 0.0
    checkpointing: bool = False

    def describe(self) -> str:
        parts = [self.model, "SFT" if self.sft else "GRPO", "LoRA r 16" if self.lora else "every weight"]
        parts += [value for value in (self.dtype, self.quantization, self.optim) if value not in DEFAULTS]
        parts += ["checkpointing"] * self.checkpointing + [f"beta {self.beta}"] * (self.beta > 0)
        return ", ".join(parts)

    def settings(self, model: Path) -> dict[str, object]:
        """The experiment, by dotted key. What is left out is the planner's to choose."""
        phase: dict[str, object] = {"max_steps": 1, "optim": self.optim}
        if self.sft:
            # The stop token completes the length.
            phase |= {"prompts_per_step": self.completions, "completion": "y" * (self.completion_tokens - 1)}
        else:
            phase |= {"prompts_per_step": 1, "num_generations": self.completions, "beta": self.beta}
            phase |= dict.fromkeys(["min_completion_length", "max_completion_length"], self.completion_tokens)
        return {
            "model.name": str(model),
            "model.dtype": self.dtype,
            "model.quantization": self.quantization,
            **({"model.gradient_checkpointing": True} if self.checkpointing else {}),
            **({"lora.r": 16} if self.lora else {}),
            "tasks.all.type": "file",
            "tasks.all.path": "tasks.jsonl",
            "prompt.text": "x" * self.prompt_tokens,
            "reward.terms.digits.type": "expr",
            "reward.terms.digits.value": REWARD,
            **{f"{'sft' if self.sft else 'grpo'}.{key}": value for key, value in phase.items()},
        }


DEFAULTS = ("auto", "none", "adamw")
CONFIGURATIONS = {
    "135m-kl": Configuration("SmolLM2-135M", 8, 128, 256, dtype="f32", beta=0.04),
    "135m-long": Configuration("SmolLM2-135M", 2, 128, 1536, dtype="bf16", checkpointing=True),
    "135m-full": Configuration("SmolLM2-135M", 4, 64, 128, dtype="f32", lora=False, beta=0.04),
    "360m-full-sft": Configuration("SmolLM2-360M", 2, 64, 64, dtype="f32", lora=False, sft=True, optim="adamw_8bit"),
    "360m-int8": Configuration("SmolLM2-360M", 8, 64, 128, dtype="bf16", quantization="int8"),
    "0.5b-sft": Configuration("Qwen2.5-0.5B", 4, 128, 64, dtype="f32", sft=True),
    "0.5b-wide": Configuration("Qwen2.5-0.5B", 32, 16, 64, dtype="bf16"),
    "0.6b-nf4": Configuration("Qwen3-0.6B", 4, 48, 192, dtype="f32", quantization="nf4", checkpointing=True),
    "1b-bf16": Configuration("Llama-3.2-1B", 4, 16, 96, dtype="bf16", beta=0.04),
    "1.5b-int8": Configuration("Qwen2.5-1.5B", 2, 16, 64, dtype="f32", quantization="int8"),
    "1.5b-nf4": Configuration("Qwen2.5-1.5B", 4, 512, 512, quantization="nf4"),
    "qwen3.5": Configuration("Qwen3.5-0.8B", 8, 64, 256, dtype="bf16"),
    "qwen3.5-sft": Configuration(
        "Qwen3.5-0.8B", 4, 128, 128, dtype="f32", quantization="nf4", sft=True, checkpointing=True
    ),
    "gemma": Configuration("Gemma-3-1B", 4, 32, 640, dtype="bf16"),
    "granite": Configuration("Granite-3.3-2B", 4, 16, 128, dtype="bf16", quantization="int8"),
    "smollm3": Configuration("SmolLM3-3B", 4, 16, 128, dtype="bf16", quantization="nf4"),
    "phi": Configuration("Phi-4-mini", 4, 16, 128, dtype="bf16", quantization="nf4"),
    "mistral": Configuration("Mistral-7B", 2, 8, 64, dtype="bf16", quantization="nf4"),
    "7b-nf4": Configuration("Qwen2.5-7B", 2, 4, 16, quantization="nf4"),
}


def estimate_and_measure(runner: Path, configuration: Configuration, cache: Path) -> tuple[int, int, float]:
    """Returns the estimated bytes, the measured bytes and the run's seconds."""
    model = cache / configuration.model
    ensure_model(SHAPES[configuration.model], model)
    # Not the system's temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        experiment, run = Path(folder) / "memory.toml", Path(folder) / "run"
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in configuration.settings(model).items()]
        experiment.write_text("".join(lines))
        tasks = [json.dumps({"id": f"t{index}"}) + "\n" for index in range(configuration.completions)]
        experiment.with_name("tasks.jsonl").write_text("".join(tasks))
        plan = json.loads(execute([runner, "plan", experiment, "--json"]).stdout)
        _, peak_bytes, secs, _ = execute([runner, "run", experiment, "--out", run])
        [step] = training_metrics(run)
    prompts_and_completions = configuration.completions * (
        configuration.prompt_tokens + configuration.completion_tokens
    )
    if not step["grad_norm"] or step["num_tokens"] != prompts_and_completions:
        sys.exit(f"the step had no gradient, or other lengths than were asked for: {step}")
    return plan["estimate"]["peak_memory_bytes"], peak_bytes, secs


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "cache", type=lambda path: Path(path).resolve(), metavar="CACHE", help="a folder for the models"
    )
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, metavar="NAME", help=", ".join(CONFIGURATIONS))
    args = parser.parse_args()

    print_header("Name", "Training", "Tokens", "Estimate (MiB)", "Peak (MiB)", "Error", "Run (s)")
    for name in args.only or CONFIGURATIONS:
        chosen = CONFIGURATIONS[name]
        estimate, peak, secs = estimate_and_measure(args.runner, chosen, args.cache)
        tokens = f"{chosen.completions} of {chosen.completion_tokens} after {chosen.prompt_tokens}"
        error = f"{estimate / peak - 1:+.1%}"
        print_row(name, chosen.describe(), tokens, estimate // MIB, peak // MIB, error, f"{secs:.0f}")


if __name__ == "__main__":
    main()
