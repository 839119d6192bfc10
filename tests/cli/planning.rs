use serde_json::{Value, json};

use crate::support::{Project, assert_contains};

/// A model with Qwen2.5-1.5B's config and no weights.
fn large_project() -> Project {
    let project = Project::new();
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    let shape = json!({
        "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28,
        "num_attention_heads": 12, "max_position_embeddings": 32768,
    });
    project.patch("model/config.json", shape);
    project.extend(
        "model.dtype = \"auto\"\nlora.r = 16\ngrpo = { num_generations = 8, max_completion_length = 192 }\nprofiles.box.min_vram_gb = 40",
    );
    project
}

fn plan(project: &Project, arguments: &str) -> Value {
    project.runner(&format!("plan b.toml --json --profile box {arguments}")).json()
}

#[test]
fn a_plan_needs_no_weights() {
    let project = large_project();
    let plain = plan(&project, "");
    assert_eq!([&plain["model"]["parameters"], &plain["model"]["trainable_parameters"]], [1_543_714_304, 18_464_768]);
    assert_eq!(plain["memory_limit"], json!({"bytes": 40_000_000_000u64, "of": "the profile `box`", "on_gpu": true}));
    let weights = |quantization| {
        plan(&project, &format!("--set model.quantization={quantization}"))["estimate"]["weights_bytes"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(["none", "int8", "nf4"].map(|quantization| weights(quantization) / 10_000_000), [308, 178, 114]);
    let text = project.runner("plan b.toml --profile box").ok().stdout;
    assert_contains(
        &text,
        &["18,464,768", "weights", "weights and optimizer", "KV cache", "activations", "head", "3 steps of 2 prompts"],
    );
}

#[test]
fn the_planner_shrinks_batches_then_checkpoints_then_refuses() {
    let project = large_project();
    let choices = |gigabytes: f64| {
        let plan = project
            .runner("plan b.toml --json --set model.dtype=f32 --set model.device=cpu")
            .set(&format!("model.max_memory_gb={gigabytes}"))
            .json();
        assert!(plan["estimate"]["peak_memory_bytes"].as_f64().unwrap() <= gigabytes * 1e9);
        let experiment = &plan["experiment"];
        (
            experiment["grpo"]["micro_batch_size"].as_u64().unwrap(),
            experiment["model"]["gradient_checkpointing"] == true,
        )
    };
    assert_eq!([5.4, 4.7].map(choices), [(1, false), (4, true)]);
    // A GPU takes larger batches, and checkpoints them only if they would not fit.
    let on_gpu = plan(&project, "")["experiment"].clone();
    assert_eq!(
        [&on_gpu["grpo"]["micro_batch_size"], &on_gpu["model"]["gradient_checkpointing"]],
        [&json!(16), &json!(false)]
    );
    let tight = || project.runner("run b.toml --set model.max_memory_gb=3");
    tight().refuses(&[
        "does not fit",
        "GB more than the 3.00 GB of `model.max_memory_gb`",
        "`model.quantization = \"nf4\"`",
    ]);
    tight().set("model.gradient_checkpointing=false").refuses(&["`model.gradient_checkpointing = true`"]);
    project
        .runner("plan b.toml --profile box --unset lora --set model.max_memory_gb=15")
        .refuses(&["a [lora] table", "adamw_8bit"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_large_vocabulary_never_has_all_its_logits_in_memory() {
    let project = Project::with_model(json!({"vocab_size": 150_000}));
    project.extend("grpo = { max_steps = 1, micro_batch_size = 8, min_completion_length = 128, max_completion_length = 128, beta = 0.1 }");
    project.runner("run b.toml --out run").ok();
    let peak = project.json("run/summary.json")["peak_memory_bytes"].as_f64().unwrap();
    let estimate = project.json("run/plan.json")["estimate"]["peak_memory_bytes"].as_f64().unwrap();
    assert!(
        peak < 8.0 * 128.0 * 150_000.0 * 4.0 / 3.0 && (estimate / peak - 1.0).abs() < 0.3,
        "{peak} against {estimate}"
    );
}
