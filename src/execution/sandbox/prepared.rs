//! Readies a project for its tests, once: finds the withheld files that they open and how pytest is to be started, and
//! keeps their bytecode.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use indexmap::IndexMap;

use super::checkout::{PROJECT, Tree};
use super::enclosure::{Enclosure, Mount};
use super::frames::Failure;
use super::installed::Installation;
use super::private::Private;
use super::projects::{TestLimit, TestRequest, TestRun};
use super::{FileGuard, Sandbox};
use crate::base::error::{Refusal, refusal};
use crate::execution::codebase::{Changes, Codebase, Files, MAX_BYTES, Outside, Setup, Survey, is_test};

/// Where an enclosed project lies, unless it is installed editable.
const PLACE: &str = "/sandbox/project";
/// So many of the withheld files are offered to the untouched tests. Beyond so many bytes they are empty at first.
const MOST_OFFERED: usize = 4000;
const OFFERED_BYTES: u64 = 32 << 20;
/// How many versions of projects are kept ready.
const MOST_KEPT: usize = 64;

pub type Projects = Mutex<IndexMap<u64, Arc<Mutex<Option<Arc<Prepared>>>>>>;

/// How a project's tests are run.
#[derive(Clone, Default)]
pub struct TestBed {
    pub tree: Tree,
    /// `None` where the kernel gives no namespaces.
    pub enclosure: Option<Enclosure>,
    /// The project's folder, as the tests see it.
    pub root: PathBuf,
    pub members: Vec<String>,
    /// The files of which it is to be known whether they are opened.
    pub watched: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub compiles: bool,
    pub only_collects: bool,
}

pub struct Prepared {
    pub test_bed: TestBed,
    pub private: Private,
    lent: Vec<String>,
    /// The most that the untouched tests were seen to write.
    pub disk_bytes: AtomicU64,
    /// Their addresses are the key, so they must not be freed.
    _files: Files,
}

impl Sandbox {
    pub(super) fn prepared(&self, codebase: &Codebase) -> Result<Arc<Prepared>> {
        let mut key = DefaultHasher::new();
        codebase.files.iter().for_each(|(path, bytes)| (path, bytes.as_ptr()).hash(&mut key));
        let slot = {
            let mut all = self.projects.lock().expect("no holder panics");
            let slot = all.shift_remove(&key.finish()).unwrap_or_default();
            if all.len() >= MOST_KEPT {
                all.shift_remove_index(0);
            }
            all.entry(key.finish()).or_insert(slot).clone()
        };
        let mut slot = slot.lock().expect("no holder panics");
        let prepared = slot.take().map_or_else(|| self.prepare(codebase).map(Arc::new), Ok)?;
        Ok(slot.insert(prepared).clone())
    }

    /// What the project's tests have been found to need.
    pub fn setup(&self, codebase: &Codebase) -> Result<Setup> {
        let Prepared { test_bed, lent, disk_bytes, .. } = &*self.prepared(codebase)?;
        let disk_bytes = disk_bytes.load(Relaxed);
        Ok(Setup {
            lent: lent.clone(),
            members: test_bed.members.clone(),
            disk_bytes,
            has_namespaces: test_bed.enclosure.is_some(),
        })
    }

    fn prepare(&self, codebase: &Codebase) -> Result<Prepared> {
        let (setup, explored) = match &codebase.survey {
            Some(survey) => (survey.setup.clone(), None),
            None => self.explore(codebase)?,
        };
        let lent = read_lent(codebase, &setup.lent)?;
        let mut test_bed = TestBed { members: setup.members, ..self.test_bed(codebase, &lent) };
        let collect =
            || self.run_untouched(codebase, &TestBed { compiles: true, only_collects: true, ..test_bed.clone() });
        let run = explored.map_or_else(collect, Ok)?;
        test_bed.tree.files.extend(run.bytecode);
        let is_private = |path: &String| !codebase.extras.withheld.get(path).is_some_and(|file| file.is_public);
        let lent = Files::from_iter(lent.into_iter().filter(|(path, _)| is_private(path)));
        let private = Private::new(&codebase.files, &lent, &run.listed);
        test_bed.watched.clone_from(&private.paths);
        let disk_bytes = AtomicU64::new(setup.disk_bytes);
        Ok(Prepared { test_bed, private, lent: setup.lent, disk_bytes, _files: codebase.files.clone() })
    }

