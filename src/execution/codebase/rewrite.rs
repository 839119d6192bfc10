//! A function as an answer gives it, with what the answer may never have been shown: its docstring and its decorators.
//! It also keeps the type annotations that an answer leaves out.

use super::indent::{moved, step_of};
use super::lexer::{Kind, Lexer, Syntax};
use super::outline::{Statement, definitions, indent_of, quoted_lines, words};

/// A function has at most one of these.
const BINDINGS: [&str; 4] = ["staticmethod", "classmethod", "property", "cached_property"];

/// `setter` of `@size.setter`, and `lru_cache` of `@functools.lru_cache(2)`.
fn decorator_name(line: &str) -> &str {
    words(line.split(['(', '#']).next().unwrap_or(line)).last().unwrap_or_default()
}

/// What tells it from other functions of its name, if a decorator does.
pub fn role<'a>(function: &Statement, text: &'a str) -> &'a str {
    let mut names = function.decorators.iter().map(|range| decorator_name(&text[range.clone()]));
    names.find(|name| ["overload", "setter", "deleter"].contains(name)).unwrap_or_default()
}

/// Whether they differ at most in blank lines, comments on lines of their own and the width of their indents.
pub fn is_same_code(one: &str, other: &str) -> bool {
    fn lines(code: &str) -> Vec<(usize, &str)> {
        let mut levels = Vec::new();
        let mut lines = Vec::new();
        for (line, is_quoted) in quoted_lines(code) {
            if is_quoted {
                lines.push((0, line.trim_end_matches(['\r', '\n'])));
            } else if !line.trim().is_empty() && !line.trim_start().starts_with('#') {
                let width = indent_of(line).len();
                levels.retain(|level| *level < width);
                levels.push(width);
                lines.push((levels.len(), line.trim()));
            }
        }
        lines
    }
    lines(one) == lines(other)
}

/// `new` of `code`, fit to take the place of `old` in `text`.
pub fn rewritten(old: &Statement, text: &str, new: &Statement, code: &str) -> String {
    let step = step_of(&text[old.range()]);
    let place = |part: &str| moved(part, new.indent(code), old.indent(text), step);
    let given = Vec::from_iter(new.decorators.iter().map(|range| &code[range.clone()]));
    let mut kept = Vec::from_iter(old.decorators.iter().map(|range| &text[range.clone()]));
    let binds = |line: &&str| BINDINGS.contains(&decorator_name(line));
    // An answer that repeats a decorator has seen them all.
    if kept.iter().any(|line| given.iter().any(|other| decorator_name(line) == decorator_name(other))) {
        kept.clear();
    } else if given.iter().any(binds) {
        kept.retain(|line| !binds(line));
    }
    let decorators = kept.concat() + &String::from_iter(given.into_iter().map(place));
    let function = with_annotations(place(&code[new.head.start..new.end()]), old, text);
    match old.docstring(text) {
        Some(docstring) => decorators + &with_docstring(&function, docstring.line(text), step),
        None => decorators + &function,
    }
}

/// The tokens of a `def` up to its colon, apart from type annotations and layout, and whether it has any annotation.
fn bare_signature(signature: &str) -> (Vec<&str>, bool) {
    let mut kept = Vec::new();
    let mut is_annotated = false;
    let mut depth = 0usize;
    let mut is_in_annotation = false;
    let mut is_in_default = false;
    for token in Lexer::new(Syntax::Python, signature).filter(|token| token.kind != Kind::Comment) {
        match (token.text, depth) {
            ("\n", _) => continue,
            ("-", 0) => return (kept, true),
            (":", 0) => break,
            (":", 1) if !is_in_default => {
                is_in_annotation = true;
                is_annotated = true;
            }
            ("=", 1) => {
                is_in_annotation = false;
                is_in_default = true;
            }
            ("," | ")", 1) => {
                is_in_annotation = false;
                is_in_default = false;
                // A last comma is layout.
                kept.pop_if(|last| *last == ",");
            }
            _ => {}
        }
        match token.text {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
        if !is_in_annotation {
            kept.push(token.text);
        }
    }
    (kept, is_annotated)
}

/// The code of a function, with the signature of `old` if its own is that without the annotations.
fn with_annotations(code: String, old: &Statement, text: &str) -> String {
    let own_colon = definitions(&code).first().and_then(|one| one.statement.colon);
    let Some((own_colon, old_colon)) = own_colon.zip(old.colon) else { return code };
    let old_signature = &text[old.head.start..old_colon];
    let (parameters, is_annotated) = bare_signature(old_signature);
    if is_annotated && bare_signature(&code[..own_colon]) == (parameters, false) {
        format!("{old_signature}{}", &code[own_colon..])
    } else {
        code
    }
}

/// The code of a function, with this literal as its docstring.
pub fn with_docstring(code: &str, literal: &str, step: &str) -> String {
    let Some(function) = definitions(code).into_iter().next().map(|one| one.statement) else { return code.to_owned() };
    match (function.body.first(), function.colon) {
        (Some(first), _) => {
            let replaced = function.docstring(code).map_or(function.head.end..function.head.end, Statement::range);
            format!("{}{}{literal}\n{}", &code[..replaced.start], first.indent(code), &code[replaced.end..])
        }
        (None, Some(colon)) if !code[colon..].trim().is_empty() => {
            let indent = format!("{}{step}", function.indent(code));
            format!("{}\n{indent}{literal}\n{indent}{}", &code[..colon], code[colon..].trim_start())
        }
        _ => code.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annotations_stay_unless_the_answer_has_its_own_or_other_parameters() {
        let signature = "def f(\n    a: dict[str, int],  # counts\n    key: 'Key' = lambda x: -x,\n) -> None:";
        let text = format!("{signature}\n    return 1\n");
        let cases = [
            ("def f(a, key=lambda x: -x):", true),
            ("def f(a, key=lambda x: x):", false),
            ("def f(a, b, key=lambda x: -x):", false),
            ("def f(a: list, key=lambda x: -x):", false),
            ("def f(a, key=lambda x: -x) -> int:", false),
        ];
        for (given, stays) in cases {
            let code = format!("{given}\n    return 2\n");
            let [old, new] = [&text, &code].map(|text| definitions(text).remove(0).statement);
            let expected = format!("{}\n    return 2\n", if stays { signature } else { given });
            assert_eq!(rewritten(&old, &text, &new, &code), expected);
        }
    }

    #[test]
    fn decorators_stay_unless_the_answer_has_seen_or_replaced_them() {
        let text = "@staticmethod\n@cache(1)\ndef f(): 1\n";
        let cases = [
            ("", "@staticmethod\n@cache(1)\n"),
            ("@timed\n", "@staticmethod\n@cache(1)\n@timed\n"),
            ("@classmethod\n", "@cache(1)\n@classmethod\n"),
            ("@tools.cache(2)\n", "@tools.cache(2)\n"),
        ];
        for (given, expected) in cases {
            let code = format!("{given}def f(): 2");
            let [old, new] = [text, &code].map(|text| definitions(text).remove(0).statement);
            assert_eq!(rewritten(&old, text, &new, &code), format!("{expected}def f(): 2\n"));
        }
    }
}
