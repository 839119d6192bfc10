//! Puts an answer's plain code into a file. Each definition takes the place of the one with its name, and brings along
//! the imports, helpers and constants that it uses. Examples and tests are dropped.

use std::collections::{BTreeMap, HashSet};

use super::edit::{Splice, spliced};
use super::indent::{moved, step_of};
use super::kinds::{is_stub, of_another_kind};
use super::names::{bound, defines, free_words, is_import, names_of, nested, subjects, takes_self, with_clauses};
use super::outline::{Definition, Statement, definitions, indent_of, outline, owner_and_name, unnumbered, words};
use super::rewrite::{is_same_code, rewritten, role};

struct Merge<'a> {
    text: &'a str,
    code: &'a str,
    /// The name of the task's function, if it is in this file.
    focus: Option<&'a str>,
    known: Vec<Definition>,
    step: &'a str,
    /// By the start of what they replace, so that a later version takes the place of an earlier one.
    replaced: BTreeMap<usize, Splice>,
    /// The same for definitions that are now of another kind.
    changed_kinds: BTreeMap<usize, Splice>,
    added: Vec<Splice>,
    /// The words of all that was taken.
    used: HashSet<&'a str>,
    /// Whether the code has a version of anything in the file.
    is_related: bool,
}

/// `None` if the code defines nothing that the file has.
pub fn merged(text: &str, code: &str, focus: Option<&str>) -> Option<String> {
    let mut merge = Merge {
        text,
        code,
        focus,
        known: definitions(text),
        step: step_of(text),
        replaced: BTreeMap::new(),
        changed_kinds: BTreeMap::new(),
        added: Vec::new(),
        used: HashSet::new(),
        is_related: false,
    };
    let top = outline(text);
    let mut others = Vec::new();
    let statements = with_clauses(outline(code), code);
    let (owner, focused) = owner_and_name(focus.unwrap_or_default());
    for statement in &statements {
        let is_focused_method = !owner.is_empty() && statement.function_name(code) == Some(focused);
        if !is_focused_method && merge.take_another_kind(statement, &statements, &top) {
            continue;
        }
        if !merge.take_definition(statement) && !merge.take_assignment(statement, &top) {
            merge.take_conditional(statement);
            others.push(statement.clone());
        }
    }
    // The answer may also quote the old definition, or some of its members.
    for (start, (range, new)) in std::mem::take(&mut merge.changed_kinds) {
        merge.replaced.retain(|at, _| !range.contains(at));
        merge.added.retain(|(at, added)| {
            let is_deeper = indent_of(added.trim_start_matches('\n')).len() > indent_of(&new).len();
            let is_its_last = at.start == range.end && is_deeper;
            !(range.start < at.start && at.start < range.end || is_its_last)
        });
        merge.replaced.insert(start, (range, new));
    }
    merge.add_what_is_used(others, &top);
    let splices = merge.added.into_iter().chain(merge.replaced.into_values());
    merge.is_related.then(|| spliced(text, splices.collect()))
}

impl<'a> Merge<'a> {
    fn class(&self, name: &str) -> Option<&Definition> {
        self.known.iter().find(|one| one.is_class && one.name == name)
    }

    /// The name in the file that a function outside any class stands for.
    fn meaning(&self, statement: &Statement, name: &str) -> Option<String> {
        let is_method = takes_self(statement, self.code);
        let functions = self.known.iter().filter(|one| !one.is_class && owner_and_name(&one.name).1 == name);
        let names = HashSet::<&str>::from_iter(functions.map(|one| unnumbered(&one.name)));
        let (owner, focused) = owner_and_name(self.focus.unwrap_or_default());
        let beside = format!("{owner}.{name}");
        let is_focused_method =
            |one: &Definition| Some(&*one.name) == self.focus && takes_self(&one.statement, self.text);
        if focused == name && (is_method || !names.contains(name) || !self.known.iter().any(is_focused_method)) {
            return self.focus.map(|focus| unnumbered(focus).to_owned());
        }
        if is_method && names.contains(&*beside) {
            return Some(beside);
        }
        if names.contains(name) {
            return Some(name.to_owned());
        }
        // Beside a version of the task's function, an unknown name is a helper's.
        let is_helper = outline(self.code).iter().any(|other| other.function_name(self.code) == Some(focused));
        match Vec::from_iter(names)[..] {
            [only] if !is_helper => Some(only.to_owned()),
            _ => (is_method && !owner.is_empty()).then_some(beside),
        }
    }

