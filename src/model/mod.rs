//! The language model: its files, its tokenizer, and one decoder for Llama and Qwen, forward and backward.

pub mod adapter;
mod build;
mod cache;
mod decoder;
mod files;
mod layer;
mod linear;
mod params;
mod rope;
pub mod save;
mod scoring;
mod shape;
mod text;
mod trace;

pub use build::{Blueprint, Mode, Storage};
pub use cache::Cache;
pub use decoder::{Decoder, Keep, Pass, Policy};
pub use files::{Repository, TensorFiles, write_tensors};
pub use params::{Grads, ParamInfo, Params};
pub use scoring::{Family, Position, Scoring, head_rows, prompts_together};
pub use shape::Shape;
pub use text::{Labelled, Tokenizer};
pub use trace::Trace;

#[cfg(test)]
mod tests;
