//! `runner probe`.

use serde_json::json;

use crate::support::{Project, assert_contains};

#[test]
fn a_probe_shows_the_first_steps_of_the_run_and_writes_nothing() {
    let project = Project::new();
    project.extend(
        "tasks.all.holdout = 0.2\nreward.solved_when = 'reward >= 3'\nlog.report_to = 'tensorboard'\n\
         reward.terms.size.value = '(answer.text | length) % 5 if task.n % 2 else 0'\n\
         reward.terms.fixed = { type = 'expr', value = '0' }\ngrpo = { max_steps = 4, learning_rate = 1e-12 }",
    );
    let before = project.list("");
    let probe = project.runner("probe b.toml --json --groups 8").json();
    assert_eq!(project.list(""), before);

    project.runner("run b.toml --out run").ok();
    let mean = |metric: &str| project.series("run", "grpo", metric).iter().sum::<f64>() / 4.0;
    let expected = [8.0, 1.0 - mean("frac_reward_zero_std"), mean("solve_rate"), mean("completions/clipped_ratio")];
    for figures in [&probe, &probe["sources"]["all"]] {
        assert_eq!(
            ["groups", "signal", "solve_rate", "clipped_ratio"].map(|name| figures[name].as_f64().unwrap()),
            expected
        );
        assert_eq!(
            json!([figures["terms"]["size"]["varies"], figures["terms"]["fixed"]["varies"]]),
            json!([expected[1], 0.0])
        );
    }
    let parts = probe["estimated_secs"].as_object().unwrap();
    assert_eq!(Vec::from_iter(parts.keys()), ["start", "eval", "grpo"]);
    assert!(probe["estimated_run_secs"].as_f64() > parts["grpo"].as_f64() && probe["warnings"] == json!([]));

    let words = project.runner("probe b.toml --groups 8").ok().stdout;
    let advice = ["Raise `grpo.max_completion_length` from 12 to 24", "teach nothing yet: `fixed`", "An adapter needs"];
    assert_contains(&words, &[&["with signal", "The run would take about"][..], &advice].concat());
}

#[test]
fn a_probe_warns_of_each_way_in_which_a_run_cannot_learn() {
    let project = Project::new();
    let cases = [
        ("reward = { terms.size.value = '0', solved_when = 'false' }", "nothing is solved", "add easier tasks"),
        ("reward = { terms.size.value = '1', solved_when = 'true' }", "is always solved", "Add harder tasks"),
        ("reward.terms.size.value = 'task.n'", "the rewards are equal", "partial credit"),
        (
            "grpo = { min_completion_length = 12, mask_truncated_completions = true }",
            "every answer is cut off",
            "longer",
        ),
        (
            "unset = 'grpo'\nreward.solved_when = 'false'\nrft.max_completion_length = 8",
            "none of 8 groups",
            "[teacher]",
        ),
    ];
    for (settings, warning, advice) in cases {
        project.extend(settings);
        let printed = project.runner("probe b.toml --groups 4").ok();
        assert_contains(&printed.stderr, &["warning", warning]);
        assert_contains(&printed.stdout, &[advice]);
    }
    project.extend("grpo.learning_rate = 0");
    let probe = project.runner("probe b.toml --groups 4 --json").json();
    assert_contains(&probe["warnings"].to_string(), &["`grpo.learning_rate` is 0"]);
    assert!(!probe["advice"].to_string().contains("suits a whole model"));
}

#[test]
fn a_probe_covers_every_stage() {
    let project = Project::new();
    project.extend(
        "tasks.late = { type = 'inline', rows = [{ text = 'a', n = 99 }] }\nsft = { completion = 'ok', max_steps = 2 }\n\
         reward.terms.size.value = '0 if task.n == 99 else answer.text | length'\ngrpo.num_iterations = 2\ngrpo.max_steps = 8\n\
         curriculum.stages = { a = { start_step = 0, tasks = ['all'] }, b = { start_step = 4, tasks = ['late'] } }",
    );
    let probe = project.runner("probe b.toml --json --groups 8").json();
    let figures =
        [&probe, &probe["sources"]["all"], &probe["sources"]["late"]].map(|one| [&one["groups"], &one["signal"]]);
    assert_eq!(json!(figures), json!([[4, 1.0], [4, 1.0], [4, 0.0]]));

    let alone = project.runner("probe b.toml --json --unset grpo --unset curriculum").json();
    assert!(alone["phase"].is_null() && alone["estimated_secs"]["sft"].as_f64() > Some(0.0));
}

#[test]
fn a_probe_samples_what_the_run_does_after_its_warm_start() {
    let project = Project::new();
    project.extend(
        "sft = { completion = 'ok', max_steps = 30, learning_rate = 1e-2 }\nreward.solved_when = \"answer.text == 'ok'\"\n\
         grpo = { max_steps = 4, learning_rate = 1e-12 }",
    );
    let probe = project.runner("probe b.toml --json --groups 8").json();
    project.runner("run b.toml --out run").ok();
    let solve_rate = project.series("run", "grpo", "solve_rate").iter().sum::<f64>() / 4.0;
    assert!(solve_rate > 0.0);
    assert_eq!(json!([probe["warm_start_steps"], probe["solve_rate"]]), json!([30, solve_rate]));
    assert_eq!(project.runner("probe b.toml --json --groups 8 --unset sft").json()["solve_rate"], 0.0);
}
