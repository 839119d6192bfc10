//! Ranks a project's code by how likely it makes some tests fail, and picks what a prompt shows of it.
//!
//! It sees only the faulty code and the tests, never a repair. A context is a list of texts with the most useful first, and
//! the plan keeps as many as the model's budget allows.

mod pieces;
mod rank;
mod symptom;
mod terms;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::pieces::{Kind, Listing, Piece, Source, pieces};
use self::rank::{Evidence, Score, scores};
use self::symptom::Symptom;
use self::terms::{Frequencies, terms};
use crate::base::value::{Fields, fields_of};
use crate::execution::codebase::outline::{definitions, function, outline, words};
use crate::execution::codebase::{Changes, Codebase, Function, Helpers, Survey, file_of_test, supports_tests};
use crate::execution::sandbox::{Lines, Sandbox, TestLimit, TestRequest, TestRun};

/// The most characters in a context about one suspect, and in one about the whole project.
const FOCUSED_CHARS: usize = 6_000;
const BROAD_CHARS: usize = 32_000;
/// How many tests are run with line coverage: failing ones, passing ones from the same files, and others.
const MOST_FAILING: usize = 24;
const MOST_NEIGHBOURS: usize = 150;
const MOST_OTHERS: usize = 50;
/// Failing tests are ranked for in at most so many groups.
const MOST_GROUPS: usize = 4;
/// A failing test that takes longer is taken to hang, and the lines that it has run by then count.
const FAILING_LIMIT: Duration = Duration::from_secs(10);
/// A name that more places define says too little about what is called.
const MOST_NAMESAKES: usize = 2;

/// One for each project, as it holds the pieces of all its source.
pub struct Reader<'a> {
    sandbox: &'a Sandbox,
    codebase: &'a Codebase,
    pieces: BTreeMap<&'a str, Vec<Piece>>,
    helpers: Helpers,
}

/// A function, or code of a module or a class.
pub struct Suspect {
    pub path: String,
    pub name: String,
    pub line: usize,
    /// Those of the investigated tests that may depend on it.
    pub tests: Vec<String>,
    pub is_function: bool,
    code: String,
    /// With a function's docstring shortened.
    excerpt: String,
    classes: String,
}

/// The project with a fault in it.
struct Faulty<'a> {
    reader: &'a Reader<'a>,
    changes: &'a Changes,
    /// Of the changed files.
    own: BTreeMap<&'a str, Vec<Piece>>,
}

pub struct Findings<'a> {
    project: Faulty<'a>,
    symptoms: Vec<Symptom>,
    /// What each of those tests ran, and what ran on import.
    lines: Vec<Lines>,
    on_import: Lines,
    passing: Vec<Lines>,
    test_terms: Frequencies,
    /// In the order of the project's pieces.
    scores: Vec<Score>,
}

/// At most `most`, evenly spaced.
fn spread<'t>(tests: &[&'t str], most: usize) -> Vec<&'t str> {
    let count = most.min(tests.len());
    (0..count).map(|index| tests[index * tests.len() / count]).collect()
}

/// At most `most`, in their order. The many cases of one test crowd out no other test.
fn varied<'t>(tests: &[&'t str], most: usize) -> Vec<&'t str> {
    let mut names = HashSet::new();
    let (firsts, others): (Vec<&str>, Vec<&str>) = tests.iter().partition(|id| names.insert(id.split('[').next()));
    let mut chosen = spread(&firsts, most);
    chosen.extend(spread(&others, most - chosen.len()));
    tests.iter().copied().filter(|id| chosen.contains(id)).collect()
}

fn message_of(run: &TestRun, id: &str) -> String {
    run.failure(id).map_or("it fails only after other tests".into(), |failure| failure.message)
}

/// A function's code with only the first paragraph of its docstring.
pub fn excerpt(code: &str) -> String {
    outline(code).first().map(|function| Source::new(code).excerpt(function)).unwrap_or_default()
}

fn has_run(lines: &Lines, piece: &Piece) -> bool {
    let run = lines.get(&piece.path).into_iter().flat_map(|lines| lines.range(piece.lines.clone()));
    run.into_iter().any(|line| !piece.is_head(*line))
}

