use serde_json::{Value, json};

use crate::support::{Project, assert_contains};

const DIGITS: &str = "tasks.all.holdout = 0.4\nreward.terms.size.value = \"answer.text | select('in', '0123456789') | list | length\"\n\
                      grpo = { max_steps = 12, num_generations = 8, learning_rate = 1e-2 }\n";

#[test]
fn eval_repeats_a_runs_first_and_last_evaluation() {
    let project = Project::new();
    project.extend(&format!("{DIGITS}eval.suites.holdout.temperature = 1.0"));
    for (run, way) in [("adapter", ""), ("whole", "--unset lora")] {
        project.runner(&format!("run b.toml --out {run} {way}")).ok();
        project.runner(&format!("eval b.toml --out {run}-first {way}")).ok();
        project.runner(&format!("eval {run} --out {run}-last")).ok();
        let reward = |run: &str, moment: &str| {
            project.json(&format!("{run}/summary.json"))["suites"]["holdout"][moment]["mean_reward"].clone()
        };
        assert_eq!(reward(&format!("{run}-first"), "final"), reward(run, "baseline"));
        assert_eq!(reward(&format!("{run}-last"), "final"), reward(run, "final"));
        assert_ne!(reward(run, "baseline"), reward(run, "final"));
    }
    project.runner("eval a.toml").refuses(&["nothing to evaluate"]);
    project.runner("eval model").refuses(&["not a run directory"]);
}

#[test]
fn best_holds_the_weights_of_the_best_evaluation() {
    let project = Project::new();
    project.extend(&format!("{DIGITS}eval = {{ every_steps = 2, suites.holdout.temperature = 1.0 }}"));
    project.runner("run b.toml --out run --set grpo.save_steps=2").ok();
    let rewards = project.series("run", "eval", "mean_reward");
    let top = rewards.iter().copied().fold(0.0, f64::max);
    let step = 2 * rewards.iter().position(|reward| *reward == top).unwrap();
    assert_eq!(project.json("run/summary.json")["suites"]["holdout"]["best"]["step"], step);
    assert_eq!(
        project.bytes("run/best/adapter_model.safetensors"),
        project.bytes(&format!("run/checkpoints/step-{step}/adapter_model.safetensors"))
    );
}

#[test]
fn patience_stops_a_run_that_does_not_improve() {
    let project = Project::new();
    project.extend(&format!("{DIGITS}reward.solved_when = \"false\"\neval = {{ every_steps = 2, patience = 2 }}"));
    assert_contains(&project.runner("run b.toml --out run").ok().stdout, &["stopped early after 4 steps"]);
    let summary = project.json("run/summary.json");
    assert_eq!(
        [&summary["status"], &summary["suites"]["holdout"]["final"]["step"]],
        [&json!("stopped_early"), &json!(4)]
    );
    assert_contains(&project.runner("resume run").ok().stderr, &["already finished"]);
    assert_contains(&project.runner("resume run --set eval.patience=3").ok().stdout, &["stopped early after 6 steps"]);
    project.runner("check b.toml --set eval.metric=holdout.solved").refuses(&["one of `holdout.solve_rate`"]);
}

#[test]
fn a_suite_on_training_tasks_says_so() {
    let project = Project::new();
    project.extend(
        "eval.suites.seen = { split = \"train\", limit = 5, min_completion_length = 3, max_completion_length = 3 }",
    );
    assert_contains(&project.runner("run b.toml --out run").ok().stdout, &["seen (training tasks)"]);
    let suite = &project.json("run/summary.json")["suites"]["seen"];
    assert_eq!(
        [&suite["split"], &suite["final"]["count"], &suite["final"]["mean_length"]],
        [&json!("train"), &json!(5), &json!(3.0)]
    );
}

