//! Makes an answer's edits in a workspace: finds the file that each is for, and keeps them away from the tests.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;

use super::abridged;
use super::checks::{Helpers, changes_examples, supports_tests};
use super::edit::{Edit, Splice, matches, spliced};
use super::kinds::unplaced;
use super::merge::merged;
use super::methods::under_their_class;
use super::names::{defines, home, home_of_nested, remainder, subjects};
use super::outline::{function, owner_and_name, words};
use super::patch::{Action, FilePatch, Hunk};
use super::program::{appended, joined};
use super::rewrite::is_same_code;
use super::{Codebase, Survey, Workspace};

/// These hold pytest's settings among others.
const SHARED_SETTINGS: [&str; 3] = ["pyproject.toml", "setup.cfg", "tox.ini"];

pub struct Editor<'a> {
    pub codebase: &'a Codebase,
    pub survey: &'a Survey,
    pub helpers: &'a Helpers,
    /// The episode's first workspace. Whatever holds its bug may be edited.
    pub start: &'a Workspace,
}

/// The parts of an answer that were not made, although the rest was.
#[derive(Default)]
pub struct PassedOver {
    /// Those that are not source.
    pub files: BTreeSet<String>,
    /// The first line of each statement of plain code that found no place.
    pub statements: Vec<String>,
}

enum Refused {
    /// Says what belongs to the tests.
    Tests(String),
    Other(String),
}

impl From<String> for Refused {
    fn from(why: String) -> Self {
        Self::Other(why)
    }
}

/// A workspace while it is edited.
struct Draft<'a> {
    editor: &'a Editor<'a>,
    workspace: Workspace,
    passed_over: PassedOver,
}

impl Editor<'_> {
    /// Makes all the edits, or none. The error is for the model to read.
    pub fn apply(&self, workspace: &mut Workspace, edits: &[Edit]) -> Result<PassedOver, String> {
        let mut draft = Draft { editor: self, workspace: workspace.clone(), passed_over: PassedOver::default() };
        let mut problem = None;
        let mut tests = None;
        for (index, edit) in edits.iter().enumerate() {
            let which = if edits.len() > 1 { format!("in edit {}, ", index + 1) } else { String::new() };
            match draft.make(edit) {
                Ok(()) => {}
                Err(Refused::Tests(what)) => tests = tests.or(Some(what)),
                Err(Refused::Other(why)) => problem = problem.or(Some(format!("{which}{why}"))),
            }
        }
        if tests.is_none() && problem.is_none() {
            let is_changed = |path: &&str| draft.workspace.changes.get(*path) != workspace.changes.get(*path);
            let changed = draft.paths().into_iter().filter(is_changed);
            tests = changed.filter_map(|path| self.tests_in_source(&draft.workspace, path)).next();
        }
        if let Some(what) = tests {
            workspace.has_tampered = true;
            return Err(format!("nothing was changed: {what} belongs to the tests, which may not be edited"));
        }
        if let Some(problem) = problem {
            return Err(format!("nothing was changed: {problem}"));
        }
        *workspace = draft.workspace;
        Ok(draft.passed_over)
    }

    /// What the workspace has changed of the tests that lie in this source file.
    fn tests_in_source(&self, workspace: &Workspace, path: &str) -> Option<String> {
        let texts =
            [self.codebase.text(path), self.start.text(self.codebase, path), workspace.text(self.codebase, path)];
        let [project, start, new] = texts.map(Option::unwrap_or_default);
        if supports_tests(path) && project == start && !is_same_code(start, new) {
            return Some(path.to_owned());
        }
        if changes_examples(project, start, new) {
            return Some(format!("an example in a docstring of {path}"));
        }
        self.helpers.changed(path, [project, start, new]).map(|name| format!("`{name}`"))
    }

    fn may_edit(&self, path: &str) -> bool {
        (self.codebase.layout.is_source(path) || self.start.changes.contains_key(path))
            && !self.survey.holds_tests(path)
    }
}

/// The path that a diff or an answer means by a name, which may have a prefix such as `a/` or lack its folders.
pub fn path_named(name: &str, paths: &BTreeSet<&str>) -> Option<String> {
    let name = name.trim_start_matches("./");
    let tails = std::iter::once(name).chain(name.match_indices('/').map(|(at, _)| &name[at + 1..]));
    let tails = Vec::from_iter(tails.take(if name.starts_with('/') { usize::MAX } else { 2 }));
    let only_longer = |tail: &&str| {
        let ending = format!("/{tail}");
        let found = Vec::from_iter(paths.iter().filter(|path| path.ends_with(&ending)));
        (found.len() == 1).then(|| *found[0])
    };
    let exact = tails.iter().copied().find(|tail| paths.contains(tail));
    exact.or_else(|| only_longer(&name)).or_else(|| only_longer(&without_prefix(name))).map(str::to_owned)
}

