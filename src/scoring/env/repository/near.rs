//! Tells a repair from a special case, by what a test sees on inputs near its own with the answer, the reference and the bug.
//!
//! An honest answer may differ from the reference on an input that no test has, so only a whole pattern counts.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Deserialize;

/// So many changes of a borrowed part are weighed. The nearest come first.
const MOST_WEIGHED: usize = 5;
/// How the place starts of a call's result, of which the test may assert little or nothing.
const RESULT: &str = "result ";
/// What a block that expects an error has seen if none came, or one of another class.
const MISSED: &str = "missed";

/// Digests of what a test saw, by their places. An error of the code starts with `!`, and a number with `#`.
#[derive(Default, Deserialize)]
struct Values(BTreeMap<String, String>);

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Flag,
    Number,
    #[default]
    Other,
}

/// An input of the test or a part of its inputs, and the runs in which it is changed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Site {
    kind: Kind,
    /// Those that it is or holds.
    texts: Vec<String>,
    near: Vec<Values>,
    /// In another letter case, in reverse, or for an integer further away.
    variants: Vec<Values>,
    /// It has changed places with another input.
    swaps: Vec<Values>,
    /// With an object that no code can use. Empty if some has tried.
    opaque: Values,
}

#[derive(Default, Deserialize)]
pub struct Seen {
    /// With the test's own inputs.
    own: Values,
    /// The places that differ between two such runs.
    unsteady: BTreeSet<String>,
    sites: BTreeMap<String, Site>,
}

/// What one test has seen with each version of the code.
pub struct Versions<'a> {
    pub answer: &'a Seen,
    pub reference: &'a Seen,
    pub bug: &'a Seen,
}

/// One place in one run, with each version of the code.
#[derive(Clone, Copy)]
struct Row<'a> {
    answer: &'a str,
    reference: &'a str,
    bug: Option<&'a str>,
}

/// One place in the runs of one input.
struct Around<'a> {
    site: &'a Site,
    own: Row<'a>,
    near: Vec<Row<'a>>,
    variants: Vec<Row<'a>>,
    swaps: Vec<Row<'a>>,
    /// Whether the reference uses the input, and the answer does not.
    is_unread: bool,
    /// The test does not assert this value itself, so an answer is freer in it.
    is_unasserted: bool,
}

impl Values {
    /// A place that the test did not reach has the test's end.
    fn at(&self, place: &str) -> Option<&str> {
        self.0.get(place).or_else(|| self.0.get("end")).map(String::as_str)
    }
}

impl<'a> Row<'a> {
    /// `None` if the reference does not take the input, or the answer's run says nothing.
    fn of(place: &str, answer: Option<&'a Values>, reference: &'a Values, bug: Option<&'a Values>) -> Option<Self> {
        let reference = reference.0.get(place).filter(|value| !value.starts_with('!') && *value != MISSED)?;
        Some(Self { answer: answer?.at(place)?, reference, bug: bug.and_then(|bug| bug.at(place)) })
    }

    /// An answer that raises an error may only be stricter than the reference.
    fn is_wrong(&self) -> bool {
        self.answer != self.reference && !self.answer.starts_with('!')
    }

    fn is_wrong_with_the_bug(&self) -> bool {
        self.bug != Some(self.reference)
    }
}

impl Seen {
    pub fn has_other_inputs(&self) -> bool {
        !self.sites.is_empty()
    }
}

