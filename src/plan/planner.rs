//! The steps from an experiment to its [`Plan`], in order.

use anyhow::Result;

use super::batching::Limit;
use super::memory::Estimate;
use super::picked::Pickers;
use super::{
    Example, Gpus, Marks, ModelRequest, ModelSpec, PhasePlan, Plan, Purpose, RunSpec, Scripts, Sides, SuitePlan,
    TeacherSpec, WeightFiles, Workbench, defaults, examples, kwargs, phases, scripts, suites,
};
use crate::base::error::refusal;
use crate::base::ranks::Ranks;
use crate::base::system::machine::Hardware;
use crate::base::system::progress::Progress;
use crate::config::{Experiment, Loaded};
use crate::model::Tokenizer;
use crate::model::save::{CONFIG_FILES, TOKENIZER_FILES};
use crate::scoring::reward::Scorer;
use crate::store::clock;
use crate::tasks::Stage;

pub struct Options {
    pub purpose: Purpose,
    pub smoke: bool,
    /// Plans for the memory that the profile names, not for this machine's.
    pub for_profile: bool,
    /// Audits the reward, if `check.before_run` asks for that.
    pub may_audit: bool,
    /// Downloads the weights if need be, to settle what only they can tell.
    pub reads_weights: bool,
    /// The date that chat templates see, if it is a sweep's.
    pub template_date: Option<jiff::ZonedDateTime>,
    /// A cell that an earlier release began in this sweep. A new cell reads and splits the same tasks as it did.
    pub earlier_cell: Option<RunSpec>,
    /// The run that is resumed.
    pub resumed: Option<RunSpec>,
    /// The run whose weights are evaluated or asked.
    pub evaluated: Option<RunSpec>,
    pub ranks: Ranks,
}

impl Options {
    pub fn new(purpose: Purpose) -> Self {
        Self {
            purpose,
            smoke: false,
            for_profile: false,
            may_audit: false,
            reads_weights: false,
            template_date: None,
            earlier_cell: None,
            resumed: None,
            evaluated: None,
            ranks: Ranks::default(),
        }
    }

    fn run(&self) -> Option<&RunSpec> {
        self.resumed.as_ref().or(self.evaluated.as_ref())
    }

    /// The same on all ranks.
    fn created_at(&self) -> Result<jiff::ZonedDateTime> {
        let own = self.resumed.as_ref().map_or_else(|| clock::now().to_string(), |run| run.created_at.clone());
        clock::parse(&self.ranks.broadcast(|| Ok(own))?)
    }

    fn template_date(&self, created_at: &jiff::ZonedDateTime) -> Result<jiff::ZonedDateTime> {
        match self.run() {
            Some(run) => clock::parse(&run.template_date),
            None => Ok(self.template_date.as_ref().unwrap_or(created_at).clone()),
        }
    }
}

/// All that is settled before the model's files are read.
struct Groundwork {
    bench: Workbench,
    scripts: Scripts,
    weights: WeightFiles,
    inherited: Marks,
}

/// The tasks in tokens, by their use.
struct Tokenized {
    training: Vec<Example>,
    suites: Vec<SuitePlan>,
    /// The ids of those that failed the audit.
    left_out: Vec<String>,
}

#[derive(Default)]
struct Training {
    teacher: Option<TeacherSpec>,
    phases: Vec<PhasePlan>,
    stages: Vec<Stage>,
}

