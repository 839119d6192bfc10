//! What the loss must know of whole sequences, or of the whole batch, before it can give any token its slope.
//! That takes a forward pass of its own, so it is made only where a setting needs it.

use anyhow::Result;

use super::loss::Sequence;
use super::{Round, Sample};
use crate::config::{Grpo, ImportanceSampling};
use crate::kernels::TokenStats;

/// For one sample.
pub struct Survey {
    /// The tokens that the loss mask covers.
    pub length: usize,
    /// For each token, whether it is covered and has an entropy within `top_entropy_quantile`.
    pub entropy_mask: Vec<bool>,
    /// Only with sequence-level importance sampling.
    pub sequence: Option<Sequence>,
}

/// By group and sample. `forward` gives each token's figures under the current weights.
pub fn survey(
    round: &Round,
    settings: &Grpo,
    forward: impl FnOnce() -> Result<Vec<Vec<Vec<TokenStats>>>>,
) -> Result<Vec<Vec<Survey>>> {
    let samples = || round.groups.iter().flat_map(|group| &group.samples);
    let by_sequence = settings.importance_sampling_level == ImportanceSampling::Sequence;
    let is_needed =
        settings.top_entropy_quantile < 1.0 || by_sequence && samples().any(|sample| !sample.old.is_empty());
    let stats = Vec::from_iter(is_needed.then(forward).transpose()?.into_iter().flatten().flatten());
    let entropies = samples().zip(&stats).flat_map(|(sample, stats)| stats.iter().zip(&sample.covered));
    let entropies = entropies.filter(|(_, is_covered)| **is_covered).map(|(token, _)| token.entropy);
    let least = quantile(entropies.collect(), 1.0 - settings.top_entropy_quantile);

    let mut stats = stats.iter();
    let mut survey = |Sample { covered, old, .. }: &Sample| {
        let stats = stats.next().map_or(&[][..], Vec::as_slice);
        let is_kept =
            |at: usize| covered[at] && stats.get(at).zip(least).is_none_or(|(token, least)| token.entropy >= least);
        let entropy_mask = Vec::from_iter((0..covered.len()).map(is_kept));
        let [length, kept] = [covered, &entropy_mask].map(|mask| mask.iter().filter(|is_in| **is_in).count());
        let gaps = stats.iter().zip(old).zip(covered).filter(|(_, is_covered)| **is_covered);
        let log_ratio = gaps.map(|((token, old), _)| f64::from(token.logprob - old)).sum::<f64>() / length as f64;
        let sequence = by_sequence.then_some(Sequence { log_ratio, kept_share: kept as f64 / length as f64 });
        Survey { length, entropy_mask, sequence }
    };
    Ok(round.groups.iter().map(|group| group.samples.iter().map(&mut survey).collect()).collect())
}

/// With linear interpolation, as `torch.quantile`.
fn quantile(mut values: Vec<f32>, share: f64) -> Option<f32> {
    values.sort_unstable_by(f32::total_cmp);
    let rank = share * values.len().checked_sub(1)? as f64;
    let (low, high) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    Some(low + (high - low) * rank.fract() as f32)
}

#[cfg(test)]
mod tests {
    use super::quantile;

    #[test]
    fn a_quantile_lies_between_its_neighbours() {
        let quantiles = [0.0, 0.5, 0.75, 1.0].map(|share| quantile(vec![4.0, 0.0, 2.0], share));
        assert_eq!(quantiles, [0.0, 2.0, 3.0, 4.0].map(Some));
        assert_eq!(quantile(Vec::new(), 0.5), None);
    }
}