    fn run_untouched(&self, codebase: &Codebase, test_bed: &TestBed) -> Result<TestRun> {
        self.run_on(test_bed, None, codebase, &Changes::new(), TestRequest::default())
    }

    fn test_bed(&self, codebase: &Codebase, lent: &Files) -> TestBed {
        let installation = self.needs.installation();
        let mut files = installation.generated.clone();
        files.extend(codebase.files.clone());
        // Made-up metadata would hide the real one's entry points.
        let has_metadata = |name| installation.has(name) || lent.keys().any(|path| path.contains(".egg-info/"));
        if let Some((path, _)) = codebase.stand_in_metadata().filter(|(_, name)| has_metadata(name)) {
            files.remove(path);
        }
        files.extend(lent.clone());
        // A module that was compiled from Python source would hide the edits to that.
        let source_of = |path: &str| Some(format!("{}.py", path.strip_suffix(".so")?.rsplit_once(".cpython-")?.0));
        files.retain(|path, _| source_of(path).is_none_or(|source| !codebase.files.contains_key(&source)));
        let mut tree = Tree::of_project(files, &codebase.extras);
        let is_executable = |path: &&String| {
            let about = codebase.extras.origin.as_ref().and_then(|origin| origin.join(path).metadata().ok());
            about.is_some_and(|about| about.permissions().mode() & 0o100 != 0)
        };
        tree.executable.extend(lent.keys().filter(is_executable).map(|path| format!("{PROJECT}/{path}")));
        if self.layers.files != FileGuard::Namespaces {
            return TestBed { tree, root: PROJECT.into(), ..TestBed::default() };
        }
        let root = installation.editable.clone().unwrap_or_else(|| PLACE.into());
        let mut enclosure = installation.enclosure.clone();
        enclosure.put("/tmp", Mount::WorkDir("tmp"));
        enclosure.put("/var/tmp", Mount::WorkDir("var"));
        enclosure.put(&root, Mount::WorkDir(PROJECT));
        TestBed { tree, enclosure: Some(enclosure), root, ..TestBed::default() }
    }

    /// Runs the untouched tests with the withheld files, to see which they open. Also gives that run.
    fn explore(&self, codebase: &Codebase) -> Result<(Setup, Option<TestRun>)> {
        let has_tests = |member: &&String| {
            let inside = codebase.files.keys().filter_map(|path| path.strip_prefix(*member));
            inside.filter(|path| path.ends_with(".py")).any(is_test)
        };
        let members = Vec::from_iter(codebase.layout.members.iter().filter(has_tests).cloned());
        let mut offered = offered(codebase, self.needs.installation());
        if offered.is_empty() && members.is_empty() {
            return Ok((Setup::default(), None));
        }
        let mut run_with = |members: &[String]| loop {
            let test_bed = self.test_bed(codebase, &offered);
            let watched = offered.keys().cloned().collect();
            let run = self
                .run_untouched(codebase, &TestBed { members: members.into(), watched, compiles: true, ..test_bed })?;
            if !fill(&mut offered, &run.opened, codebase) {
                return anyhow::Ok(run);
            }
        };
        let mut best = (run_with(&[])?, Vec::new());
        if !members.is_empty() {
            let apart = run_with(&members)?;
            if apart.passed().count() > best.0.passed().count() {
                best = (apart, members);
            }
        }
        let (run, members) = best;
        // A part of a package's metadata would hide the whole.
        let metadata = BTreeSet::from_iter(run.opened.iter().filter_map(|path| Some(path.split_once(".egg-info/")?.0)));
        let is_metadata = |path: &str| path.split_once(".egg-info/").is_some_and(|(name, _)| metadata.contains(name));
        let lent = offered.into_keys().filter(|path| run.opened.contains(path) || is_metadata(path)).collect();
        Ok((Setup { lent, members, ..Setup::default() }, Some(run)))
    }

