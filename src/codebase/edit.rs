//! One edit, and where it goes in a text. Models get indents and line ends wrong, so those are forgiven.

use std::ops::Range;

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Edit {
    Replace {
        /// `None` is the task's file, and there the task's function is searched first.
        path: Option<String>,
        search: String,
        replace: String,
        /// A diff says at which line its hunk starts, counted from 0. That settles between several matches.
        near: Option<usize>,
    },
    /// Code that holds a new version of the task's function.
    Function(String),
}

/// Bytes of a text, and what takes their place.
pub type Splice = (Range<usize>, String);

pub fn indent_of(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
}

/// Whole lines, moved from the indent `from` to `to`.
fn reindented<'a>(lines: impl IntoIterator<Item = &'a str>, from: &str, to: &str) -> String {
    let moved = |line: &str| match line.strip_prefix(from).filter(|_| !line.trim().is_empty()) {
        Some(rest) => format!("{to}{rest}\n"),
        None => format!("{line}\n"),
    };
    lines.into_iter().map(moved).collect()
}

/// Every place of `search`, by the strictest rule that finds any: equal lines, lines that are equal but for the white
/// space around them, or a part of the text.
pub fn matches(text: &str, search: &str, replace: &str) -> Vec<Splice> {
    let (lines, wanted) = (Vec::from_iter(text.split_inclusive('\n')), Vec::from_iter(search.lines()));
    let Some(first) = wanted.iter().position(|line| !line.trim().is_empty()) else { return Vec::new() };
    let mut starts = vec![0];
    lines.iter().for_each(|line| starts.push(starts[starts.len() - 1] + line.len()));
    let by_lines = |tidy: fn(&str) -> &str| {
        let found = lines.windows(wanted.len()).enumerate();
        let found = found.filter(|(_, window)| window.iter().zip(&wanted).all(|(one, other)| tidy(one) == tidy(other)));
        let splices = found.map(|(at, window)| {
            let (theirs, ours) = (indent_of(wanted[first]), indent_of(window[first]));
            let common = theirs.len().min(ours.len());
            let replacement = reindented(replace.lines(), &theirs[common..], &ours[common..]);
            (starts[at]..starts[at + wanted.len()], replacement)
        });
        Some(Vec::from_iter(splices)).filter(|splices| !splices.is_empty())
    };
    let as_a_part = || text.match_indices(search).map(|(at, _)| (at..at + search.len(), replace.to_owned())).collect();
    by_lines(str::trim_end).or_else(|| by_lines(str::trim)).unwrap_or_else(as_a_part)
}

/// The definition of `name` in `code`, at `indent`. Decorators and whatever else is around it are dropped.
pub fn definition(code: &str, name: &str, indent: &str) -> Option<String> {
    let defines = |line: &&str| {
        let rest = line.trim_start().trim_start_matches("async ").strip_prefix("def ");
        rest.and_then(|rest| rest.trim_start().strip_prefix(name)).is_some_and(|rest| rest.starts_with(['(', '[', ' ']))
    };
    let mut lines = code.lines().skip_while(|line| !defines(line)).peekable();
    let (own, mut open_quotes, mut kept) = (indent_of(lines.peek()?), None::<&str>, Vec::new());
    for line in lines {
        let is_inside = indent_of(line).len() > own.len()
            || line.trim().is_empty()
            || line.trim_start().starts_with([')', ']', '}', '#']);
        if !(kept.is_empty() || is_inside || open_quotes.is_some()) {
            break;
        }
        for quotes in ["\"\"\"", "'''"] {
            if open_quotes.is_none_or(|open| open == quotes) && line.matches(quotes).count() % 2 == 1 {
                open_quotes = open_quotes.xor(Some(quotes));
            }
        }
        kept.push(line);
    }
    while kept.pop_if(|line| line.trim().is_empty() || line.trim_start().starts_with('#')).is_some() {}
    Some(reindented(kept, own, indent))
}

/// The shortest SEARCH/REPLACE block that turns the function `old` into `new`, and matches it once.
pub fn search_and_replace(old: &str, new: &str) -> String {
    let [old_lines, new_lines] = [old, new].map(|text| Vec::from_iter(text.lines()));
    let shared = |pairs: &mut dyn Iterator<Item = (&&str, &&str)>| pairs.take_while(|(a, b)| a == b).count();
    let mut before = shared(&mut old_lines.iter().zip(&new_lines));
    let mut after = shared(&mut old_lines[before..].iter().rev().zip(new_lines[before..].iter().rev()));
    loop {
        let [search, replace] = [&old_lines, &new_lines].map(|lines| &lines[before..lines.len() - after]);
        let has_plain_ends = [search, replace].iter().all(|lines| lines.last().is_none_or(|line| !line.is_empty()));
        if before + after == 0 || has_plain_ends && matches(old, &search.join("\n"), "").len() == 1 {
            return [&["<<<<<<< SEARCH"], search, &["======="], replace, &[">>>>>>> REPLACE"]].concat().join("\n");
        }
        // What comes before may be a docstring, which a prompt shortens.
        *(if after > 0 { &mut after } else { &mut before }) -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "def f(x):\r\n    if x:\r\n        y = 1\r\n    y = 1 \r\n    return y + 2";

    fn places(search: &str, replace: &str) -> Vec<(&'static str, String)> {
        matches(TEXT, search, replace).into_iter().map(|(range, new)| (&TEXT[range], new)).collect()
    }

    #[test]
    fn the_strictest_rule_that_matches_decides() {
        assert_eq!(places("    y = 1", "    y = 2"), [("    y = 1 \r\n", "    y = 2\n".into())]);
        assert_eq!(places("y = 1", "").len(), 2);
        let moved = ("    if x:\r\n        y = 1\r\n", "    if not x:\n\n        y = 1\n".into());
        assert_eq!(places("if x:\n    y = 1", "if not x:\n\n    y = 1"), [moved]);
        assert_eq!(places("+ 2", "- 2"), [("+ 2", "- 2".into())]);
        assert_eq!((places("z", ""), places(" \n", "")), (vec![], vec![]));
    }

    #[test]
    fn a_definition_is_cut_out_and_moved_to_its_indent() {
        let code = "import os\ndef fn(): pass\n@cache\ndef f(\n    x,\n):\n    return '''\nx'''\n\n# Use:\nf(1)";
        let moved = "  def f(\n      x,\n  ):\n      return '''\n  x'''\n";
        assert_eq!(definition(code, "f", "  ").as_deref(), Some(moved));
        assert_eq!(definition("class A:\n    async def g(s): 1", "g", "").as_deref(), Some("async def g(s): 1\n"));
        assert_eq!(definition(code, "g", ""), None);
    }

    #[test]
    fn a_made_block_has_just_enough_context() {
        let block = |search: &str, replace: &str| format!("<<<<<<< SEARCH\n{search}=======\n{replace}>>>>>>> REPLACE");
        assert_eq!(search_and_replace("a\nb\nc", "a\nx\nc"), block("b\n", "x\n"));
        assert_eq!(search_and_replace("a\nb\nc\nb", "a\nx\nc\nb"), block("b\nc\n", "x\nc\n"));
        assert_eq!(search_and_replace("a\nb", "a\nb\nc"), block("b\n", "b\nc\n"));
        assert_eq!(search_and_replace("a\nb\nc", "a\nc"), block("b\n", ""));
    }
}
