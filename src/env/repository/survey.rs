//! Runs a project's tests as they are, to learn which can be relied on and which functions they call.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::codebase::{Changes, Codebase, Function, Survey, Test};
use crate::data::{Data, Fields, fields_of};
use crate::sandbox::{Sandbox, TestRequest};
use crate::system::progress::Progress;

const FUNCTIONS: &str = include_str!("definitions.py");
/// To find flaky tests, the suite is run again with other seeds: once, and while there is time up to this often.
const MOST_RERUNS: usize = 6;
const RERUN_TIME: Duration = Duration::from_secs(15);
const FILES_AT_ONCE: usize = 32;

pub fn survey(codebase: &Codebase, sandbox: &Sandbox, progress: &Progress) -> Result<Survey> {
    let sources = Vec::from_iter(codebase.sources().map(|(path, text)| vec![path.into(), text.into()]));
    let mut functions = Vec::new();
    for batch in sources.chunks(FILES_AT_ONCE) {
        // A file that does not parse has no functions.
        for found in sandbox.call_helper(FUNCTIONS, "functions", batch)?.into_iter().flatten() {
            functions.extend(found.decode::<Vec<Function>>()?);
        }
    }
    progress.note("running the project's tests");
    let traced = sandbox.run_tests(&Changes::new(), TestRequest { traced: &functions, ..TestRequest::default() })?;
    let mut tests = Vec::new();
    for (index, (id, result)) in traced.results.iter().enumerate() {
        result.called.iter().for_each(|function| functions[*function].tests.push(index));
        let failure = result.failure.as_ref().map(|failure| failure.message.clone());
        tests.push(Test { id: id.clone(), secs: result.secs, failure, is_flaky: false });
    }
    traced.called_on_import.iter().for_each(|function| functions[*function].runs_on_import = true);

    let (began, mut collect_secs) = (Instant::now(), traced.collect_secs);
    let ids = Vec::from_iter(traced.results.keys().map(String::as_str));
    for seed in (1..=MOST_RERUNS).take_while(|seed| !ids.is_empty() && (*seed == 1 || began.elapsed() < RERUN_TIME)) {
        let run =
            sandbox.run_tests(&Changes::new(), TestRequest { tests: Some(&ids), seed, ..TestRequest::default() })?;
        collect_secs = run.collect_secs;
        for test in &mut tests {
            test.is_flaky |= run.failure(&test.id).is_some() != test.failure.is_some();
            test.secs = run.results.get(&test.id).map_or(test.secs, |result| result.secs);
        }
    }
    // A file with tests in it is no source, whatever its name.
    functions.retain(|function| !ids.iter().any(|id| id.split("::").next() == Some(&function.path)));
    Ok(Survey {
        tests,
        functions,
        collect_secs,
        errors: traced.errors.into_iter().map(|error| error.message).collect(),
    })
}

/// The fields that a task has for `code` as the function, and for the tests that fail with it.
pub fn task_fields(sandbox: &Sandbox, function: &Function, code: &str, failing: &[(&str, String)]) -> Result<Fields> {
    let shortened = sandbox.call_helper(FUNCTIONS, "excerpt", &[vec![code.into()]])?.remove(0);
    // The shortest message is most often the plainest.
    let shown = failing.iter().min_by_key(|(_, message)| message.len());
    Ok(fields_of(&serde_json::json!({
        "function_id": function.id(),
        "path": function.path,
        "function": function.name,
        "line": function.line,
        "buggy_code": code,
        "excerpt": shortened.unwrap_or_else(|_| Data::from(code)),
        "initial_error": shown.map(|(_, message)| message),
        "failing_tests": Vec::from_iter(failing.iter().map(|(id, _)| id)),
    })))
}
