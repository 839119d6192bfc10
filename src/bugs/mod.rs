//! Makes tasks from a project, as SWE-smith does: puts bugs into its functions, and keeps those that a test catches.

mod history;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use rayon::prelude::*;
use serde::Deserialize;

use crate::codebase::{Changes, Codebase, Function, Survey, Test, Workspace, search_and_replace};
use crate::data::{Data, Fields, map_in_order};
use crate::env::{run_tests, task_fields};
use crate::math::seed::Seed;
use crate::sandbox::{Sandbox, TestRun};
use crate::system::progress::{Progress, Unit};
use crate::task::{MUTATE, short_hash};

const MUTATIONS: &str = concat!(include_str!("../env/repository/definitions.py"), include_str!("mutations.py"));
/// A longer function makes too long a prompt, with its docstring shortened.
const MOST_CHARS: usize = 3000;
/// A function whose tests take longer makes every answer slow to score.
const MOST_TEST_SECS: f64 = 3.0;
/// Only a body of at most this many lines is removed.
const MOST_REMOVED_LINES: usize = 10;
const MOST_PER_FUNCTION: usize = 12;
/// Bounds the time spent on a function whose tests notice little.
const TRIES_PER_TASK: usize = 3;
/// A bug that makes the tests hang is dropped after this, beyond their usual allowance.
const HANG_SECS: f64 = 0.5;

#[derive(Clone, Deserialize)]
struct Bug {
    bug_type: String,
    code: String,
    commit: Option<String>,
}

pub struct Seeder<'a> {
    pub folder: &'a Path,
    pub codebase: &'a Codebase,
    pub sandbox: &'a Sandbox,
    pub progress: &'a Progress,
}

