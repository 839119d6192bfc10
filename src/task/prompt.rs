//! Renders what the model is shown for a task. Turning that into tokens is the model's job.

use super::{Task, TaskSet};
use crate::config::{Origins, Prompt};
use crate::error::Refusal;
use crate::template::Template;

pub enum PromptText {
    Raw(String),
    /// Roles and their messages.
    Chat(Vec<(&'static str, String)>),
}

pub enum Prompter {
    Raw(Box<Template>),
    Chat(Vec<(&'static str, Template)>),
}

impl Prompter {
    pub fn new(prompt: &Prompt, origins: &Origins, tasks: &TaskSet) -> Result<Self, Refusal> {
        let compile = |key: &str, source: &str| tasks.template(source, origins.site(format!("prompt.{key}")));
        match (&prompt.text, &prompt.system, &prompt.user) {
            (Some(text), None, None) => Ok(Self::Raw(compile("text", text)?.into())),
            (None, system, Some(user)) => {
                let messages = system.iter().map(|system| ("system", system)).chain([("user", user)]);
                Ok(Self::Chat(
                    messages.map(|(role, source)| Ok((role, compile(role, source)?))).collect::<Result<_, _>>()?,
                ))
            }
            (None, _, None) => Err(origins.refuse("prompt", "`prompt` needs `user`, or `text`")),
            (Some(_), ..) => Err(origins
                .refuse("prompt.text", "`prompt.text` cannot go with `prompt.system` or `prompt.user`")
                .help("`text` is the whole raw prompt; `unset` removes an inherited key")),
        }
    }

    /// Equal for tasks whose prompts differ in white space at most.
    pub fn hash(&self, task: &Task) -> Result<u64, Refusal> {
        let texts = match self.render(task)? {
            PromptText::Raw(text) => vec![text],
            PromptText::Chat(messages) => messages.into_iter().map(|(_, content)| content).collect(),
        };
        Ok(super::short_hash(&Vec::from_iter(texts.iter().flat_map(|text| text.split_whitespace())).join(" ")))
    }

    pub fn render(&self, task: &Task) -> Result<PromptText, Refusal> {
        let message = |(role, template): &(&'static str, Template)| Ok((*role, template.render(&task.scope())?));
        match self {
            Self::Raw(template) => template.render(&task.scope()).map(PromptText::Raw),
            Self::Chat(messages) => messages.iter().map(message).collect::<Result<_, _>>().map(PromptText::Chat),
        }
    }
}
