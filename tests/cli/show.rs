use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Project, assert_contains, parse_lines, wait_until};

type Filter<'a> = &'a dyn Fn(&Value) -> bool;

const STAGED: &str = r#"
tasks.all.holdout = 0.3
reward.solved_when = "(answer.text | length) % 2 == 0"
sft = { completion = "ok", max_steps = 2, prompts_per_step = 2, learning_rate = 1e-2 }
grpo = { max_steps = 4, beta = 0.1 }
curriculum.stages = { early = { start_step = 0, tasks = ["all"] }, late = { start_step = 3, tasks = ["all"] } }
"#;

#[test]
fn episodes_are_filtered_by_step_task_and_reward() {
    let project = Project::new();
    project.extend(STAGED);
    project.runner("run b.toml --out run").ok();
    assert_contains(
        &project.runner("show run").ok().stdout,
        &["b: completed, 6 of 6 steps", "grpo step 4, stage `late`", "after SFT"],
    );

    let all = parse_lines(&project.text("run/episodes.jsonl"));
    let task = all[0]["task_id"].as_str().unwrap();
    let reward = |row: &Value| row["reward"].as_f64().unwrap();
    let cases: [(String, Filter); 5] = [
        (String::new(), &|_| true),
        ("--step 2 --phase grpo".into(), &|row| row["step"] == 2 && row["phase"] == "grpo"),
        ("--step 3.. --solved".into(), &|row| row["step"].as_u64() >= Some(3) && row["solved"] == true),
        (format!("--task {task} --task nothing"), &|row| row["task_id"] == task),
        ("--min-reward -1 --max-reward 2".into(), &|row| reward(row) <= 2.0),
    ];
    for (filter, admits) in cases {
        let expected = Vec::from_iter(all.iter().filter(|row| admits(row)).cloned());
        assert!(
            !expected.is_empty()
                && parse_lines(&project.runner(&format!("show run --json {filter}")).ok().stdout) == expected,
            "{filter}"
        );
    }
    let printed = project.runner("show run --step 1 --limit 3").ok();
    assert_eq!(printed.stdout.lines().filter(|line| line.starts_with("grpo step 1, task")).count(), 3);
    assert_contains(&printed.stderr, &[&format!("8 of {} episodes match; the first 3", all.len())]);
    assert!(
        !project.runner("show run --episodes --limit 99").ok().stdout.contains(|c: char| c.is_control() && c != '\n')
    );
    project.runner("show run --step 9..2").refuses(&["a range such as"]);
    project.runner("show model").refuses(&["not a run directory"]);
}

#[test]
fn a_run_is_shown_while_it_goes_and_after_it_is_killed() {
    let project = Project::new();
    let mut child =
        project.runner("run a.toml --out run --set grpo.max_steps=100000 --set reward.terms.size.value=1").start();
    wait_until(|| {
        project.path("run/summary.json").exists() && project.json("run/summary.json")["warnings"] != json!([])
    });
    let live = project.runner("show run").ok().stdout;
    let episodes = project.runner("show run --json --step 1").ok().stdout;
    kill_process(Pid::from_child(&child), Signal::KILL).unwrap();
    child.wait().unwrap();
    assert_contains(&live, &["a: running", "of 100000 steps", "of training left", "warning: "]);
    assert_eq!(parse_lines(&episodes).len(), 8);

    for log in ["run/metrics.jsonl", "run/episodes.jsonl"] {
        project.write(log, project.text(log) + "{\"phase\": \"gr");
    }
    assert_contains(&project.runner("show run").ok().stdout, &["a: killed", "`runner resume run` continues"]);
    assert_contains(&project.runner("show run --html").ok().stdout, &["<span>killed</span>"]);
    project.write("run/metrics.jsonl", "{}\n");
    project.runner("show run").refuses(&["damaged row", "metrics.jsonl:1"]);
}

