//! Decides whether changes may be offered to the user, whatever the environment has said of them.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::asked::{Asked, named};
use super::patch::{hunks, lines};
use crate::execution::codebase::outline::{Statement, differences, outline, words};
use crate::execution::codebase::{Changes, Codebase, Function, Survey, Test, file_of_test};
use crate::execution::sandbox::{Sandbox, TestLimit, TestRequest};

/// The suite is run once more, with a seed that neither the survey nor the environment has used.
const SEED: usize = 1000;
/// On top of `sandbox.timeout_secs`, a test gets this many times what the slowest passing one took.
const SLOWDOWN: f64 = 5.0;

/// The project as it is now.
pub struct Project<'a> {
    pub folder: &'a Path,
    pub codebase: &'a Codebase,
    pub sandbox: &'a Sandbox,
    pub survey: &'a Survey,
    pub asked: Asked<'a>,
    pub timeout_secs: f64,
}

/// What is wrong with an answer. It follows "the nearest miss:".
pub type Flaw = String;

impl<'a> Project<'a> {
    /// Writing a file changes it under all its hard links, so it is tested so too.
    pub fn with_hard_links(&self, changes: &Changes) -> Changes {
        let inode = |path: &str| self.folder.join(path).metadata().ok().map(|file| (file.dev(), file.ino()));
        let mut all = changes.clone();
        for (path, text) in changes {
            let alike = self.codebase.files.iter().filter(|(_, bytes)| self.codebase.files.get(path) == Some(bytes));
            let twins = alike.filter(|(other, _)| inode(other).is_some() && inode(other) == inode(path));
            all.extend(twins.map(|(other, _)| (other.clone(), text.clone())));
        }
        all
    }

    /// A rewritten definition takes with it whatever the model did not know to be there. `seen` is all that it was given
    /// or has written.
    pub fn unseen_loss(&self, changes: &Changes, seen: &str) -> Option<Flaw> {
        changes.iter().find_map(|(path, text)| {
            let old = self.codebase.text(path)?;
            let old_lines = lines(old);
            let mut removed = hunks(old, text).into_iter().flat_map(|(range, _)| range);
            let lost =
                removed.find(|line| !seen.contains(old_lines[*line].trim()) && !text.contains(old_lines[*line]))?;
            Some(format!("it removes line {} of {path}, which the model was not shown", lost + 1))
        })
    }

    /// Runs the whole suite, and returns which of the tests to mend still fail.
    pub fn still_failing(&self, changes: &Changes) -> Result<Result<Vec<&'a Test>, Flaw>> {
        let Self { codebase, survey, asked, .. } = self;
        if let Some(path) = changes.keys().find(|path| survey.holds_tests(path)) {
            return Ok(Err(format!("it changes {path}, which belongs to the tests")));
        }
        if let Some(path) =
            changes.iter().find_map(|(path, text)| codebase.encode(path, text).is_none().then_some(path))
        {
            return Ok(Err(format!("it has a character that the encoding of {path} lacks")));
        }
        let slowest = survey.tests.iter().filter(|test| test.is_reliable()).map(|test| test.secs).fold(0.0, f64::max);
        let limit =
            TestLimit::Each(TestLimit::USUAL.max(Duration::from_secs_f64(self.timeout_secs + SLOWDOWN * slowest)));
        let request = TestRequest { limit, seed: SEED, has_own_limits: true, ..TestRequest::default() };
        let run = self.sandbox.run_tests(codebase, changes, request)?;
        if let Some(cheat) = run.cheat {
            return Ok(Err(format!("it {}", cheat.deed())));
        }

        // A test's cases may come from the project's own code, and so get other ids.
        let failure = |id: &str| {
            let is_case =
                |other: &&str| id.split_once('[').is_some_and(|(test, _)| other.starts_with(&format!("{test}[")));
            let is_renamed = || {
                let before = survey.tests.iter().map(|test| &*test.id).filter(is_case).count();
                before > 0 && run.results.keys().map(String::as_str).filter(is_case).count() >= before
            };
            let is_listed = run.results.contains_key(id) || run.absent.contains_key(id);
            if !is_listed && is_renamed() { None } else { run.failure(id) }
        };
        // A test that was skipped or expected to fail, or is new, may fail now too.
        let doubtful =
            HashSet::<&str>::from_iter(survey.tests.iter().filter(|test| !test.is_reliable()).map(|test| &*test.id));
        let ran = run.results.keys().map(String::as_str).filter(|id| !doubtful.contains(id));
        let due = survey.tests.iter().filter(|test| test.is_reliable()).map(|test| &*test.id).chain(ran);
        let mut due = due.filter(|id| !asked.overtime.contains(*id));
        if let Some((id, failure)) = due.find_map(|id| Some((id, failure(id)?))) {
            return Ok(Err(format!("it breaks {id}: {}", failure.message)));
        }
        let is_of_a_test =
            |error: &str| run.results.values().flat_map(|test| &test.failure).any(|own| own.message == error);
        let mut errors = run.errors.iter().map(|error| &error.message);
        if let Some(error) = errors.find(|error| !survey.errors.contains(error) && !is_of_a_test(error)) {
            return Ok(Err(format!("it breaks {error}")));
        }
        let unchecked = self.hindered_by(changes);
        if !unchecked.is_empty() {
            let ids = named(unchecked);
            return Ok(Err(format!(
                "every test that can run passes, but it may change code of {ids}, which cannot. To check that yourself, leave it out with --skip"
            )));
        }
        Ok(Ok(asked.failing.iter().copied().filter(|test| failure(&test.id).is_some()).collect()))
    }

    /// The tests that cannot run, unless their whole run outside the sandbox has shown that they use nothing that has changed.
    fn hindered_by(&self, changes: &Changes) -> Vec<&str> {
        let mut functions = HashSet::new();
        let mut constants = Vec::new();
        for (path, new) in changes {
            let old = self.codebase.text(path).unwrap_or_default();
            functions.extend(differences(old, new).0.iter().map(|name| format!("{path}::{name}")));
            constants.extend(changed_names(&outline(old), old, new));
        }
        let names_one = |code: &str| words(code).any(|word| constants.contains(&word));
        let is_affected = |one: &Function| functions.contains(&one.id()) || names_one(&one.code(self.codebase));
        let all = &self.survey.functions;
        let affects_imports = all.iter().any(|one| one.runs_on_import && functions.contains(&one.id()));
        let is_apart = |id: &str| {
            let file = self.codebase.text(file_of_test(id)).unwrap_or_default();
            let run = self.survey.outside.get(id).filter(|run| run.has_passed && !affects_imports && !names_one(file));
            run.is_some_and(|run| !run.called.iter().any(|index| is_affected(&all[*index])))
        };
        self.asked.hindered.iter().map(String::as_str).filter(|id| !is_apart(id)).collect()
    }
}

/// The first word of each statement outside functions that `new` lacks, which is mostly the name that it sets.
fn changed_names<'t>(block: &[Statement], old: &'t str, new: &str) -> Vec<&'t str> {
    let mut names = Vec::new();
    for statement in block.iter().filter(|statement| statement.function_name(old).is_none()) {
        let head = &old[statement.head.clone()];
        names.extend(if !new.contains(head) { words(head).next() } else { None });
        names.extend(changed_names(&statement.body, old, new));
    }
    names
}