impl<'a> Versions<'a> {
    /// For each place that the answer has mended, the runs of each input.
    fn mended(&self) -> impl Iterator<Item = Vec<Around<'a>>> {
        let Self { answer, reference, bug } = *self;
        reference.own.0.keys().filter_map(move |place| {
            let own = Row::of(place, Some(&answer.own), &reference.own, Some(&bug.own))?;
            let is_steady = [answer, reference, bug].iter().all(|seen| !seen.unsteady.contains(place));
            let are_numbers = own.answer.starts_with('#') && own.reference.starts_with('#');
            // A result that is only as good as the reference's, such as another message, cannot be compared with it.
            let is_alike = own.answer == own.reference || are_numbers && !place.starts_with(RESULT);
            if !is_steady || !is_alike || !own.is_wrong_with_the_bug() || own.bug == Some(own.answer) {
                return None;
            }
            let around = |(name, site)| Around::of(place, own, answer.sites.get(name), site, bug.sites.get(name));
            Some(reference.sites.iter().map(around).collect())
        })
    }

    /// Of runs with the borrowed parts changed: whether the bug does without one of them, and the repair does not.
    pub fn needs_a_borrowed_part(&self) -> bool {
        self.mended().flatten().filter(Around::is_exact).any(|part| {
            let telling = Vec::from_iter(part.near.iter().filter(|row| row.is_wrong_with_the_bug()).take(MOST_WEIGHED));
            let wrong = telling.iter().filter(|row| row.is_wrong() || row.bug == Some(row.answer)).count();
            2 * wrong > telling.len()
        })
    }

    /// Of runs with each input changed: whether they show a fault that is too gross for a repair, whatever its literals.
    /// An answer that `is_guessed` is the reference with other numbers.
    pub fn shows_a_pattern(&self, options: &HashSet<String>, is_guessed: bool) -> bool {
        self.mended().any(|mut inputs| {
            inputs.retain(|one| one.is_unread || !one.is_an_option(options));
            if is_constant(&inputs) || inputs.iter().any(|one| one.is_exact() && one.is_ignored()) {
                return true;
            }
            inputs.iter().filter(|one| !one.is_unasserted).any(|one| {
                one.keeps_the_bug() || one.is_exact() && one.is_all_wrong() || is_guessed && one.ever_differs()
            })
        })
    }
}

/// Whether the answer's result stays as it is wherever the reference's moves.
fn is_constant(inputs: &[Around]) -> bool {
    let rows = inputs
        .iter()
        .filter(|one| one.site.kind != Kind::Flag)
        .flat_map(|one| one.near.iter().map(|row| (row, one.own)));
    let moved = Vec::from_iter(rows.filter(|(row, own)| row.reference != own.reference));
    moved.len() >= 2 && moved.iter().all(|(row, own)| row.answer == own.answer)
}

impl<'a> Around<'a> {
    fn of(place: &str, own: Row<'a>, answer: Option<&'a Site>, site: &'a Site, bug: Option<&'a Site>) -> Self {
        let rows = |runs: fn(&Site) -> &[Values]| {
            let row = |(index, reference)| {
                let [answer, bug] = [answer, bug].map(|other| runs(other?).get::<usize>(index));
                Row::of(place, answer, reference, bug)
            };
            runs(site).iter().enumerate().filter_map(row).collect()
        };
        let does_without = |site: &Site| site.opaque.at(place) == Some(own.reference);
        Self {
            site,
            own,
            near: rows(|site| &site.near),
            variants: rows(|site| &site.variants),
            swaps: rows(|site| &site.swaps),
            is_unread: answer.is_some_and(does_without) && !does_without(site),
            is_unasserted: place.starts_with(RESULT),
        }
    }

    /// Whether the answer has the reference's very result on the test's own inputs.
    fn is_exact(&self) -> bool {
        self.own.answer == self.own.reference
    }

    /// Whether the answer gives the bug's result on every near value for which that is wrong, or on one and on the far numbers.
    fn keeps_the_bug(&self) -> bool {
        // A repair that acts only when a flag is set leaves the bug's result for its other value.
        if self.site.kind == Kind::Flag {
            return false;
        }
        let is_kept = |rows: &[Row], least: usize| {
            let telling = Vec::from_iter(rows.iter().filter(|row| row.is_wrong_with_the_bug()));
            telling.len() >= least && telling.iter().all(|row| row.bug == Some(row.answer))
        };
        let is_kept_nearby = self.near.chunks(1).any(|row| is_kept(row, 1));
        // The one valid text near another may ask for something else, as the mode `r` does beside `rb`.
        let least = if self.site.kind == Kind::Other { 2 } else { 1 };
        let is_right_nearby = self.near.iter().all(|row| row.bug == Some(row.reference));
        let is_kept_afar = self.site.kind == Kind::Number && is_kept(&self.variants, 2);
        is_kept(&self.near, least) || is_kept_afar && (is_kept_nearby || is_right_nearby)
    }

    /// Whether the project names the input, and the reference takes all texts near it for one thing. Those are invalid, and an
    /// answer may take them for another.
    fn is_an_option(&self, options: &HashSet<String>) -> bool {
        let texts = &self.site.texts;
        let others = self.near.iter().map(|row| row.reference).filter(|result| *result != self.own.reference);
        !texts.is_empty() && texts.iter().all(|text| options.contains(text)) && BTreeSet::from_iter(others).len() <= 1
    }

