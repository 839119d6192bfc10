use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::{Value, json};

use crate::support::server::{Server, State};
use crate::support::{Project, Runner, assert_contains, column, parse_lines};

const REMOTE: &str = r#"reward.terms.size.type = "env_reward"
prompt.feedback = "{{ outcome.observation.heard }}"
[env]
type = "openenv"
reset = { task_id = "{{ task.n }}" }
action = { text = "{{ answer.text }}" }
"#;

fn start(state: State) -> (Project, Server) {
    let (project, server) = (Project::new(), Server::start(state));
    project.extend(&format!("{REMOTE}url = '{}/'", server.url));
    (project, server)
}

fn sockets(capacity: usize) -> State {
    State { capacity: Some(capacity), ..State::default() }
}

fn runner(project: &Project, arguments: &str) -> Runner {
    project.runner(arguments).env("NO_PROXY", "127.0.0.1")
}

/// Each turn was graded for its own task, in an environment that had seen the turns before it.
#[track_caller]
fn assert_graded_rightly(episodes: &[Value]) {
    assert!(!episodes.is_empty());
    for episode in episodes {
        let task: usize = episode["task_id"].as_str().unwrap()[1..].parse().unwrap();
        for (number, turn) in (1..).zip(episode["turns"].as_array().unwrap()) {
            assert_eq!(
                turn["reward"],
                (100 * task + 10 * number + turn["completion"].as_str().unwrap().chars().count() % 5) as f64
            );
        }
    }
}

#[test]
fn every_episode_is_scored_however_few_sessions_the_server_allows() {
    for (capacity, resets) in [(1, 25..=72), (8, 24..=24)] {
        let (project, server) = start(sockets(capacity));
        runner(&project, "run b.toml --out run --set grpo.max_turns=3 --set env.concurrency=8").ok();
        assert_graded_rightly(&project.rows("run/episodes.jsonl", "grpo"));
        assert!(
            resets.contains(&server.state.resets.load(SeqCst)),
            "an episode is played again only if it lost its session"
        );
        let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
        assert!(
            (0..1000).inspect(|_| pause()).any(|_| server.state.open.load(SeqCst) == 0),
            "a connection stayed open"
        );
    }
    let (project, _server) = start(sockets(0));
    runner(&project, "run b.toml --out run --set env.retries=1").fails(&["capacity", "retry 1 of 1"]);
    assert_eq!(project.text("run/episodes.jsonl"), "");
}

#[test]
fn over_http_an_answer_is_never_graded_as_another_task() {
    let (project, _server) = start(State { shares_one: true, ..State::default() });
    runner(&project, "run b.toml --out shared --set grpo.max_turns=2").ok();
    assert_graded_rightly(&project.rows("shared/episodes.jsonl", "grpo"));
    runner(&project, "check b.toml --set env.transport=ws").refuses(&["refuses WebSocket"]);

    let (project, _server) = start(State::default());
    runner(&project, "run b.toml").refuses(&["a new environment for each request", "`env.echo`"]);
    runner(&project, "check b.toml").set("env.action.note={{ task.id }}").refuses(&["and answered for `0`"]);
    runner(&project, "check b.toml --set env.echo=['episode']").refuses(&["did you mean `episode_id`"]);
    runner(&project, "run b.toml --out echoed --set env.echo=['episode_id']").ok();
    assert_graded_rightly(&project.rows("echoed/episodes.jsonl", "grpo"));
}

#[test]
fn a_server_that_dies_stops_the_run_and_another_can_finish_it() {
    for (state, spare) in [(sockets(4), sockets(2)), (State { shares_one: true, ..State::default() }, sockets(4))] {
        let (project, server) = start(state);
        runner(&project, "run b.toml --out whole").ok();
        server.state.dies_after.store(24 + 10, SeqCst);
        runner(&project, "run b.toml --out run --set env.retries=1").fails(&[
            "retry 1 of 1",
            "grpo step 2",
            "step 1 is saved",
        ]);
        assert_eq!(project.json("run/summary.json")["status"], "failed");
        assert_graded_rightly(&project.rows("run/episodes.jsonl", "grpo"));
        runner(&project, "resume run --set env.health_wait_secs=0.1")
            .fails(&["waiting up to", "not healthy after 0.1 s"]);
        runner(&project, &format!("resume run --set env.url={}", Server::start(spare).url)).ok();
        project.assert_same_run("whole", "run");
    }
}

