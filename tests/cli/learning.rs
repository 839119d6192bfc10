//! The defaults that the planner derives, a warm start on some of the tasks, and what a run says of its gain.

use serde_json::{Value, json};

use crate::support::{Project, assert_contains};

const NO_RATE_OR_BATCH: &str = "--unset grpo.learning_rate --unset grpo.prompts_per_step";
/// Long enough to pay for a suite that samples.
const LONG: &str = "tasks.all.holdout = 0.3\nreward.solved_when = 'reward >= 3'\n\
                    grpo = { max_steps = 30, temperature = 0.7, max_completion_length = 6 }";

fn planned(project: &Project, arguments: &str) -> Value {
    project.runner(format!("plan --json {arguments}").trim()).json()
}

#[test]
fn an_adapter_gets_a_rate_and_a_batch_and_a_whole_model_keeps_trls() {
    let project = Project::new();
    let width = project.json("model/config.json")["hidden_size"].as_f64().unwrap();
    let chosen = |arguments: &str| {
        let plan = planned(&project, format!("a.toml {arguments}").trim());
        let grpo = &plan["experiment"]["grpo"];
        let origin = plan["origins"]["grpo.learning_rate"].as_str().unwrap().to_owned();
        (grpo["learning_rate"].as_f64().unwrap(), grpo["prompts_per_step"].as_u64().unwrap(), origin)
    };
    let (rate, prompts, origin) = chosen(NO_RATE_OR_BATCH);
    assert!((rate / (3e-4 * 2.0 * 576.0 / width) - 1.0).abs() < 0.05, "{rate}");
    assert_eq!((prompts, origin.as_str()), (8, "planner"));
    assert_eq!(chosen(&format!("{NO_RATE_OR_BATCH} --unset lora")), (1e-6, 1, "default".into()));
    let (rate, prompts, _) = chosen("--set grpo.learning_rate=1e-6 --set grpo.prompts_per_step=1");
    assert_eq!((rate, prompts), (1e-6, 1));
}

#[test]
fn a_run_trains_at_the_derived_rate_and_keeps_it_on_resume() {
    let project = Project::new();
    let rate = planned(&project, &format!("a.toml {NO_RATE_OR_BATCH}"))["experiment"]["grpo"]["learning_rate"].clone();
    project.runner(&format!("run a.toml --out run {NO_RATE_OR_BATCH} --set grpo.lr_scheduler_type=constant")).ok();
    project.runner("resume run --set grpo.max_steps=4").ok();
    assert_eq!(project.series("run", "grpo", "learning_rate"), [rate.as_f64().unwrap(); 4]);
    assert_eq!(project.rows("run/episodes.jsonl", "grpo").len(), 4 * 32);
}

#[test]
fn a_long_run_also_samples_and_says_what_kind_of_gain_it_made() {
    let project = Project::new();
    project.extend(LONG);
    let suites = |arguments: &str| {
        let plan = planned(&project, &format!("b.toml {arguments}"));
        Vec::from_iter(plan["suites"].as_object().unwrap().keys().cloned())
    };
    assert_eq!(suites("--set grpo.max_steps=2"), ["holdout"]);
    assert_eq!(suites("--set eval.suites.own.limit=2"), ["own"]);

    project.runner("run b.toml --out run").ok();
    let experiment = &project.json("run/plan.json")["experiment"];
    let sampled = &experiment["eval"]["suites"]["sampled"];
    assert_eq!(json!([sampled["temperature"], sampled["pass_at"]]), json!([0.7, [1, 4]]));
    assert_eq!(experiment["eval"]["metric"], "holdout.solve_rate");
    let episodes = project.rows("run/episodes.jsonl", "eval");
    assert!(episodes.iter().filter(|episode| episode["suite"] == "sampled").count() <= 30 * 8 / 5);

    let suite = &project.json("run/summary.json")["suites"]["sampled"];
    let figure = |name: &str, metric: &str| {
        let [before, after] =
            ["baseline", "final"].map(|when| 100.0 * suite[when]["metrics"][metric].as_f64().unwrap());
        format!("{name} {before:.1}% to {after:.1}%")
    };
    let shown = project.runner("show run").ok().stdout;
    assert_contains(&shown, &["With GRPO, ", &figure("sampled pass@1", "pass@1"), &figure("pass@4", "pass@4")]);
}

#[test]
fn a_run_says_when_its_signal_is_running_out() {
    let project = Project::new();
    project.extend(
        "reward = { terms.size.value = 'answer.text < \"a\"', solved_when = 'reward == 1' }\n\
         grpo = { max_steps = 150, prompts_per_step = 4, max_completion_length = 1, temperature = 0.3, learning_rate = 1e-3 }",
    );
    let printed = project.runner("run b.toml --out run").ok();
    assert_contains(&printed.stderr, &["signal is running out", "Add new tasks"]);
    assert_eq!(printed.stderr.matches("signal is running out").count(), 1);
}

#[test]
fn a_warm_start_reads_only_the_replies_that_its_filter_takes() {
    let project = Project::new();
    let task = |n: usize, reply: Option<&str>| match reply {
        Some(reply) => json!({"text": format!("Fix {n}"), "n": n, "reply": reply}),
        None => json!({"text": format!("Fix {n}"), "n": n}),
    };
    project.extend(
        "sft = { completion = '{{ task.reply }}', filter = 'task.n < 4', prompts_per_step = 2, num_train_epochs = 1 }\n\
         grpo.max_steps = 6",
    );
    for (run, others) in [("without", None), ("with", Some("not to be learned"))] {
        project.write_rows("tasks.jsonl", (0..12).map(|n| task(n, if n < 4 { Some("ok") } else { others })));
        project.runner(&format!("run b.toml --out {run}")).ok();
    }
    assert_eq!(project.series("with", "sft", "epoch"), [0.5, 1.0]);
    let weights = |run: &str| project.bytes(&format!("{run}/final/adapter_model.safetensors"));
    assert!(weights("with") == weights("without"));
    let drawn = project.rows("with/episodes.jsonl", "grpo").into_iter().map(|episode| episode["task_id"].to_string());
    assert_eq!(std::collections::BTreeSet::from_iter(drawn).len(), 12);

    project.runner("plan b.toml").set("sft.filter=task.n > 99").refuses(&["`sft.filter` is true for no task"]);
}
