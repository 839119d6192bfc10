//! Tells an answer that gives its problem away, such as a function, from one that many tasks rightly have, such as `4`.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::code::{Block, Function, fenced_blocks, looks_like_code};
use super::labels::{has_logic, is_literal};
use super::shape::shape_hash;
use super::tokens::{defines, is_word, token_hash, tokens};
use super::{short_hash, signature};

/// Code with fewer, such as `return a + b` or `print("YES")`, answers any number of problems.
const LEAST_NAMES: usize = 4;
/// Shorter text, without its white space, may be a final answer in a fixed sentence.
const LEAST_PROSE_BYTES: usize = 200;

/// A hash that is equal for answers which differ in white space at most, or for code in its formatting or its own names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fingerprint {
    Code(u64),
    /// Code that defines nothing and has no control flow, such as a query. It may also be a label.
    Plain(u64),
    /// Such as a worked solution or a long diff. It may also be a stock reply.
    Prose(u64),
}

impl Fingerprint {
    /// None for a short answer. `is_run` says that the text is executed, so that it is code in whatever language.
    pub fn of(answer: &str, is_run: bool) -> Option<Self> {
        let block = fenced_blocks(answer).max_by_key(|code| code.len());
        let code = block.filter(|block| has_enough_names(block.lines()));
        let is_bare_code =
            || block.is_none() && (is_run || looks_like_code(answer)) && has_enough_names(answer.lines());
        let code = code.or_else(|| is_bare_code().then_some(answer)).filter(|code| !is_edit(code));
        if let Some(code) = code {
            return Some(Self::Code(token_hash(&Vec::from_iter(code.lines()))));
        }
        Self::of_prose(answer)
    }

    fn of_prose(answer: &str) -> Option<Self> {
        let packed = without_space(answer);
        (packed.len() >= LEAST_PROSE_BYTES).then(|| Self::Prose(short_hash(&packed)))
    }

    pub fn hash(self) -> u64 {
        let (Self::Code(hash) | Self::Plain(hash) | Self::Prose(hash)) = self;
        hash
    }
}

/// What answers are, and what they hold besides. Two that only hold the same, such as a helper or tests, are not alike.
#[derive(Default)]
pub struct Answers {
    pub wholes: Vec<Fingerprint>,
    /// Of each block and each function.
    pub parts: Vec<u64>,
    /// Of the first answer that has one.
    pub signature: Option<u64>,
}

impl Answers {
    pub fn add(&mut self, answer: &str, is_run: bool) {
        let (thinking, reply) = answer.rsplit_once("</think>").filter(|_| !is_run).unwrap_or(("", answer));
        let blocks = if is_edit(reply) { Vec::new() } else { Block::all_in(reply, is_run) };
        let main = blocks.iter().max_by_key(|block| {
            (blocks.len() > 1).then(|| (!block.is_tests(), !block.functions().is_empty(), block.text.len()))
        });
        let start = self.wholes.len();
        self.add_blocks(main, &blocks);
        if !main.is_some_and(|main| has_enough_names(main.text.lines())) {
            self.wholes.extend(Fingerprint::of(reply, is_run).or_else(|| Fingerprint::of(answer, is_run)));
        }
        if !is_run {
            self.demote(start, main, reply);
        }
        self.add_blocks(None, &Block::all_in(thinking, false));
    }

    /// For raw text that has a question before its answer, which is then the last code in it.
    pub fn add_transcript(&mut self, text: &str) {
        static TURN: LazyLock<Regex> = LazyLock::new(|| {
            let marks = r"<\|[^|>\s]+\|>(?:assistant\n)?|</?s>|\[/?INST\]|<\w+_of_turn>(?:model\n)?|(?m:^#{2,3} [A-Z][\w ]*(?::|$))";
            Regex::new(marks).expect("a valid pattern")
        });
        let turns = Vec::from_iter(TURN.split(text).filter(|turn| !turn.trim().is_empty()));
        let blocks = if text.contains("```") {
            Block::all_in(text, false)
        } else {
            turns.iter().flat_map(|turn| Block::all_in(turn, false)).flat_map(Block::versions).collect()
        };
        let main = blocks.iter().max_by_key(|block| (!block.is_tests(), !block.functions().is_empty()));
        let start = self.wholes.len();
        self.add_blocks(main.filter(|main| !is_edit(main.text)), &blocks);
        self.wholes.extend(turns.last().filter(|_| main.is_none()).and_then(|reply| Fingerprint::of(reply, false)));
        self.demote(start, main, turns.last().copied().unwrap_or_default());
    }

    /// Takes back that the wholes from `start` on are programs, if the reply only has the form of code.
    fn demote(&mut self, start: usize, main: Option<&Block>, reply: &str) {
        let code = main.map_or(reply, |main| main.text);
        let is_code = |whole: &Fingerprint| matches!(whole, Fingerprint::Code(_));
        if !self.wholes[start..].iter().any(is_code)
            || has_logic(code)
            || main.is_some_and(|main| !main.functions().is_empty())
        {
            return;
        }
        if is_literal(code) && Fingerprint::of_prose(code).is_none() {
            self.wholes.truncate(start);
            self.wholes.extend(Fingerprint::of_prose(reply));
        } else {
            self.wholes[start..].iter_mut().for_each(|whole| *whole = Fingerprint::Plain(whole.hash()));
        }
    }

