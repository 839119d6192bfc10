"""`runner export --gguf` without llama.cpp. `slow/test_llama_cpp.py` runs the real one, and Ollama."""

from lab import Lab
from projects import run

CONVERTER = """\
import pathlib, sys, transformers
model, _, file, _, kind = sys.argv[1:]
pathlib.Path(file).write_text(f"{transformers.AutoConfig.from_pretrained(model).model_type} {kind}")
"""


def test_the_converter_gets_the_merged_model_and_a_failure_leaves_nothing(tmp_path):
    trained = Lab(tmp_path).train({"grpo.max_steps": 1, "prompt.system": 'Say "hi".'})
    export = ["export", trained, "--gguf", "--llama-cpp", "."]
    assert "convert_hf_to_gguf.py was not found" in run(tmp_path, *export, status=2)[1]
    (tmp_path / "convert_hf_to_gguf.py").write_text("import absent_package")
    before = set(trained.iterdir())
    assert "No module named 'absent_package'" in run(tmp_path, *export, status=1)[1]
    assert set(trained.iterdir()) == before

    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    run(tmp_path, *export, "--dtype=bf16")
    assert sorted(path.name for path in (trained / "gguf").iterdir()) == ["Modelfile", "model.gguf"]
    assert (trained / "gguf/model.gguf").read_text() == "llama bf16"
    modelfile = (trained / "gguf/Modelfile").read_text()
    assert 'PARAMETER stop "<|im_end|>"' in modelfile
    assert r'{{ else }}{{ "<|im_start|>system\x0aSay \x22hi\x22.<|im_end|>\x0a<|im_start|>user\x0a" }}' in modelfile
