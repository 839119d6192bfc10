//! Finds code between Markdown fences. Unlike in CommonMark, a fence counts whatever shares its line.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::config::WhichBlock;

/// The tags that name one language. Any other language has only its own name.
const ALIASES: [&[&str]; 10] = [
    &["python", "python3", "py", "py3"],
    &["cpp", "c++", "cxx", "cc"],
    &["javascript", "js", "node", "mjs"],
    &["typescript", "ts"],
    &["sql", "sqlite", "mysql", "postgresql", "postgres"],
    &["bash", "sh", "shell"],
    &["rust", "rs"],
    &["go", "golang"],
    &["csharp", "c#", "cs"],
    &["diff", "patch"],
];

/// A fence that is indented further than this beyond its opening one may be a part of the code, as in a docstring.
const MAX_EXTRA_INDENT: usize = 3;

pub struct Block {
    tag: String,
    pub body: String,
    /// Where its opening fence is.
    pub start: usize,
    end: usize,
    pub is_closed: bool,
}

impl Block {
    pub fn is_in(&self, language: &str) -> bool {
        let language = language.trim().to_lowercase();
        self.tag == language || ALIASES.iter().any(|tags| tags.contains(&&*language) && tags.contains(&&*self.tag))
    }
}

/// The block that holds an answer's code.
pub struct Wanted {
    pub language: String,
    pub which: WhichBlock,
}

impl Wanted {
    pub fn new(language: Option<&str>, which: WhichBlock) -> Self {
        Self { language: language.unwrap_or("python").to_owned(), which }
    }

    /// The block fenced as the language, else any block, else the whole text; and whether a fence closed it.
    pub fn code_in(&self, text: &str) -> (String, bool) {
        let mut blocks = without_examples(text, blocks(text));
        if let Some(first) = blocks.first_mut().filter(|first| self.ends_the_prompts_block(text, first)) {
            first.body = text[..first.start].to_owned();
            first.tag = self.language.trim().to_lowercase();
        }
        let block = pick(&blocks, self.which, |block| block.is_in(&self.language));
        let block = block.or_else(|| pick(&blocks, self.which, |_| true)).or(blocks.first());
        block.map_or_else(|| (trimmed(text), false), |block| (trimmed(&block.body), block.is_closed))
    }

    /// A prompt that opens the block leaves the model to write only the closing fence.
    fn ends_the_prompts_block(&self, text: &str, first: &Block) -> bool {
        let before = text[..first.start].trim_end();
        let may_be_closing = match first.body.trim() {
            "" => !first.is_in(&self.language),
            _ => first.tag.is_empty() && !before.ends_with([':', '.', '!', '*', '>']),
        };
        may_be_closing && !first.is_closed && !before.is_empty()
    }

    /// The code, if a data set keeps it in a block. Code that only mentions a fence, in a text or a comment, has none.
    pub fn stored_in(&self, text: &str) -> Option<String> {
        let first = blocks(text).into_iter().next()?;
        let before = &text[..first.start];
        let count = |mark: &str| before.matches(mark).count();
        let is_quoted = count("\"\"\"") % 2 == 1 || count("'''") % 2 == 1 || count("/*") > count("*/");
        let line = before.rsplit('\n').next().unwrap_or_default().trim_start();
        let is_comment = ["#", "//", "--"].iter().any(|mark| line.starts_with(mark));
        let is_stored = before.trim().is_empty() || first.is_closed && !is_quoted && !is_comment;
        is_stored.then(|| self.code_in(text).0)
    }
}

/// Code that has no fence of its own may have fenced examples in its docstrings.
fn without_examples(text: &str, mut blocks: Vec<Block>) -> Vec<Block> {
    static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        [
            r#"(?s)""".*?"""|'{3}.*?'{3}"#,
            r"(?m)^[ \t]*(?:(?:async +)?def +\w+\(|class +\w+[(:]|(?:from +[\w.]+ +)?import +\w)",
        ]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
    });
    let [strings, statements] =
        PATTERNS.each_ref().map(|pattern| Vec::from_iter(pattern.find_iter(text).map(|found| found.range())));
    let is_quoted = |start: usize, end: usize| strings.iter().any(|string| string.start < start && end < string.end);
    let is_fenced = |at: usize| blocks.iter().any(|block| (block.start..block.end).contains(&at));
    if statements.iter().any(|statement| !is_quoted(statement.start, statement.end) && !is_fenced(statement.start)) {
        blocks.retain(|block| !is_quoted(block.start, block.end));
    }
    blocks
}

