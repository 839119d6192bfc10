//! `env.type = "repository"`: an answer edits a workspace, and the project's own tests judge it.

mod near;
mod project;
mod rows;
mod special_case;
mod survey;
mod verdict;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use self::project::Project;
pub use self::project::run_tests;
use self::rows::{Bug, Revision};
pub use self::survey::{survey, survey_with};
pub use self::verdict::{Opened, Report};
use super::{Attempt, Executed, MAX_FEEDBACK_CHARS, Outcome, Turn, outcome_of};
use crate::base::error::Unscored::{self, BrokenTask};
use crate::base::error::{Refusal, quoted_list, refusal};
use crate::base::excerpt::excerpt;
use crate::base::template::Template;
use crate::base::value::{Data, fields_of};
use crate::config::{self, Compiler, Sees};
use crate::execution::codebase::{Codebase, PassedOver, Workspace, history, outline, patch};
use crate::execution::services::Services;
use crate::tasks::Task;

/// Of those that found no place, in feedback.
const MAX_NAMED_STATEMENTS: usize = 3;
const MAX_STATEMENT_CHARS: usize = 80;

/// The `bug_type` of a task from a project's history, which is never trained on.
pub const REAL_FIX: &str = "real_fix";
/// A revision that a task names is surveyed when it is first needed, so its suite is repeated only this often.
const REVISION_RERUNS: usize = 1;

/// A key of `[env]`. By default it is a field that a task may lack.
struct Key {
    template: Template,
    field: Option<&'static str>,
}

pub struct RepositoryEnv {
    file: Key,
    function: Key,
    baseline: Key,
    failing_tests: Key,
    /// Those of `env.repositories`, and whether there is an `env.path`.
    names: Vec<String>,
    has_default: bool,
    timeout_secs: f64,
    /// By the hash of a repository's name and a revision.
    projects: Mutex<HashMap<blake3::Hash, Arc<Slot>>>,
}

type Slot = Mutex<Option<Arc<Project>>>;

impl Key {
    fn applies_to(&self, task: &Task) -> bool {
        self.field.is_none_or(|field| task.field(field).is_some())
    }

    fn text(&self, task: &Task) -> Result<Option<String>, Refusal> {
        let text = self.applies_to(task).then(|| self.template.render(&task.scope())).transpose()?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    fn broken(&self, task: &Task, problem: String) -> Unscored {
        BrokenTask(self.template.refuse(&task.scope(), problem))
    }
}

fn broken(task: &Task, problem: impl std::fmt::Display) -> Unscored {
    BrokenTask(refusal(format!("{} cannot be set up: {problem}", task.subject)))
}

impl RepositoryEnv {
    pub fn new(
        places: &config::Repositories,
        settings: &config::RepositoryTask,
        timeout_secs: f64,
        compiler: &mut Compiler,
    ) -> Result<Self, Refusal> {
        if places.path.is_none() && places.repositories.is_empty() {
            return Err(compiler.origins.refuse("env", "a `repository` needs `env.path` or `env.repositories`"));
        }
        let mut compile = |key: &str, source: &str, field: &'static str| {
            let key = format!("env.{key}");
            if source == format!("{{{{ task.{field} }}}}") {
                return Ok(Key { template: Template::new(source, compiler.origins.site(key))?, field: Some(field) });
            }
            Ok::<_, Refusal>(Key { template: compiler.template(&key, source, Sees::Task)?, field: None })
        };
        Ok(Self {
            file: compile("file", &settings.file, "path")?,
            function: compile("function", &settings.function, "function")?,
            baseline: compile("baseline", &settings.baseline, "buggy_code")?,
            failing_tests: compile("failing_tests", &settings.failing_tests, "failing_tests")?,
            names: places.repositories.keys().cloned().collect(),
            has_default: places.path.is_some(),
            timeout_secs,
            projects: Mutex::default(),
        })
    }

    pub fn blank() -> Outcome {
        outcome_of(&Report::default(), false)
    }

    pub fn check(&self, task: &Task) -> Result<(), Refusal> {
        if self.baseline.text(task)?.is_some() {
            self.file.template.render(&task.scope())?;
            self.function.template.render(&task.scope())?;
        }
        self.name_of(task)?;
        self.failing(task).map(drop)
    }

