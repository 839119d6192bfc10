//! Held out means never trained on, whatever happens to a run and to its data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::{Project, Runner, assert_contains, parse_lines};

/// A term names each episode's task, since rows have no id.
const NUMBERED: &str = "tasks.all.holdout = 0.3\nreward.terms.n = { type = 'expr', value = 'task.n', weight = 0 }\n\
                        grpo = { max_steps = 2, prompts_per_step = 16, num_generations = 2, max_completion_length = 3, save_steps = 1 }";

fn rows(numbers: impl IntoIterator<Item = usize>) -> String {
    numbers.into_iter().map(|n| format!("{}\n", json!({"text": format!("Fix {n}"), "n": n}))).collect()
}

fn numbered(count: usize) -> Project {
    let project = Project::new();
    project.write("tasks.jsonl", rows(0..count));
    project.extend(NUMBERED);
    project
}

fn tasks(run: &Path, phase: &str) -> BTreeSet<usize> {
    let episodes = parse_lines(&std::fs::read_to_string(run.join("episodes.jsonl")).unwrap());
    let of_phase = episodes.iter().filter(|episode| episode["phase"] == phase);
    of_phase.map(|episode| episode["terms"]["n"].as_f64().unwrap() as usize).collect()
}

fn evaluated(project: &Project, arguments: &str) -> BTreeSet<usize> {
    let _ = std::fs::remove_dir_all(project.path("again"));
    project.runner(&format!("eval {arguments} --out again")).ok();
    tasks(&project.path("again"), "eval")
}

#[test]
fn rows_without_an_id_are_split_by_content_and_equal_prompts_stay_together() {
    let project = numbered(60);
    let held_out = evaluated(&project, "b.toml");
    project.write("tasks.jsonl", rows((0..60).rev()));
    assert_eq!(evaluated(&project, "b.toml"), held_out);

    project.write_rows(
        "tasks.jsonl",
        (0..240).map(|id| json!({"id": id, "text": format!("Fix  {}", id % 60), "n": id % 60})),
    );
    let prompts = evaluated(&project, "b.toml").len();
    assert_eq!(project.json("again/plan.json")["tasks"]["all"]["holdout"], 4 * prompts);
    assert!((8..30).contains(&prompts), "{prompts} of 60 are held out");
}

#[test]
fn a_run_is_evaluated_on_all_that_neither_it_nor_its_parent_was_trained_on() {
    let project = numbered(20);
    project.runner("run b.toml --out parent").ok();
    let held_out = tasks(&project.path("parent"), "eval");
    assert_eq!(evaluated(&project, "parent --set tasks.all.holdout=1"), held_out);
    assert_eq!(
        evaluated(&project, "parent/checkpoints/step-1 --set tasks.all.holdout=1 --set prompt.system=Other"),
        held_out
    );

    project.write("more.jsonl", rows(20..40));
    project.runner("export parent --out copied").ok();
    project.runner("run b.toml --out child --set tasks.all.path=more.jsonl --set model.adapter=./copied").ok();
    project.write("test.jsonl", rows(0..50));
    let unseen = BTreeSet::from_iter(held_out.into_iter().chain(tasks(&project.path("child"), "eval")).chain(40..50));
    assert_eq!(evaluated(&project, "child --set tasks.all.path=test.jsonl"), unseen);
    assert_contains(&project.json("again/summary.json")["warnings"].to_string(), &["do not count as held out"]);
}

#[test]
fn eval_takes_the_weights_that_it_is_asked_for() {
    let project = numbered(20);
    project.runner("run b.toml --out run").ok();
    for (arguments, adapter) in [
        ("run", "final"),
        ("run/best", "best"),
        ("run --set export.which=best", "best"),
        ("run --set model.adapter=run/checkpoints/step-1", "step-1"),
    ] {
        evaluated(&project, arguments);
        assert!(project.json("again/plan.json")["experiment"]["model"]["adapter"].as_str().unwrap().ends_with(adapter));
    }
    evaluated(&project, "run --unset model.adapter");
    assert!(project.json("again/plan.json")["experiment"]["model"]["adapter"].is_null());
    let mut weights = project.bytes("model/model.safetensors");
    *weights.last_mut().unwrap() ^= 0x80;
    project.write("model/model.safetensors", weights);
    project.runner("eval run").refuses(&["not those that the run began with"]);
}

