//! Follows what pytest reports of a project's tests, and holds them to their time.

use std::collections::BTreeSet;
use std::mem::take;
use std::time::Duration;

use anyhow::Result;
use regex::Regex;
use serde::Deserialize;

use super::child_group::{Child, ChildGroup, Ending};
use super::execution::normalize_output;
use super::frames::{Failure, Reply};
use super::opened::Opened;
use super::prepared::TestBed;
use super::private::Private;
use super::projects::{Lines, TestLimit, TestRequest, TestResult, TestRun};
use super::{Execution, Sandbox};
use crate::base::excerpt::excerpt;
use crate::execution::codebase::{Cause, Changes, Codebase, Detail, LeftOut};

const MAX_MESSAGE_CHARS: usize = 400;
/// For collecting tests, where no answer is involved.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(300);

/// The replies that only a project's tests give.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// More of what the running test, or the collection, has done.
    Traced {
        called: Vec<usize>,
        lines: Lines,
        hindrance: Option<Cause>,
    },
    Detail(Detail),
    Uncollected(LeftOut),
    UnknownOptions(Vec<String>),
    Listed {
        tests: Vec<String>,
        files: Vec<String>,
    },
}

pub struct Listener<'a> {
    sandbox: &'a Sandbox,
    test_bed: &'a TestBed,
    private: &'a Private,
    project: (&'a Codebase, &'a Changes),
    request: TestRequest<'a>,
    run: TestRun,
    pub opened: Opened,
    /// The tests that have started, by pytest's own ids.
    pub done: Vec<String>,
    pub is_over: bool,
    /// How many errors and tests the sessions before this one gave.
    earlier: (usize, usize),
    /// The time of the processes before this one.
    spent: Duration,
    /// The running test with the time of its start, and what is known of it.
    running: Option<(String, Duration)>,
    result: TestResult,
}

impl<'a> Listener<'a> {
    pub fn new(
        sandbox: &'a Sandbox,
        test_bed: &'a TestBed,
        private: &'a Private,
        project: (&'a Codebase, &'a Changes),
        request: TestRequest<'a>,
    ) -> Self {
        Self {
            sandbox,
            test_bed,
            private,
            project,
            request,
            run: TestRun::default(),
            opened: Opened::default(),
            done: Vec::new(),
            is_over: false,
            earlier: (0, 0),
            spent: Duration::ZERO,
            running: None,
            result: TestResult::default(),
        }
    }

    pub fn begin_session(&mut self) {
        self.earlier = (self.run.errors.len(), self.run.listed.len());
    }

    pub fn finish(mut self) -> TestRun {
        TestRun { opened: self.opened.paths().clone(), ..self.run }
    }

    /// Returns whether tests are left for another process.
    pub fn listen(&mut self, group: &mut ChildGroup, mut child: Child, execution: &mut Execution) -> Result<bool> {
        let began = child.time;
        self.run.errors.truncate(self.earlier.0);
        self.run.listed.truncate(self.earlier.1);
        let (ending, allowed) = loop {
            let (deadline, allowed) = self.deadline(began, child.time);
            let reply = group.reply(&mut child, deadline)?;
            // A reply's own time lacks that of the processes which are still running.
            child.time = child.time.max(child.clock.spent());
            match reply {
                Ok(Reply::Project(news)) => self.hear(news),
                Ok(Reply::Value(seen)) if self.request.near.is_some() => self.result.seen = Some(seen),
                Ok(Reply::Loaded) => {
                    let TestResult { called, lines, .. } = take(&mut self.result);
                    self.run.called_on_import.extend(called);
                    add_lines(&mut self.run.lines_on_import, lines);
                    self.run.collect_secs += child.time.saturating_sub(began).as_secs_f64();
                }
                Ok(Reply::Start(id)) => {
                    let is_private = self.is_private();
                    self.running = Some((self.private.alias(id.clone(), is_private), child.time));
                    self.done.push(id);
                }
                Ok(Reply::Error(failure)) => {
                    let failure = self.shown(failure);
                    self.run.errors.push(failure);
                }
                Ok(Reply::Done) => {
                    self.spent += child.time.saturating_sub(began);
                    return Ok(false);
                }
                Ok(reply @ (Reply::Passed(_) | Reply::Failed(..) | Reply::Skipped(_))) if self.running.is_some() => {
                    self.end_test(reply, child.time);
                    if self.is_over {
                        return Ok(false);
                    }
                }
                Ok(_) => break (Ending::Forged, allowed),
                Err(ending) => break (ending, allowed),
            }
        };
        // Rounded, since the limit follows from measured times and this text goes into logs.
        let failure = execution.cut_short(ending, Duration::from_secs(allowed.as_secs_f64().round() as u64));
        self.run.errors.push(failure.clone());
        self.is_over = self.request.stops_early || matches!(self.request.limit, TestLimit::Whole(_));
        let result = take(&mut self.result);
        let Some((id, start)) = self.running.take() else { return Ok(false) };
        let is_too_much = matches!(ending, Ending::OutOfMemory | Ending::OutOfDisk);
        let hindrance = result.hindrance.or(is_too_much.then_some(Cause::Limits));
        let timed_out = ending == Ending::TimedOut;
        let secs = if timed_out { allowed } else { child.time.saturating_sub(start) }.as_secs_f64();
        Ok(self
            .run
            .results
            .insert(id, TestResult { failure: Some(failure), timed_out, secs, hindrance, ..result })
            .is_none())
    }