impl Plan {
    /// Also returns the scorer that checked the tasks, whose sandbox or server a run goes on using.
    pub fn new(loaded: Loaded, options: &Options, progress: &Progress) -> Result<(Self, Scorer)> {
        let written = loaded.experiment.clone();
        let created_at = options.created_at()?;
        let template_date = options.template_date(&created_at)?;
        let Groundwork { mut bench, scripts, weights, inherited } = lay_groundwork(loaded, options, progress)?;
        let pickers = Pickers::of(weights.latest(), &bench)?;
        let profile_limit =
            if options.for_profile { bench.loaded.profile.as_ref().and_then(Limit::of_profile) } else { None };
        let model = resolve_model(&bench.loaded, weights, profile_limit.is_some(), options, progress);
        let (model, tokenizer) = with_tokenizer(model?, &bench, &template_date)?;
        bench.warnings.extend(model.warnings.iter().cloned());
        if let Some(lora) = &model.lora {
            defaults::choose_rates(&mut bench.loaded, lora, model.blueprint.config().hidden_size);
        }
        let mut tokenized = tokenize(&mut bench, &model, &tokenizer, options)?;
        pickers.apply(&mut tokenized.suites, &mut bench, &scripts, options.purpose);
        let mut training = Training::default();
        if options.purpose == Purpose::Train {
            let teacher = TeacherSpec::new(&bench, &model, &tokenizer, &tokenized.training, &template_date, progress)?;
            bench.warnings.extend(teacher.iter().flat_map(TeacherSpec::warnings));
            training.teacher = teacher;
        }
        kwargs::check(&mut bench, options.purpose, &tokenizer, training.teacher.as_ref())?;
        let Training { teacher, phases, stages } = schedule(training, &mut bench, &tokenized, options)?;

        let Workbench { loaded, tasks, scorer, warnings, .. } = bench;
        let hardware = Hardware::detect();
        let plan = Self {
            written,
            unshortened: examples::unshortened(&loaded, &tasks.tasks, &tokenized.training),
            loaded: with_models(loaded, &model, teacher.as_ref()),
            purpose: options.purpose,
            created_at,
            template_date,
            limit: Limit::new(&model, profile_limit, &hardware, options.ranks)?,
            hardware,
            rank_count: options.ranks.count(),
            model,
            untied: Vec::new(),
            tokenizer,
            teacher,
            sides: Sides::of(&tasks),
            sources: tasks.sources,
            bugs: tasks.bugs,
            scripts,
            left_out: tokenized.left_out,
            inherited,
            training_examples: tokenized.training,
            phases,
            stages,
            suites: tokenized.suites,
            checkpointing: false,
            rollout_batch_size: 1,
            keeps_cache: false,
            estimate: Estimate::default(),
            warnings,
        };
        Ok((plan.fit_into_memory(options)?, scorer))
    }

    /// A model that cannot fit is refused before its weights are downloaded.
    fn fit_into_memory(mut self, options: &Options) -> Result<Self> {
        let mut batching = self.choose_batching()?;
        self.warnings.extend(phases::idle_ranks(&self.phases, self.rank_count));
        if options.reads_weights {
            self.settle_heads(options.run())?;
        }
        if !self.untied.is_empty() {
            batching = self.choose_batching()?;
        }
        Ok(self.with_batching(batching))
    }
}

fn lay_groundwork(mut loaded: Loaded, options: &Options, progress: &Progress) -> Result<Groundwork> {
    if let (None, Some(cell)) = (options.run(), &options.earlier_cell) {
        loaded.read_as(cell.reading);
    }
    let mut bench = Workbench::of_run(loaded, options.run().or(options.earlier_cell.as_ref()), progress)?;
    // The other ranks tell the first what they have read.
    bench.scorer.checks_reads = options.ranks.is_first();
    if options.purpose == Purpose::Train {
        bench.check_training_side()?;
    }
    let scripts = scripts::hash(&bench.loaded.experiment, &bench.scorer.executor.services)?;
    // Faults in the settings are reported before those of the weights.
    let weights = ModelRequest::of(&bench.loaded, options.purpose).and_then(|request| request.open(progress));
    let inherited = match &weights {
        Ok(weights) => allow_for_lineage(&mut bench, weights, options)?,
        Err(_) => Marks::default(),
    };
    if let (Some(run), Purpose::Evaluate) = (&options.evaluated, options.purpose) {
        for file in scripts::changed(run, &bench.loaded.experiment, &scripts) {
            bench.warnings.push(format!("{file} has changed, so this scores otherwise than the run did"));
        }
    }
    let mut bench = bench.resolve_for(options.purpose)?;
    if options.smoke {
        bench.cut_to_smoke_test()?;
    }
    Ok(Groundwork { bench, scripts, weights: weights?, inherited })
}

/// Takes what the weights were trained on off the held-out side, and returns it.
fn allow_for_lineage(bench: &mut Workbench, weights: &WeightFiles, options: &Options) -> Result<Marks> {
    // A run's split already allows for its own weights.
    let has_other_weights = ["model.name", "model.adapter"].iter().any(|key| bench.loaded.is_overridden(key));
    let is_settled =
        bench.keeps_split && (options.resumed.is_some() || options.evaluated.is_some() && !has_other_weights);
    if options.purpose == Purpose::Generate || options.purpose == Purpose::Evaluate && is_settled {
        return Ok(Marks::default());
    }
    let inherited = Marks::inherited(weights, bench, options.evaluated.is_some())?;
    if !is_settled {
        inherited.apply(bench, options.evaluated.as_ref());
    }
    Ok(inherited)
}