    /// The inner function that the name stands for: the only such in the task's function, or else in the file. Beside a
    /// version of anything else in the file, the name is a new helper's.
    fn nested_version(&self, name: &str) -> Option<Statement> {
        if subjects(self.code).iter().any(|subject| defines(self.text, subject)) {
            return None;
        }
        let found = nested(&self.known, self.text, name);
        let in_focus = Vec::from_iter(found.iter().filter(|(outer, _)| Some(&*outer.name) == self.focus).copied());
        match (&in_focus[..], &found[..]) {
            ([(_, only)], _) | (_, [(_, only)]) => Some((*only).clone()),
            _ => None,
        }
    }

    fn replace_function(&mut self, old: &Statement, statement: &Statement) {
        let new = rewritten(old, self.text, statement, self.code);
        self.is_related = true;
        self.used.extend(free_words(statement, self.code));
        // An answer may quote the bug before or after its repair.
        if !is_same_code(&new, &self.text[old.range()]) {
            self.replaced.insert(old.head.start, (old.range(), new));
        }
    }

    /// Returns whether the block defines the statement's name as another kind of thing, which it then replaces whole.
    fn take_another_kind(&mut self, statement: &Statement, siblings: &[Statement], block: &[Statement]) -> bool {
        let namesakes = of_another_kind(statement, siblings, self.code, block, self.text);
        let Some((last, earlier)) = namesakes.split_last() else { return false };
        let new = moved(&self.code[statement.range()], statement.indent(self.code), last.indent(self.text), self.step);
        self.changed_kinds.extend(earlier.iter().map(|old| (old.head.start, (old.range(), String::new()))));
        self.changed_kinds.insert(last.head.start, (last.range(), new));
        self.used.extend(free_words(statement, self.code));
        self.is_related = true;
        true
    }

    /// Returns whether the statement is a function or a class that has its place in the file.
    fn take_definition(&mut self, statement: &Statement) -> bool {
        if let Some(name) = statement.function_name(self.code) {
            if let Some(old) = self.nested_version(name) {
                self.replace_function(&old, statement);
                return true;
            }
            return self.meaning(statement, name).map(|name| self.take_function(statement, &name)).is_some();
        }
        let Some(name) = statement.class_name(self.code) else { return false };
        let classes = self.known.iter().filter(|one| one.is_class && owner_and_name(&one.name).1 == name);
        if let Some(class) = classes.min_by_key(|one| !self.focus.unwrap_or_default().starts_with(&one.name)) {
            self.take_class(statement, &class.name.clone());
            return true;
        }
        // A prompt may not show the class's name, so the answer makes one up.
        let (_, focused) = owner_and_name(self.focus.unwrap_or_default());
        let is_focus = |other: &Statement| other.function_name(self.code) == Some(focused);
        let is_named_again = words(self.code).filter(|word| *word == name).count() > 1;
        if !statement.body.iter().any(is_focus) || is_named_again && outline(self.code).iter().any(is_focus) {
            return false;
        }
        statement.body.iter().filter(|member| is_focus(member)).for_each(|member| _ = self.take_definition(member));
        true
    }

