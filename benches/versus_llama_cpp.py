#!/usr/bin/env python3
"""Compare decoding 16 rows with llama.cpp, back to back, on SmolLM2-135M's bf16 weights.

Both decode 64 tokens a row after 256 of prompt. `runner` also applies an adapter, samples, takes log-probs and keeps
its activations; `llama-batched-bench` only computes logits. `runner` runs on the benchmark's own completions, which are
much alike, and on ones that all differ, as llama.cpp's rows do. It needs tests/peers/requirements.txt, `gguf` from
PyPI, and on the path a llama.cpp built for this CPU. conda-forge's has no AVX code, so it is no fair peer.
"""

import json
import os
import tempfile
from pathlib import Path

from measure import ALL_DISTINCT, MODEL, argument_parser, execute, print_header, print_row, run_bench, spread, typical

ROWS, PROMPT_TOKENS, NEW_TOKENS = 16, 256, 64


def write_gguf(path: Path) -> None:
    """Fit for timing only: it has no vocabulary, and its rotary pairs are in transformers' order."""
    import gguf
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    shape = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(shape["vocab_size"])
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        theirs = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(theirs, tensor.float().numpy())
        else:
            writer.add_tensor(theirs, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_rate(model: Path, flash_attention: str) -> float:
    work = f"-npp {PROMPT_TOKENS} -ntg {NEW_TOKENS} -npl {ROWS} -pps -kvu -c 2048 -fa {flash_attention}"
    threads = f"-t {len(os.sched_getaffinity(0))} --output-format jsonl"
    printed = execute(["llama-batched-bench", "-m", model, *work.split(), *threads.split()]).stdout
    return float(next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))["speed_tg"])


def main() -> None:
    args = argument_parser(__doc__, repeats=3).parse_args()
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        write_gguf(model)
        for _ in range(args.repeats):
            runs = [run_bench(args.runner, "grpo.max_steps=3", *settings)[0] for settings in ([], [ALL_DISTINCT])]
            alike, distinct = (ROWS * NEW_TOKENS / typical(steps, "time/decode") for steps in runs)
            theirs = max(their_rate(model, choice) for choice in ("on", "off"))
            rounds.append((theirs, alike, alike / theirs, distinct, distinct / theirs))
    print_header("llama.cpp (tokens/s)", "runner (tokens/s)", "Ratio", "All distinct (tokens/s)", "Ratio")
    print_row(*(spread(column) for column in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
