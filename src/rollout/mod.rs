//! Plays episodes, for training and evaluation alike: the engine writes, the scorer scores, and feedback opens the next turn.

mod episode;
mod oom_backoff;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::episode::{Episode, Example, Stop, Turn, can_be_solved, cheat_rates};
pub use self::oom_backoff::{OomBackoff, is_out_of_memory};
use crate::engine::{Completion, Decoding, Engine, Member, Request};
use crate::env::{Attempt, Earlier};
use crate::math::seed::Seed;
use crate::model::{Policy, Tokenizer};
use crate::reward::{Clock, Scorer};
use crate::store::Metrics;
use crate::task::Prompter;

/// Tells one episode's session on a server from another's. It affects no result.
static EPISODES_BEGUN: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub struct Rollouts<'a> {
    pub tokenizer: &'a Tokenizer,
    pub scorer: &'a Scorer,
    /// The most completions decoded at once.
    pub batch_size: usize,
    /// Whether episodes keep their part of the cache between turns.
    pub keeps_cache: bool,
    pub backoff: &'a OomBackoff,
    pub clock: Clock,
}

/// A request for each group that has episodes going on. It takes over their caches.
fn requests<'a>(episodes: &mut [Episode], examples: &[(&'a Example, Seed)], turn: usize) -> Vec<Request<'a>> {
    let groups = episodes.chunks_mut(episodes.len() / examples.len()).zip(examples).map(|(group, (example, seed))| {
        let seed = if turn == 1 { *seed } else { seed.of("turn").at(turn) };
        let members =
            group.iter_mut().enumerate().filter(|(_, episode)| episode.stop.is_none()).map(|(index, episode)| Member {
                seed: if turn == 1 { seed.at(index) } else { seed.at(index).at(0) },
                earlier: episode.after_prompt(),
                cached: episode.turns.last_mut().and_then(|turn| turn.completion.cached.take()),
            });
        Request { prompt: &example.prompt, members: members.collect() }
    });
    groups.filter(|request| !request.members.is_empty()).collect()
}

