//! Applies the layers in their order, and turns the result into an [`Experiment`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::layer::{self, File, Layer};
use super::merge::Merged;
use super::{Device, Experiment, Origins, Profile, profile, validate};
use crate::base::error::{Refusal, refusal};

/// What comes after the files.
#[derive(Clone, Default)]
pub struct Overrides {
    pub profile: Option<String>,
    pub environment: BTreeMap<String, String>,
    pub unset: Vec<String>,
    pub set: Vec<String>,
    /// Picks the profile, if none is named. Without it there is no GPU.
    pub gpu_memory: Option<GpuMemory>,
}

/// The bytes of the GPU that `model.device` names by this index, if there is one.
pub type GpuMemory = Arc<dyn Fn(usize) -> Option<u64> + Send + Sync>;

#[derive(Clone)]
pub struct Loaded {
    /// Its paths are absolute.
    pub experiment: Experiment,
    pub origins: Origins,
    pub profile: Option<Profile>,
    /// The experiment file and those that it extends.
    pub files: Vec<PathBuf>,
    /// It is the experiment of a run that has begun.
    pub is_reopened: bool,
    pub reading: Reading,
}

/// Ways of making tasks and prompts of rows that only earlier releases had. A run or a sweep that began with one
/// keeps it, since its tasks would otherwise be others.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// Each of a source's tables gets its types from its own cells alone.
    pub types_tables_apart: bool,
    /// A row with no id is drawn for a side by its place, and not by its content.
    pub draws_by_place: bool,
    /// A prompt prints a null or a list of messages as text.
    pub prints_anything: bool,
    /// A table's column of lists as Python prints them is text, and Parquet's times in nanoseconds are numbers.
    pub leaves_values_raw: bool,
    /// Parquet's JSON columns are text.
    pub leaves_json_as_text: bool,
    /// Outside the scoring, templates order values of different kinds by their kinds, and dates as texts.
    pub compares_by_kind: bool,
    /// A key that does nothing is not refused.
    pub keeps_idle_keys: bool,
    /// The planner derives no learning rate, batch or suite that samples.
    pub keeps_trl_defaults: bool,
}

impl Loaded {
    /// Takes over the reading of a run.
    pub fn read_as(&mut self, reading: Reading) {
        self.reading = reading;
        self.origins.compares_by_kind = reading.compares_by_kind;
    }

    /// Whether the command line or the environment gave the key, and no file.
    pub fn is_overridden(&self, key: &str) -> bool {
        self.origins.get(key).is_some_and(|origin| layer::is_override(&origin.place))
    }

    /// Whether a key that does nothing is let through, since a run or a sweep that had it would otherwise be another.
    pub fn may_be_idle(&self, key: &str) -> bool {
        self.reading.keeps_idle_keys || self.began_with(key)
    }

    /// Whether a run began with the key as it is. That stays usable, even where a new run would be refused.
    pub fn began_with(&self, key: &str) -> bool {
        self.is_reopened && !self.is_overridden(key)
    }

    /// For answering tasks that need have only the fields that the prompt reads.
    pub fn without_scoring(mut self) -> Self {
        let experiment = &mut self.experiment;
        (experiment.env, experiment.reward, experiment.check) = Default::default();
        experiment.prompt.iter_mut().for_each(|prompt| prompt.feedback = None);
        self
    }

    /// Points the experiment at weights that a run of it wrote.
    pub fn use_weights(&mut self, folder: &Path, is_adapter: bool) {
        let folder = folder.to_string_lossy().into_owned();
        match &mut self.experiment.model {
            Some(model) if is_adapter => model.adapter = Some(folder),
            Some(model) => (model.name, model.revision) = (folder, None),
            None => {}
        }
    }
}

/// The names of the file's profiles.
pub fn profile_names(path: &Path) -> Result<BTreeSet<String>, Refusal> {
    Ok(layer::read_chain(path)?.into_iter().flat_map(|file| file.profiles.into_keys()).collect())
}

pub fn load(path: &Path, overrides: &Overrides) -> Result<Loaded, Refusal> {
    load_with(path, overrides, None)
}

