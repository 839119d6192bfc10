//! Checks the evaluation suites and the metrics that name them, and picks each suite's tasks.

use std::collections::{BTreeMap, HashSet};

use super::{Example, Purpose, Workbench, defaults};
use crate::base::error::Refusal;
use crate::base::template::Template;
use crate::config::{Experiment, Loaded, Origins, Sampling, Split, Suite};
use crate::model::engine::Decoding;
use crate::store::{Picked, SuiteResult};
use crate::tasks::{TaskSet, keep_some};

pub struct SuitePlan {
    pub name: String,
    pub settings: Suite,
    pub examples: Vec<Example>,
    pub decoding: Decoding,
    /// Set if its tasks picked the weights that are evaluated.
    pub picked: Option<Picked>,
    /// The figures that then stand in for those measured.
    pub cross_fitted: Option<SuiteResult>,
}

/// The ids of each suite's tasks, before its `limit`.
pub type Members = BTreeMap<String, HashSet<String>>;

pub fn check_lengths(table: &str, min: usize, max: usize, origins: &Origins) -> Result<(), Refusal> {
    let problem = format!("`{table}.min_completion_length` ({min}) is above `{table}.max_completion_length` ({max})");
    if min > max { Err(origins.refuse(&format!("{table}.min_completion_length"), problem)) } else { Ok(()) }
}

/// Fills in the defaults.
pub fn resolve(loaded: &mut Loaded, tasks: &TaskSet, purpose: Purpose) -> Result<Members, Refusal> {
    let Loaded { experiment, origins, reading, .. } = loaded;
    if experiment.eval.suites.is_empty() && tasks.tasks.iter().any(|task| task.held_out) {
        experiment.eval.suites.insert("holdout".into(), Suite::default());
        if purpose == Purpose::Train
            && !reading.keeps_trl_defaults
            && let Some(suite) = defaults::sampled_suite(experiment, tasks)
        {
            experiment.eval.suites.insert("sampled".into(), suite);
        }
    }
    let trained = experiment.last_sampling().unwrap_or_default();
    let mut members = Members::new();
    for (name, suite) in &mut experiment.eval.suites {
        let key = format!("eval.suites.{name}");
        let Sampling { min_completion_length, max_completion_length, .. } = suite.sampling(&trained);
        check_lengths(&key, min_completion_length, max_completion_length, origins)?;
        suite.min_completion_length = Some(min_completion_length);
        suite.max_completion_length = Some(max_completion_length);
        suite.num_generations = Some(suite.group_size());
        if experiment.tools.is_some() && !origins.is_written(&format!("{key}.max_turns")) {
            suite.max_turns = suite.max_turns.max(trained.max_turns);
        }
        check_sampling(suite, &key, origins)?;
        suite.by.iter().try_for_each(|field| tasks.check_field(field, &format!("{key}.by"), origins))?;
        members.insert(name.clone(), select(suite, &key, origins, tasks)?);
        if members[name].is_empty() {
            let help = "change its `split`, `tasks` or `filter`, or a source's `holdout`";
            return Err(origins.refuse(&key, format!("the suite `{name}` has no tasks")).help(help));
        }
    }
    resolve_metric(experiment, origins).map(|()| members)
}

fn check_sampling(suite: &Suite, key: &str, origins: &Origins) -> Result<(), Refusal> {
    let most = suite.pass_at.iter().copied().max().unwrap_or(1);
    let samples = suite.group_size();
    let sampled = [
        ("pass_at", most > 1),
        ("num_generations", samples > 1),
        ("top_p", suite.top_p < 1.0),
        ("top_k", suite.top_k > 0),
        ("min_p", suite.min_p > 0.0),
    ];
    let refuse = |field: &str, problem: &str| {
        Err(origins.refuse(&format!("{key}.{field}"), format!("`{key}.{field}` {problem}")))
    };
    if let Some((field, _)) = sampled.iter().find(|(_, is_set)| *is_set && suite.temperature == 0.0) {
        return refuse(field, "needs a `temperature` above 0, since greedy answers are all alike");
    }
    if let Some(name) = suite.metrics.keys().find(|name| SuiteResult::is_reserved(name)) {
        return refuse(&format!("metrics.{name}"), "has the name of a figure that every suite has");
    }
    if samples < most {
        refuse("num_generations", &format!("must be at least {most}, for pass@{most}"))
    } else {
        Ok(())
    }
}