/// A blank block is passed over. One that is cut off is the last one only if no other is closed.
pub fn pick(blocks: &[Block], which: WhichBlock, fits: impl Fn(&Block) -> bool) -> Option<&Block> {
    let mut fitting = blocks.iter().filter(|block| fits(block) && !block.body.trim().is_empty());
    match which {
        WhichBlock::First => fitting.next(),
        WhichBlock::Last => fitting.max_by_key(|block| block.is_closed),
    }
}

/// With a fence that the text cannot close.
pub fn fenced(tag: &str, text: &str) -> String {
    let fence = "`".repeat(3.max(1 + text.split(|c| c != '`').map(str::len).max().unwrap_or(0)));
    format!("{fence}{tag}\n{text}\n{fence}")
}

pub fn blocks(text: &str) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut position = 0;
    while let Some(line) = text[position..].split_inclusive('\n').next() {
        let line_start = position;
        position += line.len();
        let Some(opening) = Opening::on(line) else { continue };
        let rest = &text[position..];
        let closing = opening.closing_in(rest);
        let body = opening.code_of(&rest[..closing.start]);
        position += closing.end;
        let is_closed = !closing.is_empty();
        // Prose may mention a fence just before a real one opens.
        let is_interrupted = !is_closed && position < text.len();
        if !(is_interrupted && (opening.column > opening.margin.len() || body.trim().is_empty())) {
            blocks.push(Block { tag: opening.tag, body, start: line_start + opening.column, end: position, is_closed });
        }
    }
    blocks
}

struct Opening<'a> {
    /// The indent, and the marks of a list or a quotation, which the block's lines repeat.
    margin: &'a str,
    column: usize,
    fence: &'a str,
    tag: String,
}

impl<'a> Opening<'a> {
    /// A fence starts its line, or else ends it with at most a tag.
    fn on(line: &'a str) -> Option<Self> {
        static PATTERNS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [
                r"^([ \t>]*(?:(?:[-*+]|[0-9]+[.)])[ \t]+)?)(`{3,}|~{3,})[ \t]*([\w+#-]*)[^`]*$",
                r"^([ \t]*)(?:`{0,2}[^`])+(`{3,})([\w+#-]*)(?:\s*|\s*</[^`]*)$",
            ]
            .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
        });
        let found = PATTERNS.iter().find_map(|pattern| pattern.captures(line))?;
        let (_, [margin, fence, tag]) = found.extract();
        // Python underlines a traceback's lines with `~~~^^^`.
        if fence.starts_with('~') && line.contains('^') {
            return None;
        }
        Some(Self { margin, column: found.get(2)?.start(), fence, tag: tag.to_lowercase() })
    }

    fn without_margin<'line>(&self, line: &'line str) -> &'line str {
        let repeats = |(ours, theirs): &(u8, u8)| matches!((ours, theirs), (b'>', b'>') | (_, b' ') | (b'\t', b'\t'));
        &line[self.margin.bytes().zip(line.bytes()).take_while(repeats).count()..]
    }

    /// No line loses more of the margin than the first has, since code may start to the left of its fence.
    fn code_of(&self, body: &str) -> String {
        let lines = || body.split_inclusive('\n');
        let width = |line: &str| line.len() - self.without_margin(line).len();
        let first = lines().find(|line| !self.without_margin(line).trim().is_empty());
        let most = first.map_or(usize::MAX, width);
        lines().map(|line| &line[width(line).min(most)..]).collect()
    }

    /// Where the closing fence is in the text after this line. If the block has none, the empty range at its end.
    fn closing_in(&self, text: &str) -> Range<usize> {
        // These close the block only if no fence at the start of a line does.
        let (mut after_code, mut indented) = (None, None);
        let mut end = 0;
        for line in text.split_inclusive('\n') {
            let start = end;
            end += line.len();
            let Some(fence) = self.fence_in(line) else { continue };
            let before = self.without_margin(&line[..fence.start]);
            let place = start + fence.start..start + fence.end;
            if !before.trim().is_empty() {
                after_code.get_or_insert(place);
            } else if before.replace('\t', "    ").len() > MAX_EXTRA_INDENT {
                indented = Some(place);
            } else {
                let word = line[fence.end..].trim().to_lowercase();
                let may_open = !word.is_empty() && text[end..].contains(self.fence);
                let is_language = word == self.tag || ALIASES.iter().any(|tags| tags.contains(&&*word));
                return match after_code.or(indented) {
                    Some(earlier) if may_open && (is_language || word.chars().all(char::is_alphanumeric)) => earlier,
                    None if may_open && is_language => start..start,
                    _ => place,
                };
            }
        }
        after_code.or(indented).unwrap_or(end..end)
    }

    /// The first fence that is long enough and outside quotation marks.
    fn fence_in(&self, line: &str) -> Option<Range<usize>> {
        static TOKEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#""[^"]*"|'[^']*'|`{3,}|[~^]{3,}"#).expect("a valid pattern"));
        let is_fence = |token: &str| token.starts_with(self.fence) && !token.contains('^');
        TOKEN.find_iter(line).find(|token| is_fence(token.as_str())).map(|token| token.range())
    }
}