    /// The child's time by which it must reply, and the limit that this comes from.
    fn deadline(&self, began: Duration, now: Duration) -> (Duration, Duration) {
        let start = self.running.as_ref().map(|(_, start)| *start);
        match self.request.limit {
            TestLimit::Whole(whole) => {
                let own = start.zip(self.sandbox.case_timeout()).map(|(start, own)| (start + own, own));
                own.into_iter().fold((began + whole.saturating_sub(self.spent), whole), Ord::min)
            }
            TestLimit::Each(each) => {
                start.map_or((now + COLLECTION_TIMEOUT, COLLECTION_TIMEOUT), |start| (start + each, each))
            }
        }
    }

    fn end_test(&mut self, reply: Reply, now: Duration) {
        let Some((id, start)) = self.running.take() else { return };
        let mut result = TestResult { secs: now.saturating_sub(start).as_secs_f64(), ..take(&mut self.result) };
        match reply {
            Reply::Skipped(reason) => {
                let cause = result.hindrance.unwrap_or(Cause::Skipped);
                return self.leave_out(LeftOut { id, cause, reason });
            }
            Reply::Failed(_, failure) => {
                result.failure = Some(self.shown(failure));
                self.is_over = self.request.stops_early;
            }
            _ => {}
        }
        self.run.results.insert(id, result);
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Traced { called, mut lines, hindrance } => {
                let all = BTreeSet::from_iter(take(&mut self.result.called).into_iter().chain(called));
                self.result.called = all.into_iter().filter(|index| *index < self.request.traced.len()).collect();
                lines.retain(|path, _| self.is_shared(path));
                add_lines(&mut self.result.lines, lines);
                self.result.hindrance = self.result.hindrance.or(hindrance);
            }
            News::Detail(mut detail) => {
                detail.frames.retain(|(path, _)| self.is_shared(path));
                if !self.is_shared(&detail.path) {
                    detail.path.clear();
                }
                detail.error = self.normalize_output(&detail.error);
                detail.parameters = self.normalize_output(&detail.parameters);
                let is_private = self.is_private();
                self.result.detail = Some(self.private.detail(detail, is_private));
            }
            News::Uncollected(left_out) => {
                self.leave_out(LeftOut { id: self.private.alias(left_out.id, false), ..left_out });
            }
            News::UnknownOptions(options) => {
                let is_private = self.is_private();
                self.run.unknown_options.extend(options.iter().map(|option| self.private.text(option, is_private)));
            }
            News::Listed { tests, files } => {
                let is_private = self.is_private();
                self.run.listed.extend(tests.into_iter().map(|id| self.private.alias(id, is_private)));
                let shared = Vec::from_iter(files.into_iter().filter(|path| self.is_shared(path)));
                self.run.test_files.extend(shared);
            }
        }
    }

    fn leave_out(&mut self, test: LeftOut) {
        let is_private = self.is_private();
        let reason = excerpt(&self.private.text(&self.normalize_output(&test.reason), is_private), MAX_MESSAGE_CHARS);
        self.run.absent.insert(test.id.clone(), LeftOut { reason, ..test });
    }

    fn is_private(&mut self) -> bool {
        !self.private.paths.is_empty() && !self.opened.paths().is_empty()
    }

    fn is_shared(&self, path: &str) -> bool {
        self.project.0.files.contains_key(path) || self.project.1.contains_key(path)
    }

    fn shown(&mut self, failure: Failure) -> Failure {
        let (codebase, changes) = self.project;
        let source = |path: &str, line: usize| {
            let text = changes.get(path).map(String::as_str).or_else(|| codebase.text(path))?;
            Some(text.lines().nth(line.checked_sub(1)?)?.trim().to_owned())
        };
        let failure = Failure {
            message: self.normalize_output(&failure.message),
            traceback: self.normalize_output(&failure.traceback),
            ..failure
        };
        let is_private = self.is_private();
        let failure = self.private.failure(failure, is_private, source);
        Failure { message: excerpt(&failure.message, MAX_MESSAGE_CHARS), ..failure }
    }

    /// Also writes the project's folder as `.`.
    fn normalize_output(&self, text: &str) -> String {
        let text = normalize_output(text, &self.sandbox.scratch.path);
        let Some(root) = self.test_bed.root.to_str().filter(|root| root.starts_with('/') && text.contains(root)) else {
            return text;
        };
        let whole_path = Regex::new(&format!(r"(^|[^\w/.-]){}($|[^\w.-])", regex::escape(root)));
        whole_path.expect("a valid pattern").replace_all(&text, "$1.$2").into_owned()
    }
}

fn add_lines(all: &mut Lines, more: Lines) {
    for (path, lines) in more {
        all.entry(path).or_default().extend(lines);
    }
}
