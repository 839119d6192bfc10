//! One revision of a repository, ready for its tests to be run on any changes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use indexmap::IndexMap;
use serde::Serialize;

use super::near::Seen;
use crate::execution::codebase::{Cause, Changes, Codebase, Detail, Helpers, LeftOut, Survey, Test};
use crate::execution::sandbox::{Cheat, Failure, Near, Sandbox, TestLimit, TestRequest, TestRun};

/// On top of `sandbox.timeout_secs`, tests get this many times what they took in the survey.
const SLOWDOWN: f64 = 5.0;
/// A test is run on as many near inputs as take about this long, and on no more than these. Other changes of its inputs get as much.
const NEAR_SECS: f64 = 0.5;
const MOST_NEAR_RUNS: usize = 64;

pub struct Project {
    pub codebase: Arc<Codebase>,
    pub survey: Arc<Survey>,
    pub helpers: Helpers,
    pub sandbox: Arc<Sandbox>,
    timeout_secs: f64,
    options: OnceLock<HashSet<String>>,
    /// These two are by the hash of the changes and the tests.
    tried: Mutex<HashMap<blake3::Hash, Arc<Tried>>>,
    seen: Mutex<HashMap<blake3::Hash, Arc<HashMap<String, Seen>>>>,
}

/// What a run of some tests has shown.
pub struct Tried {
    pub failures: IndexMap<String, Failure>,
    /// Those among them that a hang or a crash kept from running.
    pub not_reached: HashSet<String>,
    /// Those that were skipped or not found, in a run with no error.
    pub missing: HashSet<String>,
    /// The lines of the tests at which they failed.
    pub lines: Vec<usize>,
    /// How many tests it has judged.
    pub total: usize,
    /// The project's files that it wrote to.
    pub written: BTreeSet<String>,
    pub timed_out: bool,
    pub cheat: Option<Cheat>,
}

/// Who made the changes. Only what a task's own changes give is sure to be asked for again.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    Task,
    Answer,
}

fn limit(survey: &Survey, secs: f64, timeout_secs: f64) -> TestLimit {
    TestLimit::Whole(Duration::from_secs_f64(timeout_secs + SLOWDOWN * (survey.collect_secs + secs)))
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
    let limit = limit(survey, tests.iter().map(|test| test.secs).sum(), timeout_secs);
    let ids = Vec::from_iter(tests.iter().map(|test| &*test.id));
    let chosen = HashSet::<&str>::from_iter(ids.iter().copied());
    if survey.tests.iter().any(|test| test.is_reliable() && !chosen.contains(&*test.id)) {
        return sandbox.run_tests(
            codebase,
            changes,
            TestRequest { tests: Some(&ids), limit, ..TestRequest::default() },
        );
    }
    let except = Vec::from_iter(survey.tests.iter().map(|test| &*test.id).filter(|id| !chosen.contains(id)));
    sandbox.run_tests(codebase, changes, TestRequest { except: &except, limit, ..TestRequest::default() })
}

fn key(changes: &impl Serialize, tests: &[&Test]) -> Result<blake3::Hash> {
    Ok(blake3::hash(&serde_json::to_vec(&(changes, Vec::from_iter(tests.iter().map(|test| &test.id))))?))
}

/// What stands between two quotes of a line, other than in `__all__`, or in a doctest's examples and their results.
fn quoted_in(code: &str) -> Vec<&str> {
    let mut found = Vec::new();
    let mut is_example = false;
    let mut is_export = false;
    for line in code.lines().map(str::trim) {
        is_export |= line.starts_with("__all__") && line.contains(['[', '(']);
        let ends_example = line.is_empty() || line.ends_with("\"\"\"") || line.ends_with("'''");
        is_example |= line.starts_with(">>>");
        if !is_example && !is_export {
            for quote in ['"', '\''] {
                let after_first = line.split(quote).skip(1);
                found.extend(after_first.take(line.matches(quote).count().saturating_sub(1)));
            }
        }
        is_example &= !ends_example;
        is_export &= !line.split('#').next().unwrap_or_default().trim_end().ends_with([']', ')']);
    }
    found
}