    /// Takes the definitions under an `if` or a `try`, if the file has just one of that name, and under such a line too.
    fn take_conditional(&mut self, statement: &Statement) {
        if !words(statement.line(self.code)).next().is_some_and(|word| ["if", "try"].contains(&word)) {
            return;
        }
        for inner in &statement.body {
            let Some(name) = inner.function_name(self.code).or(inner.class_name(self.code)) else { continue };
            let versions = Vec::from_iter(self.known.iter().filter(|one| unnumbered(&one.name) == name));
            if matches!(versions[..], [only] if !only.statement.indent(self.text).is_empty()) {
                self.take_definition(inner);
            }
        }
    }

    fn take_class(&mut self, statement: &Statement, name: &str) {
        let class = self.class(name).expect("the caller found it").statement.clone();
        let head = &self.code[statement.range().start..statement.head.end];
        // A bare heading says nothing of the bases or the decorators.
        let start = if statement.decorators.is_empty() { class.head.start } else { class.range().start };
        let says_all = statement.line(self.code).contains('(') || !class.line(self.text).contains('(');
        if says_all && !statement.body.is_empty() && !class.body.is_empty() {
            self.replace(start..class.head.end, head, statement.indent(self.code), class.indent(self.text));
        }
        for member in &statement.body {
            if self.take_another_kind(member, &statement.body, &class.body) {
                continue;
            }
            if let Some(method) = member.function_name(self.code) {
                self.take_function(member, &format!("{name}.{method}"));
            } else if let Some(inner) = member.class_name(self.code) {
                match self.class(&format!("{name}.{inner}")) {
                    Some(inner) => self.take_class(member, &inner.name.clone()),
                    None => self.add_member(member, name, None),
                }
            } else if !self.take_assignment(member, &class.body) && !bound(member.line(self.code)).is_empty() {
                let methods = class.body.iter().position(|other| other.function_name(self.text).is_some());
                let before = methods.map(|at| class.body[..at].last().map_or(class.head.end, Statement::end));
                // An alias of a method, or a property made of some, comes after them.
                let is_method = |word: &str| {
                    statement.body.iter().any(|other| other.function_name(self.code) == Some(word))
                        || class.body.iter().any(|other| other.function_name(self.text) == Some(word))
                };
                let names_a_method = words(&self.code[member.range()]).any(is_method);
                self.add_member(member, name, if names_a_method { None } else { before });
            }
        }
    }

    fn take_function(&mut self, statement: &Statement, name: &str) {
        let own_role = role(statement, self.code);
        let mut versions =
            Vec::from_iter(self.known.iter().filter(|one| !one.is_class && unnumbered(&one.name) == name));
        let last = versions.last().map(|one| one.statement.end());
        versions.retain(|one| own_role.is_empty() || role(&one.statement, self.text) == own_role);
        let has_its_head = |one: &Definition| words(one.statement.line(self.text)).eq(words(statement.line(self.code)));
        let is_focus = |one: &Definition| Some(&*one.name) == self.focus;
        let is_overload = |one: &Definition| role(&one.statement, self.text) == "overload";
        let has_its_decorator = |one: &Definition| {
            let first = one.statement.decorators.first().zip(statement.decorators.first());
            first.is_some_and(|(one, other)| self.text[one.clone()].trim() == self.code[other.clone()].trim())
        };
        let likeness =
            |one: &&Definition| (!is_overload(one), has_its_decorator(one), has_its_head(one), is_focus(one));
        match versions.into_iter().max_by_key(likeness) {
            Some(one) if is_stub(statement, self.code) && !is_focus(one) => {}
            Some(one) => {
                let old = one.statement.clone();
                self.replace_function(&old, statement);
            }
            None if own_role == "overload" || is_stub(statement, self.code) => {}
            None => self.add_member(statement, owner_and_name(name).0, last),
        }
    }

