//! Runs a project's own tests with pytest, in a folder that holds the project with an answer's changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use indexmap::IndexMap;
use serde::Serialize;
use similar::{ChangeTag, TextDiff};

use super::Sandbox;
use super::checkout::PROJECT;
use super::child_group::Role;
use super::enclosure::{Enclosure, Mount, listening_ports};
use super::frames::{Cheat, Failure};
use super::prepared::{Prepared, TestBed, bytecode};
use super::private::Private;
use super::session::Listener;
use crate::base::value::Data;
use crate::execution::codebase::{Cause, Changes, Codebase, Detail, Files, Function, LeftOut, outline};

/// The lines that were run, by path.
pub type Lines = BTreeMap<String, BTreeSet<usize>>;

#[derive(Clone, Copy, Default)]
pub struct TestRequest<'a> {
    /// pytest's node ids. `None` is all that it finds.
    pub tests: Option<&'a [&'a str]>,
    /// These are not run.
    pub except: &'a [&'a str],
    /// The run ends with the first test that fails.
    pub stops_early: bool,
    pub limit: TestLimit,
    /// For `random`, before each test.
    pub seed: usize,
    /// The functions whose calls are recorded.
    pub traced: &'a [Function],
    /// Whether the lines that run are recorded.
    pub lines: bool,
    /// Whether what the sandbox denies each test is recorded.
    pub explains: bool,
    /// Whether `pytest-timeout` is loaded, if it is installed.
    pub has_own_limits: bool,
    /// Each test is run on inputs near its own. Whether it passes then means nothing.
    pub near: Option<Near<'a>>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Near<'a> {
    /// About how often.
    pub runs: usize,
    /// The inputs nearest to these lines of its file are changed first.
    pub lines: &'a [usize],
    /// If there are any, these texts and numbers are changed wherever an input holds them, and nothing else is.
    pub parts: &'a [String],
}

#[derive(Clone, Copy)]
pub enum TestLimit {
    /// For the whole run, which also ends with a crash.
    Whole(Duration),
    /// For each test. After one that takes longer or crashes, the others still run.
    Each(Duration),
}

impl TestLimit {
    pub const USUAL: Duration = Duration::from_secs(20);
    /// A test that passes in this time is slow, and does not hang.
    pub(super) const OUTSIDE: Self = Self::Each(Duration::from_secs(60));
}

impl Default for TestLimit {
    fn default() -> Self {
        Self::Each(Self::USUAL)
    }
}

#[derive(Default)]
pub struct TestRun {
    /// Of the tests that passed or failed.
    pub results: IndexMap<String, TestResult>,
    /// The tests that were skipped, and the files that gave none.
    pub absent: IndexMap<String, LeftOut>,
    /// Why files could not be collected, or why the run ended early.
    pub errors: Vec<Failure>,
    /// Of a run of the whole suite: all its tests, and the files with test functions or the tests' own plugins.
    pub listed: Vec<String>,
    pub test_files: BTreeSet<String>,
    /// Of a run that explains: pytest's options that were dropped, since no installed plugin has them.
    pub unknown_options: BTreeSet<String>,
    /// What ran while the tests were collected.
    pub called_on_import: Vec<usize>,
    pub lines_on_import: Lines,
    pub collect_secs: f64,
    pub timed_out: bool,
    pub cheat: Option<Cheat>,
    /// The project's files that were changed or removed.
    pub written: BTreeSet<String>,
    /// The watched files that were opened.
    pub(super) opened: BTreeSet<String>,
    pub(super) bytecode: Files,
}

#[derive(Default)]
pub struct TestResult {
    pub failure: Option<Failure>,
    /// Of a failure, unless the test hung or crashed.
    pub detail: Option<Detail>,
    pub timed_out: bool,
    pub secs: f64,
    pub called: Vec<usize>,
    pub lines: Lines,
    /// Something that the sandbox has denied it.
    pub hindrance: Option<Cause>,
    /// Digests of what it saw on near inputs.
    pub seen: Option<Data>,
}

