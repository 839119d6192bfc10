//! `runner fix`: finds a project's failing tests and the code that may be at fault, samples repairs, and checks them.

mod apply;
mod asked;
mod attempts;
mod check;
mod patch;

use std::path::Path;

use anyhow::{Result, bail};

use self::asked::{Asked, named};
use self::attempts::Attempts;
use self::check::Project;
pub use self::patch::Patch;
use super::generate::{Generation, plan_answers};
use super::to_evaluate;
use crate::base::error::{quoted_list, refusal};
use crate::base::system::progress::Progress;
use crate::base::value::{Fields, fields_of};
use crate::config::{Environment, Loaded, Overlong, Overrides, Source, SourceOptions};
use crate::execution::codebase::Changes;
use crate::execution::sandbox::Scratch;
use crate::execution::services::Services;
use crate::plan::RunSpec;
use crate::repository::suspects::{Findings, Reader, Suspect};
use crate::run::Job;
use crate::scoring::env::survey;

const TEMPERATURE: f64 = 0.8;
/// For an experiment that has no `prompt.feedback`.
const FEEDBACK: &str = "{{ outcome.feedback }}";

pub struct Search<'a> {
    pub folder: &'a Path,
    /// It is asked about the tests whose id holds one of `tests`, if there are any, and none of `skipped`.
    pub tests: &'a [String],
    pub skipped: &'a [String],
    pub functions: usize,
    /// For each suspect, after a greedy one.
    pub samples: usize,
    pub turns: usize,
}

pub struct Repair {
    /// `None` if no test that was asked about fails.
    pub patch: Option<Patch>,
    /// How many tests it mends, and how many pass without it. With no patch, of those that were asked about.
    pub mended: usize,
    pub passing: usize,
}

/// `target` is what `runner eval` takes. It is an error if a test that was asked about is left failing.
pub fn fix(target: &Path, overrides: &Overrides, search: &Search, progress: &Progress) -> Result<Repair> {
    let (mut loaded, record) = to_evaluate(target, overrides)?;
    if !matches!(loaded.experiment.env, Environment::Repository { .. }) {
        bail!(refusal(format!("{} is not for a repository", target.display())).help("see `runner init --repo`"));
    }
    if !search.folder.is_dir() {
        bail!(refusal(format!("{} is not a folder", search.folder.display())));
    }
    let settings = loaded.experiment.sandbox.clone();
    let services = Services::new(&settings, &Environment::repository(search.folder.to_owned()), progress);
    let codebase = &*services.codebase()?;
    let sandbox = &*services.sandbox()?;
    let survey = &survey(codebase, sandbox, progress)?;
    let asked = Asked::new(survey, sandbox.past_their_limits(codebase, survey)?, search, progress)?;
    let failing = Vec::from_iter(asked.failing.iter().map(|test| test.id.as_str()));
    let passing = Vec::from_iter(survey.tests.iter().filter(|test| test.is_reliable()).map(|test| test.id.as_str()));
    if failing.is_empty() {
        return Ok(Repair { patch: None, mended: 0, passing: asked.passing });
    }
    let project =
        Project { folder: search.folder, codebase, sandbox, survey, asked, timeout_secs: settings.timeout_secs };

    let reader = Reader::new(sandbox, codebase, survey);
    let unchanged = Changes::new();
    let findings = reader.investigate(&unchanged, &failing, &passing)?;
    let suspects = findings.suspects(search.functions);
    if suspects.is_empty() {
        bail!("found no repair for {}: they run no code of the project apart from tests", named(&failing));
    }
    let names = quoted_list(suspects.iter().map(|suspect| &suspect.name));
    progress.note(&format!("{} failing, such as `{}`; the suspects are {names}", failing.len(), failing[0]));

    let scratch = Scratch::new()?;
    let tasks = scratch.path.join("suspects.json");
    let snapshot = scratch.path.join("project.tar.gz");
    crate::store::write_json(&tasks, &rows(&project, &findings, &suspects))?;
    crate::store::write_file(&snapshot, &codebase.snapshot(survey, &[])?)?;
    loaded.experiment.env = Environment::repository(snapshot);
    if let Environment::Repository { task, .. } = &mut loaded.experiment.env {
        // The fault is in the project already, and a suspect need not be a function.
        task.function = "{{ task.focus }}".into();
        task.baseline.clear();
    }
    let job = plan((loaded, record), &tasks, search, progress)?;
    let attempts = Attempts::make(&project, &job, progress)?;
    if !attempts.left.is_empty() {
        bail!(shortfall(&project, &suspects, &attempts));
    }
    let patch = Patch::new(codebase, &attempts.changes)?;
    Ok(Repair { patch: Some(patch), mended: failing.len(), passing: passing.len() })
}

