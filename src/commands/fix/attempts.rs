//! Asks the model for repairs, and combines those that hold.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::check::{Flaw, Project};
use super::patch::{hunks, merge, since};
use crate::base::chat::message::Text;
use crate::base::system::progress::{Progress, Unit};
use crate::base::value::Data;
use crate::execution::codebase::{Changes, Test, Workspace};
use crate::model::engine::Decoding;
use crate::run::Job;
use crate::scoring::reward::Verdict;
use crate::tasks::Task;
use crate::training::rollout::{Episode, OomBackoff};

/// Each takes a run of the whole suite to check.
const MOST_PARTIAL_REPAIRS: usize = 4;

pub struct Attempts<'a> {
    project: &'a Project<'a>,
    /// The repairs so far, and the tests that still fail with them.
    pub changes: Changes,
    pub left: Vec<&'a Test>,
    misses: Vec<Miss>,
    checked: HashSet<Changes>,
}

pub struct Miss {
    pub changes: Changes,
    pub flaw: Flaw,
    /// The tests that it was meant to mend.
    tests: Vec<String>,
    /// Whether the environment took it for a repair, the share of those tests that it mends, whether it changes anything,
    /// and how few other tests it breaks.
    nearness: (bool, f64, bool, f64),
    /// All that the model was given or has written, if it may mend some of those tests and break none.
    seen_in_partial: Option<String>,
}

fn changes_of(verdict: &Verdict) -> Result<Changes> {
    let Some(action) = &verdict.action else { return Ok(Changes::new()) };
    Ok(Data::Map(action.clone()).decode::<Workspace>()?.changes)
}

fn tests_of(task: &Task) -> Vec<String> {
    task.field("failing_tests").and_then(|tests| tests.decode().ok()).unwrap_or_default()
}

/// Its prompt, its suspect, and all that was said afterwards.
fn seen_in(episode: &Episode) -> String {
    let task = &episode.example.task;
    let mut texts = match Text::clone(&episode.example.messages) {
        Text::Raw(text) => vec![text],
        Text::Chat(chat) => chat.messages.into_iter().filter_map(|message| message.content).collect(),
    };
    texts.push(task.label("excerpt"));
    texts.extend(episode.turns.iter().flat_map(|turn| [turn.text.clone(), turn.feedback.clone()]));
    texts.join("\n")
}

impl<'a> Attempts<'a> {
    /// Each of the job's tasks first gets a greedy answer.
    pub fn make(project: &'a Project<'a>, job: &'a Job, progress: &Progress) -> Result<Self> {
        let left = project.asked.failing.clone();
        let mut attempts = Self { project, changes: Changes::new(), left, misses: Vec::new(), checked: HashSet::new() };
        let model = job.load(Path::new("."), progress)?;
        let policy = model.policy();
        let suite = &job.plan.suites[0];
        let backoff = OomBackoff::default();
        let rollouts = job.rollouts(&backoff, 0);
        let rounds = [Decoding { temperature: 0.0, group_size: 1, ..suite.decoding }, suite.decoding];
        let tries = rounds.into_iter().flat_map(|decoding| suite.examples.iter().map(move |one| (decoding, one)));
        progress.begin("sampling repairs", Unit::Tasks, 0, (rounds.len() * suite.examples.len()) as u64);
        for (done, (decoding, example)) in (1..).zip(tries) {
            if attempts.is_open(&tests_of(&example.task)) {
                let seeded = [(example, job.plan.seed().of("fix").of(&example.task.id))];
                let (episodes, _) = rollouts.play(policy, &seeded, decoding, suite.settings.max_turns, false)?;
                episodes.iter().try_for_each(|episode| attempts.note_misses(episode))?;
                attempts.take_the_smallest(&episodes)?;
            }
            progress.advance(done, "");
        }
        progress.end();
        attempts.take_partial_repairs()?;
        Ok(attempts)
    }

    /// They come last, since one would stand in the way of a whole repair of the same lines.
    fn take_partial_repairs(&mut self) -> Result<()> {
        let mut partial = Vec::from_iter(self.misses.iter().filter(|miss| self.is_open(&miss.tests)));
        partial.sort_by(|one, other| other.nearness.1.total_cmp(&one.nearness.1));
        let partial =
            partial.into_iter().filter_map(|miss| Some((miss.changes.clone(), miss.seen_in_partial.clone()?)));
        for (repair, seen) in IndexMap::<_, _>::from_iter(partial).into_iter().take(MOST_PARTIAL_REPAIRS) {
            if !self.left.is_empty() && self.take(&repair, &seen, &[])?.is_none() {
                self.misses.retain(|miss| miss.changes != repair);
            }
        }
        Ok(())
    }