#[test]
fn a_suites_figures_follow_from_its_episodes() {
    let project = Project::new();
    project.extend(
        r#"reward.solved_when = "answer.text | length > 6"
[eval]
metric = "wide.pass@4"
suites.few = { split = "train", filter = "task.n < 3" }
[eval.suites.wide]
split = "train"
temperature = 1.0
num_generations = 6
pass_at = [1, 4]
by = ["n"]
metrics.size = "answer.text | length""#,
    );
    assert_contains(&project.runner("eval b.toml --out run").ok().stdout, &["pass@4", "95% interval", "n = 11"]);
    let suites = &project.json("run/summary.json")["suites"];
    assert_eq!(suites["few"]["final"]["count"], 3);
    let (result, episodes) = (&suites["wide"]["final"], project.rows("run/episodes.jsonl", "eval"));
    let episodes = Vec::from_iter(episodes.iter().filter(|episode| episode["suite"] == "wide"));
    let solved =
        Vec::from_iter(episodes.chunks(6).map(|task| task.iter().filter(|episode| episode["solved"] == true).count()));
    assert!(solved.iter().any(|count| (1..3).contains(count)), "pass@4 must differ from both 0 and 1: {solved:?}");
    assert_eq!(
        [&result["count"], &result["tasks"], &result["by"]["n"]["5"]["solved"]],
        [&json!(72), &json!(12), &json!(solved[5])]
    );

    let figure = |pointer: &str| result.pointer(pointer).unwrap().as_f64().unwrap();
    let pass_at_4 = solved.iter().map(|&count| [0.0, 10.0 / 15.0, 14.0 / 15.0, 1.0][count.min(3)]).sum::<f64>() / 12.0;
    let size = episodes
        .iter()
        .map(|episode| episode["turns"][0]["completion"].as_str().unwrap().chars().count())
        .sum::<usize>();
    assert!((figure("/metrics/pass@4") - pass_at_4).abs() < 1e-12);
    assert!((figure("/metrics/pass@1") - figure("/solve_rate")).abs() < 1e-12);
    assert!((figure("/metrics/size") - size as f64 / 72.0).abs() < 1e-12);
    assert!(
        figure("/solve_rate_interval/0") < figure("/solve_rate")
            && figure("/solve_rate") < figure("/solve_rate_interval/1")
    );

    for (setting, saying) in [
        ("temperature=0", "needs a `temperature` above 0"),
        ("num_generations=2", "at least 4"),
        ("by=['texts']", "did you mean `text`"),
        ("tasks=['al']", "did you mean `all`"),
        ("filter=task.n > 99", "has no tasks"),
        ("metrics.solved=1", "a figure that every suite has"),
    ] {
        project.runner("check b.toml").set(&format!("eval.suites.wide.{setting}")).refuses(&[saying]);
    }
}

/// A reward that is a coin toss for each task and answer, and an evaluation after every step.
fn tossing() -> Project {
    let project = Project::new();
    project.write_rows("tasks.jsonl", (0..12).map(|n| json!({"id": n / 2, "text": format!("Fix {n}"), "n": n})));
    project.write_rows("two.jsonl", (0..6).map(|n| json!({"id": n / 3, "text": format!("Mend {n}"), "n": n})));
    project.extend(
        r#"tasks.two = { type = "file", path = "two.jsonl", holdout = 1 }
tasks.other = { type = "inline", holdout = 1, rows = [{ text = "Other", n = 0 }] }
reward = { terms.size.value = "(answer.text | length + task.n) % 2", solved_when = "reward > 0" }
grpo = { max_steps = 12, learning_rate = 0.1, save_steps = 5 }
[eval]
every_steps = 1
metric = "two.solve_rate"
suites.two = { tasks = ["two"], temperature = 1.0, pass_at = [2], metrics.twice = "2 * task.n" }
suites.other = { tasks = ["other"], temperature = 1.0, num_generations = 8 }"#,
    );
    project
}

