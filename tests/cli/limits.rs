//! The stated limits, and what must never be printed or written.

use serde_json::json;

use crate::support::{Project, assert_contains, http};

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let project = Project::new();
    let sparse = |name: &str, bytes: u64| std::fs::File::create(project.path(name)).unwrap().set_len(bytes).unwrap();
    sparse("big.toml", (16 << 20) + 1);
    project.runner("check big.toml").refuses(&["big.toml holds more than the limit of 16 MiB"]);
    project.runner("check /dev/zero").refuses(&["limit of 16 MiB"]);
    sparse("big.csv", (1 << 30) + 1);
    project.runner("check a.toml --set tasks.all.path=big.csv").refuses(&["big.csv", "limit of 1024 MiB"]);
    project.runner("score a.toml --answers big.csv").refuses(&["big.csv", "limit of 1024 MiB"]);

    let (long, deep) = ("x".repeat(16 << 20), |open: &str, close: &str| open.repeat(5000) + "1" + &close.repeat(5000));
    for (name, contents, saying) in [
        ("t.jsonl", format!("{{\"text\": \"a\"}}\n{{\"text\": \"{long}\"}}"), ["t.jsonl:2", "limit of 16 MiB"]),
        ("t.csv", format!("id,text\na,{long}"), ["t.csv:2", "limit of 16 MiB"]),
        ("t.jsonl", format!("{{\"text\": {}}}", deep("[", "]")), ["t.jsonl:1", "nested more than 100 deep"]),
    ] {
        project.write(name, contents);
        project.runner(&format!("check a.toml --set tasks.all.path={name}")).refuses(&saying);
    }

    for settings in [format!("seed = {}", deep("[", "]")), format!("{} = 1", deep("a.", ""))] {
        project.extend(&settings);
        project.runner("check b.toml").refuses(&["b.toml", "invalid TOML", "recurs"]);
    }
    project.runner("check a.toml").set(&format!("{}=1", deep("a.", ""))).refuses(&["nested more than 80 deep"]);
    (0..17).for_each(|n| project.write(&format!("{n}.toml"), format!("extends = '{}.toml'", n + 1)));
    project.runner("check 0.toml").refuses(&["more than 16 files deep"]);

    let loops = |count: usize, body: &str| {
        format!("{{% for a in range({count}) %}}{{% for b in range({count}) %}}{body}{{% endfor %}}{{% endfor %}}")
    };
    for (template, saying) in [
        (loops(100_000, ""), "limit of 10 million steps"),
        (loops(100, "{{ 'x' * 1000000 }}"), "limit of 32 MiB"),
        (
            "{% set n = namespace(v='x') %}{% for _ in range(40) %}{% set n.v = n.v ~ n.v %}{% endfor %}".into(),
            "limit of 10 million steps",
        ),
        ("{{ [1] | tojson(indent=1000000000000) }}".into(), "limit of 100"),
        (format!("{{{{ {} }}}}", deep("(", ")")), "nests too deeply"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(), "recursion"),
    ] {
        project.runner("check a.toml").set(&format!("prompt.user={template}")).refuses(&["`prompt.user`", saying]);
    }
}

#[test]
fn packed_files_that_a_pattern_joins_share_one_limit() {
    let project = Project::new();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    std::io::Write::write_all(&mut gzip, &vec![b'x'; 1 << 20]).unwrap();
    let mebibyte = gzip.finish().unwrap();
    (0..3).for_each(|number| project.write(&format!("p-{number}.jsonl.gz"), mebibyte.repeat(400)));
    project.runner("check a.toml --set tasks.all.path=p-*.jsonl.gz").refuses(&["p-*.jsonl.gz", "limit of 1024 MiB"]);
}

#[test]
fn a_runs_log_is_scored_row_by_row() {
    let project = Project::new();
    project.runner("run a.toml --out run").ok();
    let (log, scored) = (project.text("run/episodes.jsonl"), project.runner("score run").ok().stdout);
    // No file of answers could have a row this long, or end with half of one.
    let padded = log.replacen('{', &format!("{{\"padding\": \"{}\", ", "x".repeat(17 << 20)), 1);
    project.write("run/episodes.jsonl", padded + "{\"phase\": ");
    for arguments in ["run", "a.toml --answers run/episodes.jsonl"] {
        assert_eq!(project.runner(&format!("score {arguments}")).ok().stdout, scored);
    }
    project.write("run/episodes.jsonl", &log);
    std::fs::File::options().write(true).open(project.path("run/episodes.jsonl")).unwrap().set_len(2 << 30).unwrap();
    project.runner("score run").refuses(&["line 25 is over the limit of 256 MiB"]);
}

