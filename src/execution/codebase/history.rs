//! Other revisions of a project: read from git, and kept in its snapshot as what differs from it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Codebase, Files, MAX_BYTES, Survey, folder, is_test};

/// A snapshot has a file here for each revision, by its commit, and for each content, by its hash.
pub const STORE: &str = ".runner/revisions/";

#[derive(Serialize, Deserialize)]
struct Stored {
    /// The hash of each file that differs. `None` is one that it lacks.
    files: BTreeMap<String, Option<String>>,
    executable: BTreeSet<String>,
    survey: Arc<Survey>,
}

/// What git prints. `None` if there is no git, or it fails.
pub fn git(folder: &Path, arguments: &[&str], input: &str) -> Option<Vec<u8>> {
    let mut command = Command::new("git");
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        command.env_remove(variable);
    }
    command.args(["-c", "core.quotePath=false", "-c", "core.fsmonitor=false"]).args(arguments).current_dir(folder);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let mut stdin = child.stdin.take()?;
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().ok().filter(|output| output.status.success()).map(|output| output.stdout)
    })
}

struct Entry {
    path: String,
    blob: String,
    is_executable: bool,
}

/// The plain files that the commit has in the folder.
fn entries(folder: &Path, commit: &str) -> Option<Vec<Entry>> {
    let listing = git(folder, &["ls-tree", "-r", "-z", "--end-of-options", commit], "")?;
    let entry = |line: &[u8]| {
        let (about, path) = std::str::from_utf8(line).ok()?.split_once('\t')?;
        if !about.starts_with("100") {
            return None;
        }
        let blob = about.rsplit(' ').next()?;
        Some(Entry { path: path.into(), blob: blob.into(), is_executable: about.starts_with("100755") })
    };
    Some(listing.split(|byte| *byte == 0).filter_map(entry).collect())
}

/// The content of each blob.
pub fn blobs<'a>(folder: &Path, ids: impl IntoIterator<Item = &'a str>) -> Option<Vec<Vec<u8>>> {
    let output = git(folder, &["cat-file", "--batch"], &String::from_iter(ids.into_iter().flat_map(|id| [id, "\n"])))?;
    let mut rest = &output[..];
    let mut contents = Vec::new();
    while let Some(end) = rest.iter().position(|byte| *byte == b'\n') {
        let length: usize = std::str::from_utf8(&rest[..end]).ok()?.rsplit(' ').next()?.parse().ok()?;
        contents.push(rest.get(end + 1..end + 1 + length)?.to_vec());
        rest = rest.get(end + 2 + length..)?;
    }
    Some(contents)
}

/// A file that was once committed by mistake is ignored today.
fn drop_ignored(entries: &mut Vec<Entry>, whole: &Codebase, folder: &Path) {
    let others = entries.iter().filter(|entry| !whole.files.contains_key(&entry.path));
    let asked = String::from_iter(others.flat_map(|entry| [&entry.path, "\0"]));
    let ignored = git(folder, &["check-ignore", "--no-index", "--stdin", "-z"], &asked).unwrap_or_default();
    let ignored = HashSet::<&[u8]>::from_iter(ignored.split(|byte| *byte == 0));
    let (own_rules, _) = ignore::gitignore::Gitignore::new(folder.join(".ignore"));
    entries.retain(|entry| {
        !ignored.contains(entry.path.as_bytes())
            && !own_rules.matched_path_or_any_parents(&entry.path, false).is_ignore()
    });
}

/// `None` if neither its snapshot nor git has that commit.
pub fn revision(whole: &Codebase, commit: &str) -> Result<Option<Codebase>> {
    if let Some(stored) = whole.revisions.get(commit) {
        return restored(whole, stored).context("the snapshot is damaged").map(Some);
    }
    let Some(folder) = &whole.extras.origin else { return Ok(None) };
    let Some(mut listed) = entries(folder, commit).filter(|listed| !listed.is_empty()) else { return Ok(None) };
    drop_ignored(&mut listed, whole, folder);
    let contents =
        blobs(folder, listed.iter().map(|entry| &*entry.blob)).with_context(|| format!("git cannot read {commit}"))?;
    // What is not committed, such as a submodule or a generated file, is as it is today.
    let mut files = whole.files.clone();
    let mut extras = whole.extras.clone();
    for entry in entries(folder, "HEAD").unwrap_or_default() {
        files.remove(&entry.path);
        extras.executable.remove(&entry.path);
    }
    // But a commit has only its own tests. A newer one could change what pytest collects, or fail to load.
    let in_checkout = git(folder, &["ls-files", "-z", "--cached", "--others", "--exclude-standard"], "");
    for path in String::from_utf8_lossy(&in_checkout.unwrap_or_default()).split('\0') {
        if path.ends_with(".py") && is_test(path) {
            files.remove(path);
            extras.executable.remove(path);
        }
    }
    for (Entry { path, is_executable, .. }, bytes) in listed.into_iter().zip(contents) {
        let today = whole.files.get(&path);
        if today.is_some() || folder::takes_committed(folder, &path, &bytes) {
            extras.executable.extend(is_executable.then(|| path.clone()));
            files.insert(path, today.filter(|today| ***today == bytes).cloned().unwrap_or_else(|| bytes.into()));
        }
    }
    let total: usize = files.values().map(|bytes| bytes.len()).sum();
    ensure!(total as u64 <= MAX_BYTES, "at {commit} the project has over {} MiB", MAX_BYTES >> 20);
    Ok(Some(Codebase::of(files, extras, None)))
}

fn restored(whole: &Codebase, stored: &[u8]) -> Result<Codebase> {
    let Stored { files: differing, executable, survey } = serde_json::from_slice(stored)?;
    survey.check()?;
    let mut files = whole.files.clone();
    for (path, hash) in differing {
        let is_linked = path.match_indices('/').any(|(end, _)| whole.extras.links.contains_key(&path[..end]));
        ensure!(!is_linked && path.split('/').all(|part| !["", ".", ".."].contains(&part)), "it has the path {path}");
        match hash {
            Some(hash) => files.insert(path, whole.revisions.get(&hash).context("it lacks a file")?.clone()),
            None => files.remove(&path),
        };
    }
    // A revision is lent only what the project itself is.
    let mut survey = Arc::unwrap_or_clone(survey);
    survey.setup.lent = whole.survey.iter().flat_map(|own| own.setup.lent.clone()).collect();
    Ok(Codebase::of(files, folder::Extras { executable, ..whole.extras.clone() }, Some(survey.into())))
}

/// The files with which a snapshot of `whole` holds these surveyed revisions, by their commits.
pub fn stored(whole: &Codebase, revisions: &[(String, Codebase)]) -> Result<Files> {
    let mut store = Files::new();
    for (commit, revision) in revisions {
        let mut files = BTreeMap::new();
        files.extend(
            whole.files.keys().filter(|path| !revision.files.contains_key(*path)).map(|path| (path.clone(), None)),
        );
        for (path, bytes) in revision.files.iter().filter(|(path, bytes)| whole.files.get(*path) != Some(bytes)) {
            let hash = blake3::hash(bytes).to_string();
            store.insert(format!("{STORE}{hash}"), bytes.clone());
            files.insert(path.clone(), Some(hash));
        }
        let survey = revision.survey.clone().context("a revision has no survey")?;
        let stored = Stored { files, executable: revision.extras.executable.clone(), survey };
        store.insert(format!("{STORE}{commit}"), serde_json::to_vec(&stored)?.into());
    }
    Ok(store)
}
