//! The `[tools]` table.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PythonFunction;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Tools {
    /// Tools that work on the episode's workspace. They need `env.type = "repository"`.
    pub builtin: Vec<BuiltinTool>,
    /// Your own, each as `file.py:name`, with type hints and a docstring as for TRL. They run outside the sandbox.
    pub functions: Vec<PythonFunction>,
    /// How long one call of a function may take. After that, the model gets an error as the result.
    #[schemars(extend("exclusiveMinimum" = 0), range(max = 86400))]
    pub timeout_secs: f64,
    /// A longer result is cut, and ends with `…`.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_result_chars: usize,
}

impl Default for Tools {
    fn default() -> Self {
        Self { builtin: Vec::new(), functions: Vec::new(), timeout_secs: 60.0, max_result_chars: 4000 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuiltinTool {
    Read,
    Search,
    Edit,
    RunTests,
}
