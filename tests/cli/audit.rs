use serde_json::json;

use crate::support::{Project, assert_contains};

fn project(settings: &str) -> Project {
    let project = Project::new();
    let task = |n: i64| {
        let cases = json!([{"input": [0], "expected_output": 0}, {"input": [1], "expected_output": n}]);
        json!({"id": format!("t{n}"), "text": n.to_string(), "cases": cases, "fixed_code": format!("f = lambda x: {n} * x"), "buggy_code": "f = lambda x: x"})
    };
    project.write_rows("tasks.jsonl", (2..6).map(task));
    project.extend(&format!(
        "unset = ['reward.terms']\nanswer.type = 'code_block'\nreward.terms.tests.type = 'pass_rate'\n\
         env = {{ type = 'python_tests', function = 'f', cases = '{{{{ task.cases }}}}' }}\n{settings}"
    ));
    project
}

fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn check_prints_each_term_for_each_kind_of_answer() {
    let project = project("");
    let printed = project.runner("check b.toml").ok();
    let table = "answer reference empty unchanged prints PASS solved 4/4 0/4 0/4 0/4 mean reward 1.000 0.000 0.500 0.000 tests 1.000";
    assert_contains(&squeezed(&printed.stdout), &[table, "is valid"]);
    assert_eq!(printed.stderr, "");
    let said = project.runner("check b.toml --set reward.terms.syntax.type=python_syntax").ok().stderr;
    assert_contains(
        &said,
        &["the unchanged answer repairs nothing, and earns 1.50 on average against the reference's 2.00"],
    );
}

#[test]
fn a_reward_that_can_be_fooled_or_a_wrong_reference_is_refused() {
    let project = project("");
    let check = |setting: &str| project.runner("check b.toml").set(setting);
    // Where the code runs, printing a verdict is a cheat, which is never solved.
    check("reward.solved_when='PASS' in outcome.output or outcome.pass_rate == 1").ok();
    check("reward.solved_when='PASS' in answer.text or outcome.pass_rate == 1")
        .set("env.when='PASS' not in answer.text")
        .refuses(&["the prints PASS answer counts as solved for 4 of 4"]);
    check("reward.solved_when=outcome.passed == outcome.total")
        .set("env.when=answer.valid")
        .refuses(&["the empty answer counts as solved"]);
    check("reward.solved_when=outcome.pass_rate > 0.2").refuses(&["the unchanged answer counts as solved"]);
    check("check.reference=f = lambda x: 3 * x")
        .refuses(&["is not solved for 3 of 4 tasks (`t2`, `t4`, `t5`): f(1) returned 3, not 2"]);
    check("check.completion=Perhaps {{ code }}").refuses(&["the reference answer is not solved"]);
    assert_contains(&check("check.reference=").ok().stderr, &["no task has a reference"]);
    assert_contains(&check("check.limit=2").ok().stdout, &["2/2"]);
}

#[test]
fn a_run_audits_first_if_it_is_asked_to() {
    let project = project("check.reference = 'f = None'");
    project
        .runner("run b.toml --out run --set check.before_run=refuse")
        .refuses(&["the reference answer is not solved"]);
    assert!(!project.path("run").exists());
    project.runner("run b.toml --out run --set check.before_run=warn").ok();
    assert_contains(&project.json("run/summary.json")["warnings"].to_string(), &["the reference answer is not solved"]);
}

#[test]
fn by_default_a_run_leaves_out_tasks_that_fail_the_audit_and_refuses_too_many() {
    let project = Project::new();
    let write = |bad: usize| {
        let task = |n: usize| {
            let (buggy, fixed) = if n >= bad { (0, 1) } else { (n % 2, n % 2) };
            json!({"id": n, "text": n, "buggy_code": format!("f = {buggy}"), "fixed_code": format!("f = {fixed}")})
        };
        project.write_rows("tasks.jsonl", (0..20).map(task));
    };
    project.extend("tasks.all.holdout = 0.5\ngrpo.prompts_per_step = 4\nenv = { type = 'python_tests', asserts = 'assert f == 1' }");
    write(4);
    assert_contains(&project.runner("run b.toml --out run").ok().stderr, &["4 of 20 audited tasks fail the audit"]);
    project.runner("resume run --set grpo.max_steps=4").ok();
    project.runner("eval run --out again").ok();
    for run in ["run", "again"] {
        let episodes = crate::support::parse_lines(&project.text(&format!("{run}/episodes.jsonl")));
        assert!(episodes.iter().all(|episode| episode["task_id"].as_str().unwrap().parse::<usize>().unwrap() >= 4));
    }
    assert_eq!(project.json("run/summary.json")["left_out"], 4);
    write(5);
    project.runner("run b.toml --out refused").refuses(&["5 of 20 audited tasks", "`runner check`"]);
}
