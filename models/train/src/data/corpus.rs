//! The tokens of a whole file, and its loss mask.

use std::ops::Range;

/// All the tokens of a file. The loss mask is run-length encoded, so a token takes about four bytes.
#[derive(Debug, Default)]
pub(super) struct Corpus {
    pub(super) tokens: Vec<u32>,
    /// The ranges of tokens that are scored, sorted and disjoint.
    scored: Vec<Range<usize>>,
    /// The ranges that no sequence crosses. A record gives one, or several if its chat template rewrites earlier turns.
    pub(super) documents: Vec<Range<usize>>,
    /// Ids that end the assistant's turns, and that are not yet among the model's stop tokens.
    pub(super) turn_ends: Vec<u32>,
}

impl Corpus {
    pub(super) fn push(&mut self, token: u32, is_scored: bool) {
        let position = self.tokens.len();
        self.tokens.push(token);
        if !is_scored {
            return;
        }
        match self.scored.last_mut() {
            Some(last) if last.end == position => last.end += 1,
            _ => self.scored.push(position..position + 1),
        }
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.scored.truncate(self.scored.partition_point(|range| range.start < len));
        if let Some(last) = self.scored.last_mut() {
            last.end = last.end.min(len);
        }
    }

    /// Whether the token at each of these positions is scored.
    pub(super) fn mask(&self, positions: Range<usize>) -> impl Iterator<Item = bool> {
        let first = self.scored.partition_point(|range| range.end <= positions.start);
        let mut ahead = &self.scored[first..];
        positions.map(move |position| {
            if ahead.first().is_some_and(|range| range.end <= position) {
                ahead = &ahead[1..];
            }
            ahead.first().is_some_and(|range| range.contains(&position))
        })
    }

    pub(super) fn any_scored(&self, positions: Range<usize>) -> bool {
        self.mask(positions).any(|is_scored| is_scored)
    }

    /// Cuts each document into windows that predict up to `targets` tokens, and keeps those with a scored target.
    ///
    /// Nothing predicts a window's first token, so each window starts on the last token of the one before.
    pub(super) fn windows(&self, targets: usize) -> Vec<Range<usize>> {
        let mut windows = Vec::new();
        for document in &self.documents {
            for start in (document.start..document.end - 1).step_by(targets) {
                let end = document.end.min(start.saturating_add(targets).saturating_add(1));
                if self.any_scored(start + 1..end) {
                    windows.push(start..end);
                }
            }
        }
        windows
    }
}
