"""Writes a model of a real shape with random bf16 weights, at the speed of the disk. transformers names the tensors.

python random_model.py Qwen3.5-0.8B FOLDER
"""

import itertools
import json
import math
import random
import string
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Tensors = dict[str, tuple[int, ...]]

SHARD_BYTES = 4 << 30
# A prime, so that no two rows of a matrix start at the same place in the block.
BLOCK_VALUES = 1_000_003
BF16_ONE = b"\x80\x3f"
END_TOKEN = "<|endoftext|>"

SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]


def shape(model_type: str, *sizes: int, **fields: object) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(SIZES, sizes, strict=True)), "tie_word_embeddings": True, **fields}


SHAPES = {
    "SmolLM2-135M": shape("llama", 49152, 576, 1536, 30, 9, 3),
    "SmolLM2-360M": shape("llama", 49152, 960, 2560, 32, 15, 5),
    "SmolLM3-3B": shape("smollm3", 128256, 2048, 11008, 36, 16, 4),
    "Llama-3.2-1B": shape("llama", 128256, 2048, 8192, 16, 32, 8),
    "Qwen2.5-0.5B": shape("qwen2", 151936, 896, 4864, 24, 14, 2),
    "Qwen2.5-1.5B": shape("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-7B": shape("qwen2", 152064, 3584, 18944, 28, 28, 4, tie_word_embeddings=False),
    "Qwen3-0.6B": shape("qwen3", 151936, 1024, 3072, 28, 16, 8),
    "Qwen3.5-0.8B": shape("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, linear_num_value_heads=16),
    "Gemma-3-1B": shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, sliding_window=512),
    "Granite-3.3-2B": shape(
        "granite", 49159, 2048, 8192, 40, 32, 8, residual_multiplier=0.22, attention_multiplier=1 / 64
    ),
    "Phi-4-mini": shape("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75),
    "Mistral-7B": shape("mistral", 32768, 4096, 14336, 32, 32, 8, tie_word_embeddings=False),
}


def ensure_model(fields: dict[str, Any], folder: Path, python: str = sys.executable) -> None:
    """In a process of its own, since a child's peak memory starts at its parent's. `python` needs transformers."""
    if not (folder / "config.json").exists():
        subprocess.run([python, __file__, json.dumps(fields), folder], check=True)


def write_model(fields: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    end = fields["vocab_size"] - 1
    config = AutoConfig.for_model(**fields, max_position_embeddings=8192, eos_token_id=end, pad_token_id=end)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    write_weights({name: tuple(weight.shape) for name, weight in model.named_parameters()}, folder)
    write_tokenizer(config.vocab_size, folder)
    config.architectures = [type(model).__name__]
    # Written last, so that it marks a complete folder.
    config.save_pretrained(folder)


def byte_count(size: tuple[int, ...]) -> int:
    return 2 * math.prod(size)


def write_weights(tensors: Tensors, folder: Path) -> None:
    draw, block = random.Random(0), bytearray()
    for _ in range(BLOCK_VALUES):
        block += struct.pack("<f", draw.gauss(0, 0.02))[2:]
    shards: list[Tensors] = [{}]
    for name, size in tensors.items():
        if sum(map(byte_count, [*shards[-1].values(), size])) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = size
    files = ["model.safetensors"]
    if len(shards) > 1:
        files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for file, shard in zip(files, shards, strict=True):
        with (folder / file).open("wb") as out:
            out.write(safetensors_header(shard))
            for name, size in shard.items():
                is_norm = name.endswith("norm.weight")
                start = 2 * draw.randrange(BLOCK_VALUES)
                out.writelines([BF16_ONE * size[0]] if is_norm else tiled(memoryview(block), start, byte_count(size)))


def safetensors_header(tensors: Tensors) -> bytes:
    offsets = itertools.pairwise(itertools.accumulate(map(byte_count, tensors.values()), initial=0))
    entries = {
        name: {"dtype": "BF16", "shape": size, "data_offsets": span}
        for (name, size), span in zip(tensors.items(), offsets, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


def tiled(block: memoryview, start: int, length: int) -> Iterator[memoryview]:
    while length:
        piece = block[start : start + length]
        yield piece
        start, length = 0, length - len(piece)


def write_tokenizer(vocab_size: int, folder: Path) -> None:
    """A byte-level BPE with as many tokens and merges as a real one. Only digits merge: any other byte is one token."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    numbers = ("".join(digits) for n in itertools.count(2) for digits in itertools.product(string.digits, repeat=n))
    filler = list(itertools.islice(numbers, vocab_size - len(alphabet) - 1))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocab_size - 1, "content": END_TOKEN, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(alphabet + filler)},
            "merges": [f"{token[:-1]} {token[-1]}" for token in filler],
        },
    }
    with (folder / "tokenizer.json").open("w") as out:
        json.dump(tokenizer, out, indent=2)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END_TOKEN, "pad_token": END_TOKEN}))


if __name__ == "__main__":
    write_model(SHAPES.get(sys.argv[1]) or json.loads(sys.argv[1]), Path(sys.argv[2]))
