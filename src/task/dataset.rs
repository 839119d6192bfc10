//! A source that names a data set on the hub, with the arguments of `load_dataset`.

use std::sync::LazyLock;

use regex::Regex;

use super::files::read_all;
use crate::config::{Dataset, Loaded, Source, SourceOptions};
use crate::data::Rows;
use crate::error::{Refusal, refusal};
use crate::hub::dataset;
use crate::system::progress::Progress;

/// Sets each data set's revision to its commit, so that a resume reads the same rows.
pub fn pin_datasets(Loaded { experiment, origins, .. }: &mut Loaded, progress: &Progress) -> Result<(), Refusal> {
    for (name, source) in &mut experiment.tasks {
        if let Source::Dataset { dataset: Dataset { path, revision, .. }, .. } = source {
            let opened = dataset::Dataset::open(path, revision.as_deref(), progress);
            *revision =
                Some(opened.map_err(|problem| problem.at(origins.place(&format!("tasks.{name}.path"))))?.commit);
        }
    }
    Ok(())
}

/// `split` is such as `train`, `train[:10%]`, `test[100:200]` or `train+test`.
pub fn read(settings: &Dataset, options: &SourceOptions, progress: &Progress) -> Result<Rows, Refusal> {
    static PART: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^([\w.]+)(?:\[(-?\d{1,15}%?)?:(-?\d{1,15}%?)?\])?$").expect("a valid pattern"));
    let (dataset, mut all) =
        (dataset::Dataset::open(&settings.path, settings.revision.as_deref(), progress)?, Rows::new());
    for part in settings.split.split('+').map(str::trim) {
        let found = PART.captures(part).ok_or_else(|| {
            refusal(format!("`{part}` names no split")).help("write one as `train`, `train[:100]` or `train[10%:20%]`")
        })?;
        let mut rows = read_all(&dataset.split(settings.name.as_deref(), &found[1])?, &options.column_types, progress)?;
        let [start, end] = [(2, 0), (3, rows.len())]
            .map(|(group, open)| found.get(group).map_or(open, |bound| index(bound.as_str(), rows.len())));
        all.extend(rows.drain(start..end.max(start)));
    }
    Ok(all)
}

fn index(bound: &str, count: usize) -> usize {
    let (number, count) = (bound.trim_end_matches('%').parse::<f64>().expect("the pattern holds"), count as f64);
    let index = if bound.ends_with('%') { (number * count / 100.0).round_ties_even() } else { number };
    (if index < 0.0 { count + index } else { index }).clamp(0.0, count) as usize
}
