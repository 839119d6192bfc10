//! Reads a file of rows, in the format that its ending names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{parquet, table};
use crate::config::{ColumnType, HUB_PREFIX, files_named};
use crate::data::{self, Data, Rows};
use crate::error::{Refusal, quoted_list, refusal};
use crate::hub::dataset::{self, Files};
use crate::system::progress::Progress;

/// For the columns of a table, whose cells do not say what they are.
pub type ColumnTypes = BTreeMap<String, ColumnType>;

/// `path` may be a pattern, or an address on the hub.
pub fn read_rows(path: &Path, types: &ColumnTypes, progress: &Progress) -> Result<Rows, Refusal> {
    match path.to_str().filter(|address| address.starts_with(HUB_PREFIX)) {
        Some(address) => read_all(&dataset::addressed(address, progress)?, types, progress),
        None => match &files_named(path)[..] {
            [] => Err(refusal(format!("no file matches {}", path.display()))),
            [file] => read_file(file, file, types, progress),
            files => read_all(
                &Files::from_iter(files.iter().map(|file| (file.display().to_string(), file.clone()))),
                types,
                progress,
            ),
        },
    }
}

pub fn read_all(files: &Files, types: &ColumnTypes, progress: &Progress) -> Result<Rows, Refusal> {
    let sizes = files.iter().flat_map(|(_, local)| local.metadata()).map(|file| file.len());
    data::check_size(Path::new("the data set"), sizes.sum(), data::MAX_FILE_BYTES)?;
    let mut rows = Rows::new();
    for (address, local) in files {
        rows.extend(read_file(local, Path::new(address), types, progress)?);
    }
    Ok(rows)
}

/// `path` is what to call the file.
fn read_file(local: &Path, path: &Path, types: &ColumnTypes, progress: &Progress) -> Result<Rows, Refusal> {
    let unreadable = |error: &dyn std::fmt::Display| refusal(format!("cannot read {}: {error}", path.display()));
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let (inner, packing) =
        name.rsplit_once('.').filter(|(_, ending)| ["gz", "zst"].contains(ending)).unwrap_or((&name, ""));
    let text = || {
        let file = || File::open(local).map_err(|error| unreadable(&error));
        let unpacked: Box<dyn Read> = match packing {
            "gz" => Box::new(flate2::read::MultiGzDecoder::new(file()?)),
            "zst" => Box::new(zstd::Decoder::new(file()?).map_err(|error| unreadable(&error))?),
            _ => return data::read_text(local).map(without_fences),
        };
        data::read_from(unpacked, path, data::MAX_FILE_BYTES).map(without_fences)
    };
    match inner.rsplit_once('.').map_or("", |(_, ending)| ending) {
        "parquet" => parquet::read(local, path).map_err(|error| unreadable(&error)),
        ending @ ("csv" | "tsv") => table::parse(&text()?, path, ending == "tsv", types, progress),
        "json" => json(&text()?, path),
        "xlsx" | "xls" | "ods" | "arrow" | "zip" | "bz2" | "xz" | "yaml" | "yml" => {
            Err(unreadable(&"this format is not read")
                .help("save it as CSV, JSON Lines or Parquet, or pack it with gzip or zstd"))
        }
        _ => text().and_then(|text| {
            if text.trim_start().starts_with('[') { json(&text, path) } else { data::parse_rows(&text, path) }
        }),
    }
}

/// For a file that was copied from a chat or a page. Lines keep their numbers.
fn without_fences(text: String) -> String {
    let inner = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("\n```")?.split_once('\n'));
    let above = text[..text.len() - text.trim_start().len()].matches('\n').count() + 1;
    inner.map(|(_, rows)| "\n".repeat(above) + rows).unwrap_or(text)
}

fn json(text: &str, path: &Path) -> Result<Rows, Refusal> {
    let is_json = |text: &str| serde_json::from_str::<&RawValue>(text).is_ok();
    match serde_json::from_str(text) {
        Ok(whole) => listed(whole, &path.display().to_string()),
        // `datasets` writes JSON Lines under this ending.
        Err(_) if text.trim_start().lines().next().is_some_and(is_json) => data::parse_rows(text, path),
        Err(error) => {
            let problem = data::explain_json(&error, text);
            Err(refusal(format!("this is not valid JSON: {problem}")).at(format!(
                "{}:{}",
                path.display(),
                error.line()
            )))
        }
    }
}

/// The rows of a list, or of the one list of objects in an object.
pub fn listed(whole: &RawValue, name: &str) -> Result<Rows, Refusal> {
    let is_rows =
        |value: &RawValue| value.get().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
    let none = || refusal(format!("{name} holds no list of objects"));
    if let Ok(mut fields) = serde_json::from_str::<IndexMap<String, &RawValue>>(whole.get()) {
        fields.retain(|_, value| is_rows(value));
        return match fields.len() {
            1 => listed(fields[0], name),
            0 => Err(none()),
            _ => Err(refusal(format!("{name} holds several lists of objects: {}", quoted_list(fields.keys())))),
        };
    }
    let items: Vec<&RawValue> = serde_json::from_str(whole.get()).map_err(|_| none())?;
    let row = |(number, item): (usize, &RawValue)| {
        let place = format!("{name}, row {number}");
        data::check_row_size(item.get().len()).map_err(|problem| problem.at(&place))?;
        match Data::parse(item.get()) {
            Ok(Data::Map(fields)) => Ok((place, fields)),
            Ok(_) => Err(refusal("this row is not a JSON object").at(place)),
            Err(error) => Err(refusal(format!("this row is not valid JSON: {error}")).at(place)),
        }
    };
    (1..).zip(items).map(row).collect()
}
