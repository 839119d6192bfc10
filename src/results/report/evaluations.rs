//! What only a run's episodes tell: each task's score at each evaluation, the first and the latest answers, and why
//! answers fail.

use std::collections::BTreeMap;

use serde_json::Value;

use super::page::Point;
use crate::base::error::Refusal;
use crate::base::math::stats::{ALPHA, Variance, floor, mean, pass_at};
use crate::store::{LoggedEpisode, Phase, Rows, RunFiles};

pub const CUT_OFF: &str = "is cut off at the length limit";

/// Failures by their cause.
pub type Causes = BTreeMap<String, usize>;

#[derive(Default)]
pub struct Episodes {
    pub suites: BTreeMap<String, Evaluations>,
    pub training_causes: Causes,
}

/// One suite's evaluations. Only the first and the latest keep their text.
#[derive(Default)]
pub struct Evaluations {
    pub first: Vec<LoggedEpisode>,
    pub latest: Vec<LoggedEpisode>,
    /// By step.
    scores: BTreeMap<usize, Vec<Score>>,
}

struct Score {
    task: String,
    family: String,
    solved: bool,
    reward: Option<f64>,
    /// False if no term applied. An episode that could not be scored counts.
    has_reward: bool,
}

/// A task's score in an evaluation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    Reward,
    /// The share of its episodes that are.
    Solved,
    PassAt(usize),
}

/// The mean change of tasks' scores between two evaluations.
pub struct Change {
    pub before: f64,
    pub after: f64,
    /// `None` with fewer than two families of tasks.
    pub interval: Option<[f64; 2]>,
}

impl Change {
    /// Beyond chance.
    pub fn has_risen(&self) -> bool {
        self.interval.is_some_and(|[low, _]| low > 0.0)
    }

    pub fn has_fallen(&self) -> bool {
        self.interval.is_some_and(|[_, high]| high < 0.0)
    }
}

pub fn read(files: &RunFiles) -> Result<Episodes, Refusal> {
    let mut all = Episodes::default();
    for episode in Rows::<LoggedEpisode>::of(&files.episodes()) {
        let episode = episode?;
        let Some(name) = episode.suite.clone().filter(|_| episode.phase == Phase::Eval) else {
            let cause = if episode.phase == Phase::Grpo { cause(&episode) } else { None };
            cause.into_iter().for_each(|cause| *all.training_causes.entry(cause).or_default() += 1);
            continue;
        };
        let suite = all.suites.entry(name).or_default();
        suite.scores.entry(episode.step).or_default().push(Score {
            task: episode.task_id.clone(),
            family: episode.family.clone().unwrap_or_else(|| episode.task_id.clone()),
            solved: episode.solved,
            reward: episode.reward,
            has_reward: episode.reward.is_some() || episode.error.is_some(),
        });
        if suite.latest.last().is_some_and(|last| last.step != episode.step) {
            suite.latest.clear();
        }
        if episode.step == 0 { &mut suite.first } else { &mut suite.latest }.push(episode);
    }
    Ok(all)
}

/// Why an episode failed, in a few words. `None` if it was solved.
pub fn cause(episode: &LoggedEpisode) -> Option<String> {
    if episode.solved {
        return None;
    }
    let turn = episode.turns.last()?;
    let outcome = &turn.outcome;
    let count = |name: &str| outcome[name].as_u64().unwrap_or(0);
    let exception = outcome["traceback"].as_str().and_then(|text| {
        let names = text.lines().rev().filter_map(|line| line.split(':').next());
        names.into_iter().find(|name| name.ends_with("Error") && name.len() < 40 && !name.contains(' '))
    });
    let naming = |words: &str| exception.map_or(words.to_owned(), |name| format!("{words}: {name}"));
    Some(match &outcome["cheat"] {
        _ if episode.error.is_some() => "cannot be scored".into(),
        Value::String(cheat) => format!("cheats: {cheat}"),
        _ if outcome["unchanged"] == true => "leaves the code unchanged".into(),
        // An answer that ran and gave a wrong result is wrong, whatever the model wrote after it.
        _ if turn.truncated && outcome["loaded"] != true => CUT_OFF.into(),
        _ if outcome["timed_out"] == true => "times out".into(),
        _ if outcome["loaded"] == false && count("total") == 0 => "gives nothing to run".into(),
        _ if outcome["loaded"] == false => naming("does not load"),
        _ if count("crashed") > 0 => naming("crashes"),
        _ if count("passed") < count("total") => "gives a wrong result".into(),
        _ if count("hidden_passed") < count("hidden_total") => "fails only hidden tests".into(),
        _ => "is not accepted".into(),
    })
}

