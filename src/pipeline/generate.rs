//! `runner generate`: answers new tasks with a run's weights and its prompt. Nothing is executed, scored or stored.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{Job, Started, to_evaluate};
use crate::config::{Environment, Eval, Overrides, Source, SourceOptions, Split, Suite};
use crate::model::{Policy, prompts_together};
use crate::plan::{Options, Purpose};
use crate::rollout::OomBackoff;
use crate::system::progress::{Progress, Unit};

pub struct Generation {
    pub tasks: PathBuf,
    pub num_generations: usize,
    pub temperature: f64,
    pub max_completion_length: Option<usize>,
}

/// `target` is what `runner eval` takes.
pub fn plan_generation(target: &Path, overrides: &Overrides, asked: Generation, progress: &Progress) -> Result<Job> {
    let (mut loaded, record) = to_evaluate(target, overrides)?;
    let experiment = &mut loaded.experiment;
    let is_on_hub = asked.tasks.starts_with(crate::config::HUB_PREFIX);
    let path = if is_on_hub { asked.tasks } else { std::path::absolute(asked.tasks)? };
    let id_field = experiment.tasks.values().find_map(|source| source.options().id_field.clone());
    let options = SourceOptions { id_field, ..SourceOptions::default() };
    experiment.tasks = [("new".into(), Source::File { path, options })].into();
    let suite = Suite {
        split: Split::Train,
        num_generations: Some(asked.num_generations),
        temperature: asked.temperature,
        max_completion_length: asked
            .max_completion_length
            .or(experiment.last_sampling().map(|sampling| sampling.max_completion_length)),
        ..Suite::default()
    };
    experiment.eval = Eval { suites: [("new".into(), suite)].into(), ..Eval::default() };
    // New tasks need have only the fields that the prompt reads.
    experiment.remove_phases();
    experiment.env = Environment::None;
    (experiment.reward, experiment.check, experiment.log) = Default::default();
    experiment.prompt.iter_mut().for_each(|prompt| prompt.feedback = None);
    let mut job = Job::new(loaded, Options::new(Purpose::Generate), progress)?;
    job.plan.expected_weights = record.map(|record| record.fingerprints).unwrap_or_default();
    Ok(job)
}

/// Gives `print` a JSON line for each answer, in the tasks' order, as soon as its batch is done.
pub fn generate(job: &Job, mut print: impl FnMut(&str) -> Result<()>, progress: &Progress) -> Result<()> {
    let plan = &job.plan;
    let (Started { decoder, params, .. }, suite) = (Started::new(job, Path::new("."), progress)?, &plan.suites[0]);
    let backoff = OomBackoff::default();
    let rollouts = job.rollouts(&backoff, 0);
    let examples =
        Vec::from_iter(suite.examples.iter().map(|example| (example, plan.seed().of("eval").of(&example.task.id))));
    progress.begin("generate", Unit::Tasks, 0, examples.len() as u64);
    let size = 4 * prompts_together(rollouts.batch_size, suite.decoding.group_size);
    for (index, batch) in examples.chunks(size).enumerate() {
        let (episodes, _) =
            rollouts.play(Policy { decoder: &decoder, params: &params }, batch, suite.decoding, 1, false)?;
        for episode in &episodes {
            let (task, turn) = (&episode.example.task, &episode.turns[0]);
            let answer = turn.verdict.scope(task).values.get_attr("answer")?;
            let (code, valid) = (answer.get_attr("code")?.to_string(), answer.get_attr("valid")?.is_true());
            let truncated = !turn.completion.stopped;
            let line = json!({"task_id": task.id, "completion": turn.text, "code": code, "valid": valid, "truncated": truncated});
            print(&line.to_string())?;
        }
        progress.advance((index * size + batch.len()) as u64, "");
    }
    progress.end();
    Ok(())
}
