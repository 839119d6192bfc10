//! Results in words and tables, made from run files alone.

mod changes;
pub mod page;
mod run;

use anyhow::Result;
use comfy_table::{Table, presets};

pub use self::run::{RunView, curves, status_in_words, write_page};
use crate::config::{CommandLine, Environment, Experiment, Source, Which};
use crate::store::{SuiteResult, Summary, Tally};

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
    format!("{}/{} ({:.1}%)", tally.solved, tally.count, 100.0 * tally.solve_rate)
}

/// The figures that only some suites have.
fn others(result: &SuiteResult) -> Vec<String> {
    let at_once = (result.solved_within.len() > 1).then(|| format!("{} at once", result.solved_within[0]));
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
    let first = format!("solved {}, mean reward {}", solved(&result.tally), number(result.tally.mean_reward));
    [vec![first], others(result)].concat().join(", ")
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

/// A header, and a row for each evaluation worth showing. Nothing if there were none.
pub fn result_rows(summary: &Summary) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (name, suite) in &summary.suites {
        let step = |result: &Option<SuiteResult>| result.as_ref().map(|result| result.step);
        let is_trained = step(&suite.r#final) != Some(0);
        let moments = [
            ("before", &suite.baseline, is_trained),
            ("after SFT", &suite.after_sft, true),
            ("best", &suite.best, step(&suite.best) != step(&suite.r#final) && step(&suite.best) != Some(0)),
            (if is_trained { "after" } else { "as given" }, &suite.r#final, true),
        ];
        for (moment, result) in
            moments.into_iter().filter_map(|(moment, result, shown)| Some((moment, result.as_ref().filter(|_| shown)?)))
        {
            let (suite, cut_off) =
                (format!("{name} ({})", suite.tasks_label()), format!("{:.0}%", 100.0 * result.clipped_ratio));
            let [low, high] = result.tally.solve_rate_interval.map(|end| 100.0 * end);
            let figures =
                [solved(&result.tally), format!("{low:.0}-{high:.0}%"), number(result.tally.mean_reward), cut_off];
            rows.push(
                [&[suite, moment.into(), result.step.to_string()][..], &figures, &[others(result).join(", ")]].concat(),
            );
        }
    }
    if !rows.is_empty() {
        let header = ["suite", "when", "step", "solved", "95% interval", "mean reward", "cut off", "also"];
        let width = header.len() - usize::from(rows.iter().all(|row| row[header.len() - 1].is_empty()));
        rows.insert(0, header.map(String::from).into());
        rows.iter_mut().for_each(|row| row.truncate(width));
    }
    rows
}

/// A header, and the tasks solved for each value of each field that a suite is broken down by. Nothing if none is.
pub fn breakdown_rows(summary: &Summary) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (name, suite) in &summary.suites {
        for (field, parts) in suite.r#final.iter().flat_map(|result| &result.by) {
            for (value, part) in parts {
                let before = suite.baseline.as_ref().and_then(|result| result.by.get(field)?.get(value));
                rows.push(vec![
                    name.clone(),
                    format!("{field} = {value}"),
                    before.map_or(String::new(), solved),
                    solved(part),
                ]);
            }
        }
    }
    if !rows.is_empty() {
        rows.insert(0, ["suite", "tasks", "solved before", "solved after"].map(String::from).into());
    }
    rows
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
        let warnings: String =
            summary.warnings.iter().map(|warning| format!("\nWarning: {}\n", markdown_text(warning))).collect();
        let settings = toml::to_string(&without_private_parts(experiment))?;
        let fence = "`".repeat(3.max(1 + settings.split(|c| c != '`').map(str::len).max().unwrap_or(0)));
        Ok(format!(
            "---\n{base}library_name: {library}\npipeline_tag: text-generation\n---\n\n# {}\n\n\
             This is {contents}, after {steps} training steps with runner.\n\n## Results\n\n{results}\n{warnings}\n\
             ## Settings\n\nFolders, addresses, commands and inline tasks are left out.\n\n{fence}toml\n{settings}{fence}\n",
            markdown_text(&summary.name),
        ))
    }
}

/// A card gets published, so it names files without their folders and shows no task, server or command.
pub fn without_private_parts(experiment: &Experiment) -> Experiment {
    let mut public = experiment.clone().without_folders();
    for source in public.tasks.values_mut() {
        match source {
            Source::Inline { rows, .. } | Source::Openenv { rows: Some(rows), .. } => rows.clear(),
            Source::Command { program, .. } => program.command = CommandLine::Words(Vec::new()),
            _ => {}
        }
    }
    match &mut public.env {
        Environment::Openenv { remote, .. } => remote.server.url.clear(),
        Environment::Command { program, .. } => program.command = CommandLine::Words(Vec::new()),
        Environment::Stdio { toolchain, .. } => {
            toolchain
                .build
                .iter_mut()
                .chain(&mut toolchain.run)
                .for_each(|line| *line = CommandLine::Words(Vec::new()));
        }
        _ => {}
    }
    public.sandbox.requirements.retain(|line| !line.contains('/'));
    for name in public.model.iter_mut().flat_map(|model| std::iter::once(&mut model.name).chain(&mut model.adapter)) {
        if name.starts_with('/') {
            *name = name.rsplit('/').next().unwrap_or_default().to_owned();
        }
    }
    public
}

pub fn markdown_text(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '&' | '~' => format!("\\{c}"),
        c if c.is_control() => " ".into(),
        c => c.into(),
    };
    text.chars().map(escape).collect()
}
