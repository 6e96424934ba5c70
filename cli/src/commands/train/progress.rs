//! The progress bar and the loss curve.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;

use crate::options::progress_bar;
use crate::output;

pub(super) struct Progress {
    bar: ProgressBar,
    steps: usize,
    /// Where there is no terminal, when the last line was written.
    noted: Option<Instant>,
}

impl Progress {
    pub(super) fn new(done: usize, steps: usize) -> Self {
        let bar = progress_bar("step {pos}/{len} {wide_bar} {msg}, {eta} left")
            .with_position(done as u64);
        bar.set_length(steps as u64);
        bar.reset_eta();
        Self { bar, steps, noted: None }
    }

    pub(super) fn show(&mut self, losses: &[f32]) {
        const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let (step, loss) = (losses.len(), losses[losses.len() - 1]);
        let trend: String =
            Plot::new(losses, 20, BLOCKS.len()).levels.iter().map(|&level| BLOCKS[level]).collect();
        self.bar.set_message(format!("{trend} loss {loss:.4}"));
        self.bar.set_position(step as u64);
        let is_due = self.noted.is_none_or(|noted| noted.elapsed() > Duration::from_secs(5));
        if self.bar.is_hidden() && (is_due || step == self.steps) {
            output::note(format_args!("step {step}/{}: loss {loss:.4}", self.steps));
            self.noted = Some(Instant::now());
        }
    }
}

/// Mean losses in columns, each at a level from 0 at `low` to the top at `high`.
struct Plot {
    levels: Vec<usize>,
    low: f32,
    high: f32,
}

impl Plot {
    fn new(losses: &[f32], most_columns: usize, levels: usize) -> Self {
        let columns = most_columns.min(losses.len());
        let mean = |column: usize| {
            let part =
                &losses[losses.len() * column / columns..losses.len() * (column + 1) / columns];
            part.iter().sum::<f32>() / part.len() as f32
        };
        let means: Vec<f32> = (0..columns).map(mean).collect();
        let low = means.iter().copied().fold(f32::INFINITY, f32::min);
        let high = means.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let level = |mean: &f32| {
            (((mean - low) / (high - low) * (levels - 1) as f32).round() as usize).min(levels - 1)
        };
        Self { levels: means.iter().map(level).collect(), low, high }
    }
}

/// The losses as lines of text.
pub(super) fn curve(losses: &[f32]) -> String {
    const HEIGHT: usize = 10;
    if losses.len() < 2 {
        return losses.iter().map(|loss| format!("loss {loss:.4}\n")).collect();
    }
    let plot = Plot::new(losses, 64, HEIGHT);
    let row = |level| {
        let label = match level {
            0 => format!("{:.4}", plot.low),
            _ if level == HEIGHT - 1 => format!("{:.4}", plot.high),
            _ if level == HEIGHT / 2 => "loss".into(),
            _ => String::new(),
        };
        let marks: String =
            plot.levels.iter().map(|&own| if own == level { '•' } else { ' ' }).collect();
        format!("{label:>9} │{}\n", marks.trim_end())
    };
    let rows: String = (0..HEIGHT).rev().map(row).collect();
    format!("{rows}{:>9} └{} steps 1 to {}\n", "", "─".repeat(plot.levels.len()), losses.len())
}
