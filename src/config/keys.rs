//! What each key means beyond its value: for resume, ranks, sweeps, `compare` and what leaves the machine.

use self::Property::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    /// It may change on resume: it affects the result by rounding at most, or says only how to reach something. Tasks
    /// and weights are compared by hash.
    Free,
    /// Although it is free, runs that differ in it are not seeds of one setting.
    Telling,
    /// It says what to call a run, what to log or where to send it. `compare` and a sweep's cells pass over it.
    Label,
    /// Although it is free or a label, it counts among ranks and in a cell's id.
    Shared,
    /// It is part of scoring, so `--accept-changes` lets it change.
    Scoring,
    /// It says how a suite's answers are sampled.
    Decoding,
    /// It says which tasks a suite has.
    Selection,
    /// Where the planner chooses it, a sweep leaves it to the machine that runs the cell.
    ByMachine,
    /// It may name a local file, which counts by its last part.
    Path,
    /// It says how to reach or run something, so a password in it is refused. Other keys may hold any text.
    Address,
    /// Its text may go into a model card, a report or a tracker. A path goes without its folders. Numbers and switches
    /// need no such leave.
    Public,
    /// Its table has the user's own keys, and may hold anything. None of it goes out.
    Private,
}

/// The first row counts that names the key, or a table around it. `*` stands for any one name.
const KEYS: &[(&str, &[Property])] = &[
    ("schema_version", &[]),
    ("name", &[Label, Public]),
    ("seed", &[]),
    ("model.name", &[Free, Telling, Path, Address, Public]),
    ("model.adapter", &[Free, Telling, Path, Address, Public]),
    ("model.revision", &[Free, Address, Public]),
    ("model.device", &[Free, ByMachine, Public]),
    ("model.dtype", &[ByMachine, Public]),
    ("model.kernels", &[Free, Public]),
    ("model.quantization", &[Public]),
    ("model.double_quant", &[]),
    ("model.gradient_checkpointing", &[Free, ByMachine]),
    ("model.rollout_batch_size", &[Free, ByMachine]),
    ("model.max_memory_gb", &[Free]),
    ("model.ddp_timeout", &[Free]),
    ("lora", &[Public]),
    ("teacher.name", &[Free, Telling, Path, Public]),
    ("teacher.revision", &[Free, Public]),
    ("teacher.quantization", &[Public]),
    ("tasks.*.type", &[Public]),
    ("tasks.*.id_field", &[Public]),
    ("tasks.*.holdout_by", &[Public]),
    ("tasks.*.path", &[Free, Telling, Path, Address, Public]),
    ("tasks.*.command", &[Free, Telling, Address]),
    ("tasks.*.folder", &[Free, Path]),
    ("tasks.*.route", &[Free, Address]),
    ("tasks.*.revision", &[Free]),
    ("tasks.*.column_types", &[Free]),
    ("tasks.*.timeout_secs", &[Free]),
    ("tasks.*.rows", &[Free, Private]),
    ("tasks.*.setup", &[Private]),
    ("tasks", &[]),
    ("prompt.chat_template_kwargs", &[]),
    ("prompt", &[Public]),
    ("answer.type", &[Scoring, Public]),
    ("answer.language", &[Scoring, Public]),
    ("answer", &[Scoring]),
    ("env.type", &[Scoring, Public]),
    ("env.path", &[Scoring, Free, Telling, Path, Address, Public]),
    ("env.repositories.*.path", &[Scoring, Free, Telling, Path, Address]),
    ("env.repositories.*.python", &[Scoring, Free, Path]),
    ("env.grader", &[Scoring, Path, Public]),
    ("env.checker", &[Scoring, Path, Public]),
    ("env.readable", &[Scoring, Free, Path]),
    ("env.command", &[Scoring, Address]),
    ("env.folder", &[Scoring, Free, Path]),
    ("env.url", &[Scoring, Free]),
    ("env.token_variable", &[Scoring, Free]),
    ("env.transport", &[Scoring, Free, Public]),
    ("env.concurrency", &[Scoring, Free]),
    ("env.timeout_secs", &[Scoring, Free]),
    ("env.health_wait_secs", &[Scoring, Free]),
    ("env.retries", &[Scoring, Free]),
    ("env.max_error_rate", &[Scoring, Free]),
    ("env.reset", &[Scoring, Private]),
    ("env.action", &[Scoring, Private]),
    ("env", &[Scoring]),
    ("tools.functions", &[Scoring, Path]),
    ("tools.timeout_secs", &[Scoring, Free]),
    ("tools", &[Scoring]),
    ("sandbox.python", &[Scoring, Free, Path]),
    ("sandbox.allow_partial", &[Scoring, Free]),
    ("sandbox.requirements", &[Scoring, Address]),
    ("sandbox", &[Scoring]),
    ("reward.terms.*.type", &[Scoring, Public]),
    ("reward.terms.*.function", &[Scoring, Path, Public]),
    ("reward.terms.*.timeout_secs", &[Scoring, Free]),
    ("reward", &[Scoring]),
    ("check.before_run", &[Free, Public]),
    ("check", &[Free]),
    ("curriculum.report_by", &[Public]),
    ("curriculum.stages.*.advance.metric", &[Public]),
    ("curriculum", &[]),
    ("phases", &[Public]),
    ("*.micro_batch_size", &[Free, ByMachine]),
    ("*.save_steps", &[Free]),
    ("*.save_total_limit", &[Free]),
    ("grpo.reuse_activations", &[Free, Shared]),
    ("sft.filter", &[]),
    ("sft", &[Public]),
    ("rft", &[Public]),
    ("distill", &[Public]),
    ("grpo", &[Public]),
    ("eval.metric", &[Public]),
    ("eval.patience", &[Free, Telling]),
    ("eval.suites.*.split", &[Selection, Public]),
    ("eval.suites.*.tasks", &[Selection, Public]),
    ("eval.suites.*.filter", &[Selection]),
    ("eval.suites.*.limit", &[Selection]),
    ("eval.suites.*.temperature", &[Decoding]),
    ("eval.suites.*.top_p", &[Decoding]),
    ("eval.suites.*.top_k", &[Decoding]),
    ("eval.suites.*.min_p", &[Decoding]),
    ("eval.suites.*.repetition_penalty", &[Decoding]),
    ("eval.suites.*.max_turns", &[Decoding]),
    ("eval.suites.*.num_generations", &[Decoding]),
    ("eval.suites.*.min_completion_length", &[Decoding]),
    ("eval.suites.*.max_completion_length", &[Decoding]),
    ("eval.suites.*.by", &[Public]),
    ("eval", &[]),
    ("export.which", &[Free, Label, Public]),
    ("export", &[Free, Label]),
    ("log.token_ids", &[Label, Shared]),
    ("log", &[Free, Label]),
    ("sweep", &[Private]),
    ("slurm", &[Private, Address]),
];

