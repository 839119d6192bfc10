//! Scores every piece of a project by how likely the fault is in it.
//!
//! Code that a failing test ran is scored by Ochiai's measure of its lines, by the traceback, and by the rare terms that it
//! shares with the tests. Other code takes a part of the score of what names it or lies beside it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;

use super::pieces::{Kind, Piece};
use super::symptom::Symptom;
use super::terms::{Frequencies, terms};
use crate::execution::codebase::outline::words;
use crate::execution::sandbox::Lines;

/// Weights beside Ochiai's measure. Each measure is at most 1.
const HAS_RUN: f64 = 0.1;
const TRACEBACK: f64 = 0.5;
const TERMS: f64 = 1.2;
const FILE_NAME: f64 = 0.4;
/// What likeness counts for a function that has not run, and for a constant, which coverage cannot see.
const LIKENESS_IF_IDLE: f64 = 0.5;
const LIKENESS_OF_DATA: f64 = 1.4;
/// The shares of a score that pass to what the code names, to the rest of its function, its class and its file, and to the
/// imports there.
const NAMED: f64 = 0.4;
const SAME_FUNCTION: f64 = 0.4;
const SAME_CLASS: f64 = 0.2;
const SAME_FILE: f64 = 0.3;
const IMPORTS: f64 = 0.9;
/// In a prompt's order, a score is divided by the piece's length and this many characters, to this power.
const LENGTH_OFFSET: usize = 300;
const LENGTH_POWER: f64 = 0.2;

/// What running the tests on the faulty code has shown.
pub struct Evidence<'a> {
    pub symptoms: &'a [Symptom],
    /// The lines that each of those ran, and each of some passing tests.
    pub failing: &'a [Lines],
    pub passing: &'a [Lines],
    /// Of the tests in the failing ones' files. A term that all of them have says little.
    pub test_terms: &'a Frequencies,
}

#[derive(Clone, Copy, Default)]
pub struct Score {
    pub suspicion: f64,
    /// For a place in a prompt.
    pub worth: f64,
    /// A failing test ran it.
    pub has_run: bool,
    /// Such a test names it, or code that it ran does, or a constant that those name.
    pub is_named: bool,
}

/// The highest value for each key.
struct Highest<K>(HashMap<K, f64>);

impl<K: Eq + Hash> Highest<K> {
    fn new() -> Self {
        Self(HashMap::new())
    }

    fn raise(&mut self, key: K, value: f64) {
        let highest = self.0.entry(key).or_default();
        *highest = highest.max(value);
    }

    fn of(&self, key: K) -> f64 {
        self.0.get(&key).copied().unwrap_or_default()
    }
}

fn highest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

fn normalized(values: Vec<f64>) -> Vec<f64> {
    let top = highest(values.iter().copied()).max(f64::MIN_POSITIVE);
    values.into_iter().map(|value| value / top).collect()
}

fn count_lines(tests: &[Lines]) -> HashMap<(&str, usize), usize> {
    let mut counts = HashMap::new();
    for (path, lines) in tests.iter().flatten() {
        lines.iter().for_each(|line| *counts.entry((path.as_str(), *line)).or_default() += 1);
    }
    counts
}

impl Evidence<'_> {
    /// Of each piece's most suspect line.
    fn ochiai(&self, pieces: &[&Piece]) -> Vec<f64> {
        let failed = count_lines(self.failing);
        let passed = count_lines(self.passing);
        let of_line = |line: (&str, usize)| {
            let failed = *failed.get(&line)?;
            Some(failed as f64 / ((failed + passed.get(&line).unwrap_or(&0)) as f64).sqrt())
        };
        let of_piece = |piece: &&Piece| {
            let body = piece.lines.clone().filter(|line| !piece.is_head(*line));
            highest(body.filter_map(|line| of_line((&piece.path, line))))
        };
        normalized(pieces.iter().map(of_piece).collect())
    }

    /// 1 for the innermost frame.
    fn traceback(&self, piece: &Piece) -> f64 {
        let frames = self.symptoms.iter().flat_map(|symptom| (1..).zip(symptom.detail.frames.iter().rev()));
        let own = frames.filter(|(_, (path, line))| *path == piece.path && piece.lines.contains(line));
        highest(own.map(|(depth, _)| 1.0 / f64::from(depth).sqrt()))
    }

    /// How much each piece's terms and its file's name are like the failing tests'.
    fn likeness(&self, pieces: &[&Piece]) -> Vec<f64> {
        let titles = BTreeSet::from_iter(self.symptoms.iter().flat_map(|symptom| terms(symptom.title())));
        let texts = self.symptoms.iter().flat_map(|Symptom { id, source, detail, .. }| {
            [id.split_once("::").map_or("", |(_, name)| name), source, &detail.parameters, &detail.error]
        });
        let asked = BTreeSet::from_iter(texts.flat_map(terms));
        let mut in_code = Frequencies::default();
        pieces.iter().for_each(|piece| in_code.add(&piece.terms));
        let shared = pieces.iter().map(|piece| {
            let own_name = terms(&piece.name);
            let weights = piece.terms.intersection(&asked).map(|term| {
                let emphasis = 1 + u8::from(titles.contains(term)) + 2 * u8::from(own_name.contains(term));
                f64::from(emphasis) * in_code.rarity(term).powi(2) * self.test_terms.rarity(term)
            });
            // A long piece shares more by chance.
            weights.sum::<f64>() / (20.0 + piece.terms.len() as f64).sqrt()
        });
        let with_file = normalized(shared.collect()).into_iter().zip(pieces).map(|(shared, piece)| {
            let name = terms(piece.path.rsplit('/').next().unwrap_or_default());
            TERMS * shared + FILE_NAME * name.intersection(&titles).count() as f64 / name.len().max(1) as f64
        });
        with_file.collect()
    }
}

