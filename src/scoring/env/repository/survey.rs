//! Runs a project's tests as they are, to learn which can be relied on and which functions they call.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::base::error::quoted_list;
use crate::base::system::progress::Progress;
use crate::execution::codebase::{Cause, Changes, Codebase, Function, LeftOut, Survey, Test};
use crate::execution::sandbox::{FileGuard, Sandbox, TestLimit, TestRequest};

const FUNCTIONS: &str = include_str!("definitions.py");
/// To find flaky tests, the suite is run again with other seeds: once, and while there is time up to this often.
const MOST_RERUNS: usize = 6;
const RERUN_TIME: Duration = Duration::from_secs(15);
/// Tracing may make a test take so many times as long.
const TRACING_SLOWDOWN: f64 = 5.0;
const FILES_AT_ONCE: usize = 32;

/// Also finds out which of the tests that do not pass would do so outside the sandbox.
pub fn survey(codebase: &Codebase, sandbox: &Sandbox, progress: &Progress) -> Result<Survey> {
    progress.note("running the project's tests");
    let mut survey = survey_with(codebase, sandbox, MOST_RERUNS)?;
    if !survey.unknown_options.is_empty() {
        let options = quoted_list(&survey.unknown_options);
        progress.warn(&format!(
            "no installed plugin has these options in pytest's settings, so plain pytest would not start: {options}. The tests run without them"
        ));
    }
    explain(&mut survey, codebase, sandbox)?;
    Ok(survey)
}

pub fn survey_with(codebase: &Codebase, sandbox: &Sandbox, most_reruns: usize) -> Result<Survey> {
    let mut functions = functions(codebase, sandbox)?;
    let request = TestRequest { traced: &functions, explains: true, ..TestRequest::default() };
    let traced = sandbox.run_tests(codebase, &Changes::new(), request)?;
    let mut tests = Vec::new();
    for (index, (id, result)) in traced.results.iter().enumerate() {
        result.called.iter().for_each(|function| functions[*function].tests.push(index));
        let failure = result.failure.as_ref().map(|failure| failure.message.clone());
        let cause = if failure.is_some() { result.hindrance } else { None };
        let detail = result.detail.clone();
        tests.push(Test { id: id.clone(), secs: result.secs, failure, is_flaky: false, cause, detail });
    }
    traced.called_on_import.iter().for_each(|function| functions[*function].runs_on_import = true);
    // A file with tests in it is no source, whatever its name.
    functions.retain(|function| !traced.test_files.contains(&function.path));

    let collect_secs = rerun(&mut tests, codebase, sandbox, most_reruns)?.unwrap_or(traced.collect_secs);
    let is_unreached = |id: &&String| !traced.results.contains_key(*id) && !traced.absent.contains_key(*id);
    let reason = traced.errors.last().map_or("pytest stopped before it", |error| &error.message);
    let unreached = traced.listed.iter().filter(is_unreached);
    let unreached = unreached.map(|id| LeftOut { id: id.clone(), cause: Cause::NotCollected, reason: reason.into() });
    Ok(Survey {
        tests,
        functions,
        collect_secs,
        absent: traced.absent.values().cloned().chain(unreached).collect(),
        errors: traced.errors.into_iter().map(|error| error.message).collect(),
        test_files: Some(traced.test_files),
        setup: sandbox.setup(codebase)?,
        outside: BTreeMap::new(),
        unknown_options: traced.unknown_options,
    })
}

/// Whether a test that has passed in `secs` had failed only for want of time. If it was quick, something else held it up.
fn is_slow(test: &Test, secs: f64) -> bool {
    let limit = TestLimit::USUAL.as_secs_f64();
    test.failure.is_some() && test.secs >= limit && secs * TRACING_SLOWDOWN >= limit
}

/// Marks the tests whose verdict changes, and times them untraced. Returns the time that collecting them takes.
fn rerun(tests: &mut [Test], codebase: &Codebase, sandbox: &Sandbox, most: usize) -> Result<Option<f64>> {
    let began = Instant::now();
    let mut collect_secs = None;
    let mut hanging = Vec::<String>::new();
    for seed in 1..=most {
        if tests.is_empty() || seed > 1 && began.elapsed() > RERUN_TIME {
            break;
        }
        let except = Vec::from_iter(hanging.iter().map(String::as_str));
        let request = TestRequest { seed, except: &except, ..TestRequest::default() };
        let run = sandbox.run_tests(codebase, &Changes::new(), request)?;
        collect_secs = Some(run.collect_secs);
        for test in tests.iter_mut().filter(|test| test.cause != Some(Cause::Slow)) {
            if run.results.get(&test.id).is_some_and(|result| result.failure.is_none() && is_slow(test, result.secs)) {
                test.cause = Some(Cause::Slow);
                hanging.push(test.id.clone());
                continue;
            }
            test.is_flaky |= run.failure(&test.id).is_some() != test.failure.is_some();
            test.secs = run.results.get(&test.id).map_or(test.secs, |result| result.secs);
        }
        hanging.extend(run.results.into_iter().filter(|(_, result)| result.timed_out).map(|(id, _)| id));
    }
    Ok(collect_secs)
}