fn select(suite: &Suite, key: &str, origins: &Origins, tasks: &TaskSet) -> Result<HashSet<String>, Refusal> {
    suite.tasks.iter().flatten().try_for_each(|source| tasks.check_source(source, &format!("{key}.tasks"), origins))?;
    let filter = suite
        .filter
        .as_ref()
        .map(|filter| Template::expression(filter, origins.site(format!("{key}.filter"))))
        .transpose()?;
    let mut members = HashSet::new();
    for task in tasks.tasks.iter().filter(|task| task.held_out == (suite.split == Split::Holdout)) {
        if suite.tasks.as_ref().is_none_or(|sources| sources.contains(&task.source))
            && filter.as_ref().map_or(Ok(true), |filter| filter.holds(&task.scope()))?
        {
            members.insert(task.id.clone());
        }
    }
    Ok(members)
}

/// Every `<suite>.<figure>` that a higher value is better for. Held-out suites come first.
pub fn metric_names(experiment: &Experiment) -> Vec<String> {
    let mut suites: Vec<_> = experiment.eval.suites.iter().collect();
    suites.sort_by_key(|(_, suite)| suite.split != Split::Holdout);
    let figures = |(name, suite): (&String, &Suite)| {
        let can_solve = experiment.can_solve();
        let has_reward = !experiment.reward.terms.is_empty();
        let fixed = [
            (can_solve, "solve_rate"),
            (has_reward, "mean_reward"),
            (can_solve && suite.max_turns > 1, "first_turn_solve_rate"),
        ];
        let fixed = fixed.into_iter().filter(|(exists, _)| *exists).map(|(_, figure)| figure.to_owned());
        let figures =
            fixed.chain(suite.pass_at.iter().map(|k| format!("pass@{k}"))).chain(suite.metrics.keys().cloned());
        Vec::from_iter(figures.map(|figure| format!("{name}.{figure}")))
    };
    suites.into_iter().flat_map(figures).collect()
}

fn resolve_metric(experiment: &mut Experiment, origins: &Origins) -> Result<(), Refusal> {
    let metrics = metric_names(experiment);
    let eval = &mut experiment.eval;
    let needs_metric = [
        ("eval.every_steps", eval.every_steps.is_some()),
        ("eval.at_stage_ends", eval.at_stage_ends),
        ("eval.patience", eval.patience.is_some()),
        ("eval.metric", eval.metric.is_some()),
    ];
    if let Some((key, _)) = needs_metric.iter().find(|(_, is_set)| *is_set && metrics.is_empty()) {
        return Err(origins
            .refuse(key, format!("`{key}` is set, but there is nothing to evaluate"))
            .help("it takes a reward, and a source with a `holdout` or a suite"));
    }
    if eval.at_stage_ends && experiment.curriculum.is_none() {
        return Err(origins.refuse("eval.at_stage_ends", "`eval.at_stage_ends` needs a `curriculum`"));
    }
    if eval.patience.is_some() && eval.every_steps.is_none() && !eval.at_stage_ends {
        return Err(origins.refuse("eval.patience", "`eval.patience` needs `eval.every_steps` or `eval.at_stage_ends`"));
    }
    match &eval.metric {
        Some(metric) if !metrics.contains(metric) => {
            return Err(origins
                .refuse("eval.metric", format!("this experiment has no metric `{metric}`"))
                .suggest(metric, &metrics));
        }
        Some(_) => {}
        None => eval.metric = metrics.into_iter().next(),
    }
    Ok(())
}

pub fn plan(Workbench { loaded, members, .. }: &Workbench, examples: &[Example]) -> Result<Vec<SuitePlan>, Refusal> {
    let plan = |(name, suite): (&String, &Suite)| {
        let mut examples: Vec<Example> =
            examples.iter().filter(|example| members[name].contains(&example.task.id)).cloned().collect();
        keep_some(&mut examples, suite.limit, |example| &example.task);
        if examples.is_empty() {
            return Err(loaded.origins.refuse(
                &format!("eval.suites.{name}"),
                format!("every task of the suite `{name}` is too long, or fails the audit"),
            ));
        }
        let sampling = suite.sampling(&loaded.experiment.last_sampling().unwrap_or_default());
        let decoding = Decoding::new(&sampling, suite.group_size());
        Ok(SuitePlan {
            name: name.clone(),
            settings: suite.clone(),
            examples,
            decoding,
            picked: None,
            cross_fitted: None,
        })
    };
    loaded.experiment.eval.suites.iter().map(plan).collect()
}
