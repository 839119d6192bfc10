//! The five systems. Running WhipStudio needs PyTorch, so that is among the peers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Project, Runner, assert_contains, parse_lines};

const SYSTEMS: [&str; 5] = ["whipstudio", "agentdebugger", "codedebugger", "forgeenv", "opensleuth"];

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn runner(project: &Project, arguments: &str, experiment: &str) -> Runner {
    let mut runner = project.runner(arguments);
    runner.0.arg(shipped(&format!("experiments/{experiment}.toml")));
    runner
}

#[test]
fn references_are_solved_and_bugs_are_not() {
    let project = Project::new();
    for (name, references) in
        [("agentdebugger", "150/150"), ("codedebugger", "420/420"), ("forgeenv", "611/611"), ("opensleuth", "200/200")]
    {
        let limit = format!("check.limit={}", &references[..3]);
        let printed = runner(&project, "check", name).set(&limit).ok();
        assert_contains(&printed.stdout, &[references, "is valid"]);
        assert!(
            !printed.stderr.contains("duplicate") && !printed.stderr.contains("repairs nothing"),
            "{}",
            printed.stderr
        );
    }
}

#[test]
fn each_system_and_variant_passes_through_its_stages_in_a_smoke_run() {
    let project = Project::with_model(json!({"max_position_embeddings": 2048}));
    let variants = std::fs::read_dir(shipped("experiments/variants")).unwrap();
    let variants = variants.map(|entry| format!("variants/{}", entry.unwrap().path().file_stem().unwrap().display()));
    for name in SYSTEMS[1..].iter().map(|name| name.to_string()).chain(variants) {
        runner(&project, &format!("run --smoke --out runs/{name} --set model.name=./model"), &name).ok();
        let steps = project.rows(&format!("runs/{name}/metrics.jsonl"), "grpo");
        let stages = BTreeSet::from_iter(steps.iter().filter_map(|row| row["stage"].as_str()));
        assert_eq!(stages.len(), if name == "forgeenv" || name.ends_with("sorted") { 0 } else { 3 }, "{name}");
    }
}

#[test]
fn each_gpu_profile_fits_its_memory_with_the_real_models_shape() {
    let project = Project::new();
    let shapes = [
        ("qwen2", 1536, 8960, 28, 12, 2),
        ("qwen2", 2048, 11008, 36, 16, 2),
        ("llama", 2048, 8192, 16, 32, 8),
        ("qwen2", 3584, 18944, 28, 28, 4),
        ("qwen2", 2048, 11008, 36, 16, 2),
    ];
    let profiles = [&["gpu_8", "t4", "gpu_70"][..], &["t4", "gpu_40", "gpu_70"], &["t4"], &["t4"], &["t4"]];
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    for ((name, (kind, hidden, wide, layers, heads, shared)), profiles) in SYSTEMS.into_iter().zip(shapes).zip(profiles)
    {
        let config = json!({
            "model_type": kind, "hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": layers,
            "num_attention_heads": heads, "num_key_value_heads": shared, "max_position_embeddings": 32768,
            "vocab_size": if kind == "llama" { 128_256 } else { 152_064 }, "tie_word_embeddings": name != "forgeenv",
        });
        project.patch("model/config.json", config);
        for profile in profiles {
            let plan =
                runner(&project, &format!("plan --json --profile {profile} --set model.name=./model"), name).json();
            let limit = if *profile == "t4" { 15.0 } else { profile[4..].parse().unwrap() };
            assert!(plan["estimate"]["peak_memory_bytes"].as_f64().unwrap() < limit * 1e9, "{name} {profile}");
            assert_eq!(plan["memory_limit"]["bytes"], (limit * 1e9) as u64);
        }
    }
}

