use std::collections::BTreeSet;

use serde_json::json;

use crate::support::Project;

fn drawn(project: &Project, run: &str, phase: &str) -> Vec<String> {
    project
        .rows(&format!("{run}/episodes.jsonl"), phase)
        .iter()
        .map(|row| row["task_id"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_broken_row_refuses_with_its_line() {
    let project = Project::new();
    let cases = [
        ("{\"text\": \"b\"", "not valid JSON"),
        ("[1]", "not a JSON object"),
        ("{\"id\": [1], \"text\": \"b\"}", "must be text or a whole number"),
        ("{\"txt\": \"b\"}", "`task.text` in `prompt.user` is undefined"),
    ];
    for (row, cause) in cases {
        project.write("tasks.jsonl", format!("{{\"id\": \"a\", \"text\": \"a\"}}\n\n{row}\n"));
        project.runner("run a.toml").refuses(&[cause, "tasks.jsonl:3"]);
    }
    project.write("tasks.jsonl", "\n");
    project.runner("run a.toml").refuses(&["holds no tasks"]);
}

#[test]
fn files_saved_on_windows_give_the_same_tasks() {
    let project = Project::new();
    let clean = project.runner("plan a.toml --json").json();
    for name in ["a.toml", "tasks.jsonl"] {
        project.write(name, format!("\u{feff}{}", project.text(name).replace('\n', "\r\n  \r\n")));
    }
    let saved = project.runner("plan a.toml --json").json();
    assert_eq!((&saved["tasks"], &saved["experiment"]), (&clean["tasks"], &clean["experiment"]));
}

#[test]
fn a_pattern_joins_files_and_follows_a_project_that_moves() {
    let project = Project::new();
    let row = |id: &str| format!("{}\n", json!({"id": id, "text": id}));
    for (name, id) in [("[a]-2.jsonl", "two"), ("[a]-1.jsonl", "one"), (".[a]-1.jsonl", "hidden"), ("a-3.jsonl", "no")]
    {
        project.write(&format!("old/data/{name}"), row(id));
    }
    project.write("old/b.toml", "extends = '../a.toml'\ntasks.all.path = 'data/*[a]-*.jsonl'\n");
    let listed = crate::support::parse_lines(&project.runner("tasks old/b.toml").ok().stdout);
    assert_eq!(Vec::from_iter(listed.iter().map(|task| &task["task_id"])), ["one", "two"]);
    project.runner("tasks old/b.toml --set tasks.all.path=old/b-*.csv").refuses(&["no file matches", "b-*.csv"]);

    project.runner("run old/b.toml --out old/run").ok();
    std::fs::rename(project.path("old"), project.path("new")).unwrap();
    project.runner("resume new/run --set grpo.max_steps=9").ok();
    project.write("new/data/[a]-2.jsonl", "{");
    project.runner("tasks new/b.toml").refuses(&["[a]-2.jsonl:1"]);
}

#[test]
fn an_id_is_the_id_field_or_else_the_source_and_row() {
    let project = Project::new();
    project.extend(
        "unset = [\"tasks.all\"]\ngrpo = { shuffle_dataset = false, max_steps = 2, num_generations = 2 }\n\
         tasks.a = { type = \"inline\", rows = [{ text = \"x\" }, { id = 7, text = \"x\" }] }\n\
         tasks.b = { type = \"inline\", id_field = \"text\", rows = [{ id = 7, text = \"y\" }] }",
    );
    project.runner("run b.toml --out run").ok();
    assert_eq!(drawn(&project, "run", "grpo"), ["a:1", "a:1", "7", "7", "y", "y", "a:1", "a:1"]);
    project.runner("check b.toml --set tasks.b.id_field=test").refuses(&["has no `test`", "b.toml:5", "`text`"]);
}

#[test]
fn held_out_groups_are_never_trained_on_whatever_the_seed_or_source() {
    let project = Project::new();
    let bugs = |bug: usize| {
        (0..30)
            .map(move |function| format!("f{function}-{bug}"))
            .map(|id| json!({"id": id, "function": id.split('-').next(), "text": id}))
    };
    project.write_rows("tasks.jsonl", bugs(1).chain(bugs(2)));
    project.write_rows("more.jsonl", bugs(3));
    project.extend(
        "tasks.all = { holdout = 0.3, holdout_by = \"function\" }\nunset = [\"grpo.max_steps\"]\n\
         tasks.more = { type = \"file\", path = \"more.jsonl\", holdout_by = \"function\" }\n\
         grpo = { num_train_epochs = 1, prompts_per_step = 3, num_generations = 2, max_completion_length = 2 }",
    );
    project.runner("run b.toml --out one").ok();
    project.runner("eval b.toml --out two --set seed=2").ok();
    let functions = |run, phase| {
        BTreeSet::from_iter(drawn(&project, run, phase).iter().map(|id| id.split('-').next().unwrap().to_owned()))
    };
    let (trained, held_out) = (functions("one", "grpo"), functions("one", "eval"));
    assert!(
        trained.is_disjoint(&held_out) && trained.len() + held_out.len() == 30 && (4..15).contains(&held_out.len())
    );
    assert_eq!(held_out, functions("two", "eval"));
    assert_eq!(drawn(&project, "two", "eval").len(), 2 * held_out.len());
}

#[test]
fn an_epoch_counts_repeats_and_may_be_fractional() {
    let project = Project::new();
    project.extend("unset = [\"grpo.max_steps\"]\ntasks.all.repeat = \"3 if task.n < 2 else task.n % 2\"\ngrpo.prompts_per_step = 1");
    let steps = |set: &str| project.runner("plan b.toml --json").set(set).json()["steps"].clone();
    assert_eq!(
        [
            steps("seed=1"),
            steps("grpo.num_train_epochs=0.5"),
            steps("grpo.num_iterations=2"),
            steps("tasks.all.repeat=2")
        ],
        [33, 6, 66, 72]
    );
    project.runner("run b.toml --out run --set grpo.num_train_epochs=1").ok();
    let drawn = drawn(&project, "run", "grpo");
    let times = |n: usize| drawn.iter().filter(|id| **id == format!("t{n}")).count() / 4;
    assert_eq!([0, 1, 2, 3, 4].map(times), [3, 3, 0, 1, 0]);
    assert_eq!(project.series("run", "grpo", "epoch").last(), Some(&1.0));
    project.runner("check b.toml --set tasks.all.repeat=task.text").refuses(&["must be a whole number", "task `t0`"]);
    project.runner("plan b.toml --set tasks.all.repeat=0").refuses(&["no task is left"]);
}

#[test]
fn undefined_template_names_are_refused_before_weights_load() {
    let project = Project::new();
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    let cases = [
        ("prompt.user = \"{{ task.txet }}\"", "`task.txet`", "`text`"),
        ("prompt.system = \"{% if false %}{{ tsak.text }}{% endif %}\"", "`tsak`", "`task`"),
        ("prompt.user = \"{{ answer.code }}\"", "`answer`", "`task`"),
        ("reward.terms.size.value = \"0 and answer.cod\"", "`answer.cod`", "`code`"),
        ("reward.solved_when = \"outcome.pass_rate == 1\"", "`outcome.pass_rate`", "undefined"),
        ("sft.completion = \"{{ task.fix }}\"", "`task.fix`", "`sft.completion`"),
        ("reward.terms.size.value = \"{{ 1 }}\"", "not valid Jinja", "bare expression"),
    ];
    for (settings, name, hint) in cases {
        project.extend(settings);
        project.runner("run b.toml").refuses(&[name, hint, "b.toml:2"]);
    }
}

#[test]
fn a_list_is_shortened_to_the_limit_that_holds_for_its_task() {
    let project = Project::new();
    let rows = [("short", 2, 5), ("long", 9, 5), ("hopeless", 2, 50)].map(|(id, count, length)| {
        serde_json::json!({"id": id, "parts": vec!["x".repeat(length); count]}).to_string() + "\n"
    });
    project.write("parts.jsonl", rows.concat());
    project.write("held.jsonl", serde_json::json!({"id": "held", "parts": vec!["yyyyy"; 9]}).to_string());
    project.write(
        "parts.toml",
        r#"
        model.name = "./model"
        tasks.own = { type = "file", path = "parts.jsonl" }
        tasks.held = { type = "file", path = "held.jsonl", holdout = 1 }
        prompt = { text = "{{ task.parts | join }}", shorten = "parts", overlong = "skip" }
        reward.terms.none = { type = "expr", value = "0" }
        check.before_run = "off"
        grpo = { max_steps = 1, prompts_per_step = 2, max_prompt_length = 22, max_completion_length = 2 }
        eval.suites.holdout.max_prompt_length = 37
        log.token_ids = true
        "#,
    );
    assert!(project.runner("plan parts.toml").ok().stdout.contains("2 to train on"));
    project.runner("run parts.toml --out run").ok();
    assert_eq!(project.json("run/plan.json")["tasks"]["own"]["train"], 2);
    let episodes = [project.rows("run/episodes.jsonl", "grpo"), project.rows("run/episodes.jsonl", "eval")].concat();
    let lengths = std::collections::BTreeMap::from_iter(episodes.iter().map(|episode| {
        (episode["task_id"].as_str().unwrap(), episode["turns"][0]["prompt_ids"].as_array().unwrap().len())
    }));
    assert_eq!(lengths, [("held", 35), ("long", 20), ("short", 10)].into());
    project.runner("plan parts.toml --set prompt.shorten=id").refuses(&["`id`", "no list"]);
    project.runner("plan parts.toml --set prompt.shorten=part").refuses(&["did you mean `parts`"]);
}

#[test]
fn an_overlong_prompt_refuses_or_skipped_and_never_cut() {
    let project = Project::new();
    project.extend("grpo.max_prompt_length = 40\nlog.token_ids = true");
    project.runner("run b.toml --out run --set prompt.overlong=skip --set grpo.max_steps=6").ok();
    assert!(project.json("run/summary.json")["warnings"][0].as_str().unwrap().starts_with("skipped 7 of 12 tasks"));
    for episode in project.rows("run/episodes.jsonl", "grpo") {
        let n: usize = episode["task_id"].as_str().unwrap()[1..].parse().unwrap();
        assert!(n < 5 && episode["turns"][0]["prompt_ids"].as_array().unwrap().len() == 26 + 3 * n);
    }
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    project.runner("run b.toml").refuses(&[
        "task `t5`",
        "tasks.jsonl:6",
        "has 41 tokens",
        "is 40",
        "b.toml:2",
        "prompt.overlong",
    ]);
    project.runner("run a.toml --set grpo.max_completion_length=480").refuses(&[
        "task `t3`",
        "35 tokens",
        "adds 480",
        "takes 512",
    ]);
    project.runner("run a.toml --set sft.completion=abc --set sft.max_length=30").refuses(&[
        "task `t0`",
        "31 tokens",
        "is 30",
    ]);
}
