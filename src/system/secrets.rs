//! Keeps tokens and passwords out of messages. Servers and programs like to repeat them when they complain.

use std::sync::{LazyLock, RwLock};

use regex::Regex;

const HIDDEN: &str = "***";
/// A shorter value would turn up by chance, and hiding it there would give it away.
const MIN_LENGTH: usize = 8;
const NAME_ENDINGS: [&str; 4] = ["_TOKEN", "_KEY", "_PASSWORD", "_SECRET"];

/// The password in an address, unless a variable stands for it, or a Hugging Face token.
static WRITTEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(://[^\s/@:"']*:)[^\s/$"'][^\s/"']*(@)|\bhf_[A-Za-z0-9]{30,}"#).expect("a valid pattern")
});

static KNOWN: LazyLock<RwLock<Vec<String>>> = LazyLock::new(|| {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let named_so = variables.filter(|(name, _)| NAME_ENDINGS.iter().any(|ending| name.ends_with(ending)));
    RwLock::new(named_so.map(|(_, value)| value).collect())
});

/// Adds a secret that its variable's name does not give away.
pub fn add(secret: &str) {
    KNOWN.write().expect("no holder panics").push(secret.to_owned());
}

pub fn is_written_in(text: &str) -> bool {
    WRITTEN.is_match(text)
}

pub fn hide(text: &str) -> String {
    let known = KNOWN.read().expect("no holder panics");
    let secrets = known.iter().map(|secret| secret.trim()).filter(|secret| secret.len() >= MIN_LENGTH);
    let text = secrets.fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN));
    WRITTEN.replace_all(&text, format!("${{1}}{HIDDEN}${{2}}")).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_and_tokens_are_hidden_and_nothing_else_is() {
        add("open-sesame\n");
        add("short");
        let token = format!("hf_{}", "a1".repeat(17));
        assert_eq!(
            hide(&format!("(http://me:p@ss@host:80/a@b) Bearer {token}, open-sesame.")),
            "(http://me:***@host:80/a@b) Bearer ***, ***."
        );
        for plain in
            ["http://host:80/a@b", "ssh://git@host/x", "https://me:$PASSWORD@host", "hf://datasets/a/b@v1", "short"]
        {
            assert_eq!(hide(plain), plain);
        }
    }
}
