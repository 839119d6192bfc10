use serde_json::json;

use crate::support::Project;

#[test]
fn later_layers_win_and_the_plan_names_each_origin() {
    let project = Project::new();
    project.extend("[profiles.cpu.grpo]\ntop_k = 1\nbeta = 0.1\nepsilon = 0.1\ntop_p = 0.1\ntemperature = 0.1\n");
    project.write(
        "sub/c.toml",
        "extends = \"../b.toml\"\ngrpo = { beta = 0.2, epsilon = 0.2 }\n[profiles.cpu.grpo]\nepsilon = 0.3\n",
    );
    let runner = project.runner("plan sub/c.toml --json --set grpo.temperature=0.5");
    let plan =
        runner.env("RUNNER__GRPO__TOP_P", "0.4").env("RUNNER__GRPO__TEMPERATURE", "0.4").env("RUNNER_NAME", "x").json();
    let expected = [
        ("max_steps", json!(3), "a.toml:9"),
        ("top_k", json!(1), "b.toml:3"),
        ("beta", json!(0.2), "sub/c.toml:2"),
        ("epsilon", json!(0.3), "sub/c.toml:4"),
        ("top_p", json!(0.4), "environment variable RUNNER__GRPO__TOP_P"),
        ("temperature", json!(0.5), "--set grpo.temperature"),
        ("loss_type", json!("dapo"), "default"),
        ("micro_batch_size", json!(8), "planner"),
    ];
    for (key, value, origin) in expected {
        assert_eq!(plan["experiment"]["grpo"][key], value, "{key}");
        assert!(plan["origins"][format!("grpo.{key}")].as_str().unwrap().ends_with(origin), "{key}");
    }
    assert_eq!((&plan["experiment"]["name"], &plan["profile"]["name"]), (&json!("c"), &json!("cpu")));
}

#[test]
fn tables_merge_arrays_replace_and_a_changed_type_replaces_its_table() {
    let project = Project::new();
    project.extend(
        "lora.target_modules = [\"q_proj\", \"v_proj\"]\nreward.terms.size = { type = \"regex\", pattern = \"x\" }",
    );
    let plan = project.runner("plan b.toml --json").set("lora.target_modules=[\"up_proj\"]").json();
    assert_eq!(plan["experiment"]["lora"]["target_modules"], json!(["up_proj"]));
    assert_eq!(plan["experiment"]["lora"]["alpha"], 16.0);
    assert_eq!(plan["experiment"]["reward"]["terms"]["size"].get("value"), None);
}

#[test]
fn unset_removes_keys_and_refuses_unknown_ones() {
    let project = Project::new();
    project.extend("unset = [\"lora\", \"eval.patience\"]");
    let plan = project.runner("plan b.toml --json --unset grpo.learning_rate").json();
    assert_eq!(plan["model"]["trainable_parameters"], plan["model"]["parameters"]);
    assert_eq!(plan["experiment"]["grpo"]["learning_rate"], 1e-6);
    project.runner("check a.toml --unset lorra").refuses(&["`lorra`", "--unset", "did you mean `lora`"]);
    project.runner("check a.toml --unset tasks.al").refuses(&["`tasks.al`", "did you mean `all`"]);
}

#[test]
fn an_override_is_text_where_text_is_expected() {
    let project = Project::new();
    let plan = project
        .runner("plan a.toml --json --set name=007.50 --set reward.terms.size.value=1")
        .set("prompt.system=Be = brief.")
        .json();
    assert_eq!(plan["experiment"]["name"], "007.50");
    assert_eq!(plan["experiment"]["reward"]["terms"]["size"]["value"], "1");
    assert_eq!(plan["experiment"]["prompt"]["system"], "Be = brief.");
}

#[test]
fn an_unknown_key_refuses_wherever_it_is_written() {
    let project = Project::new();
    let said = ["unknown key `grpo.num_generation`", "did you mean `num_generations`?"];
    let refused = |runner: crate::support::Runner, place: &str| runner.refuses(&[said[0], said[1], place]);
    refused(project.runner("run a.toml --set grpo.num_generation=2"), "--> --set grpo.num_generation");
    refused(project.runner("run a.toml").env("RUNNER__GRPO__NUM_GENERATION", "2"), "RUNNER__GRPO__NUM_GENERATION");
    project.extend("\n[profiles.gpu]\ngrpo.num_generation = 2");
    refused(project.runner("run b.toml"), "--> b.toml:4");
    project.extend("[grpo]\nnum_generation = 2");
    project.write("c.toml", "extends = \"b.toml\"\nunset = [\"grpo\"]");
    refused(project.runner("run c.toml"), "--> b.toml:3");
    project.extend("reward.terms.size.wieght = 2");
    project.runner("run b.toml").refuses(&["`reward.terms.size.wieght`", "b.toml:2", "`weight`"]);
    assert!(!project.path("runs").exists());
}