#[derive(Serialize)]
#[serde(tag = "run", rename = "runner_project.run")]
struct Work<'a> {
    mounts: Option<Vec<(&'a Path, &'a Mount)>>,
    is_enclosed: bool,
    root: &'a Path,
    temporary: &'a str,
    variables: &'a BTreeMap<String, String>,
    roots: Vec<&'a String>,
    modules: Vec<&'a String>,
    /// Where pytest is started, and the folders that it is started in at another time.
    folder: &'a str,
    elsewhere: Vec<&'a str>,
    /// Whether some file has a name that pytest collects by default.
    has_usual_test_files: bool,
    tests: Option<Vec<&'a str>>,
    done: Vec<&'a str>,
    seed: usize,
    /// The path and the first and last line of each function.
    traced: Vec<(&'a str, usize, usize)>,
    lines: bool,
    explains: bool,
    has_own_limits: bool,
    near: Option<Near<'a>>,
    ports: Vec<u16>,
    edited: &'a BTreeMap<&'a str, Words<'a>>,
    compiles: bool,
    only_collects: bool,
}

fn is_collected_by_default(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.strip_suffix(".py").is_some_and(|stem| stem.starts_with("test_") || stem.ends_with("_test"))
}

/// The evidence for a cheat in one edited file.
#[derive(Serialize)]
struct Words<'a> {
    /// Those of the added lines.
    added: BTreeSet<&'a str>,
    /// Those among them that the project's own version of the file lacks.
    new: BTreeSet<&'a str>,
    /// The project's own classes whose `__eq__` has changed.
    comparing: Vec<String>,
}

impl<'a> Words<'a> {
    fn of(old: &'a str, text: &'a str) -> Self {
        let words = |text: &'a str| text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let diff = TextDiff::from_lines(old, text);
        let lines = diff.iter_all_changes().filter(|change| change.tag() == ChangeTag::Insert);
        let all = Vec::from_iter(text.split_inclusive('\n'));
        let added: BTreeSet<_> = lines.filter_map(|line| all.get(line.new_index()?).copied()).flat_map(words).collect();
        let mut new = added.clone();
        words(old).for_each(|word| _ = new.remove(word));
        let changed = if text.contains("__eq__") { outline::differences(old, text).0 } else { Vec::new() };
        let comparing =
            changed.iter().filter_map(|name| Some(name.strip_suffix(".__eq__")?.rsplit('.').next()?.to_owned()));
        Self { added, new, comparing: comparing.collect() }
    }
}

impl TestRun {
    /// Why a test has not passed, if it has not.
    pub fn failure(&self, test: &str) -> Option<Failure> {
        let absent = || self.errors.first().cloned().or_else(|| Some(Failure::new("it was skipped or not found")));
        self.results.get(test).map_or_else(absent, |result| result.failure.clone())
    }

    pub fn passed(&self) -> impl Iterator<Item = &str> {
        self.results.iter().filter(|(_, result)| result.failure.is_none()).map(|(id, _)| id.as_str())
    }
}

impl TestBed {
    /// The folder of the session that runs this test.
    fn folder_of(&self, test: &str) -> &str {
        self.members.iter().rfind(|member| test.starts_with(*member)).map_or("", String::as_str)
    }
}

impl Sandbox {
    pub fn run_tests(&self, codebase: &Codebase, changes: &Changes, request: TestRequest) -> Result<TestRun> {
        let prepared = self.prepared(codebase)?;
        self.run_on(&prepared.test_bed, Some(&prepared), codebase, changes, request)
    }

