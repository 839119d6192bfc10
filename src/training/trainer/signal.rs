//! Notices that GRPO's signal is running out: ever more groups have equal rewards, and so teach nothing.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::has_signal;
use crate::training::rollout::Episode;

/// So many of the first groups are compared with as many of the latest.
const WINDOW: usize = 96;
/// The signal is running out if at most this share of the latest groups has any, and at most this part of the first ones' share.
const LITTLE_SIGNAL: f64 = 0.25;
const FALLEN_TO: f64 = 0.6;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Group {
    Signal,
    AllSolved,
    /// Its rewards are equal, and not all of its episodes are solved.
    Stuck,
}

/// The first groups, and then the latest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SignalMonitor {
    groups: VecDeque<Group>,
    has_warned: bool,
}

impl SignalMonitor {
    /// Notes a step's episodes, and gives a warning if one is due. There is at most one in a run.
    pub fn observe(&mut self, episodes: &[Episode], step: usize, epoch: f64) -> Option<String> {
        for group in episodes.chunk_by(|one, other| one.group == other.group) {
            let rewards = Vec::from_iter(group.iter().map(|episode| episode.reward));
            self.push(if has_signal(&rewards) {
                Group::Signal
            } else if group.iter().all(|episode| episode.verdict().solved) {
                Group::AllSolved
            } else {
                Group::Stuck
            });
        }
        self.warning(step, epoch)
    }

    fn push(&mut self, group: Group) {
        self.groups.push_back(group);
        if self.groups.len() > 2 * WINDOW {
            self.groups.remove(WINDOW);
        }
    }

    fn warning(&mut self, step: usize, epoch: f64) -> Option<String> {
        if self.has_warned || self.groups.len() < 2 * WINDOW {
            return None;
        }
        let share = |start: usize, kind: Group| {
            self.groups.range(start..start + WINDOW).filter(|group| **group == kind).count() as f64 / WINDOW as f64
        };
        let first = share(0, Group::Signal);
        let latest = share(WINDOW, Group::Signal);
        if latest > LITTLE_SIGNAL || latest >= FALLEN_TO * first {
            return None;
        }
        let solved = share(WINDOW, Group::AllSolved);
        let stuck = share(WINDOW, Group::Stuck);
        let remedy = if solved < stuck {
            "Most of the others keep failing in one way. A higher `grpo.temperature`, a lower `grpo.learning_rate` or \
             partial credit keeps their answers apart"
        } else if epoch > 1.0 {
            "Most of the others are always solved, and have been trained on before. Add new tasks rather than steps"
        } else {
            "Most of the others are always solved. Add harder tasks"
        };
        self.has_warned = true;
        Some(format!(
            "GRPO's signal is running out: at step {step}, {:.0}% of the latest groups have rewards that differ, against \
             {:.0}% at first, so more steps will add little. {remedy}",
            100.0 * latest,
            100.0 * first
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One group in `first` has signal at first, and later one in `latest`.
    fn warnings(first: usize, latest: usize, others: Group, epoch: f64) -> Vec<String> {
        let mut monitor = SignalMonitor::default();
        let observe = |number: usize| {
            let every = if number < WINDOW { first } else { latest };
            monitor.push(if number.is_multiple_of(every) { Group::Signal } else { others });
            monitor.warning(number, epoch)
        };
        (0..4 * WINDOW).filter_map(observe).collect()
    }

    #[test]
    fn a_fall_is_reported_once_with_its_cause() {
        let [warning] = &warnings(2, 8, Group::AllSolved, 0.5)[..] else { panic!() };
        assert!(warning.contains("12% of the latest") && warning.contains("50% at first"), "{warning}");
        assert!(warning.contains("harder tasks"));
        assert!(warnings(2, 8, Group::AllSolved, 3.0)[0].contains("new tasks"));
        assert!(warnings(2, 8, Group::Stuck, 3.0)[0].contains("`grpo.temperature`"));
    }

    #[test]
    fn signal_that_is_ample_or_was_always_rare_is_not_running_out() {
        assert!(warnings(1, 3, Group::Stuck, 1.0).is_empty());
        assert!(warnings(8, 8, Group::Stuck, 1.0).is_empty());
    }
}
