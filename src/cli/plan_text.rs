//! A plan in words.

use anyhow::Result;

use crate::base::excerpt::excerpt;
use crate::config::{Method, Split, name_of};
use crate::plan::{Plan, gigabytes};
use crate::results::report::plain_table;
use crate::tasks::Stage;

const LONGEST_VALUE: usize = 60;

pub fn headline(plan: &Plan) -> String {
    let model = &plan.model.settings;
    let each = match plan.rank_count {
        1 => String::new(),
        count => format!(", on each of {count} ranks"),
    };
    format!(
        "{}: {} of {} parameters trainable; {} on {}; about {} of memory{each}",
        model.name,
        indicatif::HumanCount(plan.trainable_parameters() as u64),
        indicatif::HumanCount(plan.model.blueprint.parameter_count() as u64),
        name_of(&model.dtype),
        if plan.limit.on_gpu && plan.model.compute.gpu.is_none() {
            "a GPU".into()
        } else {
            plan.model.compute.describe()
        },
        gigabytes(plan.estimate.peak_memory_bytes),
    )
}

pub fn whole(plan: &Plan) -> Result<String> {
    let settings = plan
        .settings()?
        .into_iter()
        .map(|(key, value, origin)| vec![key, excerpt(&value.to_string(), LONGEST_VALUE), origin]);
    let sources = plan.sources.iter().map(|(name, source)| vec![name.clone(), source.in_words()]);
    let estimate = plan.estimate;
    let parts = [
        ("frozen weights", estimate.weights_bytes),
        ("trained weights and optimizer", estimate.adapter_and_optimizer_bytes),
        ("KV cache", estimate.kv_cache_bytes),
        ("activations", estimate.activations_bytes),
        ("head", estimate.head_bytes),
        ("episodes", estimate.episodes_bytes),
        (if plan.limit.on_gpu { "driver and scratch" } else { "program and tokenizer" }, estimate.runtime_bytes),
        ("peak", estimate.peak_memory_bytes),
        (&format!("limit of {}", plan.limit.of), plan.limit.bytes),
    ];
    let profile =
        plan.loaded.profile.as_ref().map_or(String::new(), |profile| format!(" (profile `{}`)", profile.name));
    Ok(format!(
        "Settings{profile}\n{}\n\nTasks\n{}\n\nPhases\n{}\n\nMemory (sampling and training take turns)\n{}\n\n{}",
        plain_table(settings),
        plain_table(sources),
        plain_table(phases(plan)),
        plain_table(parts.map(|(name, bytes)| vec![name.to_owned(), gigabytes(bytes)])),
        headline(plan),
    ))
}

fn phases(plan: &Plan) -> Vec<Vec<String>> {
    let suites = plan.suites.iter().map(|suite| {
        let kind = if suite.settings.split == Split::Holdout { "held-out" } else { "training" };
        let mut text = format!("{}: {} {kind} tasks", suite.name, suite.examples.len());
        if suite.decoding.group_size > 1 {
            text += &format!(" with {} samples each", suite.decoding.group_size);
        }
        vec!["eval".to_owned(), text]
    });
    let mut rows: Vec<_> = suites.clone().collect();
    for phase in &plan.phases {
        let mut text = format!(
            "{} steps of {}",
            phase.steps,
            match phase.prompts_per_step() {
                1 => "1 prompt".into(),
                count => format!("{count} prompts"),
            }
        );
        text.extend(phase.method.sampling().map(|(_, group_size)| match group_size {
            1 => " with 1 completion each".to_owned(),
            count => format!(" with {count} completions each"),
        }));
        let taught = plan.training_examples.iter().filter(|example| example.is_taught).count();
        if matches!(phase.method, Method::Sft(_)) && taught < plan.training_examples.len() {
            text += &format!(" from {taught} of the tasks");
        }
        text += &format!(", at a learning rate of {:e}", phase.method.learning_rate());
        let teacher = if phase.method.teaching().is_some() { plan.teacher.as_ref() } else { None };
        text.extend(teacher.map(|teacher| format!(", taught by {}", teacher.repository.name)));
        text.extend(plan.experiment().eval.every_steps.map(|steps| format!(", evaluating every {steps}")));
        rows.push(vec![name_of(&phase.phase()), text]);
        if let Method::Grpo(_) = phase.method {
            rows.extend(plan.stages.iter().map(|stage| vec![format!("  {}", stage.name), stage_in_words(stage)]));
        }
        rows.extend(suites.clone());
    }
    rows
}

fn stage_in_words(Stage { start_step, mix, advance, .. }: &Stage) -> String {
    let drawn =
        mix.iter().filter(|(_, share)| **share > 0.0).map(|(label, share)| format!("{label} {:.0}%", 100.0 * share));
    let early =
        advance.as_ref().map(|advance| format!("; it ends early if {} reaches {}", advance.metric, advance.at_least));
    format!("from step {}: {}{}", start_step + 1, Vec::from_iter(drawn).join(", "), early.unwrap_or_default())
}
