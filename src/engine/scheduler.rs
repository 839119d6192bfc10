//! Who holds which rows of the cache. It has places for a batch's prompts, and then a slot for each completion.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Completion, Decoding, PREFILL_TOKENS, Request};
use crate::math::seed::Seed;
use crate::model::{Pass, prompts_together};

/// New prompts wait until this share of the slots is free, since a prefill costs less for several at once.
const FREE_SHARE: usize = 4;

/// A completion being decoded. The prompt's last token is its first input.
pub struct Row {
    /// Among all completions, group after group.
    pub number: usize,
    /// The rest of the prompt, in the cache.
    pub prefix: Range<usize>,
    pub seed: Seed,
    /// The prompt and the completion so far.
    pub history: Vec<u32>,
    pub completion: Completion,
    place: usize,
    slot: usize,
}

impl Row {
    /// Its rows of the cache, after `more` further inputs.
    pub fn own(&self, more: usize) -> Range<usize> {
        self.slot..self.slot + self.completion.tokens.len() + more
    }
}

/// Rows of the cache for a prompt.
struct Place {
    start: usize,
    /// Its completions that have not finished.
    users: usize,
}

pub struct Scheduler<'a> {
    requests: &'a [Request<'a>],
    group_size: usize,
    /// The requests that have been given a place.
    placed: usize,
    places: Vec<Place>,
    /// Completions whose prompt has a place, and that have no slot yet.
    waiting: VecDeque<Row>,
    free_slots: VecDeque<usize>,
    cache_rows: usize,
}

impl<'a> Scheduler<'a> {
    pub fn new(requests: &'a [Request<'a>], decoding: Decoding, batch_size: usize) -> Self {
        let (together, group_size) = (prompts_together(batch_size, decoding.group_size), decoding.group_size);
        let longest = |requests: &[Request]| requests.iter().map(|request| request.prompt.len() - 1).max().unwrap_or(0);
        let (first, later) = requests.split_at(together.min(requests.len()));
        let (mut places, mut end, longest_later) = (Vec::new(), 0, longest(later));
        for request in first {
            places.push(Place { start: end, users: 0 });
            end += longest_later.max(request.prompt.len() - 1);
        }
        let slots = batch_size.min(first.len() * group_size);
        let free_slots = (0..slots).map(|slot| end + slot * decoding.max_length).collect();
        let cache_rows = end + slots * decoding.max_length;
        Self { requests, group_size, placed: 0, places, waiting: VecDeque::new(), free_slots, cache_rows }
    }

    pub fn cache_rows(&self) -> usize {
        self.cache_rows
    }

    /// Adds to `live` whatever has room, and returns the prefills that this needs first.
    pub fn admit(&mut self, live: &mut Vec<Row>) -> Vec<Pass> {
        let mut passes: Vec<Pass> = Vec::new();
        let has_room = FREE_SHARE * self.free_slots.len() >= live.len() + self.free_slots.len();
        for (index, place) in self.places.iter_mut().enumerate().filter(|(_, place)| has_room && place.users == 0) {
            let Some(Request { prompt, seed }) = self.requests.get(self.placed) else { break };
            let mut prefix = place.start..place.start;
            for piece in prompt[..prompt.len() - 1].chunks(PREFILL_TOKENS) {
                if passes.last().is_none_or(|pass| pass.len() + piece.len() > PREFILL_TOKENS) {
                    passes.push(Pass::default());
                }
                prefix.end += piece.len();
                passes.last_mut().expect("just made").push(piece, prefix.clone(), 0..0);
            }
            self.waiting.extend((0..self.group_size).map(|member| Row {
                number: self.placed * self.group_size + member,
                prefix: prefix.clone(),
                seed: seed.at(member),
                history: prompt.to_vec(),
                completion: Completion::default(),
                place: index,
                slot: 0,
            }));
            (place.users, self.placed) = (self.group_size, self.placed + 1);
        }
        let count = self.waiting.len().min(self.free_slots.len());
        live.extend(
            self.waiting.drain(..count).zip(self.free_slots.drain(..count)).map(|(row, slot)| Row { slot, ..row }),
        );
        passes
    }

    pub fn release(&mut self, row: &Row) {
        self.places[row.place].users -= 1;
        self.free_slots.push_back(row.slot);
    }
}
