//! Finds what each task has that would give its problem away in another: its prompt and its answers.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::chat::message::{Message, Role, Text};
use crate::config::{Loaded, Term};
use crate::data::{Data, map_in_order};
use crate::env::Executor;
use crate::error::Refusal;
use crate::task::{Answers, Fingerprint, Likeness, PromptHashes, Task, TaskSet};
use crate::template::Template;

/// Where public data sets keep a solution. They count if the experiment names no reference.
const SOLUTION_FIELDS: [&str; 9] = [
    "solution",
    "canonical_solution",
    "ground_truth",
    "oracle_code",
    "correct_code",
    "reference_code",
    "reference_solution",
    "solutions",
    "code",
];
/// Where they keep a reply. They count if the experiment reads none.
const REPLY_FIELDS: [&str; 6] = ["completion", "response", "output", "answer", "messages", "conversations"];
/// Prose that more tasks have is a stock phrase.
const MOST_WITH_ONE_TEXT: usize = 10;
/// A function that more programs have is a common helper.
const MOST_WITH_ONE_PART: usize = 3;

/// The texts of the first of these fields that has any. Of messages, those are the assistant's.
fn texts(task: &Task, names: &[&str]) -> Vec<String> {
    let texts = |name: &&str| match task.field(name) {
        Some(value) if Message::is_list(&value) || value.as_text().is_some_and(Message::is_written_list) => {
            let messages = Message::list(value).into_iter().flatten();
            messages.filter(|message| message.role == Role::Assistant).filter_map(|message| message.content).collect()
        }
        Some(Data::Text(text)) if text.starts_with("[\"") => serde_json::from_str(&text).unwrap_or_else(|_| vec![text]),
        Some(Data::Text(text)) => vec![text],
        Some(Data::List(items)) => items.iter().filter_map(Data::as_text).map(str::to_owned).collect(),
        _ => Vec::new(),
    };
    names.iter().map(texts).find(|texts| !texts.is_empty()).unwrap_or_default()
}

/// Where an experiment's tasks have their answers.
struct Finder<'a> {
    executor: &'a Executor,
    /// The references of the `similarity` terms that read nothing but the task.
    compared: Vec<Template>,
    solution_fields: Vec<&'a str>,
    reply_fields: Vec<&'a str>,
    /// SFT learns raw text that holds both a question and its answer.
    is_raw_taught: bool,
}

impl<'a> Finder<'a> {
    fn new(tasks: &TaskSet, loaded: &Loaded, executor: &'a Executor) -> Self {
        let compile = |(name, term): (&String, &Term)| {
            let Term::Similarity { reference, .. } = term else { return None };
            tasks.template(reference, loaded.origins.site(format!("reward.terms.{name}.reference"))).ok()
        };
        Self {
            executor,
            compared: loaded.experiment.reward.terms.iter().filter_map(compile).collect(),
            solution_fields: SOLUTION_FIELDS.into_iter().filter(|name| tasks.has_field(name)).collect(),
            reply_fields: REPLY_FIELDS.into_iter().filter(|name| tasks.has_field(name)).collect(),
            is_raw_taught: loaded.experiment.sft.as_ref().is_some_and(|sft| sft.completion.is_none()),
        }
    }

    fn answers(&self, task: &Task) -> Result<Answers, Refusal> {
        let Self { executor, .. } = self;
        let mut answers = Answers::default();
        for code in executor.reference(task)?.map_or_else(|| texts(task, &self.solution_fields), |code| vec![code]) {
            answers.add(&code, executor.env.is_sandboxed());
            // A body continues the `prompt` field, as in HumanEval.
            if code.trim_start_matches(['\r', '\n']).starts_with([' ', '\t'])
                && let Some(Data::Text(start)) = task.field("prompt")
            {
                answers.add(&(start + &code), false);
            }
        }
        let prompter = executor.prompter.as_ref();
        // A held-out task needs no SFT target. That of a training task is checked once the sides are settled.
        let mut replies = prompter.and_then(|prompter| prompter.replies(task).ok()).unwrap_or_default();
        if replies.is_empty() {
            replies = texts(task, &self.reply_fields);
        }
        // A term need not apply to every task.
        let compared = self.compared.iter().filter_map(|template| template.render(&task.scope()).ok());
        replies.into_iter().chain(compared).for_each(|text| answers.add(&text, false));
        if let Some(prompter) = prompter.filter(|prompter| self.is_raw_taught && !prompter.is_chat())
            && let Text::Raw(text) = prompter.render(task)?
        {
            answers.add_transcript(&text);
        }
        answers.dedup();
        Ok(answers)
    }
}

fn count<T: Eq + std::hash::Hash>(items: impl IntoIterator<Item = T>) -> HashMap<T, usize> {
    let mut counts = HashMap::new();
    items.into_iter().for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

/// Each prompt of one source without its system message, unless it is that message which states the problem.
fn questions(prompts: &[Option<PromptHashes>]) -> Vec<Option<u64>> {
    let systems = HashSet::<u64>::from_iter(prompts.iter().flatten().map(|prompt| prompt.system));
    let questions = count(prompts.iter().flatten().map(|prompt| prompt.question));
    let is_telling = |prompt: &PromptHashes| {
        let is_rare = questions.len() > 1 && questions[&prompt.question] <= MOST_WITH_ONE_TEXT;
        systems.len() <= questions.len() || is_rare && prompt.is_mostly_question
    };
    prompts.iter().map(|prompt| prompt.filter(is_telling).map(|prompt| prompt.question)).collect()
}

/// Gives each task its [`Likeness`].
pub fn describe(tasks: &mut TaskSet, loaded: &Loaded, executor: &Executor) -> Result<(), Refusal> {
    let finder = Finder::new(tasks, loaded, executor);
    let found = map_in_order(&tasks.tasks, |task| {
        let prompt = executor.prompter.as_ref().map(|prompter| prompter.hashes(task)).transpose()?;
        Ok::<_, Refusal>((prompt, finder.answers(task)?))
    })?;
    let (prompts, answers): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    let mut asked = Vec::new();
    for source in tasks.tasks.chunk_by(|one, other| one.source == other.source) {
        asked.extend(questions(&prompts[asked.len()..][..source.len()]));
    }
    let wholes = || answers.iter().flat_map(|answers| &answers.wholes);
    let prose = count(wholes().copied().filter(|answer| matches!(answer, Fingerprint::Prose(_))));
    let total = answers.len();
    let is_stock = |count: &usize| *count > MOST_WITH_ONE_TEXT || *count == total && total > 1;
    let joins = |answer: &&Fingerprint| !prose.get(answer).is_some_and(is_stock);
    let joining = HashSet::<u64>::from_iter(wholes().filter(joins).map(|answer| answer.hash()));
    let holders = answers.iter().flat_map(|answers| answers.parts.iter().map(|part| (*part, answers.wholes.last())));
    let programs = count(HashSet::<_>::from_iter(holders).into_iter().map(|(part, _)| part));
    for (index, Answers { wholes, mut parts }) in answers.into_iter().enumerate() {
        parts.retain(|part| programs[part] <= MOST_WITH_ONE_PART);
        let held = parts.iter().copied().filter(|part| joining.contains(part));
        let answers = wholes.iter().filter(joins).map(|answer| answer.hash()).chain(held).collect();
        let prompt = prompts[index].map(|prompt| prompt.whole);
        let question = asked[index].filter(|question| Some(*question) != prompt);
        Arc::make_mut(&mut tasks.tasks[index]).likeness = Likeness { prompt, question, answers, parts };
    }
    Ok(())
}
