//! The report for a terminal.

use std::fmt::{self, Write};

use super::declines::Decline;
use super::errors::short;
use super::{DeviceEntry, Outcome, Report, Row, Status, printable, rows};
use crate::Event;

/// The widths of a live table, which cannot wait to see its rows. A longer text pushes the rest of its row along.
const LIVE_NAME_WIDTH: usize = 28;
const LIVE_CELL_WIDTH: usize = 18;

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

/// The texts of a row: its name, and a cell for each device.
fn texts((name, cells): &Row<'_>, outcomes: &[Outcome]) -> Vec<String> {
    let cells =
        cells.iter().map(|index| index.map_or(String::new(), |index| cell(&outcomes[index])));
    [name.to_string()].into_iter().chain(cells).collect()
}

fn header(devices: &[&str]) -> Vec<String> {
    [""].iter().chain(devices).map(ToString::to_string).collect()
}

fn line(texts: &[String], widths: &[usize]) -> String {
    let padded: String =
        texts.iter().zip(widths).map(|(text, &width)| format!("{text:<width$}  ")).collect();
    format!("{}\n", padded.trim_end())
}

fn describe(devices: &[DeviceEntry]) -> String {
    devices.iter().map(|device| format!("{}: {}\n", device.name, device.description)).collect()
}

/// The table in the order in which its rows come, so that a run which is cut short has shown what it found.
/// [`Report::summary`] ends it.
#[derive(Debug, Default)]
pub struct LiveTable {
    devices: Vec<String>,
}

impl LiveTable {
    /// The lines that an event adds.
    pub fn text(&mut self, event: Event<'_>) -> String {
        if let Event::Opened(devices) = event {
            self.devices = devices.iter().map(|device| device.name.clone()).collect();
        }
        let devices: Vec<&str> = self.devices.iter().map(String::as_str).collect();
        let mut widths = vec![LIVE_NAME_WIDTH];
        widths.extend(devices.iter().map(|name| name.chars().count().max(LIVE_CELL_WIDTH)));

        let mut text = String::new();
        match event {
            Event::Opened(entries) => {
                text = format!("{}\n{}", describe(entries), line(&header(&devices), &widths))
            }
            Event::Started(_) => {}
            Event::Finished(outcomes) => {
                for row in rows(outcomes, &devices) {
                    text += &line(&texts(&row, outcomes), &widths);
                    // The summary has every failure in full.
                    let first_failure =
                        row.1.iter().flatten().find_map(|&index| outcomes[index].failure());
                    if let Some(failure) = first_failure {
                        let case = failure.call.as_deref().unwrap_or(&failure.case);
                        let place =
                            if case.is_empty() { String::new() } else { format!(", in {case}") };
                        let detail = failure.detail.lines().next().unwrap_or_default();
                        text += &format!("  {}: {detail}{place}\n", failure.check);
                    }
                }
            }
        }
        printable(&text)
    }
}

impl Report {
    /// All that follows the table: what was declined and skipped, each failure, and the counts.
    #[doc(hidden)]
    pub fn summary(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = self.write_summary(&mut text);
        printable(&text)
    }

    fn write_summary(&self, text: &mut String) -> fmt::Result {
        writeln!(
            text,
            "\nCells count the cases passed, out of those offered if any were declined."
        )?;
        writeln!(text, "ULP is the worst error on ordinary data; the reference's is against f64.")?;
        if !self.energy.is_empty() {
            super::energy::write_table(text, &self.energy)?;
        }
        let mut shown = Vec::new();
        // The reference's rows decline whatever f64 cannot check, which is nobody's choice.
        let of_kernels = self.outcomes.iter().filter(|outcome| outcome.device != crate::REFERENCE);
        for Outcome { name, declines, .. } in of_kernels {
            // A kernel usually declines alike on every device.
            if declines.0.is_empty() || shown.contains(&(name, declines)) {
                continue;
            }
            shown.push((name, declines));
            for decline in &declines.0 {
                let Decline { reason, count, first_case } = decline;
                writeln!(text, "{name} declined {count}, such as {first_case}: {reason}")?;
            }
        }
        for outcome in &self.outcomes {
            if let Some(reason) = outcome.skip() {
                writeln!(text, "skipped {} on {}: {reason}", outcome.name, outcome.device)?;
            }
        }
        for outcome in &self.outcomes {
            if let Some(failure) = outcome.failure() {
                let indented = failure.to_string().replace('\n', "\n  ");
                writeln!(text, "\nFAILED {} on {}\n  {indented}", outcome.name, outcome.device)?;
            }
        }
        write!(
            text,
            "\n{} passed, {} failed, {} skipped",
            self.passed(),
            self.failed(),
            self.skipped()
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (devices, rows) = self.matrix();
        let mut lines = vec![header(&devices)];
        lines.extend(rows.iter().map(|row| texts(row, &self.outcomes)));
        let width = |column: usize| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..=devices.len()).map(width).collect();

        let mut text = describe(&self.devices) + "\n";
        for texts in &lines {
            text += &line(texts, &widths);
        }
        write!(f, "{}{}", printable(&text), self.summary())
    }
}
