//! Joins tasks that are one problem into a family, and puts each family on one side of the split.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::config::Loaded;
use crate::task::{Likeness, Task, TaskSet};

/// Something that two tasks have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Tie<'a> {
    Family(&'a str),
    Problem(&'a str),
    Prompt(u64),
    Answer(u64),
}

impl Tie<'_> {
    fn in_words(self) -> &'static str {
        match self {
            Self::Family(_) => "`holdout_by` value or id",
            Self::Problem(_) => "id",
            Self::Prompt(_) => "prompt",
            Self::Answer(_) => "reference or SFT target",
        }
    }
}

/// Whether a shared answer makes two tasks one problem.
pub fn joins_answers(loaded: &Loaded) -> bool {
    !loaded.predates_families && !loaded.experiment.eval.allow_shared_answers
}

fn is_held_out_whole(task: &Task, loaded: &Loaded) -> bool {
    let is_repository = matches!(loaded.experiment.env, crate::config::Environment::Repository { .. });
    loaded.experiment.tasks[&task.source].options().holdout >= 1.0
        || is_repository && task.label("bug_type") == crate::env::REAL_FIX
}

/// What joins the task to others, under the rules of this experiment or run.
fn ties<'a>(task: &'a Task, loaded: &Loaded) -> impl Iterator<Item = Tie<'a>> {
    let problem = (!loaded.predates_families).then_some(Tie::Problem(&task.problem));
    let prompt = task.likeness.prompt.filter(|_| !loaded.is_first_release).map(Tie::Prompt);
    let answers = task.likeness.answers.iter().filter(|_| joins_answers(loaded)).copied().map(Tie::Answer);
    let question = task.likeness.question.filter(|_| !loaded.predates_families).map(Tie::Prompt);
    prompt.into_iter().chain(question).chain(answers).chain(problem).chain([Tie::Family(&task.family)])
}

/// For each task, the first one that any chain of ties leads to.
fn firsts(tasks: &[Arc<Task>], loaded: &Loaded) -> Vec<usize> {
    fn first_of(links: &mut [usize], mut index: usize) -> usize {
        while links[index] != index {
            (links[index], index) = (links[links[index]], links[index]);
        }
        index
    }
    let (mut links, mut holders) = (Vec::from_iter(0..tasks.len()), HashMap::with_capacity(4 * tasks.len()));
    for (index, task) in tasks.iter().enumerate() {
        for tie in ties(task, loaded) {
            let holder = *holders.entry(tie).or_insert(index);
            let (one, other) = (first_of(&mut links, index), first_of(&mut links, holder));
            links[one.max(other)] = one.min(other);
        }
    }
    Vec::from_iter((0..links.len()).map(|index| first_of(&mut links, index)))
}

/// Says why, if `sides` leave to training less than half of the tasks that were drawn for it.
fn shortage(tasks: &[Arc<Task>], sides: &[bool], loaded: &Loaded) -> Option<String> {
    let drawn = tasks.iter().filter(|task| !task.held_out).count();
    let left = sides.iter().filter(|is_held_out| !**is_held_out).count();
    if 2 * left >= drawn {
        return None;
    }
    let held_out = tasks.iter().filter(|task| task.held_out);
    let holders = HashMap::<_, _>::from_iter(held_out.flat_map(|task| ties(task, loaded).map(move |tie| (tie, task))));
    let mut moved = tasks.iter().zip(sides).filter(|(task, is_held_out)| **is_held_out && !task.held_out);
    let (task, tie, other) =
        moved.find_map(|(task, _)| ties(task, loaded).find_map(|tie| Some((task, tie, holders.get(&tie)?))))?;
    Some(format!(
        "{} of {drawn} training tasks have moved to the held-out side, since they are the same problems as tasks there; \
         for one, {} has the {} of {}",
        drawn - left,
        task.subject,
        tie.in_words(),
        other.subject
    ))
}

/// A family takes the side of its first task, so the share stays as asked; but a source that is held out whole keeps all of
/// its tasks, and a `holdout_by` value is held out if any source does so. Returns the cause if training is left short.
pub fn join_families(set: &mut TaskSet, loaded: &Loaded) -> Option<String> {
    let tasks = &set.tasks;
    let held_out = HashSet::<&String>::from_iter(tasks.iter().filter(|task| task.held_out).map(|task| &task.family));
    let mut sides = Vec::from_iter(tasks.iter().map(|task| held_out.contains(&task.family)));
    let firsts = firsts(tasks, loaded);
    // Holding out the only problem would leave nothing to train on.
    if !loaded.predates_families && sides.contains(&false) && firsts.iter().all(|first| *first == 0) {
        sides[0] = false;
    }
    tasks.iter().zip(&firsts).for_each(|(task, first)| sides[*first] |= is_held_out_whole(task, loaded));
    let sides = Vec::from_iter(firsts.iter().map(|first| sides[*first]));
    let shortage = shortage(tasks, &sides, loaded);
    set.split_anew(|index, _| sides[index]);
    if !loaded.predates_families {
        for (index, first) in firsts.into_iter().enumerate().filter(|(index, first)| index != first) {
            Arc::make_mut(&mut set.tasks[index]).family = set.tasks[first].family.clone();
        }
    }
    shortage
}

/// Warns of held-out tasks that have a training task's prompt or answer, in a run that keeps its earlier split.
pub fn duplicates(set: &TaskSet, loaded: &Loaded) -> Option<String> {
    fn likenesses(task: &Task) -> impl Iterator<Item = Tie<'_>> {
        let Likeness { prompt, question, answers, .. } = &task.likeness;
        prompt.iter().chain(question).copied().map(Tie::Prompt).chain(answers.iter().copied().map(Tie::Answer))
    }
    let (held_out, training): (Vec<_>, Vec<_>) = set.tasks.iter().partition(|task| task.held_out);
    if !loaded.predates_families || loaded.experiment.eval.allow_shared_answers {
        return None;
    }
    let seen = HashMap::<_, _>::from_iter(training.iter().flat_map(|task| likenesses(task).map(|tie| (tie, &task.id))));
    let found =
        held_out.iter().filter_map(|task| likenesses(task).find_map(|tie| Some((&task.id, tie, seen.get(&tie)?))));
    let found = Vec::from_iter(found);
    let (one, tie, other) = found.first()?;
    Some(format!(
        "{} of {} held-out tasks duplicate a training task: `{one}` has the {} of `{other}`",
        found.len(),
        held_out.len(),
        tie.in_words()
    ))
}

/// Says why a source's `holdout` holds out no task.
pub fn unheld(set: &TaskSet, loaded: &Loaded, source: &str) -> String {
    let tasks = Vec::from_iter(set.tasks.iter().filter(|task| task.source == source));
    let is_in_all = |answer: &u64| tasks.iter().all(|task| task.likeness.answers.contains(answer));
    let cause = if joins_answers(loaded) && tasks.len() > 1 && tasks[0].likeness.answers.iter().any(is_in_all) {
        "all have one answer, and so are one problem; `eval.allow_shared_answers = true` splits them anyway"
    } else {
        "the source has too few different problems for that share"
    };
    format!("`tasks.{source}.holdout` holds out no task: {cause}")
}
