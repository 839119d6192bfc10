//! Loads a checkpoint into a decoder, one tensor at a time, so that a quantized model is never whole in floats.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;

use super::layer::Layer;
use super::linear::{Adapter, Linear, Matrix, Norm, Vector};
use super::params::{ParamId, ParamInfo, Params};
use super::shape::{self, Role, TensorSpec};
use super::{Decoder, Shape, TensorFiles, adapter};
use crate::config::{Lora, Projection, Quantization};
use crate::error::{Refusal, refusal};
use crate::kernels::quant::{BYTE_BLOCK, NF4_BLOCK};
use crate::kernels::{Encoding, Kernels, Precision, Stored};
use crate::system::progress::{Progress, Unit};

/// Which weights are trained.
#[derive(Clone, Debug)]
pub enum Mode {
    Adapter(Lora),
    Full,
    /// None, which is all that evaluating a plain model needs.
    Frozen,
}

/// How frozen weights are held.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub precision: Precision,
    pub quantization: Quantization,
    pub double_quant: bool,
}

/// All that is known of a model before its weights are read.
#[derive(Clone)]
pub struct Blueprint {
    pub shape: Shape,
    pub mode: Mode,
    pub storage: Storage,
}

pub struct Model {
    pub decoder: Decoder,
    /// In [`Mode::Full`], the checkpoint's weights. An adapter is made or read apart.
    pub params: Params,
    /// A hash of the checkpoint's tensors.
    pub fingerprint: String,
}

impl Blueprint {
    pub fn trainable(&self) -> Vec<ParamInfo> {
        match &self.mode {
            Mode::Adapter(lora) => adapter::layout(&self.shape, lora),
            Mode::Full => {
                self.shape.tensors().into_iter().map(|spec| ParamInfo { name: spec.name, shape: spec.shape }).collect()
            }
            Mode::Frozen => Vec::new(),
        }
    }

    pub fn parameter_count(&self) -> usize {
        self.shape.tensors().iter().map(TensorSpec::count).sum()
    }

    /// The quantization that loading applies to a tensor. A 4-bit checkpoint keeps its own choices.
    fn quantization(&self, spec: &TensorSpec) -> Quantization {
        let applies = spec.role == Role::Projection && self.shape.quantization_config.is_none();
        if applies { self.storage.quantization } else { Quantization::None }
    }

    pub fn check_blocks(&self) -> Result<(), Refusal> {
        let is_ragged = |spec: &TensorSpec| {
            self.quantization(spec) == Quantization::Nf4 && !spec.shape[1].is_multiple_of(NF4_BLOCK)
        };
        self.shape.tensors().into_iter().find(is_ragged).map_or(Ok(()), |TensorSpec { name, shape, .. }| {
            let problem =
                format!("`nf4` needs rows of whole {NF4_BLOCK}-weight blocks, and `{name}` has rows of {}", shape[1]);
            Err(refusal(problem).help("use `int8` or `none`"))
        })
    }

    /// The bytes that the frozen weights take, and the most that loading them takes. A GPU gets them ready for use.
    pub fn frozen_bytes(&self, headers: &TensorFiles, on_gpu: bool) -> (usize, usize) {
        let (mut held, mut peak) = (0, 0);
        for spec in self.shape.tensors() {
            let (count, info) = (spec.count(), headers.info(&spec.name));
            let is_bf16 = info.map_or(self.shape.dtype == "bfloat16", |info| info.dtype == safetensors::Dtype::BF16);
            let presumed_four_bit = spec.role == Role::Projection && self.shape.quantization_config.is_some();
            let is_four_bit = info.map_or(presumed_four_bit, |_| headers.is_four_bit(&spec.name));
            let blocks = count / NF4_BLOCK;
            let nf4 = count / 2 + if self.storage.double_quant { blocks + 4 * blocks / BYTE_BLOCK } else { 4 * blocks };
            let read = if is_four_bit { nf4 } else { count * if is_bf16 { 2 } else { 4 } };
            let kept = match self.quantization(&spec) {
                _ if matches!(self.mode, Mode::Full) => 0,
                Quantization::Nf4 => nf4,
                Quantization::Int8 => count + 4 * spec.shape[0],
                Quantization::None if spec.role == Role::Vector => 4 * count,
                Quantization::None if self.storage.precision != Precision::F32 => read.min(2 * count),
                Quantization::None if on_gpu && !is_four_bit => 4 * count,
                Quantization::None => read,
            };
            held += kept;
            peak = peak.max(held + if on_gpu { 0 } else { read });
        }
        (held, peak)
    }

    /// A tensor as the decoder holds it, apart from rounding to the products' precision.
    pub(super) fn quantize(&self, spec: &TensorSpec, stored: Stored) -> Stored {
        match self.quantization(spec) {
            Quantization::Nf4 => stored.to_nf4(self.storage.double_quant),
            Quantization::Int8 => stored.to_int8(),
            Quantization::None => stored,
        }
    }

