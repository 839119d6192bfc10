//! A probe's figures in words: why the run cannot learn, and what to change.

use std::collections::BTreeMap;

use super::Figures;
use crate::base::error::quoted_list;
use crate::config::Method;
use crate::model::Mode;
use crate::plan::{PhasePlan, Plan};

const LITTLE_SIGNAL: f64 = 0.5;
const MANY_CUT_OFF: f64 = 0.1;
/// A source is called too hard or too easy if this share of at least this many groups is.
const NEARLY_ALL: f64 = 0.9;
const FEW_GROUPS: usize = 4;
/// TRL's default rate, which is meant for whole models.
const TOO_SLOW_FOR_LORA: f64 = 1e-6;

const FOR_HARD_TASKS: &str =
    "Start with [sft] or a [teacher], or give those more steps. Or add easier tasks, or take a larger model.";

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Returns the warnings and the advice. `all` is of every group that `phase` sampled.
pub fn advise(
    plan: &Plan,
    phase: Option<&PhasePlan>,
    warm_start_steps: usize,
    all: Option<&Figures>,
    sources: &BTreeMap<String, Figures>,
) -> (Vec<String>, Vec<String>) {
    let still = plan.phases.iter().filter(|phase| phase.method.learning_rate() == 0.0);
    let mut warnings = Vec::from_iter(
        still.map(|phase| format!("`{}` is 0, so nothing can be learned", phase.method.key("learning_rate"))),
    );
    let Some((phase, all)) = phase.zip(all) else {
        return (warnings, vec!["No phase samples answers, so only the time was measured.".into()]);
    };
    let mut advice = Vec::new();
    let untrained_steps = phase.start - warm_start_steps;
    match (obstacle(&phase.method, all), untrained_steps) {
        (Some((problem, remedy)), 0) => {
            warnings.push(format!("as it stands, this run cannot learn: {problem}"));
            advice.push(remedy.to_owned());
        }
        (Some((problem, _)), _) => advice.push(format!("Unless the rest of the warm start changes it, {problem}.")),
        (None, 0) => advice.extend(on_signal(&phase.method, all, sources)),
        // The rest of the warm start changes what is solved and how long the answers are.
        (None, _) => {}
    }
    advice.extend(on_settings(plan, &phase.method, untrained_steps == 0, all));
    if advice.is_empty() && warnings.is_empty() {
        advice.push("Nothing here stands in the way of learning.".into());
    }
    if untrained_steps > 0 {
        advice.push(format!(
            "These groups were sampled after {warm_start_steps} of the {} steps that come before {}, to save time. \
             With `--groups`, the probe trains them all.",
            phase.start,
            phase.phase().in_words(),
        ));
    }
    let tried = |name: &&String| sources.contains_key(*name);
    let untried = Vec::from_iter(
        plan.sources.iter().filter(|(_, source)| source.train > 0).map(|(name, _)| name).filter(|name| !tried(name)),
    );
    if !untried.is_empty() {
        advice.push(format!("No group was drawn from {}. `--groups` draws more.", quoted_list(untried)));
    } else if let Some([low, high]) = all.signal_interval.filter(|[low, high]| high - low > 0.4) {
        let count = all.groups;
        let low = percent(low);
        let high = percent(high);
        advice
            .push(format!("From {count} groups, the share with signal may be {low} to {high}. `--groups` draws more."));
    }
    (warnings, advice)
}

