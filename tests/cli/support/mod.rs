//! A scratch project with a model, tasks and an experiment, and ways to run the binary in it.

pub mod http;
pub mod model;
pub mod server;

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

/// `a.toml`. Tests that name a line count on this layout.
const EXPERIMENT: &str = r#"seed = 1
model = { name = "./model", dtype = "f32" }
lora = { r = 8, alpha = 16 }
tasks.all = { type = "file", path = "tasks.jsonl" }
prompt.user = "{{ task.text }}"
reward.terms.size = { type = "expr", value = "(answer.text | length) % 5" }

[grpo]
max_steps = 3
prompts_per_step = 2
num_generations = 4
max_completion_length = 12
learning_rate = 1e-3
"#;

pub struct Project(TempDir);

impl Project {
    pub fn new() -> Self {
        Self::with_model(json!({}))
    }

    pub fn with_model(changes: Value) -> Self {
        let project = Self(TempDir::with_prefix("prüfung ").unwrap());
        model::write(&project.path("model"), changes);
        project.write("a.toml", EXPERIMENT);
        let task = |n: usize| json!({"id": format!("t{n}"), "text": format!("Fix {n}: {}", "x; ".repeat(n)), "n": n});
        project.write_rows("tasks.jsonl", (0..12).map(task));
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    /// Writes `b.toml`, which extends `a.toml`. `settings` start on its line 2.
    pub fn extend(&self, settings: &str) {
        self.write("b.toml", format!("extends = \"a.toml\"\n{settings}"));
    }

    /// Sets fields of a JSON file.
    pub fn patch(&self, name: &str, changes: Value) {
        let mut value = self.json(name);
        value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.write(name, value.to_string());
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    /// The rows of a log that belong to `phase`.
    pub fn rows(&self, name: &str, phase: &str) -> Vec<Value> {
        parse_lines(&self.text(name)).into_iter().filter(|row| row["phase"] == phase).collect()
    }

    /// One metric of a run, step by step.
    pub fn series(&self, run: &str, phase: &str, metric: &str) -> Vec<f64> {
        self.rows(&format!("{run}/metrics.jsonl"), phase).iter().map(|row| row[metric].as_f64().unwrap()).collect()
    }

    pub fn tensors(&self, name: &str) -> HashMap<String, Tensor> {
        candle_core::safetensors::load(self.path(name), &Device::Cpu).unwrap()
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `arguments` are split at spaces.
    pub fn runner(&self, arguments: &str) -> Runner {
        Runner::new(self.0.path(), arguments)
    }

    /// Those whose current folder is in the project.
    #[cfg(target_os = "linux")]
    pub fn processes(&self) -> Vec<rustix::process::Pid> {
        let (all, folder) = (std::fs::read_dir("/proc").unwrap().flatten(), self.0.path().canonicalize().unwrap());
        let ours = all.filter(|entry| entry.path().join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(&folder)));
        ours.filter_map(|entry| rustix::process::Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).collect()
    }

    #[cfg(target_os = "linux")]
    #[track_caller]
    pub fn assert_no_process_is_left(&self) {
        wait_until(|| self.processes().is_empty());
    }

    /// The first prompt of a one-step run, as ids and as text. `arguments` start with the experiment file.
    pub fn first_prompt(&self, arguments: &str) -> (Vec<u64>, String) {
        self.runner(&format!("run {arguments} --out run --set log.token_ids=true --set grpo.max_steps=1")).ok();
        let ids = self.rows("run/episodes.jsonl", "grpo")[0]["turns"][0]["prompt_ids"].clone();
        std::fs::remove_dir_all(self.path("run")).unwrap();
        let ids: Vec<u32> = serde_json::from_value(ids).unwrap();
        let tokenizer = tokenizers::Tokenizer::from_file(self.path("model/tokenizer.json")).unwrap();
        let text = tokenizer.decode(&ids, false).unwrap();
        (ids.into_iter().map(u64::from).collect(), text)
    }

    /// The largest difference between two runs' final adapters.
    pub fn distance(&self, one: &str, other: &str) -> f32 {
        let [one, other] = [one, other].map(|run| self.tensors(&format!("{run}/final/adapter_model.safetensors")));
        let gap = |(name, tensor): (&String, &Tensor)| (tensor - &other[name])?.abs()?.max_all()?.to_scalar::<f32>();
        one.iter().map(|entry| gap(entry).unwrap()).fold(0.0, f32::max)
    }

    /// Asserts that two runs have the same weights, episodes and metrics, times aside.
    #[track_caller]
    pub fn assert_same_run(&self, one: &str, other: &str) {
        let weights = |run: &str, folder: &str| {
            let names = if self.path(&format!("{run}/{folder}")).exists() {
                self.list(&format!("{run}/{folder}"))
            } else {
                Vec::new()
            };
            Vec::from_iter(
                names
                    .iter()
                    .filter(|name| name.ends_with(".safetensors"))
                    .map(|name| self.bytes(&format!("{run}/{folder}/{name}"))),
            )
        };
        let timeless = |run: &str| {
            let mut rows = parse_lines(&self.text(&format!("{run}/metrics.jsonl")));
            rows.iter_mut().for_each(|row| row.as_object_mut().unwrap().retain(|name, _| !name.contains("time")));
            let summary = self.json(&format!("{run}/summary.json"));
            (rows, ["status", "steps", "suites", "warnings"].map(|field| summary[field].clone()))
        };
        assert_eq!(timeless(one), timeless(other));
        assert!(
            self.text(&format!("{one}/episodes.jsonl")) == self.text(&format!("{other}/episodes.jsonl")),
            "episodes differ"
        );
        assert!(
            !weights(one, "final").is_empty() && weights(one, "final") == weights(other, "final"),
            "final weights differ"
        );
        assert!(weights(one, "best") == weights(other, "best"), "best weights differ");
    }
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// A file of the repository.
pub fn read(name: &str) -> String {
    std::fs::read_to_string(root().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// The repository's files with this ending, at any depth.
pub fn files_in(folder: &str, ending: &str) -> Vec<String> {
    let entries = std::fs::read_dir(root().join(folder)).into_iter().flatten().flatten();
    let names = entries.map(|entry| format!("{folder}/{}", entry.file_name().display()));
    names
        .flat_map(|name| if name.ends_with(&format!(".{ending}")) { vec![name] } else { files_in(&name, ending) })
        .collect()
}

/// What `runner score` prints for completions of one task.
#[track_caller]
pub fn score(project: &Project, arguments: &str, id: Value, completions: &[&str]) -> Vec<Value> {
    project.write_rows(
        "answers.jsonl",
        completions.iter().map(|completion| json!({"task_id": id, "completion": completion})),
    );
    parse_lines(&project.runner(&format!("score {arguments} --answers answers.jsonl")).ok().stdout)
}

/// A project whose `c.toml` has one task, and these settings.
pub fn with_task(task: Value, settings: &str) -> Project {
    let project = Project::new();
    project.write_rows("tasks.jsonl", [task]);
    project.write(
        "c.toml",
        format!("tasks.all = {{ type = 'file', path = 'tasks.jsonl' }}\nsandbox.timeout_secs = 3\n{settings}"),
    );
    project
}

/// What a JSON pointer finds in each row.
#[track_caller]
pub fn column(rows: &[Value], pointer: &str) -> Value {
    rows.iter().map(|row| row.pointer(pointer).unwrap_or_else(|| panic!("no {pointer} in {row}")).clone()).collect()
}

/// Returns once `holds` does.
#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs() < 300, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

pub fn parse_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in:\n{text}");
}

pub struct Runner(pub Command);

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Runner {
    pub fn new(folder: &Path, arguments: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_runner"));
        command.current_dir(folder).args(arguments.split_whitespace());
        for (name, _) in std::env::vars()
            .filter(|(name, _)| ["HF_", "RUNNER__", "MLFLOW_", "WANDB_"].iter().any(|start| name.starts_with(start)))
        {
            command.env_remove(name);
        }
        command.env("HF_HUB_OFFLINE", "1").env("RAYON_NUM_THREADS", "2");
        // Tests that run under `nohup` or in the background would hand these signals on as ignored.
        let reset_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT] {
                // SAFETY: this only changes how the new process takes a signal.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: the closure makes two system calls and nothing else.
        unsafe { command.pre_exec(reset_signals) };
        Self(command)
    }

    pub fn set(mut self, assignment: &str) -> Self {
        self.0.args(["--set", assignment]);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Starts it, with nobody listening.
    pub fn start(mut self) -> std::process::Child {
        self.0.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap()
    }

    #[track_caller]
    pub fn exits(mut self, code: i32) -> Printed {
        let output = self.0.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(code), "{:?}\n{stdout}\n{stderr}", self.0.get_args());
        Printed { stdout, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> Printed {
        self.exits(0)
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(self, saying: &[&str]) {
        assert_contains(&self.exits(1).stderr, saying);
    }

    /// Returns what it said.
    #[track_caller]
    pub fn refuses(self, saying: &[&str]) -> String {
        let said = self.exits(2).stderr;
        assert_contains(&said, saying);
        said
    }
}