    /// Refuses a missing, misshapen or unexpected tensor, before any is read.
    pub fn check_tensors(&self, files: &TensorFiles) -> Result<(), Refusal> {
        let specs = self.shape.tensors();
        specs
            .iter()
            .filter(|spec| !files.is_four_bit(&spec.name))
            .try_for_each(|spec| files.check_shape(&spec.name, &spec.shape))?;
        let is_expected = |name: &str| {
            let owner = name.split_once(".weight.").map(|(module, _)| format!("{module}.weight"));
            let is_derived = name == shape::HEAD || name.ends_with("rotary_emb.inv_freq");
            is_derived
                || owner.is_some_and(|owner| files.is_four_bit(&owner))
                || specs.iter().any(|spec| spec.name == name)
        };
        let unexpected = files.names().find(|name| !is_expected(name));
        unexpected
            .map_or(Ok(()), |name| Err(files.refuse(name, "has no place in the model that config.json describes")))
    }

    pub fn load(&self, files: &TensorFiles, kernels: Arc<dyn Kernels>, progress: &Progress) -> Result<Model> {
        self.check_tensors(files)?;
        let (specs, mut fingerprint) = (self.shape.tensors(), blake3::Hasher::new());
        let mut parts = Parts { blueprint: self, matrices: HashMap::new(), vectors: HashMap::new(), adapters: 0 };
        let mut params = Params::default();
        progress.begin("load", Unit::Tensors, 0, specs.len() as u64);
        for (index, spec) in specs.into_iter().enumerate() {
            let stored = files.weight(&spec.name, &spec.shape)?;
            stored.hash_into(&mut fingerprint);
            let tensor = |stored: Stored| Tensor::from_vec(stored.to_f32(), spec.shape.clone(), kernels.device());
            let trained = matches!(self.mode, Mode::Full).then_some(ParamId(index));
            let (matrix, vector) = match trained {
                Some(id) => {
                    params.0.push(tensor(stored)?);
                    (Some(Matrix::Trained(id)), Some(Vector::Trained(id)))
                }
                None if spec.role == Role::Vector => (None, Some(Vector::Frozen(tensor(stored)?))),
                None => {
                    let mut stored = self.quantize(&spec, stored);
                    if matches!((self.storage.precision, &stored.encoding), (Precision::Bf16, Encoding::F32)) {
                        stored = stored.to_bf16();
                    }
                    (Some(Matrix::Frozen(kernels.freeze(stored, self.storage.precision)?)), None)
                }
            };
            parts.matrices.extend(matrix.map(|matrix| (spec.name.clone(), matrix)));
            parts.vectors.extend(vector.map(|vector| (spec.name, vector)));
            progress.advance(index as u64 + 1, "");
        }
        progress.end();
        Ok(Model { decoder: parts.assemble(kernels)?, params, fingerprint: fingerprint.finalize().to_string() })
    }
}

/// Loaded tensors by name, until each is put in its place.
struct Parts<'a> {
    blueprint: &'a Blueprint,
    matrices: HashMap<String, Matrix>,
    vectors: HashMap<String, Vector>,
    /// Adapters placed so far. Their weights are numbered as in [`adapter::layout`].
    adapters: usize,
}

impl Parts<'_> {
    fn assemble(mut self, kernels: Arc<dyn Kernels>) -> Result<Decoder> {
        let shape = self.blueprint.shape.clone();
        let frequencies = Tensor::new(shape.rope_parameters.frequencies(shape.head_dim), kernels.device())?;
        Ok(Decoder {
            kernels,
            precision: self.blueprint.storage.precision,
            frequencies,
            embed_tokens: self.matrices.remove(shape::EMBEDDING).expect("in every shape"),
            layers: (0..shape.num_hidden_layers).map(|index| self.layer(index)).collect(),
            norm: Norm(self.vectors.remove(shape::FINAL_NORM).expect("in every shape")),
            lm_head: self.matrices.remove(shape::HEAD),
            shape,
        })
    }

    fn layer(&mut self, index: usize) -> Layer {
        let [input, post_attention, q_norm, k_norm] =
            shape::norm_names(index).map(|name| self.vectors.remove(&name).map(Norm));
        let [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj] =
            Projection::ALL.map(|which| self.linear(index, which));
        let (input_layernorm, post_attention_layernorm) = input.zip(post_attention).expect("in every shape");
        Layer {
            input_layernorm,
            q_proj,
            k_proj,
            v_proj,
            q_norm,
            k_norm,
            o_proj,
            post_attention_layernorm,
            gate_proj,
            up_proj,
            down_proj,
        }
    }

    fn linear(&mut self, layer: usize, projection: Projection) -> Linear {
        let module = shape::module_name(layer, projection);
        let adapter = match &self.blueprint.mode {
            Mode::Adapter(lora) if lora.targets().contains(&projection) => {
                let [a, b] = [0, 1].map(|half| ParamId(2 * self.adapters + half));
                self.adapters += 1;
                Some(Adapter { a, b, scale: lora.scale(), dropout: lora.dropout })
            }
            _ => None,
        };
        let weight = self.matrices.remove(&format!("{module}.weight")).expect("in every shape");
        Linear { weight, bias: self.vectors.remove(&format!("{module}.bias")), adapter }
    }
}