    /// The tests that have passed with the user's files and variables, and fail there once `pytest-timeout` is loaded.
    pub fn past_their_limits(&self, codebase: &Codebase, survey: &Survey) -> Result<BTreeSet<String>> {
        if !self.needs.installation().has("pytest-timeout") {
            return Ok(BTreeSet::new());
        }
        let has_passed = |id: &str| survey.outside.get(id).is_some_and(|test| test.has_passed);
        let others = survey.tests.iter().filter(|test| test.is_flaky || !has_passed(&test.id));
        let except = Vec::from_iter(others.map(|test| &*test.id));
        let request = TestRequest { except: &except, has_own_limits: true, ..TestRequest::default() };
        let failed = self.run_outside(codebase, request)?.into_iter().filter(|(_, test)| !test.has_passed);
        Ok(failed.map(|(id, _)| id).filter(|id| has_passed(id)).collect())
    }

    /// Runs the untouched tests with all the user's files and variables, and a time limit of its own. Those files are
    /// read-only, and there is no network. Nothing that a test says is kept.
    pub fn run_outside(&self, codebase: &Codebase, request: TestRequest) -> Result<BTreeMap<String, Outside>> {
        let prepared = self.prepared(codebase)?;
        let Some(origin) = codebase.extras.origin.as_ref().filter(|origin| origin.is_dir()) else {
            return Ok(BTreeMap::new());
        };
        let mut offered = offered(codebase, self.needs.installation());
        fill(&mut offered, &prepared.lent.iter().cloned().collect(), codebase);
        let mut test_bed = TestBed { members: prepared.test_bed.members.clone(), ..self.test_bed(codebase, &offered) };
        let bytecode = prepared.test_bed.tree.files.iter().filter(|(path, _)| path.ends_with(".pyc"));
        test_bed.tree.files.extend(bytecode.map(|(path, bytes)| (path.clone(), bytes.clone())));
        if let Some(enclosure) = &mut test_bed.enclosure {
            enclosure.widen(origin);
            enclosure.remove(Path::new(PLACE));
            enclosure.put(origin, Mount::WorkDir(PROJECT));
            enclosure.show(&origin.join(".git"));
            if test_bed.root == Path::new(PLACE) {
                test_bed.root.clone_from(origin);
            }
        }
        test_bed.variables = users_variables(&self.python.executable);
        let except = Vec::from_iter(request.except.iter().map(|id| prepared.private.real_id(id)));
        let run = self.run_on(
            &test_bed,
            None,
            codebase,
            &Changes::new(),
            TestRequest { except: &except, limit: TestLimit::OUTSIDE, ..request },
        )?;
        let results = run.results.into_iter().map(|(id, result)| {
            let is_read_only = |failure: &Failure| failure.message.contains("Read-only file system");
            let is_hindered =
                result.hindrance.is_some() || result.timed_out || result.failure.as_ref().is_some_and(is_read_only);
            let has_passed = result.failure.is_none();
            let outside = Outside {
                has_passed,
                is_broken: !has_passed && !is_hindered,
                secs: result.secs,
                called: result.called,
            };
            (prepared.private.alias(id, false), outside)
        });
        Ok(results.collect())
    }
}

/// Less those that would move Python or its temporary files.
fn users_variables(python: &Path) -> BTreeMap<String, String> {
    let all =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let is_kept = |name: &str| !name.starts_with("PYTHON") && !["TMPDIR", "PYTEST_CURRENT_TEST"].contains(&name);
    let mut variables = BTreeMap::from_iter(all.filter(|(name, _)| !name.is_empty() && is_kept(name)));
    if let Some(path) = variables.get_mut("PATH") {
        *path = format!("{}:{path}", python.with_file_name("").display());
    }
    variables
}