impl Rollouts<'_> {
    /// Returns the episodes group after group, and the time that each part took. With `saves_activations`, each
    /// episode's last completion has those of all its tokens.
    pub fn play(
        &self,
        policy: Policy,
        examples: &[(&Example, Seed)],
        decoding: Decoding,
        max_turns: usize,
        saves_activations: bool,
    ) -> Result<(Vec<Episode>, Metrics)> {
        let groups = examples.iter().enumerate().flat_map(|member| std::iter::repeat_n(member, decoding.group_size));
        let mut episodes: Vec<Episode> = groups.map(|(group, (example, _))| Episode::new(example, group)).collect();
        let (first_session, mut times) =
            (EPISODES_BEGUN.fetch_add(episodes.len() as u64, Ordering::Relaxed), [Duration::ZERO; 3]);

        for turn in 1..=max_turns {
            let live: Vec<usize> = (0..episodes.len()).filter(|&index| episodes[index].stop.is_none()).collect();
            if live.is_empty() {
                break;
            }
            let (stop_tokens, mut keeps_cache) = (&self.tokenizer.stop_tokens, self.keeps_cache && turn < max_turns);
            let most = live.chunk_by(|a, b| episodes[*a].group == episodes[*b].group).count() * decoding.group_size;
            let generated = self.backoff.sampling(self.batch_size.min(most), |batch_size| {
                // After running out of memory, the caches that were handed over are gone, and no more are kept.
                let engine = Engine {
                    policy,
                    stop_tokens,
                    batch_size,
                    saves_activations,
                    keeps_cache: std::mem::take(&mut keeps_cache),
                };
                engine.generate(requests(&mut episodes, examples, turn), decoding)
            })?;

            let started = Instant::now();
            let turns =
                self.score_turn(&episodes, &live, generated.completions, (max_turns > 1).then_some(first_session))?;
            for (index, played) in live.into_iter().zip(turns) {
                let room = policy.architecture().config.max_position_embeddings.saturating_sub(decoding.max_length);
                self.advance(&mut episodes[index], played, (turn < max_turns).then_some(room))?;
            }
            let spent = [generated.prefill_time, generated.decode_time, started.elapsed()];
            times.iter_mut().zip(spent).for_each(|(total, time)| *total += time);
        }
        let mut metrics = Metrics::default();
        ["prefill", "decode", "score"]
            .iter()
            .zip(times)
            .for_each(|(part, time)| metrics.set(format!("time/{part}"), time.as_secs_f64()));
        Ok((episodes, metrics))
    }

    fn score_turn(
        &self,
        episodes: &[Episode],
        live: &[usize],
        completions: Vec<Completion>,
        first_session: Option<u64>,
    ) -> Result<Vec<Turn>> {
        let in_chat = self.scorer.executor.prompter.as_ref().is_some_and(Prompter::is_chat);
        let decode = |(&index, completion): (&usize, &Completion)| {
            self.tokenizer.decode(&completion.tokens, episodes[index].opening(), in_chat)
        };
        let texts = live.iter().zip(&completions).map(decode).collect::<Result<Vec<_>>>()?;
        let attempts = live.iter().zip(&texts).zip(&completions).map(|((&index, text), completion)| {
            let Episode { example, turns, .. } = &episodes[index];
            let earlier = turns.iter().map(|turn| Earlier {
                completion: &turn.text,
                action: turn.verdict.action.as_ref(),
                feedback: &turn.feedback,
            });
            Ok(Attempt {
                task: &example.task,
                completion: text,
                tokens: Some(&completion.tokens),
                is_thinking: self.tokenizer.opens_thinking(episodes[index].opening())?,
                turn: turns.len() + 1,
                earlier: earlier.collect(),
                episode: first_session.map(|first| first + index as u64),
            })
        });
        let attempts = attempts.collect::<Result<Vec<_>>>()?;
        let lost = episodes.iter().filter(|episode| episode.stop == Some(Stop::Error)).count();
        let verdicts = self.scorer.score_all(&attempts, self.clock, self.scorer.tolerance(episodes.len()) - lost);
        let verdicts = crate::system::interrupt::outrank(verdicts)?;
        let opened = Vec::from_iter(attempts.iter().map(|attempt| attempt.is_thinking));
        drop(attempts);
        let turns = completions.into_iter().zip(texts).zip(verdicts).zip(opened);
        Ok(turns
            .map(|(((completion, text), verdict), starts_in_thinking)| Turn {
                starts_in_thinking,
                completion,
                text,
                verdict,
                feedback: String::new(),
                feedback_tokens: Vec::new(),
            })
            .collect())
    }

    /// Adds the turn, and either ends the episode or opens the next one. `room` is for its prompt, if it may have one.
    fn advance(&self, episode: &mut Episode, mut turn: Turn, room: Option<usize>) -> Result<()> {
        episode.stop = match (&turn.verdict, self.scorer.feedback.as_ref().zip(room)) {
            (verdict, _) if verdict.error.is_some() => Some(Stop::Error),
            (verdict, _) if verdict.solved => Some(Stop::Solved),
            (_, None) => Some(Stop::MaxTurns),
            (verdict, _) if verdict.done => Some(Stop::Done),
            (verdict, Some((feedback, room))) => {
                let feedback = feedback.render(&verdict.scope(&episode.example.task))?;
                let prompter = self.scorer.executor.prompter.as_ref().expect("the example was made with it");
                let (tokens, prompt) = (&turn.completion.tokens, prompter.render(&episode.example.task)?);
                let feedback_tokens = self.tokenizer.encode_feedback(&feedback, tokens[tokens.len() - 1], &prompt)?;
                let fits = episode.transcript(episode.turns.len()).len() + tokens.len() + feedback_tokens.len() <= room;
                if fits {
                    (turn.feedback, turn.feedback_tokens) = (feedback, feedback_tokens);
                }
                (!fits).then_some(Stop::Context)
            }
        };
        turn.completion.cached.take_if(|_| episode.stop.is_some());
        episode.turns.push(turn);
        episode.reward = self.scorer.total(episode.turns.iter().map(|turn| &turn.verdict));
        Ok(())
    }
}