/// A task for each suspect. The first comes again with all the others, for a repair in several places.
fn rows(project: &Project, findings: &Findings, suspects: &[Suspect]) -> Vec<Fields> {
    let row = |suspect: &Suspect, id: String, tests: Vec<&String>| {
        let focus = if suspect.is_function { &suspect.name } else { "" };
        let mut row = fields_of(&serde_json::json!({"id": id, "failing_tests": tests, "focus": focus}));
        row.extend(findings.fields_of_suspect(suspect));
        row
    };
    let all = || project.asked.failing.iter().map(|test| &test.id);
    let own = |suspect: &Suspect| all().filter(|id| is_about(project, suspect, id)).collect();
    let mut rows = Vec::from_iter(suspects.iter().map(|one| row(one, format!("{}:{}", one.path, one.line), own(one))));
    if suspects.len() > 1 {
        let mut together = row(&suspects[0], "all suspects".into(), all().collect());
        together.extend(findings.fields());
        rows.push(together);
    }
    rows
}

/// Whether the test is known to depend on the suspect. Only some of very many failing tests are investigated.
fn is_about(project: &Project, suspect: &Suspect, id: &str) -> bool {
    let callers = project.survey.function(&suspect.path, &suspect.name).into_iter().flat_map(|one| &one.tests);
    suspect.tests.iter().chain(callers.map(|test| &project.survey.tests[*test].id)).any(|test| test == id)
}

fn plan(mut run: (Loaded, Option<RunSpec>), tasks: &Path, search: &Search, progress: &Progress) -> Result<Job> {
    let experiment = &mut run.0.experiment;
    experiment.reward = Default::default();
    experiment.check = Default::default();
    if let Some(prompt) = &mut experiment.prompt {
        prompt.overlong = Overlong::Skip;
        prompt.feedback.get_or_insert_with(|| FEEDBACK.into());
    }
    let source = Source::File { path: tasks.to_owned(), options: SourceOptions::default() };
    let asked = Generation { num_generations: search.samples, temperature: TEMPERATURE, max_completion_length: None };
    let job = plan_answers(run, source, asked, search.turns, progress)?;
    job.plan.warnings.iter().for_each(|warning| progress.warn(warning));
    Ok(job)
}

/// What is left, where to look, and how near the model came.
fn shortfall(project: &Project, suspects: &[Suspect], attempts: &Attempts) -> String {
    let diff = |changes: &Changes| {
        let diff = Patch::new(project.codebase, changes).map(|patch| patch.diff()).unwrap_or_default();
        let text = String::from_utf8_lossy(&diff).replace('\t', "    ");
        String::from_iter(text.lines().map(|line| format!("\n    {line}")))
    };
    let mut text = format!("found no repair for {}", named(attempts.left.iter().map(|test| &test.id)));
    text += "\n  the suspects:";
    text.extend(suspects.iter().map(|one| format!("\n    {}:{} `{}`", one.path, one.line, one.name)));
    if let Some(miss) = attempts.nearest_miss() {
        text += &format!("\n  the nearest miss: {}{}", miss.flaw, diff(&miss.changes));
    }
    match project.asked.failing.len() - attempts.left.len() {
        0 => text + "\n  help: more --samples, --functions or --turns may find one",
        mended => format!(
            "{text}\n  a repair for {mended} of the failing tests:{}\n  help: to get that one, leave out the others with --skip",
            diff(&attempts.changes)
        ),
    }
}
