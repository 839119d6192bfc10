//! A suite's figures, from its episodes. An episode that could not be scored counts in none of them.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::judge::Judge;
use crate::plan::SuitePlan;
use crate::rollout::{Episode, Stop, cheat_rates};
use crate::stats::{mean, pass_at, solve_interval};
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

fn tally(episodes: &[&Episode]) -> Tally {
    let ((solved, count), families) = (counts(episodes), grouped(episodes, |episode| &episode.example.task.family));
    Tally {
        count,
        solved,
        solve_rate: solved as f64 / count as f64,
        solve_rate_interval: solve_interval(&Vec::from_iter(families.values().map(|family| counts(family)))),
        mean_reward: mean(episodes.iter().filter_map(|episode| episode.reward)),
    }
}

/// `max_error_rate` is below 1, so at least one episode was scored.
pub fn summarize(suite: &SuitePlan, step: usize, all: &[Episode], judge: &Judge) -> Result<SuiteResult> {
    let episodes: Vec<&Episode> = all.iter().filter(|episode| episode.stop != Some(Stop::Error)).collect();
    let tasks = Vec::from_iter(grouped(&episodes, |episode| episode.group).values().map(|task| counts(task)));
    let within = |turns: usize| {
        episodes.iter().filter(|episode| episode.verdict().solved && episode.turns.len() <= turns).count()
    };
    let pass =
        |&k: &usize| (format!("pass@{k}"), mean(tasks.iter().filter_map(|&(solved, count)| pass_at(k, solved, count))));
    let mut metrics: BTreeMap<_, _> = suite.settings.pass_at.iter().map(pass).collect();
    metrics.extend(cheat_rates(all, judge));
    for (name, figure) in judge.figures.get(&suite.name).into_iter().flatten() {
        let values = episodes.iter().map(|episode| figure.number(&episode.verdict().scope(&episode.example.task)));
        metrics.insert(name.clone(), mean(values.collect::<Result<Vec<_>, _>>()?.into_iter().flatten()));
    }
    let term =
        |name: &String| (name.clone(), mean(episodes.iter().filter_map(|episode| episode.verdict().terms[name])));
    let breakdown = |field: &String| {
        let parts = grouped(&episodes, |episode| episode.example.task.label(field));
        (field.clone(), parts.into_iter().map(|(value, part)| (value, tally(&part))).collect())
    };
    let completions = || episodes.iter().flat_map(|episode| episode.completions());
    Ok(SuiteResult {
        step,
        tally: tally(&episodes),
        tasks: tasks.len(),
        errors: all.len() - episodes.len(),
        solved_within: (1..=suite.settings.max_turns).map(within).collect(),
        mean_length: mean(completions().map(|completion| completion.tokens.len() as f64)).expect("one was scored"),
        clipped_ratio: mean(completions().map(|completion| (!completion.stopped).into())).expect("one was scored"),
        terms: episodes[0].verdict().terms.keys().map(term).collect(),
        metrics,
        by: suite.settings.by.iter().map(breakdown).collect(),
    })
}