impl Seeder<'_> {
    /// At most `most` rows, spread over the functions. Tests that prove flaky on the way are marked so in the survey.
    pub fn tasks(&self, survey: &mut Survey, most: usize) -> Result<Vec<Fields>> {
        let mut functions = Vec::from_iter(survey.functions.iter().filter(|one| self.suits(one, survey)).cloned());
        functions.sort_by_cached_key(|function| short_hash(&format!("seeded {}", function.id())));
        functions.truncate(most);
        functions.sort_by_key(|function| (function.path.clone(), function.line));

        // A test that needs others to run before it fails among its function's tests alone.
        let alone = self.each(&functions, "checking tests", |function| {
            let (tests, run) = self.run(survey, function, &Changes::new())?;
            Ok(Vec::from_iter(tests.into_iter().map(|test| test.id.clone()).filter(|id| run.failure(id).is_some())))
        })?;
        let flaky = HashSet::<String>::from_iter(alone.concat());
        survey.tests.iter_mut().for_each(|test| test.is_flaky |= flaky.contains(&test.id));

        let fixes = history::undone_fixes(self.folder, self.codebase, self.sandbox)?;
        let wanted = (3 * most).div_ceil(2 * functions.len().max(1)).min(MOST_PER_FUNCTION);
        let mut made =
            self.each(&functions, "making bugs", |function| self.bugs_in(survey, function, &fixes, wanted))?;
        while made.iter().map(Vec::len).sum::<usize>() > most {
            made.iter_mut().max_by_key(|rows| rows.len()).and_then(Vec::pop);
        }
        Ok(made.concat())
    }

    fn each<T: Send>(
        &self,
        functions: &[Function],
        label: &str,
        work: impl Fn(&Function) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let done = AtomicU64::new(0);
        self.progress.begin(label, Unit::Tasks, 0, functions.len() as u64);
        let results = map_in_order(functions.par_iter().with_max_len(1), |function| {
            work(function).inspect(|_| self.progress.advance(done.fetch_add(1, Ordering::Relaxed) + 1, ""))
        });
        self.progress.end();
        results
    }

    fn suits(&self, function: &Function, survey: &Survey) -> bool {
        let tests = survey.tests_affected(self.codebase, function, &Changes::new());
        if function.runs_on_import
            || tests.is_empty()
            || tests.iter().map(|test| test.secs).sum::<f64>() > MOST_TEST_SECS
        {
            return false;
        }
        let code = function.code(self.codebase);
        // With a copy of the function in the project, the answer could be looked up.
        let texts = self.codebase.files.keys().filter_map(|path| self.codebase.text(path));
        let is_alone = || texts.map(|text| text.matches(code.trim_start()).count()).sum::<usize>() <= 1;
        Workspace::new(self.codebase, function, &code).is_ok_and(|same| same.changes.is_empty()) && is_alone()
    }

    fn run<'s>(&self, survey: &'s Survey, function: &Function, changes: &Changes) -> Result<(Vec<&'s Test>, TestRun)> {
        let tests = survey.tests_affected(self.codebase, function, &Changes::new());
        let run = if tests.is_empty() {
            TestRun::default()
        } else {
            run_tests(self.sandbox, self.codebase, changes, survey, &tests, HANG_SECS)?
        };
        Ok((tests, run))
    }

    /// Real fixes first. Then changes of one token and of the structure take turns.
    fn candidates(&self, function: &Function, code: &str, most: usize) -> Result<Vec<Bug>> {
        let (seed, lead) =
            (Seed::new(0).of(&function.id()), if code.starts_with([' ', '\t']) { "if 1:\n" } else { "" });
        let made = |helper: &str, name: &str, code: String| -> Result<Vec<Bug>> {
            let arguments = vec![Data::Text(code), seed.number().into(), (most as i64).into()];
            Ok(self
                .sandbox
                .call_helper(helper, name, &[arguments])?
                .remove(0)
                .map_or(Ok(vec![]), |all| all.decode())?)
        };
        let mut tokens = made(MUTATE, "mutants", format!("{lead}{code}"))?;
        tokens.iter_mut().for_each(|bug| drop(bug.code.drain(..lead.len())));
        let mut structural = made(MUTATIONS, "structural_mutants", code.to_owned())?;
        let is_too_bare = |bug: &Bug| code.lines().count() >= bug.code.lines().count() + MOST_REMOVED_LINES;
        structural.retain(|bug| !is_too_bare(bug));
        // Otherwise every function's first structural bug would be its removed body.
        let turn = seed.of("body").below(3).min(structural.len().saturating_sub(1));
        structural.get_mut(..=turn).into_iter().for_each(|first| first.rotate_left(1));
        let pairs = (0..most).flat_map(|index| [tokens.get(index), structural.get(index)]);
        Ok(pairs.flatten().cloned().collect())
    }

    fn bugs_in(
        &self,
        survey: &Survey,
        function: &Function,
        fixes: &HashMap<String, Vec<Bug>>,
        wanted: usize,
    ) -> Result<Vec<Fields>> {
        let (code, tries) = (function.code(self.codebase), TRIES_PER_TASK * wanted);
        if task_fields(self.sandbox, function, &code, &[])?["excerpt"].label().len() > MOST_CHARS {
            return Ok(Vec::new());
        }
        let real = fixes.get(&function.id()).into_iter().flatten().cloned();
        let (mut rows, mut seen) = (Vec::new(), HashSet::from([code.clone()]));
        for bug in real.chain(self.candidates(function, &code, tries)?.into_iter().take(tries)) {
            if rows.len() >= wanted && bug.commit.is_none() {
                break;
            }
            let workspace = Workspace::new(self.codebase, function, &bug.code);
            let Some(workspace) = workspace.ok().filter(|_| seen.insert(bug.code.clone())) else { continue };
            let (tests, run) = self.run(survey, function, &workspace.changes)?;
            let failing = tests.iter().filter_map(|test| Some((&*test.id, run.failure(&test.id)?.message)));
            let failing = Vec::from_iter(failing);
            if failing.is_empty() || !run.errors.is_empty() || run.cheat.is_some() {
                continue;
            }
            let mut row = Fields::from([("id".into(), Data::Text(format!("{}/{}", function.id(), rows.len() + 1)))]);
            row.extend(task_fields(self.sandbox, function, &bug.code, &failing)?);
            let (edit, commit) = (search_and_replace(&bug.code, &code), bug.commit.map(|commit| ("commit", commit)));
            let texts = [("bug_type", bug.bug_type), ("fixed_code", code.clone()), ("edit", edit)];
            row.extend(texts.into_iter().chain(commit).map(|(name, text)| (name.to_owned(), Data::Text(text))));
            rows.push(row);
        }
        Ok(rows)
    }
}
