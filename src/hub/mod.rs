//! Downloads from the Hugging Face hub, uploads to it, and its errors in words.

mod upload;

use std::path::PathBuf;
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoType};

pub use self::upload::{Destination, check_name, check_token, holds_weights};
use crate::error::{Refusal, refusal};
use crate::progress::{Progress, Unit};

/// Smaller downloads finish without a word.
const SHOWN_BYTES: u64 = 8 << 20;
/// A download that has sent nothing for this long has broken off.
const SILENCE: Duration = Duration::from_secs(60);
const ATTEMPTS: usize = 3;

pub fn connect() -> Result<HFClientSync, HFError> {
    let client = reqwest::Client::builder().user_agent(concat!("runner/", env!("CARGO_PKG_VERSION")));
    HFClient::builder().client(client.read_timeout(SILENCE).build()?).build_sync()
}

/// A file enters the cache only once it is whole.
pub fn fetch<T: RepoType>(
    repository: &HFRepositorySync<T>,
    (revision, file): (&str, &str),
    cached_only: bool,
    progress: &Progress,
) -> Result<PathBuf, HFError> {
    let mut attempt = 1;
    loop {
        let watcher = Watcher { file: file.to_owned(), progress: progress.clone() };
        let request = repository.download_file().filename(file).revision(revision);
        let result = request.local_files_only(cached_only).progress(watcher).send();
        progress.end();
        match result {
            // The client repeats a request by itself, but not once its body has begun.
            Err(HFError::Request { source, .. }) if (source.is_body() || source.is_decode()) && attempt < ATTEMPTS => {
                attempt += 1;
                progress.note(&format!("the download of {file} broke off; attempt {attempt} of {ATTEMPTS}"));
            }
            result => return result,
        }
    }
}

/// The cached copy of `hf://datasets/<owner>/<name>[@<revision>]/<file>`.
pub fn dataset_file(address: &str, progress: &Progress) -> Result<PathBuf, Refusal> {
    let parts = address.strip_prefix("hf://datasets/").map_or(Vec::new(), |rest| rest.splitn(3, '/').collect());
    let [owner, name, file] = parts[..] else {
        return Err(refusal(format!("{address} does not name a file in a data set"))
            .help("write it as hf://datasets/<owner>/<name>/<file>, or with <name>@<revision>"));
    };
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let fetched =
        connect().and_then(|client| fetch(&client.dataset(owner, name), (revision, file), is_offline(), progress));
    fetched.map_err(|error| explain(address, &error))
}

struct Watcher {
    file: String,
    progress: Progress,
}

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if *total_bytes >= SHOWN_BYTES => {
                self.progress.begin(&format!("download {}", self.file), Unit::Bytes, 0, *total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.progress.advance(file.bytes_completed, ""))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.progress.advance(*bytes_completed, ""),
            DownloadEvent::Start { .. } | DownloadEvent::Complete => {}
        }
    }
}

pub fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Whether downloads would work, in words. The address is left out, since it may hold a password.
pub fn reach() -> Result<String, String> {
    if is_offline() {
        return Ok("not asked, since HF_HUB_OFFLINE is set; cached and local models work".into());
    }
    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let file =
        format!("{}/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/config.json", endpoint.trim_end_matches('/'));
    let client = reqwest::blocking::Client::builder().timeout(Duration::from_secs(5)).build();
    match client.and_then(|client| client.head(file).send()?.error_for_status()) {
        Ok(_) => Ok("a public model can be downloaded".into()),
        Err(error) => Err(format!("only cached and local models work: {:#}", anyhow::Error::from(error.without_url()))),
    }
}

pub fn not_cached(what: &str) -> Refusal {
    let cache = hf_hub::resolve_cache_dir();
    refusal(format!("{what} is not in the cache at {}, and HF_HUB_OFFLINE is set", cache.display()))
        .help("unset HF_HUB_OFFLINE for one run, to download it")
}

pub fn explain(name: &str, error: &HFError) -> Refusal {
    match error {
        HFError::LocalEntryNotFound { .. } => not_cached(name),
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            refusal(format!("the hub refuses access to {name}"))
                .help("check the name; if it is gated or private, accept its terms on the hub and set HF_TOKEN")
        }
        HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } => {
            refusal(format!("{name} is not a local path, and the hub has no such model, data file or revision"))
        }
        error => refusal(format!("cannot download {name}: {error}"))
            .help("try again; if it is cached, HF_HUB_OFFLINE=1 does without the hub")
            .outside(),
    }
}