/// What leaves the phase nothing to learn from, and its remedy.
fn obstacle(method: &Method, all: &Figures) -> Option<(String, &'static str)> {
    let count = all.groups;
    match method {
        Method::Grpo(grpo) if grpo.mask_truncated_completions && all.clipped_ratio == 1.0 => Some((
            "every answer is cut off, and `grpo.mask_truncated_completions` leaves those out".into(),
            "Allow longer answers, or train on those that are cut off.",
        )),
        _ if all.signal != Some(0.0) => None,
        Method::Rft(_) => {
            Some((format!("none of {count} groups has an answer that is solved and whole"), FOR_HARD_TASKS))
        }
        _ if all.never_solved == Some(1.0) => {
            Some((format!("in each of {count} groups the rewards are equal, and nothing is solved"), FOR_HARD_TASKS))
        }
        _ if all.always_solved == Some(1.0) => {
            Some((format!("each of {count} groups is always solved, with equal rewards"), "Add harder tasks."))
        }
        _ => Some((
            format!("in each of {count} groups the rewards are equal"),
            "Give partial credit, or raise `temperature`. `runner score` shows what the reward makes of an answer.",
        )),
    }
}

fn on_signal(method: &Method, all: &Figures, sources: &BTreeMap<String, Figures>) -> Vec<String> {
    let mut advice = Vec::new();
    if let Some(signal) = all.signal.filter(|signal| *signal < LITTLE_SIGNAL) {
        let replace = matches!(method, Method::Grpo(grpo) if grpo.dynamic_sampling == 0);
        let replace = if replace { " `grpo.dynamic_sampling = 3` replaces the others." } else { "" };
        let key = method.key("num_generations");
        advice.push(format!("Only {} of groups have signal.{replace} A higher `{key}` finds more.", percent(signal)));
    }
    let varying = Vec::from_iter(all.terms.iter().filter(|(_, term)| term.varies > 0.0).map(|(name, _)| name));
    if let Method::Grpo(_) = method {
        if all.never_solved == Some(1.0) {
            advice.push(format!(
                "No answer is solved, so at first only {} is learned. {FOR_HARD_TASKS}",
                quoted_list(&varying)
            ));
            return advice;
        }
        let constant = Vec::from_iter(all.terms.keys().filter(|name| !varying.contains(name)));
        if !constant.is_empty() {
            advice
                .push(format!("These terms differ within no group, and teach nothing yet: {}.", quoted_list(constant)));
        }
    }
    for (name, source) in sources.iter().filter(|(_, source)| source.groups >= FEW_GROUPS) {
        let kinds = [(source.never_solved, "never", "a later"), (source.always_solved, "always", "an early, short")];
        for (_, when, stage) in kinds.into_iter().filter(|(share, ..)| *share >= Some(NEARLY_ALL)) {
            advice.push(format!(
                "Nearly all tasks of `{name}` are {when} solved. Draw fewer, or keep them for {stage} stage."
            ));
        }
    }
    advice
}

fn on_settings(plan: &Plan, method: &Method, has_whole_start: bool, all: &Figures) -> Vec<String> {
    let mut advice = Vec::new();
    let (sampling, _) = method.sampling().expect("the phase sampled");
    let limit = sampling.max_completion_length;
    if has_whole_start && all.clipped_ratio > MANY_CUT_OFF && sampling.min_completion_length < limit {
        let share = percent(all.clipped_ratio);
        let key = method.key("max_completion_length");
        advice.push(format!(
            "{share} of answers are cut off. Raise `{key}` from {limit} to {}, or ask for shorter answers.",
            2 * limit
        ));
    }
    if let Some(share) = all.cheat_rate.filter(|share| *share > 0.0) {
        advice
            .push(format!("{} of answers cheat. They earn nothing, but read some with `runner show`.", percent(share)));
    }
    if all.errors > 0 {
        advice.push(format!("{} episodes could not be scored. `runner check` says why.", all.errors));
    }
    let rate = method.learning_rate();
    if matches!(plan.model.blueprint.mode, Mode::Adapter(_)) && rate > 0.0 && rate <= TOO_SLOW_FOR_LORA {
        advice.push(format!(
            "`{}` is {rate:e}, which suits a whole model. An adapter needs 1e-5 or more, and without the key it gets a rate that suits it.",
            method.key("learning_rate")
        ));
    }
    advice
}