#[test]
fn bad_values_are_refused_with_their_place_and_cause() {
    let project = Project::new();
    let cases = [
        ("grpo.num_generations = 1", "`grpo.num_generations` must be at least 2, not 1"),
        ("grpo.temperature = 0", "must be above 0"),
        ("grpo.beta = nan", "`grpo.beta` must be a number"),
        ("grpo.max_steps = \"ten\"", "must be a whole number, not \"ten\""),
        ("grpo.loss_type = \"ppo\"", "expected one of `dapo`, `grpo`, `dr_grpo`"),
        ("lora.target_modules = [\"lm_head\"]", "cannot be `lm_head`"),
        ("lora.target_modules = []", "must not be empty"),
        ("schema_version = 2", "reads up to 1"),
        ("env = { type = \"python_tests\", function = \"f\" }", "either `env.cases` or `env.asserts`"),
        ("reward.terms.more = { weight = 1 }", "`reward.terms.more` needs a `type`"),
        ("answer = { type = \"text\", language = \"c\" }", "unknown key `answer.language`"),
        ("grpo.min_completion_length = 13", "is above `grpo.max_completion_length` (12)"),
        ("prompt.text = \"x\"", "cannot go with"),
        ("reward = { min = 1, max = 0 }", "is above `reward.max`"),
        ("reward.terms.tests = { type = \"pass_rate\" }", "no tests are run"),
        ("reward.terms.size = { type = \"regex\", pattern = \"(\" }", "unclosed group"),
        ("eval.every_steps = 2", "nothing to evaluate"),
        ("eval.suites.mine.limit = 2", "the suite `mine` has no tasks"),
        (
            "grpo = { per_device_train_batch_size = 4, gradient_accumulation_steps = 6, num_generations = 8 }",
            "`prompts_per_step = 3`",
        ),
        ("grpo.warmup_ratio = 0.1", "`warmup_steps = 0.1`"),
        ("name = \"unclosed", "invalid TOML"),
    ];
    for (settings, cause) in cases {
        project.extend(settings);
        project.runner("check b.toml").refuses(&[cause, "--> b.toml:2"]);
    }
    project.runner("check a.toml --profile t4").refuses(&["no profile `t4`"]);
    project.runner("check a.toml --set seed").refuses(&["has no value"]);
}

#[test]
fn missing_files_and_cycles_are_refused() {
    let project = Project::new();
    project.runner("run nothing.toml").refuses(&["cannot read nothing.toml"]);
    project.write("b.toml", "\nextends = \"gone.toml\"");
    project.runner("run b.toml").refuses(&["cannot read gone.toml", "b.toml:2"]);
    project.write("gone.toml", "extends = \"b.toml\"");
    project.runner("run b.toml").refuses(&["b.toml extends itself"]);
    project.extend("tasks.all.path = \"gone.jsonl\"");
    project.runner("run b.toml").refuses(&["gone.jsonl", "b.toml:2"]);
    project.extend("model.name = \"./gone\"");
    project.runner("run b.toml").refuses(&["there is no folder", "gone", "b.toml:2"]);
}

#[test]
fn paths_are_relative_to_whoever_wrote_them() {
    let project = Project::new();
    project.write("sub/c.toml", "extends = \"../a.toml\"\ntasks.more = { type = \"file\", path = \"more.jsonl\" }");
    project.write_rows("sub/more.jsonl", [json!({"text": "a"})]);
    project.write_rows("more.jsonl", [json!({"text": "a"}), json!({"text": "b"})]);
    assert_eq!(project.runner("plan sub/c.toml --json").json()["tasks"]["more"]["train"], 1);
    assert_eq!(
        project.runner("plan sub/c.toml --json --set tasks.more.path=more.jsonl").json()["tasks"]["more"]["train"],
        2
    );
}

#[test]
fn a_runs_experiment_file_repeats_the_run() {
    let project = Project::new();
    project.extend("tasks.more = { type = \"inline\", rows = [{ text = \"é\\n\", z = { b = 1, a = [1.5] } }] }\ntasks.all.holdout = 0.3");
    project.runner("run b.toml --out one").ok();
    project.runner("run one/experiment.toml --out two").ok();
    project.assert_same_run("one", "two");
    assert_eq!(project.text("one/experiment.toml"), project.text("two/experiment.toml"));
}

#[test]
fn a_choice_may_be_in_any_letter_case() {
    let project = Project::new();
    let plan = project.runner("plan a.toml --json --set grpo.loss_type=Dr_GRPO --set tasks.all.type=File").json();
    let experiment = &plan["experiment"];
    assert_eq!([&experiment["grpo"]["loss_type"], &experiment["tasks"]["all"]["type"]], ["dr_grpo", "file"]);
}

#[test]
fn a_key_of_trls_gets_its_own_advice_and_no_key_an_unrelated_one() {
    let project = Project::new();
    for (setting, advice) in [
        ("grpo.bf16=true", "`model.dtype`"),
        ("grpo.vllm_mode=colocate", "leave it out"),
        ("grpo.warmup_ratio=0.1", "`warmup_steps = 0.1`"),
        ("grpo.num_generation=4", "`num_generations`"),
    ] {
        project.runner("plan a.toml").set(setting).refuses(&[advice]);
    }
    assert!(!project.runner("plan a.toml --set grpo.max_colour=1").refuses(&["unknown key"]).contains("did you mean"));
    project.runner("run a.toml --out named --set grpo.scale_rewards=group").ok();
    project.runner("run a.toml --out true --set grpo.scale_rewards=true").ok();
    project.assert_same_run("named", "true");
}
