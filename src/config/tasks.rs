//! The `[tasks]` and `[prompt]` tables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{JsonObject, Program, whole};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(deny_unknown_fields)]
pub enum Source {
    /// A file of tasks: JSON, CSV, TSV or Parquet by its ending, and otherwise JSON Lines. `.gz` or `.zst` may follow.
    File {
        /// Relative to the file that names it; a `*` in its name joins several files. Or
        /// `hf://datasets/<owner>/<name>[@<revision>]/<file or pattern>`.
        path: PathBuf,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// A data set on the hub, with the arguments of `load_dataset`.
    Dataset {
        #[serde(flatten)]
        dataset: Dataset,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// Tasks written in the experiment file.
    Inline {
        /// One table per task.
        #[schemars(with = "Vec<JsonObject>", length(min = 1))]
        rows: Vec<toml::Table>,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// A program that prints JSON Lines.
    Command {
        #[serde(flatten)]
        program: Program,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// Tasks of the server in `[env]`. Each is reset once, and gains the fields of the observation.
    Openenv {
        /// One table per task.
        #[schemars(with = "Option<Vec<JsonObject>>", length(min = 1))]
        rows: Option<Vec<toml::Table>>,
        /// A route that lists the tasks instead, such as `/tasks`.
        route: Option<String>,
        /// The split to ask a route `/<environment>/tasks` for. The default is `train`.
        split: Option<String>,
        /// Makes this many tasks of each row, each with its own `seed` field: a number, or an expression over `task`.
        variants: Option<Count>,
        /// Actions to take after the reset, by name. Each becomes a field that lists `{action, observation}`.
        #[serde(default)]
        setup: BTreeMap<String, Setup>,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// Makes bugs: one small edit to working Python, kept if the answer then fails in `[env]`.
    Mutate {
        /// A file of rows, as for `file`.
        path: PathBuf,
        /// The field that holds the working code.
        #[serde(default = "original_code")]
        field: String,
        /// The most tasks made of one row: a number, or an expression over `task`.
        #[serde(default)]
        variants: Count,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// Rewrites a row's `script` by one of its `drifts`, to an outdated use of a library. Kept if it then fails in `[env]`.
    Drift {
        /// A file of rows, as for `file`.
        path: PathBuf,
        /// The most tasks made of one row: a number, or an expression over `task`.
        #[serde(default)]
        variants: Count,
        #[serde(flatten)]
        options: SourceOptions,
    },
    /// Calls a row's `reference_code` on random `inputs`, for `examples` to show and `cases` to score by.
    Probes {
        /// A file of rows, as for `file`.
        path: PathBuf,
        /// The tasks made of one row: a number, or an expression over `task`.
        #[serde(default)]
        variants: Count,
        /// Distinct calls to show.
        #[serde(default = "whole::<6>")]
        #[schemars(range(max = 1000))]
        examples: usize,
        /// Random calls to score by, besides the row's `edge_cases`. None of them is an example.
        #[serde(default = "whole::<100>")]
        #[schemars(range(min = 1, max = 10_000))]
        cases: usize,
        #[serde(flatten)]
        options: SourceOptions,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Dataset {
    /// Its name, such as `openai/gsm8k`.
    pub path: String,
    /// Its configuration, if it has several.
    pub name: Option<String>,
    /// A split, a slice of one such as `train[:10%]`, or several joined by `+`.
    #[serde(default = "train")]
    pub split: String,
    /// A branch, tag or commit. The run records the commit.
    pub revision: Option<String>,
}

fn train() -> String {
    "train".to_owned()
}

fn original_code() -> String {
    "original_code".to_owned()
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Setup {
    /// Every text in it is a template over `task` and `seed`, and may call `random_arguments(signature, seed)`.
    #[schemars(with = "JsonObject")]
    pub action: toml::Table,
    /// How often to take it, each time with another `seed`.
    #[serde(default = "whole::<1>")]
    #[schemars(range(max = 1000))]
    pub times: usize,
}

impl Source {
    pub fn options(&self) -> &SourceOptions {
        let (Self::File { options, .. }
        | Self::Dataset { options, .. }
        | Self::Inline { options, .. }
        | Self::Command { options, .. }
        | Self::Openenv { options, .. }
        | Self::Mutate { options, .. }
        | Self::Drift { options, .. }
        | Self::Probes { options, .. }) = self;
        options
    }

    pub fn options_mut(&mut self) -> &mut SourceOptions {
        let (Self::File { options, .. }
        | Self::Dataset { options, .. }
        | Self::Inline { options, .. }
        | Self::Command { options, .. }
        | Self::Openenv { options, .. }
        | Self::Mutate { options, .. }
        | Self::Drift { options, .. }
        | Self::Probes { options, .. }) = self;
        options
    }

    /// The file that it reads, if any.
    pub fn path(&self) -> Option<&std::path::Path> {
        match self {
            Self::File { path, .. }
            | Self::Mutate { path, .. }
            | Self::Drift { path, .. }
            | Self::Probes { path, .. } => Some(path),
            Self::Dataset { .. } | Self::Inline { .. } | Self::Command { .. } | Self::Openenv { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SourceOptions {
    /// The field that holds a task's id. By default it is `id`, and a task without one is `<source>:<row number>`. Rows
    /// that share one are variants of a problem, and fall on one side.
    pub id_field: Option<String>,
    /// Keeps only rows for which this expression over `task` is true.
    pub filter: Option<String>,
    /// Orders the tasks by this expression over `task`, for a phase with `shuffle_dataset = false`.
    pub sort_by: Option<String>,
    /// The share of tasks kept out of training, picked by a hash of the id. It does not depend on the seed.
    #[schemars(range(min = 0, max = 1))]
    pub holdout: f64,
    /// Hashes this field instead of the id, so that tasks that share its value fall on one side.
    pub holdout_by: Option<String>,
    /// How often a training task appears in an epoch: a number, or an expression over `task`.
    pub repeat: Count,
    /// Says what a column of a CSV or TSV file holds, where its cells leave that open.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub column_types: BTreeMap<String, ColumnType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColumnType {
    Text,
    Number,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Count {
    Times(usize),
    Expression(String),
}

impl Default for Count {
    fn default() -> Self {
        Self::Times(1)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Prompt {
    /// The system message: a template over `task`.
    pub system: Option<String>,
    /// The user's message: a template over `task`. The messages go through the model's chat template.
    pub user: Option<String>,
    /// A whole conversation instead: a template that gives a list of messages. A last message by the assistant is the reply,
    /// and is not shown.
    pub messages: Option<String>,
    /// Raw text instead of messages, with no chat template.
    pub text: Option<String>,
    /// More variables for the chat template, such as `enable_thinking` or `tools`. Every text is a template over `task`.
    #[serde(skip_serializing_if = "toml::Table::is_empty")]
    #[schemars(with = "JsonObject")]
    pub chat_template_kwargs: toml::Table,
    /// The user's message that opens each later turn: a template over the last turn's `task`, `answer`, `outcome` and `turn`.
    pub feedback: Option<String>,
    /// A field of the tasks that holds a list, with the most useful item first. A prompt that is too long loses items
    /// from the end of that list, but never the first.
    pub shorten: Option<String>,
    /// What happens to a task that is too long for a limit or for the model, even after `shorten`.
    pub overlong: Overlong,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlong {
    #[default]
    Refuse,
    Skip,
}
