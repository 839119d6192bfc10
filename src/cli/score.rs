//! `runner score`: the reward for given completions or for a run's episodes, with no model.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::console::{print_code, tell};
use crate::chat::tool_calls::Syntax;
use crate::config::{ColumnType, Loaded};
use crate::data::{Data, Fields};
use crate::env::{Attempt, Earlier};
use crate::error::{Refusal, quoted_list, refusal};
use crate::math::stats::mean_with_unscored;
use crate::plan::Checked;
use crate::report::{number, plain_table};
use crate::reward::{Scorer, Verdict};
use crate::store::RunFiles;
use crate::system::progress::Progress;
use crate::task::{Task, read_rows};

/// Answers scored at once, for each thread. Their lines are printed before the next ones start.
const ANSWERS_PER_THREAD: usize = 16;

struct Answer<'a> {
    task: &'a Task,
    row: &'a Fields,
    /// The number of the first of `turns`.
    first_turn: usize,
    turns: Vec<Turn>,
    /// What a run gave the episode.
    recorded: Option<Figures>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Turn {
    completion: String,
    feedback: String,
    starts_in_thinking: bool,
    calls_tools: bool,
    completion_ids: Option<Vec<u32>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Figures {
    reward: Option<f64>,
    solved: bool,
    terms: IndexMap<String, Option<f64>>,
    #[serde(skip_serializing)]
    error: Option<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    labels: IndexMap<&'a str, &'a Data>,
    #[serde(flatten)]
    verdict: &'a Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    recorded: &'a Option<Figures>,
}

/// `answers` may be a run directory.
pub fn score(loaded: Loaded, answers: &Path, progress: &Progress) -> Result<()> {
    let checked = Checked::new(loaded, progress)?;
    let path = if answers.is_dir() { RunFiles::open(answers)?.episodes() } else { answers.to_owned() };
    let texts = ["task_id", "completion"].map(|name| (name.to_owned(), ColumnType::Text));
    let rows = read_rows(&path, &texts.into(), progress)?;
    if rows.is_empty() {
        return Err(refusal(format!("{} holds no answers", path.display())).into());
    }
    let tasks: HashMap<&str, &Task> = checked.tasks.tasks.iter().map(|task| (task.id.as_str(), &**task)).collect();
    let answers = rows.iter().map(|(place, row)| read_answer(row, &tasks).map_err(|problem| problem.at(place)));
    let answers = answers.collect::<Result<Vec<_>, _>>()?;
    let (scorer, mut scored, mut broken, mut can_solve) = (&checked.scorer, Vec::new(), None, false);
    scorer.start()?;
    scorer.warning().iter().for_each(|warning| progress.warn(warning));
    let size = ANSWERS_PER_THREAD * rayon::current_num_threads();
    for batch in answers.chunks(size) {
        for (Answer { row, recorded, .. }, verdict) in
            batch.iter().zip(score_batch(scorer, batch, scorer.tolerance(size))?)
        {
            let names = if recorded.is_some() { &["phase", "step", "suite", "task_id"][..] } else { &["task_id"] };
            let labels = names.iter().filter_map(|name| Some((*name, row.get(*name)?))).collect();
            print_code(&serde_json::to_string(&Line { labels, verdict: &verdict, recorded })?)?;
            broken = broken.or(verdict.error.clone().filter(|_| verdict.is_tasks_fault));
            can_solve |= verdict.knows_solved;
            let Verdict { reward, solved, terms, error, .. } = verdict;
            scored.push(Figures { reward, solved, terms: terms.into_iter().collect(), error });
        }
    }
    tell(&summary(&scored, answers.iter().map(|answer| answer.recorded.clone()).collect(), can_solve));
    let unscored = scored.iter().filter(|figures| figures.error.is_some()).count();
    let problem = format!("{unscored} of {} answers could not be scored; their `error` says why", rows.len());
    match broken {
        Some(cause) => Err(refusal(format!("{problem}. For one, {cause}")).into()),
        None if unscored > 0 => bail!(problem),
        None => Ok(()),
    }
}

/// Each answer's last verdict, with the reward of its whole episode. An episode ends where it would have under this reward.
fn score_batch(scorer: &Scorer, batch: &[Answer], tolerated: usize) -> Result<Vec<Verdict>> {
    let mut verdicts = Vec::from_iter(batch.iter().map(|_| Vec::<Verdict>::new()));
    for turn in 0..batch.iter().map(|answer| answer.turns.len()).max().unwrap_or(0) {
        let goes_on =
            |index: &usize| turn < batch[*index].turns.len() && verdicts[*index].last().is_none_or(|last| !last.done);
        let live = Vec::from_iter((0..batch.len()).filter(goes_on));
        let attempt = |&index: &usize| {
            let Answer { task, first_turn, turns, .. } = &batch[index];
            let earlier = turns.iter().zip(&verdicts[index]);
            let earlier = earlier.map(|(turn, verdict)| Earlier {
                completion: &turn.completion,
                action: verdict.action.as_ref(),
                feedback: &turn.feedback,
                calls_tools: turn.calls_tools,
            });
            Attempt {
                turn: first_turn + turn,
                earlier: earlier.collect(),
                tokens: turns[turn].completion_ids.as_deref(),
                is_thinking: turns[turn].starts_in_thinking,
                ..Attempt::given(task, &turns[turn].completion)
            }
        };
        let calls_tools = |index: &usize| batch[*index].turns[turn].calls_tools && turn + 1 < batch[*index].turns.len();
        let (callers, live): (Vec<_>, Vec<_>) = live.into_iter().partition(calls_tools);
        let mut scored = scorer.score_given(&Vec::from_iter(live.iter().map(attempt)), tolerated)?;
        // The calls are made again for the sake of their edits.
        for attempt in callers.iter().map(attempt) {
            let results = scorer.tools.as_ref().map(|tools| tools.call(&scorer.executor, &attempt, Syntax::Bare));
            scored.push(Verdict::of_tool_calls(results.transpose()?.flatten().and_then(|results| results.action)));
        }
        live.into_iter().chain(callers).zip(scored).for_each(|(index, verdict)| verdicts[index].push(verdict));
    }
    let conclude = |(answer, mut turns): (&Answer, Vec<Verdict>)| {
        let total = answer.recorded.is_some().then(|| scorer.total(turns.iter()));
        let mut last = turns.pop().expect("an answer has a turn");
        last.reward = total.unwrap_or(last.reward);
        last
    };
    Ok(batch.iter().zip(verdicts).map(conclude).collect())
}

fn summary(scored: &[Figures], recorded: Option<Vec<Figures>>, can_solve: bool) -> String {
    let columns = Vec::from_iter(recorded.as_deref().into_iter().chain([scored]));
    let row = |name: &str, figure: &dyn Fn(&[Figures]) -> String| {
        Vec::from_iter([name.to_owned()].into_iter().chain(columns.iter().map(|column| figure(column))))
    };
    let mean_of = |all: &[Figures], value: &dyn Fn(&Figures) -> Option<f64>| {
        let unscored = all.iter().filter(|figures| figures.error.is_some()).count();
        number(
            mean_with_unscored(all.iter().filter_map(value), unscored)
                .filter(|_| all.iter().any(|one| value(one).is_some())),
        )
    };
    let headings = if recorded.is_some() { &["in the run", "now"][..] } else { &[""] };
    let mut rows = vec![Vec::from_iter(
        [format!("{} answers", scored.len())].into_iter().chain(headings.iter().map(|name| (*name).into())),
    )];
    rows.extend(
        can_solve.then(|| row("solved", &|all| all.iter().filter(|figures| figures.solved).count().to_string())),
    );
    rows.push(row("mean reward", &|all| mean_of(all, &|figures| figures.reward)));
    for term in
        indexmap::IndexSet::<_>::from_iter(columns.iter().flat_map(|all| all.iter()).flat_map(|one| one.terms.keys()))
    {
        rows.push(row(&format!("  {term}"), &|all| mean_of(all, &|figures| *figures.terms.get(term)?)));
    }
    let changed = recorded.iter().flatten().zip(scored).filter(|(then, now)| then.reward != now.reward).count();
    plain_table(rows) + &recorded.as_ref().map_or(String::new(), |_| format!("\n{changed} of them get another reward"))
}

fn read_answer<'a>(row: &'a Fields, tasks: &HashMap<&str, &'a Task>) -> Result<Answer<'a>, Refusal> {
    let incomplete = || {
        refusal("an answer needs a `task_id` and a `completion`, which is text")
            .help(format!("this one has {}", quoted_list(row.keys())))
    };
    let id = row.get("task_id").and_then(Data::as_name).ok_or_else(incomplete)?;
    let (turns, recorded) = match (row.get("completion"), row.get("turns")) {
        (Some(Data::Text(completion)), _) => (vec![Turn { completion: completion.clone(), ..Turn::default() }], None),
        (None, Some(turns)) => {
            let turns = turns.decode::<Vec<Turn>>().ok().filter(|turns| !turns.is_empty());
            (turns.ok_or_else(incomplete)?, Some(Data::Map(row.clone()).decode().map_err(|_| incomplete())?))
        }
        _ => return Err(incomplete()),
    };
    let unknown = || refusal(format!("there is no task `{id}`")).suggest(id, BTreeSet::from_iter(tasks.keys()));
    let turn = row.get("turn").filter(|turn| **turn != Data::Null);
    let first_turn = turn.map_or(Some(1), |turn| turn.decode().ok().filter(|turn| *turn > 0));
    let first_turn = first_turn.ok_or_else(|| refusal("an answer's `turn` must be a whole number, counted from 1"))?;
    Ok(Answer { task: tasks.get(id).ok_or_else(unknown)?, row, first_turn, turns, recorded })
}
