//! The report for a terminal.

use std::fmt::{self, Write};

use super::errors::short;
use super::{Outcome, Report, Status, printable};

/// An outcome in a few words.
pub(super) fn cell(outcome: &Outcome) -> String {
    match (&outcome.status, &outcome.errors) {
        (Status::Failed(_), _) => "FAILED".into(),
        (Status::Skipped(_), _) => "skipped".into(),
        (Status::Passed, errors) => {
            let grade = if outcome.grade == isobit_core::Grade::Exact { "ok" } else { "bounded" };
            let error = errors
                .as_ref()
                .map_or(String::new(), |errors| format!(", {} ULP", short(errors.worst_ulps())));
            let offered = if outcome.declined > 0 {
                format!(" of {}", outcome.cases + outcome.declined)
            } else {
                String::new()
            };
            format!("{grade} {}{offered}{error}", outcome.cases)
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (devices, rows) = self.matrix();
        let mut lines: Vec<Vec<String>> =
            vec![[""].iter().chain(&devices).map(ToString::to_string).collect()];
        for (name, cells) in rows {
            let cells = cells
                .iter()
                .map(|index| index.map_or(String::new(), |index| cell(&self.outcomes[index])));
            lines.push([name.to_string()].into_iter().chain(cells).collect());
        }
        let width = |column: usize| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0) + 2
        };
        let widths: Vec<usize> = (0..=devices.len()).map(width).collect();

        let mut text = String::new();
        for line in &lines {
            let padded: String =
                line.iter().zip(&widths).map(|(cell, &width)| format!("{cell:<width$}")).collect();
            writeln!(text, "{}", padded.trim_end())?;
        }
        writeln!(
            text,
            "\nCells count the cases passed, out of those offered if any were declined.\nULP is the worst error on ordinary data; the reference's is against f64."
        )?;
        self.devices
            .iter()
            .try_for_each(|(name, description)| writeln!(text, "{name}: {description}"))?;
        if !self.energy.is_empty() {
            super::energy::write_table(&mut text, &self.energy)?;
        }
        for outcome in &self.outcomes {
            outcome
                .skip()
                .map(|reason| {
                    writeln!(text, "skipped {} on {}: {reason}", outcome.name, outcome.device)
                })
                .transpose()?;
        }
        for (outcome, failure) in
            self.outcomes.iter().filter_map(|outcome| Some((outcome, outcome.failure()?)))
        {
            writeln!(
                text,
                "\nFAILED {} on {}\n  {}",
                outcome.name,
                outcome.device,
                failure.to_string().replace('\n', "\n  ")
            )?;
        }
        write!(
            f,
            "{}\n{} passed, {} failed, {} skipped",
            printable(&text),
            self.passed(),
            self.failed(),
            self.skipped()
        )
    }
}
