//! Which failing tests are to be mended, and which functions may be at fault.

use crate::codebase::{Function, Survey};
use crate::error::{Refusal, refusal};
use crate::system::progress::Progress;

/// Failures that say nothing of the code: the sandbox forbids something, or a package is missing.
const NOT_THE_CODES: [&str; 3] = ["PermissionError", "Operation not permitted", "ModuleNotFoundError"];
/// Ties make the suspects at most this many times as many.
const MOST_WITH_TIES: usize = 4;

/// The indexes of the tests that `patterns` name. Without patterns, tests that already failed in the `earlier` survey
/// count only if no other fails.
pub fn failing_tests(
    survey: &Survey,
    earlier: Option<&Survey>,
    patterns: &[String],
    progress: &Progress,
) -> Result<Vec<usize>, Refusal> {
    let is_new = |error: &&String| earlier.is_none_or(|earlier| !earlier.errors.contains(error));
    if let Some(error) = survey.errors.iter().find(is_new).filter(|_| patterns.is_empty()) {
        return Err(refusal(format!("found no repair: pytest cannot collect {error}")).outside());
    }
    let is_named = |id: &str| patterns.is_empty() || patterns.iter().any(|pattern| id.contains(pattern));
    if !survey.tests.iter().any(|test| is_named(&test.id)) {
        return Err(refusal(if patterns.is_empty() {
            "pytest finds no test"
        } else {
            "--test matches no test that runs"
        }));
    }
    let failing = survey.tests.iter().enumerate().filter(|(_, test)| !test.is_flaky && is_named(&test.id));
    let failing = Vec::from_iter(failing.filter_map(|(index, test)| Some((index, &test.id, test.failure.as_ref()?))));
    let failed_earlier =
        |id: &str| earlier.is_some_and(|earlier| earlier.tests.iter().any(|test| test.id == id && !test.is_reliable()));
    let runnable = failing.iter().filter(|(.., failure)| !NOT_THE_CODES.iter().any(|sign| failure.contains(sign)));
    let (old, new): (Vec<_>, Vec<_>) = runnable.partition(|(_, id, _)| patterns.is_empty() && failed_earlier(id));
    let chosen =
        Vec::from_iter(if new.is_empty() { old } else { new }.into_iter().map(|(index, ..): &(usize, _, _)| *index));
    if let Some((_, id, failure)) = failing.iter().find(|(index, ..)| !chosen.contains(index)) {
        let count = failing.len() - chosen.len();
        progress.warn(&format!(
            "leaving {count} tests that fail only in the sandbox, or already failed before training, such as {id}: {failure}"
        ));
    }
    Ok(chosen)
}

/// The functions that a failing test calls, by Ochiai's measure: those that few passing tests call come first.
/// Beyond `count` come those that tie with the last, as all methods of a class do if one test covers it.
pub fn suspects<'a>(survey: &'a Survey, failing: &[usize], count: usize) -> Vec<&'a Function> {
    let suspicion = |function: &Function| {
        let failed = function.tests.iter().filter(|test| failing.contains(test)).count();
        let passed = function.tests.iter().filter(|test| survey.tests[**test].is_reliable()).count();
        failed as f64 / ((failing.len() * (failed + passed)).max(1) as f64).sqrt()
    };
    let mut ranked = Vec::from_iter(survey.functions.iter().map(|function| (suspicion(function), function)));
    ranked.retain(|(suspicion, function)| *suspicion > 0.0 || function.runs_on_import);
    ranked.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    let least = ranked.get(count - 1).map_or(0.0, |(suspicion, _)| *suspicion);
    let kept = ranked.into_iter().take_while(|(suspicion, _)| *suspicion >= least);
    kept.take(count.saturating_mul(MOST_WITH_TIES)).map(|(_, function)| function).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tie_is_not_cut_unless_it_is_very_long() {
        let test = |failure: Option<&str>| json!({"id": "t", "secs": 0, "failure": failure, "is_flaky": false});
        let function = |tests: &[usize]| {
            json!({
                "path": "a", "name": "f", "first_line": 1, "line": 1, "last_line": 1, "tests": tests,
                "runs_on_import": false,
            })
        };
        let functions = [vec![function(&[0, 1]); 2], vec![function(&[0]); 5], vec![function(&[1])]].concat();
        let survey =
            json!({"tests": [test(Some("no")), test(None)], "functions": functions, "collect_secs": 0, "errors": []});
        let survey: Survey = serde_json::from_value(survey).unwrap();
        assert_eq!([1, 2, 5, 6, 9].map(|count| suspects(&survey, &[0], count).len()), [4, 5, 5, 7, 7]);
    }
}
