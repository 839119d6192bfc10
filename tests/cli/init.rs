use std::path::Path;

use crate::support::{Project, Runner, assert_contains};

fn init(project: &Project, folder: &str, preset: &str) -> Runner {
    std::fs::create_dir_all(project.path(folder)).unwrap();
    Runner::new(&project.path(folder), &format!("init {preset}"))
}

#[test]
fn every_listed_experiment_is_written_with_all_that_it_needs() {
    let project = Project::new();
    let listing = project.runner("init").ok().stdout;
    let names = Vec::from_iter(listing.lines().skip(1).filter_map(|line| line.split_whitespace().next()));
    assert_eq!(names.len(), crate::support::files_in("experiments", "toml").len());
    let schema = project.runner("schema").ok().stdout;
    for name in names {
        let printed = init(&project, name, name).ok().stdout;
        let file = project.path(name).join(printed.split_whitespace().last().unwrap());
        let text = std::fs::read_to_string(&file).unwrap();
        let named = text.lines().next().unwrap().strip_prefix("#:schema ").unwrap();
        assert!(std::fs::read_to_string(file.with_file_name("").join(named)).unwrap() == schema, "{name}");
        assert!(!text.contains("experiments/"), "{text}");

        // This reads the tasks, graders and functions, and stops at the answers before it needs any package or server.
        let mut score = project.runner("score --answers none.jsonl --set sandbox.requirements=[]");
        score.0.arg(&file);
        if !name.ends_with("-remote") {
            score.refuses(&["cannot read none.jsonl"]);
        }
    }
    assert_eq!(project.list("quickstart"), ["data", "quickstart.toml", "runner.schema.json"]);
    assert_eq!(project.list("quickstart/data"), ["quickstart.jsonl", "quickstart_extra.jsonl"]);
    Runner::new(&project.path("quickstart"), "run quickstart.toml --smoke --set model.name=../model").ok();
    assert!(Path::new(&project.list("quickstart/runs")[0]).to_string_lossy().starts_with("quickstart-"));
}

#[test]
fn init_never_overwrites_what_was_changed() {
    let project = Project::new();
    init(&project, "here", "Quickstart.toml").ok();
    init(&project, "here", "quickstart").ok();
    project.write("here/quickstart.toml", "seed = 7");
    init(&project, "here", "quickstart").refuses(&["quickstart.toml exists"]);
    let printed = init(&project, "here", "learning-rate-by-rank").ok();
    assert_contains(&printed.stderr, &["keeping your quickstart.toml"]);
    assert_contains(&printed.stdout, &["runner sweep sweeps/learning-rate-by-rank.toml"]);
    assert_eq!(project.text("here/quickstart.toml"), "seed = 7");

    init(&project, "empty", "quikstart").refuses(&["did you mean `quickstart`"]);
    assert!(project.list("empty").is_empty());
}

#[test]
fn bash_completes_commands_and_flags() {
    let project = Project::new();
    project.write("runner.bash", project.runner("completions bash").ok().stdout);
    let script =
        "source runner.bash; COMP_WORDS=(runner run --sm) COMP_CWORD=2; _runner runner --sm run; echo $COMPREPLY";
    let output = std::process::Command::new("bash").current_dir(project.path("")).args(["-c", script]).output();
    assert_eq!(output.unwrap().stdout, b"--smoke\n");
    for shell in ["zsh", "fish"] {
        assert_contains(&project.runner(&format!("completions {shell}")).ok().stdout, &["resume", "smoke"]);
    }
}