impl<'a> Reader<'a> {
    pub fn new(sandbox: &'a Sandbox, codebase: &'a Codebase, survey: &Survey) -> Self {
        let sources = codebase.sources().filter(|(path, _)| !survey.holds_tests(path));
        let pieces = sources.map(|(path, text)| (path, pieces(path, text))).collect();
        Self { sandbox, codebase, pieces, helpers: Helpers::of(codebase, survey) }
    }

    fn with(&'a self, changes: &'a Changes) -> Faulty<'a> {
        let is_source = |path: &str| self.pieces.contains_key(path) || !self.codebase.files.contains_key(path);
        let changed = changes.iter().filter(|(path, _)| is_source(path));
        Faulty { reader: self, changes, own: changed.map(|(path, text)| (&**path, pieces(path, text))).collect() }
    }

    /// The fields of a task whose fault is known to be in this function, from a run in which these tests have failed.
    pub fn fields_of_known(
        &self,
        changes: &Changes,
        function: &Function,
        run: &TestRun,
        failing: &[&str],
    ) -> Result<Fields> {
        let project = self.with(changes);
        let mut pieces = project.pieces().into_iter().filter(|piece| piece.kind == Kind::Function);
        let piece = pieces.find(|piece| piece.place() == (&function.path, &function.name));
        let suspect = project.suspect(piece.with_context(|| format!("there is no function {}", function.id()))?);
        let shown = failing.iter().min_by_key(|id| message_of(run, id).len()).context("no test fails")?;
        let mut fields = project.fields(&suspect, &project.symptom(run, shown));
        fields.extend(fields_of(&serde_json::json!({"failing_tests": failing})));
        Ok(fields)
    }

    /// Runs the failing tests, and some of those that pass with these changes, with line coverage.
    pub fn investigate(&'a self, changes: &'a Changes, failing: &[&str], passing: &[&str]) -> Result<Findings<'a>> {
        ensure!(!failing.is_empty(), "no test fails");
        let project = self.with(changes);
        let run = |tests: &[&str], limit: TestLimit| {
            let request = TestRequest { tests: Some(tests), lines: true, limit, ..TestRequest::default() };
            self.sandbox.run_tests(self.codebase, changes, request)
        };
        let failing = varied(failing, MOST_FAILING);
        let failed = run(&failing, TestLimit::Each(FAILING_LIMIT))?;
        let symptoms = Vec::from_iter(failing.iter().map(|id| project.symptom(&failed, id)));
        let lines_of = |id: &&str| failed.results.get(*id).map(|result| result.lines.clone()).unwrap_or_default();
        let lines = Vec::from_iter(failing.iter().map(lines_of));

        let files = BTreeSet::from_iter(failing.iter().map(|id| file_of_test(id)));
        let (neighbours, others): (Vec<_>, Vec<_>) = passing.iter().partition(|id| files.contains(file_of_test(id)));
        let chosen = [spread(&neighbours, MOST_NEIGHBOURS), spread(&others, MOST_OTHERS)].concat();
        let passed = run(&chosen, TestLimit::default())?.results.into_values().filter(|test| test.failure.is_none());
        let passing = Vec::from_iter(passed.map(|test| test.lines));
        let mut test_terms = Frequencies::default();
        for text in files.iter().map(|path| project.text(path)) {
            let tests = definitions(text).into_iter().filter(|one| !one.is_class);
            tests.for_each(|test| test_terms.add(&terms(&text[test.statement.range()])));
        }
        let evidence = Evidence { symptoms: &symptoms, failing: &lines, passing: &passing, test_terms: &test_terms };
        let scores = scores(&project.pieces(), &evidence);
        Ok(Findings { project, symptoms, lines, on_import: failed.lines_on_import, passing, test_terms, scores })
    }
}

