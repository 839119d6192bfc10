//! `runner chat`: reads messages from standard input, and prints each reply as it is written.

use std::io::{IsTerminal, Write};

use anyhow::Result;

use super::console::{print_piece, tell};
use crate::error::Refusal;
use crate::pipeline::Chat;

/// A line of this opens and closes a message of several lines, as in Ollama.
const QUOTES: &str = "\"\"\"";

pub fn chat(mut chat: Chat) -> Result<()> {
    let (is_typed, mut lines) = (std::io::stdin().is_terminal(), std::io::stdin().lines());
    if is_typed {
        tell(&format!("Lines between two {QUOTES} are one message. /clear starts again, and Ctrl-D ends."));
    }
    loop {
        if is_typed {
            write!(std::io::stderr(), "> ")?;
        }
        let Some(line) = lines.next().transpose()? else { return Ok(()) };
        let message = match line.trim() {
            "" => continue,
            "/clear" => {
                chat.clear();
                continue;
            }
            QUOTES => {
                let inside = lines.by_ref().take_while(|line| !line.as_ref().is_ok_and(|line| line.trim() == QUOTES));
                inside.collect::<Result<Vec<_>, _>>()?.join("\n")
            }
            _ => line,
        };
        match chat.reply(&message, |piece| Ok(print_piece(piece)?)) {
            Ok(has_ended) => {
                print_piece("\n")?;
                if !has_ended {
                    tell("(cut off at the length limit)");
                }
            }
            Err(error) if is_typed && error.is::<Refusal>() => tell(&format!("error: {error}")),
            Err(error) => return Err(error),
        }
    }
}