impl Tried {
    fn of(run: TestRun, tests: &[&Test], survey: &Survey) -> Self {
        let mut failures =
            IndexMap::from_iter(tests.iter().filter_map(|test| Some((test.id.clone(), run.failure(&test.id)?))));
        let mut total = tests.len();
        if failures.is_empty() {
            // pytest also fails for a test that was skipped before, a new doctest, or a file that it no longer collects.
            let failed = run.results.iter().filter_map(|(id, result)| Some((id.clone(), result.failure.clone()?)));
            let is_new = |file: &&LeftOut| survey.absent.iter().all(|known| known.id != file.id);
            let uncollected = run.absent.values().filter(|file| file.cause == Cause::NotCollected).filter(is_new);
            failures.extend(failed.chain(uncollected.map(|file| (file.id.clone(), Failure::new(&file.reason)))));
            total += failures.len();
        }
        let is_missing = |id: &&String| !run.results.contains_key(*id) && !run.absent.contains_key(*id);
        let not_reached = failures.keys().filter(is_missing).cloned().collect();
        let missing =
            failures.keys().filter(|id| run.errors.is_empty() && !run.results.contains_key(*id)).cloned().collect();
        let line = |detail: &Detail| {
            detail.frames.iter().find(|(path, _)| *path == detail.path).map_or(detail.line, |frame| frame.1)
        };
        let lines = run.results.values().filter_map(|result| result.detail.as_ref().map(line)).collect();
        Self {
            failures,
            not_reached,
            missing,
            lines,
            total,
            written: run.written,
            timed_out: run.timed_out,
            cheat: run.cheat,
        }
    }
}

impl Project {
    pub fn new(codebase: Arc<Codebase>, survey: Arc<Survey>, sandbox: Arc<Sandbox>, timeout_secs: f64) -> Self {
        let helpers = Helpers::of(&codebase, &survey);
        Self {
            codebase,
            survey,
            helpers,
            sandbox,
            timeout_secs,
            options: OnceLock::new(),
            tried: Mutex::default(),
            seen: Mutex::default(),
        }
    }

    /// The texts that the source has in quotes, in its code or its prose. An answer may tell those from invalid ones.
    pub fn options(&self) -> &HashSet<String> {
        self.options.get_or_init(|| {
            let quoted = self.codebase.sources().flat_map(|(_, code)| quoted_in(code));
            // White space, written as it is or with escapes, is data and names nothing.
            let is_blank = |text: &str| {
                ["\\r", "\\n", "\\t"]
                    .iter()
                    .fold(text.to_owned(), |rest, escape| rest.replace(escape, ""))
                    .trim()
                    .is_empty()
            };
            quoted.filter(|text| !is_blank(text)).map(str::to_owned).collect()
        })
    }

    pub fn try_out(&self, changes: &Changes, tests: &[&Test], author: Author) -> Result<Arc<Tried>> {
        let key = key(changes, tests)?;
        if let Some(known) = self.tried.lock().expect("no holder panics").get(&key) {
            return Ok(known.clone());
        }
        let run = run_tests(&self.sandbox, &self.codebase, changes, &self.survey, tests, self.timeout_secs)?;
        let tried = Arc::new(Tried::of(run, tests, &self.survey));
        if author == Author::Task || tried.failures.is_empty() {
            self.tried.lock().expect("no holder panics").insert(key, tried.clone());
        }
        Ok(tried)
    }

    /// What each of the tests sees on inputs near its own, by its id. Those at these lines are changed first. If
    /// there are `parts`, only those of the inputs are changed.
    pub fn look_near(
        &self,
        changes: &Changes,
        tests: &[&Test],
        lines: &[usize],
        parts: &[String],
        author: Author,
    ) -> Result<Arc<HashMap<String, Seen>>> {
        let key = key(&(changes, lines, parts), tests)?;
        if let Some(known) = self.seen.lock().expect("no holder panics").get(&key) {
            return Ok(known.clone());
        }
        let secs: f64 = tests.iter().map(|test| test.secs).sum();
        let runs = ((NEAR_SECS / secs) as usize).clamp(1, MOST_NEAR_RUNS);
        // The runs of one input are never cut short, and each test also runs three times as it is.
        let limit = limit(&self.survey, secs * (2 * runs + 12) as f64 + NEAR_SECS, self.timeout_secs);
        let ids = Vec::from_iter(tests.iter().map(|test| &*test.id));
        let request =
            TestRequest { tests: Some(&ids), limit, near: Some(Near { runs, lines, parts }), ..TestRequest::default() };
        let results = self.sandbox.run_tests(&self.codebase, changes, request)?.results.into_iter();
        let seen =
            Arc::new(HashMap::from_iter(results.filter_map(|(id, result)| Some((id, result.seen?.decode().ok()?)))));
        if author == Author::Task {
            self.seen.lock().expect("no holder panics").insert(key, seen.clone());
        }
        Ok(seen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doctest_names_no_option() {
        let code =
            "def f(x):\n  \"\"\"It's 'left' or not.\n\n  >>> f('given')\n  'result'\n  \"\"\"\n  return x == \"up\"";
        let found = quoted_in(code);
        assert_eq!(["left", "up", "given", "result"].map(|text| found.contains(&text)), [true, true, false, false]);
    }
}
