//! Finds a test that an answer passes only by a special case. `literals.py` reads the answer's code, and `near` weighs what
//! the test sees on other inputs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;

use super::near::{Seen, Versions};
use super::project::{Author, Project, Tried};
use crate::base::value::Data;
use crate::execution::codebase::docstrings::without_docstrings;
use crate::execution::codebase::{Changes, Test, file_of_test};

const LITERALS: &str = include_str!("literals.py");
const MOST_TESTS: usize = 3;

/// What the answer's code has, and neither the bug nor the reference in the same place.
#[derive(Default, Deserialize)]
struct Novelty {
    /// Its literals and their words. One is borrowed if an input of the test holds it.
    texts: Vec<String>,
    numbers: Vec<String>,
    /// For each failing test, the long texts of it that the answer tests for or returns.
    copied: Vec<Vec<String>>,
    /// A function only returns a literal, where the reference reads its arguments.
    has_constant_function: bool,
    has_only_other_numbers: bool,
}

/// An answer that mends some tests. The project as it is is the reference.
pub struct Trial<'a> {
    pub project: &'a Project,
    pub answer: &'a Changes,
    pub bug: &'a Changes,
}

impl Trial<'_> {
    /// The id of one of the `mended` tests that passes only by a special case.
    pub fn special_case(&self, mut mended: Vec<&Test>) -> Result<Option<String>> {
        mended.sort_by(|one, other| one.secs.total_cmp(&other.secs));
        mended.truncate(MOST_TESTS);
        let with_bug = self.project.try_out(self.bug, &mended, Author::Task)?;
        let novelty = self.novelty(&with_bug)?;
        if novelty.has_constant_function {
            return Ok(mended.first().map(|test| test.id.clone()));
        }
        let mut copied = with_bug.failures.keys().zip(&novelty.copied);
        if let Some((id, _)) = copied.find(|(_, texts)| texts.iter().any(|text| !self.is_in_the_code(text))) {
            return Ok(Some(id.clone()));
        }
        let options = self.project.options();
        let is_gross = |seen: &Versions| seen.shows_a_pattern(options, novelty.has_only_other_numbers);
        if let Some(id) = self.find(&mended, &with_bug.lines, &[], is_gross)? {
            return Ok(Some(id));
        }
        let texts = novelty.texts.into_iter().filter(|text| !options.contains(text));
        let parts = Vec::from_iter(BTreeSet::from_iter(texts.chain(novelty.numbers)));
        if parts.is_empty() {
            return Ok(None);
        }
        self.find(&mended, &with_bug.lines, &parts, |seen| seen.needs_a_borrowed_part())
    }

    /// There is none in code that is too deep or too large to read.
    fn novelty(&self, with_bug: &Tried) -> Result<Novelty> {
        let codebase = &self.project.codebase;
        let paths = BTreeSet::from_iter(self.answer.keys().chain(self.bug.keys()));
        let versions = |path: &String| {
            let own = codebase.text(path).unwrap_or_default();
            let [answer, bug] = [self.answer, self.bug].map(|changes| changes.get(path).map_or(own, String::as_str));
            Data::List(vec![answer.into(), own.into(), bug.into()])
        };
        let tests = with_bug.failures.iter().map(|(id, failure)| {
            let file = codebase.text(file_of_test(id)).unwrap_or_default();
            Data::List(vec![file.into(), format!("{}\n{}", failure.message, failure.traceback).as_str().into()])
        });
        let files = paths.into_iter().filter(|path| path.ends_with(".py")).map(versions);
        let arguments = vec![Data::List(files.collect()), Data::List(tests.collect())];
        match self.project.sandbox.call_helper(LITERALS, "read", &[arguments])?.pop() {
            Some(Ok(found)) => Ok(found.decode()?),
            _ => Ok(Novelty::default()),
        }
    }

    /// Whether the project has the text in any letter case, other than in a docstring.
    fn is_in_the_code(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        let has_it = |code: &str| code.to_lowercase().contains(&text);
        let sources = self.project.codebase.sources().map(|(_, code)| code);
        sources
            .chain(self.bug.values().map(String::as_str))
            .any(|code| has_it(code) && has_it(&without_docstrings(code)))
    }

    /// Runs the tests on other inputs with each version of the code, and finds one whose results are `telling`.
    fn find(
        &self,
        tests: &[&Test],
        lines: &[usize],
        parts: &[String],
        is_telling: impl Fn(&Versions) -> bool,
    ) -> Result<Option<String>> {
        let look = |changes: &Changes, author| -> Result<Arc<HashMap<String, Seen>>> {
            self.project.look_near(changes, tests, lines, parts, if parts.is_empty() { author } else { Author::Answer })
        };
        let reference = look(&Changes::new(), Author::Task)?;
        if !reference.values().any(Seen::has_other_inputs) {
            return Ok(None);
        }
        let bug = look(self.bug, Author::Task)?;
        let answer = look(self.answer, Author::Answer)?;
        let nothing = Seen::default();
        let is_special = |id: &&String| {
            let [answer, reference, bug] = [&answer, &reference, &bug].map(|seen| seen.get(*id).unwrap_or(&nothing));
            is_telling(&Versions { answer, reference, bug })
        };
        Ok(tests.iter().map(|test| &test.id).find(is_special).cloned())
    }
}
