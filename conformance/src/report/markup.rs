//! The report as JUnit XML and as a web page. The templates escape everything that they are given.

use isobit_core::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, context};

use super::errors::short;
use super::{Errors, Report, printable, table};

impl Report {
    /// JUnit XML, with a test suite for each device.
    pub fn to_junit(&self) -> Result<String> {
        render(include_str!("junit.xml"), context! { report => Serde(self.json()) })
    }

    /// One page that needs no other file: the matrix of ops by devices, the failures, and error plots.
    pub fn to_html(&self) -> Result<String> {
        let (devices, rows) = self.matrix();
        let cells: Vec<String> = self.outcomes.iter().map(table::cell).collect();
        let plot = |(index, errors): (usize, &Errors)| {
            let tallest = errors.histogram().iter().copied().max().unwrap_or(1);
            let bar = |(bucket, &count): (usize, &u64)| {
                let last = bucket + 1 == errors.histogram().len();
                let label = if last {
                    format!("over {}", Errors::limit(bucket - 1))
                } else {
                    format!("up to {}", Errors::limit(bucket))
                };
                // A logarithmic scale keeps the rare large errors visible.
                context! { label, count, height => (100.0 * libm::log1p(count as f64) / libm::log1p(tallest as f64)).round() }
            };
            context! { index, worst => short(errors.worst_ulps()), bars => errors.histogram().iter().enumerate().map(bar).collect::<Vec<_>>() }
        };
        let with_errors = self
            .outcomes
            .iter()
            .enumerate()
            .filter_map(|(index, outcome)| Some((index, outcome.errors.as_ref()?)));
        let plots: Vec<_> =
            with_errors.filter(|(_, errors)| errors.worst_ulps() > 0.0).map(plot).collect();
        render(
            include_str!("page.html"),
            context! {
                report => Serde(self.json()),
                pass => self.is_pass(),
                devices => Serde(devices),
                rows => Serde(rows),
                cells,
                plots,
                energy => Serde(super::energy::plots(&self.energy)),
            },
        )
    }
}

fn render(template: &str, context: minijinja::Value) -> Result<String> {
    let failed = |error| Error::invalid(format!("report: {error}"));
    let syntax = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build();
    let mut jinja = Environment::new();
    jinja.set_syntax(syntax.map_err(failed)?);
    jinja.set_auto_escape_callback(|_| AutoEscape::Html);
    jinja.render_str(template, context).map(|page| printable(&page)).map_err(failed)
}
