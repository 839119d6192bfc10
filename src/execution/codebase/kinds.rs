//! What a statement of an answer's plain code is: a definition whose kind has changed, a stub, or a part that found no place.

use super::names::{bound, is_import, takes_self, with_clauses};
use super::outline::{Statement, outline, words};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Function,
    Class,
    Constant,
}

fn definition<'a>(statement: &Statement, text: &'a str) -> Option<(&'a str, Kind)> {
    let line = statement.line(text);
    match (statement.function_name(text), statement.class_name(text), &bound(line)[..]) {
        (Some(name), ..) => Some((name, Kind::Function)),
        (_, Some(name), _) => Some((name, Kind::Class)),
        (.., [name]) if !is_import(line) && !line.starts_with("for ") => Some((name, Kind::Constant)),
        _ => None,
    }
}

/// Such as `...` in place of a body that the answer does not repeat.
pub fn is_stub(statement: &Statement, code: &str) -> bool {
    let on_its_line = code[statement.colon.unwrap_or(statement.head.end)..statement.head.end].trim();
    let lines = statement.body.iter().filter(|inner| !inner.is_string(code)).map(|inner| inner.line(code));
    let mut lines = lines.chain([on_its_line]);
    lines.all(|line| ["", "...", "pass"].contains(&line.split('#').next().unwrap_or_default().trim()))
}

fn is_example(statement: &Statement, code: &str) -> bool {
    let line = statement.line(code);
    let is_test = definition(statement, code).is_some_and(|(name, _)| name.to_lowercase().starts_with("test"));
    is_test || line.contains("__name__ ==") || matches!(words(line).next(), Some("print" | "assert"))
}

/// The definitions in a `block` of the text that have the statement's name, if all are of another kind. `siblings` is the
/// statement's own block.
pub fn of_another_kind<'b>(
    statement: &Statement,
    siblings: &[Statement],
    code: &str,
    block: &'b [Statement],
    text: &str,
) -> Vec<&'b Statement> {
    let Some((name, kind)) = definition(statement, code) else { return Vec::new() };
    let kind_of = |one: &Statement, text: &str| definition(one, text).filter(|found| found.0 == name).map(|one| one.1);
    let namesakes = Vec::from_iter(block.iter().filter(|one| kind_of(one, text).is_some()));
    if namesakes.is_empty() || namesakes.iter().any(|one| kind_of(one, text) == Some(kind)) {
        return Vec::new();
    }
    let mentions = |one: &Statement| words(&code[one.range()]).filter(|word| *word == name).count();
    let is_definition = match kind {
        Kind::Class => !is_stub(statement, code),
        // A method may come without its class.
        Kind::Function => {
            let is_astray = takes_self(statement, code) && namesakes[0].indent(text).is_empty();
            !is_astray && !is_stub(statement, code)
        }
        // An assignment may also wrap the definition, or be an example's variable.
        Kind::Constant => {
            let is_defined = siblings.iter().any(|one| kind_of(one, code).is_some_and(|other| other != kind));
            let is_shown = siblings.iter().any(|one| is_example(one, code) && mentions(one) > 0);
            let is_called = || siblings.iter().any(|one| code[one.range()].contains(&format!("{name}(")));
            let wraps = mentions(statement) > 1 && !statement.line(code).contains("lambda");
            !is_defined && !wraps && !statement.line(code).ends_with("...") && (!is_shown || is_called())
        }
    };
    if is_definition { namesakes } else { Vec::new() }
}

/// The first lines of the code's statements that none of the texts has, apart from its examples, tests and stubs.
pub fn unplaced<'a>(code: &'a str, texts: &[&str]) -> Vec<&'a str> {
    fn collect<'a>(block: Vec<Statement>, code: &'a str, texts: &[&str], found: &mut Vec<&'a str>) {
        for statement in with_clauses(block, code) {
            let line = statement.line(code).lines().next().unwrap_or_default().trim();
            let has_it = |text: &&str| text.contains(line) && text.lines().any(|other| other.trim() == line);
            let is_empty = statement.is_string(code)
                || ["...", "pass"].contains(&line)
                || statement.function_name(code).is_some() && is_stub(&statement, code);
            if is_empty || is_example(&statement, code) {
                continue;
            }
            if statement.class_name(code).is_some() {
                collect(statement.body, code, texts, found);
            } else if !texts.iter().any(has_it) {
                found.push(line);
            }
        }
    }
    let mut found = Vec::new();
    collect(outline(code), code, texts, &mut found);
    found
}

#[cfg(test)]
mod tests {
    use super::super::merge::merged;
    use super::*;

    const KINDS: [&str; 3] =
        ["def size(x):\n    return x\n", "class size:\n    def get(self):\n        return 2\n", "size = len\n"];

    #[test]
    fn a_definition_replaces_its_namesake_of_any_kind() {
        let in_module = |code: &str| format!("N = 1\n{code}M = 2\n");
        let in_class =
            |code: &str| format!("class Box:\n{}", String::from_iter(code.lines().map(|line| format!("    {line}\n"))));
        for (old, new) in KINDS.iter().flat_map(|old| KINDS.map(|new| (old, new))) {
            assert_eq!(merged(&in_module(old), new, None), Some(in_module(new)));
            assert_eq!(merged(&in_class(old), &in_class(new), None), Some(in_class(new)));
        }
    }

    #[test]
    fn a_quote_of_the_old_definition_leaves_nothing_of_it() {
        let quote = "class size:\n    def get(self):\n        return 3\n    def more(self):\n        return 4\n";
        for code in [format!("{quote}{}", KINDS[0]), format!("{}{quote}", KINDS[0])] {
            assert_eq!(merged(KINDS[1], &code, None).as_deref(), Some(KINDS[0]));
        }
    }

    #[test]
    fn an_example_a_wrapper_or_a_stub_replaces_no_function() {
        for code in ["size = 3\nprint(size)\n", "size = cache(size)\n", "class size: ...\n", "size = ...\n"] {
            assert_eq!(merged(KINDS[0], code, None), None, "{code}");
        }
    }

    #[test]
    fn what_found_no_place_is_named_and_an_example_is_not() {
        let code = "def size(x):\n  return x\nregister(size)\nprint(size(1))\nclass Box:\n  del old\ndef test(): 1\n";
        assert_eq!(unplaced(code, &[KINDS[0]]), ["register(size)", "del old"]);
    }
}
