//! Trackers that are down or set up wrongly. The real ones are among the peers.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::http::serve;
use crate::support::{Project, assert_contains};

#[derive(Default)]
struct Mlflow {
    is_down: bool,
    requests: usize,
    runs: usize,
    metrics: Vec<Value>,
    status: Value,
}

fn start_mlflow(is_down: bool) -> (String, Arc<Mutex<Mlflow>>) {
    let state = Arc::new(Mutex::new(Mlflow { is_down, ..Mlflow::default() }));
    let shared = state.clone();
    let address = serve(move |request, _| {
        let (mut state, body) = (shared.lock().unwrap(), request.json());
        state.requests += 1;
        if state.is_down || request.authorization.as_deref() != Some("Bearer sesame") {
            return (
                if state.is_down { 503 } else { 401 },
                json!({"message": format!("{:?}", request.authorization.filter(|_| !state.is_down))}),
            );
        }
        state.runs += usize::from(request.path.ends_with("runs/create"));
        state.metrics.extend(body["metrics"].as_array().cloned().unwrap_or_default());
        if request.path.ends_with("runs/update") {
            state.status = body["status"].clone();
        }
        (200, json!({"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "r"}}}))
    });
    (address, state)
}

#[test]
fn a_tracker_that_is_down_never_stops_training_and_catches_up_later() {
    let (project, (address, mlflow)) = (Project::new(), start_mlflow(true));
    let runner = |arguments: &str, token: &str| {
        let runner = project.runner(arguments).env("NO_PROXY", "127.0.0.1");
        runner.env("MLFLOW_TRACKING_URI", &address).env("MLFLOW_TRACKING_TOKEN", token)
    };
    let printed = runner("run a.toml --out run --set log.report_to=mlflow", "sesame").ok();
    assert_contains(&printed.stderr, &["cannot report to mlflow", "503", "`runner resume` sends the rest"]);
    assert_eq!(project.json("run/summary.json")["status"], "completed");
    assert_contains(&project.json("run/summary.json")["warnings"].to_string(), &["mlflow does not have the whole run"]);

    mlflow.lock().unwrap().is_down = false;
    let refused = runner("resume run", "wrong-key").refuses(&["wants other credentials"]);
    assert!(!refused.contains("wrong-key"), "{refused}");
    runner("resume run", "sesame").ok();
    runner("resume run --set grpo.max_steps=4", "sesame").ok();
    let requests = mlflow.lock().unwrap().requests;
    runner("resume run", "sesame").ok();
    runner("run a.toml --out smoke --smoke --set log.report_to=mlflow", "sesame").ok();

    let mlflow = mlflow.lock().unwrap();
    let rewards = mlflow.metrics.iter().filter(|metric| metric["key"] == "grpo/reward");
    assert_eq!(
        Vec::from_iter(rewards.map(|metric| metric["value"].as_f64().unwrap())),
        project.series("run", "grpo", "reward")
    );
    assert_eq!((mlflow.runs, mlflow.requests, &mlflow.status), (1, requests, &json!("FINISHED")));
}

#[test]
fn a_password_in_the_address_of_a_dead_server_is_not_repeated() {
    let project = Project::new();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let runner = project.runner("run a.toml --out run --set log.report_to=mlflow").env("NO_PROXY", "127.0.0.1");
    let said = runner.env("MLFLOW_TRACKING_URI", format!("http://me:sesame@127.0.0.1:{port}")).ok().stderr;
    assert!(said.contains("cannot report to mlflow") && !(said + &project.text("run/summary.json")).contains("sesame"));
}

#[test]
fn a_tracker_that_cannot_work_here_is_refused_before_the_run() {
    let project = Project::new();
    let run = || project.runner("run a.toml --out run");
    run().set("log.report_to=MLflow").refuses(&["MLFLOW_TRACKING_URI"]);
    run().set("log.report_to=mlflow").env("MLFLOW_TRACKING_URI", "sqlite:///runs.db").refuses(&["http or https"]);
    run().set("log.report_to=[\"wandb\"]").env("PATH", "").refuses(&["pip install wandb"]);
    run().set("log.report_to=comet").refuses(&["`tensorboard`, `mlflow`, `wandb`"]);
    run().set("grpo.report_to=wandb").refuses(&["`log.report_to`"]);
    run().set("log.api_key=sesame").refuses(&["unknown key `log.api_key`"]);
    assert!(!project.path("run").exists());
}

#[test]
fn going_back_starts_a_tracked_run_without_the_abandoned_steps() {
    let (project, (address, mlflow)) = (Project::new(), start_mlflow(false));
    let runner = |arguments: &str| {
        let runner = project.runner(arguments).env("NO_PROXY", "127.0.0.1").env("MLFLOW_TRACKING_URI", &address);
        runner.env("MLFLOW_TRACKING_TOKEN", "sesame").ok()
    };
    runner("run a.toml --out run --set log.report_to=mlflow --set grpo.save_steps=1");
    mlflow.lock().unwrap().metrics.clear();
    runner("resume run --from 1 --set grpo.max_steps=4");
    let mlflow = mlflow.lock().unwrap();
    let rewards = mlflow.metrics.iter().filter(|metric| metric["key"] == "grpo/reward");
    let rewards = Vec::from_iter(rewards.map(|metric| metric["value"].as_f64().unwrap()));
    assert_eq!((mlflow.runs, rewards), (2, project.series("run", "grpo", "reward")));
}
