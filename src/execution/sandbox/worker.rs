//! One fork server, with the folders that its children work in.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, fchown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use super::checkout::{Checkout, Tree};
use super::child_group::Role;
use super::installed::View;
use super::needs::Kind;
use super::python::Python;
use super::{FileGuard, Needs, guard};
use crate::base::error::SandboxFailed;
use crate::config;

/// How long the server may take to start, fork or reap. None of it counts against a completion.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The user and group of a server that is kept from files as another user.
pub const OTHER_USER: u32 = 65533;

pub const ANSWERS_FOLDER: &str = "work";
pub const GRADERS_FOLDER: &str = "grader";

macro_rules! modules {
    ($($name:literal),*) => { vec![$(($name, include_str!(concat!("guest/", $name, ".py")))),*] };
}

/// The Python that a server loads. Each module imports only those before it, and a smaller server forks faster.
fn modules(kind: Kind, has_pytest: bool) -> Vec<(&'static str, &'static str)> {
    let source = modules!["runner_syntax", "runner_guarded", "runner_results", "runner_source"];
    let suite = [source, modules!["runner_stand_in", "runner_scope", "runner_unittest", "runner_suite"]].concat();
    let further = match kind {
        Kind::Calls => Vec::new(),
        Kind::Suites if has_pytest => [modules!["runner_pytest"], suite].concat(),
        Kind::Suites => suite,
        Kind::Grading => modules!["runner_stand_in", "runner_proxy", "runner_reads", "runner_grader"],
        Kind::Programs => modules!["runner_contest", "runner_program"],
        Kind::Project => {
            modules![
                "runner_inputs",
                "runner_near",
                "runner_edits",
                "runner_tracing",
                "runner_failures",
                "runner_plugins",
                "runner_project"
            ]
        }
    };
    [modules!["runner_paths", "runner_answer", "runner_cheats", "runner_equality", "runner_calls"], further].concat()
}

const ENVIRONMENT: [(&str, &str); 8] = [
    ("PYTHONHASHSEED", "0"),
    ("LC_ALL", "C.UTF-8"),
    ("USER", "sandbox"),
    // Each further arena would reserve 64 MiB of the address space.
    ("MALLOC_ARENA_MAX", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("MKL_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
    ("CUDA_VISIBLE_DEVICES", ""),
];

/// A child's folder, and the Landlock rules that hold it there.
pub struct WorkDir {
    pub folder: PathBuf,
    pub ruleset: Option<OwnedFd>,
    /// What Python code may read beside the folder, where only an audit hook can hold it to that.
    pub readable: Option<View>,
    /// Each child in it has namespaces of its own, and runs in a process two levels below the one that is forked.
    pub is_enclosed: bool,
    /// Who must own what is put there, if not this process's user.
    owner: Option<u32>,
}

impl WorkDir {
    fn new(folder: PathBuf, readable: &View, files: FileGuard) -> Result<Self> {
        std::fs::create_dir(&folder).context("cannot create a scratch folder for the sandbox")?;
        let owner = (files == FileGuard::AnotherUser).then_some(OTHER_USER);
        owner.iter().try_for_each(|_| chown(&folder, owner, owner))?;
        let is_enclosed = files == FileGuard::Namespaces;
        let ruleset = if is_enclosed { None } else { guard::ruleset(readable, &folder)? };
        let is_hooked = !matches!(files, FileGuard::Namespaces | FileGuard::Landlock | FileGuard::None);
        Ok(Self { ruleset, readable: is_hooked.then(|| readable.clone()), is_enclosed, owner, folder })
    }

    /// A file without a name, which a child may still open again through its descriptor.
    pub fn unnamed_file(&self) -> Result<File> {
        let file = tempfile::tempfile_in(&self.folder)?;
        self.owner.iter().try_for_each(|_| fchown(&file, self.owner, self.owner))?;
        Ok(file)
    }

    /// Only for a folder that no child has used since it was emptied, since code could have left links there.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> Result<()> {
        let path = self.folder.join(name);
        let mut made = path.ancestors().take_while(|part| self.owner.is_some() && *part != self.folder);
        (std::fs::create_dir_all(path.with_file_name("")).and_then(|()| std::fs::write(&path, text)))
            .and_then(|()| made.try_for_each(|part| chown(part, self.owner, self.owner)))
            .with_context(|| format!("cannot write {name} for the sandbox"))
    }

    pub fn empty(&self) -> std::io::Result<()> {
        std::fs::read_dir(&self.folder)?.try_for_each(|entry| {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                std::fs::remove_dir_all(entry.path())
            } else {
                std::fs::remove_file(entry.path())
            }
        })
    }
}

pub struct Worker {
    server: Child,
    pub control: UnixStream,
    /// The folder that holds the work folders.
    pub home: PathBuf,
    pub answers_dir: WorkDir,
    pub graders_dir: WorkDir,
    /// Unlike the others, it keeps its files between executions.
    pub project_dir: WorkDir,
    checkout: RefCell<Checkout>,
    /// Whether this execution has used that work folder.
    has_checked_out: Cell<bool>,
    /// The server's address space in bytes, once it has imported everything.
    size: Option<u64>,
}

