use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::support::{Project, Runner};

const COMMIT: &str = "0123456789012345678901234567890123456789";
const TOKEN: &str = "hf_sesame";

/// Serves the project's model as `us/open`, and as `us/gated` to whoever has [`TOKEN`].
struct Hub {
    address: String,
    requests: Arc<Mutex<Vec<String>>>,
    /// So many downloads of the weights break off halfway.
    cuts: Arc<AtomicUsize>,
}

impl Hub {
    fn start(project: &Project) -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), project.path("model"));
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
            cuts: Arc::default(),
        };
        let (requests, cuts) = (hub.requests.clone(), hub.cuts.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines: Vec<String> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let Some(request) = lines.first() else { continue };
                requests.lock().unwrap().push(request.clone());
                let path = request.split(' ').nth(1).unwrap();
                let file = std::fs::read(folder.join(path.rsplit('/').next().unwrap()))
                    .ok()
                    .filter(|_| path.trim_start_matches("/datasets").starts_with("/us/"));
                let credentials = lines.iter().find(|line| line.to_lowercase().starts_with("authorization"));
                let (status, body) = match (file, credentials) {
                    (_, None) if path.contains("gated") => (401, Vec::new()),
                    (_, Some(line)) if !line.ends_with(TOKEN) => (403, Vec::new()),
                    (Some(body), _) => (200, body),
                    (None, _) => (404, Vec::new()),
                };
                let headers = format!(
                    "etag: \"{}\"\r\nx-repo-commit: {COMMIT}\r\ncontent-length: {}",
                    String::from_iter(Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}"))),
                    body.len()
                );
                let head = format!("HTTP/1.1 {status} -\r\n{headers}\r\nconnection: close\r\n\r\n");
                let mut length = if request.starts_with("GET") { body.len() } else { 0 };
                if length > 0 && path.ends_with(".safetensors") && cuts.load(SeqCst) > 0 {
                    cuts.fetch_sub(1, SeqCst);
                    length /= 2;
                }
                stream.write_all(&[head.as_bytes(), &body[..length]].concat()).ok();
            }
        });
        hub
    }

    fn runner(&self, project: &Project, arguments: &str) -> Runner {
        let runner = project.runner(arguments).env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1");
        runner.env("HF_HOME", project.path("cache")).env("HF_HUB_OFFLINE", "0")
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

#[test]
fn a_cached_model_needs_no_request_when_offline() {
    let project = Project::new();
    let hub = Hub::start(&project);
    let offline = |arguments: &str| hub.runner(&project, arguments).env("HF_HUB_OFFLINE", "1");
    offline("run a.toml --set model.name=us/open").refuses(&[
        "us/open is not in the cache",
        "cache/hub",
        "HF_HUB_OFFLINE",
    ]);
    assert!(hub.take_requests().is_empty());

    hub.runner(&project, "plan a.toml --set model.name=us/open").ok();
    assert!(hub.take_requests().iter().all(|request| !request.contains(".safetensors")), "a plan downloads no weights");
    offline("run a.toml --set model.name=us/open").refuses(&["model.safetensors of us/open is not in the cache"]);
    hub.runner(&project, "run a.toml --out online --set model.name=us/open").ok();
    assert_eq!(project.json("online/plan.json")["model"]["revision"], COMMIT);
    assert_eq!(project.json("online/final/adapter_config.json")["base_model_name_or_path"], "us/open");

    hub.take_requests();
    offline("run a.toml --out offline --set model.name=us/open").ok();
    project.assert_same_run("online", "offline");
    offline("resume offline --set grpo.max_steps=4").ok();
    offline("export offline --merge").ok();
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_refusal_by_the_hub_says_what_to_do_and_the_token_is_kept_out_of_everything() {
    let project = Project::new();
    let hub = Hub::start(&project);
    let run = || hub.runner(&project, "run a.toml --out run --set model.name=us/gated");
    run().refuses(&["us/gated", "accept its terms", "HF_TOKEN"]);
    assert!(!run().env("HF_TOKEN", "hf_wrong").refuses(&["us/gated", "accept its terms"]).contains("hf_wrong"));
    hub.runner(&project, "run a.toml --set model.name=them/gone").refuses(&["them/gone", "no such model"]);

    let printed = run().env("HF_TOKEN", TOKEN).ok();
    let files = [
        "plan.json",
        "experiment.toml",
        "summary.json",
        "metrics.jsonl",
        "final/adapter_config.json",
        "checkpoints/step-3/state.json",
    ];
    let written = files.map(|name| project.text(&format!("run/{name}")));
    assert!(written.iter().chain([&printed.stdout, &printed.stderr]).all(|text| !text.contains(TOKEN)));
}

#[test]
fn a_download_that_breaks_off_is_tried_again_and_half_a_file_is_never_used() {
    let project = Project::new();
    let hub = Hub::start(&project);
    let run = || hub.runner(&project, "run a.toml --out run --set model.name=us/open");
    hub.cuts.store(5, SeqCst);
    run().fails(&["attempt 3 of 3", "cannot download us/open", "try again"]);
    assert!(!project.path("run").exists());
    run().env("HF_HUB_OFFLINE", "1").refuses(&["model.safetensors of us/open is not in the cache"]);
    run().ok();
    assert_eq!(hub.cuts.load(SeqCst), 0);
    project.runner("run a.toml --out local").ok();
    project.assert_same_run("local", "run");
}

#[test]
fn a_system_without_certificates_can_download() {
    let project = Project::new();
    project.write("certificates/none.pem", "");
    let plan = Hub::start(&project).runner(&project, "plan a.toml --set model.name=us/open");
    plan.env("SSL_CERT_FILE", project.path("certificates/none.pem"))
        .env("SSL_CERT_DIR", project.path("certificates"))
        .ok();
}

#[test]
fn tasks_come_from_a_data_set_on_the_hub() {
    let project = Project::new();
    project.write("model/train.csv", "id,text\na,one\nb,two\n");
    let hub = Hub::start(&project);
    let check = |file: &str| hub.runner(&project, &format!("check a.toml --set tasks.all.path=hf://datasets/{file}"));
    assert!(check("us/bugs@v2/data/train.csv").ok().stdout.contains("2 to train on"));
    assert!(hub.take_requests().iter().any(|request| request.contains("/datasets/us/bugs/resolve/v2/data/train.csv")));
    check("us/bugs@v2/data/train.csv").env("HF_HUB_OFFLINE", "1").ok();
    assert!(hub.take_requests().is_empty());
    check("us/bugs/test.csv").refuses(&["hf://datasets/us/bugs/test.csv", "no such"]);
    check("us/gated/train.csv").refuses(&["HF_TOKEN"]);
    check("us/bugs").refuses(&["does not name a file"]);
}

#[test]
fn a_file_that_is_not_cached_is_not_taken_for_one_that_does_not_exist() {
    const CACHE: &str = "cache/hub/models--us--open";
    let project = Project::new();
    let hub = Hub::start(&project);
    project.runner("run a.toml --out first").ok();
    let cache = |folder: &str, name: &str| {
        project.write(&format!("{CACHE}/snapshots/{COMMIT}/{name}"), project.bytes(&format!("{folder}/{name}")));
    };
    let plan = |key: &str| hub.runner(&project, &format!("plan a.toml --set model.{key}=us/open"));
    let offline = |key: &str| plan(key).env("HF_HUB_OFFLINE", "1");
    project.write(&format!("{CACHE}/refs/main"), COMMIT);
    ["adapter_config.json", "adapter_model.safetensors"].iter().for_each(|name| cache("first/final", name));
    offline("adapter").refuses(&["tokenizer_config.json of us/open is not in the cache", "unset HF_HUB_OFFLINE"]);
    let busy = crate::support::http::serve(|_, _| (503, serde_json::json!({})));
    plan("adapter").env("HF_ENDPOINT", busy).fails(&["tokenizer_config.json of us/open", "503", "try again"]);
    let tree = r#"{"format_version": 1, "files": {"adapter_config.json": {}, "adapter_model.safetensors": {}}}"#;
    project.write(&format!("{CACHE}/trees/{COMMIT}.json"), tree);
    offline("adapter").ok();

    std::fs::remove_dir_all(project.path(&format!("{CACHE}/trees"))).unwrap();
    ["config.json", "tokenizer.json", "tokenizer_config.json"].iter().for_each(|name| cache("model", name));
    for name in ["special_tokens_map.json", "added_tokens.json"] {
        project.write(&format!("{CACHE}/.no_exist/{COMMIT}/{name}"), "");
    }
    offline("name").refuses(&["generation_config.json of us/open is not in the cache"]);
    cache("model", "generation_config.json");
    offline("name").ok();
}

#[test]
fn downloaded_weights_know_what_they_were_trained_on() {
    let project = Project::new();
    project.runner("run a.toml --out run").ok();
    project.write("model/.trained-on", project.bytes("run/final/.trained-on"));
    project.write("tasks.jsonl", project.text("tasks.jsonl") + r#"{"id": "new", "text": "New"}"#);
    let hub = Hub::start(&project);
    for (out, is_offline) in [("online", "0"), ("offline", "1")] {
        let arguments = format!("eval a.toml --out {out} --set model.name=us/open --set tasks.all.holdout=1");
        hub.runner(&project, &arguments).env("HF_HUB_OFFLINE", is_offline).ok();
        assert_eq!(project.json(&format!("{out}/plan.json"))["tasks"]["all"]["holdout"], 1);
    }
    project.write("model/.trained-on", "cut");
    project.runner("plan a.toml").refuses(&[".trained-on is damaged"]);
}