/// Drops blank lines at both ends, and the one space that a tokenizer puts before a first word. An indent stays.
pub fn trimmed(code: &str) -> String {
    let first_word = code.len() - code.trim_start().len();
    let code = code[code[..first_word].rfind('\n').map_or(0, |end| end + 1)..].trim_end();
    let has_one_space = |line: &&str| line.starts_with(' ') && !line[1..].starts_with(char::is_whitespace);
    let is_stray = has_one_space(&code) && code.lines().filter(has_one_space).count() == 1;
    code[usize::from(is_stray)..].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code_in(text: &str, language: &str) -> (String, bool) {
        Wanted::new(Some(language), WhichBlock::First).code_in(text)
    }

    #[test]
    fn a_closing_fence_counts_whatever_touches_it() {
        for end in ["</response>", "</answer>\n", ".", "Done", "**", "python", " It's `x`.", "Or:\n```python\ny\n```"] {
            for block in ["```python\nx = 'a'\n```", "<answer>```py\r\nx = 'a'```", "> ~~~\n> x = 'a'\n> ~~~"] {
                let is_outranked = block.contains('~') && end.contains("```");
                let expected = if is_outranked { "y" } else { "x = 'a'" };
                assert_eq!(code_in(&format!("{block}{end}"), "python"), (expected.into(), true), "{block}{end}");
            }
        }
        for text in ["x = 1\n```</answer>", "x = 1```</answer>", "x = 1\n```Done"] {
            assert_eq!(code_in(text, "python"), ("x = 1".into(), false), "{text}");
        }
    }

    #[test]
    fn the_last_block_is_the_last_closed_one_in_the_language() {
        let wanted = Wanted::new(None, WhichBlock::Last);
        for text in [
            "```python\na\n```\n<answer>```python\nb\n```</answer>",
            "```python\na```\nBetter: ```py\nb```\n```text\nlog\n```",
            "```python\na\n```python\nb\n```\n```python\ncut(",
            "```\na\n```\n```\nb\n```",
        ] {
            assert_eq!(wanted.code_in(text), ("b".into(), true), "{text}");
        }
    }

    #[test]
    fn code_that_mentions_a_fence_is_not_stored_in_one() {
        let wanted = Wanted::new(None, WhichBlock::First);
        for text in ["```python\nx\n```", "\n```\nx", "Here it is:\n```py\nx\n```\nDone."] {
            assert_eq!(wanted.stored_in(text).as_deref(), Some("x"), "{text}");
        }
        for text in ["x", "s = '''\n```py\nx\n```\n'''", "# ```py\n# x\n# ```\ny", "/*\n```\nx\n```\n*/", "s = '```'"] {
            assert_eq!(wanted.stored_in(text), None, "{text}");
        }
    }

    #[test]
    fn the_first_block_in_the_language_wins_then_the_first_block_then_the_text() {
        let docstring = "def f():\n    '''\n    ```\n    f()\n    ```\n    '''";
        let headed = format!("\"\"\"Usage:\n```python\nf()\n```\n\"\"\"\n{docstring}");
        let cases = [
            ("Here:\n```python\nx = 1\n```\nDone ```py\ny\n```", "x = 1", true),
            ("```text\nlog\n```\n```Python\nx = 1\n```", "x = 1", true),
            ("```js\nx = 1\n```\n```\ny\n```", "x = 1", true),
            ("Use ```this``` one:\r\n```py\r\nx = 1\r\n```\r\n", "x = 1", true),
            ("```python\nx = 1```", "x = 1", true),
            ("```python\nx = 1```\nUse:\n```python\ny\n```", "x = 1", true),
            ("```python\nx = 1\n``` That is all.", "x = 1", true),
            ("Fixed: ```python\nx = 1\n```\nDone", "x = 1", true),
            ("```python\nx = '```' + y\n```", "x = '```' + y", true),
            ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''", true),
            ("1. Fix:\n   ```python\n   def f():\n       pass\n   f()\n   ```", "def f():\n    pass\nf()", true),
            ("> ```python\n> x = 1\n> ```", "x = 1", true),
            ("<answer>\n```python\nx = a < b\n```\n</answer>", "x = a < b", true),
            ("~~~python\nx = 1\n~~~", "x = 1", true),
            (&format!("```python\n{docstring}\n```"), docstring, true),
            ("In a ```python block:\n```python\nx = 1\n```", "x = 1", true),
            ("I will open it with ```python\nHere:\n```python\nx = 1\n```", "x = 1", true),
            ("Here\n```\n```python\nx = 1\n```", "x = 1", true),
            ("x = 1\n```\nUse it so:\n```python\ny\n```", "x = 1", false),
            ("```python\n    return x\n```", "    return x", true),
            ("x = 1\n```", "x = 1", false),
            ("x = 1\n```\nThis sets x.", "x = 1", false),
            ("Here:\n```\nx = (", "x = (", false),
            ("```python\ndef f(", "def f(", false),
            ("```python\n```", "", false),
            ("    a[n]\n    ~~~~^^^\nIndexError\n```python\nx = 1\n```", "x = 1", true),
            ("~~~\na + b\n~~~^~~\n~~~\n~~~python\nx = 1\n~~~", "x = 1", true),
            ("<answer>\n    ```python\nif x:\n    y\n    ```\n</answer>", "if x:\n    y", true),
            ("  ```python\n  s = '''\nflush'''\n  y\n  ```", "s = '''\nflush'''\ny", true),
            ("```python\n```\nOr rather:\n```python\nx = 1\n```", "x = 1", true),
            ("```python\n\n```\n```\nx = 1\n```", "x = 1", true),
            (docstring, docstring, false),
            (&headed, &headed, false),
            (&format!("{docstring}\nFixed:\n```python\nx = 1\n```"), "x = 1", true),
            ("\"\"\"\n```python\ndef f(): pass\n```\n\"\"\"", "def f(): pass", true),
            ("```python", "", false),
            (" x = 1\n", "x = 1", false),
            ("\n\tif x:\n\t\ty\n", "\tif x:\n\t\ty", false),
        ];
        for (text, code, valid) in cases {
            let (found, closed) = code_in(text, "python");
            assert_eq!((found.as_str(), closed && !found.is_empty()), (code, valid), "{text:?}");
        }
        assert_eq!(code_in("```python\nx\n```\n```SQLite\nSELECT 1\n```", "sql"), ("SELECT 1".into(), true));
    }
}