impl Worker {
    pub fn start(
        python: &Python,
        settings: &config::Sandbox,
        needs: &Needs,
        scratch: &Path,
        files: FileGuard,
    ) -> Result<Self> {
        let home = tempfile::tempdir_in(scratch).context("cannot create a scratch folder for the sandbox")?.keep();
        let for_answers = [&python.readable[..], &needs.for_answers].concat();
        let for_graders = [&for_answers[..], &needs.for_graders].concat();
        let answers_dir = WorkDir::new(home.join(ANSWERS_FOLDER), &View::of(for_answers), files)?;
        let graders_dir = WorkDir::new(home.join(GRADERS_FOLDER), &View::of(for_graders.clone()), files)?;
        let for_project = needs.project.as_ref().map(|project| project.view.clone()).unwrap_or_default();
        let project_dir = WorkDir::new(home.join("tests"), &for_project, files)?;

        let (mut control, theirs) = UnixStream::pair()?;
        control.set_read_timeout(Some(PATIENCE))?;
        let mut command = Command::new(&python.executable);
        let folder = &answers_dir.folder;
        command.args(["-s", "-B", "-X", "utf8", "-c", include_str!("guest/server.py")]);
        command.env_clear().envs(ENVIRONMENT).envs([("HOME", folder), ("TMPDIR", folder)]).current_dir(folder);
        // Some builds of Python find their own library only through this.
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|paths| ("LD_LIBRARY_PATH", paths)));
        let imported = needs.project.iter().map(|project| Vec::from_iter(project.modules.iter().cloned()).join(" "));
        command.envs(imported.map(|modules| ("RUNNER_PROJECT_MODULES", modules)));
        // A group of its own keeps Ctrl-C away from it.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
        guard::confine_server(&mut command, &for_graders, &home, files)?;
        let server = command.spawn().with_context(|| format!("cannot start {}", python.executable.display()))?;
        drop(command);

        let packages =
            Vec::from_iter(settings.requirements.iter().filter_map(|line| super::requirements::module_name(line)));
        let mut modules = modules(needs.kind, python.has_pytest);
        let enclosed = if project_dir.is_enclosed { needs.project.as_ref() } else { None };
        let mounts = enclosed.map(|project| project.enclosure.mounts());
        if mounts.is_some() {
            modules.extend(modules!["runner_enclosure"]);
        }
        let filters = Role::ALL.into_iter().map(|role| Ok((role, guard::child_filters(role, files)?)));
        let filters = filters.collect::<Result<std::collections::BTreeMap<_, _>>>()?;
        let arguments = json!({
            "filters": filters, "modules": modules, "packages": packages, "preload": settings.preload,
            "mounts": mounts,
        });
        // A server that has died shows when it is first used, with what it printed.
        let _ = control.write_all(format!("{arguments}\n").as_bytes());
        Ok(Self {
            server,
            control,
            home,
            answers_dir,
            graders_dir,
            project_dir,
            checkout: RefCell::default(),
            has_checked_out: Cell::new(false),
            size: None,
        })
    }

    /// Makes the project's work folder hold exactly these files.
    pub fn check_out(&self, tree: &Tree) -> Result<()> {
        self.has_checked_out.set(true);
        self.checkout.borrow_mut().update(&self.project_dir, tree)
    }

    pub fn touched_files(&self) -> Vec<String> {
        self.checkout.borrow().touched(&self.project_dir)
    }

    /// Waits until the server has started.
    pub fn size(&mut self) -> Result<u64> {
        if self.size.is_none() {
            self.control.read_exact(&mut [0]).context("its server did not start")?;
        }
        Ok(*self
            .size
            .get_or_insert_with(|| crate::base::system::machine::address_space_bytes(self.server.id()).unwrap_or(0)))
    }

    /// Sends a request, and fills `reply`.
    pub fn ask(&self, request: u8, reply: &mut [u8]) -> Result<()> {
        let mut control = &self.control;
        control.write_all(&[request]).and_then(|()| control.read_exact(reply)).context("its server is gone")
    }

    /// Returns whether the worker can be used again. Code can leave files that its own user cannot remove.
    pub fn tidy(&self) -> bool {
        let has_project = self.has_checked_out.take();
        self.answers_dir.empty().and_then(|()| self.graders_dir.empty()).is_ok()
            && (!has_project || self.checkout.borrow_mut().clean(&self.project_dir).is_ok())
    }

    /// Stops the server, and adds what it printed to `error`.
    pub fn fail(mut self, error: anyhow::Error) -> anyhow::Error {
        self.stop();
        let mut complaint = String::new();
        let _ = self.server.stderr.take().map(|mut stderr| stderr.read_to_string(&mut complaint));
        error.context(SandboxFailed(complaint.trim().to_owned()))
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.server.try_wait(), Ok(None))
    }

    /// Kills the server's group, which takes any child with it. Failing means that they are gone already.
    fn stop(&mut self) {
        if self.is_alive() {
            let _ = rustix::process::kill_process_group(
                rustix::process::Pid::from_child(&self.server),
                rustix::process::Signal::KILL,
            );
            let _ = self.server.wait();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