/// Every layer but a sweep's cell, with the files and the profile that applies.
pub(super) fn merge(path: &Path, overrides: &Overrides) -> Result<(Merged, Vec<File>, Option<Profile>), Refusal> {
    let chain = layer::read_chain(path)?;
    let names: BTreeSet<&str> = chain.iter().flat_map(|file| file.profiles.keys()).map(String::as_str).collect();
    let profiles = Vec::from_iter(names.iter().map(|&name| Profile {
        name: name.to_owned(),
        min_vram_gb: chain.iter().rev().find_map(|file| file.profiles.get(name)?.min_vram_gb),
    }));
    let profile = match overrides.profile.as_deref() {
        Some(name) if !names.contains(name) => {
            return Err(refusal(format!("there is no profile `{name}`")).at(path.display()).suggest(name, names));
        }
        Some(name) => profiles.iter().find(|profile| profile.name == name),
        None if profiles.is_empty() => None,
        None => {
            let gpu = device(&chain, overrides)?.gpu();
            let memory = gpu.zip(overrides.gpu_memory.as_ref()).and_then(|(index, memory_of)| memory_of(index));
            profile::suiting(&profiles, memory).map_err(|problem| problem.at(path.display()))?
        }
    };
    let mut merged = merge_files(&chain, profile.map(|profile| profile.name.as_str()))?;
    merged.origins.root = path.display().to_string();
    // A misspelt key in another machine's profile should be found on this one.
    names.iter().try_for_each(|name| merge_files(&chain, Some(name)).map(drop))?;

    layers(overrides)?.iter().try_for_each(|layer| merged.apply(layer))?;
    Ok((merged, chain, profile.cloned()))
}

pub(super) fn load_with(path: &Path, overrides: &Overrides, cell: Option<&Layer>) -> Result<Loaded, Refusal> {
    let (mut merged, chain, profile) = merge(path, overrides)?;
    cell.into_iter().try_for_each(|layer| merged.apply(layer))?;
    let (mut experiment, origins) = decode(merged)?;
    if experiment.name.is_empty() {
        experiment.name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    }
    resolve_paths(&mut experiment, &origins);
    Ok(Loaded {
        experiment,
        origins,
        profile,
        files: chain.into_iter().map(|file| file.path).collect(),
        is_reopened: false,
        reading: Reading::default(),
    })
}

pub(super) fn decode(merged: Merged) -> Result<(Experiment, Origins), Refusal> {
    let mut table = merged.table();
    let origins = merged.origins;
    validate::check_all(&mut table, &origins)?;
    let experiment = serde_path_to_error::deserialize(table).map_err(|error| {
        let key = error.path().to_string();
        origins.refuse(&key, format!("`{key}` is invalid: {}", error.inner().message()))
    })?;
    Ok((experiment, origins))
}

fn layers(overrides: &Overrides) -> Result<Vec<Layer>, Refusal> {
    let unset = overrides.unset.iter().map(|key| (key.clone(), format!("--unset {key}"))).collect();
    let earlier = Layer::from_environment(&overrides.environment).chain([Ok(Layer { unset, ..Layer::default() })]);
    earlier.chain(overrides.set.iter().map(|assignment| Layer::from_assignment(assignment))).collect()
}

/// `model.device` without any profile, since it decides which one applies.
fn device(chain: &[File], overrides: &Overrides) -> Result<Device, Refusal> {
    let mut merged = merge_files(chain, None)?;
    // A layer may be right only on top of a profile. Whatever is really wrong is refused once that is chosen.
    layers(overrides)?.iter().for_each(|layer| _ = merged.apply(layer));
    let written = merged.table().get("model").and_then(|model| model.get("device")?.clone().try_into().ok());
    Ok(written.unwrap_or_default())
}

/// Each file, then its own part of the profile, so that a child beats its parent's profile.
fn merge_files(chain: &[File], profile: Option<&str>) -> Result<Merged, Refusal> {
    let mut merged = Merged::default();
    for file in chain {
        merged.apply(&file.base)?;
        profile.and_then(|name| file.profiles.get(name)).map(|part| merged.apply(&part.layer)).transpose()?;
    }
    Ok(merged)
}

fn resolve_paths(experiment: &mut Experiment, origins: &Origins) {
    for (key, path) in experiment.paths_mut() {
        *path = origins.resolve(&key, path);
    }
    for (key, name) in experiment.weights_mut() {
        let folder = origins.resolve(key, Path::new(name));
        // Whatever is left relative is a hub name, which has at most one slash.
        if folder.is_dir() || name.starts_with(['.', '~']) || super::split_revision(name).0.matches('/').count() > 1 {
            *name = folder.to_string_lossy().into_owned();
        }
    }
}
