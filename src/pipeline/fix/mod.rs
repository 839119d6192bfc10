//! `runner fix`: finds a project's failing tests and their suspect functions, samples repairs, and checks them.

mod patch;
mod suspects;

use std::path::Path;

use anyhow::{Result, bail};

pub use self::patch::Patch;
use self::suspects::{failing_tests, suspects};
use super::generate::{Generation, plan_answers};
use super::{Job, Started, to_evaluate};
use crate::codebase::{Changes, Codebase, Survey, Workspace};
use crate::config::{Environment, Loaded, Overlong, Overrides, Source, SourceOptions};
use crate::data::{Data, Fields};
use crate::engine::Decoding;
use crate::env::{run_tests, survey, task_fields};
use crate::error::{quoted_list, refusal};
use crate::model::Policy;
use crate::plan::Record;
use crate::rollout::OomBackoff;
use crate::services::Services;
use crate::system::progress::{Progress, Unit};

const TEMPERATURE: f64 = 0.8;
const MOST_NAMED: usize = 5;

pub struct Search<'a> {
    pub folder: &'a Path,
    /// Only tests whose id holds one of these are to be mended.
    pub tests: &'a [String],
    pub functions: usize,
    /// For each function, after a greedy one.
    pub samples: usize,
}

/// The project as it is now.
struct BrokenProject<'a> {
    services: &'a Services,
    codebase: &'a Codebase,
    survey: &'a Survey,
    /// Indexes of the tests to mend.
    failing: &'a [usize],
    timeout_secs: f64,
}

/// `None` if no test fails. `target` is what `runner eval` takes.
pub fn fix(target: &Path, overrides: &Overrides, search: &Search, progress: &Progress) -> Result<Option<Patch>> {
    let (mut loaded, record) = to_evaluate(target, overrides)?;
    let Environment::Repository { places, .. } = &loaded.experiment.env else {
        bail!(refusal(format!("{} is not for a repository", target.display())).help("see `runner init --repo`"));
    };
    if !search.folder.is_dir() {
        bail!(refusal(format!("{} is not a folder", search.folder.display())));
    }
    // A run may have been moved without its snapshot.
    let earlier = places.path.as_ref().filter(|path| path.is_file()).and_then(|path| Codebase::open(path).ok()?.survey);
    let settings = loaded.experiment.sandbox.clone();
    let services = Services::new(&settings, &Environment::repository(search.folder.to_owned()), progress);
    let (codebase, sandbox) = (services.codebase()?, services.sandbox()?);
    let survey = survey(&codebase, &sandbox, progress)?;
    let failing = failing_tests(&survey, earlier.as_deref(), search.tests, progress)?;
    if failing.is_empty() {
        return Ok(None);
    }
    let mut rows = Vec::new();
    for function in suspects(&survey, &failing, search.functions) {
        let own = failing.iter().filter(|test| function.runs_on_import || function.tests.contains(test));
        let own =
            own.map(|test| &survey.tests[*test]).map(|test| (&*test.id, test.failure.clone().unwrap_or_default()));
        let mut row = Fields::from([("id".into(), Data::Text(function.id()))]);
        row.extend(task_fields(&sandbox, function, &function.code(&codebase), &Vec::from_iter(own))?);
        rows.push(row);
    }
    let named = |tests: &[usize]| quoted_list(tests.iter().take(MOST_NAMED).map(|test| &survey.tests[*test].id));
    if rows.is_empty() {
        bail!("found no repair: the failing tests, such as {}, call no function of the project", named(&failing));
    }
    let ids = quoted_list(rows.iter().map(|row| row["function"].label()));
    progress.note(&format!("{} failing, such as {}; the suspects are {ids}", failing.len(), named(&failing[..1])));

    let scratch = tempfile::tempdir()?;
    let (tasks, snapshot) = (scratch.path().join("suspects.json"), scratch.path().join("project.tar.gz"));
    crate::store::write_json(&tasks, &rows)?;
    crate::store::write_file(&snapshot, &codebase.snapshot(&survey, &[])?)?;
    loaded.experiment.env = Environment::repository(snapshot);
    let job = plan((loaded, record), &tasks, search.samples, progress)?;
    let timeout_secs = settings.timeout_secs;
    let project =
        BrokenProject { services: &services, codebase: &codebase, survey: &survey, failing: &failing, timeout_secs };
    let (changes, left) = project.repair(&job, progress)?;
    match failing.len() - left.len() {
        _ if left.is_empty() => Ok(Some(Patch::new(&codebase, changes))),
        0 => bail!("found no repair for {}; more --samples or --functions may find one", named(&left)),
        mended => bail!("found a repair for {mended} tests, but none for {}; --test picks some to mend", named(&left)),
    }
}

