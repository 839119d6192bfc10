//! Picks the files that a project's tests may need. History, caches, builds and backups hold older code, and stay out.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ignore::{DirEntry, WalkBuilder};

use super::{Files, MAX_BYTES, SNAPSHOT_ENDING, TASKS_ENDING};

const FOLDERS: [&str; 4] = ["__pycache__", "node_modules", "site-packages", "_build"];
const TOP_FOLDERS: [&str; 4] = ["build", "dist", "htmlcov", "site"];
const ENDINGS: [&str; 9] = [".pyc", ".pyo", ".orig", ".rej", ".bak", ".swp", "~", TASKS_ENDING, SNAPSHOT_ENDING];
const TOP_ENDINGS: [&str; 5] = [".whl", ".tar.gz", ".zip", ".patch", ".diff"];
/// A folder with all the files of one of these is a Python environment or a run.
const MARKERS: [&[&str]; 3] = [&["pyvenv.cfg"], &["conda-meta"], &["experiment.toml", "plan.json"]];
/// What a build generates in a package, and git therefore ignores.
const GENERATED: [&str; 2] = [".py", ".so"];

pub fn read(root: &Path) -> Result<Files> {
    let root = &root.canonicalize()?;
    let mut paths = walk(root, true)?;
    let packages = paths.iter().filter(|path| path.ends_with("__init__.py")).filter_map(|path| path.parent());
    let packages: HashSet<PathBuf> = packages.map(Path::to_owned).collect();
    paths.extend(walk(root, false)?.into_iter().filter(|path| {
        let is_generated = GENERATED.iter().any(|ending| path.to_string_lossy().ends_with(ending));
        is_generated && path.parent().is_some_and(|folder| packages.contains(folder))
    }));

    let (mut files, mut total) = (Files::new(), 0);
    for path in paths {
        // A link counts as the file that it leads to, if that is in the project.
        let is_inside = path.canonicalize().is_ok_and(|real| real.starts_with(root) && real.is_file());
        let Some(name) = path.strip_prefix(root)?.to_str().filter(|name| is_inside && !files.contains_key(*name))
        else {
            continue;
        };
        total += path.metadata()?.len();
        let limit = MAX_BYTES >> 20;
        ensure!(total <= MAX_BYTES, "with {name} it is over {limit} MiB; name what the tests do not need in `.ignore`");
        files.insert(name.to_owned(), std::fs::read(&path).with_context(|| name.to_owned())?.into());
    }
    add_metadata(&mut files);
    Ok(files)
}

fn walk(root: &Path, obeys_git: bool) -> Result<Vec<PathBuf>> {
    let mut walk = WalkBuilder::new(root);
    walk.standard_filters(false).ignore(true).git_ignore(obeys_git).require_git(false).filter_entry(is_wanted);
    let entries = walk.build().collect::<Result<Vec<_>, _>>()?;
    Ok(entries.into_iter().filter(|entry| !is_folder(entry)).map(DirEntry::into_path).collect())
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_some_and(|kind| kind.is_dir())
}

fn is_wanted(entry: &DirEntry) -> bool {
    let (name, is_top) = (&*entry.file_name().to_string_lossy(), entry.depth() == 1);
    let holds = |file: &str| entry.path().join(file).exists();
    if is_folder(entry) {
        let is_output = is_top && TOP_FOLDERS.contains(&name) && !holds("__init__.py");
        let is_marked = MARKERS.iter().any(|files| files.iter().copied().all(holds));
        return !(name.starts_with('.') || FOLDERS.contains(&name) || is_output || is_marked);
    }
    let ends = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let is_hidden = name.starts_with(".env") || is_top && name.starts_with('.') && !name.starts_with(".pytest.");
    !(is_hidden || ends(&ENDINGS) || is_top && ends(&TOP_ENDINGS))
}

/// Many packages ask `importlib.metadata` for their own version, which fails unless they look installed.
fn add_metadata(files: &mut Files) {
    let text = |path: &str| std::str::from_utf8(files.get(path)?).ok();
    let released = |field: &str| text("PKG-INFO")?.lines().find_map(|line| line.strip_prefix(field)).map(str::to_owned);
    let settings = text("pyproject.toml").and_then(|text| text.parse::<toml::Table>().ok());
    let declared = |field: &str| Some(settings.as_ref()?.get("project")?.get(field)?.as_str()?.to_owned());
    let Some(name) = released("Name: ").or_else(|| declared("name")) else { return };
    let version = released("Version: ").or_else(|| declared("version")).unwrap_or_else(|| "0.0.0".into());
    if !files.keys().any(|path| path.ends_with(".egg-info/PKG-INFO")) {
        let path = format!("{}.egg-info/PKG-INFO", name.replace(|c: char| !c.is_alphanumeric(), "_"));
        files.insert(path, format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n").into_bytes().into());
    }
}
