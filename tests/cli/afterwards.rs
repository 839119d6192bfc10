//! What a finished run is used for: trying another reward on its episodes, and answering new tasks.

use serde_json::{Value, json};

use crate::support::model::END_OF_TURN;
use crate::support::{Project, assert_contains, column, parse_lines};

#[test]
fn a_runs_episodes_are_scored_again_with_its_own_reward_or_another() {
    let project = Project::new();
    project.extend(
        "grpo.max_turns = 2\nprompt.feedback = 'Again.'\nreward.turn_discount = 0.5\nreward.solved_when = 'reward > 2'",
    );
    project.runner("run b.toml --out run").ok();
    let logged = parse_lines(&project.text("run/episodes.jsonl"));
    let same = project.runner("score run").ok();
    for field in ["/task_id", "/reward", "/solved"] {
        assert_eq!(column(&parse_lines(&same.stdout), field), column(&logged, field));
    }
    assert_contains(&same.stderr, &["24 answers", "in the run", "\n0 of them get another reward"]);

    let changed = project.runner("score a.toml --answers run --set reward.terms.size.value=7").ok();
    assert_eq!(column(&parse_lines(&changed.stdout), "/recorded/reward"), column(&logged, "/reward"));
    assert_contains(&changed.stderr, &["7.000", "24 of them get another reward"]);
    project.runner("score a.toml").refuses(&["--answers"]);
}

#[test]
fn new_tasks_get_the_answers_that_an_evaluation_would_give() {
    let project = Project::new();
    project.extend("tasks.all.holdout = 0.5\ngrpo.learning_rate = 0.05\nreward.terms.size.weight = 1\nreward.solved_when = 'task.n > 3'");
    project.runner("run b.toml --out run").ok();
    let evaluated =
        Vec::from_iter(project.rows("run/episodes.jsonl", "eval").into_iter().filter(|row| row["step"] == 3));
    let tasks = parse_lines(&project.text("tasks.jsonl"));
    let new = |row: &Value| {
        let task = tasks.iter().find(|task| task["id"] == row["task_id"]).unwrap();
        json!({"id": task["id"], "text": task["text"]})
    };
    project.write_rows("new.jsonl", evaluated.iter().map(new));
    std::fs::remove_file(project.path("tasks.jsonl")).unwrap();
    let (before, generate) =
        (project.list("run"), |more: &str| project.runner(&format!("generate {more} --tasks new.jsonl")));
    for weights in ["run", "run/checkpoints/step-3"] {
        let answers = parse_lines(&generate(weights).ok().stdout);
        assert_eq!(column(&answers, "/task_id"), column(&evaluated, "/task_id"));
        assert_eq!(column(&answers, "/completion"), column(&evaluated, "/turns/0/completion"));
    }
    let sampled = parse_lines(&generate("run --temperature 1 --num-generations 3").ok().stdout);
    assert!(sampled.len() == 3 * evaluated.len() && sampled[0]["completion"] != sampled[1]["completion"]);
    generate("run --num-generations 3").refuses(&["temperature"]);
    assert!(project.list("run") == before && !project.path("runs").exists());
}

#[test]
fn saved_and_merged_weights_stop_at_the_end_of_a_turn() {
    let project = Project::new();
    project.runner("run a.toml --out adapted").ok();
    project.runner("export adapted --merge").ok();
    project.runner("run a.toml --out whole --unset lora").ok();
    for folder in ["adapted/merged", "whole/final"] {
        let stops = project.json(&format!("{folder}/generation_config.json"))["eos_token_id"].clone();
        assert!([100, END_OF_TURN].iter().all(|token| stops.as_array().unwrap().contains(&json!(token))), "{stops}");
    }
}
