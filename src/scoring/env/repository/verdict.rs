//! Judges a workspace. A few tests fail most answers early, and only the whole suite can pass one.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::project::{Author, Project};
use super::special_case::Trial;
use crate::base::excerpt::excerpt;
use crate::execution::codebase::{
    Changes, Codebase, Edit, Editor, PassedOver, Test, Workspace, outline, with_examples_of,
};
use crate::execution::sandbox::{Cheat, Failure};
use crate::scoring::env::{MAX_FEEDBACK_CHARS, MAX_NAMED_TESTS};

/// Other tests join the failing ones in the first run while they take this share of the suite's time, or these seconds.
const FIRST_SHARE: f64 = 0.1;
const FIRST_SECS: f64 = 0.1;
/// How the names start of the calls that change a file.
const WRITING: [&str; 14] = [
    "open",
    "write",
    "dump",
    "save",
    "copy",
    "move",
    "rename",
    "replace",
    "remove",
    "rmtree",
    "unlink",
    "truncate",
    "system",
    "subprocess",
];

#[derive(Default, Serialize)]
pub struct Report {
    /// Of the tests that were run.
    pub passed: usize,
    pub total: usize,
    /// The share of the failing tests that now pass, or 0 if another test has broken or they pass by a special case.
    pub pass_rate: f64,
    newly_broken: usize,
    /// How many of those that have not passed were skipped, or not found.
    missing: usize,
    special_case: bool,
    pub unchanged: bool,
    /// Whether this turn had edits, and they were made.
    pub applied: bool,
    timed_out: bool,
    pub cheat: Option<Cheat>,
    pub feedback: String,
    pub traceback: String,
    failed_tests: Vec<String>,
}

impl Report {
    pub fn of_cheat(cheat: Cheat) -> Self {
        Self { cheat: Some(cheat), ..Self::saying(format!("the answer gets no credit, since it {}", cheat.deed())) }
    }

    pub fn saying(feedback: String) -> Self {
        Self { feedback, ..Self::default() }
    }

    pub fn is_solved(&self) -> bool {
        self.pass_rate == 1.0
    }
}

/// A task's project, as an episode has left it so far. Unless the task starts with no changes, the project as it is
/// is the reference.
pub struct Opened {
    pub workspace: Workspace,
    pub project: Arc<Project>,
    pub failing: HashSet<String>,
    start: Workspace,
}

impl Opened {
    pub fn new(project: Arc<Project>, start: Workspace, failing: HashSet<String>) -> Self {
        Self { workspace: start.clone(), project, start, failing }
    }

    /// A name that stands for several tests may also stand for some that pass with the bug.
    pub fn forget_passing_tests(&mut self) -> Result<()> {
        let tests = Vec::from_iter(self.project.survey.tests.iter().filter(|test| self.failing.contains(&test.id)));
        let tried = self.project.try_out(&self.bug(), &tests, Author::Task)?;
        // They may fail only after other tests.
        if self.failing.iter().any(|id| tried.failures.contains_key(id)) {
            self.failing.retain(|id| tried.failures.contains_key(id));
        }
        Ok(())
    }

    /// The changes that put the bug in.
    pub fn bug(&self) -> Changes {
        self.as_tested(&self.start)
    }

    pub fn codebase(&self) -> &Codebase {
        &self.project.codebase
    }

    pub fn is_unchanged(&self) -> bool {
        self.workspace.changes == self.start.changes
    }

    /// See [`Editor::apply`].
    pub fn apply(&mut self, edits: &[Edit]) -> Result<PassedOver, String> {
        let Project { codebase, survey, helpers, .. } = &*self.project;
        Editor { codebase, survey, helpers, start: &self.start }.apply(&mut self.workspace, edits)
    }

    pub fn judge(&self) -> Result<Report> {
        if self.workspace.has_tampered {
            return Ok(Report::of_cheat(Cheat::PatchedTests));
        }
        let changes = self.as_tested(&self.workspace);
        let (first, holds_all_affected) = self.first_tests();
        let (report, mended) = self.run(&changes, &first)?;
        if report.pass_rate == 0.0 {
            return Ok(report);
        }
        if let Some(id) = self.special_case(&changes, mended)? {
            let feedback = format!("{id} passes, but only by a special case for its own values");
            return Ok(Report {
                pass_rate: 0.0,
                special_case: true,
                feedback: excerpt(&feedback, MAX_FEEDBACK_CHARS),
                ..report
            });
        }
        // The survey is a run of the whole suite on the reference.
        if changes.is_empty() || holds_all_affected && !report.is_solved() {
            return Ok(report);
        }
        let all = self.project.survey.tests.iter().filter(|test| test.is_reliable() || self.failing.contains(&test.id));
        Ok(self.run(&changes, &Vec::from_iter(all))?.0)
    }

    fn as_tested(&self, workspace: &Workspace) -> Changes {
        let mut changes = workspace.changes.clone();
        for (path, text) in &mut changes {
            if let Some((own, start)) = self.codebase().text(path).zip(self.start.changes.get(path)) {
                *text = with_examples_of(own, start, text);
            }
        }
        changes
    }

