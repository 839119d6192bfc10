//! A run's result in sentences: how much changed, whether that could be chance, and what moved it.

use super::RunView;
use super::evaluations::{CUT_OFF, Change, Episodes, Evaluations, Measure, causes};
use super::gain::kind_of_gain;
use crate::base::math::stats::mean;
use crate::config::Split;
use crate::store::{Phase, Picked, SuiteSummary};

/// A share of failures or of groups that is worth a sentence.
const LARGE_SHARE: f64 = 0.3;

#[derive(Default, serde::Serialize)]
pub struct Verdict {
    /// One for each suite, held-out ones first.
    pub results: Vec<String>,
    pub reasons: Vec<String>,
}

impl Verdict {
    pub fn of(view: &RunView, episodes: &Episodes) -> Self {
        let mut suites = Vec::from_iter(
            view.summary.suites.iter().filter_map(|(name, suite)| Some((name, suite, episodes.suites.get(name)?))),
        );
        suites.sort_by_key(|(_, suite, _)| suite.split != Split::Holdout);
        let mut verdict = Self::default();
        suites.iter().for_each(|(name, suite, evaluations)| verdict.add_result(view, name, suite, evaluations));
        verdict.results.extend(kind_of_gain(view, episodes));
        if view.summary.steps > 0 && suites.iter().all(|(_, suite, _)| suite.split != Split::Holdout) {
            verdict
                .results
                .push("No held-out task was evaluated, so nothing shows whether the model has become better.".into());
        }
        if let Some((_, suite, evaluations)) = suites.first().filter(|(_, suite, _)| can_solve(suite)) {
            verdict.reasons.extend(commonest_cause(suite, evaluations));
        }
        verdict.reasons.extend(reward_movement(view).into_iter().chain(lack_of_signal(view)));
        if verdict.results.iter().any(|result| result.contains("95%")) {
            verdict.reasons.push(
                "The intervals allow for the choice of tasks. To allow for the seed too, compare several runs.".into(),
            );
        }
        verdict
    }

    fn add_result(&mut self, view: &RunView, name: &str, suite: &SuiteSummary, evaluations: &Evaluations) {
        let by_solving = can_solve(suite);
        let measure = if by_solving { Measure::Solved } else { Measure::Reward };
        let step = evaluations.last().first().map_or(0, |episode| episode.step);
        let Some(whole) = evaluations.change([0, step], measure) else { return };
        let level = |value: f64| if by_solving { format!("{:.1}%", 100.0 * value) } else { format!("{value:.3}") };
        let figure = if by_solving { "the share solved" } else { "the mean reward" };
        let tasks = match suite.picked {
            Some(Picked::AsMeasured) => format!("tasks of `{name}`, which picked these weights"),
            _ => format!("{} of `{name}`", suite.tasks_label()),
        };
        let opening = format!("On the {tasks}, {figure}");
        if let Some(result) = suite.baseline.as_ref()
            && suite.picked == Some(Picked::CrossFitted)
        {
            let value = result.tally.solve_rate.or(result.tally.mean_reward);
            return self.results.extend(value.map(|value| format!("{opening} is {}, cross-fitted.", level(value))));
        }
        if step == 0 {
            return self.results.push(format!("{opening} is {} before any training in this run.", level(whole.before)));
        }
        let so_far = if view.summary.status.is_finished() { String::new() } else { format!(" by step {step}") };
        let before = level(whole.before);
        let after = level(whole.after);
        let mut text = format!("{opening} went from {before} to {after}{so_far}: {}.", in_words(&whole, by_solving));
        let spans = view.phases.0.iter().map(|length| (length.phase, view.phases.start(length.phase), length.steps));
        let begun = Vec::from_iter(spans.filter(|(_, start, _)| *start < step));
        if begun.len() > 1 {
            for (phase, start, steps) in begun.iter() {
                let change = evaluations.change([*start, step.min(start + steps)], measure);
                let mut name = phase.in_words().to_owned();
                name[..1].make_ascii_uppercase();
                text.extend(change.map(|change| format!(" {name} gave {}.", in_words(&change, by_solving))));
            }
        }
        self.results.push(text);
    }
}

pub fn can_solve(suite: &SuiteSummary) -> bool {
    [&suite.baseline, &suite.r#final].into_iter().flatten().any(|result| result.tally.solve_rate.is_some())
}

fn in_words(change: &Change, by_solving: bool) -> String {
    let signed = |value: f64| if by_solving { format!("{:+.1}", 100.0 * value) } else { format!("{value:+.3}") };
    let amount = signed(change.after - change.before) + if by_solving { " points" } else { "" };
    let Some([low, high]) = change.interval else {
        return format!("{amount}, on too few tasks to tell it from chance");
    };
    let judgement = match (change.has_risen(), change.has_fallen()) {
        (true, _) => "a gain beyond chance",
        (_, true) => "a loss beyond chance",
        _ => "which could be chance",
    };
    format!("{amount} (95% interval {} to {}), {judgement}", signed(low), signed(high))
}

fn commonest_cause(suite: &SuiteSummary, evaluations: &Evaluations) -> Option<String> {
    let causes = causes(evaluations.last());
    let failures = causes.values().sum::<usize>();
    let (cause, count) = causes.iter().max_by_key(|(_, count)| **count)?;
    let cut_off = causes.get(CUT_OFF).filter(|count| **count as f64 >= LARGE_SHARE * failures as f64);
    let (cause, count) = cut_off.map_or((cause.as_str(), count), |count| (CUT_OFF, count));
    let advice = if cut_off.is_some() { " Raise `max_completion_length`, or ask for shorter answers." } else { "" };
    Some(format!("In {count} of the {failures} failures on {}, the answer {cause}.{advice}", suite.tasks_label()))
}

/// Compares the first and the last fifth of GRPO's steps, term by term.
fn reward_movement(view: &RunView) -> Option<String> {
    let ends = |name: &str| {
        let points = view.points(Phase::Grpo, None, name);
        let fifth = points.len() / 5;
        Some([
            mean(points[..fifth].iter().map(|point| point.1))?,
            mean(points[points.len() - fifth..].iter().map(|point| point.1))?,
        ])
    };
    let [first, last] = ends("reward")?;
    let has_several = view.terms().count() > 1;
    let movement = |(name, term): (&String, serde_json::Value)| {
        let [first, last] = ends(&format!("rewards/{name}/mean"))?;
        Some((name.clone(), (last - first) * term["weight"].as_f64().unwrap_or(1.0)))
    };
    let mut moved = Vec::from_iter(view.terms().filter(|_| has_several).filter_map(movement));
    moved.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
    let moved = Vec::from_iter(moved.iter().take(3).map(|(name, change)| format!("`{name}` {change:+.3}")));
    let by_term = if moved.is_empty() { String::new() } else { format!(" By weighted term: {}.", moved.join(", ")) };
    Some(format!("The training reward was {first:.3} in the first fifth of GRPO, and {last:.3} in the last.{by_term}"))
}

fn lack_of_signal(view: &RunView) -> Option<String> {
    let share = mean(view.points(Phase::Grpo, None, "frac_reward_zero_std").iter().map(|point| point.1))?;
    (share >= LARGE_SHARE).then(|| {
        format!(
            "In {:.0}% of GRPO's groups all rewards were equal, so those taught nothing. \
             More `num_generations`, partial credit or tasks of another difficulty would help.",
            100.0 * share
        )
    })
}
