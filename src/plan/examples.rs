//! Turns tasks into tokens, and shortens, refuses or skips those that are too long. No text is ever cut.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::{Purpose, Workbench};
use crate::base::chat::message::Text;
use crate::base::error::{Refusal, refusal};
use crate::base::value::Data;
use crate::config::{Loaded, Method, Overlong, Suite};
use crate::model::{Labelled, ModelConfig, Tokenizer};
use crate::tasks::{Prompter, Task};

/// A task in tokens.
#[derive(Clone)]
pub struct Example {
    pub task: Arc<Task>,
    /// The prompt before the chat template.
    pub messages: Arc<Text>,
    pub prompt: Arc<[u32]>,
    /// Whether `[sft]` trains on it.
    pub is_taught: bool,
    /// What that teaches. Otherwise empty.
    pub labelled: Arc<Labelled>,
}

/// Every task that the run uses and that fits.
pub fn tokenize(
    bench: &mut Workbench,
    purpose: Purpose,
    tokenizer: &Tokenizer,
    config: &ModelConfig,
) -> Result<Vec<Example>> {
    let experiment = &bench.loaded.experiment;
    let origins = &bench.loaded.origins;
    let prompter = bench.scorer.executor.prompter.as_ref().ok_or_else(|| {
        origins
            .refuse("prompt", "`prompt.user` is missing")
            .help("without it, the tasks need a column `prompt` or `messages`")
    })?;
    let shortened = experiment.prompt.as_ref().and_then(|prompt| prompt.shorten.as_deref());
    shortened.iter().try_for_each(|field| bench.tasks.check_field(field, "prompt.shorten", origins))?;
    let encoder = Encoder { bench, prompter, tokenizer, config, purpose, methods: experiment.methods() };
    let is_evaluated = |id: &String| bench.members.values().any(|members| members.contains(id));
    let used = bench.tasks.tasks.par_iter().filter(|task| encoder.is_trained(task) || is_evaluated(&task.id));
    let encoded: Vec<Result<Example>> = used.map(|task| encoder.fit(task, shortened)).collect();

    let mut examples = Vec::new();
    let mut skipped = Vec::new();
    let may_skip = experiment.prompt.as_ref().is_some_and(|prompt| prompt.overlong == Overlong::Skip);
    for example in encoded {
        let example = example?;
        match encoder.excess(&example) {
            None => examples.push(example),
            Some((_, problem)) if may_skip => skipped.push(problem),
            Some((key, problem)) => {
                return Err(origins
                    .refuse(&key, problem)
                    .help("change the limit, or set `prompt.overlong = \"skip\"` to leave such tasks out")
                    .into());
            }
        }
    }
    if let Some(first) = skipped.first() {
        if examples.is_empty() && purpose == Purpose::Generate {
            return Err(refusal(format!("no prompt fits the model; for one, {first}")).into());
        }
        bench.warnings.push(format!(
            "skipped {} of {} tasks as too long; for one, {first}",
            skipped.len(),
            skipped.len() + examples.len()
        ));
    }
    let warnings = surprises(bench, prompter, &examples)?;
    bench.warnings.extend(warnings);
    Ok(examples)
}

/// The examples' tasks with their lists whole. Empty without `prompt.shorten`.
pub fn unshortened(loaded: &Loaded, tasks: &[Arc<Task>], examples: &[Example]) -> Vec<Arc<Task>> {
    if loaded.experiment.prompt.as_ref().is_none_or(|prompt| prompt.shorten.is_none()) {
        return Vec::new();
    }
    let ids = HashSet::<&String>::from_iter(examples.iter().map(|example| &example.task.id));
    tasks.iter().filter(|task| ids.contains(&task.id)).cloned().collect()
}

/// A limit that is broken: its key, and the problem in words.
type Excess = (String, String);

struct Encoder<'a> {
    bench: &'a Workbench,
    prompter: &'a Prompter,
    tokenizer: &'a Tokenizer,
    config: &'a ModelConfig,
    purpose: Purpose,
    methods: Vec<Method>,
}