#[test]
fn an_episode_that_cannot_be_scored_stays_in_the_count_and_no_rate_is_made_up() {
    let project = Project::new();
    let command = r#"grep -q '"n":[01][,}]' && exit 1; echo '{"reward": 1, SOLVED}'"#;
    for (solved, rate) in [(r#""solved": true"#, json!(10.0 / 12.0)), (r#""other": 0"#, json!(null))] {
        let command = command.replace("SOLVED", solved);
        project.extend(&format!(
            "tasks.all.holdout = 1\nenv = {{ type = 'command', command = {command:?} }}\nreward.terms.size.value = 'outcome.reward'"
        ));
        let printed = project.runner(&format!("eval b.toml --out {}", rate.is_null())).ok().stdout;
        let result = &project.json(&format!("{}/summary.json", rate.is_null()))["suites"]["holdout"]["final"];
        assert_eq!(
            [&result["count"], &result["errors"], &result["mean_reward"]],
            [&json!(12), &json!(2), &json!(10.0 / 12.0)]
        );
        assert_eq!((&result["solve_rate"], printed.contains("solved")), (&rate, !rate.is_null()));
    }
}

fn adapters(folder: &Path, found: &mut BTreeSet<Vec<u8>>) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true if path.ends_with("final") => {
                _ = found.insert(std::fs::read(path.join("adapter_model.safetensors")).unwrap())
            }
            true => adapters(&path, found),
            false => {}
        }
    }
}

/// A command may be refused if the data has changed, or if nothing is left to evaluate. It may not fail in any other way.
#[test]
fn no_history_loses_a_finished_model_or_evaluates_a_trained_prompt() {
    let mut done = BTreeMap::<usize, usize>::new();
    for seed in 0..4 {
        let (project, mut draws) = (numbered(24), blake3::Hasher::new().update(&[seed]).finalize_xof());
        let mut draw = |bound: usize| {
            let mut byte = [0];
            draws.fill(&mut byte);
            usize::from(byte[0]) % bound
        };
        let mut root = project.path("home");
        std::fs::create_dir(&root).unwrap();
        for name in ["a.toml", "b.toml", "tasks.jsonl", "model"] {
            std::fs::rename(project.path(name), root.join(name)).unwrap();
        }
        // For each run, the tasks that its parents were trained on.
        let (mut runs, mut finished, mut data) =
            (Vec::<BTreeSet<usize>>::new(), BTreeSet::new(), Vec::from_iter(0..24));
        // For each run, the data that it began with.
        let mut read = Vec::<Vec<usize>>::new();
        for turn in 0..20 {
            let (action, chosen, new) =
                (if runs.is_empty() { 0 } else { draw(9) }, draw(runs.len().max(1)), runs.len());
            // The newest run is the likeliest to have its data still.
            let chosen = if draw(2) == 0 { new.saturating_sub(1) } else { chosen };
            let seen = |root: &PathBuf, run: usize| &runs[run] | &tasks(&root.join(format!("r{run}")), "grpo");
            let (command, inherited) = match action {
                0 => (format!("run b.toml --out r{new} --set seed={turn}"), Some(BTreeSet::new())),
                1 => {
                    (format!("run b.toml --out r{new} --set model.adapter=r{chosen}/final"), Some(seen(&root, chosen)))
                }
                2 => (format!("resume r{chosen} --set grpo.max_steps={}", 3 + turn / 4), None),
                3 => (format!("resume r{chosen} --from {} --set grpo.max_steps={}", draw(3), 3 + turn / 4), None),
                4 => (format!("resume r{chosen} --from 1 --out r{new}"), Some(runs[chosen].clone())),
                5 => (
                    format!("eval r{chosen} --out e{turn} --set tasks.all.holdout={}", ["0.3", "0.7", "1"][draw(3)]),
                    None,
                ),
                6 => (format!("export r{chosen} --out x{turn}"), None),
                7 => {
                    let moved = project.path(&format!("home-{turn}"));
                    std::fs::rename(std::mem::replace(&mut root, moved.clone()), moved).unwrap();
                    continue;
                }
                _ => {
                    data.remove(draw(data.len()));
                    data.insert(draw(data.len()), if draw(2) == 0 { 100 + turn } else { data[0] });
                    std::fs::write(root.join("tasks.jsonl"), rows(data.clone())).unwrap();
                    continue;
                }
            };
            let output = Runner::new(&root, &command).0.output().unwrap();
            let context = format!("seed {seed}, {command}: {}", String::from_utf8_lossy(&output.stderr));
            let may_refuse = action > 1 && (read[chosen] != data || action == 5 && context.contains("held out"));
            assert!(output.status.success() || may_refuse && output.status.code() == Some(2), "{context}");
            if output.status.success() {
                *done.entry(action).or_default() += 1;
                assert!(
                    action != 5 || tasks(&root.join(format!("e{turn}")), "eval").is_disjoint(&seen(&root, chosen)),
                    "{context}"
                );
                read.extend(inherited.is_some().then(|| data.clone()));
                runs.extend(inherited);
            }
            for (run, inherited) in runs.iter().enumerate() {
                let run = root.join(format!("r{run}"));
                assert!(tasks(&run, "eval").is_disjoint(&(inherited | &tasks(&run, "grpo"))), "{context}");
            }
            let mut present = BTreeSet::new();
            adapters(&root, &mut present);
            assert!(finished.is_subset(&present), "a finished model is lost: {context}");
            finished = present;
        }
    }
    assert_eq!(done.len(), 7, "some command never succeeded: {done:?}");
}