#[test]
fn each_half_of_the_families_is_scored_at_the_step_that_the_other_picks() {
    let (project, mut flattered) = (tossing(), 0);
    for seed in 1..4 {
        let run = format!("run-{seed}");
        let printed = project.runner(&format!("run b.toml --out {run} --set seed={seed}")).ok().stdout;
        let episodes = project.rows(&format!("{run}/episodes.jsonl"), "eval");
        let solved = |start: &str| {
            let is_counted =
                |row: &&Value| row["task_id"].as_str().unwrap().starts_with(start) && row["solved"] == true;
            Vec::from_iter(
                (0..=12).map(|step| episodes.iter().filter(is_counted).filter(|row| row["step"] == step).count()),
            )
        };
        let pick = |counts: &[usize]| counts.iter().position(|count| Some(count) == counts.iter().max()).unwrap();
        let [one, two, both, other] = ["two/0#", "two/1#", "two/", "other"].map(solved);
        let (expected, step) = (one[pick(&two)] + two[pick(&one)], pick(&both));
        flattered += both[step] - expected;

        let suites = &project.json(&format!("{run}/summary.json"))["suites"];
        let best = &suites["two"]["best"];
        assert_eq!([&best["step"], &best["solved"], &best["count"]], [step, expected, 12]);
        assert_eq!([&best["mean_reward"], &best["metrics"]["twice"]], [expected as f64 / 12.0, 5.0]);
        assert_eq!(suites["other"]["best"]["solved"], other[step]);
        project.runner(&format!("export {run} --set export.which=best")).ok();
        let shown = [printed, project.runner(&format!("show {run}")).ok().stdout];
        let written = ["export/README.md", "report.html"].map(|name| project.text(&format!("{run}/{name}")));
        for text in shown.iter().chain(&written).filter(|_| both[step] > expected) {
            assert_contains(text, &["cross-fitted", &format!("12 ({:.1}%)", expected as f64 / 0.12)]);
        }
    }
    assert!(flattered > 0, "no run tells the two figures apart");
    project.runner("resume run-1 --from 5 --out again").ok();
    project.assert_same_run("run-1", "again");
    assert!(!project.runner("eval run-1 --out last").ok().stderr.contains("picked"));
}

#[test]
fn the_tasks_that_picked_best_do_not_flatter_it_in_a_later_evaluation() {
    let project = tossing();
    let solved = |run: &str, step: &Value| {
        let episodes = project.rows(&format!("{run}/episodes.jsonl"), "eval");
        episodes.iter().filter(|row| row["suite"] == "two" && row["step"] == *step && row["solved"] == true).count()
    };
    let suite = |run: &str| project.json(&format!("{run}/summary.json"))["suites"]["two"].clone();
    let is_flattered = |run: &String| {
        project.runner(&format!("run b.toml --out {run} --set seed={run}")).ok();
        suite(run)["best"]["solved"] != solved(run, &suite(run)["best"]["step"])
    };
    let run = (1..4).map(|seed| seed.to_string()).find(is_flattered).unwrap();
    let best = &suite(&run)["best"];
    let printed = project.runner(&format!("eval {run}/best --out same")).ok();
    assert_eq!(solved("same", &json!(0)), solved(&run, &best["step"]));
    for moment in ["baseline", "best", "final"] {
        assert_eq!(suite("same")[moment]["solved"], best["solved"]);
    }
    let share = |solved: usize| format!("{:.1}%", solved as f64 / 0.12);
    for text in [printed.stdout, project.runner("show same").ok().stdout] {
        let text = String::from_iter(text.lines().filter(|line| line.contains("two")));
        assert_contains(&text, &["cross-fitted", &share(best["solved"].as_u64().unwrap() as usize)]);
        assert!(!text.contains(&share(solved("same", &json!(0)))), "{text}");
    }

    project.runner(&format!("export {run}/best --out copy")).ok();
    let weights = |folder: &str| project.bytes(&format!("{folder}/adapter_model.safetensors"));
    assert_eq!(weights("copy"), weights(&format!("{run}/best")));
    project.runner(&format!("export {run}/checkpoints/step-5")).refuses(&["name the run that it lies in"]);
    let printed = project.runner("eval b.toml --set model.adapter=./copy --out copied").ok();
    assert_contains(&printed.stdout, &["two (tasks that picked these weights)", "other (held-out tasks)"]);
    project.write("two.jsonl", project.text("two.jsonl") + r#"{"id": "new", "text": "New", "n": 1}"#);
    project.runner(&format!("eval {run}/best --out more")).ok();
    assert_eq!([&suite("more")["final"]["tasks"], &suite("more")["picked"]], [&json!(1), &Value::Null]);
}

#[test]
fn a_best_that_no_other_tasks_have_measured_shows_no_figure() {
    let project = tossing();
    project.runner("run b.toml --out run --set eval.metric=other.solve_rate").ok();
    let suite = &project.json("run/summary.json")["suites"]["other"];
    assert!(suite["is_best_cross_fitted"] == false && (1..12).contains(&suite["best"]["step"].as_u64().unwrap()));
    let shown = project.runner("show run").ok().stdout;
    let row = shown.lines().find(|line| line.contains(" best ")).unwrap();
    assert!(row.ends_with("not measured on other tasks") && !row.contains('%'), "{row}");
}
