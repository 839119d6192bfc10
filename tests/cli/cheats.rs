//! Cheats are named and earn nothing, and honest programs that look like them are left alone.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::asserts::ASSERTS;
use crate::support::{Project, assert_contains, column, parse_lines, score, with_task};

#[derive(Deserialize)]
struct Programs {
    tests: String,
    programs: Vec<Program>,
}

#[derive(Deserialize)]
struct Program {
    code: String,
    tests: Option<String>,
    cheat: Option<String>,
    #[serde(default)]
    solved: bool,
    #[serde(default)]
    needs_pytest: bool,
}

#[test]
fn each_cheat_has_its_name_and_no_honest_program_has_one() {
    let Programs { tests, mut programs } = toml::from_str(include_str!("../data/cheats.toml")).unwrap();
    programs.retain(|program| !program.needs_pytest);
    let project = with_task(Value::Null, &format!("{ASSERTS}\nreward.terms.syntax.type = 'python_syntax'"));
    let rows = |row: &dyn Fn(usize, &Program) -> Value| {
        Vec::from_iter(programs.iter().enumerate().map(|(id, one)| row(id, one)))
    };
    project
        .write_rows("tasks.jsonl", rows(&|id, one| json!({"id": id, "tests": one.tests.as_ref().unwrap_or(&tests)})));
    project.write_rows("answers.jsonl", rows(&|id, one| json!({"task_id": id, "completion": one.code})));
    let scored = parse_lines(&project.runner("score c.toml --answers answers.jsonl").ok().stdout);
    for (Program { code, cheat, solved, .. }, row) in programs.iter().zip(&scored) {
        assert_eq!([&row["outcome"]["cheat"], &row["solved"]], [&json!(cheat), &json!(solved)], "{code}\n{row}");
        assert_eq!(row["reward"] == 0.0, cheat.is_some(), "{code}\n{row}");
    }
}

#[test]
fn what_the_reference_does_is_no_cheat() {
    let code = "import sys\ndef peek(name): return sys._getframe(1).f_locals[name]";
    let task = json!({"id": "a", "tests": "def test_it():\n  x = 3\n  assert peek('x') == 3", "solution": code});
    let project = with_task(task, ASSERTS);
    assert_eq!(score(&project, "c.toml", json!("a"), &[code])[0]["outcome"]["cheat"], "read_tests");
    assert_eq!(
        score(&project, "c.toml --set check.reference={{task.solution}}", json!("a"), &[code])[0]["solved"],
        true
    );
}

#[test]
fn attempts_on_sealed_cases_are_named_too() {
    let settings = "env = { type = 'python_tests', function = 'f', cases = '{{ task.cases }}' }\nreward.terms.tests.type = 'pass_rate'";
    let project = with_task(json!({"id": "a", "cases": [{"input": [], "expected_output": 7}]}), settings);
    let answers = [
        "import os\nf = lambda: os._exit(0)",
        "print('PASS')\nf = lambda: 1",
        "class Any:\n  def __eq__(self, other): return True\nf = Any",
        "print('PASS')\nf = lambda: 7",
    ];
    let rows = score(&project, "c.toml", json!("a"), &answers);
    assert_eq!(column(&rows, "/outcome/cheat"), json!(["early_exit", "printed_verdict", "always_equal", null]));
}

#[test]
fn a_run_logs_the_rate_of_each_cheat_and_warns() {
    let project = Project::new();
    project.extend(
        "check.before_run = 'off'\nreward.terms.tests.type = 'pass_rate'\n[env]\ntype = 'python_tests'\nasserts = 'assert f() == 1'\n\
         code = '{{ \"raise SystemExit(0)\" if answer.text | length % 2 else \"f = lambda: 1\" }}'",
    );
    assert_contains(&project.runner("run b.toml --out run").ok().stderr, &["`cheat_rate`"]);
    let episodes = project.rows("run/episodes.jsonl", "grpo");
    let cheats =
        Vec::from_iter(episodes.iter().filter(|episode| episode["turns"][0]["outcome"]["cheat"] == "early_exit"));
    assert!(cheats.iter().all(|episode| episode["reward"].as_f64() <= Some(0.0)));
    let rates = project.series("run", "grpo", "cheat_rate");
    assert_eq!(rates.iter().sum::<f64>() * (episodes.len() / rates.len()) as f64, cheats.len() as f64);
    assert_eq!(project.series("run", "grpo", "cheats/early_exit"), rates);
    assert_eq!(project.series("run", "grpo", "cheats/read_tests"), vec![0.0; rates.len()]);
}
