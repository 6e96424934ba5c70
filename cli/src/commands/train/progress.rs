//! The progress bar and the loss curve.

use std::ops::Range;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use isobit::train::ValidationLoss;

use crate::options::progress_bar;
use crate::output;

/// Where there is no terminal for a bar, a line is written this often.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Progress {
    bar: ProgressBar,
    steps: usize,
    sums: PrefixSums,
    /// When the last line was written.
    last_line: Option<Instant>,
}

impl Progress {
    pub(super) fn new(losses: &[f32], steps: usize) -> Self {
        let bar = progress_bar("step {pos}/{len} {wide_bar} {msg}, {eta} left")
            .with_position(losses.len() as u64);
        bar.set_length(steps as u64);
        bar.reset_eta();
        Self { bar, steps, sums: PrefixSums::of(losses), last_line: None }
    }

    /// Shows the next step, and the latest loss on held-out data.
    pub(super) fn show(&mut self, loss: f32, validation: Option<&ValidationLoss>) {
        const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        const TREND_COLUMNS: usize = 20;
        self.sums.push(loss);
        let step = self.sums.steps();
        let plot = Plot::new(&self.sums, &[], TREND_COLUMNS, BLOCKS.len());
        let trend: String = plot.levels.iter().map(|&level| BLOCKS[level]).collect();
        let describe = |validation: &ValidationLoss| format!(", validation {:.4}", validation.loss);
        self.bar.set_message(format!(
            "{trend} loss {loss:.4}{}",
            validation.map(describe).unwrap_or_default()
        ));
        self.bar.set_position(step as u64);
        let is_due = self.last_line.is_none_or(|last_line| last_line.elapsed() > LINE_INTERVAL);
        let validation = validation.filter(|validation| validation.step == step).map(describe);
        if self.bar.is_hidden() && (is_due || step == self.steps || validation.is_some()) {
            output::note(format_args!(
                "step {step}/{}: loss {loss:.4}{}",
                self.steps,
                validation.unwrap_or_default()
            ));
            self.last_line = Some(Instant::now());
        }
    }
}

/// The prefix sums of the losses, from 0. With them a plot takes the same time however many steps it covers.
struct PrefixSums(Vec<f64>);

impl PrefixSums {
    fn of(losses: &[f32]) -> Self {
        let mut sums = Self(vec![0.0]);
        for &loss in losses {
            sums.push(loss);
        }
        sums
    }

    fn steps(&self) -> usize {
        self.0.len() - 1
    }

    fn push(&mut self, loss: f32) {
        self.0.push(self.0[self.steps()] + f64::from(loss));
    }

    fn mean(&self, steps: Range<usize>) -> f32 {
        ((self.0[steps.end] - self.0[steps.start]) / steps.len() as f64) as f32
    }
}

/// Mean losses in columns, each at a level from 0 at `low` to the top at `high`.
struct Plot {
    levels: Vec<usize>,
    /// For each column, the level of its last validation.
    validation_levels: Vec<Option<usize>>,
    low: f32,
    high: f32,
}

impl Plot {
    fn new(
        sums: &PrefixSums,
        validation: &[ValidationLoss],
        max_columns: usize,
        levels: usize,
    ) -> Self {
        let steps = sums.steps();
        let columns = max_columns.min(steps);
        let mean = |column| sums.mean(steps * column / columns..steps * (column + 1) / columns);
        let means: Vec<f32> = (0..columns).map(mean).collect();
        let validation = validation
            .iter()
            .filter(|point| point.loss.is_finite() && (1..=steps).contains(&point.step));
        let all = means.iter().copied().chain(validation.clone().map(|point| point.loss));
        let low = all.clone().fold(f32::INFINITY, f32::min);
        let high = all.fold(f32::NEG_INFINITY, f32::max);
        let level = |mean: &f32| {
            (((mean - low) / (high - low) * (levels - 1) as f32).round() as usize).min(levels - 1)
        };
        let mut validation_levels = vec![None; columns];
        for point in validation {
            validation_levels[(point.step * columns - 1) / steps] = Some(level(&point.loss));
        }
        Self { levels: means.iter().map(level).collect(), validation_levels, low, high }
    }
}

/// The loss curve, as lines of text.
pub(super) fn curve(losses: &[f32], validation: &[ValidationLoss]) -> String {
    const WIDTH: usize = 64;
    const HEIGHT: usize = 10;
    let mut legend = String::new();
    if let Some(last) = validation.last() {
        let lowest = validation.iter().min_by(|a, b| a.loss.total_cmp(&b.loss)).unwrap_or(last);
        legend = format!(
            "validation loss (○) {:.4} at step {}, and lowest {:.4} at step {}\n",
            last.loss, last.step, lowest.loss, lowest.step
        );
    }
    if losses.len() < 2 {
        return losses.iter().map(|loss| format!("loss {loss:.4}\n")).chain([legend]).collect();
    }
    let plot = Plot::new(&PrefixSums::of(losses), validation, WIDTH, HEIGHT);
    let row = |level| {
        let label = match level {
            0 => format!("{:.4}", plot.low),
            _ if level == HEIGHT - 1 => format!("{:.4}", plot.high),
            _ if level == HEIGHT / 2 => "loss".into(),
            _ => String::new(),
        };
        let mark = |(&training, &validation): (&usize, &Option<usize>)| match level {
            _ if validation == Some(level) => '○',
            _ if training == level => '•',
            _ => ' ',
        };
        let marks: String = plot.levels.iter().zip(&plot.validation_levels).map(mark).collect();
        format!("{label:>9} │{}\n", marks.trim_end())
    };
    let rows: String = (0..HEIGHT).rev().map(row).collect();
    format!(
        "{rows}{:>9} └{} steps 1 to {}\n{legend}",
        "",
        "─".repeat(plot.levels.len()),
        losses.len()
    )
}

#[test]
fn each_column_of_a_plot_is_the_mean_of_its_steps() {
    let plot = Plot::new(&PrefixSums::of(&[9.0, 7.0, 3.0, 5.0, 1.0, 0.0, 2.0]), &[], 3, 8);
    assert_eq!(plot.levels, [7, 3, 0]);
    assert_eq!([plot.low, plot.high], [1.0, 8.0]);
}