impl Encoder<'_> {
    fn is_trained(&self, task: &Task) -> bool {
        self.purpose == Purpose::Train && !task.held_out
    }

    /// With as many items of the field `shortened` as the limits allow, and at least one.
    fn fit(&self, task: &Arc<Task>, shortened: Option<&str>) -> Result<Example> {
        let fits = |example: &Example| self.long_prompt(example).is_none() && self.excess(example).is_none();
        let whole = self.encode(task.clone())?;
        let Some(field) = shortened else { return Ok(whole) };
        let items = match task.field(field) {
            Some(Data::List(items)) => items,
            None => Vec::new(),
            Some(_) => {
                let problem = format!("`prompt.shorten` names `{field}`, which is no list in {}", task.subject);
                return Err(self.bench.loaded.origins.refuse("prompt.shorten", problem).into());
            }
        };
        if items.len() < 2 || fits(&whole) {
            return Ok(whole);
        }
        let with_first = |count: usize| {
            let mut fields = task.data();
            fields.insert(field.to_owned(), Data::List(items[..count].to_vec()));
            self.encode(Arc::new(Task { fields: Data::Map(fields).to_value(), ..Task::clone(task) }))
        };
        let mut enough = 1;
        let mut too_many = items.len();
        while enough + 1 < too_many {
            let middle = enough.midpoint(too_many);
            if fits(&with_first(middle)?) {
                enough = middle;
            } else {
                too_many = middle;
            }
        }
        with_first(enough)
    }

    fn encode(&self, task: Arc<Task>) -> Result<Example> {
        let Self { bench, prompter, tokenizer, config, .. } = self;
        let of_task = |error: anyhow::Error| match error.downcast::<Refusal>() {
            Ok(problem) => anyhow::Error::from(problem.or_at(&task.subject)),
            Err(error) => error,
        };
        let messages = prompter.render(&task)?;
        let prompt = tokenizer.encode_prompt(&messages).map_err(of_task)?;
        if prompt.is_empty() {
            let problem = format!("the prompt of {} is empty", task.subject);
            return Err(bench.loaded.origins.refuse("prompt.text", problem).into());
        }
        let is_taught = self.is_trained(&task) && bench.taught.contains(&task.id);
        let labelled = if is_taught {
            label(&bench.loaded, prompter, tokenizer, &task, &prompt).map_err(of_task)?
        } else {
            Labelled::default()
        };
        let mut tokens = prompt.iter().chain(&labelled.prompt).chain(&labelled.completion);
        if let Some(token) = tokens.find(|&&token| token as usize >= config.vocab_size) {
            return Err(refusal(format!(
                "the tokenizer gives token {token} for {}, but the model has only {}",
                task.subject, config.vocab_size
            ))
            .into());
        }
        Ok(Example { task, messages: messages.into(), prompt: prompt.into(), is_taught, labelled: labelled.into() })
    }

    fn suites_of<'s>(&'s self, task: &'s Task) -> impl Iterator<Item = (&'s String, &'s Suite)> {
        let suites = self.bench.loaded.experiment.eval.suites.iter();
        suites.filter(|(name, _)| self.bench.members[*name].contains(&task.id))
    }

    /// The first `max_prompt_length` that the example breaks.
    fn long_prompt(&self, Example { task, prompt, .. }: &Example) -> Option<Excess> {
        let grpo = self.bench.loaded.experiment.grpo.as_ref();
        let usual = grpo.and_then(|grpo| Some(("grpo.max_prompt_length".to_owned(), grpo.max_prompt_length?)));
        let of_suites = self.suites_of(task).filter_map(|(name, suite)| match suite.max_prompt_length {
            Some(limit) => Some((format!("eval.suites.{name}.max_prompt_length"), limit)),
            None => usual.clone(),
        });
        let of_training = if self.is_trained(task) { usual.clone() } else { None };
        let (key, limit) = of_training.into_iter().chain(of_suites).find(|(_, limit)| prompt.len() > *limit)?;
        let problem = format!("the prompt of {} has {} tokens, and `{key}` is {limit}", task.subject, prompt.len());
        Some((key, problem))
    }

    /// The first limit that keeps the example from being used. A new task is answered as long as the model can take it.
    fn excess(&self, example: &Example) -> Option<Excess> {
        if let Some(excess) = self.long_prompt(example)
            && self.purpose != Purpose::Generate
        {
            return Some(excess);
        }
        let Example { task, prompt, labelled, .. } = example;
        let subject = &task.subject;
        let prompt = prompt.len();
        let taught = labelled.prompt.len() + labelled.completion.len();
        let sft = self.bench.loaded.experiment.sft.as_ref();
        if let Some(limit) = sft.and_then(|sft| sft.max_length).filter(|limit| taught > *limit) {
            let problem =
                format!("the prompt and completion of {subject} have {taught} tokens, and `sft.max_length` is {limit}");
            return Some(("sft.max_length".into(), problem));
        }
        let methods = if self.is_trained(task) { &self.methods[..] } else { &[] };
        let sampled = methods.iter().filter_map(|method| {
            Some((method.key("max_completion_length"), method.sampling()?.0.max_completion_length))
        });
        let suites = self.suites_of(task).filter_map(|(name, suite)| {
            Some((format!("eval.suites.{name}.max_completion_length"), suite.max_completion_length?))
        });
        let context = self.config.max_position_embeddings;
        let (key, length) = sampled
            .chain(suites)
            .chain([("sft.completion".to_owned(), taught.saturating_sub(prompt))])
            .find(|(_, length)| prompt + length > context)?;
        let adder = if self.purpose == Purpose::Generate { "its answer".into() } else { format!("`{key}`") };
        let problem = format!(
            "the prompt of {subject} has {prompt} tokens and {adder} adds {length}, but the model takes {context} in all"
        );
        Some((key, problem))
    }
}

/// What SFT trains on. Empty without it.
fn label(loaded: &Loaded, prompter: &Prompter, tokenizer: &Tokenizer, task: &Task, prompt: &[u32]) -> Result<Labelled> {
    let Some(sft) = &loaded.experiment.sft else { return Ok(Labelled::default()) };
    let whole = prompter.with_completion(task, |text| tokenizer.escape_text(text))?;
    let left_out = sft.completion_only_loss.unwrap_or(sft.completion.is_some()).then_some(prompt);
    tokenizer.label(&whole, left_out, sft.assistant_only_loss)
}

/// Warnings of what the chat template or the prompt does that the user may not expect.
fn surprises(bench: &Workbench, prompter: &Prompter, examples: &[Example]) -> Result<Vec<String>> {
    let experiment = &bench.loaded.experiment;
    let mut warnings = Vec::new();
    if let Some(example) = examples.iter().find(|example| example.labelled.lost_thinking) {
        warnings.push(format!(
            "the model's chat template drops the thinking from replies, such as that of {}; \
             `sft.assistant_only_loss = true` keeps it",
            example.task.subject
        ));
    }
    let learns_reply = experiment.sft.as_ref().is_some_and(|sft| sft.completion.is_none());
    if !learns_reply
        && let Some(Example { task, .. }) = examples.first()
        && prompter.holds_reply(task)?
    {
        warnings.push(format!(
            "the messages of {} end with the assistant's reply, which the model is not shown",
            task.subject
        ));
    }
    Ok(warnings)
}
