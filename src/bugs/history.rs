//! Finds real fixes in a project's git history. Undone, each is a bug that somebody really made.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use rayon::prelude::*;

use super::{Bug, MUTATIONS};
use crate::codebase::Codebase;
use crate::data::{Data, map_in_order};
use crate::sandbox::Sandbox;

const MOST_COMMITS: &str = "--max-count=300";

/// `None` if there is no git, no history, or no such text.
fn git(folder: &Path, arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("-C").arg(folder).args(arguments).stdin(Stdio::null()).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

/// By the function's id, the newest first.
pub fn undone_fixes(folder: &Path, codebase: &Codebase, sandbox: &Sandbox) -> Result<HashMap<String, Vec<Bug>>> {
    let options = ["--no-merges", "--raw", "--no-abbrev", "--relative", "--diff-filter=M", "--no-show-signature"];
    let log = git(folder, &[&["log", MOST_COMMITS, "--format=%H"], &options[..], &["--", "*.py"]].concat());
    let (log, mut commit, mut changes) = (log.unwrap_or_default(), "", Vec::new());
    for line in log.lines().filter(|line| !line.is_empty()) {
        let Some((blobs, path)) = line.split_once('\t') else {
            commit = line;
            continue;
        };
        if let ([_, _, before, after, _], true) =
            (&Vec::from_iter(blobs.split(' '))[..], codebase.layout.is_source(path))
        {
            changes.push((commit, path, [*before, *after]));
        }
    }
    let of_change = |&(commit, path, blobs): &(&str, &str, [&str; 2])| {
        let versions = blobs.iter().map(|blob| git(folder, &["cat-file", "blob", blob]));
        let versions = versions.chain([codebase.text(path).map(str::to_owned)]).map(|text| text.map(Data::Text));
        let Some(versions) = versions.collect() else { return Ok(Vec::new()) };
        // An old version may be for a Python that no longer parses it.
        let Ok(found) = sandbox.call_helper(MUTATIONS, "fixes", &[versions])?.remove(0) else { return Ok(Vec::new()) };
        let bug = |code| Bug { bug_type: "undone_fix".into(), code, commit: Some(commit.to_owned()) };
        let found = found.decode::<Vec<(String, String)>>()?;
        anyhow::Ok(found.into_iter().map(|(name, code)| (format!("{path}::{name}"), bug(code))).collect())
    };
    let mut fixes = HashMap::<_, Vec<_>>::new();
    for (function, bug) in map_in_order(changes.par_iter().with_max_len(1), of_change)?.into_iter().flatten() {
        fixes.entry(function).or_default().push(bug);
    }
    Ok(fixes)
}
