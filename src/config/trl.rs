//! What to write for each field of TRL's `GRPOConfig` and `SFTConfig` that is no key here.

use std::sync::LazyLock;

use toml::{Table, Value};

/// A list of `{keys, advice}`. A key may end in `*`, and `{value}` stands for what the user wrote.
static ADVICE: LazyLock<Table> = LazyLock::new(|| include_str!("trl.toml").parse().expect("valid TOML"));

const BATCH_KEYS: [&str; 4] =
    ["per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size", "steps_per_generation"];

/// For the key `name` in `table`, which is `[grpo]` or `[sft]`.
pub fn advice(name: &str, table: &Table, is_grpo: bool) -> Option<String> {
    if BATCH_KEYS.contains(&name) {
        return Some(convert_batch(table, is_grpo));
    }
    let matches = |key: &str| key.strip_suffix('*').map_or(key == name, |start| name.starts_with(start));
    let lists = |entry: &&Value| entry["keys"].as_str().is_some_and(|keys| keys.split_whitespace().any(matches));
    let entry = ADVICE["field"].as_array()?.iter().find(lists)?;
    Some(entry["advice"].as_str()?.replace("{key}", name).replace("{value}", &table[name].to_string()))
}

fn convert_batch(table: &Table, is_grpo: bool) -> String {
    let number = |key: &str| table.get(key).and_then(Value::as_integer).filter(|number| *number > 0);
    let [batch, accumulated, generated, steps] = BATCH_KEYS.map(number);
    let batch = batch.unwrap_or(8);
    let completions = generated.unwrap_or(batch.saturating_mul(accumulated.or(steps).unwrap_or(1)));
    let group = if is_grpo { number("num_generations").unwrap_or(8) } else { 1 };
    format!(
        "TRL's {completions} completions per update are `prompts_per_step = {}` here; \
         `micro_batch_size = {batch}` is optional and only limits memory",
        (completions / group).max(1)
    )
}
