//! The figures that describe a step's episodes, under TRL's names.

use super::advantage::scored;
use crate::config::Grpo;
use crate::math::stats::{deviation, mean, mean_with_unscored};
use crate::rollout::{Episode, Stop, can_be_solved};
use crate::store::Metrics;

pub fn describe(episodes: &[Episode], settings: &Grpo) -> Metrics {
    let mut metrics = Metrics::default();
    let rewards: Vec<Option<f64>> = episodes.iter().map(|episode| episode.reward).collect();
    let scored_episodes: Vec<&Episode> = episodes.iter().filter(|episode| episode.stop != Some(Stop::Error)).collect();
    metrics
        .set("reward", mean_with_unscored(rewards.iter().flatten().copied(), episodes.len() - scored_episodes.len()));
    metrics.set("reward_std", deviation(&scored(&rewards)));
    for name in scored_episodes[0].verdict().terms.keys() {
        let values: Vec<f64> = scored_episodes.iter().filter_map(|episode| episode.verdict().terms[name]).collect();
        metrics.set(format!("rewards/{name}/mean"), mean(values.iter().copied()));
        metrics.set(format!("rewards/{name}/std"), deviation(&values));
    }
    let is_flat = |group: &[Option<f64>]| deviation(&scored(group)).is_none_or(|spread| spread == 0.0);
    metrics
        .set("frac_reward_zero_std", mean(rewards.chunks(settings.num_generations).map(|group| is_flat(group).into())));
    metrics.set(
        "solve_rate",
        mean(episodes.iter().map(|episode| episode.verdict().solved.into())).filter(|_| can_be_solved(episodes)),
    );
    metrics.set("errors", episodes.len() - scored_episodes.len());
    if settings.max_turns > 1 {
        metrics.set("turns", mean(scored_episodes.iter().map(|episode| episode.turns.len() as f64)));
    }

    let completions = || episodes.iter().flat_map(Episode::completions);
    let tokens: usize = completions().map(|completion| completion.tokens.len()).sum();
    metrics.set("entropy", completions().map(|completion| completion.entropy).sum::<f64>() / tokens as f64);
    let drafted: usize = completions().map(|completion| completion.drafted).sum();
    metrics.set("completions/drafted_ratio", drafted as f64 / tokens as f64);
    metrics.set("completions/clipped_ratio", mean(completions().map(|completion| (!completion.stopped).into())));
    for (name, only_stopped) in [("length", false), ("terminated_length", true)] {
        let lengths = || {
            completions()
                .filter(|completion| completion.stopped || !only_stopped)
                .map(|completion| completion.tokens.len())
        };
        metrics.set(format!("completions/mean_{name}"), mean(lengths().map(|length| length as f64)));
        metrics.set(format!("completions/min_{name}"), lengths().min());
        metrics.set(format!("completions/max_{name}"), lengths().max());
    }

    let logged = || episodes.iter().flat_map(|episode| &episode.turns).flat_map(|turn| &turn.verdict.logged);
    for (name, _) in logged().filter(|(name, _)| !["phase", "step", "stage"].contains(&name.as_str())) {
        let values = || logged().filter(|(other, _)| other == name).map(|(_, value)| *value);
        metrics.0.entry(name.clone()).or_insert_with(|| mean(values()).into());
    }
    metrics
}
