"""Episodes with tools have TRL's token ids and loss mask. Tiny models learn what to say by heart."""

import importlib.util
import json

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.utils import get_json_schema

import projects
from lab import Lab, overrides
from replay import load_base, read_rows
from test_conversations import install, source_of
from trainers import QUIET

TOOLS = '''\
import enum
from typing import Literal, Optional


class Unit(enum.Enum):
    METRE = "m"


def repeat(text: str, times: int = 2) -> str:
    """
    Repeats a <text>, où que ce soit.

    Args:
        text: What to repeat,
            as it is.
        times (int): How often.

    Returns:
        The copies.
    """
    if times < 0:
        raise ValueError("it's negative")
    return text * times


async def convert(
    sizes: list[float], unit: Unit, mode: Literal["a", 1], pair: tuple[int, str], way: str,
    names: Optional[dict[str, int]] = None, either: int | str = 0,
):
    """Converts sizes.

    Args:
        sizes: Some.
        unit: Theirs.
        mode: One.
        pair: Two.
        way: Which (choices: ["up", "down"])
        names: Any.
        either: Both.
    """
    return {"sizes": sizes}
'''
QUESTION = [{"role": "user", "content": "Say it twice."}]
VOCABULARY = 1024
ENDS = {"qwen": "<|im_end|>", "llam": "<|eot_id|>"}


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def bare(name, **arguments):
    return json.dumps({"name": name, "parameters": arguments})


XML = "<tool_call>\n<function=repeat>\n<parameter=text>\na b\n</parameter>\n<parameter=times>\n3\n</parameter>\n"
SCRIPTS = {
    "qwen2_5": [tagged("repeat", text='  "é"\n') + "\n" + tagged("absent"), tagged("repeat", text="a", times=-1)],
    "qwen3": [tagged("repeat", text="b")],
    "qwen3_5_nothink": [XML + "</function>\n</tool_call>"],
    "llama3_1": [bare("repeat", text='  "é"\n'), bare("repeat", text="a", times=-1)],
    "llama3_2": [bare("repeat", text="b", times=3)],
}


def prepare(folder, template, texts):
    lab = Lab(folder, vocab_size=VOCABULARY, num_hidden_layers=2, max_position_embeddings=4096)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    core.train_from_iterator([source_of(template), *texts * 3], trainers.BpeTrainer(vocab_size=960, **options))
    return lab, install(lab, core, source_of(template), eos_token=ENDS[template[:4]])


def teach(lab, tokenizer, ids, mask):
    """The model learns to write the tokens in the mask, given the others."""
    model = load_base(lab.model)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    labels = torch.tensor([[token if own else -100 for token, own in zip(ids, mask, strict=True)]])
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(400):
        output = model(input_ids=torch.tensor([ids]), labels=labels)
        if (
            torch.equal(output.logits.argmax(-1)[:, :-1][labels[:, 1:] >= 0], labels[labels >= 0])
            and output.loss < 0.05
        ):
            break
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(lab.model)
    return model


def trl_trainer(lab, model, tokenizer, tools):
    options = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1000, "top_k": 1}
    config = trl.GRPOConfig(**QUIET, **options, output_dir=str(lab.folder / "trl"), max_tool_calling_iterations=3)
    dataset = Dataset.from_list([{"prompt": QUESTION}])
    return trl.GRPOTrainer(model, lambda **_: [0, 0], config, dataset, processing_class=tokenizer, tools=tools)


def episode_of(run):
    """The first episode, its token ids and its loss mask."""
    episode = read_rows(run / "episodes.jsonl", "grpo")[0]
    last = episode["turns"][-1]
    ids = last["prompt_ids"] + last["completion_ids"]
    mask = [0] * len(ids)
    for turn in episode["turns"]:
        start, own = len(turn["prompt_ids"]), turn["completion_ids"]
        assert ids[start : start + len(own)] == own
        mask[start : start + len(own)] = [1] * len(own)
    return episode, ids, mask


GREEDY = {"grpo.max_steps": 1, "grpo.prompts_per_step": 1, "grpo.num_generations": 2, "grpo.top_k": 1}
GREEDY |= {"grpo.max_completion_length": 200, "log.token_ids": True}


