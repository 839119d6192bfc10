//! What running a project's tests has shown: which can be relied on, and which functions each of them calls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Cause, Codebase, LeftOut, is_test};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Survey {
    pub tests: Vec<Test>,
    pub functions: Vec<Function>,
    /// The time that importing and collecting all tests takes.
    pub collect_secs: f64,
    /// Why test files could not be collected.
    pub errors: Vec<String>,
    /// The tests that neither passed nor failed, and the files that gave none.
    #[serde(default)]
    pub absent: Vec<LeftOut>,
    /// Those that pytest finds test functions or the tests' own plugins in.
    #[serde(default)]
    pub test_files: Option<BTreeSet<String>>,
    #[serde(default)]
    pub setup: Setup,
    /// The tests that ran with the user's files and variables, by their ids. No snapshot keeps this.
    #[serde(skip)]
    pub outside: BTreeMap<String, Outside>,
    /// The options in pytest's settings that no installed plugin has. No snapshot keeps these.
    #[serde(skip)]
    pub unknown_options: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub struct Outside {
    pub has_passed: bool,
    /// It has failed, and not for want of a network, of time or of leave to write.
    pub is_broken: bool,
    pub secs: f64,
    /// The functions that it called, as indexes.
    pub called: Vec<usize>,
}

/// What the tests need in order to run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    /// The withheld files that they open.
    pub lent: Vec<String>,
    /// The members of a monorepo that have a pytest session of their own, each with `/` at its end.
    pub members: Vec<String>,
    /// How much they write.
    pub disk_bytes: u64,
    /// Whether they had namespaces, and so could start processes.
    #[serde(default)]
    pub has_namespaces: bool,
}

/// Where and how a test has failed. Lines count from 1.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Detail {
    /// The place of the test's definition, or of the doctest's example.
    pub path: String,
    pub line: usize,
    /// Such as `a=1, b='x'`.
    pub parameters: String,
    /// The project's paths and lines, the outermost first, and then those of the exception's causes.
    pub frames: Vec<(String, usize)>,
    /// The exception with all its lines.
    pub error: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Test {
    /// pytest's node id.
    pub id: String,
    pub secs: f64,
    /// How it fails, if it does so every time.
    pub failure: Option<String>,
    /// It passes in some runs or orders only.
    pub is_flaky: bool,
    /// What the sandbox denies it, if that is why it fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Detail>,
}

/// A function or a method, with whatever is nested in it. Lines count from 1.
#[derive(Clone, Serialize, Deserialize)]
pub struct Function {
    pub path: String,
    /// Such as `Cache.get`. A second one of that name in the file is `Cache.get#2`.
    pub name: String,
    /// The line of its first decorator, or else of its `def`.
    pub first_line: usize,
    pub line: usize,
    pub last_line: usize,
    /// The tests that call it, as indexes.
    pub tests: Vec<usize>,
    /// Any test may depend on a function that is called while modules are imported.
    pub runs_on_import: bool,
}

impl Test {
    pub fn is_reliable(&self) -> bool {
        self.failure.is_none() && !self.is_flaky
    }
}

impl Function {
    pub fn id(&self) -> String {
        format!("{}::{}", self.path, self.name)
    }

    /// Its bytes in the file's text, from the start of the `def` line to the end of its last line.
    pub fn span(&self, text: &str) -> Range<usize> {
        let after = |lines: usize| text.split_inclusive('\n').take(lines).map(str::len).sum();
        after(self.line.saturating_sub(1))..after(self.last_line)
    }

    /// With its own indent, `\n` for line ends and none at the end.
    pub fn code(&self, codebase: &Codebase) -> String {
        let text = codebase.text(&self.path).unwrap_or_default();
        Vec::from_iter(text[self.span(text)].lines()).join("\n")
    }
}

/// The file that a test's id names.
pub fn file_of_test(id: &str) -> &str {
    id.split("::").next().unwrap_or(id)
}

impl Survey {
    /// Whether pytest collects a test from the file, which may be a doctest.
    pub fn has_tests_in(&self, path: &str) -> bool {
        self.tests.iter().any(|test| file_of_test(&test.id) == path)
    }

    /// Whether the file is a test or belongs to the tests, by its name or by what pytest finds in it.
    pub fn holds_tests(&self, path: &str) -> bool {
        let listed = self.test_files.as_ref().map(|files| files.contains(path));
        is_test(path) || listed.unwrap_or_else(|| self.has_tests_in(path))
    }

    pub fn function(&self, path: &str, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.path == path && function.name == name)
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        let mut indexes = self.functions.iter().flat_map(|function| &function.tests);
        anyhow::ensure!(indexes.all(|index| *index < self.tests.len()), "its survey is damaged");
        Ok(())
    }
}