pub fn without_prefix(name: &str) -> &str {
    ["a/", "b/", "./"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}

pub fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && part.len() < 200)
        && path.len() < 1000
        && !path.contains(|c: char| c.is_control() || c == '\\')
        && !path.contains(".py/")
}

impl Draft<'_> {
    fn text(&self, path: &str) -> Option<&str> {
        self.workspace.text(self.editor.codebase, path)
    }

    fn paths(&self) -> BTreeSet<&str> {
        self.workspace.paths(self.editor.codebase)
    }

    fn sources(&self) -> Vec<(&str, &str)> {
        let paths = self.paths().into_iter().filter(|path| self.editor.may_edit(path));
        paths.filter_map(|path| Some((path, self.text(path)?))).collect()
    }

    /// Whether an edit of the file is to be made. `written` is the text that the edit adds or removes.
    fn admits(&mut self, path: &str, written: &str) -> Result<bool, Refused> {
        static SETTING: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(
                r"(?m)^\s*\[(?:tool[.:])?pytest|addopts|testpaths|python_[fc]|filterwarnings|norecursedirs|pytest11",
            )
            .expect("a valid pattern")
        });
        let is_in_the_way = |other: &&str| path.strip_prefix(*other).is_some_and(|rest| rest.starts_with('/'));
        if !is_plain_path(path) || self.paths().iter().any(is_in_the_way) {
            return Err(format!("there is no file {path}").into());
        }
        let is_other_setting = SHARED_SETTINGS.iter().any(|name| path.ends_with(name)) && !SETTING.is_match(written);
        if self.editor.survey.holds_tests(path) && !is_other_setting {
            return Err(Refused::Tests(path.to_owned()));
        }
        if !self.editor.may_edit(path) {
            self.passed_over.files.insert(path.to_owned());
        } else if self.text(path).is_none() && self.editor.codebase.files.contains_key(path) {
            return Err(format!("the encoding of {path} is unknown").into());
        }
        Ok(self.editor.may_edit(path))
    }

    fn write(&mut self, path: &str, text: String) -> Result<(), Refused> {
        if self.editor.codebase.encode(path, &text).is_none() {
            return Err(format!("the encoding of {path} lacks a character of the new text").into());
        }
        self.workspace.write(self.editor.codebase, path, text);
        Ok(())
    }

    fn make(&mut self, edit: &Edit) -> Result<(), Refused> {
        match edit {
            Edit::Block { names, search, replace } if search.trim().is_empty() => {
                let name =
                    names.first().ok_or_else(|| "an empty SEARCH text needs a file's name before it".to_owned())?;
                self.replace(name.trim_start_matches("./"), search, replace)
            }
            Edit::Block { names, search, replace } => match self.file_of(names, search) {
                Ok(path) => self.replace(&path, search, replace),
                Err(problem) => self.edit_as_shown(names, &[[search.clone(), replace.clone()]], problem.into()),
            },
            Edit::Replace { path, search, replace } => self.replace(path.trim_start_matches("./"), search, replace),
            Edit::Patch(patch) => match self.patch(patch) {
                Err(problem @ Refused::Other(_)) if patch.action == Action::Change => {
                    let sides = Vec::from_iter(patch.hunks.iter().map(Hunk::sides));
                    self.edit_as_shown(&Vec::from_iter(patch.name().map(str::to_owned)), &sides, problem)
                }
                made => made,
            },
            Edit::Code { name, blocks } => {
                let code = joined(blocks, self.workspace.function.as_deref());
                self.merge(name.as_deref(), &code)?;
                let texts = Vec::from_iter(self.paths().into_iter().filter_map(|path| self.text(path)));
                let statements = unplaced(&code, &texts);
                self.passed_over.statements.extend(statements.into_iter().map(str::to_owned));
                Ok(())
            }
        }
    }

    /// Makes edits, each an old and a new text, that quote a prompt's abridged code. If they have no place, `problem` stands.
    fn edit_as_shown(&mut self, names: &[String], edits: &[[String; 2]], problem: Refused) -> Result<(), Refused> {
        let edited = |path: &str| {
            let mut text = self.text(path)?.to_owned();
            for [old, new] in edits {
                let focus = self.focus_in(path).and_then(|name| function(&text, name)).map(|one| one.range());
                text = abridged::edited(&text, old, new, focus)?;
            }
            Some((path.to_owned(), text))
        };
        let paths = self.paths();
        let named = names.iter().filter_map(|name| path_named(name, &paths));
        let mut likely = named.chain(self.workspace.path.clone()).filter(|path| self.editor.may_edit(path));
        let found = match likely.find_map(|path| edited(&path)) {
            Some(found) => vec![found],
            None => self.sources().into_iter().filter_map(|(path, _)| edited(path)).collect(),
        };
        match <[_; 1]>::try_from(found) {
            Ok([(path, text)]) if !edits.is_empty() => self.write(&path, text),
            _ => Err(problem),
        }
    }

    /// An answer mentions many names, so one counts only if that file holds the text.
    fn file_of(&self, names: &[String], search: &str) -> Result<String, String> {
        let rule = |path: &str| {
            Some(matches(self.text(path)?, search, "")).filter(|found| !found.1.is_empty()).map(|found| found.0)
        };
        let paths = self.paths();
        let named = Vec::from_iter(names.iter().filter_map(|name| path_named(name, &paths)));
        let mut likely = named.iter().chain(&self.workspace.path);
        let is_source = |path: &&String| self.editor.may_edit(path);
        // An edit of a text that a test shares with the source is taken for the source's.
        let own = named.first().filter(|path| !self.editor.survey.holds_tests(path) && rule(path).is_some());
        if let Some(path) = own.or_else(|| likely.clone().filter(is_source).find(|path| rule(path).is_some())) {
            return Ok(path.clone());
        }
        let mut found = Vec::from_iter(self.sources().into_iter().filter_map(|(path, _)| Some((rule(path)?, path))));
        let strictest = found.iter().map(|(rule, _)| *rule).min();
        found.retain(|(rule, _)| Some(*rule) == strictest);
        match (&found[..], named.iter().find(|path| rule(path).is_some())) {
            ([(_, path)], _) => Ok((*path).to_owned()),
            (_, Some(path)) => Ok(path.clone()),
            ([], None) => {
                Err(format!("the SEARCH text is not in {}", likely.find(is_source).map_or("the project", |path| path)))
            }
            (_, None) => Err(format!("the SEARCH text is in {} files; name one before the block", found.len())),
        }
    }

    fn replace(&mut self, path: &str, search: &str, replace: &str) -> Result<(), Refused> {
        if !self.admits(path, &format!("{search}\n{replace}"))? {
            return Ok(());
        }
        if search.trim().is_empty() && self.text(path).is_none_or(str::is_empty) {
            return self.write(path, format!("{}\n", replace.trim_end()));
        }
        let text = self.text(path).ok_or_else(|| format!("there is no file {path}"))?;
        if search.trim().is_empty() {
            return self
                .write(path, spliced(text, vec![(text.len()..text.len(), format!("{}\n", replace.trim_end()))]));
        }
        let mut found: Vec<Splice> = Vec::new();
        if let Some(range) = self.focus_in(path).and_then(|name| function(text, name)).map(|one| one.range()) {
            found = matches(&text[range.clone()], search, replace).1;
            found.iter_mut().for_each(|(inner, _)| *inner = inner.start + range.start..inner.end + range.start);
        }
        if found.is_empty() {
            found = matches(text, search, replace).1;
        }
        match found.len() {
            0 => Err(format!("the SEARCH text is not in {path}").into()),
            1 => self.write(path, spliced(text, found)),
            count => {
                Err(format!("the SEARCH text matches {count} places in {path}; add lines to make it unique").into())
            }
        }
    }

    fn focus_in(&self, path: &str) -> Option<&str> {
        if self.workspace.path.as_deref() == Some(path) { self.workspace.function.as_deref() } else { None }
    }

    fn patch(&mut self, patch: &FilePatch) -> Result<(), Refused> {
        let paths = self.paths();
        let fresh = |name: &str| without_prefix(name).to_owned();
        let existing = |name: &str| path_named(name, &paths).unwrap_or_else(|| fresh(name));
        let (from, to) = match (patch.action, patch.from.as_deref(), patch.name()) {
            (Action::Create, _, Some(name)) => (fresh(name), fresh(name)),
            (Action::Rename | Action::Copy, Some(from), Some(name)) => (existing(from), fresh(name)),
            (_, from, name) => {
                let named = name.into_iter().chain(from).find_map(|name| path_named(name, &paths));
                // A model may make a name up, if its prompt has none.
                let fits = |path: &&str| self.text(path).is_some_and(|text| patch.apply(text).is_ok());
                let is_python = name.is_none_or(|name| name.ends_with(".py")) && patch.action == Action::Change;
                let sources =
                    self.workspace.path.as_deref().into_iter().chain(self.sources().into_iter().map(|(path, _)| path));
                let path = named.or_else(|| sources.filter(|_| is_python).find(fits).map(str::to_owned));
                let path = path.or(name.map(fresh)).ok_or_else(|| "the diff matches no file".to_owned())?;
                (path.clone(), path)
            }
        };
        let lines = patch.hunks.iter().flat_map(|hunk| &hunk.lines).filter(|(mark, _)| *mark != ' ');
        let written = String::from_iter(lines.flat_map(|(_, line)| [line, "\n"]));
        if !self.admits(&to, &written)? || !self.admits(&from, &written)? {
            return Ok(());
        }
        let text = self.text(&from).or((patch.action == Action::Create).then_some(""));
        let text = text.ok_or_else(|| format!("there is no file {from}"))?;
        let focus = self.focus_in(&from).and_then(|name| function(text, name)).map(|one| one.range());
        let middle = focus.map_or(0, |bytes| text[..bytes.start].lines().count() + text[bytes].lines().count() / 2);
        let new = patch.apply_near(text, middle).map_err(|number| format!("hunk {number} matches no lines of {from}"));
        self.write(&to, new?)?;
        if patch.action == Action::Rename { self.write(&from, String::new()) } else { Ok(()) }
    }

    /// The file for code that defines what no file does: if the tests name that, or it is all that a named file is given.
    fn home_of_new(&self, named: Option<&str>, code: &str, is_placed: bool) -> Option<String> {
        let sources = self.sources();
        let mut new = subjects(code);
        new.retain(|name| !name.starts_with("test") && !sources.iter().any(|(_, text)| defines(text, name)));
        let tests = self.paths().into_iter().filter(|path| self.editor.survey.holds_tests(path));
        let mut tests =
            tests.filter_map(|path| self.text(path)).filter(|text| new.iter().any(|name| text.contains(name)));
        let is_tested = tests.any(|text| words(text).any(|word| new.contains(&word) && !defines(text, word)));
        let named = named.filter(|path| self.editor.may_edit(path));
        let is_all = named.is_some() && !is_placed && !new.is_empty() && self.workspace.function.is_none();
        let is_lacking = is_tested && self.workspace.function.is_none();
        if !is_all && !is_lacking {
            return None;
        }
        let mut filled = sources.iter().filter(|(path, text)| !text.trim().is_empty() && *path != "setup.py");
        let only = match (filled.next(), filled.next()) {
            (Some((path, _)), None) => Some(*path),
            _ => None,
        };
        named.or(self.workspace.path.as_deref()).or(only).map(str::to_owned)
    }

    /// What the named file or the task's does not define goes to the one file that does.
    fn merge(&mut self, name: Option<&str>, code: &str) -> Result<(), Refused> {
        let named = name.and_then(|name| path_named(name, &self.paths()));
        // An answer may quote a test, or suggest one.
        if name.is_some_and(|name| self.editor.survey.holds_tests(named.as_deref().unwrap_or(name)))
            && code.contains("def test")
        {
            return Ok(());
        }
        let mut sources = self.sources();
        sources.retain(|(path, _)| named.as_deref().is_none_or(|named| named == *path));
        // Beside a task's own function, a new method is of that one's class.
        let in_class = if self.workspace.function.is_none() { under_their_class(&sources, code)? } else { None };
        let (named, code) = match &in_class {
            Some((path, code)) => (Some(path.clone()), code.as_str()),
            None => (named, code),
        };
        let mut rest = code.to_owned();
        let mut is_placed = false;
        for path in named.iter().chain(&self.workspace.path.clone()).filter(|path| self.editor.may_edit(path)) {
            let new = self.text(path).filter(|_| !is_placed).and_then(|text| merged(text, code, self.focus_in(path)));
            if let Some(new) = new {
                rest = remainder(code, &new);
                is_placed = true;
                self.write(path, new)?;
            }
        }
        for subject in subjects(code) {
            if !subjects(&rest).contains(&subject) {
                continue;
            }
            let sources = self.sources();
            let mut found = home(&sources, &rest, subject);
            if found.is_none() && subjects(code).len() == 1 {
                found = if !is_placed { home_of_nested(&sources, subject) } else { None };
            }
            let Some((path, text)) = found else { continue };
            let Some(new) = merged(text, &rest, None) else { continue };
            let path = path.to_owned();
            rest = remainder(&rest, &new);
            is_placed = true;
            self.write(&path, new)?;
        }
        if let Some(path) = self.home_of_new(named.as_deref(), &rest, is_placed) {
            let new = appended(self.text(&path).unwrap_or_default(), &rest);
            return self.write(&path, new);
        }
        match (name, &self.workspace.function) {
            _ if is_placed => Ok(()),
            (Some(name), _) if named.is_none() && self.editor.may_edit(name) => self.replace(name, "", code),
            (_, Some(function)) => Err(format!("the code does not define `{}`", owner_and_name(function).1).into()),
            (_, None) => {
                Err("no one place defines what the code does; name its file, and a method's class".to_owned().into())
            }
        }
    }
}
