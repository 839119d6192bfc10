use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Project, assert_contains, column};

/// Three sources, of 2, 4 and 6 tasks.
fn project(settings: &str) -> Project {
    let project = Project::new();
    let source = |(name, filter): (&str, &str)| {
        format!("tasks.{name} = {{ type = 'file', path = 'tasks.jsonl', filter = '{filter}' }}\n")
    };
    let sources: String =
        [("low", "task.n < 2"), ("mid", "1 < task.n < 6"), ("top", "task.n > 5")].map(source).concat();
    project
        .extend(&format!("unset = ['tasks.all']\n{sources}grpo.max_steps = 9\ngrpo.num_generations = 2\n{settings}"));
    project
}

const STAGES: &str = r#"[curriculum.stages]
first = { start_step = 0, tasks = ["low"] }
second = { start_step = 3, tasks = ["mid", "top"], weight = "task.n % 2" }
last = { start_share = 0.7, tasks = { mid = 1, low = 0 } }
"#;

fn drawn(project: &Project, steps: std::ops::RangeInclusive<u64>) -> String {
    let episodes = project.rows("run/episodes.jsonl", "grpo");
    let episodes = episodes.iter().filter(|episode| steps.contains(&episode["step"].as_u64().unwrap()));
    Vec::from_iter(BTreeSet::from_iter(episodes.map(|episode| episode["task_id"].as_str().unwrap()))).join(" ")
}

fn stages(project: &Project, run: &str) -> Value {
    column(&project.rows(&format!("{run}/metrics.jsonl"), "grpo"), "/stage")
}

#[test]
fn the_drawn_tasks_change_at_each_stage_boundary() {
    let project = project(&format!(
        "eval = {{ at_stage_ends = true, suites.seen = {{ split = 'train', limit = 1 }} }}\n{STAGES}"
    ));
    let plan = project.runner("plan b.toml").ok().stdout;
    assert_contains(&plan, &["from step 1: low 100%", "from step 4: mid 40%, top 60%", "from step 7: mid 100%"]);
    assert_contains(
        &project.runner("run b.toml --out run --set grpo.save_steps=4").ok().stderr,
        &["stage `last` begins"],
    );
    assert_eq!([1..=3, 4..=6, 7..=9].map(|steps| drawn(&project, steps)), ["t0 t1", "t11 t3 t5 t7 t9", "t2 t3 t4 t5"]);
    assert_eq!(stages(&project, "run"), json!([["first"; 3], ["second"; 3], ["last"; 3]].concat()));
    assert_eq!(project.series("run", "grpo", "drawn/low"), [1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(project.series("run", "eval", "step"), [0.0, 3.0, 6.0, 9.0]);
    assert!(project.series("run", "grpo", "learning_rate").is_sorted_by(|a, b| a > b), "one schedule spans the stages");

    project.runner("run b.toml --out resumed --set grpo.save_steps=4").ok();
    project.runner("resume resumed --from 4").ok();
    project.assert_same_run("run", "resumed");
    project.runner("run b.toml --smoke --out smoke").ok();
    assert_eq!(stages(&project, "smoke"), json!(["first", "second", "last"]));
}

#[test]
fn a_sources_weight_is_its_share_of_the_draws_whatever_its_size() {
    let project =
        project("grpo.prompts_per_step = 8\ncurriculum.stages.only = { start_step = 0, tasks = { low = 3, top = 1 } }");
    project.runner("run b.toml --out run").ok();
    assert_eq!(project.series("run", "grpo", "drawn/low"), [0.75; 9]);
    assert_eq!(drawn(&project, 1..=9), "t0 t1 t10 t11 t6 t7 t8 t9");
}

#[test]
fn a_metric_ends_a_stage_early_also_across_a_resume() {
    let project =
        project(&format!("eval = {{ every_steps = 2, suites.seen = {{ split = 'train', limit = 1 }} }}\n{STAGES}"));
    let run = |name: &str, first: &str| {
        let runner = project.runner(&format!("run b.toml --out {name} --set grpo.save_steps=1"));
        let second = "curriculum.stages.second.advance={ metric = 'seen.mean_reward', at_least = 0 }";
        runner.set(&format!("curriculum.stages.first.advance={first}")).set(second).ok();
        Vec::from_iter(stages(&project, name).as_array().unwrap().iter().map(|stage| &stage.as_str().unwrap()[..1]))
            .concat()
    };
    assert_eq!(run("run", "{ metric = 'reward', at_least = 0, window = 2 }"), "ffsslllll");
    assert_eq!(run("never", "{ metric = 'reward', at_least = 9 }"), "fffslllll");
    run("resumed", "{ metric = 'reward', at_least = 0, window = 2 }");
    for step in [4, 1] {
        project.runner(&format!("resume resumed --from {step}")).ok();
        project.assert_same_run("run", "resumed");
    }
}

#[test]
fn a_stage_that_could_never_be_drawn_from_is_refused() {
    let project = project(STAGES);
    for (setting, saying) in [
        ("second.tasks=[]", "names no source"),
        ("second.tasks=['mid', 'tops']", "did you mean `top`"),
        ("extra.start_step=1", "names no source"),
        ("second.start_step=9", "starts after 9 steps, and GRPO makes only 9"),
        ("second.start_step=6", "starts with `last`"),
        ("first.start_step=1", "must start at 0"),
        ("first.start_share=0", "either `start_step` or `start_share`"),
        ("second.weight=0", "no training task to draw"),
        ("second.weight=4 - task.n", "0 or more"),
        ("last.tasks.low=-1", "is negative"),
        ("first.advance={ metric = 'rewards', at_least = 1 }", "did you mean `reward`"),
        ("last.advance={ metric = 'reward', at_least = 1 }", "nothing to `advance` to"),
    ] {
        for command in ["check b.toml", "run b.toml --smoke"] {
            project.runner(command).set(&format!("curriculum.stages.{setting}")).refuses(&[saying]);
        }
    }
}

#[test]
fn the_mix_is_reported_by_a_task_field() {
    let project = project("[curriculum]\nreport_by = 'n'\nstages.only = { start_step = 0, tasks = ['low'] }");
    assert_contains(&project.runner("plan b.toml").ok().stdout, &["from step 1: 0 50%, 1 50%"]);
    project.runner("run b.toml --out run --set grpo.max_steps=1 --set grpo.prompts_per_step=2").ok();
    assert_eq!(["drawn/0", "drawn/1"].map(|metric| project.series("run", "grpo", metric)), [[0.5], [0.5]]);
    project.runner("plan b.toml --set curriculum.report_by=m").refuses(&["curriculum.report_by"]);
}