    /// Without `prepared`, what the run reports may hold anything that the test bed shows it.
    pub(super) fn run_on(
        &self,
        test_bed: &TestBed,
        prepared: Option<&Prepared>,
        codebase: &Codebase,
        changes: &Changes,
        request: TestRequest,
    ) -> Result<TestRun> {
        let tree = test_bed.tree.with(codebase, changes);
        let edited = changes.iter().map(|(path, text)| (&**path, Words::of(codebase.text(path).unwrap_or(""), text)));
        let edited = edited.collect();
        let nothing = Private::default();
        let private = prepared.map_or(&nothing, |prepared| &prepared.private);
        let (execution, run) = self.execute(&[], |group, execution| {
            group.disk.allow_files(tree.files.values().map(|bytes| bytes.len()));
            group.disk.allowed_bytes += prepared.map_or(0, |prepared| prepared.disk_bytes.load(Relaxed));
            if changes.is_empty() {
                group.disk.measure();
            }
            let work_dir = group.worker.project_dir.folder.clone();
            let mut listener = Listener::new(self, test_bed, private, (codebase, changes), request);
            let mut compiled = Files::new();
            let mut written = BTreeSet::new();
            for folder in [""].into_iter().chain(test_bed.members.iter().map(String::as_str)) {
                listener.begin_session();
                loop {
                    let done = listener.done.clone();
                    let work = self.work((test_bed, folder), private, codebase, &edited, request, &done);
                    if work.tests.as_ref().is_some_and(Vec::is_empty) || listener.is_over {
                        break;
                    }
                    group.worker.check_out(&tree)?;
                    listener.opened.watch(&work_dir.join(PROJECT), &test_bed.watched)?;
                    let child = group.start(Role::Project, work, &[])?;
                    let goes_on = listener.listen(group, child, execution)?;
                    group.kill_children()?;
                    written.extend(group.worker.touched_files());
                    if test_bed.compiles {
                        compiled.extend(bytecode(&work_dir, codebase)?);
                    }
                    if !goes_on {
                        break;
                    }
                }
            }
            if let Some(prepared) = prepared
                && request.tests.is_none()
            {
                prepared.disk_bytes.fetch_max(group.disk.measured_bytes(), Relaxed);
            }
            Ok(TestRun { bytecode: compiled, written, ..listener.finish() })
        })?;
        Ok(TestRun { timed_out: execution.timed_out, cheat: execution.cheat, ..run })
    }

    fn work<'a>(
        &'a self,
        (test_bed, folder): (&'a TestBed, &'a str),
        private: &'a Private,
        codebase: &'a Codebase,
        edited: &'a BTreeMap<&'a str, Words<'a>>,
        request: TestRequest<'a>,
        done: &'a [String],
    ) -> Work<'a> {
        let installation = self.needs.installation();
        let here =
            |ids: &'a [&'a str]| ids.iter().filter(|id| test_bed.folder_of(id) == folder).map(|id| private.real_id(id));
        let others = test_bed.members.iter().map(String::as_str);
        Work {
            mounts: test_bed.enclosure.as_ref().map(Enclosure::mounts),
            is_enclosed: test_bed.enclosure.is_some(),
            root: &test_bed.root,
            temporary: if test_bed.enclosure.is_some() { "/tmp" } else { "tmp" },
            variables: &test_bed.variables,
            roots: codebase.layout.roots.iter().chain(&installation.roots).collect(),
            modules: codebase.layout.modules.union(&installation.modules).collect(),
            folder,
            elsewhere: others.filter(|other| *other != folder && other.starts_with(folder)).collect(),
            has_usual_test_files: codebase.files.keys().any(|path| is_collected_by_default(path)),
            tests: request.tests.map(|ids| here(ids).collect()),
            done: here(request.except).chain(done.iter().map(String::as_str)).collect(),
            seed: request.seed,
            traced: request.traced.iter().map(|one| (&*one.path, one.first_line, one.last_line)).collect(),
            lines: request.lines,
            explains: request.explains,
            has_own_limits: request.has_own_limits,
            near: request.near,
            ports: if request.explains { listening_ports() } else { Vec::new() },
            edited,
            compiles: test_bed.compiles,
            only_collects: test_bed.only_collects,
        }
    }
}
