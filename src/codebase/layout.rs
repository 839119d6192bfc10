//! Tells a project's own code from its tests and its scripts, in a flat or a `src` layout.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Files;

const SOURCE_ROOTS: [&str; 3] = ["src", "lib", "python"];
const NOT_SOURCE: [&str; 11] =
    ["doc", "docs", "example", "examples", "bench", "benchmarks", "scripts", "setup", "noxfile", "versioneer", "conf"];
/// Files that decide how tests are found and run.
const TEST_SETTINGS: [&str; 8] = [
    "conftest.py",
    "pytest.ini",
    "pytest.toml",
    "pyproject.toml",
    "setup.cfg",
    "tox.ini",
    "sitecustomize.py",
    "usercustomize.py",
];

#[derive(Serialize)]
pub struct Layout {
    /// The folders that go on `sys.path`. The last is the project's root, as an empty text.
    pub roots: Vec<String>,
    /// The top-level names that its code is imported by.
    pub modules: BTreeSet<String>,
}

/// Whether the file is a test, belongs to the tests or configures them.
pub fn is_test(path: &str) -> bool {
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    let is_named_so = |stem: &str| stem.starts_with("test_") || stem.ends_with("_test") || stem.ends_with("_tests");
    let is_for_tests = |part: &str| ["test", "tests"].contains(&part.to_lowercase().as_str());
    path.starts_with("testing/")
        || folders.split('/').any(is_for_tests)
        || TEST_SETTINGS.contains(&name)
        || name.strip_suffix(".py").is_some_and(|stem| is_named_so(stem) || is_for_tests(stem))
}

impl Layout {
    pub fn of(files: &Files) -> Self {
        let is_root = |root: &&str| {
            let holds_code = files.keys().any(|path| path.starts_with(&format!("{root}/")) && path.ends_with(".py"));
            holds_code && !files.contains_key(&format!("{root}/__init__.py"))
        };
        let roots = SOURCE_ROOTS.into_iter().filter(is_root).chain([""]).map(str::to_owned).collect();
        let layout = Self { roots, modules: BTreeSet::new() };
        Self { modules: files.keys().filter_map(|path| layout.module(path)).map(str::to_owned).collect(), ..layout }
    }

    /// The top-level module of a source file.
    fn module<'a>(&self, path: &'a str) -> Option<&'a str> {
        let inside = self.roots.iter().find_map(|root| path.strip_prefix(root)?.strip_prefix('/')).unwrap_or(path);
        let top = inside.strip_suffix(".py")?.split('/').next()?;
        let is_name = !top.is_empty() && top.chars().all(|c| c.is_alphanumeric() || c == '_');
        (is_name && !NOT_SOURCE.contains(&top) && !is_test(path)).then_some(top)
    }

    /// A new file is source only inside one of the project's packages, so that it cannot shadow another module.
    pub fn is_source(&self, path: &str) -> bool {
        self.module(path).is_some_and(|module| self.modules.contains(module))
    }
}