@pytest.mark.parametrize("template", SCRIPTS)
def test_token_ids_and_loss_mask_are_trls(tmp_path, template):
    (tmp_path / "tools.py").write_text(TOOLS)
    spec = importlib.util.spec_from_file_location("tools", tmp_path / "tools.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    tools, replies = [module.repeat, module.convert], [*SCRIPTS[template], "Done."]
    lab, tokenizer = prepare(tmp_path, template, [*replies, *(json.dumps(get_json_schema(tool)) for tool in tools)])

    # TRL plays the script once, so that the model can learn it in its context.
    script = iter(tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False) for reply in replies)
    trainer = trl_trainer(lab, load_base(lab.model), tokenizer, tools)
    trainer._generate_single_turn = lambda *_, **__: ([next(script)], None, None)
    trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"repeat": module.repeat}], [{"convert": module.convert}]
    [prompt], [completion], [their_mask], *_ = trainer._generate([list(QUESTION)])
    theirs, their_mask = prompt + completion, [0] * len(prompt) + their_mask
    teach(lab, tokenizer, theirs, their_mask)

    settings = {"prompt.system": None, "model.adapter": None, "prompt.user": QUESTION[0]["content"], **GREEDY}
    functions = [f"{tmp_path}/tools.py:{tool.__name__}" for tool in tools]
    episode, ids, mask = episode_of(lab.train({**settings, "tools.functions": functions, "grpo.max_turns": 4}))
    assert (tokenizer.decode(ids), ids, mask) == (tokenizer.decode(theirs), theirs, their_mask)
    assert [turn.get("calls_tools", False) for turn in episode["turns"]] == [True] * (len(replies) - 1) + [False]
    assert episode["reward"] == len("Done.") % 5


def test_builtin_tools_share_a_workspace_and_survive_bad_calls(tmp_path):
    projects.write(tmp_path / "shapes", projects.FILES)
    source = "src/shapes/core.py"
    task = {"id": "a", "path": source, "function": "double", "buggy_code": "def double(value):\n    return value + 2"}
    task["failing_tests"] = ["tests/test_core.py::test_double"]
    first = [tagged("search", text="return value "), tagged("read", path=source, line=14), tagged("run_tests")]
    first += ['<tool_call>\n{"name": "read",}\n</tool_call>', tagged("read", path="../secret.json")]
    first += [tagged("read", file=source), tagged("edit", path=source, old="value + 2", new="value * 2")]
    replies = ["\n".join(first), tagged("run_tests"), "Done."]
    lab, tokenizer = prepare(tmp_path / "lab", "qwen2_5", replies)
    (lab.folder / "tasks.jsonl").write_text(json.dumps(task))
    settings = {"prompt.system": None, "model.adapter": None, "prompt.user": "Fix it.", **GREEDY, "grpo.max_turns": 3}
    settings |= {"env.type": "repository", "env.path": str(tmp_path / "shapes"), "answer.type": "edits"}
    settings |= {"tools.builtin": ["read", "search", "edit", "run_tests"], "tools.max_result_chars": 150}
    settings |= {"reward.terms.size.value": "outcome.pass_rate", "grpo.max_completion_length": 400}

    # Each round adds one reply, since the results that come before it are only known from a run.
    ids, mask = episode_of(lab.train({**settings, "grpo.max_completion_length": 1}))[0]["turns"][0]["prompt_ids"], []
    for count, reply in enumerate(replies, 1):
        own = tokenizer.encode(reply + tokenizer.eos_token, add_special_tokens=False)
        mask = [*mask, *[0] * (len(ids) - len(mask)), *[1] * len(own)]
        teach(lab, tokenizer, ids + own, mask)
        episode, _, _ = episode_of(run := lab.train(settings))
        ids = episode["turns"][min(count, 2)]["prompt_ids"]

    seen = episode["turns"][0]["feedback"]
    for result in [
        f"{source}:15:    return value + 2\n",
        f"{source}, lines 14 to 39 of 39:\ndef double(value):\n    return value + 2\n",
        "1 of 2 tests pass.\ntests/test_core.py::test_double: `assert core.double(4) == 8` failed",
        "{'error': 'the call is not valid JSON",
        "there is no text file ../secret.json",
        "read has no argument `file`",
        f"Edited {source}.",
    ]:
        assert result in seen
    assert (episode["solved"], episode["reward"], episode["turns"][2]["completion"]) == (True, 1, "Done.")
    assert all(row["solved"] for row in projects.lines(projects.run(tmp_path, "score", run)[0]))

    refusals = [({"grpo.max_turns": 1}, "no turn for calling a tool"), ({"env": None}, "of type `repository`")]
    for change, message in refusals:
        flags = overrides({key: value for key, value in {**settings, **change}.items() if key[:4] != "env."})
        flags += overrides({key: value for key, value in settings.items() if key[:4] == "env." and "env" not in change})
        assert message in projects.run(tmp_path, "plan", lab.experiment, *flags, status=2)[1]
