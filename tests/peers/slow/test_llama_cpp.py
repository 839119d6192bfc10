"""llama.cpp and Ollama run an export of SmolLM2 and give our greedy answers, ending where we do.

It needs `llama-server`, `ollama` and llama.cpp's `convert_hf_to_gguf.py` on the PATH, the converter's requirements, and
the model in the hub's cache.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from projects import BINARY, lines, run

QUICKSTART = Path(__file__).parents[3] / "experiments/quickstart.toml"
BRIEF = ["--unset=grpo", "--unset=tasks.extra", "--set=sft.max_steps=10", "--set=sft.prompts_per_step=2"]
BRIEF += ["--set=eval.suites.holdout.limit=1", "--set=eval.suites.holdout.max_completion_length=64"]
BRIEF += ["--set=check.before_run=off", "--set=model.dtype=f32"]
SYSTEM = {"role": "system", "content": "Fix the bug."}
pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The export's folder, and conversations that end with our reply."""
    folder = tmp_path_factory.mktemp("gguf")
    run(folder, "run", QUICKSTART, "--out", "run", *BRIEF)
    run(folder, "export", "run", "--gguf")
    tasks = lines((QUICKSTART.parent / "data/quickstart.jsonl").read_text())[:12:2]
    (folder / "new.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    answers = lines(run(folder, "generate", "run", "--tasks", "new.jsonl", "--max-completion-length=64")[0])
    assert not any(answer["truncated"] for answer in answers)
    chats = [
        [f"{task['buggy_code']}\n\n{task['description']}", answer["completion"]]
        for task, answer in zip(tasks, answers, strict=True)
    ]
    typed = f'"""\n{chats[0][0]}\n"""\n"""\n{chats[1][0]}\n"""\n'
    talk = subprocess.run([BINARY, "chat", "run"], cwd=folder, input=typed, capture_output=True, text=True, check=True)
    assert talk.stdout.startswith(chats[0][1] + "\n")
    chats.append([*chats[0], chats[1][0], talk.stdout[len(chats[0][1]) + 1 : -1]])
    roles = ["user", "assistant"] * 2
    return folder / "run/gguf", [[{"role": roles[n], "content": text} for n, text in enumerate(chat)] for chat in chats]


def ask(port, route, body=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", body and json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=600) as reply:
        return json.load(reply)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, route, **options):
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError):
                ask(port, route)
                break
            time.sleep(0.2)
        yield
    finally:
        server.terminate()
        server.wait()


def test_llama_cpp(exported):
    (folder, chats), port = exported, free_port()
    command = ["llama-server", "-m", folder / "model.gguf", "--port", str(port), "-c", "1024", "-t", "1"]
    with serving(command, port, "/health"):
        for *messages, ours in chats:
            body = {"messages": [SYSTEM, *messages], "temperature": 0, "max_tokens": 64}
            [choice] = ask(port, "/v1/chat/completions", body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (ours["content"], "stop")


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on the PATH")
def test_ollama(exported, tmp_path):
    (folder, chats), port = exported, free_port()
    environment = {**os.environ, "HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving(["ollama", "serve"], port, "/api/version", env=environment):
        subprocess.run(["ollama", "create", "ours"], cwd=folder, env=environment, check=True, capture_output=True)
        for index, (*messages, ours) in enumerate(chats):
            # The run's system message is the default.
            body = {"model": "ours", "messages": [SYSTEM] * (index % 2) + messages, "stream": False}
            reply = ask(port, "/api/chat", {**body, "options": {"temperature": 0, "num_predict": 64, "num_thread": 1}})
            assert (reply["message"]["content"], reply["done_reason"]) == (ours["content"], "stop")