impl Faulty<'_> {
    fn text(&self, path: &str) -> &str {
        self.changes.get(path).map(String::as_str).or(self.reader.codebase.text(path)).unwrap_or_default()
    }

    fn pieces(&self) -> Vec<&Piece> {
        let unchanged = self.reader.pieces.iter().filter(|(path, _)| !self.own.contains_key(*path));
        self.own.values().chain(unchanged.map(|(_, pieces)| pieces)).flatten().collect()
    }

    fn symptom(&self, run: &TestRun, id: &str) -> Symptom {
        let detail = run.results.get(id).and_then(|result| result.detail.as_ref());
        Symptom::new(id, &message_of(run, id), detail, |path| self.text(path))
    }

    /// A function whole, and of other code just this piece.
    fn suspect(&self, piece: &Piece) -> Suspect {
        let file = Source::new(self.text(&piece.path));
        let whole = if piece.kind == Kind::Function { function(file.text, &piece.name) } else { None };
        let code = |range| Vec::from_iter(file.lines_of(&range).map(|number| file.line(number))).join("\n");
        Suspect {
            path: piece.path.clone(),
            name: piece.name.clone(),
            line: whole.as_ref().map_or(piece.lines.start, |whole| file.lines_of(&whole.head).start),
            tests: Vec::new(),
            is_function: whole.is_some(),
            code: whole.as_ref().map_or_else(|| piece.text(), |whole| code(whole.head.start..whole.end())),
            excerpt: whole.as_ref().map_or_else(|| piece.text(), |whole| file.excerpt(whole)),
            classes: piece.classes.clone(),
        }
    }

    /// What the suspect uses: its constants, its class's attributes, what it calls, and its file's imports.
    fn surroundings(&self, suspect: &Suspect) -> Vec<&Piece> {
        let mut all = self.pieces();
        let is_own = |piece: &Piece| piece.place() == (&suspect.path, &suspect.name);
        let owner = all.iter().find(|piece| is_own(piece)).map_or("", |piece| piece.owner());
        let used = HashSet::<&str>::from_iter(words(&suspect.excerpt));
        let is_used = |piece: &Piece| piece.defines.iter().any(|name| used.contains(&**name));
        all.retain(|piece| !is_own(piece) && (piece.path == suspect.path || is_used(piece)));
        let namesakes = |piece: &Piece| all.iter().filter(|other| other.defines == piece.defines).count();
        let order = |piece: &Piece| {
            let is_near = piece.path == suspect.path && ["", owner].contains(&piece.owner());
            let is_of_class = is_near && !piece.owner().is_empty();
            match piece.kind {
                Kind::Statements if is_near && is_used(piece) => Some(0),
                Kind::Function if is_of_class && piece.defines.contains("__init__") => Some(1),
                Kind::Function if is_near && is_used(piece) => Some(2),
                Kind::Statements if is_of_class => Some(3),
                Kind::Statements | Kind::Function if is_used(piece) && namesakes(piece) <= MOST_NAMESAKES => Some(4),
                Kind::Imports if is_near => Some(5),
                _ => None,
            }
        };
        let mut related = Vec::from_iter(all.iter().filter_map(|piece| Some((order(piece)?, *piece))));
        related.sort_by_key(|(order, _)| *order);
        related.into_iter().map(|(_, piece)| piece).collect()
    }

    fn fields(&self, suspect: &Suspect, shown: &Symptom) -> Fields {
        let mut listing = Listing::default();
        listing.code(&suspect.path, &suspect.classes, &suspect.excerpt);
        shown.list(&mut listing);
        listing.fill(self.surroundings(suspect), FOCUSED_CHARS);
        fields_of(&serde_json::json!({
            "function_id": format!("{}::{}", suspect.path, suspect.name),
            "path": suspect.path,
            "function": suspect.name,
            "line": suspect.line,
            "buggy_code": suspect.code,
            "excerpt": suspect.excerpt,
            "initial_error": shown.message,
            "context": listing.items,
        }))
    }
}