#[test]
fn a_reply_or_an_output_past_its_limit_is_not_read_on() {
    let project = Project::new();
    let address =
        http::serve(|request, _| (200, if request.path == "/tasks" { json!("x".repeat(16 << 20)) } else { json!({}) }));
    project.extend(&format!(
        "env = {{ type = 'openenv', url = '{address}', transport = 'http', retries = 0, action = {{ a = 1 }} }}\n\
         tasks.all = {{ type = 'openenv', route = '/tasks' }}"
    ));
    project.runner("check b.toml").env("NO_PROXY", "127.0.0.1").fails(&["larger than 16 MiB"]);

    project.extend("tasks.all = { type = 'command', command = 'yes é | head -c 300000 >&2; echo last >&2; exit 1' }");
    let said = project.runner("check b.toml").refuses(&["exit status: 1", "last"]);
    assert!(said.chars().count() < 1200);
}

/// Every file under a folder, as text.
fn everything_in(project: &Project, folder: &str) -> String {
    let read = |name: String| match project.path(&name).is_dir() {
        true => everything_in(project, &name),
        false => String::from_utf8_lossy(&project.bytes(&name)).into_owned(),
    };
    project.list(folder).into_iter().map(|name| read(format!("{folder}/{name}"))).collect()
}

#[test]
fn tokens_and_passwords_reach_no_message_run_file_or_sandbox() {
    let project = Project::new();
    let run = |settings: &str| {
        project.extend(settings);
        std::fs::remove_dir_all(project.path("run")).ok();
        let runner = project.runner("run b.toml --out run").env("NO_PROXY", "127.0.0.1");
        runner.env("HF_TOKEN", "sesame-one").env("PASS", "sesame-two")
    };
    let assert_hidden = |said: String, instead: &str| {
        let all = said + &everything_in(&project, "run");
        assert!(
            !all.contains("sesame") && all.contains(instead),
            "{instead} in {}",
            &all[..all.floor_char_boundary(2000)]
        );
    };
    let grade =
        "case $(cat) in *t1*) echo \"$HF_TOKEN is wrong for https://me:$PASS@host\" >&2; exit 1;; esac; echo {}";
    let command = |rate: f64| {
        format!(
            "env = {{ type = 'command', command = '{grade}', max_error_rate = {rate:?} }}\ngrpo.prompts_per_step = 12"
        )
    };
    assert_hidden(run(&command(0.5)).ok().stderr, "*** is wrong for https://me:***@host");
    assert_hidden(run(&command(0.0)).exits(1).stderr, "*** is wrong");

    let judge = "import os\nkey = os.environ['JUDGE_KEY'] = 'sesa' + 'me-three'\nprint('using', key, flush=True)\n\
        def fails(completions): raise OSError(f'401 for {key}')\n\
        def logs(completions, log_extra):\n  log_extra('sent', [[f'with {key}']] * len(completions))\n  return [1] * len(completions)";
    project.write("judge.py", judge);
    let term = |name: &str| format!("reward.terms.judge = {{ type = 'python', function = 'judge.py:{name}' }}");
    assert_hidden(run(&term("logs")).ok().stderr, "with ***");
    assert_hidden(run(&format!("check.before_run = 'off'\n{}", term("fails"))).exits(1).stderr, "401 for ***");

    // The file is read as `dotenv_values` reads it, and no variable is set.
    let settings =
        "export A_KEY=sesame-four # mine\nB_TOKEN = \"sesame\\\"five\"\nPASSWORD='sesame six'\nMODEL=left-as-it-is";
    let keys = "'sesa' + 'me-four', 'sesa' + 'me\"five', 'sesa' + 'me six', 'left-as-it-is'";
    project.write("dotenv.py", "def dotenv_values(path): return open(path).read()");
    for (file, reader) in [("deep/settings", "dotenv_values"), ("deep/.env.local", "open"), (".env", "str")] {
        project.write(file, settings);
        let fails = format!("def fails(completions): raise OSError(' '.join([{keys}]))");
        project.write("judge.py", format!("from dotenv import *\n{reader}({file:?})\n{fails}"));
        let said = run(&format!("check.before_run = 'off'\n{}", term("fails"))).exits(1).stderr;
        assert_hidden(said, "*** *** *** left-as-it-is");
    }

    let address = http::serve(|request, _| match request.path.as_str() {
        "/step" => (500, json!(request.authorization)),
        "/schema" => (404, json!({})),
        _ => (200, json!({})),
    });
    let server = format!(
        "env = {{ type = 'openenv', url = '{address}', transport = 'http', token_variable = 'PASS', action = {{ a = 1 }} }}"
    );
    assert_hidden(run(&server).exits(1).stderr, "Bearer ***");

    let prints = "env = { type = 'python_tests', function = 'f', cases = '[{\"input\": [], \"expected_output\": 1}]', code = 'import os; print(os.environ)' }";
    assert_hidden(run(prints).ok().stderr, "PYTHONHASHSEED");

    let hub = http::serve(|_, _| (400, json!({}))).replace("://", "://me:sesame@");
    let said = run("model.name = 'us/open'")
        .env("HF_HUB_OFFLINE", "0")
        .env("HF_HOME", project.path("cache"))
        .env("HF_ENDPOINT", hub);
    assert!(!said.exits(1).stderr.contains("sesame"));

    for setting in [
        "sandbox.requirements = ['x @ https://me:sesame@host/x.whl']",
        "tasks.all = { type = 'command', command = ['curl', 'https://me:sesame@host'] }",
        "env = { type = 'openenv', url = 'http://me:sesame@host', action = { a = 1 } }",
    ] {
        assert!(!run(setting).refuses(&["b.toml:2", "password"]).contains("sesame"));
    }
}