/// Passes scores from code to the definitions that it names.
struct Names<'a> {
    used: Highest<&'a str>,
    /// How many places define each name.
    places: HashMap<&'a str, usize>,
}

impl<'a> Names<'a> {
    fn new(pieces: &[&'a Piece]) -> Self {
        let defined = pieces.iter().flat_map(|piece| piece.defines.iter().map(|name| (name.as_str(), piece.place())));
        let mut places = HashMap::new();
        HashSet::<_>::from_iter(defined).into_iter().for_each(|(name, _)| *places.entry(name).or_default() += 1);
        Self { used: Highest::new(), places }
    }

    fn note(&mut self, user: &Piece, words: impl Iterator<Item = &'a str>, score: f64) {
        words.filter(|word| !user.defines.contains(*word)).for_each(|word| self.used.raise(word, score));
    }

    fn share_of(&self, piece: &'a Piece) -> f64 {
        let shares = piece.defines.iter().map(|name| self.used.of(name) / (self.places[&**name] as f64).sqrt());
        NAMED * highest(shares)
    }
}

pub fn scores(pieces: &[&Piece], evidence: &Evidence) -> Vec<Score> {
    let likeness = evidence.likeness(pieces);
    let failed = count_lines(evidence.failing);
    let mut scores = vec![Score::default(); pieces.len()];
    let mut names = Names::new(pieces);
    let mut functions = Highest::new();
    let mut classes = Highest::new();
    for (index, (piece, ochiai)) in pieces.iter().zip(evidence.ochiai(pieces)).enumerate() {
        let traceback = evidence.traceback(piece);
        if ochiai == 0.0 && traceback == 0.0 {
            continue;
        }
        let suspicion = ochiai + HAS_RUN + TRACEBACK * traceback + likeness[index];
        scores[index] = Score { suspicion, has_run: true, ..Score::default() };
        let run =
            piece.code.iter().filter(|(line, _)| piece.is_head(*line) || failed.contains_key(&(&*piece.path, *line)));
        names.note(piece, run.flat_map(|(_, line)| words(line)), suspicion);
        functions.raise(piece.place(), suspicion);
        classes.raise((&*piece.path, piece.owner()), if piece.owner().is_empty() { 0.0 } else { suspicion });
    }
    for word in evidence.symptoms.iter().flat_map(|symptom| words(&symptom.source)) {
        names.used.raise(word, HAS_RUN);
    }
    for piece in pieces.iter().filter(|piece| piece.kind == Kind::Statements) {
        let share = names.share_of(piece);
        names.note(piece, piece.words(), share);
    }

    let mut files = Highest::new();
    for ((piece, score), likeness) in pieces.iter().zip(&mut scores).zip(likeness) {
        let named = names.share_of(piece);
        score.is_named = named > 0.0;
        score.suspicion = match piece.kind {
            _ if score.has_run => score.suspicion,
            Kind::Imports => 0.0,
            Kind::Statements => named + LIKENESS_OF_DATA * likeness,
            Kind::Function | Kind::Class => {
                let in_class = SAME_CLASS * classes.of((&*piece.path, piece.owner()));
                highest([named, in_class, SAME_FUNCTION * functions.of(piece.place())]) + LIKENESS_IF_IDLE * likeness
            }
        };
        files.raise(&*piece.path, score.suspicion);
    }
    for (piece, score) in pieces.iter().zip(&mut scores) {
        let share = if piece.kind == Kind::Imports { IMPORTS } else { SAME_FILE };
        let length = (piece.text().len() + LENGTH_OFFSET) as f64;
        score.worth = (score.suspicion + share * files.of(&*piece.path)) / length.powf(LENGTH_POWER);
    }
    scores
}