    /// `main` is the one that is the answer.
    fn add_blocks(&mut self, main: Option<&Block>, blocks: &[Block]) {
        self.signature = self.signature.or_else(|| signature(main?.text));
        for block in blocks {
            let functions = block.functions();
            let is_main = main.is_some_and(|main| std::ptr::eq(main, block)) && has_enough_names(block.text.lines());
            let is_lone = matches!(functions[..], [function] if function.lines.len() == block.lines.len());
            let hashes = match functions[..] {
                [function] if is_lone => function_hashes(function),
                [function] if is_stub(function) => [None; 2],
                _ => [code_hash(&block.lines), shape_hash(&block.lines)],
            };
            if is_main {
                // Of starter code, only the comments and the docstring may tell the problem.
                let as_written = hashes[0].is_none().then(|| short_hash(&without_space(block.text)));
                let hashes = [as_written].into_iter().chain(hashes).flatten();
                self.wholes.extend(hashes.map(Fingerprint::Code));
            } else {
                self.parts.extend(hashes.into_iter().flatten());
            }
            if !is_lone {
                self.parts.extend(functions.into_iter().flat_map(function_hashes).flatten());
            }
        }
    }

    pub fn dedup(&mut self) {
        let mut seen = HashSet::new();
        self.wholes.retain(|whole| seen.insert(whole.hash()));
        self.parts.retain(|part| seen.insert(*part));
    }
}

fn without_space(text: &str) -> String {
    if !text.is_ascii() {
        return text.split_whitespace().collect();
    }
    let mut bytes = text.as_bytes().to_vec();
    bytes.retain(|byte| !matches!(byte, b' ' | b'\t'..=b'\r'));
    String::from_utf8(bytes).expect("ASCII")
}

fn code_hash(lines: &[&str]) -> Option<u64> {
    has_enough_names(lines.iter().copied()).then(|| token_hash(lines))
}

/// That of its body, which some data sets give alone, and of its shape. A body that tells too little needs the signature.
fn function_hashes(function: Function) -> [Option<u64>; 2] {
    if is_stub(function) {
        return [None; 2];
    }
    [code_hash(function.body).or_else(|| code_hash(function.lines)), shape_hash(function.lines)]
}

/// Whether it is starter code.
fn is_stub(function: Function) -> bool {
    let is_idle = |token| matches!(token, "pass" | "." | "raise" | "NotImplementedError" | "(" | ")");
    !function.body.is_empty() && function.body.iter().flat_map(|line| tokens(line)).all(is_idle)
}

/// A small edit, such as a corrected import, is right for many programs.
fn is_edit(code: &str) -> bool {
    code.lines().any(|line| line.trim_end() == "@@" || line.starts_with("@@ ") || line.starts_with("<<<<<<< "))
}

/// Names in strings, and LaTeX's commands, do not count. A definition counts twice, since it names its problem.
fn has_enough_names<'a>(lines: impl Iterator<Item = &'a str>) -> bool {
    let mut names = 0;
    let mut before = "";
    lines.flat_map(tokens).any(|token| {
        if is_word(token) && token.is_ascii() && before != "\\" {
            names += 1 + usize::from(defines(token));
        }
        before = token;
        names >= LEAST_NAMES
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wholes(text: &str) -> Vec<Fingerprint> {
        let mut answers = Answers::default();
        answers.add(text, false);
        answers.wholes
    }

    #[test]
    fn a_function_is_known_by_its_body() {
        for (whole, body) in [
            (
                "import os\ndef f(\n    a,\n) -> int:\n    '''Twice.\n\nOr so.'''\n    return max(a, b)\n",
                "    return max(a, b)",
            ),
            ("const f = (a) => {\n  // Twice\n  let b = a;\n  return a + b;\n}", "  let b = a;\n  return a + b;\n}\n"),
        ] {
            assert!(wholes(body).iter().any(|key| wholes(whole).contains(key)), "{whole}");
        }
    }

    #[test]
    fn a_formula_among_prose_and_a_stub_tell_nothing() {
        for text in [
            "Take N apart.\nsin(x) + cos(x)\nSo it is N.",
            "def solve(x):\n    '''N'''\n    pass",
            "def solve(x):\n    pass  # N",
        ] {
            let [one, other] = ["1", "2"].map(|n| wholes(&text.replace('N', n)));
            assert!(!one.iter().any(|key| other.contains(key)), "{text}");
        }
    }

    #[test]
    fn code_is_known_in_any_wrapping_and_final_answers_are_not_code() {
        for code in [
            "def f(): return 3",
            "    return a + b * c\n",
            "print(sum(map(int, input().split())))",
            "total = sum(xs) + rest",
            "int twice(int n) { return 2 * n; }",
            "static int twice(int n) {\n  return 2 * n;\n}",
            "const twice = (n) => 2 * n",
            "SELECT name\nFROM singers",
            "select name from singers where age > 3",
        ] {
            let bare = Fingerprint::of(code, false);
            assert!(matches!(bare, Some(Fingerprint::Code(_))), "{code}");
            let reply = format!("Line 2 is wrong.\n<answer>```text\n{code}  \n```</answer> Try ```\nf()\n```");
            assert_eq!(Fingerprint::of(&reply, false), bare, "{code}");
        }
        for answer in [
            "4",
            "yes",
            "The answer is (B).",
            "x = 4",
            "    return a + b\n",
            "y = m x + b",
            "O(n log n)",
            r"x = \frac{\sqrt{3}}{2}",
            r#"{"label": "very positive", "sure": true}"#,
            "There is no bug in this function.",
            "```python\nreturn True\n```",
            "print('It is not possible')",
            "@@\n     loss.backward()\n+    optimizer.step()",
            "```diff\n@@ -1 +1 @@\n-import old as lib\n+import new as lib\n```",
        ] {
            assert_eq!(Fingerprint::of(answer, false), None, "{answer}");
        }
        assert!(Fingerprint::of("times n m = m * n", true).is_some() && Fingerprint::of("pass", true).is_none());
        assert!(matches!(Fingerprint::of(&"So it follows. ".repeat(20), false), Some(Fingerprint::Prose(_))));
    }
}
