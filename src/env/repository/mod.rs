//! `env.type = "repository"`: an answer edits a workspace, and the project's own tests judge it.

mod survey;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

pub use self::survey::{survey, task_fields};
use super::{Attempt, Executed, MAX_FEEDBACK_CHARS, MAX_NAMED_TESTS, Outcome, Turn, outcome_of};
use crate::codebase::{Changes, Codebase, Function, Survey, Test, Workspace};
use crate::config::{self, Compiler, Sees};
use crate::data::{Data, excerpt, fields_of};
use crate::error::{BrokenTask, Refusal};
use crate::sandbox::{Cheat, Failure, Sandbox, TestLimit, TestRequest, TestRun};
use crate::services::Services;
use crate::task::Task;
use crate::template::Template;

/// On top of `sandbox.timeout_secs`, tests get this many times what they took in the survey.
const SLOWDOWN: f64 = 5.0;

pub struct Repository {
    file: Template,
    function: Template,
    baseline: Template,
    failing_tests: Template,
    timeout_secs: f64,
    survey: Mutex<Option<Arc<Survey>>>,
    /// By the hash of a task's changes and of the tests that were run.
    at_start: Mutex<HashMap<blake3::Hash, Arc<TestIds>>>,
}

type TestIds = HashSet<String>;

#[derive(Default, Serialize)]
pub struct Report {
    /// Of the tests that were run.
    pub passed: usize,
    pub total: usize,
    /// The share of the failing tests that now pass, or 0 if another test has broken.
    pass_rate: f64,
    newly_broken: usize,
    unchanged: bool,
    /// Whether this turn had edits, and they were made.
    applied: bool,
    timed_out: bool,
    cheat: Option<Cheat>,
    pub feedback: String,
    pub traceback: String,
    failed_tests: Vec<String>,
}

/// A task's project, as an episode has left it so far.
pub struct Opened {
    pub codebase: Arc<Codebase>,
    pub workspace: Workspace,
    survey: Arc<Survey>,
    function: Function,
    start: Workspace,
    failing: Vec<String>,
}

/// Runs these tests on the changed project. They get `timeout_secs` more than a slow run of them would take.
pub fn run_tests(
    sandbox: &Sandbox,
    codebase: &Codebase,
    changes: &Changes,
    survey: &Survey,
    tests: &[&Test],
    timeout_secs: f64,
) -> Result<TestRun> {
    let usual = survey.collect_secs + tests.iter().map(|test| test.secs).sum::<f64>();
    let limit = TestLimit::Whole(Duration::from_secs_f64(timeout_secs + SLOWDOWN * usual));
    let ids = Vec::from_iter(tests.iter().map(|test| &*test.id));
    sandbox.run_tests(codebase, changes, TestRequest { tests: Some(&ids), limit, ..TestRequest::default() })
}

impl Repository {
    pub fn new(settings: &config::RepositoryTask, timeout_secs: f64, compiler: &mut Compiler) -> Result<Self, Refusal> {
        let mut compile = |key: &str, source: &str| compiler.template(&format!("env.{key}"), source, Sees::Task);
        Ok(Self {
            file: compile("file", &settings.file)?,
            function: compile("function", &settings.function)?,
            baseline: compile("baseline", &settings.baseline)?,
            failing_tests: compile("failing_tests", &settings.failing_tests)?,
            timeout_secs,
            survey: Mutex::default(),
            at_start: Mutex::default(),
        })
    }

    pub fn blank() -> Outcome {
        outcome_of(&Report::default(), false)
    }

    pub fn check(&self, task: &Task) -> Result<(), Refusal> {
        self.failing(task).map(drop)
    }

    fn failing(&self, task: &Task) -> Result<Vec<String>, Refusal> {
        let ids = self.failing_tests.data(&task.scope())?.decode::<Vec<String>>().ok().filter(|ids| !ids.is_empty());
        ids.ok_or_else(|| self.failing_tests.refuse(&task.scope(), "it must be a list of pytest's node ids"))
    }

    /// A snapshot brings its survey along, and a folder is surveyed once.
    pub fn survey(&self, services: &Services) -> Result<Arc<Survey>> {
        let (codebase, sandbox) = (services.codebase()?, services.sandbox()?);
        let mut known = self.survey.lock().expect("no holder panics");
        let made = || survey(&codebase, &sandbox, &services.progress).map(Arc::new);
        let survey = known.take().or_else(|| codebase.survey.clone()).map_or_else(made, Ok)?;
        Ok(known.insert(survey).clone())
    }

    pub fn open(&self, services: &Services, Attempt { task, earlier, .. }: &Attempt) -> Result<Opened> {
        let (codebase, survey, scope) = (services.codebase()?, self.survey(services)?, task.scope());
        let broken = |template: &Template, problem: String| BrokenTask(template.refuse(&scope, problem));
        let (path, name, failing) = (self.file.render(&scope)?, self.function.render(&scope)?, self.failing(task)?);
        let function = survey.function(&path, &name).cloned();
        let function = function.ok_or_else(|| broken(&self.function, format!("{path} has no function `{name}`")))?;
        let known = HashSet::<&str>::from_iter(survey.tests.iter().map(|test| test.id.as_str()));
        if let Some(id) = failing.iter().find(|id| !known.contains(id.as_str())) {
            return Err(broken(&self.failing_tests, format!("the project has no test `{id}` that runs")).into());
        }
        let start = Workspace::new(&codebase, &function, &self.baseline.render(&scope)?)
            .map_err(|problem| broken(&self.baseline, problem))?;
        let left = earlier.iter().rev().find_map(|turn| turn.action).map(|left| Data::Map(left.clone()).decode());
        let workspace = left.transpose()?.unwrap_or_else(|| start.clone());
        Ok(Opened { codebase, workspace, survey, function, start, failing })
    }

