//! The tests that `fix` is asked about, sorted by what it can do for them.

use std::collections::{BTreeMap, BTreeSet};

use super::Search;
use crate::base::error::{Refusal, quoted_list, refusal};
use crate::base::system::progress::Progress;
use crate::execution::codebase::{Cause, LeftOut, Survey, Test};

const MOST_NAMED: usize = 20;

pub struct Asked<'a> {
    /// Those that fail for the code's sake.
    pub failing: Vec<&'a Test>,
    /// Those that fail, or are passed over, for the sandbox's.
    pub hindered: Vec<String>,
    /// Those that fail only by their limit of `pytest-timeout`. It is asked about none of them.
    pub overtime: BTreeSet<String>,
    pub passing: usize,
}

pub fn named<S: AsRef<str>>(ids: impl IntoIterator<Item = S>) -> String {
    let ids = Vec::from_iter(ids);
    match ids.len().saturating_sub(MOST_NAMED) {
        0 => quoted_list(ids),
        more => format!("{} and {more} more", quoted_list(&ids[..MOST_NAMED])),
    }
}

impl Search<'_> {
    fn asks_about(&self, id: &str) -> bool {
        let holds = |text: &String| id.contains(text);
        (self.tests.is_empty() || self.tests.iter().any(holds)) && !self.skipped.iter().any(holds)
    }
}

impl<'a> Asked<'a> {
    /// Warns of every test that will not be run or mended. It is an error if one that is asked about could fail whatever
    /// the repair.
    pub fn new(
        survey: &'a Survey,
        overtime: BTreeSet<String>,
        search: &Search,
        progress: &Progress,
    ) -> Result<Self, Refusal> {
        let left_out = survey.left_out();
        let mut by_cause = BTreeMap::<Cause, Vec<&LeftOut>>::new();
        for test in &left_out {
            let is_hopeless = [Cause::Fails, Cause::Flaky, Cause::NotCollected].contains(&test.cause);
            if !(is_hopeless && search.asks_about(&test.id)) {
                by_cause.entry(test.cause).or_default().push(test);
            }
        }
        for (cause, tests) in by_cause {
            let ids = named(tests.iter().map(|test| &test.id));
            let fate = match cause {
                Cause::Skipped => "does not try to mend",
                _ if cause.is_ours() => "cannot run",
                _ => "was not asked about",
            };
            progress.warn(&format!("`fix` {fate} tests that {}: {ids}", cause.in_words()));
        }

        let fails_inside = |id: &str| survey.tests.iter().any(|test| test.id == id && !test.is_reliable());
        let failing_outside = survey.outside.iter().filter(|(id, test)| !test.has_passed && !fails_inside(id));
        let (broken, hindered): (Vec<_>, Vec<_>) =
            failing_outside.filter(|(id, _)| search.asks_about(id)).partition(|(_, test)| test.is_broken);
        if !hindered.is_empty() {
            let ids = named(hindered.iter().map(|(id, _)| id));
            progress.warn(&format!(
                "`fix` cannot run tests with your variables that need a network or write outside the project: {ids}"
            ));
        }
        if !broken.is_empty() {
            let ids = named(broken.iter().map(|(id, _)| id));
            let problem = format!("`fix` cannot mend tests that fail only with your variables and your files: {ids}");
            return Err(refusal(problem).help("to mend the others, leave these out with --skip").outside());
        }

        let late = Vec::from_iter(overtime.iter().filter(|id| search.asks_about(id)));
        if !late.is_empty() {
            let problem =
                format!("`fix` cannot mend tests that fail only by their limit of pytest-timeout: {}", named(late));
            return Err(refusal(problem).help("to mend the others, leave these out with --skip").outside());
        }
        if !overtime.is_empty() {
            let ids = named(&overtime);
            progress
                .warn(&format!("`fix` was not asked about tests that fail by their limit of pytest-timeout: {ids}"));
        }

        let asked = Vec::from_iter(left_out.iter().filter(|test| search.asks_about(&test.id)));
        for cause in [Cause::NotCollected, Cause::Flaky] {
            let tests = Vec::from_iter(asked.iter().filter(|test| test.cause == cause));
            let Some(LeftOut { reason, .. }) = tests.first() else { continue };
            let ids = named(tests.iter().map(|test| &test.id));
            let problem =
                format!("`fix` does not try to mend tests that {}: {ids}\n  for one, {reason}", cause.in_words());
            return Err(refusal(problem).help("to mend the others, leave these out with --skip").outside());
        }
        let ran = survey.tests.iter().filter(|test| search.asks_about(&test.id) && test.cause.is_none());
        let ran = Vec::from_iter(ran);
        // pytest itself may have failed, before or after the tests.
        let is_counted = |error: &&String| left_out.iter().any(|test| test.reason == **error);
        if let Some(error) = survey.errors.iter().find(|error| !is_counted(error)) {
            return Err(refusal(format!("found no repair: {error}")).outside());
        }
        match (ran.is_empty(), asked.is_empty()) {
            (true, false) => return Err(refusal("none of the tests that were asked about can run").outside()),
            (true, true) if survey.tests.is_empty() => return Err(refusal("pytest finds no test")),
            (true, true) => return Err(refusal("--test and --skip leave no test")),
            (false, _) => {}
        }
        Ok(Self {
            overtime,
            passing: ran.iter().filter(|test| test.failure.is_none()).count(),
            failing: ran.into_iter().filter(|test| test.failure.is_some()).collect(),
            hindered: asked.into_iter().filter(|test| test.cause.is_ours()).map(|test| test.id.clone()).collect(),
        })
    }
}
