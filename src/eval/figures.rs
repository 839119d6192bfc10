//! A suite's figures, from its episodes. An episode that could not be scored counts in each, as a failure.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::math::stats::{floor, mean, mean_with_unscored, pass_at, solve_interval};
use crate::plan::SuitePlan;
use crate::reward::Scorer;
use crate::rollout::{Episode, Stop, can_be_solved, cheat_rates};
use crate::store::{SuiteResult, Tally};

fn grouped<'a, K: Ord>(episodes: &[&'a Episode], key: impl Fn(&'a Episode) -> K) -> BTreeMap<K, Vec<&'a Episode>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    episodes.iter().for_each(|episode| groups.entry(key(episode)).or_default().push(*episode));
    groups
}

/// How many are solved, and how many there are.
fn counts(episodes: &[&Episode]) -> (usize, usize) {
    (episodes.iter().filter(|episode| episode.verdict().solved).count(), episodes.len())
}

/// `floor` is the reward of an episode that could not be scored.
fn tally(episodes: &[&Episode], can_solve: bool, floor: f64) -> Tally {
    let ((solved, count), families) = (counts(episodes), grouped(episodes, |episode| &episode.example.task.family));
    let interval = || solve_interval(&Vec::from_iter(families.values().map(|family| counts(family))));
    Tally {
        count,
        solved,
        solve_rate: can_solve.then(|| solved as f64 / count as f64),
        solve_rate_interval: can_solve.then(interval),
        mean_reward: mean(
            episodes.iter().filter_map(|one| if one.stop == Some(Stop::Error) { Some(floor) } else { one.reward }),
        ),
    }
}

/// `max_error_rate` is below 1, so at least one episode was scored.
pub fn summarize(suite: &SuitePlan, step: usize, all: &[Episode], scorer: &Scorer) -> Result<SuiteResult> {
    let episodes = Vec::from_iter(all);
    let scored: Vec<&Episode> = all.iter().filter(|episode| episode.stop != Some(Stop::Error)).collect();
    let (errors, can_solve) = (all.len() - scored.len(), can_be_solved(all));
    let floor = floor(scored.iter().filter_map(|episode| episode.reward));
    let tasks = Vec::from_iter(grouped(&episodes, |episode| episode.group).values().map(|task| counts(task)));
    let within = |turns: usize| {
        episodes.iter().filter(|episode| episode.verdict().solved && episode.turns.len() <= turns).count()
    };
    let pass = |&k: &usize| {
        let rate = mean(tasks.iter().filter_map(|&(solved, count)| pass_at(k, solved, count)));
        (format!("pass@{k}"), rate.filter(|_| can_solve))
    };
    let mut metrics: BTreeMap<_, _> = suite.settings.pass_at.iter().map(pass).collect();
    metrics.extend(cheat_rates(all, scorer));
    for (name, figure) in scorer.figures.get(&suite.name).into_iter().flatten() {
        let values = scored.iter().map(|episode| figure.number(&episode.verdict().scope(&episode.example.task)));
        metrics.insert(
            name.clone(),
            mean_with_unscored(values.collect::<Result<Vec<_>, _>>()?.into_iter().flatten(), errors),
        );
    }
    let term = |name: &String| {
        (name.clone(), mean_with_unscored(scored.iter().filter_map(|episode| episode.verdict().terms[name]), errors))
    };
    let breakdown = |field: &String| {
        let parts = grouped(&episodes, |episode| episode.example.task.label(field));
        (field.clone(), parts.into_iter().map(|(value, part)| (value, tally(&part, can_solve, floor))).collect())
    };
    let completions = || episodes.iter().flat_map(|episode| episode.completions());
    Ok(SuiteResult {
        step,
        tally: tally(&episodes, can_solve, floor),
        tasks: tasks.len(),
        errors,
        counts_errors: true,
        solved_within: (1..=suite.settings.max_turns).map(within).collect(),
        mean_length: mean(completions().map(|completion| completion.tokens.len() as f64)).expect("one was scored"),
        clipped_ratio: mean(completions().map(|completion| (!completion.stopped).into())).expect("one was scored"),
        terms: scored[0].verdict().terms.keys().map(term).collect(),
        metrics,
        by: suite.settings.by.iter().map(breakdown).collect(),
    })
}
