//! What an experiment needs outside this process. Each starts when it is first asked for, and then is shared.

pub mod process;

use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::config::{self, Environment, Experiment};
use crate::error::refusal;
use crate::openenv::Client;
use crate::sandbox::{Needs, Python, Sandbox};
use crate::system::progress::Progress;

pub struct Services {
    sandbox_settings: config::Sandbox,
    env: Environment,
    pub progress: Progress,
    python: Lazy<Python>,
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
    pub fn new(experiment: &Experiment, progress: &Progress) -> Self {
        Self {
            sandbox_settings: experiment.sandbox.clone(),
            env: experiment.env.clone(),
            progress: progress.clone(),
            python: Lazy::default(),
            sandbox: Lazy::default(),
            server: Lazy::default(),
        }
    }

    /// An interpreter that has `sandbox.requirements`.
    pub fn python(&self) -> Result<Arc<Python>> {
        started(&self.python, || Python::with(&self.sandbox_settings.requirements, &self.progress))
    }

    pub fn sandbox(&self) -> Result<Arc<Sandbox>> {
        started(&self.sandbox, || Sandbox::start(self.python()?, &self.sandbox_settings, Needs::of(&self.env)?))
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
