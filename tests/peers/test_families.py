"""Each family's adapters and exports in PEFT and transformers, and checkpoints that also hold a vision tower."""

import json
import subprocess

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from lab import BINARY, Lab, assert_same_logprobs, overrides, runner
from replay import ARCHITECTURES, load_base, load_policy
from trainers import sft_settings

NEW_ADAPTER = {"model.adapter": None, "lora.r": 4, "grpo.learning_rate": 2e-2}
VISION = {
    "gemma3": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 4,
        "vision_config": {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 7,
            "vision_use_head": False,
        },
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "vision_config": {
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
            "num_position_embeddings": 16,
        },
    },
}


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch != "llama3"])
def test_adapter_and_merged_export(tmp_path, arch):
    lab = Lab(tmp_path, arch)
    run = lab.train({**NEW_ADAPTER, **sft_settings({}), "grpo.max_steps": 2, "model.quantization": "int8"})
    assert json.loads((run / "summary.json").read_text())["warnings"] == []
    runner("export", run, "--merge")
    assert_same_logprobs(load_base(run / "merged"), lab.evaluate({}, run))
    in_floats = lab.evaluate({"model.adapter": str(run / "final")})
    assert_same_logprobs(load_policy(load_base(lab.model), run / "final"), in_floats)


def with_vision_tower(lab, arch):
    """Saves the lab's kind of text model inside a multimodal one."""
    text_config = json.loads((lab.model / "config.json").read_text())
    del text_config["architectures"]
    config = AutoConfig.for_model(**json.loads(json.dumps(VISION[arch])), text_config=text_config)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(load_base(lab.model).model.state_dict())
    folder = lab.save(model, "multimodal")
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def load_whole(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_keeps_the_rest(original, saved):
    before, after = (load_file(folder / "model.safetensors") for folder in (original, saved))
    rest = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert before.keys() == after.keys() and len(rest) > 10
    assert all(torch.equal(before[name], after[name]) for name in rest)
    assert (saved / "preprocessor_config.json").exists()


@pytest.mark.parametrize("arch", VISION)
def test_adapter_beside_a_vision_tower(tmp_path, arch):
    lab = Lab(tmp_path, arch)
    folder = with_vision_tower(lab, arch)
    if arch == "qwen3_5":
        tensors = load_file(folder / "model.safetensors")
        save_file({**tensors, "mtp.fc.weight": torch.ones(4, 4)}, folder / "model.safetensors", {"format": "pt"})
    run = lab.train({**NEW_ADAPTER, "model.name": str(folder)})
    episodes = lab.evaluate({}, run)
    assert_same_logprobs(load_policy(load_whole(folder), run / "final"), episodes)
    if arch == "qwen3_5":
        with pytest.raises(ValueError, match="not found in the base model"):
            load_policy(load_base(folder), run / "final")
    runner("export", run, "--merge")
    for model in (load_whole(run / "merged"), load_base(run / "merged")):
        assert_same_logprobs(model, episodes)
    assert_keeps_the_rest(folder, run / "merged")


@pytest.mark.parametrize("arch", VISION)
def test_every_weight_beside_a_vision_tower(tmp_path, arch):
    lab = Lab(tmp_path, arch)
    folder = with_vision_tower(lab, arch)
    run = lab.train({"model.name": str(folder), "model.adapter": None, "grpo.max_steps": 2})
    runner("resume", run, "--set=grpo.max_steps=3")
    assert_same_logprobs(load_whole(run / "final"), lab.evaluate({}, run))
    assert_keeps_the_rest(folder, run / "final")


@pytest.mark.parametrize("arch", VISION)
def test_4_bit_checkpoint_with_a_vision_tower(tmp_path, arch):
    lab, config = Lab(tmp_path, arch), BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForImageTextToText.from_pretrained(
        with_vision_tower(lab, arch), quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    run = lab.train({**NEW_ADAPTER, "model.name": str(lab.save(model, "nf4")), "model.quantization": None})
    runner("export", run, "--merge")
    assert_same_logprobs(load_whole(run / "merged"), lab.evaluate({}, run))


@pytest.mark.parametrize("arch", VISION)
def test_pefts_adapter_on_all_of_a_multimodal_model(tmp_path, arch):
    lab = Lab(tmp_path, arch)
    folder = with_vision_tower(lab, arch)
    policy = get_peft_model(load_whole(folder), LoraConfig(r=4, target_modules="all-linear"))
    halves = {name: weight for name, weight in policy.named_parameters() if "lora_B" in name}
    for name in filter(lambda name: "language_model" in name, halves):
        halves[name].data.normal_(std=0.05)
    policy.save_pretrained(tmp_path / "on_text")
    settings = {"model.name": str(folder), "model.adapter": str(tmp_path / "on_text")}
    assert_same_logprobs(policy, lab.evaluate(settings))

    for weight in halves.values():
        weight.data.normal_(std=0.05)
    policy.save_pretrained(tmp_path / "on_text")
    done = subprocess.run([BINARY, "plan", lab.experiment, *overrides(settings)], capture_output=True, text=True)
    assert done.returncode == 2 and "adapts the vision tower" in done.stderr


def test_gemmas_first_spelling_of_its_config(tmp_path):
    """Its published configs have no `layer_types` or `rope_parameters`, and leave defaults out."""
    lab = Lab(tmp_path, "gemma3")
    config = json.loads((lab.model / "config.json").read_text())
    for field in ("layer_types", "rope_parameters", "hidden_activation", "tie_word_embeddings", "rms_norm_eps"):
        del config[field]
    config |= {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 2000.0}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    (lab.model / "config.json").write_text(json.dumps(config))
    assert_same_logprobs(load_base(lab.model), lab.evaluate_checkpoint(lab.model))
