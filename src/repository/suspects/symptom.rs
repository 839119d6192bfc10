//! A failing test as a prompt shows it: its source up to where it fails, its parameters, and its traceback.

use std::ops::Range;

use super::pieces::{Listing, Source};
use crate::base::excerpt::excerpt;
use crate::execution::codebase::Detail;
use crate::execution::codebase::file_of_test;
use crate::execution::codebase::outline::{Statement, definitions, indent_of, owner_and_name, unnumbered};

/// Of a longer test, the start and the lines before the failure are shown.
const MOST_TEST_CHARS: usize = 1200;
const MOST_LINE_CHARS: usize = 200;
const MOST_PARAMETER_CHARS: usize = 400;
const MOST_ERROR_CHARS: usize = 500;
/// The default prompt has this much of `initial_error`.
const SHOWN_MESSAGE_CHARS: usize = 200;
const MOST_FRAMES: usize = 6;

#[derive(Clone)]
pub struct Symptom {
    pub id: String,
    pub message: String,
    pub detail: Detail,
    /// Without its decorators, which hold the other cases. Empty if it was not found.
    pub source: String,
    traceback: String,
}

impl Symptom {
    /// A test that hangs or crashes has no detail. `text` gives a file's text.
    pub fn new<'a>(id: &str, message: &str, detail: Option<&Detail>, text: impl Fn(&str) -> &'a str) -> Self {
        let file = file_of_test(id);
        let detail = detail.cloned().unwrap_or_else(|| Detail { path: file.into(), ..Detail::default() });
        let (own, source) = test_source(id, &detail, &Source::new(text(&detail.path))).unwrap_or_default();
        let mut frames = Vec::from_iter(&detail.frames);
        frames.retain(|(path, line)| *path != detail.path || !own.contains(line));
        frames.dedup();
        let innermost = frames[frames.len().saturating_sub(MOST_FRAMES)..].iter().map(|(path, line)| {
            format!("{path}:{line}: {}\n", excerpt(Source::new(text(path)).line(*line).trim(), MOST_LINE_CHARS))
        });
        let traceback = innermost.collect();
        Self { id: id.into(), message: message.into(), detail, source, traceback }
    }

    /// The test's file and name, without its parameters.
    pub fn title(&self) -> &str {
        self.id.split('[').next().unwrap_or(&self.id)
    }

    pub fn list(&self, listing: &mut Listing) {
        let Detail { parameters, error, .. } = &self.detail;
        let mut test = format!("The failing test, {}:\n{}", self.title(), self.source);
        if !parameters.is_empty() {
            test += &format!("\nwith {}", excerpt(parameters, MOST_PARAMETER_CHARS));
        }
        listing.prose(test.trim_end().to_owned());
        let error = excerpt(error.trim(), MOST_ERROR_CHARS);
        if !self.traceback.is_empty() || !excerpt(&self.message, SHOWN_MESSAGE_CHARS).contains(&error) {
            listing.prose(format!("Traceback:\n{}{error}", self.traceback));
        }
    }
}

/// The test's lines, and what is shown of them.
fn test_source(id: &str, detail: &Detail, file: &Source) -> Option<(Range<usize>, String)> {
    if file.line(detail.line).trim_start().starts_with(">>>") {
        return Some(doctest(detail.line, file));
    }
    let name = id.split('[').next()?.split_once("::")?.1.replace("::", ".");
    let functions = Vec::from_iter(definitions(file.text).into_iter().filter(|one| !one.is_class));
    let by_line = functions.iter().find(|one| file.lines_of(&one.statement.range()).contains(&detail.line));
    let by_name = || functions.iter().rfind(|one| unnumbered(&one.name) == name);
    let inherited = || functions.iter().find(|one| owner_and_name(&one.name).1 == owner_and_name(&name).1);
    let test = &by_line.or_else(by_name).or_else(inherited)?.statement;

    let own = file.lines_of(&(test.head.start..test.end()));
    let failed = detail.frames.iter().find(|(path, line)| *path == detail.path && own.contains(line));
    let holds =
        |statement: &&Statement| failed.is_some_and(|(_, line)| file.lines_of(&statement.range()).contains(line));
    let end = test.body.iter().find(holds).map_or(own.end, |statement| file.lines_of(&statement.range()).end);
    let head = file.lines_of(&test.head);
    let docstring = test.docstring(file.text).map(|docstring| file.lines_of(&docstring.head));
    let body = docstring.filter(|lines| lines.len() > 1).map_or(head.end, |lines| lines.end)..end;
    let mut shown = Vec::from_iter(head.clone().map(|number| file.line(number).to_owned()));
    shown.extend(last_lines(body, file));
    let indent = indent_of(file.line(head.start));
    Some((own, Vec::from_iter(shown.iter().map(|line| line.strip_prefix(indent).unwrap_or(line))).join("\n")))
}

/// The examples from the last blank line up to the failing one, with what that should print.
fn doctest(line: usize, file: &Source) -> (Range<usize>, String) {
    let is_example = |number: &usize| !file.line(*number).trim().is_empty();
    let before = (1..line).rev().take_while(is_example).filter(|number| file.line(*number).contains(">>>"));
    let is_output = |number: &usize| {
        ![">>>", "\"\"\"", "'''", "```"].iter().any(|end| file.line(*number).trim_start().starts_with(end))
    };
    let last = (line + 1..).take_while(is_example).take_while(is_output).last().unwrap_or(line);
    let own = before.last().unwrap_or(line)..last + 1;
    (own.clone(), last_lines(own, file).join("\n"))
}

fn last_lines(lines: Range<usize>, file: &Source) -> Vec<String> {
    let mut kept = Vec::new();
    let mut chars = 0;
    for line in lines.rev().map(|number| file.line(number)) {
        if chars > MOST_TEST_CHARS {
            kept.push(format!("{}...", indent_of(line)));
            break;
        }
        let line = excerpt(line, MOST_LINE_CHARS);
        chars += line.len();
        kept.push(line);
    }
    kept.reverse();
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(id: &str, line: usize, frames: &[(&str, usize)], tests: &'static str) -> Vec<String> {
        let frames = frames.iter().map(|(path, line)| ((*path).to_owned(), *line)).collect();
        let detail = Detail { path: "t.py".into(), line, parameters: "n=1".into(), frames, error: "KeyError".into() };
        let text = |path: &str| if path == "t.py" { tests } else { "def f(n):\n    return {}[n]\n" };
        let mut listing = Listing::default();
        Symptom::new(id, "`f(n)` failed: KeyError", Some(&detail), text).list(&mut listing);
        listing.items
    }

    #[test]
    fn other_cases_and_later_checks_are_kept_back() {
        let tests =
            "class T:\n    @cases(1, 2)\n    def test(self, n):\n        f(\n            n)\n        assert later\n";
        let test = "The failing test, t.py::T::test:\ndef test(self, n):\n    f(\n        n)\nwith n=1";
        let traceback = "Traceback:\na.py:2: return {}[n]\nKeyError";
        assert_eq!(listed("t.py::T::test[1]", 2, &[("t.py", 4), ("a.py", 2)], tests), [test, traceback]);
    }

    #[test]
    fn a_doctest_is_shown_up_to_its_failing_example() {
        let tests = "'''Prose.\n\n>>> n = 1\n>>> f(n)\n2\n>>> f(3)\n6\n'''\n";
        assert_eq!(listed("t.py::t", 4, &[], tests), ["The failing test, t.py::t:\n>>> n = 1\n>>> f(n)\n2\nwith n=1"]);
    }
}
