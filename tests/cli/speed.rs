//! Shortcuts that must not change a result. What they gain is measured in `benches/`.

use serde_json::{Value, json};

use crate::support::Project;

#[test]
fn reusing_the_rollouts_activations_changes_only_the_rounding() {
    for (family, dtype, tolerance) in [("llama", "f32", 1e-5), ("qwen3", "f32", 1e-5), ("llama", "bf16", 2e-2)] {
        let project = Project::with_model(json!({"model_type": family, "head_dim": 16}));
        project.extend(&format!(
            "model = {{ dtype = \"{dtype}\", rollout_batch_size = 6 }}\n\
             grpo = {{ beta = 0.1, adam_epsilon = 1e-5, prompts_per_step = 5, micro_batch_size = 3, temperature = 0.5 }}"
        ));
        project.runner("run b.toml --out reused").ok();
        project.runner("run b.toml --out afresh --set grpo.reuse_activations=false").ok();
        assert_eq!(project.json("reused/plan.json")["experiment"]["grpo"]["reuse_activations"], true);
        let [reused, afresh] = ["reused", "afresh"].map(|run| project.series(run, "grpo", "grad_norm"));
        assert!((reused[0] / afresh[0] - 1.0).abs() < tolerance, "{family} {dtype}: {reused:?} {afresh:?}");
        assert!(dtype == "f32" || reused[0] != afresh[0], "what is kept in bf16 rounds, so nothing was reused");
        assert_eq!(project.series("reused", "grpo", "kl")[0], 0.0, "{family} {dtype}");
        assert!(dtype == "bf16" || project.distance("reused", "afresh") < 1e-5, "{family}");
    }
}

#[test]
fn an_episodes_cache_and_activations_last_across_its_turns() {
    let project = Project::new();
    project
        .extend("model.dtype = \"f32\"\nprompt.feedback = \"Again.\"\ngrpo = { max_turns = 3, adam_epsilon = 1e-5 }");
    project.runner("run b.toml --out reused").ok();
    project.runner("run b.toml --out afresh --set grpo.reuse_activations=false --set model.rollout_batch_size=3").ok();
    assert_eq!(project.json("reused/plan.json")["experiment"]["grpo"]["reuse_activations"], true);
    assert_eq!(project.text("reused/episodes.jsonl"), project.text("afresh/episodes.jsonl"));
    assert!(project.distance("reused", "afresh") < 1e-5);
    for run in ["reused", "afresh"] {
        let gaps = project.series(run, "grpo", "sampling/sampling_logp_difference/max");
        assert!(gaps.iter().all(|gap| *gap < 1e-5), "{gaps:?}");
    }
}

#[test]
fn activations_are_not_reused_where_training_needs_others() {
    let project = Project::new();
    for (arguments, cause) in [
        ("a.toml --set lora.dropout=0.1", "lora.dropout"),
        ("a.toml --set model.gradient_checkpointing=true", "model.gradient_checkpointing"),
    ] {
        let plan = || project.runner(&format!("plan {arguments} --json"));
        assert_eq!(plan().json()["experiment"]["grpo"]["reuse_activations"], false);
        plan().set("grpo.reuse_activations=true").refuses(&["cannot be reused", cause]);
    }
}

#[test]
fn equal_code_for_one_task_runs_once_and_each_answer_keeps_its_own_terms() {
    let project = Project::new();
    project.write("grader.py", "import time\ndef grade(task, run):\n    return {'reward': 0, 'at': time.time_ns()}");
    project
        .extend("env = { type = 'grader', grader = 'grader.py:grade', code = 'x = {{ (answer.text | length) % 2 }}' }");
    project
        .runner("run b.toml --out run --set grpo.max_steps=1 --set grpo.num_generations=12 --set check.before_run=off")
        .ok();
    let episodes = project.rows("run/episodes.jsonl", "grpo");
    let kind = |episode: &Value| {
        (episode["task_id"].clone(), episode["turns"][0]["completion"].as_str().unwrap().chars().count() % 2)
    };
    let mut rewards_differ = false;
    for (one, other) in episodes.iter().flat_map(|one| episodes.iter().map(move |other| (one, other))) {
        let ran_once = one["turns"][0]["outcome"]["at"] == other["turns"][0]["outcome"]["at"];
        assert_eq!(ran_once, kind(one) == kind(other));
        rewards_differ |= ran_once && one["reward"] != other["reward"];
    }
    assert!(rewards_differ);
}

#[test]
fn guessing_tokens_and_admitting_rows_change_no_completion() {
    let project = Project::new();
    // So cold that the model repeats itself, which is what guesses are made from.
    project.extend("grpo = { max_steps = 1, prompts_per_step = 6, max_completion_length = 60, temperature = 0.05 }");
    let play = |run: &str, settings: &str| {
        project.runner(&format!("run b.toml --out {run} {settings}")).ok();
        let drafted = project.series(run, "grpo", "completions/drafted_ratio")[0];
        (project.text(&format!("{run}/episodes.jsonl")), drafted)
    };
    let (expected, drafted) = play("plain", "--set model.kernels=portable");
    assert_eq!(drafted, 0.0);
    for size in [1, 3, 9, 24] {
        let (episodes, drafted) = play(&size.to_string(), &format!("--set model.rollout_batch_size={size}"));
        assert!(episodes == expected, "{size} at once");
        let kernels = &project.json(&format!("{size}/plan.json"))["experiment"]["model"]["kernels"];
        assert!(size > 3 || drafted > 0.1 || kernels == "portable", "{size} at once: {drafted}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn it_uses_the_cores_that_it_is_allowed() {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let project = Project::new();
    let threads = || {
        let mut runner = project.runner("plan a.toml --json");
        runner.0.env_remove("RAYON_NUM_THREADS");
        runner.json()["hardware"]["threads"].clone()
    };
    assert_eq!(threads(), std::thread::available_parallelism().unwrap().get());
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
    sched_setaffinity(None, &one).unwrap();
    assert_eq!(threads(), 1);
}