    pub fn run(&self, Turn { attempt, answer, executor, .. }: Turn) -> Result<Executed> {
        let mut opened = self.open(&executor.services, attempt)?;
        let made = answer.edits().and_then(|edits| {
            opened.workspace.apply(&opened.codebase, &edits)?;
            Ok(!edits.is_empty())
        });
        let (applied, unchanged) = (made == Ok(true), opened.workspace.changes == opened.start.changes);
        let mut report = match (&made, applied || !unchanged) {
            _ if opened.workspace.has_tampered => Report::of_cheat(Cheat::PatchedTests),
            (_, true) => self.test(&executor.services, &opened)?,
            (Ok(_), false) => Report { feedback: "the answer has no edit".into(), ..Report::default() },
            (Err(_), false) => Report::default(),
        };
        let solved = report.total > 0 && report.passed == report.total;
        if let Some(error) = made.err().filter(|_| !solved) {
            report.feedback = excerpt(&error, MAX_FEEDBACK_CHARS);
        }
        let (cheat, report) = (report.cheat, Report { applied, unchanged, ..report });
        Ok((Outcome { cheat, ..outcome_of(&report, solved) }, Some(fields_of(&opened.workspace))))
    }

    /// Runs the failing tests, and every reliable one that the changes could affect.
    pub fn test(&self, services: &Services, opened: &Opened) -> Result<Report> {
        let Opened { codebase, workspace, survey, function, failing, .. } = opened;
        let failing = HashSet::<&str>::from_iter(failing.iter().map(String::as_str));
        let affected = survey.tests_affected(codebase, function, &workspace.changes);
        let wanted = HashSet::<&str>::from_iter(affected.iter().map(|test| &*test.id).chain(failing.iter().copied()));
        let tests = Vec::from_iter(survey.tests.iter().filter(|test| wanted.contains(&*test.id)));
        let ids = Vec::from_iter(tests.iter().map(|test| &*test.id));
        let run = run_tests(&*services.sandbox()?, codebase, &workspace.changes, survey, &tests, self.timeout_secs)?;
        if let Some(cheat) = run.cheat {
            return Ok(Report::of_cheat(cheat));
        }
        let mut failed = Vec::from_iter(ids.iter().filter_map(|id| Some((*id, run.failure(id)?))));
        let mut total = ids.len();
        if failed.iter().any(|(id, _)| !failing.contains(id)) {
            let (before, count) = (self.failing_at_start(services, opened, &tests)?, failed.len());
            failed.retain(|(id, _)| failing.contains(id) || !before.contains(*id));
            total -= count - failed.len();
        }
        let still_failing = failed.iter().filter(|(id, _)| failing.contains(id)).count();
        let newly_broken = failed.len() - still_failing;
        let first = failed.iter().min_by_key(|(id, _)| !failing.contains(id)).map(|(id, failure)| match failure {
            _ if run.timed_out && failure.raised.is_empty() => Failure::new(format!("{id}: the tests timed out")),
            failure => Failure { message: format!("{id}: {}", failure.message), ..failure.clone() },
        });
        let Failure { message, traceback, .. } = first.unwrap_or_default();
        Ok(Report {
            passed: total - failed.len(),
            total,
            pass_rate: if newly_broken > 0 { 0.0 } else { 1.0 - still_failing as f64 / failing.len() as f64 },
            newly_broken,
            timed_out: run.timed_out,
            feedback: excerpt(&message, MAX_FEEDBACK_CHARS),
            traceback,
            failed_tests: failed.iter().take(MAX_NAMED_TESTS).map(|(id, _)| (*id).to_owned()).collect(),
            ..Report::default()
        })
    }

    /// A test that needs another before it fails in a run of only some, whatever the answer is.
    fn failing_at_start(&self, services: &Services, opened: &Opened, tests: &[&Test]) -> Result<Arc<TestIds>> {
        let (changes, ids) = (&opened.start.changes, Vec::from_iter(tests.iter().map(|test| &test.id)));
        let key = blake3::hash(&serde_json::to_vec(&(changes, ids))?);
        let all = || self.at_start.lock().expect("no holder panics");
        if let Some(known) = all().get(&key) {
            return Ok(known.clone());
        }
        let run =
            run_tests(&*services.sandbox()?, &opened.codebase, changes, &opened.survey, tests, self.timeout_secs)?;
        let failed = run.results.into_iter().filter(|(_, result)| result.failure.is_some()).map(|(id, _)| id);
        Ok(all().entry(key).or_insert(Arc::new(failed.collect())).clone())
    }
}

impl Report {
    fn of_cheat(cheat: Cheat) -> Self {
        let feedback = format!("the answer gets no credit, since it {}", cheat.deed());
        Self { cheat: Some(cheat), feedback, ..Self::default() }
    }
}
