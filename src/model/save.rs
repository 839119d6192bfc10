//! Writes trained weights as folders that transformers and PEFT load, and reads our own back.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use serde_json::json;

use super::{Blueprint, Mode, Params, Repository, TensorFiles, adapter, write_tensors};
use crate::kernels::{Kernels, Precision};
use crate::store::{write_file, write_json};
use crate::system::progress::{Progress, Unit};

pub const CONFIG_FILES: [&str; 2] = ["config.json", "generation_config.json"];
pub const TOKENIZER_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
/// A merged model is written in shards of about this size, and only one is in memory.
const SHARD_BYTES: usize = 1 << 30;

pub fn copy_files(base: &Repository, names: &[&str], folder: &Path) -> Result<()> {
    names
        .iter()
        .try_for_each(|name| base.contents(name)?.iter().try_for_each(|bytes| write_file(&folder.join(name), bytes)))
}

/// All of a whole model's files but its weights.
fn describe_model(base: &Repository, dtype: DType, folder: &Path) -> Result<()> {
    let config = String::from_utf8(base.contents("config.json")?.ok_or_else(|| base.lacks("config.json"))?)?;
    let mut config: serde_json::Map<_, _> = serde_json::from_str(config.trim_start_matches('\u{feff}'))?;
    config.shift_remove("quantization_config");
    for key in ["dtype", "torch_dtype"] {
        config.insert(key.into(), if dtype == DType::BF16 { "bfloat16" } else { "float32" }.into());
    }
    write_json(&folder.join("config.json"), &config)?;
    copy_files(base, &["generation_config.json"], folder)?;
    copy_files(base, &TOKENIZER_FILES, folder)
}

/// Makes transformers and vLLM stop where training ended replies. A base model's own settings often lack the end of turn.
pub fn write_stop_tokens(base: &Repository, stop_tokens: &[u32], folder: &Path) -> Result<()> {
    let read = |name: &str| -> Result<serde_json::Map<_, _>> {
        let text = String::from_utf8(base.contents(name)?.unwrap_or(b"{}".into()))?;
        Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
    };
    let mut settings = read("generation_config.json")?;
    let declared =
        settings.get("eos_token_id").cloned().or(read("config.json")?.remove("eos_token_id")).unwrap_or_default();
    let mut all =
        declared.as_array().cloned().unwrap_or_else(|| Vec::from_iter((!declared.is_null()).then_some(declared)));
    let missing = Vec::from_iter(stop_tokens.iter().map(|token| json!(token)).filter(|token| !all.contains(token)));
    if missing.is_empty() {
        return Ok(());
    }
    all.extend(missing);
    settings.insert("eos_token_id".into(), all.into());
    settings.remove("_from_model_config");
    write_json(&folder.join("generation_config.json"), &settings)
}

impl Blueprint {
    /// Writes the adapter, or the whole model, with the tokenizer.
    pub fn save(&self, base: &Repository, params: &Params, folder: &Path) -> Result<()> {
        let layout = self.trainable();
        if let Mode::Adapter(lora) = &self.mode {
            adapter::write(folder, base, lora, &layout, params)?;
            return copy_files(base, &TOKENIZER_FILES, folder);
        }
        write_tensors(&folder.join("model.safetensors"), params.named(&layout))?;
        describe_model(base, DType::F32, folder)
    }

    /// Reads what [`Self::save`] wrote.
    pub fn restore(&self, folder: &Path, device: &Device) -> Result<Params> {
        let file = if let Mode::Adapter(_) = self.mode { adapter::WEIGHTS } else { "model.safetensors" };
        Params::read(&TensorFiles::open(&folder.join(file))?, &self.trainable(), device)
    }
}

/// Ranges of consecutive tensors. One that is larger than a shard gets its own.
fn cut_into_shards(sizes: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut shards, mut bytes): (Vec<Range<usize>>, _) = (Vec::new(), 0);
    for (index, size) in sizes.enumerate() {
        bytes += size;
        match shards.last_mut() {
            Some(last) if bytes <= SHARD_BYTES => last.end += 1,
            _ => {
                shards.push(index..index + 1);
                bytes = size;
            }
        }
    }
    shards
}

/// A model in floats: the base as it was trained on, quantization included, plus the adapter.
pub struct Merge<'a> {
    pub blueprint: &'a Blueprint,
    pub base: &'a Repository,
    pub files: &'a TensorFiles,
    pub adapter: &'a Params,
    pub kernels: &'a dyn Kernels,
    pub dtype: DType,
}

impl Merge<'_> {
    /// Returns the base's fingerprint, as loading it would.
    pub fn write(&self, folder: &Path, progress: &Progress) -> Result<String> {
        self.blueprint.check_tensors(self.files)?;
        let (specs, layout) = (self.blueprint.shape.tensors(), self.blueprint.trainable());
        let scale = if let Mode::Adapter(lora) = &self.blueprint.mode { lora.scale() } else { 0.0 };
        let sizes = || specs.iter().map(|spec| spec.count() * self.dtype.size_in_bytes());
        let shards = cut_into_shards(sizes());
        let (mut fingerprint, mut weight_map) = (blake3::Hasher::new(), serde_json::Map::new());
        progress.begin("merge", Unit::Tensors, 0, specs.len() as u64);
        for (index, shard) in shards.iter().enumerate() {
            let file = match shards.len() {
                1 => "model.safetensors".to_owned(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let mut tensors = Vec::new();
            for spec in &specs[shard.clone()] {
                let stored = self.files.weight(&spec.name, &spec.shape)?;
                stored.hash_into(&mut fingerprint);
                let mut weight =
                    Tensor::from_vec(self.blueprint.quantize(spec, stored).to_f32(), spec.shape.clone(), &Device::Cpu)?;
                let names = spec.name.strip_suffix(".weight").map(adapter::tensor_names);
                if let Some(a) = names.and_then(|[a, _]| layout.iter().position(|info| info.name == a)) {
                    weight = self.kernels.matmul(
                        &(&self.adapter.0[a + 1] * scale)?,
                        &self.adapter.0[a],
                        Precision::F32,
                        Some(weight),
                    )?;
                }
                tensors.push((spec.name.clone(), weight.to_dtype(self.dtype)?));
                weight_map.insert(spec.name.clone(), file.clone().into());
                progress.advance(weight_map.len() as u64, "");
            }
            write_tensors(&folder.join(file), tensors)?;
        }
        progress.end();
        if shards.len() > 1 {
            let index = json!({"metadata": {"total_size": sizes().sum::<usize>()}, "weight_map": weight_map});
            write_json(&folder.join("model.safetensors.index.json"), &index)?;
        }
        describe_model(self.base, self.dtype, folder)?;
        Ok(fingerprint.finalize().to_string())
    }
}