fn row_of(key: &str) -> Option<usize> {
    let covers = |pattern: &str| {
        let mut names = key.split('.');
        pattern.split('.').all(|part| names.next().is_some_and(|name| part == "*" || part == name))
    };
    KEYS.iter().position(|(pattern, _)| covers(pattern))
}

/// Whether the dotted key has the property.
pub fn has(key: &str, property: Property) -> bool {
    row_of(key).is_some_and(|row| KEYS[row].1.contains(&property))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;
    use crate::config::Experiment;
    use crate::config::origins::join;
    use crate::config::schema::MERGED;

    /// Every key that holds a value, with `x` for a name that is the user's own.
    fn collect_keys(key: &str, schema: &Value, keys: &mut BTreeSet<String>) {
        let mut inner = Vec::new();
        for (name, part) in schema["properties"].as_object().into_iter().flatten() {
            inner.push((join(key, name), part));
        }
        if schema["additionalProperties"].is_object() {
            inner.push((join(key, "x"), &schema["additionalProperties"]));
        }
        for forms in ["oneOf", "anyOf", "allOf"] {
            inner.extend(schema[forms].as_array().into_iter().flatten().map(|form| (key.to_owned(), form)));
        }
        if inner.is_empty() {
            keys.insert(key.to_owned());
        }
        for (key, part) in inner {
            collect_keys(&key, part, keys);
        }
    }

    #[test]
    fn every_key_of_the_schema_has_a_row_and_every_row_a_key() {
        let mut keys = BTreeSet::new();
        collect_keys("", &MERGED, &mut keys);
        let used =
            BTreeSet::from_iter(keys.iter().map(|key| row_of(key).unwrap_or_else(|| panic!("{key} has no row"))));
        let unused = Vec::from_iter((0..KEYS.len()).filter(|row| !used.contains(row)).map(|row| KEYS[row].0));
        assert_eq!(unused, [""; 0]);
    }

    #[test]
    fn a_key_that_is_resolved_as_a_path_is_listed_as_one() {
        let rest = r#"
            model = { name = "m", adapter = "a" }
            teacher.name = "t"
            tasks.a = { type = "file", path = "p" }
            tasks.b = { type = "command", command = "c", folder = "f" }
            reward.terms.a = { type = "python", function = "r.py:f" }
            tools.functions = ["t.py:f"]
            sandbox.python = "p"
        "#;
        let environments = [
            r#"{ type = "grader", grader = "g.py:f", readable = ["r"] }"#,
            r#"{ type = "stdio", cases = "c", checker = "c.py:f" }"#,
            r#"{ type = "repository", path = "p", repositories.a = { path = "p", python = "p" } }"#,
            r#"{ type = "command", command = "c", folder = "f" }"#,
        ];
        let mut rows = BTreeSet::new();
        for env in environments {
            let mut experiment: Experiment = toml::from_str(&format!("env = {env}\n{rest}")).unwrap();
            rows.extend(experiment.paths_mut().iter().map(|(key, _)| row_of(key).unwrap()));
            rows.extend(experiment.weights_mut().iter().map(|(key, _)| row_of(key).unwrap()));
        }
        assert_eq!(rows, BTreeSet::from_iter((0..KEYS.len()).filter(|row| KEYS[*row].1.contains(&Path))));
    }

    #[test]
    fn a_row_covers_its_table_but_no_longer_name() {
        assert!(has("tasks.a.column_types.n", Free) && has("rft.micro_batch_size", ByMachine));
        assert!(!has("tasks.a.holdout", Public) && !has("model", Free) && !has("environment", Scoring));
    }
}
