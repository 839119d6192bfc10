//! A project's files and its survey as one `.tar.gz`, so that tasks stay valid while the project moves on.

use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use super::{Files, MAX_BYTES, Survey};

const SURVEY: &str = ".runner/survey.json";

pub fn write(files: &Files, survey: &Survey) -> Result<Vec<u8>> {
    let (mut archive, survey) =
        (tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default())), serde_json::to_vec(survey)?);
    for (path, bytes) in files.iter().map(|(path, bytes)| (path.as_str(), &**bytes)).chain([(SURVEY, &*survey)]) {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, bytes)?;
    }
    Ok(archive.into_inner()?.finish()?)
}

pub fn read(path: &Path) -> Result<(Files, Option<Survey>)> {
    const NOT_ONE: &str = "it is neither a folder nor a snapshot that `runner init --repo` wrote";
    let (mut archive, mut files) =
        (tar::Archive::new(GzDecoder::new(std::fs::File::open(path)?).take(2 * MAX_BYTES)), Files::new());
    for entry in archive.entries()? {
        let (mut entry, mut bytes) = (entry.context(NOT_ONE)?, Vec::new());
        let name = entry.path()?.into_owned();
        ensure!(name.components().all(|part| matches!(part, Component::Normal(_))), NOT_ONE);
        entry.read_to_end(&mut bytes)?;
        files.insert(name.to_string_lossy().into_owned(), bytes.into());
    }
    let survey: Survey = serde_json::from_slice(&files.remove(SURVEY).context(NOT_ONE)?)?;
    let mut indexes = survey.functions.iter().flat_map(|function| &function.tests);
    ensure!(indexes.all(|index| *index < survey.tests.len()), "its survey is damaged");
    Ok((files, Some(survey)))
}
