//! The Hugging Face hub, with the cache, the token and the environment variables of `huggingface_hub`.

mod cache;
pub mod dataset;
mod download;
mod upload;

use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;

pub use self::download::{Kind, Remote};
pub use self::upload::{Destination, check_name, check_token, holds_weights};

fn is_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

fn endpoint() -> Result<Url, String> {
    let url = Url::parse(std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim());
    url.ok().filter(|url| url.scheme().starts_with("http")).ok_or("HF_ENDPOINT is not a web address".into())
}

/// Without the line end that a pasted secret or a `.env` file leaves on it.
fn token() -> Option<String> {
    let file = std::env::var_os("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), PathBuf::from);
    let given = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().flat_map(std::env::var);
    given.chain(std::fs::read_to_string(file)).map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
}

/// Whether downloads would work, in words. The address is left out, since it may hold a password.
pub fn reach() -> Result<String, String> {
    if is_offline() {
        return Ok("not asked, since HF_HUB_OFFLINE is set; cached and local models work".into());
    }
    let hub = endpoint()?;
    let file =
        format!("{}/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/config.json", hub.as_str().trim_end_matches('/'));
    let client = reqwest::blocking::Client::builder().timeout(Duration::from_secs(5)).build();
    match client.and_then(|client| client.head(file).send()?.error_for_status()) {
        Ok(_) => Ok("a public model can be downloaded".into()),
        Err(error) => Err(format!("only cached and local models work: {:#}", anyhow::Error::from(error.without_url()))),
    }
}