    /// The diff that repairs a task with a patch.
    pub fn reference(&self, task: &Task) -> Option<String> {
        self.patch_of(task)?.1.repair().ok()
    }

    /// For a task that has its function's code, `patch` is a field like any other.
    fn patch_of(&self, task: &Task) -> Option<(Revision, Bug)> {
        if !matches!(self.baseline.text(task), Ok(Some(_))) { rows::patch_of(task) } else { None }
    }

    fn failing(&self, task: &Task) -> Result<Vec<String>, Refusal> {
        let template = &self.failing_tests.template;
        let theirs = if !self.failing_tests.applies_to(task) { task.field("FAIL_TO_PASS") } else { None };
        let ids = theirs.map_or_else(|| template.data(&task.scope()), Ok)?.decode::<Vec<String>>();
        let ids = ids.ok().filter(|ids| !ids.is_empty());
        ids.ok_or_else(|| template.refuse(&task.scope(), "it must be a list of pytest's node ids"))
    }

    /// The task's entry in `env.repositories`. `None` is `env.path`.
    fn name_of(&self, task: &Task) -> Result<Option<&str>, Refusal> {
        let repo = rows::text(task, "repo").unwrap_or_default();
        let mut spellings = [repo.clone()].into_iter().chain(rows::smith_name(&repo).map(|(name, _)| name));
        match spellings.find_map(|spelling| self.names.iter().find(|name| **name == spelling)) {
            None if !self.has_default => {
                let problem = format!("the `repo` of {} is `{repo}`, which `env.repositories` lacks", task.subject);
                Err(refusal(problem)
                    .help(format!("it has {}; a source's `filter` leaves tasks out", quoted_list(&self.names))))
            }
            name => Ok(name.map(String::as_str)),
        }
    }

    fn project(&self, services: &Services, task: &Task, revision: &Revision) -> Result<Arc<Project>> {
        let name = self.name_of(task)?;
        let (_, services) =
            services.repositories().into_iter().find(|(own, _)| *own == name).expect("both have the same names");
        let key = blake3::hash(&serde_json::to_vec(&(name, revision))?);
        let slot = self.projects.lock().expect("no holder panics").entry(key).or_default().clone();
        let mut slot = slot.lock().expect("no holder panics");
        if let Some(project) = &*slot {
            return Ok(project.clone());
        }
        let sandbox = services.sandbox()?;
        let whole = services.codebase()?;
        let codebase = checked_out(&whole, revision).map_err(|problem| broken(task, format!("{problem:#}")))?;
        let survey = match &codebase.survey {
            Some(survey) => survey::for_this_machine(survey.clone(), &codebase, &sandbox, &services.progress)?,
            None if Arc::ptr_eq(&whole, &codebase) => survey(&codebase, &sandbox, &services.progress)?.into(),
            None => {
                services.progress.note(&format!("running the project's tests as they are for {}", task.subject));
                survey_with(&codebase, &sandbox, REVISION_RERUNS)?.into()
            }
        };
        Ok(slot.insert(Arc::new(Project::new(codebase, survey, sandbox, self.timeout_secs))).clone())
    }

    pub fn open(&self, services: &Services, Attempt { task, earlier, .. }: &Attempt) -> Result<Opened> {
        let mut opened = self.start(services, task)?;
        if let Some(left) = earlier.iter().rev().find_map(|turn| turn.action) {
            opened.workspace = Data::Map(left.clone()).decode()?;
        }
        Ok(opened)
    }

