//! What an experiment needs outside this process. Each starts when it is first asked for, and then is shared.

pub mod process;
pub mod reads;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};

use self::reads::Reads;
use crate::codebase::Codebase;
use crate::config::{self, Environment, Loaded, Source};
use crate::error::refusal;
use crate::openenv::Client;
use crate::sandbox::{Needs, Python, Sandbox};
use crate::system::progress::Progress;

pub struct Services {
    sandbox_settings: config::Sandbox,
    env: Environment,
    /// They are no part of a project that they lie in.
    task_files: Vec<PathBuf>,
    pub progress: Progress,
    pub reads: Reads,
    python: Lazy<Python>,
    codebase: Lazy<Codebase>,
    sandbox: Lazy<Sandbox>,
    server: Lazy<Client>,
}

type Lazy<T> = Mutex<Option<Arc<T>>>;

fn started<T>(slot: &Lazy<T>, start: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    let mut slot = slot.lock().expect("no holder panics");
    let service = slot.take().map_or_else(|| start().map(Arc::new), Ok)?;
    Ok(slot.insert(service).clone())
}

impl Services {
    pub fn new(sandbox: &config::Sandbox, env: &Environment, progress: &Progress) -> Self {
        Self {
            sandbox_settings: sandbox.clone(),
            env: env.clone(),
            task_files: Vec::new(),
            progress: progress.clone(),
            reads: Reads::default(),
            python: Lazy::default(),
            codebase: Lazy::default(),
            sandbox: Lazy::default(),
            server: Lazy::default(),
        }
    }

    pub fn for_experiment(loaded: &Loaded, progress: &Progress) -> Self {
        let task_files = loaded.experiment.tasks.values().flat_map(|source| match source {
            Source::File { path, .. } => config::files_named(path),
            _ => Vec::new(),
        });
        let services = Self::new(&loaded.experiment.sandbox, &loaded.experiment.env, progress);
        Self { reads: Reads::new(loaded), task_files: task_files.collect(), ..services }
    }

    /// An interpreter that has `sandbox.requirements`.
    pub fn python(&self) -> Result<Arc<Python>> {
        started(&self.python, || Python::with(&self.sandbox_settings, &self.progress))
    }

    /// The project of a `repository` environment.
    pub fn codebase(&self) -> Result<Arc<Codebase>> {
        let Environment::Repository { path, .. } = &self.env else { bail!("the environment is not a repository") };
        started(&self.codebase, || Ok(Codebase::open(path)?.without(&self.task_files)))
    }

    pub fn sandbox(&self) -> Result<Arc<Sandbox>> {
        started(&self.sandbox, || {
            let needs = match self.env {
                Environment::Repository { .. } => Needs::of_project(&*self.codebase()?, &*self.python()?)?,
                _ => Needs::of(&self.env)?,
            };
            Sandbox::start(self.python()?, &self.sandbox_settings, needs)
        })
    }

    pub fn sandbox_if_started(&self) -> Option<Arc<Sandbox>> {
        self.sandbox.lock().expect("no holder panics").clone()
    }

    /// The OpenEnv server, once it is healthy.
    pub fn server(&self) -> Result<Arc<Client>> {
        let Environment::Openenv { remote, .. } = &self.env else {
            return Err(refusal("an `openenv` source needs a server")
                .help("add an [env] with type = \"openenv\"")
                .into());
        };
        started(&self.server, || Client::connect(&remote.server, &self.progress))
    }
}
