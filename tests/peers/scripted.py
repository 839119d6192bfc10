"""A model that says what a test wants said. Each text is one token, and the next token follows from the last alone."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
WIDTH = 32


def write_model(folder: Path, replies: dict[str, list[str]]) -> None:
    """After a key of `replies` it gives the first of its texts, or when it samples any of them, and then stops."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    texts = dict.fromkeys([*replies, *(text for some in replies.values() for text in some)])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])

    size = tokenizer.get_vocab_size()
    states = torch.zeros(size, dtype=torch.long)
    head = torch.zeros(size, WIDTH)
    head[tokenizer.token_to_id(END), 0] = 10
    for state, (cue, answers) in enumerate(replies.items(), 1):
        states[tokenizer.token_to_id(cue)] = state
        for place, answer in enumerate(dict.fromkeys(answers)):
            head[tokenizer.token_to_id(answer), state] = 10 - 0.001 * place
    weights = {"model.embed_tokens.weight": torch.eye(WIDTH)[states], "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        weights[f"model.{name}.weight"] = torch.ones(WIDTH)
    for name in [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj.weight"] = torch.zeros(WIDTH, WIDTH)

    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {
        "max_position_embeddings": 8192,
        "eos_token_id": tokenizer.token_to_id(END),
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
