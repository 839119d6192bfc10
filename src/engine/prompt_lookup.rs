//! Guesses a completion's next tokens by looking its last ones up in what came before. A repair mostly copies its prompt.

/// The fewest matching tokens that are worth a guess, and the most that are looked for.
const LEAST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 12;

/// What followed the longest earlier occurrence of the end of `history`, or the latest such. A short match gives few tokens.
pub fn draft(history: &[u32], most: usize) -> &[u32] {
    let matching = |end: &usize| {
        let pairs = history[..*end].iter().rev().zip(history.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(earlier, last)| earlier == last).count()
    };
    match (1..history.len()).filter(|_| most > 0).max_by_key(matching).map(|end| (end, matching(&end))) {
        Some((end, length)) if length >= LEAST_MATCH => &history[end..history.len().min(end + most.min(length))],
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use super::draft;

    #[test]
    fn it_continues_the_longest_match() {
        let history = [1, 2, 3, 4, 5, 6, 7, 9, 2, 3, 8, 1, 2, 3];
        assert_eq!(draft(&history, 9), [4, 5, 6]);
        assert_eq!(draft(&history, 1), [4]);
        assert_eq!(draft(&history[..10], 9), [4, 5]);
        assert_eq!(draft(&[7, 7, 7], 9), [7]);
        for (history, most) in [(&history[..], 0), (&history[..9], 9), (&[1], 9)] {
            assert_eq!(draft(history, most), [0; 0]);
        }
    }
}
