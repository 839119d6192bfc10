//! Spending rollouts where there is signal: dynamic sampling, and drawing tasks by their solve rate.

use crate::support::{Project, assert_contains};

/// Only tasks whose number divides by 3 have rewards that differ. Of the others, the even ones are always solved.
const UNEVEN: &str = r#"
reward.terms.size.value = "(answer.text | length) % 2 if task.n % 3 == 0 else 1 - task.n % 2"
reward.solved_when = "reward > 0"
grpo = { num_generations = 8, max_steps = 6, save_steps = 2 }
"#;

fn project() -> Project {
    let project = Project::new();
    project.extend(UNEVEN);
    project
}

fn tasks(project: &Project, run: &str) -> Vec<usize> {
    let episodes = project.rows(&format!("{run}/episodes.jsonl"), "grpo");
    episodes.chunks(8).map(|group| group[0]["task_id"].as_str().unwrap()[1..].parse().unwrap()).collect()
}

#[test]
fn dynamic_sampling_trains_on_groups_with_signal_and_reports_all() {
    let project = project();
    project.runner("run b.toml --out dynamic --set grpo.dynamic_sampling=20").ok();
    project.runner("run b.toml --out plain --set grpo.max_steps=40").ok();
    let drawn = tasks(&project, "dynamic");
    assert!(drawn.len() > 24 && drawn == tasks(&project, "plain")[..drawn.len()], "no task of the order is lost");

    let episodes = project.rows("dynamic/episodes.jsonl", "grpo");
    let steps = episodes.chunk_by(|one, other| one["step"] == other["step"]);
    for (metrics, episodes) in project.rows("dynamic/metrics.jsonl", "grpo").iter().zip(steps) {
        let rewards = episodes.iter().map(|episode| episode["reward"].as_f64().unwrap());
        assert_eq!(metrics["reward"], rewards.sum::<f64>() / episodes.len() as f64);
        assert_eq!([&metrics["groups/kept"], &metrics["groups/drawn"]], [2, episodes.len() / 8]);
        for (index, group) in episodes.chunks(8).enumerate() {
            let is_flat = group.iter().all(|episode| episode["reward"] == group[0]["reward"]);
            assert!(group.iter().all(|episode| episode["advantage"].is_null() == is_flat && episode["group"] == index));
        }
    }
    assert_eq!(project.series("dynamic", "grpo", "epoch")[5], drawn.len() as f64 / 12.0);
    assert!(!project.text("dynamic/summary.json").contains("dynamic sampling"));
}

#[test]
fn dynamic_sampling_that_finds_nothing_stops_at_its_bound_and_warns() {
    let project = project();
    let printed =
        project.runner("run b.toml --out run --set grpo.dynamic_sampling=2").set("reward.terms.size.value='1'").ok();
    assert_contains(&printed.stderr, &["dynamic sampling did not find 2 groups"]);
    assert_eq!(project.series("run", "grpo", "groups/drawn"), [6.0; 6]);
    assert_eq!(project.series("run", "grpo", "grad_norm"), [0.0; 6]);
}

#[test]
fn tasks_that_are_always_or_never_solved_are_mostly_passed_over() {
    let project = project();
    project.runner("run b.toml --out run --set grpo.task_sampling=by_solve_rate --set grpo.max_steps=46").ok();
    let drawn = tasks(&project, "run");
    assert_eq!(std::collections::BTreeSet::from_iter(&drawn[..12]).len(), 12, "each task is tried once");
    let with_signal = drawn[12..].iter().filter(|task| *task % 3 == 0).count();
    assert!((56..80).contains(&with_signal), "{with_signal} of 80, where uniform draws would give 27");

    let unsolvable = project.runner("plan a.toml --set grpo.task_sampling=by_solve_rate");
    unsolvable.refuses(&["`grpo.task_sampling` needs to know which answers are solved"]);
}

#[test]
fn a_resume_after_extra_draws_is_exact() {
    let project = project();
    let stages =
        "low = { start_step = 0, weight = '1 if task.n < 7 else 0' }\nall = { start_step = 6, tasks = ['all'] }";
    project.write("c.toml", format!("extends = 'b.toml'\n[curriculum.stages]\n{stages}"));
    let settings = "--set grpo.dynamic_sampling=2 --set grpo.task_sampling=by_solve_rate --set grpo.num_iterations=2";
    project.runner(&format!("run c.toml --out whole {settings} --set grpo.max_steps=12 --set grpo.save_steps=1")).ok();
    for step in [3, 6, 8] {
        project.runner(&format!("resume whole --from {step} --out from-{step}")).ok();
        project.assert_same_run("whole", &format!("from-{step}"));
    }
    assert!(project.rows("whole/metrics.jsonl", "grpo").iter().all(|row| row["drawn/all"] == 1.0));
}
