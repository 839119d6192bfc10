//! `runner score`: the reward for given completions, with no model.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};
use serde::Serialize;

use super::console::print_code;
use crate::config::Loaded;
use crate::data::{Data, Fields};
use crate::error::{Refusal, quoted_list, refusal};
use crate::judge::{Attempt, Verdict};
use crate::plan::Checked;
use crate::progress::Progress;
use crate::task::{Task, read_rows};

/// Answers scored at once, for each thread. Their lines are printed before the next ones start.
const ANSWERS_PER_THREAD: usize = 16;

pub fn score(loaded: Loaded, answers: &Path, progress: &Progress) -> Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        task_id: &'a Data,
        #[serde(flatten)]
        verdict: Verdict,
    }
    let checked = Checked::new(loaded, progress)?;
    let rows = read_rows(answers, &["task_id", "completion"], progress)?;
    if rows.is_empty() {
        return Err(refusal(format!("{} holds no answers", answers.display())).into());
    }
    let tasks: HashMap<&str, &Task> = checked.tasks.tasks.iter().map(|task| (task.id.as_str(), &**task)).collect();
    let answers = rows.iter().map(|(place, row)| read_answer(row, &tasks).map_err(|problem| problem.at(place)));
    let answers = answers.collect::<Result<Vec<_>, _>>()?;
    let (judge, mut unscored, mut broken) = (&checked.judge, 0, None);
    judge.start()?;
    judge.warning().iter().for_each(|warning| progress.warn(warning));
    let batch = ANSWERS_PER_THREAD * rayon::current_num_threads();
    for (rows, answers) in rows.chunks(batch).zip(answers.chunks(batch)) {
        for ((_, row), verdict) in rows.iter().zip(judge.score_given(answers, judge.tolerance(batch))?) {
            unscored += usize::from(verdict.error.is_some());
            broken = broken.or(verdict.error.clone().filter(|_| verdict.is_tasks_fault));
            print_code(&serde_json::to_string(&Line { task_id: &row["task_id"], verdict })?)?;
        }
    }
    let problem = format!("{unscored} of {} answers could not be scored; their `error` says why", rows.len());
    match broken {
        Some(cause) => Err(refusal(format!("{problem}. For one, {cause}")).into()),
        None if unscored > 0 => bail!(problem),
        None => Ok(()),
    }
}

fn read_answer<'a>(row: &'a Fields, tasks: &HashMap<&str, &'a Task>) -> Result<Attempt<'a>, Refusal> {
    let (Some(id), Some(Data::Text(completion))) = (row.get("task_id").and_then(Data::as_name), row.get("completion"))
    else {
        return Err(refusal("an answer needs a `task_id` and a `completion`, which is text")
            .help(format!("this one has {}", quoted_list(row.keys()))));
    };
    let unknown =
        || refusal(format!("there is no task `{id}`")).suggest(id, std::collections::BTreeSet::from_iter(tasks.keys()));
    let turn = row
        .get("turn")
        .filter(|turn| **turn != Data::Null)
        .map_or(Some(1), |turn| turn.decode().ok().filter(|turn| *turn > 0));
    let turn = turn.ok_or_else(|| refusal("an answer's `turn` must be a whole number, counted from 1"))?;
    Ok(Attempt { turn, ..Attempt::given(tasks.get(id).ok_or_else(unknown)?, completion) })
}
