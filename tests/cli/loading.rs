use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use candle_transformers::models::{llama, qwen2, qwen3};
use serde_json::{Value, json};

use crate::support::Project;

const LLAMA3_ROPE: &str = r#"{"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}"#;

/// The first turn that the model samples, with its token ids.
fn sample(project: &Project, run: &str) -> Value {
    project
        .runner(&format!(
            "run a.toml --out {run} --set grpo.max_steps=1 --set grpo.min_completion_length=12 --set log.token_ids=true"
        ))
        .ok();
    project.rows(&format!("{run}/episodes.jsonl"), "grpo")[0]["turns"][0].clone()
}

/// The logits after `tokens`, by candle-transformers.
fn second_opinion(project: &Project, tokens: &[u32]) -> candle_core::Result<Tensor> {
    let weights =
        candle_nn::VarBuilder::from_tensors(project.tensors("model/model.safetensors"), DType::F32, &Device::Cpu);
    let (config, tokens) = (project.json("model/config.json"), Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?);
    match config["model_type"].as_str().unwrap() {
        "qwen2" => qwen2::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)?.forward(&tokens, 0),
        "qwen3" => qwen3::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)?.forward(&tokens, 0),
        _ => {
            let config = serde_json::from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
            llama::Llama::load(weights, &config)?.forward(
                &tokens,
                0,
                &mut llama::Cache::new(false, DType::F32, &config, &Device::Cpu)?,
            )
        }
    }?
    .flatten_all()
}

#[test]
fn log_probs_match_candle_transformers() {
    let qwen = |family: &str| json!({"model_type": family, "head_dim": 16, "attention_bias": false, "hidden_act": "silu", "sliding_window": 512, "max_window_layers": 2, "use_sliding_window": false});
    let llama3 = json!({"rope_scaling": LLAMA3_ROPE.parse::<Value>().unwrap()});
    for changes in [json!({"tie_word_embeddings": false}), llama3, qwen("qwen2"), qwen("qwen3")] {
        let project = Project::with_model(changes.clone());
        let turn = sample(&project, "run");
        let [mut tokens, completion] =
            ["prompt_ids", "completion_ids"].map(|ids| serde_json::from_value::<Vec<u32>>(turn[ids].clone()).unwrap());
        for (token, ours) in completion.into_iter().zip(turn["logprobs"].as_array().unwrap()) {
            let theirs: Vec<f32> =
                candle_nn::ops::log_softmax(&second_opinion(&project, &tokens).unwrap(), 0).unwrap().to_vec1().unwrap();
            assert!((f64::from(theirs[token as usize]) - ours.as_f64().unwrap()).abs() < 1e-4, "{changes}");
            tokens.push(token);
        }
    }
}

#[test]
fn both_spellings_of_the_rotary_settings_agree() {
    let project = Project::new();
    let mut rope: Value = LLAMA3_ROPE.parse().unwrap();
    let plain = sample(&project, "plain");
    project.patch("model/config.json", json!({"rope_theta": 500.0, "rope_scaling": rope}));
    let old = sample(&project, "old");
    rope["rope_theta"] = json!(500.0);
    project.patch("model/config.json", json!({"rope_theta": null, "rope_scaling": null, "rope_parameters": rope}));
    assert!(sample(&project, "new") == old && old != plain);
}

