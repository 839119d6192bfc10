//! Run directories of each format, which every later version must open. `tests/data/README.md` describes them.

use serde_json::{Value, json};

use crate::support::{Project, assert_contains, column, root};

fn format_1() -> Project {
    let project = Project::new();
    let copy = std::process::Command::new("cp")
        .arg("-R")
        .arg(root().join("tests/data/format-1"))
        .arg(project.path("old"))
        .status();
    assert!(copy.unwrap().success());
    project
}

/// Another CPU rounds otherwise, so the numbers are only close.
fn assert_like_finished(project: &Project, run: &str) {
    let of =
        |run: &str, phase: &str, field: &str| column(&project.rows(&format!("{run}/episodes.jsonl"), phase), field);
    for (phase, field) in [("grpo", "/task_id"), ("grpo", "/turns/0/completion"), ("eval", "/reward")] {
        assert_eq!(of(run, phase, field), of("old/finished", phase, field));
    }
    assert!(project.distance(run, "old/finished") < 1e-4);
    let [ours, theirs] = [run, "old/finished"].map(|run| project.json(&format!("{run}/summary.json")));
    assert_eq!(
        [&ours["status"], &ours["suites"]["holdout"]["best"]["step"]],
        [&json!("completed"), &theirs["suites"]["holdout"]["best"]["step"]]
    );
}

#[test]
fn format_1_is_shown_compared_evaluated_and_exported() {
    let project = format_1();
    assert_contains(&project.runner("show old/interrupted").ok().stdout, &["interrupted"]);
    assert_contains(&project.runner("show old/finished --html").ok().stdout, &["holdout"]);
    let episodes = project.runner("show old/finished --json").ok().stdout;
    assert_eq!(episodes.lines().count(), project.text("old/finished/episodes.jsonl").lines().count());
    assert_contains(&project.runner("compare old").ok().stdout, &["holdout", "interrupted"]);

    project.runner("eval old/finished --out again").ok();
    let reward =
        |run: &str| project.json(&format!("{run}/summary.json"))["suites"]["holdout"]["final"]["mean_reward"].clone();
    assert!(reward("again") == reward("old/finished") && reward("again") != Value::Null);
    project.runner("export old/finished --merge --out merged").ok();
    assert!(project.tensors("merged/model.safetensors").contains_key("model.norm.weight"));
}

#[test]
fn format_1_is_resumed_and_its_experiment_still_means_the_same() {
    let project = format_1();
    assert_contains(&project.runner("resume old/interrupted").ok().stderr, &["resuming after 5 steps"]);
    assert_like_finished(&project, "old/interrupted");
    project.runner("run old/experiment.toml --out new").ok();
    assert_like_finished(&project, "new");
    project.runner("resume old/finished --set grpo.max_steps=8").ok();
    assert_eq!(project.json("old/finished/summary.json")["steps"], 10);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let project = format_1();
    for file in ["plan.json", "summary.json"] {
        project.write(&format!("old/finished/{file}"), json!({"format_version": 2, "all": "else differs"}).to_string());
    }
    for command in ["resume", "show", "eval", "export"] {
        project.runner(&format!("{command} old/finished")).refuses(&["format version 2", "upgrade runner"]);
    }
    assert_contains(&project.runner("compare old").ok().stderr, &["finished", "format version 2"]);
    project.extend("schema_version = 2\nnew_key = 1");
    project.runner("check b.toml").refuses(&["b.toml:2", "`schema_version` 2", "upgrade runner"]);
}

#[test]
fn format_1_is_never_evaluated_on_what_it_was_trained_on() {
    let project = format_1();
    let count = |run: &str| {
        project.json(&format!("{run}/summary.json"))["suites"]["holdout"]["final"]["count"].as_u64().unwrap()
    };
    let more = project.text("old/tasks.jsonl") + "{\"id\": \"new\", \"text\": \"New\", \"level\": 0}\n";
    project.write("test.jsonl", &more);
    project.runner("eval old/finished --out again --set tasks.all.path=test.jsonl").ok();
    assert_eq!(count("again"), count("old/finished") + 1);
    project.write("old/tasks.jsonl", more);
    project.runner("eval old/finished").refuses(&["cannot tell what", "tasks.jsonl"]);
}
