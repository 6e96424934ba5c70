//! Numbers that cannot be printed, stored or added without their source.

use std::fmt;
use std::iter::Sum;
use std::time::Duration;

use serde::Serialize;

/// Where a figure came from, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    /// A model gave it.
    Estimated,
    /// It is a share of a measured total.
    Attributed,
    /// A counter gave it, over enough of its periods.
    Measured,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Estimated => "estimated",
            Self::Attributed => "attributed",
            Self::Measured => "measured",
        })
    }
}

/// An amount of energy. It prints as `12.3 mJ estimated`, and a width aligns the number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Joules {
    joules: f64,
    source: Source,
}

impl Joules {
    pub(crate) fn new(joules: f64, source: Source) -> Self {
        Self { joules, source }
    }

    /// The number of joules.
    pub fn value(self) -> f64 {
        self.joules
    }

    /// Where it came from.
    pub fn source(self) -> Source {
        self.source
    }

    /// The mean over `count` tokens, steps or calls, unless there were none.
    pub fn per(self, count: usize) -> Option<Self> {
        (count > 0).then(|| Self::new(self.joules / count as f64, self.source))
    }

    /// A fraction of it. No meter saw that part alone, so it is at best [attributed](Source::Attributed).
    #[must_use]
    pub fn share(self, fraction: f64) -> Self {
        Self::new(self.joules * fraction, self.source.min(Source::Attributed))
    }

    /// What is left after drawing `idle` for `time`: at best attributed, and negative if noise outweighs it.
    #[must_use]
    pub fn above(self, idle: Watts, time: Duration) -> Self {
        let source = self.source.min(idle.source).min(Source::Attributed);
        Self::new(self.joules - idle.watts * time.as_secs_f64(), source)
    }

    /// The mean power, if it was used over `time`.
    pub fn over(self, time: Duration) -> Watts {
        Watts::new(self.joules / time.as_secs_f64().max(1e-9), self.source)
    }
}

/// A total takes its weakest part's label.
impl Sum for Joules {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let add = |a: Self, b: Self| Self::new(a.joules + b.joules, a.source.min(b.source));
        parts.reduce(add).unwrap_or(Self::new(0.0, Source::Estimated))
    }
}

/// A power. It prints as `12.3 W measured`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Watts {
    watts: f64,
    source: Source,
}

impl Watts {
    pub(crate) fn new(watts: f64, source: Source) -> Self {
        Self { watts, source }
    }

    /// The number of watts.
    pub fn value(self) -> f64 {
        self.watts
    }

    /// Where it came from.
    pub fn source(self) -> Source {
        self.source
    }
}

impl fmt::Display for Joules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.joules, 'J', self.source)
    }
}

impl fmt::Display for Watts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, self.watts, 'W', self.source)
    }
}

/// Three significant digits, since no meter here is better.
fn show(f: &mut fmt::Formatter<'_>, value: f64, unit: char, source: Source) -> fmt::Result {
    const PREFIXES: [(f64, &str); 6] =
        [(1e6, "M"), (1e3, "k"), (1.0, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n")];
    let fits = |&(scale, _): &(f64, &str)| value.abs() >= 0.9995 * scale;
    let least = PREFIXES[if value == 0.0 { 2 } else { 5 }];
    let (scale, prefix) = PREFIXES.into_iter().find(fits).unwrap_or(least);
    let scaled = value / scale;
    let decimals = [99.95, 9.995].into_iter().filter(|&limit| scaled.abs() < limit).count();
    let number = format!("{scaled:.decimals$} {prefix}{unit}");
    write!(f, "{number:>width$} {source}", width = f.width().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::Source::{Attributed, Estimated, Measured};
    use super::*;

    #[test]
    fn a_figure_prints_with_three_digits_and_its_source() {
        let shown = [0.0, 0.9996, 0.012_34, 99.96, -2.5e-6, 4321.0, 1e-11]
            .map(|joules| Joules::new(joules, Measured).to_string().replace(" measured", ""));
        assert_eq!(
            shown,
            ["0.00 J", "1.00 J", "12.3 mJ", "100 J", "-2.50 µJ", "4.32 kJ", "0.01 nJ"]
        );
        assert_eq!(format!("{:8}", Watts::new(3.0, Estimated)), "  3.00 W estimated");
    }

    #[test]
    fn arithmetic_never_strengthens_a_label() {
        let (measured, estimated) = (Joules::new(6.0, Measured), Joules::new(1.0, Estimated));
        assert_eq!([measured; 2].into_iter().sum::<Joules>(), Joules::new(12.0, Measured));
        assert_eq!([measured, estimated].into_iter().sum::<Joules>(), Joules::new(7.0, Estimated));
        assert_eq!([].into_iter().sum::<Joules>().source(), Estimated);
        assert_eq!(measured.share(0.5), Joules::new(3.0, Attributed));
        assert_eq!(estimated.share(0.5).source(), Estimated);
        assert_eq!((measured.per(3), measured.per(0)), (Some(Joules::new(2.0, Measured)), None));
        let above = |source| measured.above(Watts::new(2.0, source), Duration::from_secs(1));
        assert_eq!(above(Measured), Joules::new(4.0, Attributed));
        assert_eq!(above(Estimated), Joules::new(4.0, Estimated));
    }
}
