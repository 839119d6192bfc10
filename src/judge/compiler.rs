//! Compiles the templates that scoring uses, and later checks their names against the tasks.

use minijinja::value::Serde;
use minijinja::{Value, context};

use super::answer::Answer;
use super::outcome::Outcome;
use super::rubric::Terms;
use crate::config::Origins;
use crate::data::map_in_order;
use crate::error::Refusal;
use crate::task::TaskSet;
use crate::template::{Scope, Template, Tree};

/// The latest thing that a template can see.
#[derive(Clone, Copy)]
pub enum Sees {
    Task,
    Answer,
    Outcome,
    /// Each term's value, and the reward.
    Terms,
}

pub fn values(task: &Value, answer: &Answer, turn: usize, outcome: Option<&Outcome>) -> Value {
    match outcome {
        None => context! { task, answer => Serde(answer), turn },
        Some(outcome) => context! { task, answer => Serde(answer), outcome => outcome.to_value(), turn },
    }
}

pub fn with_terms(values: &Value, terms: &Terms, reward: Option<f64>) -> Value {
    context! { terms => Serde(terms), reward, ..values.clone() }
}

pub struct Compiler<'a> {
    pub origins: &'a Origins,
    pub compiled: Compiled,
    /// Under a condition, a template may use fields that only some tasks have.
    is_conditional: bool,
}

/// Each template, with whether it is conditional.
#[derive(Default)]
pub struct Compiled(Vec<(Template, Sees, bool)>);

impl<'a> Compiler<'a> {
    pub fn new(origins: &'a Origins) -> Self {
        Self { origins, compiled: Compiled::default(), is_conditional: false }
    }

    fn keep(&mut self, template: Template, sees: Sees) -> Template {
        self.compiled.0.push((template.clone(), sees, self.is_conditional));
        template
    }

    pub fn template(&mut self, key: &str, source: &str, sees: Sees) -> Result<Template, Refusal> {
        Ok(self.keep(Template::new(source, self.origins.site(key))?, sees))
    }

    pub fn optional(&mut self, key: &str, source: &Option<String>, sees: Sees) -> Result<Option<Template>, Refusal> {
        source.as_ref().map(|source| self.template(key, source, sees)).transpose()
    }

    pub fn expression(&mut self, key: &str, source: &str, sees: Sees) -> Result<Template, Refusal> {
        Ok(self.keep(Template::expression(source, self.origins.site(key))?, sees))
    }

    pub fn condition(&mut self, key: &str, source: &Option<String>, sees: Sees) -> Result<Option<Template>, Refusal> {
        source.as_ref().map(|source| self.expression(key, source, sees)).transpose()
    }

    /// Also says whether any of its templates uses the task.
    pub fn tree(&mut self, key: &str, table: &toml::Table, sees: Sees) -> Result<(Tree, bool), Refusal> {
        let first = self.compiled.0.len();
        let tree = Tree::new(table, &self.origins.site(key), &mut |key, source| self.template(key, source, sees))?;
        Ok((tree, self.compiled.0[first..].iter().any(|(template, ..)| template.uses("task"))))
    }

    /// Compiles templates that run only if `when` holds.
    pub fn under<T>(&mut self, when: &Option<Template>, compile: impl FnOnce(&mut Self) -> T) -> T {
        self.is_conditional = when.is_some();
        let compiled = compile(self);
        self.is_conditional = false;
        compiled
    }
}

impl Compiled {
    /// Refuses a name that nothing defines, and a field that some tasks lack, by trial on a made-up answer.
    pub fn check(&self, tasks: &TaskSet, answer: &Answer, outcome: &Outcome, terms: &Terms) -> Result<(), Refusal> {
        for (template, sees, is_conditional) in &self.0 {
            let values = |task: &Value| match sees {
                Sees::Task => context! { task },
                Sees::Answer => values(task, answer, 1, None),
                Sees::Outcome => values(task, answer, 1, Some(outcome)),
                Sees::Terms => with_terms(&values(task, answer, 1, Some(outcome)), terms, Some(0.0)),
            };
            template.check_names(&values(&tasks.known_fields))?;
            // One that does not look at the task does the same for all.
            let count = if template.uses("task") { tasks.tasks.len() } else { 1 };
            map_in_order(&tasks.tasks[..if *is_conditional { 0 } else { count }], |task| {
                template.try_out(&Scope { values: values(&task.fields), subject: &task.subject })
            })?;
        }
        Ok(())
    }
}
