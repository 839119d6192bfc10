//! Reads CSV and TSV as spreadsheets save them, into the same rows that JSON would give. `docs/tasks.md` has the rules.

mod columns;
mod layout;

use std::path::Path;

use csv::StringRecord;

use self::layout::{Layout, filled};
use super::files::ColumnTypes;
use crate::data::{Fields, Rows, check_row_size};
use crate::error::{Refusal, refusal};
use crate::system::progress::Progress;

const TOTALS: [&str; 7] = ["total", "totals", "grand total", "subtotal", "sum", "average", "mean"];

pub fn parse(text: &str, path: &Path, is_tsv: bool, types: &ColumnTypes, progress: &Progress) -> Result<Rows, Refusal> {
    let place = |record: &StringRecord| format!("{}:{}", path.display(), layout::line_of(record, text));
    let mut layout = Layout::find(text, is_tsv).map_err(|problem| problem.at(path.display()))?;
    if let Some(record) = layout.badly_quoted(text) {
        // Plain TSV has no quoting, so there a quote is a character like any other.
        layout.has_quoting = false;
        if layout.separator != b'\t' {
            return Err(refusal("a quote in this row is never closed, or text follows the one that closes it")
                .at(place(&record))
                .help("put quotes around the whole cell, and double each quote inside it"));
        }
    }
    let mut records = layout.records(text);
    for title in records.by_ref().take(layout.titles).filter(|title| filled(title) > 1) {
        progress.warn(&format!("{} is taken for a title above the header", place(&title)));
    }
    let Some(names) = records.next() else { return Ok(Rows::new()) };
    let mut records = Vec::from_iter(records.filter(|record| *record != names));
    if let Some(total) = is_total(&records).then(|| records.pop()).flatten() {
        progress.warn(&format!("{} is a row of totals, and is left out", place(&total)));
    }
    for record in &records {
        check_row_size(record.as_slice().len()).map_err(|problem| problem.at(place(record)))?;
        if record.len() == 1 && filled(&names) > 1 {
            return Err(refusal(format!("this row has one cell, and the header has {}", names.len()))
                .at(place(record))
                .help("remove it if it is a note; a cell that holds a line end needs quotes around it"));
        }
    }

    let mut rows: Rows = records.iter().map(|record| (place(record), Fields::new())).collect();
    let mut seen = Vec::new();
    // Someone who types `id, text` does the same in every row.
    let is_spaced = names.iter().skip(1).all(|name| name.starts_with(' '));
    for column in 0..records.iter().map(StringRecord::len).chain([names.len()]).max().unwrap_or(0) {
        let cells = records.iter().map(|record| record.get(column).unwrap_or_default());
        let cells = Vec::from_iter(
            cells.map(|cell| cell.strip_prefix(' ').filter(|_| is_spaced && column > 0).unwrap_or(cell)),
        );
        let typed = names.get(column).unwrap_or_default().trim();
        let name = plain_name(typed);
        match cells.iter().position(|cell| !cell.trim().is_empty()) {
            // pandas writes its index as a first column without a name.
            Some(row) if name.is_empty() && column > 0 => {
                return Err(refusal(format!("this row has a cell in column {}, which has no name", column + 1))
                    .at(&rows[row].0)
                    .help("a cell that holds the separator or a line end needs quotes around it"));
            }
            _ if name.is_empty() => continue,
            _ if seen.contains(&name) => {
                return Err(refusal(format!("two columns are named `{name}`")).at(place(&names)));
            }
            _ => seen.push(name.clone()),
        }
        let given = types.iter().find(|(other, _)| plain_name(other) == name).map(|(_, kind)| *kind);
        let values = columns::read(&name, given, &cells, layout.separator == b';', progress)
            .map_err(|(row, problem)| problem.at(&rows[row].0))?;
        for ((_, fields), value) in rows.iter_mut().zip(values) {
            fields.extend([(name.clone(), value.clone()), (typed.to_owned(), value)]);
        }
    }
    Ok(rows)
}

pub fn plain_name(typed: &str) -> String {
    typed.to_lowercase().replace(' ', "_")
}

/// A last row that starts with a word such as "Total", and leaves a cell blank that every other row fills.
fn is_total(records: &[StringRecord]) -> bool {
    let [others @ .., last] = records else { return false };
    let is_blank = |record: &StringRecord, column| record.get(column).is_none_or(|cell: &str| cell.trim().is_empty());
    let first = last.iter().map(str::trim).find(|cell| !cell.is_empty()).unwrap_or_default();
    TOTALS.contains(&first.trim_end_matches(':').to_lowercase().as_str())
        && others.first().is_some_and(|first| {
            (0..first.len()).any(|column| is_blank(last, column) && others.iter().all(|row| !is_blank(row, column)))
        })
}
