//! A user's Python project, held in memory: its files, what is known of its tests, and edited copies of it.
//!
//! The folder itself is only ever read.

mod edit;
mod folder;
mod ignored;
mod layout;
mod left_out;
mod snapshot;
mod survey;
mod workspace;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use self::edit::{Edit, search_and_replace};
pub use self::folder::Extras;
pub use self::layout::{Layout, is_test};
pub use self::left_out::{Cause, LeftOut};
pub use self::survey::{Detail, Function, Setup, Survey, Test};
pub use self::workspace::{Changes, Workspace};
use crate::error::{Refusal, refusal};

/// What `runner init --repo` writes beside the experiment file, after the project's name.
pub const TASKS_ENDING: &str = ".tasks.jsonl";
pub const SNAPSHOT_ENDING: &str = ".snapshot.tar.gz";
pub const MAX_BYTES: u64 = 256 << 20;

/// By their paths from the project's root, with `/` between the parts.
pub type Files = BTreeMap<String, Arc<[u8]>>;

pub struct Codebase {
    pub files: Files,
    pub extras: Extras,
    pub layout: Layout,
    /// A snapshot has one, and a folder has none.
    pub survey: Option<Arc<Survey>>,
}

impl Codebase {
    /// Reads a folder or a snapshot.
    pub fn open(path: &Path) -> Result<Self, Refusal> {
        let read = if path.is_dir() {
            folder::read(path).map(|(files, extras)| (files, extras, None))
        } else {
            snapshot::read(path).map(|(files, extras, survey)| (files, extras, Some(survey)))
        };
        let (files, extras, survey) =
            read.map_err(|error| refusal(format!("cannot read {}: {error:#}", path.display())))?;
        let layout = Layout::of(&files);
        if layout.modules.is_empty() {
            return Err(refusal(format!("{} has no Python code apart from tests", path.display())));
        }
        Ok(Self { files, extras, layout, survey: survey.map(Arc::new) })
    }

    pub fn snapshot(&self, survey: &Survey) -> anyhow::Result<Vec<u8>> {
        snapshot::write(&self.files, &self.extras, survey)
    }

    /// `None` if there is no such file, or it is not UTF-8.
    pub fn text(&self, path: &str) -> Option<&str> {
        std::str::from_utf8(self.files.get(path)?).ok()
    }

    /// The files that an answer may edit, with their texts.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        let paths = self.files.keys().filter(|path| self.layout.is_source(path));
        paths.filter_map(|path| Some((path.as_str(), self.text(path)?)))
    }

    /// BLAKE3 of the files.
    pub fn hash(&self) -> String {
        let mut hash = blake3::Hasher::new();
        for (path, bytes) in &self.files {
            hash.update(blake3::hash(path.as_bytes()).as_bytes()).update(blake3::hash(bytes).as_bytes());
        }
        hash.finalize().to_string()
    }
}
