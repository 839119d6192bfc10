//! The only code that knows format 1, which the releases `d9786b7` and `7a80388` wrote.
//!
//! A run of either is upgraded as it is read, and a resume writes it in the present format. What such a run did not
//! record, such as the ids that it held out, is worked out here by the rules of its release.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::lineage::{Marks, PICKED_ON, TRAINED_ON};
use super::split::firsts_by;
use super::{Plan, Purpose, RunSpec, Scripts, Sides, Workbench, identity, open_run, run_around};
use crate::base::error::refusal;
use crate::base::system::progress::Progress;
use crate::config::{BeforeRun, Experiment, Loaded, Overrides, Projection, Reading, Source, files_named};
use crate::model::Repository;
use crate::model::save::TOKENIZER_FILES;
use crate::store::{FORMAT_VERSION, RunFiles, clock};
use crate::tasks::TaskSet;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// `d9786b7`
    First,
    /// `7a80388`
    Second,
}

/// Brings the contents of a `plan.json` to the present format, all but its split. Returns who wrote it, if not we.
pub(super) fn upgrade(spec: &mut Map<String, Value>) -> Option<Release> {
    if spec["format_version"] != 1 {
        return None;
    }
    let is_first = spec.remove("is_first_release") != Some(false.into());
    let reading = Reading {
        types_tables_apart: true,
        draws_by_place: is_first,
        prints_anything: is_first,
        leaves_values_raw: true,
        leaves_json_as_text: is_first,
        compares_by_kind: true,
        keeps_idle_keys: true,
        keeps_trl_defaults: true,
    };
    spec.insert("format_version".into(), FORMAT_VERSION.into());
    spec.insert("reading".into(), json!(reading));
    spec.insert("split".into(), json!(Sides::default()));
    let created_at = spec.get("created_at").cloned();
    fill_in(spec, json!({"template_date": created_at, "untied": [], "scripts": {}, "changes": [], "left_out": []}));
    if let Some(Value::Object(model)) = spec.get_mut("model") {
        fill_in(model, json!({"projections": Projection::USUAL}));
    }
    if let Some(Value::Object(sources)) = spec.get_mut("tasks") {
        for source in sources.values_mut().filter_map(Value::as_object_mut) {
            fill_in(source, json!({"overlapping": 0}));
        }
    }
    Some(if is_first { Release::First } else { Release::Second })
}

fn fill_in(table: &mut Map<String, Value>, defaults: Value) {
    for (name, default) in defaults.as_object().into_iter().flatten() {
        if table.get(name).is_none_or(Value::is_null) {
            table.insert(name.clone(), default.clone());
        }
    }
}

/// Neither release kept a record of its generated bugs, and their failures are now worded otherwise, so their hash cannot
/// be met. If their rows seem to be the run's, the new bugs stand in for them. Returns a warning for each such source.
pub(super) fn stand_in_bugs(run: &RunSpec, loaded: &Loaded, set: &mut TaskSet) -> Vec<String> {
    if run.release.is_none() || !generates_alike(&run.experiment, &loaded.experiment) {
        return Vec::new();
    }
    let began = clock::parse(&run.created_at).ok().and_then(|time| u64::try_from(time.timestamp().as_second()).ok());
    let began = began.map(|secs| UNIX_EPOCH + Duration::from_secs(secs));
    let is_untouched = |file: &PathBuf| {
        let modified = file.metadata().and_then(|metadata| metadata.modified());
        modified.ok().zip(began).is_some_and(|(modified, began)| modified <= began)
    };
    let mut warnings = Vec::new();
    for (name, now) in &mut set.sources {
        let (Source::Mutate { path, .. } | Source::Drift { path, .. }) = &loaded.experiment.tasks[name] else {
            continue;
        };
        let Some(then) = run.tasks.get(name) else { continue };
        let has_as_many = then.train + then.holdout == now.train + now.holdout;
        if then.hash == now.hash || !(has_as_many || files_named(path).iter().all(is_untouched)) {
            continue;
        }
        let own_hash = std::mem::replace(&mut now.hash, then.hash.clone());
        set.bugs.stands_for.insert(own_hash, then.hash.clone());
        now.stands_in = true;
        warnings.push(format!(
            "the bugs of `tasks.{name}` were generated again from {}, since the run's release kept no record of them; \
             their errors are worded as they are today, and a change to that file would not be noticed",
            path.display()
        ));
    }
    warnings
}

/// Whether two experiments make the same bugs of the same rows, wherever those lie.
pub fn generates_alike(one: &Experiment, other: &Experiment) -> bool {
    let settings = |experiment: &Experiment| {
        let experiment = experiment.clone().without_folders();
        json!([experiment.seed, experiment.tasks, experiment.env])
    };
    settings(one) == settings(other)
}