fn resolve_model(
    loaded: &Loaded,
    weights: WeightFiles,
    as_gpu: bool,
    options: &Options,
    progress: &Progress,
) -> Result<ModelSpec> {
    let gpus = Gpus { offset: options.ranks.share.gpu_offset, are_assumed: as_gpu, ..Gpus::default() };
    let request = ModelRequest { gpus, ..ModelRequest::of(loaded, options.purpose)? };
    let mut model = request.resolve(weights, progress)?;
    if options.resumed.is_some() {
        // A run goes on with the weights that it began with, whatever its adapter came from.
        model.adapter_base = None;
    }
    Ok(model)
}

/// Also keeps the files that will be saved with the weights as they are now.
fn with_tokenizer(
    mut model: ModelSpec,
    bench: &Workbench,
    date: &jiff::ZonedDateTime,
) -> Result<(ModelSpec, Tokenizer)> {
    let tokenizer = Tokenizer::load(&model.repository, model.blueprint.config().vocab_size, date.clone())?;
    if bench.scorer.tools.is_some() && tokenizer.tool_call_syntax().is_none() {
        let problem = format!("the chat template of {} shows no tool calls that we read", model.repository.name);
        return Err(bench.loaded.origins.refuse("tools", problem).help("Qwen's and Llama 3's do").into());
    }
    model.repository.keep(TOKENIZER_FILES.into_iter().chain(CONFIG_FILES))?;
    Ok((model, tokenizer))
}

fn tokenize(bench: &mut Workbench, model: &ModelSpec, tokenizer: &Tokenizer, options: &Options) -> Result<Tokenized> {
    let mut examples = examples::tokenize(bench, options.purpose, tokenizer, model.blueprint.config())?;
    let left_out = failing_the_audit(bench, &examples, options)?;
    examples.retain(|example| !left_out.contains(&example.task.id));
    let suites = suites::plan(bench, &examples)?;
    examples.retain(|example| !example.task.held_out);
    Ok(Tokenized { training: examples, suites, left_out })
}

/// The ids of the tasks to leave out. A run's audit holds for as long as its tasks are the same.
fn failing_the_audit(bench: &mut Workbench, examples: &[Example], options: &Options) -> Result<Vec<String>> {
    if let Some(run) = &options.resumed {
        return Ok(run.left_out.clone());
    }
    if let Some(run) = &options.evaluated {
        let is_same = |source| run.tasks.get(source).is_some_and(|then| then.hash == bench.tasks.sources[source].hash);
        let tasks = examples.iter().map(|example| &example.task).filter(|task| is_same(&task.source));
        return Ok(tasks.map(|task| task.id.clone()).filter(|id| run.left_out.contains(id)).collect());
    }
    if options.may_audit { options.ranks.broadcast(|| bench.audit_before_run(examples)) } else { Ok(Vec::new()) }
}

/// Adds the phases and the stages, if the plan trains.
fn schedule(
    mut training: Training,
    bench: &mut Workbench,
    tokenized: &Tokenized,
    options: &Options,
) -> Result<Training> {
    if options.purpose == Purpose::Evaluate && tokenized.suites.is_empty() {
        let help = "give a task source a `holdout`, or add a suite under `eval.suites`";
        return Err(refusal("there is nothing to evaluate").help(help).into());
    }
    if options.purpose != Purpose::Train {
        return Ok(training);
    }
    let examples = &tokenized.training;
    for (name, source) in &mut bench.tasks.sources {
        source.train = examples.iter().filter(|example| example.task.source == *name).count();
    }
    training.phases = phases::plan(&bench.loaded, examples, training.teacher.as_ref(), options.ranks.count())?;
    training.stages = bench.stages(&Vec::from_iter(examples.iter().map(|example| &*example.task)))?;
    Ok(training)
}

/// The experiment with the tables of its models as they were resolved.
fn with_models(loaded: Loaded, model: &ModelSpec, teacher: Option<&TeacherSpec>) -> Loaded {
    let experiment = Experiment {
        model: Some(model.settings.clone()),
        lora: model.lora.clone(),
        teacher: teacher.map(|teacher| teacher.settings.clone()).or(loaded.experiment.teacher),
        ..loaded.experiment
    };
    Loaded { experiment, ..loaded }
}
