//! What only a run's evaluation episodes tell: the tasks that changed, and how sure each mean reward is.

use std::collections::BTreeMap;

use serde::Serialize;

use super::number;
use super::page::Point;
use crate::data::excerpt;
use crate::error::Refusal;
use crate::stats::{ALPHA, Variance, floor, mean};
use crate::store::{LoggedEpisode, Phase, Rows, RunFiles};

/// For each suite and direction.
const MOST_TASKS: usize = 100;
const MAX_ANSWER_CHARS: usize = 10_000;

/// One suite's evaluations. Only the first and the latest keep their text.
#[derive(Default)]
pub struct Evaluations {
    first: Vec<LoggedEpisode>,
    latest: Vec<LoggedEpisode>,
    /// By step: each reward, with its task's family. `None` for an episode that could not be scored.
    rewards: BTreeMap<usize, Vec<(String, Option<f64>)>>,
}

/// By suite.
pub fn read(files: &RunFiles) -> Result<BTreeMap<String, Evaluations>, Refusal> {
    let mut suites = BTreeMap::<String, Evaluations>::new();
    for episode in Rows::<LoggedEpisode>::of(&files.episodes()) {
        let episode = episode?;
        let Some(name) = episode.suite.clone().filter(|_| episode.phase == Phase::Eval) else { continue };
        let (suite, family) = (suites.entry(name).or_default(), episode.family.as_ref().unwrap_or(&episode.task_id));
        let is_counted = episode.reward.is_some() || episode.error.is_some();
        suite.rewards.entry(episode.step).or_default().extend(is_counted.then(|| (family.clone(), episode.reward)));
        if episode.error.is_some() {
            continue;
        }
        if suite.latest.last().is_some_and(|last| last.step != episode.step) {
            suite.latest.clear();
        }
        if episode.step == 0 { &mut suite.first } else { &mut suite.latest }.push(episode);
    }
    Ok(suites)
}

#[derive(Serialize)]
pub struct Changes<'a> {
    name: &'a str,
    step: usize,
    gained: usize,
    lost: usize,
    tasks: Vec<Change<'a>>,
}

#[derive(Serialize)]
struct Change<'a> {
    id: &'a str,
    is_gained: bool,
    /// Before and after.
    answers: [Answer; 2],
}

#[derive(Serialize)]
struct Answer {
    verdict: String,
    turns: Vec<String>,
}

/// For each task, an episode that solved it, or else its first.
fn by_task(episodes: &[LoggedEpisode]) -> BTreeMap<&str, &LoggedEpisode> {
    let mut tasks = BTreeMap::new();
    for episode in episodes {
        let kept = tasks.entry(episode.task_id.as_str()).or_insert(episode);
        if episode.solved && !kept.solved {
            *kept = episode;
        }
    }
    tasks
}

fn answer(episode: &LoggedEpisode) -> Answer {
    let cut = if episode.turns.last().is_some_and(|turn| turn.truncated) { ", cut off" } else { "" };
    Answer {
        verdict: format!(
            "{}, reward {}{cut}",
            if episode.solved { "solved" } else { "failed" },
            number(episode.reward)
        ),
        turns: episode.turns.iter().map(|turn| excerpt(&turn.completion, MAX_ANSWER_CHARS)).collect(),
    }
}

impl Evaluations {
    pub fn mean_rewards(&self) -> Vec<Point> {
        let point = |(step, rewards): (&usize, &Vec<(String, Option<f64>)>)| {
            let floor = floor(rewards.iter().filter_map(|(_, reward)| *reward));
            let centre = mean(rewards.iter().map(|(_, reward)| reward.unwrap_or(floor)))?;
            let reach = Variance::of_mean(rewards.iter().map(|(family, reward)| (family, reward.unwrap_or(floor))))
                .map(|variance| variance.reach(ALPHA));
            Some(Point(*step, centre, reach.map(|reach| [centre - reach, centre + reach])))
        };
        self.rewards.iter().filter_map(point).collect()
    }

    /// `None` until there has been a second evaluation.
    pub fn changes<'a>(&'a self, name: &'a str) -> Option<Changes<'a>> {
        let (before, step) = (by_task(&self.first), self.latest.first()?.step);
        let changed = by_task(&self.latest).into_iter().filter_map(|(id, after)| {
            let before = before.get(id).filter(|before| before.solved != after.solved)?;
            Some(Change { id, is_gained: after.solved, answers: [answer(before), answer(after)] })
        });
        let (gained, lost): (Vec<_>, Vec<_>) = changed.partition(|change| change.is_gained);
        let counts = (gained.len(), lost.len());
        let tasks = [gained, lost].into_iter().flat_map(|changes| changes.into_iter().take(MOST_TASKS)).collect();
        Some(Changes { name, step, gained: counts.0, lost: counts.1, tasks })
    }
}
