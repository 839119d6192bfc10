//! The `[reward]` and `[check]` tables.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::env::answer_code;
use super::{PythonFunction, one};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Reward {
    /// The lowest reward of a turn.
    pub min: Option<f64>,
    /// The highest reward of a turn.
    pub max: Option<f64>,
    /// An expression over `task`, `answer`, `outcome`, `turn`, `terms` and `reward`. By default the environment
    /// decides: every case passes, or the outcome's `solved` is true.
    pub solved_when: Option<String>,
    /// An expression over the same names that ends an episode before it is solved or out of turns.
    pub done_when: Option<String>,
    /// Makes an episode's reward the sum over its turns, each discounted this much more than the one before.
    /// By default the last turn gives the reward.
    #[schemars(range(min = 0, max = 1))]
    pub turn_discount: Option<f64>,
    /// Added to the reward of an episode that ends solved, after clamping and discounting.
    pub solved_bonus: f64,
    /// The terms, by name. Each is logged before weighting.
    pub terms: BTreeMap<String, Term>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(deny_unknown_fields)]
pub enum Term {
    /// The reward that a grader, a command or a server gives.
    EnvReward {
        #[serde(flatten)]
        options: TermOptions,
    },
    /// The share of cases that pass.
    PassRate {
        #[serde(flatten)]
        options: TermOptions,
    },
    /// 1 if the answer's code is not blank and Python compiles it.
    PythonSyntax {
        #[serde(flatten)]
        options: TermOptions,
    },
    /// 1 if the pattern is found.
    Regex {
        /// A regular expression in the syntax of Rust's `regex` crate.
        pattern: String,
        /// Where to search: a template over `task`, `answer`, `outcome` and `turn`.
        #[serde(default = "answer_text")]
        text: String,
        #[serde(flatten)]
        options: TermOptions,
    },
    /// How alike two texts are, from 0 to 1, as Python's `difflib.SequenceMatcher(None, text, reference).ratio()`.
    Similarity {
        /// A template over `task`, `answer`, `outcome` and `turn`.
        #[serde(default = "answer_code")]
        text: String,
        /// A template over the same names.
        reference: String,
        #[serde(flatten)]
        options: TermOptions,
    },
    /// Any number that an expression can give.
    Expr {
        /// An expression over `task`, `answer`, `outcome` and `turn`. True is 1, and `none` leaves the term out.
        value: String,
        #[serde(flatten)]
        options: TermOptions,
    },
    /// A reward function with TRL's signature. It is your code, and runs outside the sandbox.
    Python {
        /// `file.py:name`
        function: PythonFunction,
        /// How long one call, for a whole batch, may take.
        #[serde(default = "super::seconds::<600>")]
        #[schemars(extend("exclusiveMinimum" = 0), range(max = 86400))]
        timeout_secs: f64,
        #[serde(flatten)]
        options: TermOptions,
    },
}

fn answer_text() -> String {
    "{{ answer.text }}".to_owned()
}

impl Term {
    pub fn options(&self) -> &TermOptions {
        let (Self::EnvReward { options }
        | Self::PassRate { options }
        | Self::PythonSyntax { options }
        | Self::Regex { options, .. }
        | Self::Similarity { options, .. }
        | Self::Expr { options, .. }
        | Self::Python { options, .. }) = self;
        options
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TermOptions {
    /// Multiplies the term.
    #[serde(default = "one")]
    pub weight: f64,
    /// An expression over `task`, `answer`, `outcome` and `turn`. If it is false, the term is 0.
    pub when: Option<String>,
    /// Replaces the term by the `value` of the highest band that it reaches, or by 0.
    #[serde(default)]
    pub bands: Vec<Band>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Band {
    /// The band starts here.
    pub at_least: Option<f64>,
    /// The band starts just above this.
    pub above: Option<f64>,
    /// What the term becomes.
    pub value: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Check {
    /// Code that must count as solved: a template over `task`. The default is the field `fixed_code`, `original_code`
    /// or `reference_code`. Where it is blank, there is none.
    pub reference: Option<String>,
    /// The code before repair, which must not count as solved: a template over `task`. The default is the field
    /// `broken_code` or `buggy_code`. Where it is blank, there is none.
    pub unchanged: Option<String>,
    /// A completion that submits `code`: a template over `task` and `code`. The default follows `answer.type`.
    pub completion: Option<String>,
    /// Audits at most this many tasks, picked by a hash of the id.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// What `runner run` does about the audit, before any weights load. `filter` audits held-out tasks and a sample of
    /// the others where there are tests or a grader, and leaves out those that fail. `warn` and `refuse` audit all.
    pub before_run: BeforeRun,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BeforeRun {
    #[default]
    Filter,
    Off,
    Warn,
    Refuse,
}
