//! The content of the user's own scoring code: reward functions, graders, checkers, commands, tools and a repository,
//! and what those import.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use crate::config::{CommandLine, Environment, Experiment, Term};
use crate::services::Services;

const SCRIPT_ENDINGS: [&str; 7] = ["py", "sh", "bash", "js", "mjs", "rb", "pl"];

/// By the key that names the code: each file's BLAKE3 hash, by its path from the code's own folder.
pub type Scripts = BTreeMap<String, BTreeMap<String, String>>;

pub fn hash(experiment: &Experiment, services: &Services) -> Result<Scripts> {
    let beside = |file: &Path| (file.with_file_name(""), vec![file.to_owned()]);
    let env = match &experiment.env {
        Environment::Grader { grader, readable, .. } => {
            Some((grader.file.with_file_name(""), [std::slice::from_ref(&grader.file), readable].concat()))
        }
        Environment::Stdio { tests, .. } => tests.checker.as_ref().map(|checker| beside(&checker.file)),
        Environment::Command { program, .. } => {
            Some((program.folder.clone(), named_by(&program.command, &program.folder)))
        }
        Environment::None
        | Environment::PythonTests { .. }
        | Environment::Repository { .. }
        | Environment::Openenv { .. } => None,
    };
    let terms = experiment.reward.terms.iter().filter_map(|(name, term)| match term {
        Term::Python { function, .. } => Some((format!("reward.terms.{name}"), beside(&function.file))),
        _ => None,
    });
    let tools = experiment.tools.iter().flat_map(|tools| &tools.functions);
    let tools = tools.map(|function| (format!("tools.{}", function.name), beside(&function.file)));
    let all = env.map(|env| ("env".to_owned(), env)).into_iter().chain(terms).chain(tools);
    let mut scripts = Scripts::from_iter(all.map(|(key, (folder, files))| (key, follow(&folder, files))));
    if let Environment::Repository { .. } = experiment.env {
        scripts.insert("env".into(), [("the repository".to_owned(), services.codebase()?.hash())].into());
    }
    scripts.retain(|_, files| !files.is_empty());
    Ok(scripts)
}

/// Each file that differs, with the key that names it.
pub fn changed(then: &Scripts, now: &Scripts) -> Vec<String> {
    let differing =
        then.iter().filter_map(|(key, then)| Some((key, then, now.get(key)?))).flat_map(|(key, then, now)| {
            let names = std::collections::BTreeSet::from_iter(then.keys().chain(now.keys()));
            names
                .into_iter()
                .filter(|name| then.get(*name) != now.get(*name))
                .map(move |name| format!("{name} (`{key}`)"))
        });
    differing.collect()
}

/// A command's other words may name files that it writes.
fn named_by(command: &CommandLine, folder: &Path) -> Vec<PathBuf> {
    let words = match command {
        CommandLine::Shell(line) => shlex::split(line).unwrap_or_default(),
        CommandLine::Words(words) => words.clone(),
    };
    let script = |(index, word): (usize, &String)| match Path::new(word).extension().and_then(|ending| ending.to_str())
    {
        _ if index > 0 && words[index - 1] == "-m" => Some(folder.join(word.replace('.', "/") + ".py")),
        Some(ending) if SCRIPT_ENDINGS.contains(&ending) => Some(folder.join(word)),
        _ => word.starts_with("./").then(|| folder.join(word)).filter(|_| index == 0),
    };
    words.iter().enumerate().filter_map(script).filter(|path| path.is_file()).collect()
}

fn follow(root: &Path, mut left: Vec<PathBuf>) -> BTreeMap<String, String> {
    let (root, mut hashes) = (root.canonicalize().unwrap_or_else(|_| root.to_owned()), BTreeMap::new());
    let mut seen = std::collections::HashSet::new();
    while let Some(path) = left.pop() {
        let Some(path) = path.canonicalize().ok().filter(|path| seen.insert(path.clone())) else { continue };
        let inside = std::fs::read_dir(&path).into_iter().flatten().flatten();
        left.extend(inside.filter(|entry| entry.file_name() != "__pycache__").map(|entry| entry.path()));
        let mut hash = blake3::Hasher::new();
        if std::fs::File::open(&path).and_then(|file| hash.update_reader(file).map(drop)).is_err() {
            continue;
        }
        // A file outside the folder is named alone, so that no name tells where the project lies.
        let name = path.strip_prefix(&root).ok().or(path.file_name().map(Path::new)).unwrap_or(&path);
        hashes.insert(name.display().to_string(), hash.finalize().to_string());
        if path.extension().is_some_and(|ending| ending == "py") {
            left.extend(used_by(&std::fs::read_to_string(&path).unwrap_or_default(), &path, &root));
        }
    }
    hashes
}

/// The local modules that Python source imports. If it writes no file, also the files that it names.
fn used_by(source: &str, file: &Path, root: &Path) -> Vec<PathBuf> {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"(?m)(?:^|[:;])[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^#;\n]*)",
            r#"["']([\w./ -]+\.\w+)["']"#,
            r#"write|dump|save|to_csv|to_json|Handler|basicConfig|(?i:insert\s)|["'][wax][bt+]*["']"#,
        ]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
    });
    let ([imports, names, writes], mut used) = (&*PATTERNS, Vec::new());
    for import in imports.captures_iter(source) {
        let part = |index| import.get(index).map_or("", |part| part.as_str());
        let starts = match part(1).len() {
            0 => vec![root, file.parent().unwrap_or(root)],
            dots => Vec::from_iter(file.ancestors().nth(dots)),
        };
        let imported = part(3).trim_matches(['(', ')']).split(',').filter_map(|name| name.split_whitespace().next());
        for (name, start) in imported.flat_map(|name| starts.iter().map(move |start| (name, start))) {
            let mut path = start.to_path_buf();
            for step in part(2).split('.').chain(name.split('.')).filter(|step| !step.is_empty()) {
                path.push(step);
                used.extend([path.with_extension("py"), path.join("__init__.py")]);
            }
        }
    }
    if !writes.is_match(source) {
        used.extend(names.captures_iter(source).map(|name| file.with_file_name(&name[1])));
    }
    used.retain(|path| path.is_file());
    used
}
