//! The tools that work on an episode's workspace. They see the project as the episode has it, and nothing else.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::base::excerpt::excerpt;
use crate::base::value::{Data, Fields};
use crate::config::{BuiltinTool, name_of};
use crate::execution::codebase::Edit;
use crate::scoring::env::{Opened, Report};

const MOST_LINES_READ: usize = 80;
const MOST_MATCHES: usize = 20;
const MAX_MATCH_CHARS: usize = 160;

pub fn schema(tool: BuiltinTool) -> Data {
    let text = |description: &str| json!({"type": "string", "description": description});
    let path = text("The file's path in the project.");
    let (description, properties, required) = match tool {
        BuiltinTool::Read => {
            let line = json!({"type": "integer", "description": "The first line to show. The default is 1."});
            ("Show lines of a file.", json!({"path": path, "line": line}), json!(["path"]))
        }
        BuiltinTool::Search => {
            ("List the lines that contain a text.", json!({"text": text("The exact text.")}), json!(["text"]))
        }
        BuiltinTool::Edit => (
            "Replace a text that occurs once in a file.",
            json!({"path": path, "old": text("The text to replace."), "new": text("What takes its place.")}),
            json!(["path", "old", "new"]),
        ),
        BuiltinTool::RunTests => ("Run the tests that the bug and the edits affect.", json!({}), json!([])),
    };
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let function = json!({"name": name_of(&tool), "description": description, "parameters": parameters});
    Data::of(&json!({"type": "function", "function": function})).expect("plain data")
}

#[derive(Deserialize)]
#[serde(tag = "tool", rename_all = "snake_case")]
enum Request {
    Read { path: String, line: Option<usize> },
    Search { text: String },
    Edit { path: String, old: String, new: String },
    RunTests,
}

/// The inner error is the model's.
pub fn call(tool: BuiltinTool, mut arguments: Fields, opened: &mut Opened) -> Result<Result<String, String>> {
    arguments.insert("tool".into(), Data::Text(name_of(&tool)));
    Ok(match serde_json::from_value(serde_json::to_value(arguments)?) {
        Err(error) => Err(error.to_string()),
        Ok(Request::Read { path, line }) => read(opened, path.trim_start_matches("./"), line.unwrap_or(1).max(1)),
        Ok(Request::Search { text }) => Ok(search(opened, &text)),
        Ok(Request::Edit { path, old, new }) => {
            match opened.apply(&[Edit::Replace { path: path.clone(), search: old, replace: new }]) {
                Ok(passed_over) if passed_over.files.is_empty() => Ok(format!("Edited {path}.")),
                Ok(_) => Err(format!("nothing was changed: {path} is not Python source of the project")),
                Err(error) => Err(error),
            }
        }
        Ok(Request::RunTests) => {
            let Report { passed, total, feedback, traceback, .. } = opened.judge()?;
            Ok(format!("{passed} of {total} tests pass.\n{feedback}\n{traceback}").trim_end().to_owned())
        }
    })
}

fn read(opened: &Opened, path: &str, first: usize) -> Result<String, String> {
    let text = opened.workspace.text(opened.codebase(), path).ok_or_else(|| format!("there is no text file {path}"))?;
    let lines = Vec::from_iter(text.lines().skip(first - 1).take(MOST_LINES_READ));
    let count = text.lines().count();
    match lines.len() {
        0 => Err(format!("{path} has {count} lines")),
        shown => Ok(format!("{path}, lines {first} to {} of {count}:\n{}", first + shown - 1, lines.join("\n"))),
    }
}

/// Matches in the source come first.
fn search(opened @ Opened { workspace, .. }: &Opened, wanted: &str) -> String {
    let codebase = opened.codebase();
    let mut paths = Vec::from_iter(workspace.paths(codebase));
    paths.sort_by_key(|path| !codebase.layout.is_source(path));
    let lines = paths.into_iter().flat_map(|path| {
        (1..).zip(workspace.text(codebase, path).unwrap_or_default().lines()).map(move |line| (path, line))
    });
    let mut found = lines.filter(|(_, (_, line)): &(_, (usize, &str))| line.contains(wanted));
    let shown = found.by_ref().take(MOST_MATCHES);
    let mut shown = Vec::from_iter(
        shown.map(|(path, (number, line))| format!("{path}:{number}:{}", excerpt(line, MAX_MATCH_CHARS))),
    );
    match found.count() {
        0 if shown.is_empty() => shown.push("No line contains it.".into()),
        0 => {}
        more => shown.push(format!("And {more} more.")),
    }
    shown.join("\n")
}