impl Findings<'_> {
    fn ranked(&self, scores: &[Score], by: fn(&Score) -> f64) -> Vec<(&Piece, Score)> {
        let mut ranked = Vec::from_iter(self.project.pieces().into_iter().zip(scores.iter().copied()));
        ranked.sort_by(|one, other| by(&other.1).total_cmp(&by(&one.1)));
        ranked
    }

    /// The failing tests that do not depend on the first suspect may have a bug of their own, so the code is ranked again for
    /// those alone, and so on. The rankings take turns.
    pub fn suspects(&self, most: usize) -> Vec<Suspect> {
        let mut rankings = Vec::new();
        let mut left = Vec::from_iter(self.symptoms.iter().zip(&self.lines));
        while !left.is_empty() && rankings.len() < MOST_GROUPS {
            let (symptoms, failing): (Vec<_>, Vec<_>) =
                left.iter().map(|(symptom, lines)| (Symptom::clone(symptom), Lines::clone(lines))).unzip();
            let evidence = Evidence {
                symptoms: &symptoms,
                failing: &failing,
                passing: &self.passing,
                test_terms: &self.test_terms,
            };
            let ranking = self.suspects_by(&scores(&self.project.pieces(), &evidence), most);
            let Some(first) = ranking.first() else { break };
            left.retain(|(symptom, _)| !first.tests.contains(&symptom.id));
            rankings.push(ranking);
        }
        let mut all = Vec::from_iter(rankings.into_iter().flat_map(|ranking| ranking.into_iter().enumerate()));
        all.sort_by_key(|(rank, _)| *rank);
        let mut places = HashSet::new();
        all.retain(|(_, one)| places.insert((one.path.clone(), one.name.clone())));
        all.into_iter().map(|(_, suspect)| suspect).take(most).collect()
    }

    /// Of the code that the failing tests run, and the constants that it names, with the functions that compute those.
    fn suspects_by(&self, scores: &[Score], most: usize) -> Vec<Suspect> {
        let mut suspects = Vec::new();
        let mut places = HashSet::new();
        for (piece, score) in self.ranked(scores, |score| score.suspicion) {
            let is_loaded = piece.kind == Kind::Statements || has_run(&self.on_import, piece);
            let is_helper =
                supports_tests(&piece.path) || self.project.reader.helpers.contains(&piece.path, &piece.name);
            let is_suspect = !is_helper && (score.has_run || score.is_named && is_loaded);
            if suspects.len() == most || !is_suspect || !places.insert(piece.place()) {
                continue;
            }
            let parts = Vec::from_iter(self.project.pieces().into_iter().filter(|part| part.place() == piece.place()));
            let tests = || self.symptoms.iter().zip(&self.lines);
            let callers = tests().filter(|(_, lines)| parts.iter().any(|part| has_run(lines, part)));
            let users = tests().filter(|(symptom, lines)| self.names(symptom, lines, piece));
            let mut tests = [Vec::from_iter(callers), Vec::from_iter(users), Vec::from_iter(tests())].into_iter();
            let tests = tests.find(|tests| !tests.is_empty()).unwrap_or_default();
            let tests = tests.into_iter().map(|(symptom, _)| symptom.id.clone()).collect();
            suspects.push(Suspect { tests, ..self.project.suspect(piece) });
        }
        suspects
    }

    /// Whether the test, or a function that it runs, names what the piece defines.
    fn names(&self, symptom: &Symptom, lines: &Lines, piece: &Piece) -> bool {
        let run = self.project.pieces().into_iter().filter(|other| has_run(lines, other));
        run.flat_map(Piece::words).chain(words(&symptom.source)).any(|word| piece.defines.contains(word))
    }

    /// A prompt shows one failing test, and keeps the others back. The shortest message is most often the plainest.
    fn shown(&self, is_eligible: impl Fn(&Symptom) -> bool) -> &Symptom {
        let by_length = |symptom: &&Symptom| (!is_eligible(symptom), symptom.message.len());
        self.symptoms.iter().min_by_key(by_length).expect("some test fails")
    }

    /// The fields of a task about this suspect, apart from its failing tests.
    pub fn fields_of_suspect(&self, suspect: &Suspect) -> Fields {
        self.project.fields(suspect, self.shown(|symptom| suspect.tests.contains(&symptom.id)))
    }

    /// `initial_error` and `context`, for a task whose fault may be anywhere.
    pub fn fields(&self) -> Fields {
        let shown = self.shown(|_| true);
        let mut listing = Listing::default();
        shown.list(&mut listing);
        let ranked = self.ranked(&self.scores, |score| score.worth).into_iter().filter(|(_, score)| score.worth > 0.0);
        listing.fill(ranked.map(|(piece, _)| piece), BROAD_CHARS);
        fields_of(&serde_json::json!({"initial_error": shown.message, "context": listing.items}))
    }
}