/// The split that the release made of `set`, which is as its sources drew it.
pub(super) fn sides(release: Release, run: &RunSpec, set: &TaskSet, loaded: &Loaded, progress: &Progress) -> Sides {
    // Rows with one lot were a family, and one that was drawn took the others with it.
    let lots = HashSet::<_>::from_iter(set.tasks.iter().filter(|task| task.held_out).map(|task| task.lot.to_bits()));
    let drawn = Vec::from_iter(set.tasks.iter().map(|task| lots.contains(&task.lot.to_bits())));
    let held_out = match release {
        Release::First => drawn,
        Release::Second => {
            // It took a task off the held-out side if the starting weights had been trained on its row or prompt.
            let inherited = inherited_marks(loaded, run, progress);
            let sides = join_equal_prompts(drawn, set, loaded).into_iter().zip(&set.tasks);
            sides.map(|(is_held_out, task)| is_held_out && !inherited.has_copy_of(task)).collect()
        }
    };
    let tasks = set.tasks.iter().zip(held_out).filter(|(_, is_held_out)| *is_held_out);
    Sides { held_out: tasks.map(|(task, _)| task.id.clone()).collect(), ..Sides::default() }
}

/// Tasks with one prompt or one lot take the side of the first of them, unless a source holds one out whole.
fn join_equal_prompts(mut sides: Vec<bool>, set: &TaskSet, loaded: &Loaded) -> Vec<bool> {
    if set.tasks.iter().all(|task| task.likeness.prompt.is_none()) {
        return sides;
    }
    let firsts = firsts_by(&set.tasks, |task| [("prompt", task.likeness.prompt), ("lot", Some(task.lot.to_bits()))]);
    for (task, first) in set.tasks.iter().zip(&firsts) {
        sides[*first] |= loaded.experiment.tasks[&task.source].options().holdout >= 1.0;
    }
    firsts.iter().map(|first| sides[*first]).collect()
}

/// What the run's starting weights were trained on, where those are folders.
fn inherited_marks(loaded: &Loaded, run: &RunSpec, progress: &Progress) -> Marks {
    let names = loaded.experiment.model.iter().flat_map(|model| std::iter::once(&model.name).chain(&model.adapter));
    let began = |run: &RunSpec| clock::parse(&run.created_at).ok();
    // A later run may have taken the place of the one that it started from.
    let is_replaced = |folder: &Path| {
        let parent = run_around(folder).and_then(|files| RunSpec::read(&files).ok());
        parent.is_some_and(|parent| began(&parent) >= began(run))
    };
    let mut all = Marks::default();
    for folder in names.map(Path::new).filter(|folder| folder.is_absolute()) {
        match Marks::read(&Repository::folder(folder), TRAINED_ON) {
            Ok(Some(marks)) => all.add(marks),
            _ if is_replaced(folder) => {}
            _ => match trained_on(folder, progress) {
                Ok(marks) => all.add(marks),
                Err(error) => progress.warn(&format!("some held-out tasks may have been trained on: {error:#}")),
            },
        }
    }
    all
}

/// The training run that wrote these weights, with its tasks. Those tell what it saw only while they are unchanged.
fn writer_of(weights: &Path, progress: &Progress) -> Result<Option<(RunSpec, Workbench)>> {
    let is_a_runs = ["final", "best", "export", "merged"].iter().any(|name| weights.ends_with(name));
    let depth = if is_a_runs { 1 } else { 2 * usize::from(weights.with_file_name("").ends_with("checkpoints")) };
    let Some(files) = weights.ancestors().nth(depth).map(RunFiles::new).filter(RunFiles::holds_a_run) else {
        return Ok(None);
    };
    let (loaded, run) = open_run(&files, &Overrides::default())?;
    if run.purpose != Purpose::Train {
        return Ok(None);
    }
    let paths = loaded.experiment.tasks.values().filter_map(Source::path).map(|path| path.display().to_string());
    let paths = Vec::from_iter(paths).join(" and ");
    match Workbench::of_run(loaded, Some(&run), progress) {
        Ok(bench) if bench.keeps_split => Ok(Some((run, bench))),
        _ => {
            let problem = format!("cannot tell what {} was trained on: its tasks have changed", files.root.display());
            Err(refusal(problem).help(format!("put back {paths}, and give new tasks another file")).into())
        }
    }
}

/// For weights with no `.trained-on`, which the first release did not write.
pub(super) fn trained_on(weights: &Path, progress: &Progress) -> Result<Marks> {
    let Some((run, bench)) = writer_of(weights, progress)? else { return Ok(Marks::default()) };
    Ok(inherited_marks(&bench.loaded, &run, progress).with(&bench.training_tasks()))
}

