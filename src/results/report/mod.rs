//! Results in words and tables, made from run files alone.

mod browser;
mod evaluations;
mod gain;
pub mod page;
pub mod public;
mod run;
mod verdict;

use anyhow::Result;
use comfy_table::{Table, presets};

pub use self::run::{RunView, curves, status_in_words, write_page};
use crate::config::{Experiment, Which};
use crate::store::{Picked, SuiteResult, SuiteSummary, Summary, Tally};

pub fn number(value: Option<f64>) -> String {
    value.map_or("none".into(), |value| format!("{value:.3}"))
}

pub fn duration(secs: f64) -> String {
    match secs {
        ..9.95 => format!("{secs:.1} s"),
        ..120.0 => format!("{secs:.0} s"),
        ..7200.0 => format!("{:.1} min", secs / 60.0),
        _ => format!("{:.1} h", secs / 3600.0),
    }
}

fn solved(tally: &Tally) -> String {
    tally.solve_rate.map_or(String::new(), |rate| format!("{}/{} ({:.1}%)", tally.solved, tally.count, 100.0 * rate))
}

/// The figures that only some suites have.
fn others(result: &SuiteResult) -> Vec<String> {
    let at_once = (result.solved_within.len() > 1 && result.tally.solve_rate.is_some())
        .then(|| format!("{} at once", result.solved_within[0]));
    let is_news = |(name, value): &(&String, &Option<f64>)| {
        !name.starts_with("cheats/") && (*name != "cheat_rate" || **value > Some(0.0))
    };
    let metrics = result.metrics.iter().filter(is_news).map(|(name, value)| format!("{name} {}", number(*value)));
    at_once
        .into_iter()
        .chain(metrics)
        .chain((result.errors > 0).then(|| format!("{} unscored", result.errors)))
        .collect()
}

pub fn result_in_words(result: &SuiteResult) -> String {
    let solved = Vec::from_iter(result.tally.solve_rate.map(|_| format!("solved {}", solved(&result.tally))));
    [solved, vec![format!("mean reward {}", number(result.tally.mean_reward))], others(result)].concat().join(", ")
}

/// Columns with no lines between them.
pub fn plain_table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    Table::new().load_style(presets::NOTHING).add_rows(rows).trim_fmt()
}

pub fn markdown_table(header: &[String], rows: &[Vec<String>]) -> String {
    let plain = |row: &[String]| Vec::from_iter(row.iter().map(|cell| markdown_text(cell)));
    let rows = rows.iter().map(|row| plain(row));
    Table::new().load_style(presets::ASCII_MARKDOWN).set_header(plain(header)).add_rows(rows).to_string()
}

/// A result's part of its row.
fn cells(result: &SuiteResult, remark: Option<&str>) -> Vec<String> {
    let Tally { solve_rate_interval, mean_reward, .. } = result.tally;
    let interval = solve_rate_interval.map(|[low, high]| format!("{:.0}-{:.0}%", 100.0 * low, 100.0 * high));
    let also = Vec::from_iter(remark.map(str::to_owned).into_iter().chain(others(result))).join(", ");
    let cut_off = format!("{:.0}%", 100.0 * result.clipped_ratio);
    vec![solved(&result.tally), interval.unwrap_or_default(), number(mean_reward), cut_off, also]
}