fn plan(mut run: (Loaded, Option<Record>), tasks: &Path, samples: usize, progress: &Progress) -> Result<Job> {
    let experiment = &mut run.0.experiment;
    (experiment.reward, experiment.check) = Default::default();
    experiment.prompt.iter_mut().for_each(|prompt| prompt.overlong = Overlong::Skip);
    let source = Source::File { path: tasks.to_owned(), options: SourceOptions::default() };
    let asked = Generation { num_generations: samples, temperature: TEMPERATURE, max_completion_length: None };
    let job = plan_answers(run, source, asked, progress)?;
    job.plan.warnings.iter().for_each(|warning| progress.warn(warning));
    Ok(job)
}

impl BrokenProject<'_> {
    /// The changes that were found, and the tests that still fail with them. Each suspect first gets a greedy answer.
    fn repair(&self, job: &Job, progress: &Progress) -> Result<(Changes, Vec<usize>)> {
        let (Started { decoder, params, .. }, suite) =
            (Started::new(job, Path::new("."), progress)?, &job.plan.suites[0]);
        let (backoff, mut changes, mut left) = (OomBackoff::default(), Changes::new(), self.failing.to_vec());
        let (rollouts, policy) = (job.rollouts(&backoff, 0), Policy { decoder: &decoder, params: &params });
        let rounds = [Decoding { temperature: 0.0, group_size: 1, ..suite.decoding }, suite.decoding];
        let tries = rounds.into_iter().flat_map(|decoding| suite.examples.iter().map(move |one| (decoding, one)));
        progress.begin("sampling repairs", Unit::Tasks, 0, 2 * suite.examples.len() as u64);
        for (done, (decoding, example)) in (1..).zip(tries) {
            let seed = job.plan.seed().of("fix").of(&example.task.id);
            let (episodes, _) = rollouts.play(policy, &[(example, seed)], decoding, suite.settings.max_turns, false)?;
            let solved = episodes.iter().filter(|episode| episode.verdict().solved);
            let workspaces = solved.filter_map(|episode| episode.verdict().action.clone());
            let mut repairs = workspaces
                .map(|workspace| Ok(Data::Map(workspace).decode::<Workspace>()?.changes))
                .collect::<Result<Vec<_>>>()?;
            repairs.sort_by_cached_key(|repair| Patch::new(self.codebase, repair.clone()).diff().len());
            for repair in repairs {
                let Some(both) = patch::merge(self.codebase, &changes, &repair) else { continue };
                if let Some(still) = self.still_failing(&both)?.filter(|still| still.len() < left.len()) {
                    (changes, left) = (both, still);
                    break;
                }
            }
            progress.advance(done, "");
            if left.is_empty() {
                break;
            }
        }
        progress.end();
        Ok((changes, left))
    }

    /// Runs the whole suite. `None` if the changes break a test.
    fn still_failing(&self, changes: &Changes) -> Result<Option<Vec<usize>>> {
        let all = &self.survey.tests;
        let indexes =
            Vec::from_iter((0..all.len()).filter(|test| all[*test].is_reliable() || self.failing.contains(test)));
        let tests = Vec::from_iter(indexes.iter().map(|index| &all[*index]));
        let run =
            run_tests(&*self.services.sandbox()?, self.codebase, changes, self.survey, &tests, self.timeout_secs)?;
        let failed = Vec::from_iter(indexes.into_iter().filter(|test| run.failure(&all[*test].id).is_some()));
        Ok(Some(failed).filter(|failed| run.cheat.is_none() && failed.iter().all(|test| self.failing.contains(test))))
    }
}
