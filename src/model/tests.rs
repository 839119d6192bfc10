//! The hand-written backward pass against finite differences, in every mode.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use serde_json::json;

use super::*;
use crate::config::{Lora, Quantization};
use crate::kernels::{self, Precision};
use crate::math::seed::Seed;
use crate::system::progress::{Progress, Silent};

fn random(name: &str, shape: &[usize], bound: f32) -> Tensor {
    Tensor::from_vec(Seed::new(0).of(name).spread(shape.iter().product(), bound), shape, &Device::Cpu).unwrap()
}

fn load(family: &str, mode: Mode, kernels: Arc<dyn kernels::Kernels>) -> (Decoder, Params, Vec<ParamInfo>) {
    let config = json!({
        "model_type": family, "vocab_size": 21, "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "head_dim": 6,
        "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": family == "qwen2", "mlp_bias": true,
    });
    let shape = Shape::from_fields(config.as_object().unwrap().clone()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let weight = |name: &str, shape| (random(name, shape, 0.5) + f64::from(name.contains("norm"))).unwrap();
    write_tensors(file.path(), shape.tensors().iter().map(|spec| (spec.name.clone(), weight(&spec.name, &spec.shape))))
        .unwrap();
    let storage = Storage { precision: Precision::F32, quantization: Quantization::None, double_quant: false };
    let (blueprint, progress): (_, Progress) = (Blueprint { shape, mode, storage }, Arc::new(Silent));
    let (model, layout) =
        (blueprint.load(&TensorFiles::open(file.path()).unwrap(), kernels, &progress).unwrap(), blueprint.trainable());
    let adapter = || Params(layout.iter().map(|info| random(&info.name, &info.shape, 0.3)).collect());
    (model.decoder, if let Mode::Full = blueprint.mode { model.params } else { adapter() }, layout)
}

/// A weighted sum of log-probs, and its gradient.
fn differentiate(policy: Policy) -> (f64, Grads) {
    let families = [
        Family {
            prompt: &[3, 1, 4, 1, 5],
            completions: vec![&[9, 2, 6], &[5], &[3, 5, 8, 9]],
            dropout: Some(Seed::new(1)),
            rollout: None,
        },
        Family { prompt: &[7], completions: vec![&[20, 0]], dropout: Some(Seed::new(2)), rollout: None },
    ];
    let (mut loss, mut grads) = (0.0, Grads::zero(policy.params));
    let mut visit = |at: Position, token: &crate::kernels::TokenStats| {
        let slope = 0.7 - (at.family + at.completion + at.token) as f32 / 3.0;
        loss += f64::from(slope * token.logprob + 0.5 * token.entropy);
        crate::kernels::TokenGrads { logprob: slope, entropy: 0.5 }
    };
    let scoring = Scoring { temperature: 0.9, micro_batch_size: 2, group_size: 3, checkpointing: false };
    policy.backpropagate(&families, scoring, &mut visit, &mut grads).unwrap();
    (loss, grads)
}

#[test]
fn every_gradient_matches_finite_differences() {
    const STEP: f64 = 2e-3;
    let lora = Mode::Adapter(Lora { r: 3, alpha: 5.0, dropout: 0.3, ..Lora::default() });
    for (family, mode) in [("llama", Mode::Full), ("qwen2", Mode::Full), ("qwen3", Mode::Full), ("qwen3", lora)] {
        for kernels in kernels::available() {
            let (decoder, params, layout) = load(family, mode.clone(), kernels);
            let (_, grads) = differentiate(Policy { decoder: &decoder, params: &params });
            for (index, (info, grad)) in layout.iter().zip(grads.0).enumerate() {
                let direction = random("direction", &info.shape, 1.0);
                let [ahead, behind] = [STEP, -STEP].map(|step| {
                    let mut moved = Params(params.0.clone());
                    moved.0[index] = (&params.0[index] + (&direction * step).unwrap()).unwrap();
                    differentiate(Policy { decoder: &decoder, params: &moved }).0
                });
                let ours =
                    f64::from((grad.unwrap() * direction).unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap());
                let measured = (ahead - behind) / (2.0 * STEP);
                assert!(
                    (ours - measured).abs() < 3e-3 + 5e-3 * ours.abs(),
                    "{family} {}: {ours} against {measured}",
                    info.name
                );
            }
        }
    }
}
