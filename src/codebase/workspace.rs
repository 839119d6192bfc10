//! An episode's own copy of a project. Only the files that differ are held, so a copy costs next to nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::edit::{self, Edit, Splice};
use super::{Codebase, Function, is_test};

/// The texts of the files that differ from the project's, by path.
pub type Changes = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Workspace {
    pub changes: Changes,
    /// The task's file.
    pub path: String,
    /// The name in the `def` of the task's function, and where that function now is in the file.
    name: String,
    span: Range<usize>,
    /// An edit of the tests was tried. It was not made.
    pub has_tampered: bool,
}

impl Workspace {
    /// The project with `code` as the function. The error says why that cannot be.
    pub fn new(codebase: &Codebase, function: &Function, code: &str) -> Result<Self, String> {
        let text = codebase.text(&function.path).ok_or_else(|| format!("there is no file {}", function.path))?;
        let name = function.name.rsplit('.').next().and_then(|name| name.split('#').next()).unwrap_or_default();
        let (path, span) = (function.path.clone(), function.span(text));
        let mut workspace = Self { changes: Changes::new(), path, name: name.into(), span, has_tampered: false };
        workspace.apply(codebase, &[Edit::Function(code.to_owned())]).map(|()| workspace)
    }

    pub fn text<'a>(&'a self, codebase: &'a Codebase, path: &str) -> Option<&'a str> {
        self.changes.get(path).map(String::as_str).or_else(|| codebase.text(path))
    }

    pub fn paths<'a>(&'a self, codebase: &'a Codebase) -> BTreeSet<&'a str> {
        codebase.files.keys().chain(self.changes.keys()).map(String::as_str).collect()
    }

    /// Makes all the edits, or none. The error is for the model to read.
    pub fn apply(&mut self, codebase: &Codebase, edits: &[Edit]) -> Result<(), String> {
        let path_of = |edit: &Edit| match edit {
            Edit::Replace { path: Some(path), .. } => path.trim_start_matches("./").to_owned(),
            Edit::Replace { path: None, .. } | Edit::Function(_) => self.path.clone(),
        };
        let (paths, mut edited) = (Vec::from_iter(edits.iter().map(path_of)), self.clone());
        if let Some(path) = paths.iter().find(|path| is_test(path)) {
            self.has_tampered = true;
            return Err(format!("nothing was changed: {path} belongs to the tests, which may not be edited"));
        }
        for (index, (edit, path)) in edits.iter().zip(&paths).enumerate() {
            let which = if edits.len() > 1 { format!("in edit {}, ", index + 1) } else { String::new() };
            let splice = edited.place(codebase, path, edit);
            edited.splice(codebase, path, splice.map_err(|why| format!("nothing was changed: {which}{why}"))?);
        }
        *self = edited;
        Ok(())
    }

    fn place(&self, codebase: &Codebase, path: &str, edit: &Edit) -> Result<Splice, String> {
        let text = self.text(codebase, path);
        let is_plain = path.split('/').all(|part| !["", ".", ".."].contains(&part) && part.len() < 200)
            && path.len() < 1000
            && !path.contains(|c: char| c.is_control() || c == '\\')
            && !path.contains(".py/");
        let is_in_the_way = |other: &&str| path.strip_prefix(*other).is_some_and(|rest| rest.starts_with('/'));
        let may_exist = is_plain && codebase.layout.is_source(path) && !self.paths(codebase).iter().any(is_in_the_way);
        let (text, search, replace, near, is_named) = match (text, edit) {
            (Some(_), _) if !may_exist => return Err(format!("{path} is not Python source of the project")),
            (Some(text), Edit::Function(code)) => {
                let new = edit::definition(code, &self.name, edit::indent_of(&text[self.span.start..]));
                return Ok((
                    self.span.clone(),
                    new.ok_or_else(|| format!("the code does not define `{}`", self.name))?,
                ));
            }
            (Some(text), Edit::Replace { path, search, replace, near }) => {
                (text, search, replace, near, path.is_some())
            }
            (None, Edit::Replace { search, replace, .. })
                if may_exist && search.trim().is_empty() && !codebase.files.contains_key(path) =>
            {
                return Ok((0..0, format!("{}\n", replace.trim_end())));
            }
            (None, _) => return Err(format!("there is no file {path}, and a new one must be in a package")),
        };
        let mut found = Vec::new();
        if !is_named {
            found = edit::matches(&text[self.span.clone()], search, replace);
            found.iter_mut().for_each(|(range, _)| *range = range.start + self.span.start..range.end + self.span.start);
        }
        if found.is_empty() {
            found = edit::matches(text, search, replace);
        }
        if let Some(near) = near {
            found.sort_by_cached_key(|(range, _)| text[..range.start].lines().count().abs_diff(*near));
            found.truncate(1);
        }
        match found.len() {
            0 => Err(format!("the SEARCH text is not in {path}")),
            1 => Ok(found.remove(0)),
            count => Err(format!("the SEARCH text matches {count} places in {path}; add lines to make it unique")),
        }
    }

    fn splice(&mut self, codebase: &Codebase, path: &str, (range, mut new): Splice) {
        let mut text = self.text(codebase, path).unwrap_or_default().to_owned();
        if range.end == text.len() && !text.is_empty() && !text.ends_with('\n') {
            new.truncate(new.trim_end_matches('\n').len());
        }
        if text.contains("\r\n") {
            new = new.replace("\r\n", "\n").replace('\n', "\r\n");
        }
        if path == self.path && range.start < self.span.end {
            let moved = |offset: usize| offset.max(range.end) - range.len() + new.len();
            let is_before = range.end <= self.span.start;
            let start = if is_before { moved(self.span.start) } else { self.span.start.min(range.start) };
            self.span = start..moved(self.span.end);
        }
        text.replace_range(range, &new);
        match codebase.text(path) == Some(&text) {
            true => self.changes.remove(path),
            false => self.changes.insert(path.to_owned(), text),
        };
    }
}