/// `best`, unless the row of the baseline or of the final weights says the same.
fn best_apart(suite: &SuiteSummary) -> Option<&SuiteResult> {
    let best = suite.best.as_ref()?;
    let says_the_same = |other: &SuiteResult| other.step == best.step && cells(other, None) == cells(best, None);
    (![&suite.baseline, &suite.r#final].into_iter().flatten().any(says_the_same)).then_some(best)
}

/// What a reader of [`result_rows`] must know, if those have a row for `best`.
pub fn remark_on_best(summary: &Summary) -> Option<&'static str> {
    summary.suites.values().any(|suite| suite.is_best_cross_fitted && best_apart(suite).is_some()).then_some(
        "The step of best was picked on these tasks, so its figures are cross-fitted: each half of the tasks is scored at \
         the step that the other half picks.",
    )
}

/// A header, and a row for each evaluation worth showing. Nothing if there were none.
pub fn result_rows(summary: &Summary) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (name, suite) in &summary.suites {
        let is_trained = suite.r#final.as_ref().is_none_or(|result| result.step > 0);
        let label = format!("{name} ({})", suite.tasks_label());
        let row = |moment: &str, result: &SuiteResult, figures: Vec<String>| {
            [vec![label.clone(), moment.to_owned(), result.step.to_string()], figures].concat()
        };
        let whole = |moment: &str, result: &SuiteResult| row(moment, result, cells(result, None));
        rows.extend(suite.baseline.iter().filter(|_| is_trained).map(|result| whole("before", result)));
        let between = suite.between_phases().into_iter();
        rows.extend(between.map(|(phase, result)| whole(&format!("after {}", phase.in_words()), result)));
        rows.extend(best_apart(suite).map(|best| match suite.is_best_cross_fitted {
            true => row("best", best, cells(best, Some("cross-fitted"))),
            false => row("best", best, ["", "", "", "", "not measured on other tasks"].map(String::from).into()),
        }));
        let moment = if is_trained { "after" } else { "as given" };
        let remark = (suite.picked == Some(Picked::CrossFitted)).then_some("cross-fitted");
        rows.extend(suite.r#final.iter().map(|result| row(moment, result, cells(result, remark))));
    }
    if !rows.is_empty() {
        let header = ["suite", "when", "step", "solved", "95% interval", "mean reward", "cut off", "also"];
        return with_header(&header, rows);
    }
    rows
}

/// Leaves out the columns that are empty in every row.
fn with_header(header: &[&str], rows: Vec<Vec<String>>) -> Vec<Vec<String>> {
    let used = Vec::from_iter((0..header.len()).filter(|column| rows.iter().any(|row| !row[*column].is_empty())));
    let header = Vec::from_iter(header.iter().map(|name| (*name).to_owned()));
    std::iter::once(&header).chain(&rows).map(|row| used.iter().map(|column| row[*column].clone()).collect()).collect()
}

/// A header, and the result for each value of each field that a suite is broken down by. Nothing if none is.
pub fn breakdown_rows(summary: &Summary) -> Vec<Vec<String>> {
    let results = || summary.suites.values().filter_map(|suite| suite.r#final.as_ref());
    let can_solve = results().any(|result| result.tally.solve_rate.is_some());
    let is_trained = results().any(|result| result.step > 0);
    let figure = if can_solve { "solved" } else { "mean reward" };
    let show = |tally: &Tally| if can_solve { solved(tally) } else { number(tally.mean_reward) };
    let mut rows = Vec::new();
    for (name, suite) in &summary.suites {
        for (field, parts) in suite.r#final.iter().flat_map(|result| &result.by) {
            for (value, part) in parts {
                let before =
                    suite.baseline.as_ref().filter(|_| is_trained).and_then(|result| result.by.get(field)?.get(value));
                rows.push(vec![
                    name.clone(),
                    format!("{field} = {value}"),
                    before.map_or(String::new(), show),
                    show(part),
                ]);
            }
        }
    }
    let after = if is_trained { format!("{figure} after") } else { figure.to_owned() };
    if rows.is_empty() { rows } else { with_header(&["suite", "tasks", &format!("{figure} before"), &after], rows) }
}

pub struct ModelCard<'a> {
    pub experiment: &'a Experiment,
    pub summary: &'a Summary,
    /// What the folder holds, in words.
    pub contents: &'a str,
    pub is_whole: bool,
}

impl ModelCard<'_> {
    pub fn render(&self) -> Result<String> {
        let Self { experiment, summary, contents, is_whole } = *self;
        let base = experiment.model.as_ref().map(|model| model.name.as_str()).filter(|name| !name.starts_with('/'));
        let base = base.map_or(String::new(), |name| format!("base_model: {}\n", serde_json::Value::from(name)));
        let library = if is_whole { "transformers" } else { "peft" };
        let steps = match experiment.export.which {
            Which::Final => summary.steps,
            Which::Best => summary.suites.values().find_map(|suite| suite.best.as_ref()).map_or(0, |best| best.step),
        };
        let results = match result_rows(summary).split_first() {
            None => "The run evaluated nothing.".to_owned(),
            Some((header, rows)) => markdown_table(header, rows),
        };
        let remark = remark_on_best(summary).map_or(String::new(), |remark| format!("\n{remark}\n"));
        // Warnings quote tasks, paths and servers.
        let warnings = match summary.warnings.len() {
            0 => String::new(),
            count => format!("\nThe run gave {count} warning(s), which are in its `summary.json`.\n"),
        };
        let settings = toml::to_string(&public::settings(experiment))?;
        let fence = "`".repeat(3.max(1 + settings.split(|c| c != '`').map(str::len).max().unwrap_or(0)));
        Ok(format!(
            "---\n{base}library_name: {library}\npipeline_tag: text-generation\n---\n\n# {}\n\n\
             This is {contents}, after {steps} training steps with runner.\n\n## Results\n\n{results}\n{remark}{warnings}\n\
             ## Settings\n\nFolders, addresses, commands, tasks and scoring code are left out.\n\n{fence}toml\n{settings}{fence}\n",
            markdown_text(&summary.name),
        ))
    }
}

pub fn markdown_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '&' | '~' => format!("\\{c}"),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}