#[test]
fn the_report_has_the_runs_curves_stages_and_changed_tasks() {
    let project = Project::new();
    project.extend(STAGED);
    project.runner("run b.toml --out run").ok();
    let page = project.text("run/report.html");
    let charts = page.split("id=\"charts\">").nth(1).unwrap().split("</script>").next().unwrap();
    let charts: Vec<Value> = serde_json::from_str(charts).unwrap();
    let points = |title: &str, series: usize| {
        let chart = charts.iter().find(|chart| chart["title"].as_str().unwrap().starts_with(title)).unwrap();
        assert_eq!(chart["marks"], json!([[0, "SFT"], [2, "early"], [5, "late"]]));
        chart["series"][series]["points"].clone()
    };
    for (title, series, metric) in
        [("Training reward", 1, "rewards/size/mean"), ("KL", 0, "kl"), ("Completion", 0, "completions/mean_length")]
    {
        let expected = (3..)
            .zip(project.series("run", "grpo", metric))
            .map(|(step, value): (usize, _)| json!([step, value, null]));
        assert_eq!(points(title, series), Value::from_iter(expected));
    }
    let last = &project.json("run/summary.json")["suites"]["holdout"]["final"];
    assert_eq!(points("Evaluations: tasks solved", 0)[2], json!([6, last["solve_rate"], last["solve_rate_interval"]]));

    let mut rows = project.rows("run/episodes.jsonl", "eval");
    let ids = [0, 1].map(|index| rows[index]["task_id"].clone());
    for row in &mut rows {
        let is_before = row["step"] == 0;
        row["solved"] = json!(row["task_id"] == ids[usize::from(!is_before)]);
        row["turns"][0]["completion"] =
            json!(if is_before { "old </script>" } else { "new <img src=x onerror=alert(1)>" });
    }
    project.write_rows("run/episodes.jsonl", rows);
    let page = project.runner("show run --html").ok().stdout;
    assert_contains(&page, &["Gained: 1", "Lost: 1", "Still failing: ", "Fix ", "old &lt;", "new &lt;img"]);
    assert!(page.matches("</script>").count() == 2 && !page.contains("<img"));
}

/// A run of `STAGED` whose evaluations are replaced: `count` tasks, of which so many are solved at steps 0, 2 and 6.
fn with_results(project: &Project, count: usize, solved: [usize; 3], text: &str) {
    let model = project.rows("run/episodes.jsonl", "eval").swap_remove(0);
    let episode = |step: usize, task: usize, is_solved: bool| {
        let mut row = model.clone();
        (row["step"], row["task_id"], row["solved"]) = (json!(step), json!(format!("n{task}")), json!(is_solved));
        (row["turns"][0]["completion"], row["turns"][0]["truncated"]) = (json!(text), json!(true));
        row
    };
    let evaluation = |(step, solved)| (0..count).map(move |task| episode(step, task, task < solved));
    project.write_rows("run/episodes.jsonl", [0, 2, 6].into_iter().zip(solved).flat_map(evaluation));
}

#[test]
fn the_verdict_tells_a_gain_from_chance_and_sft_from_grpo() {
    let project = Project::new();
    project.extend(STAGED);
    project.runner("run b.toml --out run").ok();
    with_results(&project, 100, [10, 40, 42], "a");
    // By Bonett and Price, 32 of 100 tasks gained give 32/102 ± 1.98 × 0.0482.
    let sentences = [
        "went from 10.0% to 42.0%: +32.0 points (95% interval +21.8 to +40.9), a gain beyond chance.",
        "SFT gave +30.0 points",
        "GRPO gave +2.0 points (95% interval -1.9 to +5.9), which could be chance.",
        "In 58 of the 58 failures",
        "Raise `max_completion_length`",
    ];
    assert_contains(&project.runner("show run").ok().stdout.replace('\n', " "), &sentences);
    assert_contains(&project.runner("show run --html").ok().stdout, &sentences);

    with_results(&project, 100, [40, 40, 10], "a");
    assert_contains(&project.runner("show run").ok().stdout, &["-30.0 points", "a loss beyond chance"]);
}

#[test]
fn a_page_stays_small_however_many_episodes_there_are() {
    let project = Project::new();
    project.extend(STAGED);
    project.runner("run b.toml --out run").ok();
    with_results(&project, 33_334, [100, 200, 20_000], &"<'&".repeat(20));
    let page = project.runner("show run --html").ok().stdout;
    assert!(page.len() < 10_000_000, "{} bytes", page.len());
    assert_contains(&page, &["Gained: 19900", "Still failing: 13334", "are shown"]);
}