/// Gives an `export` of a run's `weights` the records that their release did not write, since it will leave the run.
pub fn complete_export(run: &RunSpec, weights: &Path, export: &Path, progress: &Progress) -> Result<()> {
    let lacks_trained = !weights.join(TRAINED_ON).exists();
    let lacks_picked = weights.ends_with("best") && !weights.join(PICKED_ON).exists();
    if run.reading == Reading::default() || !(lacks_trained || lacks_picked) {
        return Ok(());
    }
    let (run, bench) = match writer_of(weights, progress) {
        Ok(Some(writer)) => writer,
        Ok(None) => return Ok(()),
        Err(error) => {
            let role = if lacks_trained { "it was trained on" } else { "picked it" };
            progress.warn(&format!("the export has no record of the tasks that {role}: {error:#}"));
            return Ok(());
        }
    };
    if lacks_trained {
        inherited_marks(&bench.loaded, &run, progress).with(&bench.training_tasks()).write(&export.join(TRAINED_ON))?;
    }
    if lacks_picked {
        let held_out = Vec::from_iter(bench.tasks.tasks.iter().filter(|task| task.held_out).map(|task| &**task));
        Marks::default().with(&held_out).write(&export.join(PICKED_ON))?;
    }
    Ok(())
}

/// For a run's `best/` with no `.picked-on`: whether each task may have had a say in picking it.
pub(super) fn picked_on(run: &RunSpec, set: &TaskSet) -> Vec<bool> {
    let split = HashSet::<_>::from_iter(run.tasks.values().filter(|then| then.holdout > 0).map(|then| &then.hash));
    let is_known = HashMap::<_, _>::from_iter(set.sources.iter().map(|(name, now)| (name, split.contains(&now.hash))));
    set.tasks.iter().map(|task| is_known[&task.source]).collect()
}

/// For an adapter with no record of its base, `name`: the fingerprint that the run around it has.
pub(super) fn base_fingerprint(adapter: &Repository, name: &str) -> Option<String> {
    if adapter.commit().is_some() {
        return None;
    }
    let mut run = RunSpec::read(&run_around(&Path::new(&adapter.name).canonicalize().ok()?)?).ok()?;
    if run.purpose != Purpose::Train || run.experiment.model?.name != name {
        return None;
    }
    run.fingerprints.remove("model.name")
}

/// The change to record, if a resumed run may go on although its tasks now give other tokens. Both releases read some
/// tokenizers wrongly and passed over an adapter's, and the first labelled an SFT reply apart from its chat template.
pub fn retokenizing(run: &RunSpec, files: &RunFiles, plan: &Plan) -> Option<&'static str> {
    run.release?;
    let model = &plan.model.repository;
    let saved = files.checkpoints().last().map_or(files.root.join("final"), |step| files.checkpoint(*step));
    let read = |path: PathBuf| std::fs::read(path).ok();
    let is_same = |name: &str| model.at_hand(name).and_then(read) == read(saved.join(name));
    // Neither saved this file.
    let has_same_tokenizer = TOKENIZER_FILES.into_iter().filter(|name| *name != "added_tokens.json").all(is_same);
    let change = match plan.sources.values().any(|source| source.stands_in) {
        true => "the generated bugs' errors are now worded otherwise",
        false => "prompts are now tokenized as transformers does it",
    };
    has_same_tokenizer.then_some(change)
}

/// A run of the first release has no hashes of its scoring code. A resume or a sweep takes it to have the code that it
/// finds, which `sibling` has then recorded.
pub fn adopted_scripts(cell: &RunSpec, sibling: &RunSpec) -> Option<Scripts> {
    if cell.release != Some(Release::First) || !cell.scripts.is_empty() || sibling.scripts.is_empty() {
        return None;
    }
    let scoring = |run: &RunSpec| {
        let experiment = run.experiment.clone().without_folders();
        json!([experiment.env, experiment.reward])
    };
    (scoring(cell) == scoring(sibling)).then(|| sibling.scripts.clone())
}

pub fn began_in_first_release(run: &RunSpec) -> bool {
    run.reading.draws_by_place
}

/// The id that the first release gave a sweep's cell. It hashed paths, as seen from the sweep file's `folder`.
pub fn first_cell_id(cell: &RunSpec, folder: &Path) -> Result<String> {
    let relative = |path: &Path| match path.canonicalize() {
        Ok(real) if path.is_absolute() => pathdiff::diff_paths(real, folder).unwrap_or_else(|| path.to_owned()),
        _ => path.to_owned(),
    };
    let mut experiment = cell.experiment.clone();
    for (_, path) in experiment.paths_mut() {
        *path = relative(path);
    }
    for (_, name) in experiment.weights_mut() {
        *name = relative(Path::new(name)).to_string_lossy().into_owned();
    }
    if experiment.check.before_run == BeforeRun::Off {
        experiment.check.before_run = BeforeRun::default();
    }
    identity::digest(experiment, &cell.tasks, &Scripts::new())
}
