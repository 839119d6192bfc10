//! A model's or an adapter's files, in a folder or at one commit on the hub.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use serde_json::{Map, Value};

use crate::data::read_text;
use crate::error::{Refusal, refusal};
use crate::hub::{Kind, Remote};
use crate::system::progress::Progress;

pub struct Repository {
    pub name: String,
    /// For the hub, the commit's folder in the cache.
    folder: PathBuf,
    hub: Option<Hub>,
    /// Files as they were when they were loaded. `None` for one that was not there.
    kept: BTreeMap<&'static str, Option<Vec<u8>>>,
}

struct Hub {
    remote: Remote,
    commit: String,
}

impl Repository {
    pub fn folder(folder: &Path) -> Self {
        Self { name: folder.display().to_string(), folder: folder.to_owned(), hub: None, kept: BTreeMap::new() }
    }

    /// `name` is an absolute path or a hub name. Fetching `first_file` fixes the commit for all others.
    pub fn open(name: &str, revision: Option<&str>, first_file: &str, progress: &Progress) -> Result<Self, Refusal> {
        let mut repository = Self::folder(Path::new(name));
        if repository.folder.is_absolute() && !repository.folder.is_dir() {
            return Err(refusal(format!("there is no folder {name}")));
        }
        if repository.folder.is_relative() {
            let remote = Remote::new(Kind::Model, name, progress);
            let (commit, _) =
                remote.fetch(revision.unwrap_or("main"), first_file)?.ok_or_else(|| remote.lacks(first_file))?;
            repository.folder = remote.cache.snapshot(&commit);
            repository.hub = Some(Hub { remote, commit });
        }
        Ok(repository)
    }

    pub fn commit(&self) -> Option<&str> {
        self.hub.as_ref().map(|hub| hub.commit.as_str())
    }

    /// The file's path, if it is here already.
    pub fn at_hand(&self, file: &str) -> Option<PathBuf> {
        Some(self.folder.join(file)).filter(|path| path.is_file())
    }

    /// The file's path, after downloading it if need be. `None` if the repository has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>, Refusal> {
        let Some(hub) = &self.hub else { return Ok(self.at_hand(file)) };
        Ok(hub.remote.fetch(&hub.commit, file)?.map(|(_, path)| path))
    }

    /// From now on [`Self::contents`] gives these files as they are now.
    pub fn keep(&mut self, files: impl IntoIterator<Item = &'static str>) -> Result<()> {
        for file in files {
            self.kept.insert(file, self.contents(file)?);
        }
        Ok(())
    }

    /// `None` if the file is not at hand.
    pub fn contents(&self, file: &str) -> Result<Option<Vec<u8>>> {
        self.kept.get(file).cloned().map_or_else(|| Ok(self.at_hand(file).map(std::fs::read).transpose()?), Ok)
    }

    pub fn require(&self, file: &str) -> Result<PathBuf, Refusal> {
        self.find(file)?.ok_or_else(|| self.lacks(file))
    }

    pub fn lacks(&self, file: &str) -> Refusal {
        match &self.hub {
            Some(hub) => hub.remote.lacks(file),
            None => refusal(format!("{} has no {file}", self.name)),
        }
    }

    /// The fields of a JSON file, without those that are null. A missing file has none.
    pub fn json(&self, file: &str) -> Result<Map<String, Value>, Refusal> {
        let mut fields = self.json_with_nulls(file)?;
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    pub fn json_with_nulls(&self, file: &str) -> Result<Map<String, Value>, Refusal> {
        let Some(path) = self.find(file)? else { return Ok(Map::new()) };
        serde_json::from_str(&read_text(&path)?)
            .map_err(|error| refusal(format!("{} is not a JSON object: {error}", path.display())))
    }
}