    /// Returns whether the statement assigns to the same names as one of the block.
    fn take_assignment(&mut self, statement: &Statement, block: &[Statement]) -> bool {
        let line = statement.line(self.code);
        let names = bound(line);
        let is_assignment = |line: &str| !is_import(line) && !line.starts_with("for ");
        let is_same =
            |other: &&Statement| is_assignment(other.line(self.text)) && bound(other.line(self.text)) == names;
        let Some(old) = block.iter().rfind(is_same).filter(|_| !names.is_empty() && is_assignment(line)) else {
            return false;
        };
        self.is_related = true;
        if !line.ends_with("...") {
            self.replace(
                old.range(),
                &self.code[statement.range()],
                statement.indent(self.code),
                old.indent(self.text),
            );
        }
        true
    }

    fn replace(&mut self, range: std::ops::Range<usize>, code: &'a str, from: &str, to: &str) {
        let new = moved(code, from, to, self.step);
        if !is_same_code(&new, &self.text[range.clone()]) {
            self.used.extend(words(code));
            self.replaced.insert(range.start, (range, new));
        }
    }

    /// Adds to a class, at its end by default.
    fn add_member(&mut self, statement: &Statement, owner: &str, at: Option<usize>) {
        let class = self.class(owner).map(|class| &class.statement);
        let Some(at) = at.or(class.map(Statement::end)) else { return };
        let indent = class.and_then(|class| class.body.first()).map_or("", |first| first.indent(self.text));
        let gap = if statement.body.is_empty() { "" } else { "\n" };
        let new = moved(&self.code[statement.range()], statement.indent(self.code), indent, self.step);
        self.added.push((at..at, format!("{gap}{new}")));
        self.used.extend(free_words(statement, self.code));
        self.is_related |= self.focus.is_none_or(|focus| owner_and_name(focus).0 == owner);
    }

