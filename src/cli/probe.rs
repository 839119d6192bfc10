//! `runner probe`, in words or as JSON.

use std::time::Instant;

use anyhow::Result;

use super::console::{print, print_code};
use super::plan_text::headline;
use crate::base::system::progress::Progress;
use crate::commands::{self, Figures, Probe};
use crate::config::Loaded;
use crate::results::report::{duration, plain_table};

pub fn probe(loaded: Loaded, groups: Option<usize>, json: bool, progress: &Progress) -> Result<()> {
    let began = Instant::now();
    let job = commands::plan_probe(loaded, progress)?;
    progress.note(&headline(&job.plan));
    job.plan.warnings.iter().for_each(|warning| progress.warn(warning));
    let probe = commands::probe(&job, began, groups, progress)?;
    probe.warnings.iter().for_each(|warning| progress.warn(warning));
    Ok(if json { print_code(&serde_json::to_string_pretty(&probe)?) } else { print(&in_words(&probe)) }?)
}

fn row(name: &str, figures: &Figures) -> Vec<String> {
    let Figures { signal, always_solved, never_solved, clipped_ratio, cheat_rate, .. } = figures;
    let shares = [*signal, *always_solved, *never_solved, Some(*clipped_ratio), *cheat_rate];
    let shares = shares.map(|share| share.map_or("-".to_owned(), |share| format!("{:.0}%", 100.0 * share)));
    let varying = figures.terms.iter().filter(|(_, term)| term.varies > 0.0).map(|(name, _)| name.as_str());
    [&[name.to_owned(), figures.groups.to_string()][..], &shares, &[Vec::from_iter(varying).join(", ")]].concat()
}

fn in_words(probe: &Probe) -> String {
    let mut parts = Vec::new();
    if let Some((first, phase)) = probe.first.as_ref().zip(probe.phase) {
        let header = [
            "source",
            "groups",
            "with signal",
            "always solved",
            "never solved",
            "cut off",
            "cheats",
            "terms that vary",
        ];
        let sources = probe.sources.iter().map(|(name, figures)| row(name, figures));
        let together = (probe.sources.len() > 1).then(|| row("(first steps)", first));
        let rows = [Vec::from(header.map(String::from))].into_iter().chain(sources).chain(together);
        let after = match probe.warm_start_steps {
            0 => String::new(),
            steps => format!(", after {steps} steps of warm start"),
        };
        parts.push(format!("Groups of {}{after}\n{}", phase.in_words(), plain_table(rows)));
    }
    let times = Vec::from_iter(probe.estimated_secs.iter().map(|(part, secs)| format!("{part} {}", duration(*secs))));
    parts.push(format!(
        "The run would take about {} on this machine: {}. The probe took {}.",
        duration(probe.estimated_run_secs),
        times.join(", "),
        duration(probe.elapsed_secs)
    ));
    parts.push(Vec::from_iter(probe.advice.iter().map(|advice| format!("- {advice}"))).join("\n"));
    parts.join("\n\n").trim_end().to_owned()
}