/// A snapshot from a machine with namespaces has tests that fail on one without.
pub fn for_this_machine(
    survey: Arc<Survey>,
    codebase: &Codebase,
    sandbox: &Sandbox,
    progress: &Progress,
) -> Result<Arc<Survey>> {
    if !survey.setup.has_namespaces || sandbox.layers().files == FileGuard::Namespaces {
        return Ok(survey);
    }
    let run = sandbox.run_tests(codebase, &Changes::new(), TestRequest { explains: true, ..TestRequest::default() })?;
    let mut survey = Survey::clone(&survey);
    let mut counts = BTreeMap::<Cause, usize>::new();
    for test in survey.tests.iter_mut().filter(|test| test.is_reliable()) {
        let Some(failure) = run.failure(&test.id) else { continue };
        let cause = run.results.get(&test.id).and_then(|result| result.hindrance).unwrap_or(Cause::Surroundings);
        *counts.entry(cause).or_default() += 1;
        test.failure = Some(failure.message);
        test.cause = Some(cause);
    }
    if !counts.is_empty() {
        let counts = Vec::from_iter(counts.iter().map(|(cause, count)| format!("{count} that {}", cause.in_words())));
        progress.warn(&format!("this machine gives no user namespaces, so tests are left out: {}", counts.join("; ")));
    }
    Ok(survey.into())
}

fn functions(codebase: &Codebase, sandbox: &Sandbox) -> Result<Vec<Function>> {
    let sources = Vec::from_iter(codebase.sources().map(|(path, text)| vec![path.into(), text.into()]));
    let mut functions = Vec::new();
    for batch in sources.chunks(FILES_AT_ONCE) {
        // A file that does not parse has no functions.
        for found in sandbox.call_helper(FUNCTIONS, "functions", batch)?.into_iter().flatten() {
            functions.extend(found.decode::<Vec<Function>>()?);
        }
    }
    Ok(functions)
}

/// Blames the sandbox for each test that passes outside it, and adds those that it does not even find.
fn explain(survey: &mut Survey, codebase: &Codebase, sandbox: &Sandbox) -> Result<()> {
    let is_unexplained = |test: &Test| test.failure.is_some() && !test.is_flaky && test.cause.is_none();
    let hopeless = survey.tests.iter().filter(|test| test.cause.is_some_and(|cause| cause != Cause::Slow));
    let except = Vec::from_iter(hopeless.map(|test| &*test.id));
    let request = TestRequest { except: &except, traced: &survey.functions, ..TestRequest::default() };
    survey.outside = sandbox.run_outside(codebase, request)?;
    let passing = survey.outside.iter().filter(|(_, test)| test.has_passed);
    let passing = BTreeMap::from_iter(passing.map(|(id, test)| (id.clone(), test.secs)));
    for test in survey.tests.iter_mut().filter(|test| is_unexplained(test)) {
        let cause = |secs: &f64| if is_slow(test, *secs) { Cause::Slow } else { Cause::Surroundings };
        test.cause = passing.get(&test.id).map(cause);
    }
    for test in survey.absent.iter_mut().filter(|test| !test.cause.is_ours() && passing.contains_key(&test.id)) {
        test.cause = Cause::Surroundings;
    }

    // Parameters may differ between the two runs, and be private, so tests are counted by their function.
    let function_of = |id: &str| id.split('[').next().unwrap_or(id).to_owned();
    let mut known = HashMap::<String, usize>::new();
    for id in survey.tests.iter().map(|test| &test.id).chain(survey.absent.iter().map(|test| &test.id)) {
        *known.entry(function_of(id)).or_default() += 1;
    }
    let holders = survey.absent.clone();
    for id in passing.keys() {
        let count = known.entry(function_of(id)).or_default();
        if *count > 0 {
            *count -= 1;
            continue;
        }
        let holds = |holder: &&LeftOut| {
            let place = holder.id.strip_suffix("conftest.py").unwrap_or(&holder.id);
            id.strip_prefix(place).is_some_and(|rest| place != holder.id || rest.starts_with([':', '/']))
        };
        let holder = holders.iter().find(holds);
        survey.absent.retain(|test| holder.is_none_or(|holder| holder.id != test.id));
        let reason = holder.map_or("pytest finds it only outside the sandbox", |holder| &holder.reason).to_owned();
        survey.absent.push(LeftOut { id: function_of(id), cause: Cause::Surroundings, reason });
        let called = survey.outside[id].called.clone();
        let all_cases = survey.outside.entry(function_of(id)).or_default();
        all_cases.has_passed = true;
        all_cases.called.extend(called);
    }
    Ok(())
}