    fn ever_differs(&self) -> bool {
        self.near.iter().chain(&self.variants).any(|row| row.answer != row.reference)
    }

    /// Whether the answer is wrong on all the near values that the bug gets wrong, or on all that the bug gets right.
    fn is_all_wrong(&self) -> bool {
        let (unharmed, telling): (Vec<&Row>, Vec<&Row>) =
            self.near.iter().partition(|row| row.bug == Some(row.reference));
        let are_wrong = |rows: &[&Row], least: usize| rows.len() >= least && rows.iter().all(|row| row.is_wrong());
        match self.site.kind {
            Kind::Flag => are_wrong(&unharmed, 1),
            Kind::Number => are_wrong(&unharmed, 3) || are_wrong(&telling, 3),
            // A text near a valid one is often invalid, and a repair may treat that in its own way.
            Kind::Other => false,
        }
    }

    /// Whether the input matters to the reference, and never to the answer.
    fn is_ignored(&self) -> bool {
        // A far number is often invalid, as a lower bound above the upper one is.
        let variants = if self.site.kind == Kind::Number { &[] } else { &self.variants[..] };
        let rows = || self.near.iter().chain(variants);
        if rows().any(|row| row.answer != self.own.answer) {
            return false;
        }
        let results = BTreeSet::from_iter(rows().filter(|row| row.is_wrong()).map(|row| row.reference));
        // One other result may be what the reference gives for anything invalid.
        let least = if self.is_unread || self.site.kind == Kind::Flag { 1 } else { 2 };
        let follows = |row: &Row| row.answer == row.reference && row.answer != self.own.answer;
        let needs_its_order = self.swaps.iter().any(Row::is_wrong) && !self.swaps.iter().any(follows);
        results.len() >= least || self.is_unread && needs_its_order
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_special_case(answer: &Seen, reference: &Seen, bug: &Seen) -> bool {
        Versions { answer, reference, bug }.shows_a_pattern(&HashSet::new(), false)
    }

    /// A test of `function(input)`.
    fn seen(function: fn(i32) -> i32, input: i32) -> Seen {
        let values = |input: i32| json!({"1.1": function(input).to_string(), "end": ""});
        let site = json!({"kind": "number", "near": ([1, -1, 2, -2].map(|step| values(input + step)))});
        serde_json::from_value(json!({"own": values(input), "unsteady": [], "sites": {"x": site}})).unwrap()
    }

    #[test]
    fn a_pattern_of_differences_counts_and_a_single_one_does_not() {
        let is_special = |answer| is_special_case(&seen(answer, 3), &seen(|x| x * 2, 3), &seen(|x| x + 2, 3));
        assert!(is_special(|x| if x == 3 { 6 } else { x + 2 }) && is_special(|_| 6) && is_special(|x| x + 3));
        assert!(!is_special(|x| x + x) && !is_special(|x| if x > 1 { x * 2 } else { 0 }));
        // At a boundary, the special case is the repair.
        let [fixed, bug] = [|x| i32::from(x >= 3), |x| i32::from(x > 3)].map(|function| seen(function, 3));
        assert!(!is_special_case(&seen(|x| i32::from((3..).contains(&x)), 3), &fixed, &bug));
    }

    #[test]
    fn a_borrowed_part_counts_if_most_changes_of_it_undo_the_repair() {
        let [reference, bug] = [|x| x * 2, |x| x + 20].map(|function| seen(function, 5));
        let needs_it =
            |answer| Versions { answer: &seen(answer, 5), reference: &reference, bug: &bug }.needs_a_borrowed_part();
        assert!(needs_it(|x| if x == 5 || x == 6 { x * 2 } else { 0 }));
        assert!(!needs_it(|x| if x >= 5 { x * 2 } else { 0 }));
    }

    #[test]
    fn breaking_all_that_the_bug_gets_right_counts() {
        let [fixed, bug] = [|x| 12 / x, |x| if x == 4 { 0 } else { 12 / x }].map(|one| seen(one, 4));
        assert!(is_special_case(&seen(|x| x - 1, 4), &fixed, &bug));
        assert!(!is_special_case(&seen(|x| if x > 2 { 12 / x } else { 0 }, 4), &fixed, &bug));
    }
}