pub fn causes(episodes: &[LoggedEpisode]) -> Causes {
    let mut counts = Causes::new();
    episodes.iter().filter_map(cause).for_each(|cause| *counts.entry(cause).or_default() += 1);
    counts
}

impl Evaluations {
    /// The latest evaluation's episodes, which may be the first's.
    pub fn last(&self) -> &[LoggedEpisode] {
        if self.latest.is_empty() { &self.first } else { &self.latest }
    }

    /// Each episode's `(task, family, score)`: whether it is solved, or else its reward.
    fn values(&self, step: usize, by_solving: bool) -> Vec<(&str, &str, f64)> {
        let scores = self.scores.get(&step).map_or(&[][..], Vec::as_slice);
        let floor = floor(scores.iter().filter_map(|score| score.reward));
        let value = |score: &Score| if by_solving { score.solved.into() } else { score.reward.unwrap_or(floor) };
        let counted = scores.iter().filter(|score| by_solving || score.has_reward);
        counted.map(|score| (score.task.as_str(), score.family.as_str(), value(score))).collect()
    }

    pub fn mean_rewards(&self) -> Vec<Point> {
        let point = |step: &usize| {
            let values = self.values(*step, false);
            let centre = mean(values.iter().map(|(.., reward)| *reward))?;
            let variance = Variance::of_mean(values.iter().map(|(_, family, reward)| (family, *reward)));
            Some(Point(
                *step,
                centre,
                variance
                    .map(|variance| variance.half_width(ALPHA))
                    .map(|half_width| [centre - half_width, centre + half_width]),
            ))
        };
        self.scores.keys().filter_map(point).collect()
    }

    /// Pairs each task's scores at two steps. `None` if they have no task in common.
    ///
    /// The interval is Student's over families of tasks, after adding one task that gains and one that loses as much as
    /// any can. That is Bonett and Price's rule for paired shares, and keeps a few changed tasks from looking certain.
    pub fn change(&self, steps: [usize; 2], measure: Measure) -> Option<Change> {
        let by_solving = measure != Measure::Reward;
        let score = |values: &[f64]| match measure {
            Measure::Reward | Measure::Solved => mean(values.iter().copied()),
            Measure::PassAt(k) => pass_at(k, values.iter().filter(|value| **value == 1.0).count(), values.len()),
        };
        let [before, after] = steps.map(|step| {
            let mut tasks = BTreeMap::<(&str, &str), Vec<f64>>::new();
            self.values(step, by_solving)
                .into_iter()
                .for_each(|(task, family, value)| tasks.entry((task, family)).or_default().push(value));
            tasks
        });
        let pair = |(key, values): (&(&str, &str), &Vec<f64>)| {
            Some((Some(key.1.to_owned()), score(values)?, score(after.get(key)?)?))
        };
        let pairs = Vec::from_iter(before.iter().filter_map(pair));
        let before = mean(pairs.iter().map(|pair| pair.1))?;
        let after = mean(pairs.iter().map(|pair| pair.2))?;
        let mut changes =
            Vec::from_iter(pairs.into_iter().map(|(family, before, after)| ((family, 0), after - before)));
        let has_families = Variance::of_mean(changes.iter().cloned()).is_some();
        let most = if by_solving { 1.0 } else { changes.iter().map(|(_, change)| change.abs()).fold(0.0, f64::max) };
        changes.extend([((None, 0), most), ((None, 1), -most)]);
        let centre = mean(changes.iter().map(|(_, change)| *change))?;
        let half_width = Variance::of_mean(changes.iter().cloned())
            .filter(|_| has_families)
            .map(|variance| variance.half_width(ALPHA));
        let limit = if by_solving { 1.0 } else { f64::INFINITY };
        let interval =
            half_width.map(|half_width| [(centre - half_width).max(-limit), (centre + half_width).min(limit)]);
        Some(Change { before, after, interval })
    }
}