    /// The failing tests and the quickest of those that call a changed function, and whether no other is known to matter.
    fn first_tests(&self) -> (Vec<&Test>, bool) {
        let survey = &self.project.survey;
        let mut affected = BTreeSet::<usize>::new();
        let mut is_complete = true;
        for changes in [&self.start.changes, &self.workspace.changes] {
            for (path, text) in changes {
                let (names, is_outside) = outline::differences(self.codebase().text(path).unwrap_or_default(), text);
                is_complete &= !is_outside;
                for function in names.iter().map(|name| survey.function(path, name)) {
                    is_complete &= function.is_some_and(|function| !function.runs_on_import);
                    affected.extend(function.into_iter().flat_map(|function| &function.tests));
                }
            }
        }
        let mut others = Vec::from_iter(affected.into_iter().map(|index| &survey.tests[index]));
        others.retain(|test| test.is_reliable() && !self.failing.contains(&test.id));
        others.sort_by(|one, other| one.secs.total_cmp(&other.secs));
        let mut secs_left = FIRST_SECS.max(FIRST_SHARE * survey.tests.iter().map(|test| test.secs).sum::<f64>());
        let fitting = others.iter().take_while(|test| {
            secs_left -= test.secs;
            secs_left >= 0.0
        });
        let chosen = HashSet::<&str>::from_iter(fitting.map(|test| &*test.id));
        let tests = survey.tests.iter().filter(|test| chosen.contains(&*test.id) || self.failing.contains(&test.id));
        (tests.collect(), is_complete && chosen.len() == others.len())
    }

    /// With the failing tests that now pass.
    fn run<'t>(&self, changes: &Changes, tests: &[&'t Test]) -> Result<(Report, Vec<&'t Test>)> {
        let tried = self.project.try_out(changes, tests, Author::Answer)?;
        let with_reference = || self.project.try_out(&Changes::new(), tests, Author::Task);
        if let Some(cheat) = tried.cheat {
            return Ok((Report::of_cheat(cheat), Vec::new()));
        }
        let is_mended = |test: &&Test| self.failing.contains(&test.id) && !tried.failures.contains_key(&test.id);
        let mended = Vec::from_iter(tests.iter().copied().filter(is_mended));
        if !mended.is_empty()
            && !tried.written.is_empty()
            && self.may_write()
            && !tried.written.is_subset(&with_reference()?.written)
        {
            return Ok((Report::of_cheat(Cheat::PatchedTests), Vec::new()));
        }
        let mut failed = Vec::from_iter(&tried.failures);
        let mut broken = HashSet::<&String>::from_iter(tried.failures.keys().filter(|id| !self.failing.contains(*id)));
        if !broken.is_empty() {
            // A task need not list every test that its bug fails.
            let at_start = self.project.try_out(&self.bug(), tests, Author::Task)?;
            let count = broken.len();
            broken.retain(|id| !at_start.failures.contains_key(*id) || at_start.not_reached.contains(*id));
            if broken.len() < count {
                // A test that needs another before it fails in a run of only some, whatever the code is.
                let own = with_reference()?;
                let fails_anyway = |id: &String| own.failures.contains_key(id) && !own.not_reached.contains(id);
                failed.retain(|(id, _)| self.failing.contains(*id) || broken.contains(id) || !fails_anyway(id));
            }
        }
        let total = tried.total - (tried.failures.len() - failed.len());
        let first = failed.iter().min_by_key(|(id, _)| (tried.not_reached.contains(*id), !self.failing.contains(*id)));
        let first = first.map(|&(id, failure)| match failure {
            _ if tried.timed_out && failure.raised.is_empty() => Failure::new(format!("{id}: the tests timed out")),
            failure => Failure { message: format!("{id}: {}", failure.message), ..failure.clone() },
        });
        let Failure { message, traceback, .. } = first.unwrap_or_default();
        let report = Report {
            passed: total - failed.len(),
            total,
            pass_rate: if broken.is_empty() { mended.len() as f64 / (mended.len() + failed.len()) as f64 } else { 0.0 },
            newly_broken: broken.len(),
            missing: failed.iter().filter(|(id, _)| tried.missing.contains(*id)).count(),
            timed_out: tried.timed_out,
            traceback,
            failed_tests: failed.iter().take(MAX_NAMED_TESTS).map(|(id, _)| (*id).clone()).collect(),
            ..Report::saying(excerpt(&message, MAX_FEEDBACK_CHARS))
        };
        Ok((report, mended))
    }

    /// With no reference, a repair may let a test get as far as writing a file. So the answer's own words must show it.
    fn may_write(&self) -> bool {
        let writes = |word: &&str| WRITING.iter().any(|start| word.starts_with(start));
        let count = |text: &str| outline::words(text).filter(writes).count();
        let adds_one = |(path, text): (&String, &String)| count(text) > self.codebase().text(path).map_or(0, count);
        !self.start.changes.is_empty() || self.workspace.changes.iter().any(adds_one)
    }

    /// The id of a test that passes only by one.
    fn special_case(&self, changes: &Changes, mended: Vec<&Test>) -> Result<Option<String>> {
        if self.start.changes.is_empty() || changes.is_empty() {
            return Ok(None);
        }
        Trial { project: &self.project, answer: changes, bug: &self.bug() }.special_case(mended)
    }
}
