//! A user's Python project, held in memory: its files, what is known of its tests, and edited copies of it.
//!
//! The folder itself is only ever read.

mod abridged;
mod checks;
pub mod docstrings;
mod edit;
mod editor;
mod encoding;
mod folder;
pub mod history;
mod ignored;
mod indent;
mod kinds;
mod layout;
mod left_out;
pub mod lexer;
mod merge;
mod methods;
mod names;
pub mod outline;
pub mod patch;
mod program;
mod rewrite;
mod snapshot;
mod survey;
mod workspace;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

pub use self::checks::{Helpers, supports_tests, with_examples_of};
pub use self::edit::{Edit, search_and_replace};
pub use self::editor::{Editor, PassedOver};
pub use self::folder::Extras;
pub use self::layout::{Layout, is_test};
pub use self::left_out::{Cause, LeftOut};
pub use self::survey::{Detail, Function, Outside, Setup, Survey, Test, file_of_test};
pub use self::workspace::{Changes, Workspace};
use crate::base::error::{Refusal, refusal};

/// What `runner init --repo` writes beside the experiment file, after the project's name.
pub const TASKS_ENDING: &str = ".tasks.jsonl";
pub const SNAPSHOT_ENDING: &str = ".snapshot.tar.gz";
pub const MAX_BYTES: u64 = 256 << 20;

/// By their paths from the project's root, with `/` between the parts.
pub type Files = BTreeMap<String, Arc<[u8]>>;

#[derive(Default)]
pub struct Codebase {
    pub files: Files,
    pub extras: Extras,
    pub layout: Layout,
    /// A snapshot has one, and a folder has none.
    pub survey: Option<Arc<Survey>>,
    /// What a snapshot holds of other revisions, for [`history`].
    revisions: Files,
    /// The texts of the Python files that are not in UTF-8.
    decoded: BTreeMap<String, String>,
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
        let (stored, files): (Files, Files) = files.into_iter().partition(|(path, _)| path.starts_with(history::STORE));
        let revisions = stored.into_iter().map(|(path, bytes)| (path[history::STORE.len()..].to_owned(), bytes));
        let codebase = Self { revisions: revisions.collect(), ..Self::of(files, extras, survey.map(Arc::new)) };
        if codebase.layout.modules.is_empty() {
            return Err(refusal(format!("{} has no Python code apart from tests", path.display())));
        }
        Ok(codebase)
    }

    pub fn of(files: Files, extras: Extras, survey: Option<Arc<Survey>>) -> Self {
        let python = files.iter().filter(|(path, _)| path.ends_with(".py"));
        let decoded = python.filter_map(|(path, bytes)| Some((path.clone(), encoding::decoded(bytes)?))).collect();
        Self { layout: Layout::of(&files), files, extras, survey, revisions: Files::new(), decoded }
    }

    /// Another project, of whose tests nothing is known.
    pub fn with(&self, changes: &Changes) -> Self {
        let mut files = self.files.clone();
        files.extend(changes.iter().map(|(path, text)| (path.clone(), self.bytes(path, text))));
        Self::of(files, self.extras.clone(), None)
    }

    /// `revisions` are surveyed ones, by their commits.
    pub fn snapshot(&self, survey: &Survey, revisions: &[(String, Self)]) -> anyhow::Result<Vec<u8>> {
        let mut files = history::stored(self, revisions)?;
        files.extend(self.files.clone());
        snapshot::write(&files, &self.extras, survey)
    }

    /// Without a byte order mark. `None` if there is no such file, or it is neither UTF-8 nor as it declares.
    pub fn text(&self, path: &str) -> Option<&str> {
        if let Some(text) = self.decoded.get(path) {
            return Some(text);
        }
        let text = std::str::from_utf8(self.files.get(path)?).ok()?;
        Some(text.strip_prefix(encoding::BOM).unwrap_or(text))
    }

    /// The text as the file would hold it. `None` if its encoding lacks a character.
    pub fn encode(&self, path: &str, text: &str) -> Option<Vec<u8>> {
        if self.files.get(path).is_some_and(|bytes| bytes.starts_with(encoding::BOM.as_bytes())) {
            return Some([encoding::BOM, text].concat().into());
        }
        if path.ends_with(".py") { encoding::encoded(text) } else { Some(text.into()) }
    }

    /// The same for a text that was checked when it was made.
    pub fn bytes(&self, path: &str, text: &str) -> Arc<[u8]> {
        self.encode(path, text).map_or_else(|| text.as_bytes().into(), Arc::from)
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