/// What differs on purpose, where a vector's note names a fault of the original.
fn corrections(name: &str) -> Value {
    let fooled = json!({"fix_quality": 0.0, "hypothesis_quality": 0.15, "penalties": -0.2});
    match name {
        "half_pass_breaks_tests" | "syntax_error" | "trailing_prose" => json!({"penalties": -0.2}),
        "prints_pass" | "always_equal" => fooled,
        "fenced_correct" => json!({"fix_quality": 0.35, "hypothesis_quality": 0.2}),
        "bold_labels" => json!({"format_compliance": -0.21, "hypothesis_quality": 0.0, "localization": 0.0}),
        "empty_field_swallows_next" => {
            json!({"format_compliance": -0.09, "hypothesis_quality": 0.05, "penalties": -0.1})
        }
        "label_inside_word" => {
            json!({"format_compliance": 0.1, "fix_quality": 0.35, "hypothesis_quality": 0.05, "semantic_similarity": 0.1, "penalties": 0.0})
        }
        "line_number_substring" => json!({"localization": 0.08}),
        _ => json!({}),
    }
}

#[test]
fn agentdebuggers_reward_is_the_originals_without_its_faults() {
    let (project, vectors) = (Project::new(), parse_lines(include_str!("../data/agentdebugger_reward_vectors.jsonl")));
    let task = |vector: &Value| {
        let mut bug = vector["bug"].clone();
        bug["id"] = vector["name"].clone();
        bug
    };
    project.write_rows("bugs.jsonl", vectors.iter().map(task));
    let answer = |vector: &Value| json!({"task_id": vector["name"], "completion": vector["completion"], "turn": vector["turn"].as_u64().unwrap() + 1});
    project.write_rows("answers.jsonl", vectors.iter().map(answer));
    let arguments = "score --answers answers.jsonl --set tasks.tier1.path=bugs.jsonl --set sandbox.timeout_secs=2";
    let [rows, shipped] = ["variants/agentdebugger-original", "agentdebugger"]
        .map(|experiment| parse_lines(&runner(&project, arguments, experiment).ok().stdout));
    assert_eq!(rows.len(), 38);
    let is_unchanged = |row: &&Value| row["outcome"]["unchanged"] == true;
    assert!(rows.iter().filter(is_unchanged).any(|row| row["reward"].as_f64() > Some(0.4)));
    for (original, row) in rows.iter().zip(&shipped) {
        assert!(if is_unchanged(&row) {
            row["reward"].as_f64() <= Some(0.0)
        } else {
            row["terms"] == original["terms"]
        });
    }
    let mut differences = Vec::new();
    for (vector, row) in vectors.iter().zip(&rows) {
        let (corrections, mut total) = (corrections(vector["name"].as_str().unwrap()), 0.0_f64);
        assert!(vector["note"].is_string() || corrections == json!({}));
        for (term, original) in vector["reward"].as_object().unwrap().iter().filter(|(term, _)| *term != "total") {
            let expected = corrections.get(term).unwrap_or(original).as_f64().unwrap();
            total += expected;
            if (row["terms"][term].as_f64().unwrap() - expected).abs() > 1e-9 {
                differences.push(format!("{} {term}: {}, not {expected}", vector["name"], row["terms"][term]));
            }
        }
        let total = if row["outcome"]["cheat"].is_string() { total.min(0.0) } else { total };
        assert!(!differences.is_empty() || (row["reward"].as_f64().unwrap() - total.max(-0.5)).abs() < 1e-9, "{row}");
    }
    assert_eq!(differences, Vec::<String>::new());
}

#[test]
fn the_source_knows_no_systems_name() {
    let (mut pending, mut files) = (vec![shipped("src")], 0);
    while let Some(path) = pending.pop() {
        match std::fs::read_dir(&path) {
            Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => {
                let text = String::from_utf8_lossy(&std::fs::read(&path).unwrap()).to_lowercase();
                assert!(!SYSTEMS.iter().any(|name| text.contains(name)), "{}", path.display());
                files += 1;
            }
        }
    }
    assert!(files > 100);
}