/// Less those that the project has itself.
fn read_lent(codebase: &Codebase, paths: &[String]) -> Result<Files, Refusal> {
    let made_up = codebase.stand_in_metadata().map(|(path, _)| path);
    let mut lent = Files::new();
    for path in paths.iter().filter(|path| !codebase.files.contains_key(*path) || made_up == Some(path)) {
        let file = codebase.extras.origin.clone().unwrap_or_default().join(path);
        let bytes = std::fs::read(&file).map_err(|error| {
            refusal(format!("the tests need {}, which is not shared and so in no snapshot: {error}", file.display()))
                .help("put it back, or have the project's folder beside the snapshot")
        })?;
        lent.insert(path.clone(), bytes.into());
    }
    Ok(lent)
}

/// The withheld files, those first that lie nearest to the project's own.
fn offered<'a>(codebase: &'a Codebase, installation: &Installation) -> Files {
    let Some(origin) = &codebase.extras.origin else { return Files::new() };
    let known = BTreeSet::from_iter(codebase.files.keys().flat_map(|path| Path::new(path).ancestors()));
    let mut withheld = Vec::from_iter(&codebase.extras.withheld);
    withheld
        .sort_by_cached_key(|(path, file)| (Path::new(path).ancestors().position(|up| known.contains(up)), file.bytes));
    // Another version of the project may have a file there.
    let made_up = codebase.stand_in_metadata().map(|(path, _)| path);
    withheld.retain(|(path, _)| !known.contains(Path::new(path)) || made_up == Some(path));
    // A build leaves a second copy of the installed metadata.
    let package_of = |path: &'a str| path.split_once(".egg-info/")?.0.rsplit('/').next();
    withheld.retain(|(path, _)| !package_of(path).is_some_and(|package| installation.has(package)));
    let mut total = 0;
    let with_content = withheld.into_iter().take(MOST_OFFERED).filter_map(|(path, file)| {
        let fits = total + file.bytes <= OFFERED_BYTES;
        total += if fits { file.bytes } else { 0 };
        let bytes = if fits { std::fs::read(origin.join(path)).ok()? } else { Vec::new() };
        Some((path.clone(), bytes.into()))
    });
    with_content.collect()
}

/// Gives the opened files that were left empty their content. Returns whether there were any.
fn fill(offered: &mut Files, opened: &BTreeSet<String>, codebase: &Codebase) -> bool {
    let mut total = offered.values().map(|bytes| bytes.len() as u64).sum::<u64>();
    let mut has_filled = false;
    for (path, bytes) in offered.iter_mut().filter(|(path, bytes)| bytes.is_empty() && opened.contains(*path)) {
        let file = codebase.extras.origin.clone().unwrap_or_default().join(path);
        let length = file.metadata().map_or(0, |about| about.len());
        if total + length <= MAX_BYTES {
            *bytes = std::fs::read(file).unwrap_or_default().into();
            total += length;
            has_filled |= !bytes.is_empty();
        }
    }
    has_filled
}

/// The bytecode that the work folder holds for the project's own modules, by its path in the work folder.
pub fn bytecode(work_dir: &Path, codebase: &Codebase) -> Result<Files> {
    let modules = codebase.files.keys().filter(|path| path.ends_with(".py"));
    let mut all = Files::new();
    for folder in BTreeSet::from_iter(modules.map(|path| &path[..path.rfind('/').map_or(0, |end| end + 1)])) {
        let cache = format!("{PROJECT}/{folder}__pycache__");
        let is_real = work_dir.join(&cache).canonicalize().is_ok_and(|real| real == work_dir.join(&cache));
        if is_real {
            for entry in std::fs::read_dir(work_dir.join(&cache)).into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                let source = format!("{folder}{}.py", name.split('.').next().unwrap_or_default());
                if entry.file_type()?.is_file() && name.ends_with(".pyc") && codebase.files.contains_key(&source) {
                    all.insert(format!("{cache}/{name}"), std::fs::read(entry.path())?.into());
                }
            }
        }
    }
    Ok(all)
}
