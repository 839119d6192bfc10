"""Data sets in TRL's forms give TRL's prompt ids and SFT loss masks, on its own copies of real chat templates."""

import json
import re
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lab import Lab, in_table
from replay import load_base, read_rows
from trainers import QUIET

VOCABULARY = 640
PLAIN = ["qwen2_5", "qwen3_instruct_2507", "llama3", "llama3_1", "llama3_2", "gemma", "gemma3"]
PLAIN += ["phi3", "phi3_5", "phi4", "phi4_mini"]
THINKING = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "deepseek_r1_distill", "phi4_mini_reasoning"]
WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "llama3_2"]
TEMPLATES = [(name, None) for name in PLAIN] + [(name, thinks) for name in THINKING for thinks in (True, False)]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string", "description": "Où?"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a <file>.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "read", "arguments": {"path": "é.py"}}}
CORPUS = ["Fix the bug in the function\n\n", "assistant user system model think\n\n    return the value.\n"] * 4


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def dialogues(name, thinks):
    reply = ("<think>\nThe sign is wrong.\n</think>\n\n" if thinks else "") + "def f(x):\n    return -x"
    question = say("user", "Fix the número: f(x) = x\n")
    found = [
        [question, say("assistant", reply)],
        [question, say("assistant", "Which bug?"), say("user", " The sign."), say("assistant", reply)],
    ]
    if name != "gemma":
        found.append([say("system", "Be brief."), question, say("assistant", reply)])
    rows = [{"messages": messages, "tools": "[]"} for messages in found]
    if name in WITH_TOOLS:
        calling = [question, say("assistant", "", tool_calls=[CALL]), say("tool", "x = 1"), say("assistant", reply)]
        rows.append({"messages": calling, "tools": json.dumps(TOOLS)})
    return rows


def source_of(name):
    return (Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").read_text(encoding="utf-8")


def byte_level():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=330, **options))
    return core


def sentencepiece():
    """As Llama 2's `tokenizer.json` has it, with a normalizer that puts a space before every piece of text."""
    core = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>", fuse_unk=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=340, special_tokens=first, show_progress=False))
    described = json.loads(core.to_str())
    core = Tokenizer.from_str(json.dumps({**described, "pre_tokenizer": None, "added_tokens": []}))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core


def install(lab, core, source, **config):
    """Every tag in the template becomes a token. Returns the tokenizer as transformers loads it."""
    tags = sorted(set(re.findall(r"<[|\uff5c/\w▁]+>", source)))
    is_ordinary = re.compile(r"</?(think|tool\w*|function|parameter)>").fullmatch
    core.add_special_tokens(["<s>", "</s>", *(tag for tag in tags if not is_ordinary(tag))])
    core.add_tokens([tag for tag in tags if is_ordinary(tag)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **named).save_pretrained(lab.model)
    path = lab.model / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))
    return AutoTokenizer.from_pretrained(lab.model)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    shape = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    return Lab(tmp_path_factory.mktemp("conversations"), **shape)


def train(lab, rows, settings):
    (lab.folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lab.train({"prompt": None, "grpo": None, "model.adapter": None, "lora.r": 1, **settings})


@torch.no_grad()
def assert_same_sft(lab, tokenizer, rows, **options):
    """One row a step, and nothing is learned. A loss then agrees only if the tokens and the loss mask do."""
    table = {"prompts_per_step": 1, "max_steps": len(rows), "learning_rate": 0, "shuffle_dataset": False, **options}
    run = train(lab, rows, in_table("sft", table))
    config = trl.SFTConfig(**QUIET, **options, output_dir=str(run.with_name("trl")), max_length=None)
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    trainer = trl.SFTTrainer(load_base(lab.model), config, train_dataset=dataset, processing_class=tokenizer)
    model = load_base(lab.model)
    for ours, row in zip(read_rows(run / "metrics.jsonl", "sft"), trainer.train_dataset, strict=True):
        loss = model(input_ids=torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        taught = tokenizer.decode([label for label in row["labels"] if label >= 0])
        assert ours["loss"] == pytest.approx(float(loss), abs=2e-5), (tokenizer.decode(row["input_ids"]), taught)


def assert_same_prompts(lab, tokenizer, rows):
    grpo = {"max_steps": 1, "prompts_per_step": len(rows), "num_generations": 2, "max_completion_length": 1}
    run = train(lab, rows, in_table("grpo", {**grpo, "shuffle_dataset": False}))
    for episode, row in zip(read_rows(run / "episodes.jsonl", "grpo")[::2], rows, strict=True):
        options = {"tools": json.loads(row["tools"]) or None, **row.get("chat_template_kwargs", {})}
        ids = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False, **options)
        ours = episode["turns"][0]["prompt_ids"]
        assert (tokenizer.decode(ours), ours) == (tokenizer.decode(ids), ids)


def apart(rows):
    """The prompt-completion form of the `messages` form."""
    cut = [{**row, "prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    return [{name: value for name, value in row.items() if name != "messages"} for row in cut]


@pytest.mark.parametrize(("name", "thinks"), TEMPLATES)
def test_chat_template(lab, name, thinks):
    tokenizer, rows = install(lab, byte_level(), source_of(name)), dialogues(name, thinks)
    if thinks is not None:
        rows = [{**row, "chat_template_kwargs": {"enable_thinking": thinks}} for row in rows]
    assert_same_prompts(lab, tokenizer, apart(rows))
    assert_same_sft(lab, tokenizer, apart(rows))
    assert_same_sft(lab, tokenizer, rows)
    assert_same_sft(lab, tokenizer, rows, assistant_only_loss=True)


def test_other_forms_of_a_data_set(lab):
    tokenizer, rows = install(lab, byte_level(), source_of("qwen2_5")), dialogues("qwen2_5", False)
    assert_same_sft(lab, tokenizer, apart(rows), completion_only_loss=False)
    assert_same_sft(lab, tokenizer, apart(rows), assistant_only_loss=True)
    assert_same_sft(lab, tokenizer, [{"text": "Fix the bug."}, {"text": "It has ended.</s>"}])
    assert_same_sft(lab, tokenizer, [{"prompt": "Fix th", "completion": "e bug"}, {"prompt": "a", "completion": " b"}])


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("name", ["phi3", "gemma3", "mistral"])
def test_sentencepiece(lab, name, legacy):
    tokenizer = install(lab, sentencepiece(), source_of(name), tokenizer_class="LlamaTokenizer", legacy=legacy)
    rows = dialogues("gemma", False)
    assert_same_prompts(lab, tokenizer, apart(rows))
    assert_same_sft(lab, tokenizer, apart(rows))
    assert_same_sft(lab, tokenizer, [{"prompt": "Fix the", "completion": " bug"}, {"prompt": " a", "completion": "é"}])
