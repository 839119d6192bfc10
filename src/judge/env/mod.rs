//! The environments: what executes an answer. A wrong answer is an [`Outcome`], and anything else is an error.

mod grader;
mod python_tests;
mod remote;

use std::path::{Component, Path};

use anyhow::Result;
use serde::Serialize;

use self::grader::Grader;
use self::python_tests::PythonTests;
use self::remote::Remote;
use super::Attempt;
use super::answer::Answer;
use super::compiler::{Compiler, Sees};
use super::outcome::Outcome;
use crate::config::{self, Environment, Program};
use crate::data::{Data, Fields, excerpt, fields_of};
use crate::error::{Interrupted, Outage, Refusal};
use crate::services::Services;
use crate::task::Task;
use crate::template::{Scope, Template};

pub struct Env {
    kind: Kind,
    when: Option<Template>,
    /// The share of episodes that may go unscored.
    pub max_error_rate: f64,
}

enum Kind {
    None,
    PythonTests(Box<PythonTests>),
    Grader(Box<Grader>),
    Command(Program),
    Remote(Box<Remote>),
}

/// All that an environment is given for one turn.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub attempt: &'a Attempt<'a>,
    pub answer: &'a Answer,
    pub scope: &'a Scope<'a>,
    pub services: &'a Services,
}

/// With the action that a server was sent, which a later turn may have to send again.
pub type Executed = (Outcome, Option<Fields>);

impl Env {
    pub fn new(env: &Environment, compiler: &mut Compiler) -> Result<Self, Refusal> {
        let (when, errors) = match env {
            Environment::None => (&None, None),
            Environment::PythonTests { candidate, .. } => (&candidate.when, None),
            Environment::Grader { candidate, errors, .. } => (&candidate.when, Some(errors)),
            Environment::Command { when, errors, .. } | Environment::Openenv { when, errors, .. } => {
                (when, Some(errors))
            }
        };
        let when = compiler.condition("env.when", when, Sees::Answer)?;
        let kind = compiler.under(&when, |compiler| {
            Ok::<_, Refusal>(match env {
                Environment::None => Kind::None,
                Environment::PythonTests { tests, candidate } => {
                    Kind::PythonTests(PythonTests::new(tests, Candidate::new(candidate, compiler)?, compiler)?.into())
                }
                Environment::Grader { grader, candidate, .. } => {
                    Kind::Grader(Grader::new(grader, Candidate::new(candidate, compiler)?, compiler.origins)?.into())
                }
                Environment::Command { program, .. } => Kind::Command(program.clone()),
                Environment::Openenv { remote, .. } => Kind::Remote(Remote::new(remote, compiler)?.into()),
            })
        })?;
        Ok(Self { kind, when, max_error_rate: errors.map_or(0.0, |errors| errors.max_error_rate) })
    }

    /// The outcome when nothing ran.
    pub fn blank(&self) -> Outcome {
        match &self.kind {
            Kind::None => Outcome::default(),
            Kind::PythonTests(tests) => tests.blank(),
            Kind::Grader(_) | Kind::Command(_) => grader::blank(),
            Kind::Remote(_) => remote::blank(),
        }
    }

    /// Whether outcomes can have this field.
    pub fn offers(&self, field: &str) -> bool {
        matches!(self.kind, Kind::Grader(_) | Kind::Command(_)) || self.blank().fields.contains_key(field)
    }

    /// Whether the model's code runs in our sandbox.
    pub fn is_sandboxed(&self) -> bool {
        matches!(self.kind, Kind::PythonTests(_) | Kind::Grader(_))
    }

    /// How many answers to execute at once, if that is not the number of cores.
    pub fn concurrency(&self) -> Option<usize> {
        if let Kind::Remote(remote) = &self.kind { Some(remote.concurrency()) } else { None }
    }

    /// Refuses a task that the environment cannot use.
    pub fn check(&self, task: &Task) -> Result<(), Refusal> {
        match &self.kind {
            Kind::PythonTests(tests) => tests.check(task),
            Kind::Grader(grader) => grader.candidate.files(task).map(drop),
            Kind::None | Kind::Command(_) | Kind::Remote(_) => Ok(()),
        }
    }

    pub fn start(&self, services: &Services) -> Result<()> {
        match &self.kind {
            Kind::None | Kind::Command(_) => Ok(()),
            Kind::PythonTests(_) | Kind::Grader(_) => services.sandbox().map(drop),
            Kind::Remote(remote) => remote.start(services),
        }
    }

    pub fn execute(&self, turn: Turn) -> Result<Executed> {
        if self.when.as_ref().map_or(Ok(true), |when| when.holds(turn.scope))? {
            self.execute_anyway(turn)
        } else {
            Ok((self.blank(), None))
        }
    }

    /// Whatever `env.when` says.
    pub fn execute_anyway(&self, turn: Turn) -> Result<Executed> {
        let outcome = match &self.kind {
            Kind::None => Outcome::default(),
            Kind::PythonTests(tests) => tests.run(turn)?,
            Kind::Grader(grader) => grader.run(turn)?,
            Kind::Command(program) => run_command(program, turn)?,
            Kind::Remote(remote) => return remote.run(turn),
        };
        Ok((outcome, None))
    }
}

/// The outcome is the last line that the program prints, or all of its output.
fn run_command(program: &Program, Turn { attempt, answer, .. }: Turn) -> Result<Outcome> {
    #[derive(Serialize)]
    struct Input<'a> {
        task: Fields,
        answer: &'a Answer,
        turn: usize,
    }
    let input = serde_json::to_string(&Input { task: attempt.task.data(), answer, turn: attempt.turn })?;
    let printed = crate::process::run(program, Some(input)).map_err(|error| match error.is::<Interrupted>() {
        true => error,
        false => Outage(format!("`env.command` failed: {error:#}")).into(),
    })?;
    match Data::parse(&printed).or_else(|_| Data::parse(printed.trim_end().lines().last().unwrap_or_default())) {
        Ok(Data::Map(fields)) => Ok(grader::graded(fields)),
        _ => Err(Outage(format!("`env.command` printed no JSON object, but {:?}", excerpt(&printed, 200))).into()),
    }
}

/// The model's code, and the files that come with it.
pub struct Candidate {
    code: Template,
    files: Option<Template>,
}

impl Candidate {
    fn new(
        config::Candidate { code, files, .. }: &config::Candidate,
        compiler: &mut Compiler,
    ) -> Result<Self, Refusal> {
        Ok(Self {
            code: compiler.template("env.code", code, Sees::Answer)?,
            files: compiler.optional("env.files", files, Sees::Task)?,
        })
    }

    fn files(&self, task: &Task) -> Result<Vec<(String, String)>, Refusal> {
        let (Some(template), scope) = (&self.files, task.scope()) else { return Ok(Vec::new()) };
        let files: indexmap::IndexMap<String, String> = (template.data(&scope)?.decode())
            .map_err(|error| template.refuse(&scope, format!("it must map paths to texts: {error}")))?;
        let leaves = |name: &&String| {
            name.is_empty() || Path::new(name).components().any(|part| !matches!(part, Component::Normal(_)))
        };
        match files.keys().find(leaves) {
            Some(name) => {
                Err(template.refuse(&scope, format!("the path {name:?} must be relative, with no `.` or `..`")))
            }
            None => Ok(files.into_iter().collect()),
        }
    }
}

fn outcome_of(fields: &impl Serialize, solved: bool) -> Outcome {
    Outcome { fields: fields_of(fields), solved, is_blank: false }
}