    /// Adds those of the new top-level statements that the code which was taken needs, directly or not.
    fn add_what_is_used(&mut self, mut others: Vec<Statement>, top: &[Statement]) {
        let present = HashSet::<&str>::from_iter(top.iter().flat_map(|one| names_of(one, self.text)));
        let mut wanted = Vec::new();
        loop {
            let is_wanted = |one: &mut Statement| {
                let is_missing = |name: &&str| self.used.contains(name) && !present.contains(name);
                let line = one.line(self.code);
                let is_blanket = line.starts_with("from __future__") || is_import(line) && line.ends_with('*');
                let is_submodule = line.starts_with("import ")
                    && line.contains('.')
                    && self.used.contains(words(line).last().unwrap_or_default());
                (is_blanket || is_submodule) && !self.text.contains(line)
                    || names_of(one, self.code).iter().any(is_missing)
            };
            let Some(statement) = others.extract_if(.., is_wanted).next() else { break };
            self.used.extend(free_words(&statement, self.code));
            wanted.push(statement);
        }
        wanted.sort_by_key(|one| one.head.start);
        let changes = self.replaced.values().chain(&self.added).map(|(range, _)| range.start);
        let Some(first) = changes.min().and_then(|at| top.iter().rposition(|one| one.range().start <= at)) else {
            return;
        };
        let is_opening = |one: &&Statement| one.is_string(self.text) || is_import(one.line(self.text));
        let opening = top[..first].iter().take_while(is_opening).last();
        let start = top.iter().find(|one| !one.is_string(self.text)).map_or(0, |one| one.range().start);
        let later = HashSet::<&str>::from_iter(top[first..].iter().flat_map(|one| names_of(one, self.text)));
        let mut splices = Vec::new();
        for statement in wanted {
            let line = statement.line(self.code);
            let new = moved(&self.code[statement.range()], statement.indent(self.code), "", self.step);
            let needs_later =
                statement.function_name(self.code).is_none() && words(line).any(|word| later.contains(word));
            let (at, new) = match opening.map(Statement::end) {
                _ if line.starts_with("from __future__") => (start, new),
                Some(end) if is_import(line) => (end, new),
                None if is_import(line) => (start, new + "\n"),
                _ if needs_later => (self.text.len(), format!("\n\n{new}")),
                _ => (top[first].range().start, new + "\n\n"),
            };
            splices.push((at..at, new));
        }
        self.added.extend(splices);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "\"Doc.\"\nimport os\nN = 1\n\nclass Box:\n\tkind = 1\n\n\t@property\n\tdef size(self):\n\t\treturn 1\n\n\
        \t@size.setter\n\tdef size(self, value):\n\t\t\"\"\"Sets.\n\n\t\tMore.\"\"\"\n\t\tself.kept = value\n\ndef other():\n\treturn 2";

    /// The lines that the code removes from the text, and those that it adds.
    fn changes(code: &str) -> Option<Vec<String>> {
        let new = merged(TEXT, code, Some("Box.size#2"))?;
        let diff = similar::TextDiff::from_lines(TEXT, &new).unified_diff().context_radius(0).to_string();
        Some(diff.lines().filter(|line| line.len() > 1 && line.starts_with(['-', '+'])).map(str::to_owned).collect())
    }

    #[test]
    fn the_repaired_version_is_taken_wherever_it_stands() {
        let bug = "def size(self, value):\n    self.kept = value\n";
        let repair = "def size(self, value):\n    \"\"\"Sets.\"\"\"\n    self.kept = 2\n";
        let answers = [
            format!("{bug}{repair}"),
            format!("{repair}{bug}print(size(1, 2))\ndef test_it():\n    import pytest\nvalue = size(1, 2)"),
            format!("@overload\ndef size(self, value: int): ...\n{repair}def other(): ...\nfrom box import Box"),
            "class Made:\n  def size(self, value): self.kept = 2".to_owned(),
            TEXT.replace("= value", "= 2").replace('\t', "  "),
        ];
        for answer in answers {
            assert_eq!(changes(&answer).unwrap(), ["-\t\tself.kept = value", "+\t\tself.kept = 2"], "{answer}");
        }
        assert_eq!((changes(bug), changes("def new(): return 1")), (Some(vec![]), None));
    }

    #[test]
    fn an_inner_function_is_replaced_where_it_is_unless_it_comes_as_a_helper() {
        let text = "def outer():\n    def inner(self):\n        return 1\n    return inner\n";
        let inner = "def inner(self):\n    return 2\n";
        assert_eq!(merged(text, inner, None).unwrap(), text.replace('1', "2"));
        let both = format!("{inner}\n\ndef outer():\n    return inner\n");
        assert_eq!(merged(text, &both, Some("outer")).unwrap(), both);
    }

    #[test]
    fn a_definition_under_an_if_replaces_its_namesake_there() {
        let file = |result: &str| {
            format!("if toml:\n    class A:\n        def f(self):\n            return {result}\nelse:\n    A = None\n")
        };
        assert_eq!(merged(&file("1"), &file("2"), Some("A.f")), Some(file("2")));
    }

    #[test]
    fn an_alias_comes_after_its_method_and_a_constant_before_all() {
        let text = "class A:\n    def old(self):\n        return 1\n";
        let code = "class A:\n    N = 2\n    def new(self):\n        return 2\n    also = new\n    former = old\n";
        let new = merged(text, code, None).unwrap();
        let places = ["N = 2", "def old", "def new", "also = new", "former = old"].map(|part| new.find(part).unwrap());
        assert!(places.is_sorted(), "{new}");
    }

    #[test]
    fn what_a_definition_uses_comes_along() {
        let code = "import math, os\nimport sys\nK = 3\nN = 2\ndef half(x):\n    return x / K\ndef twice(self):\n    return 2\n\
            def size(self, value):\n    self.kept = math.floor(half(value))";
        let found = changes(code).unwrap();
        let added = found.iter().filter_map(|line| line.strip_prefix('+'));
        let expected = "import math, os|K = 3|def half(x):|\treturn x / K|N = 2|\t\tself.kept = math.floor(half(value))|\
            \tdef twice(self):|\t\treturn 2";
        assert_eq!(Vec::from_iter(added).join("|"), expected);
    }
}