    fn is_open(&self, tests: &[String]) -> bool {
        self.left.iter().any(|test| tests.contains(&test.id))
    }

    /// Of those for tests that still fail. The first wins a tie, as it is for the likeliest suspect.
    pub fn nearest_miss(&self) -> Option<&Miss> {
        let open = self.misses.iter().filter(|miss| self.is_open(&miss.tests));
        open.reduce(|best, miss| if miss.nearness > best.nearness { miss } else { best })
    }

    fn note_misses(&mut self, episode: &Episode) -> Result<()> {
        for verdict in episode.turns.iter().map(|turn| &turn.verdict).filter(|one| !one.solved && !one.calls_tools) {
            let changes = changes_of(verdict)?;
            let number = |name: &str| verdict.outcome.number(name).unwrap_or_default();
            let nearness = (false, number("pass_rate"), !changes.is_empty(), -number("newly_broken"));
            let flaw = verdict.error.clone().unwrap_or_else(|| verdict.outcome.text("feedback"));
            // Only the whole suite can tell whether a test is gone, or has another id.
            let may_hold = number("pass_rate") > 0.0 || number("missing") > 0.0;
            let seen_in_partial = may_hold.then(|| seen_in(episode));
            self.misses.push(Miss { changes, flaw, tests: tests_of(&episode.example.task), nearness, seen_in_partial });
        }
        Ok(())
    }

    fn take_the_smallest(&mut self, episodes: &[Episode]) -> Result<()> {
        let codebase = self.project.codebase;
        let mut repairs = Vec::new();
        for episode in episodes.iter().filter(|episode| episode.verdict().solved) {
            let last = changes_of(episode.verdict())?;
            // An earlier answer's edits stay in the workspace, whether or not they were of any use.
            if let Some(earlier) = episode.turns.iter().rev().skip(1).find(|turn| !turn.verdict.calls_tools) {
                repairs.push((since(codebase, &last, &changes_of(&earlier.verdict)?), episode, false));
            }
            repairs.push((last, episode, true));
        }
        repairs.sort_by_cached_key(|(repair, ..)| {
            let all = repair.iter().flat_map(|(path, text)| hunks(codebase.text(path).unwrap_or_default(), text));
            all.map(|(removed, added)| (removed.len() + added.lines().count(), added.len()))
                .fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1))
        });
        for (repair, episode, is_whole) in repairs.into_iter().filter(|(repair, ..)| !repair.is_empty()) {
            let tests = tests_of(&episode.example.task);
            if !self.is_open(&tests) {
                break;
            }
            if let Some(flaw) = self.take(&repair, &seen_in(episode), &tests)?
                && is_whole
            {
                let nearness = (true, 1.0, true, 0.0);
                self.misses.push(Miss { changes: repair, flaw, tests, nearness, seen_in_partial: None });
            }
        }
        Ok(())
    }

    /// Adds the repair to the others if it mends `tests`, or at least one test, and harms nothing.
    fn take(&mut self, repair: &Changes, seen: &str, tests: &[String]) -> Result<Option<Flaw>> {
        let project = self.project;
        // What it shares with the repairs so far was checked against the prompts that gave those.
        if let Some(flaw) = project.unseen_loss(&since(project.codebase, repair, &self.changes), seen) {
            return Ok(Some(flaw));
        }
        let Some(both) = merge(project.codebase, &self.changes, &project.with_hard_links(repair)) else {
            return Ok(Some("it changes the same lines as the repair of other tests".into()));
        };
        if !self.checked.insert(both.clone()) {
            return Ok(None);
        }
        let still = match project.still_failing(&both)? {
            Ok(still) => still,
            Err(flaw) => return Ok(Some(flaw)),
        };
        let was_mended = |test: &Test| self.left.iter().all(|other| other.id != test.id);
        if let Some(test) = still.iter().find(|test| tests.contains(&test.id) || was_mended(test)) {
            return Ok(Some(format!("{} fails in a second run of the whole suite", test.id)));
        }
        if still.len() == self.left.len() {
            return Ok(Some("it mends no further test".into()));
        }
        self.changes = both;
        self.left = still;
        Ok(None)
    }
}
