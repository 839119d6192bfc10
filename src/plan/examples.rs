//! Turns tasks into tokens, and refuses or skips those that are too long. Nothing is ever cut.

use anyhow::Result;
use rayon::prelude::*;

use super::{Checked, Purpose};
use crate::config::{Loaded, Method, Overlong};
use crate::error::{Refusal, refusal};
use crate::model::{Labelled, ModelConfig, Tokenizer};
use crate::rollout::Example;
use crate::task::{Part, Prompter, Task};

/// Every task that the run uses and that fits.
pub fn tokenize(
    checked: &mut Checked,
    purpose: Purpose,
    tokenizer: &Tokenizer,
    config: &ModelConfig,
) -> Result<Vec<Example>> {
    let (experiment, origins) = (&checked.loaded.experiment, &checked.loaded.origins);
    let prompter = checked.scorer.executor.prompter.as_ref().ok_or_else(|| {
        origins
            .refuse("prompt", "`prompt.user` is missing")
            .help("without it, the tasks need a column `prompt` or `messages`")
    })?;
    let is_evaluated = |id: &String| checked.members.values().any(|members| members.contains(id));
    let is_trained = |held_out: bool| purpose == Purpose::Train && !held_out;
    let used = checked.tasks.tasks.par_iter().filter(|task| is_trained(task.held_out) || is_evaluated(&task.id));
    let encoded: Vec<Result<Example>> = used
        .map(|task| {
            let of_task = |error: anyhow::Error| match error.downcast::<Refusal>() {
                Ok(problem) => anyhow::Error::from(problem.or_at(&task.subject)),
                Err(error) => error,
            };
            let prompt = tokenizer.encode_prompt(&prompter.render(task)?).map_err(of_task)?;
            if prompt.is_empty() {
                return Err(origins.refuse("prompt.text", format!("the prompt of {} is empty", task.subject)).into());
            }
            let labelled = match is_trained(task.held_out) {
                true => label(&checked.loaded, prompter, tokenizer, task, &prompt).map_err(of_task)?,
                false => Labelled::default(),
            };
            if let Some(token) = prompt
                .iter()
                .chain(&labelled.prompt)
                .chain(&labelled.completion)
                .find(|&&token| token as usize >= config.vocab_size)
            {
                return Err(refusal(format!(
                    "the tokenizer gives token {token} for {}, but the model has only {}",
                    task.subject, config.vocab_size
                ))
                .into());
            }
            Ok(Example { task: task.clone(), prompt: prompt.into(), labelled: labelled.into() })
        })
        .collect();

    let (mut examples, mut skipped, methods) = (Vec::new(), Vec::new(), experiment.methods());
    let may_skip = experiment.prompt.as_ref().is_some_and(|prompt| prompt.overlong == Overlong::Skip);
    for example in encoded {
        let example = example?;
        match excess(&example, checked, &methods, is_trained(example.task.held_out), config.max_position_embeddings) {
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
        checked.warnings.push(format!(
            "skipped {} of {} tasks as too long; for one, {first}",
            skipped.len(),
            skipped.len() + examples.len()
        ));
    }
    let warnings = surprises(checked, prompter, tokenizer, &examples)?;
    checked.warnings.extend(warnings);
    Ok(examples)
}

/// What SFT trains on. Empty without it.
fn label(loaded: &Loaded, prompter: &Prompter, tokenizer: &Tokenizer, task: &Task, prompt: &[u32]) -> Result<Labelled> {
    let Some(sft) = &loaded.experiment.sft else { return Ok(Labelled::default()) };
    if let (true, Some(Part::Text(reply))) = (loaded.is_first_release, prompter.completion(task)?) {
        return tokenizer.label_apart(prompt, &reply, prompter.is_chat());
    }
    let whole = prompter.with_completion(task, |text| tokenizer.escape_text(text))?;
    let left_out = sft.completion_only_loss.unwrap_or(sft.completion.is_some()).then_some(prompt);
    tokenizer.label(&whole, left_out, sft.assistant_only_loss)
}

/// Warnings of what the chat template or the prompt does that the user may not expect.
fn surprises(
    checked: &Checked,
    prompter: &Prompter,
    tokenizer: &Tokenizer,
    examples: &[Example],
) -> Result<Vec<String>> {
    let experiment = &checked.loaded.experiment;
    let kwargs = experiment.prompt.iter().flat_map(|prompt| prompt.chat_template_kwargs.keys());
    let unread = kwargs.filter(|name| !tokenizer.template_reads(name));
    let mut warnings = Vec::from_iter(unread.map(|name| format!("the model's chat template does not read `{name}`")));
    if let Some(example) = examples.iter().find(|example| example.labelled.lost_thinking) {
        warnings.push(format!(
            "the model's chat template drops the thinking from replies, such as that of {}; \
             `sft.assistant_only_loss = true` keeps it",
            example.task.subject
        ));
    }
    let learns_reply = experiment.sft.as_ref().is_some_and(|sft| sft.completion.is_none());
    if let Some(Example { task, .. }) = examples.first().filter(|_| !learns_reply)
        && prompter.holds_reply(task)?
    {
        warnings.push(format!(
            "the messages of {} end with the assistant's reply, which the model is not shown",
            task.subject
        ));
    }
    Ok(warnings)
}

/// The first limit that the example breaks: its key, and the problem in words.
fn excess(
    example: &Example,
    checked: &Checked,
    methods: &[Method],
    is_trained: bool,
    context: usize,
) -> Option<(String, String)> {
    let experiment = &checked.loaded.experiment;
    let (prompt, subject) = (example.prompt.len(), &example.task.subject);
    let taught = example.labelled.prompt.len() + example.labelled.completion.len();
    if let Some(limit) =
        experiment.grpo.as_ref().and_then(|grpo| grpo.max_prompt_length).filter(|limit| prompt > *limit)
    {
        let problem = format!("the prompt of {subject} has {prompt} tokens, and `grpo.max_prompt_length` is {limit}");
        return Some(("grpo.max_prompt_length".into(), problem));
    }
    if let Some(limit) = experiment.sft.as_ref().and_then(|sft| sft.max_length).filter(|limit| taught > *limit) {
        let problem =
            format!("the prompt and completion of {subject} have {taught} tokens, and `sft.max_length` is {limit}");
        return Some(("sft.max_length".into(), problem));
    }
    let sampled = methods
        .iter()
        .filter(|_| is_trained)
        .filter_map(|method| Some((method.key("max_completion_length"), method.sampling()?.0.max_completion_length)));
    let suites = experiment.eval.suites.iter().filter(|(name, _)| checked.members[*name].contains(&example.task.id));
    let suites = suites.filter_map(|(name, suite)| {
        Some((format!("eval.suites.{name}.max_completion_length"), suite.max_completion_length?))
    });
    let (key, length) = sampled
        .chain(suites)
        .chain([("sft.completion".to_owned(), taught.saturating_sub(prompt))])
        .find(|(_, length)| prompt + length > context)?;
    let problem = format!(
        "the prompt of {subject} has {prompt} tokens and `{key}` adds {length}, but the model takes {context} in all"
    );
    Some((key, problem))
}
