//! Learning from a teacher's answers and from its log-probs.

use serde_json::json;

use crate::support::{Project, model};

/// Trains a whole model with another shape and a padded head to answer "yes", in the folder `teacher`.
fn with_teacher(template: Option<&str>) -> Project {
    let project = Project::new();
    model::write(&project.path("base"), json!({"vocab_size": 272, "hidden_size": 128, "tie_word_embeddings": false}));
    template
        .iter()
        .for_each(|template| project.patch("base/tokenizer_config.json", json!({"chat_template": template})));
    for folder in ["base", "model"] {
        project.patch(&format!("{folder}/generation_config.json"), json!({"eos_token_id": []}));
    }
    // The student stops only at the end of its turn.
    project.patch("model/tokenizer_config.json", json!({"eos_token": "<|im_end|>"}));
    project.extend("unset = ['grpo', 'lora']\nsft = { completion = 'yes', max_steps = 30, learning_rate = 3e-3 }");
    project.runner("run b.toml --out taught --set model.name=./base").ok();
    std::fs::rename(project.path("taught/final"), project.path("teacher")).unwrap();
    project
}

const OTHER_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}\
                              {% if add_generation_prompt %}assistant:{% endif %}";
const STUDENT: &str = r#"
unset = ["grpo", "lora"]
teacher.name = "./teacher"
reward.solved_when = "answer.text | trim == 'yes'"
eval.suites.all = { split = "train", max_completion_length = 12 }
"#;

fn assert_answers_and_stops(project: &Project) {
    let suite = &project.json("run/summary.json")["suites"]["all"];
    assert_eq!(
        json!([suite["baseline"]["solved"], suite["final"]["solved"], suite["final"]["clipped_ratio"]]),
        json!([0, 12, 0.0])
    );
}

#[test]
fn distillation_teaches_the_answer_and_to_stop_although_the_teacher_ends_with_another_token() {
    let project = with_teacher(Some(OTHER_TEMPLATE));
    let table = "distill = { max_steps = 150, prompts_per_step = 4, num_generations = 32, max_completion_length = 6, \
                 learning_rate = 3e-3 }";
    project.extend(&format!("{STUDENT}{table}"));
    project.runner("run b.toml --out run").ok();
    let kl = project.series("run", "distill", "loss");
    assert!(kl[149] < 0.3 * kl[0], "{kl:?}");
    assert_answers_and_stops(&project);
}

#[test]
fn a_teacher_with_another_tokenizer_gives_answers_but_no_logprobs() {
    let project = with_teacher(Some(OTHER_TEMPLATE));
    let mut tokenizer = project.json("model/tokenizer.json");
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.values_mut().for_each(|id| *id = json!(255 - id.as_u64().unwrap()));
    project.write("model/tokenizer.json", tokenizer.to_string());

    project.extend(&format!("{STUDENT}distill.max_completion_length = 8"));
    project.runner("plan b.toml").refuses(&["the teacher has another tokenizer", "rft.answers_from"]);
    let table = "rft = { answers_from = 'teacher', max_steps = 30, max_completion_length = 8, learning_rate = 3e-3 }";
    project.extend(&format!("{STUDENT}{table}"));
    project.runner("run b.toml --out run").ok();
    assert_answers_and_stops(&project);
    project.runner("plan b.toml --set rft.max_turns=2").refuses(&["a teacher answers in one turn"]);
    project.runner("plan b.toml --set rft.max_completion_length=400").ok();
    project.patch("teacher/config.json", json!({"max_position_embeddings": 64}));
    project.runner("plan b.toml --set rft.max_completion_length=400").refuses(&["the teacher takes 64 in all"]);
}

#[test]
fn the_teacher_counts_in_the_memory_plan_and_must_stay_the_same() {
    let project = with_teacher(None);
    project
        .extend("teacher.name = './teacher'\ndistill = { max_steps = 2, max_completion_length = 8, save_steps = 1 }");
    let weights = |arguments: &str| {
        project.runner(&format!("plan {arguments} --json")).json()["estimate"]["weights_bytes"].as_u64().unwrap()
    };
    let [alone, small, both] = ["a.toml", "b.toml --set teacher.quantization=nf4", "b.toml"].map(weights);
    assert!(alone < small && small < both, "{alone} {small} {both}");

    project.runner("run b.toml --out run --set teacher.quantization=int8").ok();
    project
        .runner("resume run --from 1 --out other --set teacher.name=./base")
        .refuses(&["`teacher.name`", "are not those"]);
    std::fs::rename(project.path("teacher"), project.path("moved")).unwrap();
    project.runner("resume run --from 1 --out moved-run --set teacher.name=./moved").ok();
    project.assert_same_run("run", "moved-run");
}

#[test]
fn tokens_that_the_teacher_lacks_end_what_is_learned_of_an_answer() {
    let project = Project::with_model(json!({"vocab_size": 512}));
    model::write(&project.path("teacher"), json!({}));
    project.extend("unset = ['grpo', 'reward']\nteacher.name = './teacher'\ndistill = { max_steps = 2, max_completion_length = 8 }");
    let printed = project.runner("run b.toml --out run").ok();
    assert!(project.series("run", "distill", "grad_norm").iter().all(|norm| *norm > 0.0));
    assert!(!printed.stderr.contains("warning"), "{}", printed.stderr);
}
