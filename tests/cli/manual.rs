//! The manual against the binary.

use std::fmt::Write;

use regex::Regex;
use serde_json::Value;

use crate::support::{Project, assert_contains, files_in, read, root};

fn pages() -> Vec<(String, String)> {
    let names = files_in("docs", "md").into_iter().chain(["README.md".into(), "experiments/data/README.md".into()]);
    names.map(|name| (name.clone(), read(&name))).collect()
}

/// Each fenced block's opening words and text.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    let block = Regex::new(r"(?ms)^```(\w[^\n]*)\n(.*?)^```$").unwrap();
    block.captures_iter(page).map(|found| found.extract().1.into()).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap();
    let anchor = |heading: &str| {
        heading.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for (name, page) in pages() {
        for found in link.captures_iter(&page) {
            let target = if found[1].is_empty() {
                root().join(&name)
            } else {
                root().join(&name).with_file_name("").join(&found[1])
            };
            assert!(target.exists(), "{name}: {}", &found[0]);
            let Some(wanted) = found.get(2) else { continue };
            let text = std::fs::read_to_string(target).unwrap();
            let mut headings =
                text.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches(['#', ' ']));
            assert!(headings.any(|heading| anchor(heading) == wanted.as_str()), "{name}: {}", &found[0]);
        }
    }
}

#[test]
fn every_example_has_only_commands_flags_and_keys_that_exist() {
    let project = Project::new();
    for (name, page) in pages() {
        for (opening, text) in blocks(&page) {
            if opening.starts_with("toml") {
                let mut settings: toml::Table = text.parse().unwrap_or_else(|error| panic!("{name}: {error}"));
                settings.remove("extends");
                settings.remove("unset");
                project.write("c.toml", settings.to_string());
                // Keys are checked as each layer is read, and this one comes last.
                project.runner("check c.toml --set no_more=1").refuses(&["unknown key `no_more`"]);
            }
            for line in text.lines().filter_map(|line| line.trim_start_matches('!').strip_prefix("runner ")) {
                let words = Vec::from_iter(line.split(" #").next().unwrap().split_whitespace());
                let help = project.runner(&format!("{} --help", words[0])).ok().stdout;
                assert_contains(&help, &Vec::from_iter(words.into_iter().filter(|word| word.starts_with("--"))));
            }
        }
    }
}

#[test]
fn the_guides_work_as_written() {
    ["docs/your-own-tasks.md", "docs/from-trl.md"].into_iter().for_each(follow);
}

fn follow(guide: &str) {
    let (project, page) = (Project::new(), read(guide));
    let mut printed = String::new();
    for (opening, text) in blocks(&page) {
        match opening.split_once(" title=") {
            Some((_, file)) => project.write(file, text),
            None if opening == "text" => assert_contains(&printed, &[text.trim()]),
            None => {
                let run = |line: &str| project.runner(&line["runner ".len()..]).set("model.name=./model").ok().stdout;
                printed = text.lines().map(run).collect();
            }
        }
    }
    assert_contains(&printed, &["completed after 2 steps"]);
}

/// The forms that a key may take.
fn forms(schema: &Value) -> Vec<&Value> {
    schema["anyOf"].as_array().map_or(vec![schema], |all| all.iter().flat_map(forms).collect())
}

fn takes(form: &Value) -> String {
    let bounds = [("minimum", "≥"), ("exclusiveMinimum", ">"), ("maximum", "≤"), ("exclusiveMaximum", "<")];
    let bounds = Vec::from_iter(bounds.iter().filter_map(|(name, sign)| Some(format!(" {sign} {}", form.get(name)?))));
    let choices = form["enum"].as_array().into_iter().flatten().chain(form.get("const"));
    let choices = Vec::from_iter(choices.map(|choice| format!("`{}`", choice.as_str().unwrap())));
    match form["type"].as_str() {
        _ if !choices.is_empty() => choices.join(", "),
        Some("array") => format!("list of {}", Vec::from_iter(forms(&form["items"]).into_iter().map(takes)).join(", ")),
        Some("object") => "table".into(),
        Some(kind) => kind.to_owned() + &bounds.join(" and"),
        None => "anything".into(),
    }
}

fn about(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|")
}

/// A section for the table at `key`, and for each one in it. `inherited` is what the key above says of it.
fn describe(page: &mut String, key: &str, schema: &Value, inherited: &str) {
    let (all, lead) = (forms(schema), [about(schema), inherited.to_owned()].into_iter().find(|text| !text.is_empty()));
    let variants = Vec::from_iter(all.iter().copied().filter(|form| form["properties"].is_object()));
    if variants.is_empty() {
        let named = all.iter().map(|form| &form["additionalProperties"]).filter(|entry| entry.is_object());
        return named.for_each(|entry| describe(page, &format!("{key}.<name>"), entry, &about(schema)));
    }
    let title = if key.is_empty() { "The top level".to_owned() } else { format!("`[{key}]`") };
    write!(page, "\n## {title}\n{}", lead.map_or(String::new(), |lead| format!("\n{lead}\n"))).unwrap();
    let type_of = |variant: &Value| variant["properties"]["type"]["const"].as_str().map(|name| format!("`{name}`"));
    if variants.len() > 1 {
        page.push_str("\n| `type` | Meaning |\n|---|---|\n");
        variants
            .iter()
            .for_each(|variant| writeln!(page, "| {} | {} |", type_of(variant).unwrap(), about(variant)).unwrap());
    }
    // Keys that several types have alike are listed once.
    let mut keys: Vec<((&String, &Value), Vec<String>)> = Vec::new();
    for variant in &variants {
        for entry in variant["properties"].as_object().unwrap().iter().filter(|(name, _)| *name != "type") {
            match keys.iter_mut().find(|(other, _)| *other == entry) {
                Some((_, types)) => types.extend(type_of(variant)),
                None => keys.push((entry, Vec::from_iter(type_of(variant)))),
            }
        }
    }
    page.push_str("\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n");
    let mut inner = String::new();
    for ((name, schema), types) in keys {
        let before = inner.len();
        if name != "profiles" {
            describe(&mut inner, format!("{key}.{name}").trim_start_matches('.'), schema, "");
        }
        let only = if (1..variants.len()).contains(&types.len()) {
            format!(" (in {})", types.join(", "))
        } else {
            String::new()
        };
        let takes = Vec::from_iter(forms(schema).into_iter().map(takes)).join(" or ");
        let default =
            schema.get("default").filter(|value| **value != "").map_or(String::new(), |value| format!("`{value}`"));
        if inner.len() == before || !only.is_empty() {
            writeln!(page, "| `{name}`{only} | {takes} | {default} | {} |", about(schema)).unwrap();
        }
    }
    page.push_str(&inner);
}

#[test]
fn the_key_reference_is_current() {
    let mut page =
        "# Every key\n\nThis page is generated from the schema, by `UPDATE=1 cargo test --release key_reference`.\n"
            .to_owned();
    let mut schema = Project::new().runner("schema").json();
    schema["description"] = Value::Null;
    describe(&mut page, "", &schema, "");
    page = page.replace("\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n\n", "\n");
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(root().join("docs/keys.md"), &page).unwrap();
    }
    assert!(read("docs/keys.md") == page, "run `UPDATE=1 cargo test --release key_reference`");
}
