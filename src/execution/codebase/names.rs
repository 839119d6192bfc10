//! The names that Python code defines, and the file that is the home of each.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::edit::spliced;
use super::outline::{Definition, Statement, definitions, outline, owner_and_name, words};

const OPENERS: [&str; 9] = ["def", "async", "class", "if", "try", "with", "for", "while", "match"];

/// The names that a line assigns to or imports.
pub fn bound(line: &str) -> Vec<&str> {
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [r"(?s)^(?:from\s+\S+\s+)?import\s(.*)", r"^(\w+(?: *, *\w+)*) *(?::[^=\n]+)?=[^=]|^for ([\w, ()]+) in "]
            .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
    });
    if let Some(names) = PATTERNS[0].captures(line).and_then(|found| found.get(1)) {
        let items = names.as_str().lines().flat_map(|line| line.split('#').next().unwrap_or_default().split(','));
        return items.filter_map(|item| words(item.rsplit(" as ").next()?).next()).collect();
    }
    let targets = PATTERNS[1].captures(line).and_then(|found| found.get(1).or(found.get(2)));
    targets.map_or_else(Vec::new, |targets| words(targets.as_str()).collect())
}

/// The words of a statement, less the arguments and the variables of its functions.
pub fn free_words<'a>(statement: &Statement, code: &'a str) -> HashSet<&'a str> {
    static ARGUMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[(,*]\s*(\w+)").expect("a valid pattern"));
    let mut free = HashSet::from_iter(words(&code[statement.range()]));
    let lines = Vec::from_iter(statement.walk().into_iter().map(|inner| inner.line(code)));
    if statement.function_name(code).is_some() && !lines.iter().any(|line| line.starts_with("global ")) {
        let arguments = ARGUMENT.captures_iter(lines[0]).filter_map(|found| Some(found.get(1)?.as_str()));
        let arguments = arguments.filter(|name| !name.starts_with(char::is_uppercase));
        arguments.chain(lines.iter().flat_map(|line| bound(line))).for_each(|name| _ = free.remove(name));
    }
    free
}

/// The names that a statement gives to its block, also under an `if` or a `try`.
pub fn names_of<'a>(statement: &Statement, code: &'a str) -> Vec<&'a str> {
    match statement.function_name(code).or(statement.class_name(code)) {
        Some(name) => vec![name],
        None if statement.line(code).contains("__name__ ==") || statement.line(code).starts_with("for ") => vec![],
        None => {
            let inner = statement.body.iter().flat_map(|inner| names_of(inner, code));
            bound(statement.line(code)).into_iter().chain(inner).collect()
        }
    }
}

pub fn is_import(line: &str) -> bool {
    line.starts_with("import ") || line.starts_with("from ")
}

/// The statements of a block, each with its `else`, `except` and `finally` as more of its body. A sentence that ends with a
/// colon gives way to what is under it.
pub fn with_clauses(block: Vec<Statement>, code: &str) -> Vec<Statement> {
    let mut whole = Vec::<Statement>::new();
    for statement in block {
        let first = words(statement.line(code)).next().unwrap_or_default();
        match whole.last_mut().filter(|_| ["else", "elif", "except", "finally"].contains(&first)) {
            Some(last) => last.body.push(statement),
            None if statement.body.is_empty() || OPENERS.contains(&first) => whole.push(statement),
            None => whole.extend(with_clauses(statement.body, code)),
        }
    }
    whole
}

pub fn takes_self(statement: &Statement, code: &str) -> bool {
    let arguments = statement.line(code).split_once('(').map_or("", |(_, rest)| rest);
    words(arguments).next().is_some_and(|first| ["self", "cls"].contains(&first))
}

/// The names of the code's top-level functions and classes, or if it has none, of its variables.
pub fn subjects(code: &str) -> Vec<&str> {
    let top = with_clauses(outline(code), code);
    let defined = Vec::from_iter(top.iter().filter_map(|one| one.function_name(code).or(one.class_name(code))));
    if defined.is_empty() { top.iter().flat_map(|one| bound(one.line(code))).collect() } else { defined }
}

pub fn defines(text: &str, name: &str) -> bool {
    let assigns = |one: &Statement| !is_import(one.line(text)) && bound(one.line(text)).contains(&name);
    text.contains(name)
        && (definitions(text).iter().any(|one| owner_and_name(&one.name).1 == name)
            || outline(text).iter().any(assigns))
}

/// The code, less its functions and classes that the text has too.
pub fn remainder(code: &str, text: &str) -> String {
    let is_known =
        |one: &Statement| one.function_name(code).or(one.class_name(code)).is_some_and(|name| defines(text, name));
    let known = with_clauses(outline(code), code).into_iter().filter(is_known);
    spliced(code, known.map(|one| (one.range(), String::new())).collect())
}

/// The inner functions of this name, each with the function around it.
pub fn nested<'a>(known: &'a [Definition], text: &str, name: &str) -> Vec<(&'a Definition, &'a Statement)> {
    let mut found = Vec::new();
    for outer in known.iter().filter(|one| !one.is_class) {
        let inside = outer.statement.body.iter().flat_map(Statement::walk);
        found.extend(inside.filter(|inner| inner.function_name(text) == Some(name)).map(|inner| (outer, inner)));
    }
    found
}

/// The paths and texts of a project's files.
type Sources<'a> = [(&'a str, &'a str)];

fn only<'a>(sources: &Sources<'a>, is_home: impl Fn(&str) -> bool) -> Option<(&'a str, &'a str)> {
    match Vec::from_iter(sources.iter().filter(|(_, text)| is_home(text)))[..] {
        [home] => Some(*home),
        _ => None,
    }
}

/// The one file that defines the code's `subject`. Among several, `self` tells a method from a function.
pub fn home<'a>(sources: &Sources<'a>, code: &str, subject: &str) -> Option<(&'a str, &'a str)> {
    let own = outline(code).into_iter().find(|one| one.function_name(code) == Some(subject));
    let is_method = own.map(|own| takes_self(&own, code));
    let has_its_kind = |text: &str| {
        let is_like = |one: &Definition| {
            owner_and_name(&one.name).1 == subject && Some(takes_self(&one.statement, text)) == is_method
        };
        text.contains(subject) && definitions(text).iter().any(is_like)
    };
    only(sources, |text| defines(text, subject)).or_else(|| only(sources, has_its_kind))
}

/// The one file that has `subject` as an inner function, if none defines it otherwise.
pub fn home_of_nested<'a>(sources: &Sources<'a>, subject: &str) -> Option<(&'a str, &'a str)> {
    if sources.iter().any(|(_, text)| defines(text, subject)) {
        return None;
    }
    only(sources, |text| text.contains(subject) && !nested(&definitions(text), text, subject).is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_a_function_and_an_inner_function_each_find_their_file() {
        let sources = [
            ("method.py", "class V:\n    def replace(self): return 1\n"),
            ("function.py", "def replace(v):\n    def inner(): return 1\n    return inner\n"),
        ];
        assert_eq!(home(&sources, "def replace(self): return 2", "replace"), Some(sources[0]));
        assert_eq!(home(&sources, "def replace(v): return 2", "replace"), Some(sources[1]));
        assert_eq!(home(&sources, "replace = 2", "replace"), None);
        assert_eq!(home_of_nested(&sources, "inner"), Some(sources[1]));
    }
}