#[test]
fn terminal_escapes_are_never_printed_raw() {
    let project = Project::new();
    let escapes = "\u{1b}[2J\u{9b}1m\u{7}\r";
    project.write_rows("tasks.jsonl", (0..4).map(|n| json!({"id": format!("{n}{escapes}"), "text": escapes})));
    project.write("r.py", "def show(text):\n    print(text[0])\n    return [0] * len(text)");
    project.extend(
        "name = \"\\u001b[2J\"\nenv = { type = 'command', command = 'cat' }\neval.suites.seen = { split = 'train', by = ['text'] }\n\
         reward.terms.show = { type = 'python', function = 'r.py:show' }",
    );
    project.write_rows("answers.jsonl", [json!({"task_id": format!("0{escapes}"), "completion": escapes})]);
    let formats = ["table", "csv", "json", "markdown", "html"].map(|format| format!("compare run --format {format}"));
    let others =
        ["run b.toml --out run", "plan b.toml", "plan b.toml --json", "check b.toml", "show run", "show run --html"];
    let of_answers = ["show run --episodes", "show run --json", "score b.toml --answers answers.jsonl"];
    for command in others.into_iter().chain(of_answers).chain(formats.iter().map(String::as_str)) {
        let printed = project.runner(command).ok();
        let all = printed.stdout + &printed.stderr;
        assert!(!all.contains(|c: char| c.is_control() && !"\n\t".contains(c)), "{command}: {all:?}");
        if of_answers.contains(&command) || command.starts_with("run") {
            assert_contains(&all, &["[2J"]);
        }
    }
    let scored = project.runner("score b.toml --answers answers.jsonl").json();
    assert_eq!(scored["outcome"]["answer"]["text"], escapes);
}

#[test]
fn a_template_that_would_overflow_the_stack_is_refused() {
    let project = Project::new();
    let wrapped = "{% set n = namespace(v=1) %}{% for _ in range(90000) %}{% set n.v = [n.v] %}{% endfor %}{{ n.v }}";
    for template in [
        format!("{{{{ 1{} }}}}", " + 1".repeat(200_000)),
        format!("{{{{ task{} }}}}", ".id".repeat(200_000)),
        format!("{{{{ {}1 }}}}", "not ".repeat(200_000)),
        format!("{{{{ {}1{} }}}}", "(".repeat(100_000), ")".repeat(100_000)),
        format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(100_000)),
        "{% if 1 %}".repeat(100_000),
        "{% set n = namespace() %}{% set n.me = n %}{{ n }}".into(),
        "{% set n = namespace() %}{% set n.me = [n] %}{{ n | tojson }}".into(),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(),
        "{% include '' %}".into(),
        wrapped.into(),
    ] {
        project.extend(&format!("prompt.user = {}", serde_json::json!(template)));
        project.runner("plan b.toml").refuses(&["prompt.user"]);
        project.write("model/chat_template.jinja", &template);
        project.runner("plan a.toml").refuses(&["chat template"]);
        std::fs::remove_file(project.path("model/chat_template.jinja")).unwrap();
    }
}

#[test]
fn the_memory_plan_counts_episodes() {
    let project = Project::new();
    let plan = |prompts: usize| {
        project.runner(&format!("plan a.toml --set model.max_memory_gb=0.2 --set grpo.prompts_per_step={prompts}"))
    };
    plan(2).ok();
    plan(20_000).refuses(&["prompts_per_step"]);
}