#[test]
fn what_is_not_implemented_refuses_by_name() {
    let cases = [
        (json!({"model_type": "gemma2"}), "`model_type` = \"gemma2\""),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "`architectures`"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4.0}}), "`rope_type` = \"yarn\""),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), "missing field `factor`"),
        (json!({"hidden_act": "gelu"}), "`hidden_act`"),
        (json!({"sliding_window": 8}), "`sliding_window`"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "`layer_types`"),
        (json!({"residual_multiplier": 0.2}), "`residual_multiplier`"),
        (json!({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}), "`final_logit_softcapping`"),
        (json!({"model_type": "gemma3_text", "use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        (json!({"model_type": "qwen3_5_text", "attn_output_gate": false}), "`attn_output_gate`"),
        (json!({"model_type": "phi3", "resid_pdrop": 0.1}), "`resid_pdrop`"),
        (json!({"model_type": "mistral", "sliding_window": 0}), "`sliding_window`"),
        (json!({"model_type": "smollm3", "no_rope_layers": [1]}), "`no_rope_layers`"),
        (json!({"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5}}), "`partial_rotary_factor`"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "`quantization_config`"),
        (json!({"num_key_value_heads": 0}), "heads that do not group evenly"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
    ];
    for (changes, cause) in cases {
        let project = Project::new();
        project.patch("model/config.json", changes);
        project.runner("plan a.toml").refuses(&[cause, "config.json"]);
    }
    let project = Project::with_model(json!({"intermediate_size": 100}));
    project
        .runner("run a.toml --set model.quantization=nf4")
        .refuses(&["model.layers.0.mlp.down_proj.weight", "rows of 100"]);
    project.runner("run a.toml --set model.quantization=int8 --unset lora").refuses(&["cannot be trained"]);
    project.runner("run a.toml --set model.revision=main").refuses(&["is a folder"]);
}

#[test]
fn a_field_that_nothing_reads_is_named() {
    let project = Project::new();
    project.patch("model/config.json", json!({"new_multiplier": 2, "use_cache": true, "attention_dropout": 0.0}));
    let warnings = &project.runner("plan a.toml --json").json()["warnings"];
    assert_eq!(
        *warnings,
        json!(["the model's config has `new_multiplier`, which the `llama` architecture does not use"])
    );
    project.patch("model/config.json", json!({"auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}}));
    project.runner("plan a.toml").refuses(&["`new_multiplier` = 2", "auto_map"]);
}

#[test]
fn longrope_ends_the_context_where_its_factors_would_change() {
    let project = Project::new();
    let rope = json!({"type": "longrope", "short_factor": vec![1.0; 8], "long_factor": vec![4.0; 8]});
    project.patch(
        "model/config.json",
        json!({"model_type": "phi3", "rope_scaling": rope, "original_max_position_embeddings": 128}),
    );
    project.runner("plan a.toml").ok();
    project.runner("plan a.toml --set grpo.max_completion_length=128").refuses(&["the model takes 128 in all"]);
}

#[test]
fn a_target_that_the_model_lacks_is_refused_with_those_that_it_has() {
    let project = Project::new();
    project.patch("model/config.json", json!({"model_type": "phi3"}));
    let plan = project.runner("plan a.toml").set("lora.target_modules=[\"q_proj\", \"o_proj\"]");
    plan.refuses(&["has no `q_proj`", "`qkv_proj`"]);
}

#[test]
fn shards_load_like_one_file_and_a_missing_one_is_named() {
    let project = Project::new();
    let whole = sample(&project, "whole");
    let tensors = project.tensors("model/model.safetensors");
    let shard_of = |name: &str| if name.contains(".1.") { "second.safetensors" } else { "first.safetensors" };
    for shard in ["first.safetensors", "second.safetensors"] {
        let part: HashMap<_, _> = tensors.clone().into_iter().filter(|(name, _)| shard_of(name) == shard).collect();
        candle_core::safetensors::save(&part, project.path(&format!("model/{shard}"))).unwrap();
    }
    let map: HashMap<_, _> = tensors.keys().map(|name| (name, shard_of(name))).collect();
    project.write("model/model.safetensors.index.json", json!({"weight_map": map}).to_string());
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    assert_eq!(sample(&project, "sharded"), whole);
    std::fs::remove_file(project.path("model/second.safetensors")).unwrap();
    project.runner("run a.toml").refuses(&["has no second.safetensors"]);
}

#[test]
fn damaged_or_mismatched_weights_are_named() {
    let project = Project::new();
    let bytes = project.bytes("model/model.safetensors");
    for length in [0, 5, 100, bytes.len() - 1] {
        project.write("model/model.safetensors", &bytes[..length]);
        project.runner("run a.toml").refuses(&["model/model.safetensors is truncated or damaged"]);
    }
    project.write("model/model.safetensors", bytes);
    let cases = [
        (json!({"num_hidden_layers": 3}), "model.layers.2.", "is missing"),
        (json!({"num_hidden_layers": 1}), "model.layers.1.", "has no place"),
        (json!({"intermediate_size": 64}), "gate_proj", "has shape [128, 64]"),
    ];
    for (changes, tensor, cause) in cases {
        project.patch("model/config.json", changes);
        project.runner("run a.toml").refuses(&[tensor, cause]);
    }
    assert!(!project.path("runs").exists());
}

#[test]
fn a_saved_adapter_continues_with_its_own_settings() {
    let project = Project::new();
    project.extend("lora = { r = 4, use_rslora = true, target_modules = [\"v_proj\", \"down_proj\"] }");
    project.runner("run b.toml --out first").ok();
    project
        .runner("run a.toml --out second --unset lora --set model.adapter=first/final --set grpo.learning_rate=0")
        .ok();
    for file in ["adapter_model.safetensors", "adapter_config.json"] {
        assert_eq!(project.bytes(&format!("first/final/{file}")), project.bytes(&format!("second/final/{file}")));
    }
    assert_eq!(project.tensors("second/final/adapter_model.safetensors").len(), 8);
    project.runner("plan a.toml --set model.adapter=first/final").refuses(&["`lora.r` is 8", "has 4", "a.toml:3"]);
}

#[test]
fn an_adapter_that_we_would_misread_refuses() {
    let project = Project::new();
    project.runner("run a.toml --out run").ok();
    let (name, plan) =
        ("run/final/adapter_config.json", || project.runner("plan a.toml --unset lora --set model.adapter=run/final"));
    let config = project.bytes(name);
    let fields = json!({
        "use_dora": true, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 2}, "lora_bias": true, "bias": "all",
        "modules_to_save": ["lm_head"], "init_lora_weights": "pissa", "peft_type": "IA3", "layers_to_transform": 0,
    });
    for (field, value) in fields.as_object().unwrap() {
        project.patch(name, json!({field: value}));
        plan().refuses(&[&format!("`{field}`"), "adapter_config.json"]);
        project.write(name, &config);
    }
    project.patch(name, json!({"r": 4}));
    plan().refuses(&["q_proj.lora_A", "adapter_model.safetensors", "has shape [8, 64]"]);
    project.write(name, &config);
    for (changes, cause) in
        [(json!({"num_hidden_layers": 1}), "layers.1."), (json!({"num_hidden_layers": 3}), "layers.2.")]
    {
        project.patch("model/config.json", changes);
        plan().refuses(&[cause, "another model"]);
    }
}
