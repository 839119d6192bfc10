//! Between text and tokens: the tokenizer, the chat template and the tokens that end a completion.

mod chat;
mod words;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use serde_json::Value;
use tokenizers::{Encoding, Token};

use self::chat::ChatTemplate;
pub use self::chat::Message;
use self::words::Words;
use super::Repository;
use crate::data::read_text;
use crate::error::{Refusal, refusal};
use crate::template::describe;
use crate::thinking;

/// A character that Unicode reserves for internal use. It breaks up special tokens in users' text.
const BREAKER: char = '\u{fdd0}';
/// Stands for the model's reply, to find what a chat template puts after one.
const REPLY: &str = "<a reply>";

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Reads special tokens as ordinary text. It is large and rarely needed.
    literal: OnceLock<tokenizers::Tokenizer>,
    words: Option<Words>,
    special: BTreeMap<u32, String>,
    /// Or why there is none.
    chat: Result<ChatTemplate, String>,
    /// The tokenizer's EOS, the generation config's, and the chat template's end of turn.
    pub stop_tokens: Vec<u32>,
    eos: Option<u32>,
    end_of_turn: Option<u32>,
}

impl Tokenizer {
    pub fn load(repository: &Repository, vocab_size: usize, now: jiff::ZonedDateTime) -> Result<Self, Refusal> {
        let path = repository.require("tokenizer.json")?;
        let damaged = |error: tokenizers::Error| refusal(format!("cannot read {}: {error}", path.display()));
        let mut inner = tokenizers::Tokenizer::from_file(&path).map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        let added = inner.get_added_tokens_decoder();

        let mut config = repository.json("special_tokens_map.json")?;
        config.extend(repository.json("tokenizer_config.json")?);
        let named_token = |(name, value): (&String, &Value)| {
            let token = value.as_str().or(value["content"].as_str()).filter(|_| name.ends_with("_token"))?;
            Some((name.clone(), token.to_owned()))
        };
        let named_tokens: Vec<_> = config.iter().filter_map(named_token).collect();
        let eos =
            named_tokens.iter().find(|(name, _)| name == "eos_token").and_then(|(_, token)| inner.token_to_id(token));
        let source = match (repository.find("chat_template.jinja")?, config.get("chat_template")) {
            (Some(path), _) => Some(read_text(&path)?),
            (None, Some(Value::Array(all))) => all
                .iter()
                .find(|one| one["name"] == "default")
                .and_then(|one| one["template"].as_str())
                .map(str::to_owned),
            (None, inline) => inline.and_then(Value::as_str).map(str::to_owned),
        };
        let chat = source.ok_or(format!("{} has no chat template", repository.name)).and_then(|source| {
            ChatTemplate::new(&source, named_tokens, now)
                .map_err(|error| format!("the chat template of {} is invalid: {error}", repository.name))
        });

        let special =
            added.iter().filter(|(_, token)| token.special).map(|(id, token)| (*id, token.content.clone())).collect();
        let words = Words::of(&inner);
        let mut tokenizer = Self {
            inner,
            literal: OnceLock::new(),
            words,
            special,
            chat,
            stop_tokens: Vec::new(),
            eos,
            end_of_turn: None,
        };
        tokenizer.end_of_turn = tokenizer.last_of_a_turn().filter(|token| added.contains_key(token));
        let mut stop_tokens: Vec<u32> =
            declared_stop_tokens(repository)?.into_iter().chain(eos).chain(tokenizer.end_of_turn).collect();
        stop_tokens.retain(|&token| (token as usize) < vocab_size);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self { stop_tokens, ..tokenizer })
    }

    /// The last token, white space aside, that the template puts after an assistant's reply.
    fn last_of_a_turn(&self) -> Option<u32> {
        let turns =
            [("user", "question"), ("assistant", REPLY)].map(|(role, text)| Message { role, content: text.into() });
        let text = self.chat.as_ref().ok()?.render(&turns, false).ok()?;
        encode(&self.inner, text.rsplit_once(REPLY)?.1.trim_end()).ok()?.pop()
    }

    /// Raw text, in which special tokens count, with whatever the tokenizer puts around it.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode_plain(text)?.into_iter().map(|id| Token::new(id, String::new(), (0, 0)));
        let encoding = self.inner.post_process(Encoding::from_tokens(tokens.collect(), 0), None, true);
        Ok(encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    /// The messages and the opening of the assistant's turn. Only the template can make special tokens.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_rendered(&self.render(messages)?)
    }

    /// What stands between a completion and the next one in an episode: the end of its turn, unless it sampled that
    /// itself, the feedback, and the opening of the next turn. Earlier tokens are never encoded again.
    pub fn encode_feedback(&self, feedback: &str, last_token: u32, in_chat: bool) -> Result<Vec<u32>> {
        if !in_chat {
            return self.encode_literal(feedback);
        }
        let turns = [("user", "question"), ("assistant", REPLY), ("user", feedback)];
        let text = self.render(&turns.map(|(role, text)| Message { role, content: text.into() }))?;
        let (_, after) =
            text.split_once(REPLY).ok_or_else(|| refusal("the model's chat template drops earlier replies"))?;
        let tokens = self.encode_rendered(after)?;
        let ended = tokens.iter().position(|&token| Some(token) == self.end_of_turn && token == last_token);
        Ok(tokens[ended.map_or(0, |end| end + 1)..].to_vec())
    }

    fn render(&self, messages: &[Message]) -> Result<String, Refusal> {
        let template = self.chat.as_ref().map_err(|why| refusal(why).help("`prompt.text` needs no chat template"))?;
        let broken =
            messages.iter().map(|message| Message { content: self.break_special(&message.content), ..*message });
        let text = template.render(&Vec::from_iter(broken), true);
        text.map_err(|error| refusal(format!("the model's chat template fails: {}", describe(&error))))
    }

    fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        if !text.contains(BREAKER) {
            return self.encode_plain(text);
        }
        let encoding = self.inner.encode(text, false).map_err(|error| anyhow!(error))?;
        let (mut tokens, mut done) = (Vec::new(), 0);
        let mended = |piece: &str| self.encode_literal(&piece.replace(BREAKER, ""));
        for (id, (start, end)) in
            encoding.get_ids().iter().zip(encoding.get_offsets()).filter(|(id, _)| self.special.contains_key(id))
        {
            tokens.extend(mended(&text[done..*start])?);
            tokens.push(*id);
            done = *end;
        }
        Ok([tokens, mended(&text[done..])?].concat())
    }

    /// A reply to learn, with the token that would end it in a chat, or else in raw text.
    pub fn encode_reply(&self, text: &str, in_chat: bool) -> Result<Vec<u32>> {
        let stop = self.end_of_turn.filter(|_| in_chat).or(self.eos).or(self.stop_tokens.first().copied());
        let stop = stop.ok_or_else(|| refusal("the model has no stop token to end a completion with"))?;
        Ok([self.encode_literal(text)?, vec![stop]].concat())
    }

    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab_size(false)
    }

    /// Leaves out special tokens, except those that mark thinking.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let is_kept = |token: &u32| self.special.get(token).is_none_or(|text| thinking::is_tag(text));
        self.inner
            .decode(&Vec::from_iter(tokens.iter().copied().filter(is_kept)), false)
            .map_err(|error| anyhow!(error))
    }

    /// Whether what follows `prompt` starts inside a thinking section.
    pub fn opens_thinking(&self, prompt: &[u32]) -> Result<bool> {
        const LONGEST_OPENING: usize = 16;
        let ending = self.inner.decode(&prompt[prompt.len().saturating_sub(LONGEST_OPENING)..], false);
        Ok(thinking::is_opened_by(&ending.map_err(|error| anyhow!(error))?))
    }

    fn has_special(&self, text: &str) -> bool {
        self.special.values().any(|token| text.contains(token))
    }

    fn break_special(&self, text: &str) -> String {
        self.special.values().filter(|token| text.contains(*token)).fold(text.to_owned(), |text, token| {
            let (first, rest) = token.split_at(token.ceil_char_boundary(1));
            text.replace(token, &format!("{first}{BREAKER}{rest}"))
        })
    }

    fn encode_literal(&self, text: &str) -> Result<Vec<u32>> {
        let literal = || {
            let mut literal = self.inner.clone();
            literal.set_encode_special_tokens(true);
            literal
        };
        if self.has_special(text) { encode(self.literal.get_or_init(literal), text) } else { self.encode_plain(text) }
    }

    /// Special tokens count, and nothing is put around the text.
    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let whole = |text: &str| encode(&self.inner, text);
        self.words.as_ref().map_or_else(|| whole(text), |words| words.encode(text, whole))
    }
}

fn encode(tokenizer: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>> {
    Ok(tokenizer.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
}

fn declared_stop_tokens(repository: &Repository) -> Result<Vec<u32>, Refusal> {
    let mut config = repository.json("config.json")?;
    config.extend(repository.json("generation_config.json")?);
    let ids = match config.remove("eos_token_id") {
        Some(Value::Array(ids)) => ids,
        single => Vec::from_iter(single),
    };
    Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
}
