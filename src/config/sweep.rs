//! The `[sweep]` and `[slurm]` tables. `cells` expands the first.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use toml::Table;

use super::{JsonObject, whole};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Sweep {
    /// A list of values for each of any keys, such as `"lora.r" = [8, 16]`. Every combination is a cell.
    #[schemars(with = "JsonObject")]
    pub grid: Table,
    /// Settings that change together: a table for each cell, by name or in a list. A cell may also have `unset`.
    pub cells: Option<Cells>,
    /// Values drawn from ranges.
    pub random: Option<Random>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Cells {
    Named(#[schemars(with = "BTreeMap<String, JsonObject>")] BTreeMap<String, Table>),
    Listed(#[schemars(with = "Vec<JsonObject>", length(min = 1))] Vec<Table>),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Random {
    /// How many to draw. Raising it keeps the earlier ones.
    #[schemars(range(min = 1))]
    pub samples: usize,
    /// Decides the draws. It is not the seed of the runs.
    #[serde(default)]
    pub seed: usize,
    /// For each of any keys, `{ min = 1e-6, max = 1e-4, log = true }` or a list to choose from.
    #[schemars(with = "JsonObject")]
    pub ranges: Table,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Slurm {
    /// `sbatch --partition`
    pub partition: Option<String>,
    /// `sbatch --account`
    pub account: Option<String>,
    /// `sbatch --qos`
    pub qos: Option<String>,
    /// `sbatch --constraint`
    pub constraint: Option<String>,
    /// The ranks that share each cell's run: `sbatch --ntasks`
    #[serde(default = "whole::<1>")]
    #[schemars(range(min = 1))]
    pub ranks: usize,
    /// The machines that those are spread over: `sbatch --nodes`
    #[serde(default = "whole::<1>")]
    #[schemars(range(min = 1))]
    pub nodes: usize,
    /// On each of a cell's machines: a count, or a type and a count such as `"a100:1"`.
    pub gpus: Option<Amount>,
    /// `sbatch --cpus-per-task`
    #[schemars(range(min = 1))]
    pub cpus_per_task: Option<usize>,
    /// `sbatch --mem`: megabytes, or a size such as `"32G"`.
    pub mem: Option<Amount>,
    /// `sbatch --time`: minutes, or a time such as `"08:00:00"`.
    pub time: Option<Amount>,
    /// How long before the time limit a cell is told to save and queue again.
    #[serde(default = "whole::<120>")]
    #[schemars(range(min = 1, max = 65535))]
    pub signal_secs: usize,
    /// More arguments for `sbatch`, such as `"--mail-type=FAIL"`.
    #[serde(default)]
    pub options: Vec<String>,
}

impl Default for Slurm {
    fn default() -> Self {
        Table::new().try_into().expect("every key is optional")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Amount {
    Number(usize),
    Text(String),
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
