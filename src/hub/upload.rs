//! Uploads a folder to a model repository on the hub.

use std::path::Path;

use anyhow::{Result, anyhow};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::{HFClient, HFClientSync, HFError, RepoTypeModel};

use super::{endpoint, is_offline, token};
use crate::error::{Refusal, refusal};
use crate::system::progress::{Progress, Unit};

const MAX_NAME_CHARS: usize = 96;

/// Returns the owner and the name.
pub fn check_name(repository: &str) -> Result<(&str, &str), Refusal> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let is_valid = |part: &str| {
        part.starts_with(is_word)
            && part.ends_with(is_word)
            && part.len() <= MAX_NAME_CHARS
            && part.chars().all(|c| is_word(c) || "-.".contains(c))
            && !["--", ".."].iter().any(|twice| part.contains(twice))
    };
    repository.split_once('/').filter(|(owner, name)| is_valid(owner) && is_valid(name)).ok_or_else(|| {
        refusal(format!("`{repository}` is not the name of a hub repository"))
            .help("write it as owner/name, in letters, digits, `-`, `_` and `.`")
    })
}

fn connect() -> Result<HFClientSync, Refusal> {
    if is_offline() {
        return Err(
            refusal("cannot upload, because HF_HUB_OFFLINE is set").help("unset it, or pass --unset export.push")
        );
    }
    token()
        .into_iter()
        .fold(HFClient::builder(), |builder, token| builder.token(token))
        .build_sync()
        .map_err(|error| explain("the hub", &error))
}

/// What the hub says about credentials may repeat them, so it is left out.
fn explain(target: &str, error: &HFError) -> Refusal {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            refusal(format!("the hub refuses an upload to {target}"))
                .help("set HF_TOKEN to a token that may write there")
        }
        error => refusal(format!("cannot upload to {target}: {error}")),
    }
}

/// Makes sure that the hub knows the token, without creating anything.
pub fn check_token() -> Result<(), Refusal> {
    connect()?.whoami().send().map(drop).map_err(|error| explain("`export.push`", &error))
}

/// Whether transformers or PEFT would load a model's weights from a file of this name.
pub fn holds_weights(file: &str) -> bool {
    ["model", "adapter_model", "pytorch_model"].iter().any(|start| file.starts_with(start))
        && [".safetensors", ".bin", ".index.json"].iter().any(|ending| file.ends_with(ending))
}

/// A repository that exists, and that is private unless it need not be.
pub struct Destination {
    client: HFClientSync,
    repository: String,
}

impl Destination {
    pub fn open(repository: &str, private: bool) -> Result<Self, Refusal> {
        let ((owner, name), client) = (check_name(repository)?, connect()?);
        let created = client.create_repository().repo_id(repository).repo_type(RepoTypeModel).private(private).send();
        let is_private = match created {
            Ok(_) => Ok(private),
            // A token may write to one repository, and yet create none.
            Err(error @ (HFError::Conflict { .. } | HFError::Forbidden { .. } | HFError::AuthRequired { .. })) => {
                client.model(owner, name).info().send().map(|info| info.private == Some(true)).map_err(|_| error)
            }
            Err(error) => Err(error),
        };
        if !is_private.map_err(|error| explain(repository, &error))? && private {
            return Err(refusal(format!("{repository} exists and is public"))
                .help("choose another name, or pass --set export.private=false"));
        }
        Ok(Self { client, repository: repository.to_owned() })
    }

    /// The files at its top.
    pub fn files(&self) -> Result<Vec<String>, Refusal> {
        let (owner, name) = check_name(&self.repository)?;
        let info = self.client.model(owner, name).info().send().map_err(|error| explain(&self.repository, &error))?;
        let files = info.siblings.into_iter().flatten().map(|file| file.rfilename);
        Ok(files.filter(|file| !file.contains('/')).collect())
    }

    /// Makes one commit of the folder's files that match `patterns`, and returns the repository's address.
    /// The commit also removes what is left of an earlier model, which loaders would prefer or mix in.
    pub fn upload(&self, folder: &Path, patterns: &[&str], message: &str, progress: &Progress) -> Result<String> {
        let (owner, name) = check_name(&self.repository)?;
        let repository = self.client.model(owner, name);
        let is_stale =
            |file: &String| (holds_weights(file) || patterns.contains(&&**file)) && !folder.join(file).exists();
        let stale = Vec::from_iter(self.files().map_err(|problem| anyhow!("{problem}"))?.into_iter().filter(is_stale));
        let request = (repository.upload_folder().folder_path(folder).commit_message(message))
            .allow_patterns(Vec::from_iter(patterns.iter().map(|pattern| (*pattern).to_owned())))
            .maybe_delete_patterns((!stale.is_empty()).then_some(stale));
        let sent = request.progress(Watcher(progress.clone())).send();
        progress.end();
        // By now the input was good, so this is a failure and not a refusal.
        sent.map_err(|error| anyhow!("{}", explain(&self.repository, &error)))?;
        let mut hub = endpoint().map_err(|problem| anyhow!(problem))?;
        // Failing means that the address has no place for one.
        let _ = hub.set_password(None);
        Ok(format!("{}/{}", hub.as_str().trim_end_matches('/'), self.repository))
    }
}

struct Watcher(Progress);

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Upload(UploadEvent::Start { total_bytes, .. }) => {
                self.0.begin("upload", Unit::Bytes, 0, *total_bytes)
            }
            ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, .. }) => {
                self.0.advance(*bytes_completed, "")
            }
            _ => {}
        }
    }
}
