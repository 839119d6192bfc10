//! What kind of gain the last phase that samples has made.
//!
//! A higher sampled pass@1 may only mean that the samples have become as good as the greedy answer. A model can do more
//! if its greedy answers or its pass@k have risen.

use super::RunView;
use super::evaluations::{Change, Episodes, Measure};
use crate::config::{Split, Suite};
use crate::store::Phase;

struct Changes {
    greedy: Option<Change>,
    pass_at_one: Change,
    pass_at_k: Change,
    k: usize,
}

/// `None` without a held-out suite that has several samples of each task.
pub fn kind_of_gain(view: &RunView, episodes: &Episodes) -> Option<String> {
    let suite = |is_wanted: fn(&Suite) -> bool| {
        let mut held_out = view.record.experiment.eval.suites.iter().filter(|(_, suite)| suite.split == Split::Holdout);
        let (name, settings) = held_out.find(|(_, suite)| is_wanted(suite))?;
        let can_solve = view.summary.suites.get(name).is_some_and(super::verdict::can_solve);
        Some((episodes.suites.get(name).filter(|_| can_solve)?, settings))
    };
    let (sampled, settings) = suite(|suite| suite.group_size() > 1)?;
    let last_step = sampled.last().first()?.step;
    let mut begun = view.phases.0.iter().filter(|length| view.phases.start(length.phase) < last_step);
    let length = begun.clone().rfind(|length| length.phase != Phase::Sft).or_else(|| begun.next_back())?;
    let start = view.phases.start(length.phase);
    let steps = [start, last_step.min(start + length.steps)];
    let k = settings.pass_at.iter().copied().filter(|k| *k > 1).max().unwrap_or(settings.group_size());
    let changes = Changes {
        greedy: suite(|suite| suite.temperature == 0.0).and_then(|(greedy, _)| greedy.change(steps, Measure::Solved)),
        pass_at_one: sampled.change(steps, Measure::Solved)?,
        pass_at_k: sampled.change(steps, Measure::PassAt(k))?,
        k,
    };
    Some(format!("With {}, {}", length.phase.in_words(), changes.in_words()))
}

impl Changes {
    fn in_words(&self) -> String {
        let Self { greedy, pass_at_one, pass_at_k, k } = self;
        let has_greedy_risen = greedy.as_ref().is_some_and(Change::has_risen);
        let has_any_fallen = greedy.iter().chain([pass_at_one]).any(Change::has_fallen);
        let mut judgement = match (has_greedy_risen, pass_at_k.has_risen()) {
            (true, true) => "the model can do more".to_owned(),
            (true, false) => "the model's best answer solves more".to_owned(),
            (false, true) => format!("the model solves more within {k} tries"),
            _ if pass_at_one.has_risen() => {
                "the model has become more reliable, but nothing shows that it can do more".to_owned()
            }
            _ if has_any_fallen || pass_at_k.has_fallen() => "the model has become worse".to_owned(),
            _ => "no change is beyond chance".to_owned(),
        };
        let figure = |name: &str, change: &Change| {
            let doubt = if change.has_risen() || change.has_fallen() { "" } else { " (could be chance)" };
            format!("{name} {:.1}% to {:.1}%{doubt}", 100.0 * change.before, 100.0 * change.after)
        };
        let mut figures = Vec::from_iter(greedy.iter().map(|change| figure("greedy", change)));
        figures.extend([figure("sampled pass@1", pass_at_one), figure(&format!("pass@{k}"), pass_at_k)]);
        judgement += &format!(": {}.", figures.join(", "));
        if pass_at_k.has_fallen() {
            judgement += &format!(" Pass@{k} has fallen, so it no longer finds answers that it used to.");
        } else if pass_at_k.after < pass_at_k.before {
            judgement += &format!(" Pass@{k} has fallen, though not beyond chance.");
        }
        judgement
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each from 50%, by these points, give or take 5.
    fn words([greedy, pass_at_one, pass_at_k]: [f64; 3]) -> String {
        let change = |points: f64| Change {
            before: 0.5,
            after: 0.5 + points / 100.0,
            interval: Some([points - 5.0, points + 5.0].map(|end| end / 100.0)),
        };
        Changes { greedy: Some(change(greedy)), pass_at_one: change(pass_at_one), pass_at_k: change(pass_at_k), k: 8 }
            .in_words()
    }

    #[test]
    fn reliability_is_told_from_skill() {
        assert_eq!(
            words([1.0, 14.0, -3.0]),
            "the model has become more reliable, but nothing shows that it can do more: greedy 50.0% to 51.0% (could be \
             chance), sampled pass@1 50.0% to 64.0%, pass@8 50.0% to 47.0% (could be chance). Pass@8 has fallen, though \
             not beyond chance."
        );
        assert!(words([10.0, 14.0, 8.0]).starts_with("the model can do more:"));
        assert!(words([0.0, 14.0, 8.0]).starts_with("the model solves more within 8 tries:"));
        let narrowed = words([10.0, 14.0, -8.0]);
        assert!(narrowed.starts_with("the model's best answer") && narrowed.ends_with("answers that it used to."));
        assert!(words([0.0, -9.0, 0.0]).starts_with("the model has become worse"));
        assert!(words([1.0, 2.0, 3.0]).starts_with("no change is beyond chance"));
    }
}
