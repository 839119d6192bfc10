//! Keeps installed copies of a project from the answer, since they hold the code that it is asked for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// How far below a readable folder packages may lie, as in `lib/python3.12/site-packages/pip/_vendor`.
const DEPTH: usize = 5;

/// What an answer may read.
#[derive(Clone, Default, Serialize)]
pub struct View {
    pub trees: Vec<PathBuf>,
    /// Folders that hold something hidden. They can only be listed, and their other entries are in `trees`.
    pub listed: Vec<PathBuf>,
}

impl View {
    pub fn of(trees: Vec<PathBuf>) -> Self {
        Self { trees, listed: Vec::new() }
    }

    /// `trees`, less every package or module with one of these names.
    pub fn without(trees: &[PathBuf], modules: &BTreeSet<String>) -> Self {
        let is_copy = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let (stem, ending) = name.split_once('.').unwrap_or((&name, ""));
            modules.contains(stem) && (ending.is_empty() || ending == "py" || ending.ends_with("pyc"))
        };
        // An editable install puts the project's own folder on the path, with its history and its builds.
        let is_project = |tree: &&PathBuf| {
            !holds_packages(tree) && !tree.join("os.py").exists() && tree.is_dir() && {
                let is_code = |path: &PathBuf| path.is_file() || entries(path).any(|file| is_python(&file));
                entries(tree).any(|path| is_copy(&path) && is_python_or_folder(&path) && is_code(&path))
            }
        };
        let (trees, mut copies) = (Vec::from_iter(trees.iter().filter(|tree| !is_project(tree))), BTreeSet::new());
        trees.iter().for_each(|tree| find(tree, DEPTH, &is_copy, &mut copies));
        let mut view = Self::default();
        trees.into_iter().for_each(|tree| view.add(tree.clone(), &copies));
        view
    }

    fn add(&mut self, path: PathBuf, hidden: &BTreeSet<PathBuf>) {
        match hidden.iter().find(|copy| copy.starts_with(&path) || path.starts_with(copy)) {
            None => self.trees.push(path),
            Some(copy) if path.starts_with(copy) || self.listed.contains(&path) => {}
            Some(_) => {
                // A rule for a link would open what it leads to.
                entries(&path).filter(|entry| !entry.is_symlink()).for_each(|entry| self.add(entry, hidden));
                self.listed.push(path);
            }
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "py")
}

fn is_python_or_folder(path: &Path) -> bool {
    is_python(path) || path.is_dir()
}

fn holds_packages(folder: &Path) -> bool {
    ["site-packages", "dist-packages", "_vendor", "vendor", "vendored", "extern"]
        .iter()
        .any(|name| folder.ends_with(name))
}

fn find(folder: &Path, depth: usize, is_copy: &dyn Fn(&Path) -> bool, copies: &mut BTreeSet<PathBuf>) {
    let is_searched = holds_packages(folder);
    if is_searched {
        copies.extend(entries(folder).chain(entries(&folder.join("__pycache__"))).filter(|path| is_copy(path)));
    }
    let leads_on = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (is_searched || name.starts_with("python") || holds_packages(path)) && path.is_dir() && !path.is_symlink()
    };
    entries(folder).filter(|_| depth > 0).filter(leads_on).for_each(|path| find(&path, depth - 1, is_copy, copies));
}
