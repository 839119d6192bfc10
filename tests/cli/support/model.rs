//! Writes tiny random models with a byte-level tokenizer.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const END_OF_TEXT: u64 = 256;
pub const START_OF_TURN: u64 = 257;
pub const END_OF_TURN: u64 = 258;
const CHAT_TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                             {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A two-layer Llama, with `changes` made to its config.
pub fn write(folder: &Path, changes: Value) {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 259, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0, "tie_word_embeddings": true, "torch_dtype": "bfloat16",
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::create_dir_all(folder).unwrap();
    candle_core::safetensors::save(&weights(&config).into_iter().collect(), folder.join("model.safetensors")).unwrap();
    // Many stop tokens give completions of uneven length.
    let generation = json!({"eos_token_id": Vec::from_iter(100..116)});
    let tokenizer_config = json!({"eos_token": "<|endoftext|>", "chat_template": CHAT_TEMPLATE});
    for (name, value) in [
        ("config", config),
        ("generation_config", generation),
        ("tokenizer_config", tokenizer_config),
        ("tokenizer", tokenizer()),
    ] {
        std::fs::write(folder.join(format!("{name}.json")), value.to_string()).unwrap();
    }
}

pub fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let size = |name: &str| config[name].as_u64().unwrap() as usize;
    let (vocab, hidden, wide) = (size("vocab_size"), size("hidden_size"), size("intermediate_size"));
    let head = hidden / size("num_attention_heads");
    let kv = head * size("num_key_value_heads");
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![vocab, hidden]),
        ("model.norm.weight".to_owned(), vec![hidden]),
    ];
    if config["tie_word_embeddings"] == false {
        shapes.push(("lm_head.weight".to_owned(), vec![vocab, hidden]));
    }
    for layer in 0..size("num_hidden_layers") {
        let mut add =
            |name: &str, shape: &[usize]| shapes.push((format!("model.layers.{layer}.{name}"), shape.to_vec()));
        for (name, outputs) in [("q", hidden), ("k", kv), ("v", kv), ("o", hidden)] {
            add(&format!("self_attn.{name}_proj.weight"), &[outputs, hidden]);
            if config["model_type"] == "qwen2" && name != "o" {
                add(&format!("self_attn.{name}_proj.bias"), &[outputs]);
            }
            if config["model_type"] == "qwen3" && ["q", "k"].contains(&name) {
                add(&format!("self_attn.{name}_norm.weight"), &[head]);
            }
        }
        add("mlp.gate_proj.weight", &[wide, hidden]);
        add("mlp.up_proj.weight", &[wide, hidden]);
        add("mlp.down_proj.weight", &[hidden, wide]);
        add("input_layernorm.weight", &[hidden]);
        add("post_attention_layernorm.weight", &[hidden]);
    }
    shapes
}

fn weights(config: &Value) -> BTreeMap<String, Tensor> {
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let mut bytes = vec![0; shape.iter().product()];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
        let centre = f32::from(name.contains("norm"));
        let values = bytes.iter().map(|&byte| centre + (f32::from(byte) - 127.5) / 800.0).collect();
        (name, Tensor::from_vec(values, shape, &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap())
    };
    shapes(config).into_iter().map(tensor).collect()
}

fn tokenizer() -> Value {
    let mut alphabet: Vec<char> = ByteLevel::alphabet().into_iter().collect();
    alphabet.sort_unstable();
    let vocab: BTreeMap<char, usize> = alphabet.into_iter().zip(0..).collect();
    let special = [(END_OF_TEXT, "<|endoftext|>"), (START_OF_TURN, "<|im_start|>"), (END_OF_TURN, "<|im_end|>")].map(|(id, content)| {
        json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({"version": "1.0", "added_tokens": special, "pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": vocab, "merges": []}})
}