    /// As an episode finds it.
    pub fn start(&self, services: &Services, task: &Task) -> Result<Opened> {
        let patch = self.patch_of(task);
        let project =
            self.project(services, task, patch.as_ref().map_or(&Revision::default(), |(revision, _)| revision))?;
        let codebase = &project.codebase;
        let mut start =
            Workspace { path: self.file.text(task)?, function: self.function.text(task)?, ..Workspace::default() };
        if let Some((_, bug)) = patch {
            let changes = bug.cause().and_then(|diff| patch::changes(codebase, &diff));
            start.changes = changes.map_err(|problem| broken(task, format!("in its patch, {problem}")))?;
            start.changes.retain(|path, _| !project.survey.holds_tests(path));
        } else if let Some((path, name)) = start.path.as_ref().zip(start.function.as_ref()) {
            if codebase.text(path).and_then(|text| outline::function(text, name)).is_none() {
                return Err(self.function.broken(task, format!("{path} has no function `{name}`")).into());
            }
            if let Some(code) = self.baseline.text(task)? {
                let planted = Workspace::with_function(codebase, path, name, &code);
                start = planted.map_err(|problem| self.baseline.broken(task, problem))?;
            }
        }
        let names = self.failing(task)?;
        let mut failing = rows::node_ids(&names, &project.survey)
            .map_err(|id| self.failing_tests.broken(task, format!("the project has no test `{id}` that runs")))?;
        for (id, cause) in project.survey.tests.iter().filter_map(|test| Some((&test.id, test.cause?))) {
            if failing.remove(id) && failing.is_empty() {
                return Err(broken(task, format!("its tests, such as `{id}`, {}", cause.in_words())).into());
            }
        }
        let passes = |id: &String| project.survey.tests.iter().any(|test| test.id == *id && test.is_reliable());
        if start.changes.is_empty() && !self.baseline.applies_to(task) && failing.iter().all(passes) {
            return Err(broken(task, "its failing tests pass, and no `buggy_code` or `patch` puts a bug in").into());
        }
        if self.patch_of(task).is_some() && !failing.iter().any(passes) {
            let test = project.survey.tests.iter().find(|test| failing.contains(&test.id));
            if let Some((id, failure)) = test.and_then(|test| Some((&test.id, test.failure.as_ref()?))) {
                return Err(broken(task, format!("`{id}` fails with the reference too: {failure}")).into());
            }
        }
        let is_inexact = failing.len() > names.iter().filter(|name| failing.contains(*name)).count();
        let mut opened = Opened::new(project, start, failing);
        if is_inexact {
            opened.forget_passing_tests()?;
        }
        Ok(opened)
    }

    pub fn run(&self, Turn { attempt, answer, executor, .. }: Turn) -> Result<Executed> {
        let mut opened = self.open(&executor.services, attempt)?;
        let edits = answer.edits();
        let made = edits.as_ref().map_err(String::clone).and_then(|edits| opened.apply(edits));
        let applied = made.is_ok() && edits.is_ok_and(|edits| !edits.is_empty());
        let mut report = if applied || !opened.is_unchanged() || opened.workspace.has_tampered {
            opened.judge()?
        } else {
            Report::saying("the answer has no edit".into())
        };
        let remark = match made {
            Ok(passed_over) => remark_on(&passed_over).map(|remark| format!("{remark}; {}", report.feedback)),
            Err(error) => Some(error),
        };
        if let Some(remark) = remark
            && !report.is_solved()
        {
            report.feedback = excerpt(&remark, MAX_FEEDBACK_CHARS);
        }
        report.applied = applied;
        report.unchanged = opened.is_unchanged();
        let outcome = Outcome { cheat: report.cheat, ..outcome_of(&report, report.is_solved()) };
        Ok((outcome, Some(fields_of(&opened.workspace))))
    }
}

fn checked_out(whole: &Arc<Codebase>, revision: &Revision) -> Result<Arc<Codebase>> {
    let mut codebase = whole.clone();
    if let Some(commit) = &revision.commit {
        match history::revision(whole, commit)? {
            Some(old) => codebase = old.into(),
            None => anyhow::ensure!(revision.is_commit_optional, "the repository has no commit {commit}"),
        }
    }
    for diff in &revision.patches {
        let changes = patch::changes(&codebase, diff).map_err(|problem| match &revision.commit {
            Some(commit) if Arc::ptr_eq(whole, &codebase) => {
                anyhow::anyhow!("the repository has no commit {commit}, and {problem}")
            }
            _ => anyhow::anyhow!("in its patches, {problem}"),
        })?;
        codebase = codebase.with(&changes).into();
    }
    Ok(codebase)
}

fn remark_on(PassedOver { files, statements }: &PassedOver) -> Option<String> {
    let mut remarks = Vec::new();
    if !files.is_empty() {
        remarks.push(format!("only source may be edited, so {} stayed as it was", quoted_list(files)));
    }
    if !statements.is_empty() {
        let lines = statements.iter().take(MAX_NAMED_STATEMENTS).map(|line| excerpt(line, MAX_STATEMENT_CHARS));
        remarks.push(format!("plain code has no place for {}, which needs a block or a diff", quoted_list(lines)));
    }
    (!remarks.is_empty()).then(|| remarks.join("; "))
}
