//! Runs the answer as a whole program, once for each input: as Python, or by the user's build and run commands.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::frames::{Failure, Reply};
use super::shift::{Ending, Role, Shift};
use super::{Execution, Sandbox, Submission};
use crate::config::Toolchain;
use crate::data::Data;

/// What a shell exits with when it cannot start a command.
const NOT_STARTED: [i32; 2] = [126, 127];

pub struct Input<'a> {
    pub text: &'a str,
    pub max_output_bytes: u64,
}

#[derive(Serialize)]
#[serde(tag = "run")]
enum Work<'a> {
    #[serde(rename = "runner_program.script")]
    Script { code: &'a str, files: &'a [(String, String)] },
    #[serde(rename = "runner_program.command")]
    Command { words: Vec<String>, environment: BTreeMap<&'static str, String> },
}

fn command(words: Vec<String>) -> Work<'static> {
    // Node reads OpenSSL's settings, and fails if it may not.
    let environment = [("PATH", std::env::var("PATH").unwrap_or_default()), ("OPENSSL_CONF", "/dev/null".into())];
    Work::Command { words, environment: environment.into() }
}

impl Sandbox {
    /// A result is what the program printed. The inner error says why a command cannot start.
    pub fn run_program(
        &self,
        Submission { code, files }: Submission,
        toolchain: &Toolchain,
        inputs: &[Input],
    ) -> Result<Result<Execution, String>> {
        let run = toolchain.run_words().map_err(anyhow::Error::msg)?;
        let (execution, problem) = self.execute(files, |shift, execution| {
            shift.worker.answers_room.write(&toolchain.source, code)?;
            match build(shift, toolchain, execution)? {
                Ok(Ok(())) => execution.loaded = run.is_some(),
                Ok(Err(failure)) => execution.results.resize(inputs.len(), Err(failure)),
                Err(problem) => return Ok(Some(problem)),
            }
            let mut left = self.timeout();
            while let Some(Input { text, max_output_bytes }) = inputs.get(execution.results.len()) {
                let file = || shift.worker.answers_room.unnamed_file();
                let (stdin, mut stdout) = (file()?, file()?);
                stdin.write_all_at(text.as_bytes(), 0)?;
                let (role, work) = run
                    .as_ref()
                    .map_or((Role::Script, Work::Script { code, files }), |run| (Role::Program, command(run.clone())));
                let mut child = shift.start(role, work, &[("stdin", stdin.as_fd()), ("stdout", stdout.as_fd())])?;
                let case = self.case_timeout().filter(|limit| *limit < left);
                let (start, deadline, mut raised) = (child.time, child.time + case.unwrap_or(left), None);
                let ending = loop {
                    match shift.reply(&mut child, deadline)? {
                        Ok(Reply::Invalid(problem)) => return Ok(Some(problem)),
                        Ok(Reply::Loaded) => execution.loaded = true,
                        Ok(Reply::Error(failure)) => raised = Some(failure),
                        Ok(_) => break Ending::Forged,
                        Err(ending) => break ending,
                    }
                };
                shift.kill_children()?;
                left = left.saturating_sub(child.time.min(deadline).saturating_sub(start));
                let result = match ending {
                    Ending::Exited(_) if stdout.metadata()?.len() > *max_output_bytes => {
                        Err(Failure::mismatch("it printed far more than is expected".into()))
                    }
                    Ending::Exited(status) if status.success() => {
                        let mut printed = Vec::new();
                        stdout.rewind().and_then(|()| stdout.read_to_end(&mut printed))?;
                        Ok(Data::Text(String::from_utf8_lossy(&printed).into_owned()))
                    }
                    Ending::Exited(status) => {
                        Err(raised.unwrap_or_else(|| Failure::new(format!("it ended with {status}"))))
                    }
                    ending => Err(execution.cut_short(ending, case.unwrap_or(self.timeout()))),
                };
                let is_out_of_time = ending == Ending::TimedOut && case.is_none();
                execution
                    .results
                    .resize(if is_out_of_time { inputs.len() } else { execution.results.len() + 1 }, result);
            }
            Ok(None)
        })?;
        Ok(problem.map_or(Ok(Execution { cheat: None, ..execution }), Err))
    }
}

/// The outer error says why the command cannot start, and the inner one why the code does not build.
fn build(
    shift: &mut Shift,
    toolchain: &Toolchain,
    execution: &mut Execution,
) -> Result<Result<Result<(), Failure>, String>> {
    let Some(line) = &toolchain.build else { return Ok(Ok(Ok(()))) };
    let mut child = shift.start(Role::Build, command(line.words()), &[])?;
    let timeout = Duration::from_secs_f64(toolchain.build_timeout_secs);
    let deadline = child.time + timeout;
    let reply = shift.reply(&mut child, deadline)?;
    shift.kill_children()?;
    let printed = shift.take_output()?;
    Ok(match reply {
        Ok(Reply::Invalid(problem)) => Err(problem),
        Err(Ending::Exited(status)) if status.code().is_some_and(|code| NOT_STARTED.contains(&code)) => Err(printed),
        Err(Ending::Exited(status)) if status.success() => {
            // The guard lets no process change a mode, so a linker cannot mark its output.
            let mut folders = vec![shift.worker.answers_room.folder.clone()];
            while let Some(folder) = folders.pop() {
                for entry in std::fs::read_dir(folder)? {
                    let entry = entry?;
                    if !entry.file_type()?.is_symlink() {
                        std::fs::set_permissions(entry.path(), Permissions::from_mode(0o700))?;
                        folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
                    }
                }
            }
            Ok(Ok(()))
        }
        Err(Ending::TimedOut) => {
            Ok(Err(Failure::new(format!("the build {}", execution.cut_short(Ending::TimedOut, timeout).message))))
        }
        _ => Ok(Err(Failure {
            traceback: printed.clone(),
            ..Failure::new(format!("the build failed: {}", printed.trim()))
        })),
    })
}
