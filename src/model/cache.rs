//! Forward passes that keep their keys and values for later ones. The caller decides which rows hold what.
//!
//! On a GPU, decoding is bound by launches. So the first step is recorded as a graph, and later ones replay it on new
//! inputs. Once rows have finished, the graph still computes as many, and the spare ones see and store nothing.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::decoder::{Activations, Embedded, Pass, Policy};
use super::layer::Context;
use super::trace::{Stowed, Trace};
use crate::kernels::{Attention, Graph, Kv};

pub struct Cache<'a> {
    policy: Policy<'a>,
    /// Declared before `layers`, which it refers to.
    recorded: Option<Recorded>,
    layers: Vec<Kv>,
    trace: Option<&'a mut Trace>,
}

struct Recorded {
    graph: Box<dyn Graph>,
    inputs: Embedded,
    logits: Tensor,
}

impl Recorded {
    fn replay(&self, Embedded { x, rotation, spans }: &Embedded) -> candle_core::Result<Tensor> {
        let inputs = &self.inputs;
        let floats = [(&inputs.x, x), (&inputs.rotation.cos, &rotation.cos), (&inputs.rotation.sin, &rotation.sin)];
        inputs.spans.iter().try_for_each(Tensor::zero_set)?;
        for (input, new) in floats.into_iter().chain(inputs.spans.as_ref().zip(spans.as_ref())) {
            input.slice_set(new, 0, 0)?;
        }
        self.graph.replay()?;
        self.logits.narrow(0, 0, x.dim(0)?)
    }
}

impl<'a> Cache<'a> {
    /// With a `trace`, every pass's activations are kept there too.
    pub fn new(policy: Policy<'a>, rows: usize, trace: Option<&'a mut Trace>) -> Result<Self> {
        let zeros = || Tensor::zeros((rows, policy.decoder.shape.kv_width()), DType::F32, policy.kernels().device());
        let layers = policy.decoder.layers.iter().map(|_| Ok(Kv { keys: zeros()?, values: zeros()? }));
        Ok(Self { policy, recorded: None, layers: layers.collect::<Result<_>>()?, trace })
    }

    /// Stores the pass's keys and values, and computes nothing more.
    pub fn prefill(&mut self, pass: &Pass) -> Result<()> {
        self.run_and_trace(pass, &self.policy.embed(pass)?, false)?;
        Ok(crate::system::interrupt::check()?)
    }

    /// Stores them, and returns the logits of each token's successor. Those last until the next call.
    pub fn decode(&mut self, pass: &Pass) -> Result<Tensor> {
        crate::system::interrupt::check()?;
        let (policy, inputs) = (self.policy, self.policy.embed(pass)?);
        if let Some(recorded) = self.recorded.as_ref().filter(|recorded| recorded.logits.dims()[0] >= pass.len()) {
            return Ok(recorded.replay(&inputs)?);
        }
        let head = |hidden: Tensor| policy.head().forward(policy, &policy.decoder.norm.forward(policy, &hidden)?);
        let logits = head(self.run_and_trace(pass, &inputs, true)?)?;
        let graph = policy.kernels().record(&|| head(self.run(pass, &inputs, true, None)?), &logits)?;
        self.recorded = graph.map(|graph| Recorded { graph, inputs, logits: logits.clone() });
        Ok(logits)
    }

    /// Tells the trace which rows hold a finished completion, before they are used again.
    pub fn finish(&mut self, number: usize, prompt: Range<usize>, own: Range<usize>) {
        if let Some(trace) = &mut self.trace {
            trace.add_sequence(number, [prompt, own]);
        }
    }

    fn run_and_trace(&mut self, pass: &Pass, inputs: &Embedded, to_the_end: bool) -> Result<Tensor> {
        let mut stowed = self.trace.is_some().then(Vec::new);
        let output = self.run(pass, inputs, to_the_end, stowed.as_mut())?;
        if let Some((trace, layers)) = self.trace.as_mut().zip(stowed) {
            trace.add_pass(&pass.segments, layers, output.clone());
        }
        Ok(output)
    }

    fn run(
        &self,
        pass: &Pass,
        inputs: &Embedded,
        to_the_end: bool,
        mut stowed: Option<&mut Vec<Stowed>>,
    ) -> candle_core::Result<Tensor> {
        let (policy, segments, spans) = (self.policy, &pass.segments, inputs.spans.as_ref());
        let (context, mut x) = (Context { policy, pass, rotation: &inputs.rotation }, inputs.x.clone());
        for (index, (layer, stored)) in policy.decoder.layers.iter().zip(&self.layers).enumerate() {
            // A long prefill gives up here, and its caller reports why.
            if !to_the_end && crate::system::interrupt::check().is_err() {
                break;
            }
            let (projected, mut second_half) = (layer.project(context, &x)?, None);
            policy.kernels().store(&stored.keys, &projected.kv.keys, segments, spans)?;
            policy.kernels().store(&stored.values, &projected.kv.values, segments, spans)?;
            if to_the_end || index + 1 < self.layers.len() {
                let (queries, head_dim) = (&projected.queries, policy.decoder.shape.head_dim);
                let input = Attention { queries, own: stored, prefix: Some(stored), segments, spans, head_dim };
                let attended = policy.kernels().attention(&input)?;
                second_half = Some(layer.mix(context, &x, &attended.output).map(|mixed| (attended, mixed))?);
            }
            let activations = Activations { projected, second_half };
            if let Some(stowed) = &mut stowed {
                stowed.push(Stowed::new(policy, &x, &activations)?);
            }
            if let Some((_, mixed)) = &activations.second_half {
                x = layer.output(context, mixed)?;
            }
        }
        Ok(x)
    }
}