#[test]
fn what_the_server_cannot_score_has_no_reward_unless_one_is_configured() {
    for state in [sockets(4), State { shares_one: true, ..State::default() }] {
        let (project, _server) = start(state);
        let answers = ["raise", "null", "complain", "true"].map(|text| json!({"task_id": "t1", "completion": text}));
        project.write_rows("answers.jsonl", answers);
        let score = |arguments: &str| {
            runner(&project, &format!("score b.toml --answers answers.jsonl --set env.error_field=error {arguments}"))
        };
        assert_eq!(column(&parse_lines(&score("").exits(1).stdout), "/reward"), json!([0.0, null, null, 1.0]));
        // A server that raises on the control answer too is at fault itself.
        let printed = score("--set check.reference=raise").exits(1).stdout;
        assert_eq!(column(&parse_lines(&printed), "/reward"), json!([null, null, null, 1.0]));
        let rejects_one = score("").set("env.action.text={{ 1 if answer.text == 'raise' else answer.text }}");
        assert_eq!(column(&parse_lines(&rejects_one.exits(1).stdout), "/reward"), json!([0.0, null, null, 1.0]));
        let printed = score("--set env.exception_reward=-2 --set env.default_reward=0.5").ok().stdout;
        assert_eq!(column(&parse_lines(&printed), "/reward"), json!([-2.0, 0.5, -2.0, 1.0]));
        score("--set env.action.text=1").refuses(&["rejects the request as invalid", "VALIDATION_ERROR"]);
        score("--set env.reset.task_id=77").refuses(&["asked for the task `77`"]);
        score("--set env.reset.heard=x --set env.task_field=heard").refuses(&["asked for the task `x`"]);
    }
}

#[test]
fn a_late_reply_is_not_taken_for_the_next_one() {
    let (project, _server) = start(sockets(4));
    project.write_rows(
        "answers.jsonl",
        ["slow", "a", "slow", "ab"].map(|text| json!({"task_id": "t1", "completion": text})),
    );
    let settings = "--set env.timeout_secs=1 --set env.retries=0 --set env.concurrency=1";
    let printed = runner(&project, &format!("score b.toml --answers answers.jsonl {settings}")).ok().stdout;
    assert_eq!(column(&parse_lines(&printed), "/reward"), json!([0.0, 111.0, 0.0, 112.0]));
    assert_contains(&printed, &["no reply in 1 s"]);
}

#[test]
fn tasks_are_listed_reset_and_probed_on_the_server() {
    let (project, server) = start(sockets(2));
    let source = r#"[tasks.all]
type = "openenv"
route = "/tasks"
id_field = "n"
filter = "task.n != 2"
variants = "task.n"
setup.calls = { times = 2, action.text = "{{ random_arguments('f(a: bool, b: list[str])', seed) | length }} {{ task.text }}" }
[prompt]
user = "{{ task.text }}: {{ task.calls | map(attribute='observation.heard') | join('|') }}"
[reward.terms.seen]
type = "python"
function = "seen.py:seen""#;
    project.write("c.toml", format!("extends = 'b.toml'\n{source}"));
    project
        .write("seen.py", "def seen(prompts, id):\n  print(id[-1], prompts[-1][0]['content'])\n  return [0] * len(id)");
    let printed = runner(&project, "check c.toml").ok();
    assert_contains(&printed.stdout, &["4 to train on", "is healthy, over ws"]);
    assert_contains(&printed.stderr, &["3/all-3 Task 3: 2 Task 3|2 Task 3"]);
    runner(&project, "run c.toml --out run").ok();
    runner(&project, "resume run --set grpo.max_steps=4").ok();
    runner(&project, "export run").ok();
    assert!(!project.text("run/export/README.md").contains(&server.url));

    let listed = |more: &str| {
        runner(&project, &format!("check c.toml --set tasks.all.route=/bugs/tasks --set tasks.all.variants=1 {more}"))
    };
    assert_contains(&listed("").ok().stdout, &["4 to train on"]);
    assert_contains(&listed("--set tasks.all.split=test").ok().stdout, &["2 to train on"]);

    let whoami = "check c.toml --set tasks.all.route=whoami --unset tasks.all.id_field --set env.token_variable=SPACE";
    assert_contains(&runner(&project, whoami).env("SPACE", "sesame").ok().stderr, &["sesame/all-1"]);
    runner(&project, whoami).refuses(&["SPACE, which is not set"]);
    let said = runner(&project, "check c.toml --set env.url=http://me:sesame@127.0.0.1:1").refuses(&["password"]);
    assert!(!said.contains("sesame"));
    runner(&project, "check c.toml --set tasks.all.route=/list").refuses(&["/list answers 404"]);
    runner(&project, "check c.toml --unset env --unset reward.terms.size --unset prompt.feedback")
        .refuses(&["needs a server"]);
}

#[test]
fn a_websocket_goes_through_the_proxy_that_http_does() {
    let (project, server) = start(sockets(4));
    let (proxy, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.url.replace("http://", ""));
    let (address, tunnels) = (format!("http://{}", proxy.local_addr().unwrap()), Arc::new(AtomicUsize::new(0)));
    let counted = tunnels.clone();
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\r\n") + "\r\n\r\n";
            let mut server = TcpStream::connect(&target).unwrap();
            if head.starts_with(&format!("CONNECT {target} ")) {
                counted.fetch_add(1, SeqCst);
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            } else {
                server.write_all(head.replace(&format!("http://{target}"), "").as_bytes()).unwrap();
            }
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
            }
        }
    });
    let run = |out: &str| runner(&project, &format!("run b.toml --out {out}")).env("HTTP_PROXY", &address);
    run("direct").ok();
    assert_eq!(tunnels.load(SeqCst), 0);
    run("proxied").env("NO_PROXY", "").env("no_proxy", "").ok();
    assert!(tunnels.load(SeqCst) > 0);
    project.assert_same_run("direct", "proxied");
}
