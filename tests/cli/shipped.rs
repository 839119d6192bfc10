use serde_json::json;
use std::collections::BTreeSet;

use crate::support::{Project, Runner, assert_contains, parse_lines, read, root};

#[test]
fn the_schemas_are_current() {
    for name in ["experiment", "summary"] {
        let committed = read(&format!("schemas/{name}.schema.json"));
        let generated = Runner::new(root(), &format!("schema {name}")).ok().stdout;
        assert!(committed == generated, "run `runner schema {name} > schemas/{name}.schema.json`");
    }
}

#[test]
fn every_shipped_experiment_is_valid() {
    for file in ["experiments/quickstart.toml", "benches/bench.toml"] {
        assert_contains(&Runner::new(root(), &format!("check {file}")).ok().stdout, &["is valid"]);
    }
}

#[test]
fn the_quickstarts_fixes_pass_and_its_bugs_fail() {
    let project = Project::new();
    let tasks =
        ["quickstart", "quickstart_extra"].map(|name| parse_lines(&read(&format!("experiments/data/{name}.jsonl"))));
    let tasks = tasks.concat();
    let answer = |task: &serde_json::Value, code: &str| json!({"task_id": task["id"], "completion": task[code]});
    project.write_rows(
        "answers.jsonl",
        tasks.iter().flat_map(|task| [answer(task, "fixed_code"), answer(task, "buggy_code")]),
    );
    let mut runner = Runner::new(root(), "score experiments/quickstart.toml --answers");
    runner.0.arg(project.path("answers.jsonl"));
    let rows = parse_lines(&runner.ok().stdout);
    assert_eq!(rows.len(), 2 * tasks.len());
    for [fixed, buggy] in rows.as_chunks().0 {
        assert!(fixed["solved"] == true && buggy["solved"] == false, "{fixed}\n{buggy}");
    }
    assert_eq!(BTreeSet::from_iter(tasks.iter().map(|task| task["fixed_code"].as_str())).len(), 240 + 678);
}

#[test]
fn the_quickstart_runs_on_any_model_and_holds_out_whole_functions() {
    let project = Project::new();
    let mut runner = project
        .runner("run --out run --set model.name=./model --set sft.max_steps=1 --set grpo.max_steps=1 --set grpo.max_completion_length=4 --set eval.suites.sampled.limit=4");
    runner.0.arg(root().join("experiments/quickstart.toml"));
    runner.ok();
    let ids =
        project.rows("run/episodes.jsonl", "eval").into_iter().map(|row| row["task_id"].as_str().unwrap().to_owned());
    let ids = BTreeSet::from_iter(ids);
    let functions = BTreeSet::from_iter(ids.iter().map(|id| id.rsplit_once('-').unwrap().0));
    assert_eq!((functions.len(), ids.len()), (52, 104));
}
