//! An answer's plain code as a whole: its blocks joined, or added to the end of a file that has none of it.

use std::collections::HashSet;

use super::edit::spliced;
use super::indent::{moved, step_of};
use super::names::{free_words, names_of, with_clauses};
use super::outline::{Statement, outline, owner_and_name, words};

/// The blocks as one program, with none indented. A `main` that only shows how to use the task's function is left out.
pub fn joined(blocks: &[String], focus: Option<&str>) -> String {
    let unindented = |code: &String| {
        let indent = outline(code).first().map_or("", |first| first.indent(code));
        moved(code, indent, "", step_of(code))
    };
    let code = String::from_iter(blocks.iter().map(unindented));
    let (_, focused) = owner_and_name(focus.unwrap_or("main"));
    let is_example = |one: &Statement| {
        one.function_name(&code) == Some("main") && words(&code[one.range()]).any(|word| word == focused)
    };
    let examples =
        outline(&code).into_iter().filter(|one| focused != "main" && code.contains("__main__") && is_example(one));
    spliced(&code, examples.map(|one| (one.range(), String::new())).collect())
}

/// The file with the code's top-level statements at its end, less its examples, its tests and what the file has.
pub fn appended(text: &str, code: &str) -> String {
    let present = HashSet::<&str>::from_iter(outline(text).iter().flat_map(|one| names_of(one, text)));
    let statements = with_clauses(outline(code), code);
    let is_definition = |one: &Statement| one.function_name(code).or(one.class_name(code)).is_some();
    let is_kept = |one: &&Statement| {
        let names = names_of(one, code);
        let is_used =
            |name: &&str| statements.iter().any(|other| is_definition(other) && free_words(other, code).contains(name));
        let is_wanted = is_definition(one) || names.iter().any(is_used) || !statements.iter().any(is_definition);
        is_wanted && names.iter().any(|name| !present.contains(name) && !name.starts_with("test_"))
    };
    let placed = |one: &Statement| format!("\n\n{}", moved(&code[one.range()], one.indent(code), "", step_of(text)));
    spliced(text, vec![(text.len()..text.len(), statements.iter().filter(is_kept).map(placed).collect())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_definition_goes_to_the_end_with_what_it_uses() {
        let code = "import os\nimport re\ndef new(x):\n  return re.escape(x)\nshown = new('a')\ndef test_new(): pass\n";
        assert_eq!(appended("import os\n", code), "import os\n\n\nimport re\n\n\ndef new(x):\n  return re.escape(x)\n");
    }
}
