//! Ending a generation's text at a string. Text that may be the start of one is held back until that is known.

use isobit_core::{Result, ensure};

const MAX_STRINGS: usize = 64;
const MAX_STRING_BYTES: usize = 1024;

pub(crate) fn check(strings: &[String]) -> Result<()> {
    ensure!(
        strings.len() <= MAX_STRINGS,
        "there can be up to {MAX_STRINGS} stop strings, not {}",
        strings.len()
    );
    ensure!(
        strings.iter().all(|string| (1..=MAX_STRING_BYTES).contains(&string.len())),
        "a stop string must have from 1 to {MAX_STRING_BYTES} bytes"
    );
    Ok(())
}

#[derive(Clone, Default)]
pub(crate) struct StopFilter {
    held: String,
}

impl StopFilter {
    /// Adds a token's text. Gives the text that can be shown, and whether a stop string follows it.
    pub(crate) fn push(&mut self, strings: &[String], text: &str, is_last: bool) -> (String, bool) {
        self.held += text;
        if let Some(start) = strings.iter().filter_map(|string| self.held.find(string)).min() {
            self.held.truncate(start);
            return (std::mem::take(&mut self.held), true);
        }
        let may_start_one = |&start: &usize| {
            !is_last && strings.iter().any(|string| string.starts_with(&self.held[start..]))
        };
        let shown = self.held.char_indices().map(|(start, _)| start).find(may_start_one);
        let held = self.held.split_off(shown.unwrap_or(self.held.len()));
        (std::mem::replace(&mut self.held, held), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_before_the_first_stop_string_however_it_is_cut() {
        let strings = ["aab".to_string(), "éb".to_string()];
        let mut random = isobit_ops::host::Random::new(2, 0);
        for _ in 0..2000 {
            let mut piece = || {
                String::from_iter((0..random.below(4)).map(|_| ['a', 'b', 'é'][random.below(3)]))
            };
            let pieces = [piece(), piece(), piece(), piece()];
            let whole = pieces.concat();
            let first = strings.iter().filter_map(|string| whole.find(string)).min();

            let mut filter = StopFilter::default();
            let mut shown = String::new();
            let stopped = pieces.iter().enumerate().any(|(number, piece)| {
                let (text, stops) = filter.push(&strings, piece, number == 3);
                shown += &text;
                stops
            });
            assert_eq!(
                (&*shown, stopped),
                (&whole[..first.unwrap_or(whole.len())], first.is_some()),
                "{pieces:?}"
            );
        }
    }
}
