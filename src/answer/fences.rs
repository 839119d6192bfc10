//! Finds code between Markdown fences, by CommonMark's rules.

use std::sync::LazyLock;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use regex::Regex;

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

pub struct Block {
    tag: String,
    pub body: String,
    /// The text before it, if it is the first.
    lead: String,
    is_closed: bool,
}

impl Block {
    pub fn is_in(&self, language: &str) -> bool {
        let language = language.trim().to_lowercase();
        self.tag == language || ALIASES.iter().any(|tags| tags.contains(&&*language) && tags.contains(&&*self.tag))
    }
}

/// The first block fenced as `language`, else the first block, else the whole text; and whether a fence closed it.
pub fn code_in(text: &str, language: &str) -> (String, bool) {
    let blocks = blocks(text, language);
    let Some(block) = blocks.iter().find(|block| block.is_in(language)).or(blocks.first()) else {
        return (trimmed(text), false);
    };
    // A prompt that opens the block leaves the model to write only the closing fence.
    let before = block.lead.trim_end();
    let follows_code = !before.is_empty() && (block.body.trim().is_empty() || !before.ends_with([':', '.', '!', '*']));
    match block.tag.is_empty() && !block.is_closed && follows_code {
        true => (trimmed(before), false),
        false => (trimmed(&block.body), block.is_closed),
    }
}

/// With a fence that the text cannot close.
pub fn fenced(tag: &str, text: &str) -> String {
    let fence = "`".repeat(3.max(1 + text.split(|c| c != '`').map(str::len).max().unwrap_or(0)));
    format!("{fence}{tag}\n{text}\n{fence}")
}

/// Models also put a fence on a line with prose or code. Those count where they give a better block in `language`.
pub fn blocks(text: &str, language: &str) -> Vec<Block> {
    static SHARES_A_LINE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?mR)^(?:([^`\n]*[^`\s])[ \t]*(`{3,}[\w+#-]*)[ \t]*|[ \t]*(`{3,})[ \t]+(\S.*)|[ \t]+(`{3,}[\w+#-]*))$",
        )
        .expect("a valid pattern")
    });
    let rank = |blocks: &[Block]| {
        let rank = |block: &Block| 1 + 2 * u8::from(block.is_in(language)) + u8::from(block.is_closed);
        blocks.iter().find(|block| block.is_in(language)).or(blocks.first()).map_or(0, rank)
    };
    let (strict, lenient) = (parse(text), parse(&SHARES_A_LINE.replace_all(text, "$1$3\n$2$4$5")));
    if rank(&lenient) > rank(&strict) { lenient } else { strict }
}

fn parse(text: &str) -> Vec<Block> {
    // Tags such as `<answer>` would open an HTML block, which hides fences, and the library drops a lone carriage
    // return. Offsets stay the same.
    let without_html = Vec::from_iter(text.split("\r\n").map(|part| part.replace(['<', '\r'], "x"))).join("\r\n");
    let (mut blocks, mut open) = (Vec::new(), None);
    for (event, range) in Parser::new(&without_html).into_offset_iter() {
        match (event, &mut open) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), _) => {
                let tag = info.split([' ', '\t', ':', ',']).next().unwrap_or_default().to_lowercase();
                let first_line = text[range.clone()].split_inclusive('\n').next().unwrap_or_default();
                let lead = text[..if blocks.is_empty() { range.start } else { 0 }].to_owned();
                let block = Block { tag, body: String::new(), lead, is_closed: false };
                open = Some((block, range.start + first_line.len()));
            }
            (Event::Text(piece), Some((block, end))) => {
                block.body += if range.is_empty() { &piece } else { &text[range.clone()] };
                *end = range.end;
            }
            (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take().map(|(block, end)| {
                let source = &text[range.clone()];
                let fence = &source[..source.len() - source.trim_start_matches(['`', '~']).len()];
                // Another opening fence inside it shows that the model had meant it to end before.
                let runs_on = block.body.lines().any(|line| line.starts_with(fence));
                Block { is_closed: text[end.min(range.end)..range.end].contains(fence) && !runs_on, ..block }
            })),
            _ => {}
        }
    }
    blocks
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

    #[test]
    fn the_first_block_in_the_language_wins_then_the_first_block_then_the_text() {
        let docstring = "def f():\n    '''\n    ```\n    f()\n    ```\n    '''";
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
            ("```python\n    return x\n```", "    return x", true),
            ("x = 1\n```", "x = 1", false),
            ("x = 1\n```\nThis sets x.", "x = 1", false),
            ("Here:\n```\nx = (", "x = (", false),
            ("```python\ndef f(", "def f(", false),
            ("```python\n```", "", false),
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
