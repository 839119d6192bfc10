//! A repair as a diff for `git apply`, and as changes to the user's files.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use similar::{DiffTag, TextDiff};

use crate::codebase::{Changes, Codebase};

/// Each file's path, its text before if it had any, and its text after.
pub struct Patch(Vec<(String, Option<String>, String)>);

impl Patch {
    pub fn new(codebase: &Codebase, changes: Changes) -> Self {
        let with_old = |(path, new): (String, String)| {
            let old = codebase.text(&path).map(str::to_owned);
            (path, old, new)
        };
        Self(changes.into_iter().map(with_old).collect())
    }

    pub fn diff(&self) -> String {
        let of_file = |(path, old, new): &(String, Option<String>, String)| {
            let from = if old.is_some() { format!("a/{path}") } else { "/dev/null".into() };
            let diff = TextDiff::from_lines(old.as_deref().unwrap_or_default(), new);
            diff.unified_diff().header(&from, &format!("b/{path}")).to_string()
        };
        self.0.iter().map(of_file).collect()
    }

    /// Writes nothing if a file has changed since it was read. Each is replaced at once, and keeps its mode.
    pub fn apply(&self, folder: &Path) -> Result<()> {
        for (path, old, _) in &self.0 {
            let now = std::fs::read(folder.join(path)).ok();
            ensure!(
                now.as_deref() == old.as_deref().map(str::as_bytes),
                "{path} has changed meanwhile, so nothing was written"
            );
        }
        let write = |path: &Path, text: &str| {
            let Ok(real) = path.canonicalize() else {
                std::fs::create_dir_all(path.with_file_name(""))?;
                return Ok(std::fs::write(path, text)?);
            };
            let mut file = tempfile::NamedTempFile::new_in(real.with_file_name(""))?;
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(real.metadata()?.permissions())?;
            file.persist(real).map(drop).map_err(anyhow::Error::from)
        };
        self.0
            .iter()
            .try_for_each(|(path, _, new)| write(&folder.join(path), new).context(format!("cannot write {path}")))
    }
}

/// Both sets of changes, unless they touch the same lines.
pub fn merge(codebase: &Codebase, one: &Changes, other: &Changes) -> Option<Changes> {
    let mut both = one.clone();
    for (path, text) in other {
        let Some(first) = both.insert(path.clone(), text.clone()) else { continue };
        let [old, first, second] =
            [codebase.text(path)?, &first, text].map(|text| Vec::from_iter(text.split_inclusive('\n')));
        let mut hunks = Vec::new();
        for new in [&first, &second] {
            let diff = TextDiff::from_slices(&old, new);
            let changed = diff.ops().iter().filter(|hunk| hunk.tag() != DiffTag::Equal);
            hunks.extend(changed.map(|hunk| (hunk.old_range(), new[hunk.new_range()].concat())));
        }
        hunks.sort_by_key(|(range, _)| range.start);
        let (mut merged, mut done) = (String::new(), 0);
        for (range, new) in hunks {
            merged += &(old.get(done..range.start)?.concat() + &new);
            done = range.end;
        }
        both.insert(path.clone(), merged + &old[done..].concat());
    }
    Some(both)
}
