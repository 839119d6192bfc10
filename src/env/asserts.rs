//! `env.asserts`: test source, which runs in the answer's process.

use anyhow::Result;

use super::cases::{function_name, is_identifier};
use crate::data::Data;
use crate::error::{BrokenTask, Refusal};
use crate::sandbox::{Execution, Sandbox, Submission, Suite, Unusable};
use crate::task::Task;
use crate::template::Template;

pub struct Asserts {
    pub source: Template,
    pub module: Option<Template>,
    pub function: Option<Template>,
}

impl Asserts {
    pub fn check(&self, task: &Task) -> Result<(), Refusal> {
        self.source(task).and_then(|_| self.module(task)).and_then(|_| self.function(task)).map(drop)
    }

    pub fn run(&self, sandbox: &Sandbox, task: &Task, submission: Submission) -> Result<Execution> {
        let (source, module, function) = (self.source(task)?, self.module(task)?, self.function(task)?);
        let refuse = |problem: String| self.source.refuse(&task.scope(), problem);
        match sandbox.test(submission, Suite { source: &source, module: &module, function: function.as_deref() })? {
            Ok(execution) => Ok(execution),
            Err(Unusable::Broken(problem)) => Err(BrokenTask(refuse(problem)).into()),
            Err(Unusable::NeedsPytest(reason)) => Err(refuse(format!(
                "it {reason}, and pytest is not installed in version 7 or newer"
            ))
            .help("add `sandbox.requirements = [\"pytest>=7\"]`, or run `python3 -m pip install --upgrade pytest`")
            .into()),
        }
    }

    /// One text, or a list of lines.
    fn source(&self, task: &Task) -> Result<String, Refusal> {
        let source = match self.source.data(&task.scope())? {
            Data::Text(source) => Some(source),
            lines => lines.decode::<Vec<String>>().ok().map(|lines| lines.join("\n")),
        };
        let source = source.filter(|source| !source.trim().is_empty());
        let source = source.ok_or_else(|| self.source.refuse(&task.scope(), "it must be Python source"))?;
        Ok(source.trim_start_matches('\u{feff}').to_owned())
    }

    fn module(&self, task: &Task) -> Result<String, Refusal> {
        let Some(template) = &self.module else { return Ok("solution".into()) };
        let written = template.render(&task.scope())?;
        let name = written.trim().trim_end_matches(".py").trim_end_matches("/__init__").replace('/', ".");
        match name.split('.').all(is_identifier) {
            true => Ok(name),
            false => Err(template.refuse(&task.scope(), format!("{written:?} is not the name of a module"))),
        }
    }

    fn function(&self, task: &Task) -> Result<Option<String>, Refusal> {
        self.function.as_ref().map(|function| function_name(function, task)).transpose()
    }
}
