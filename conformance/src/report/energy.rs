//! The times and joules of the kernels that passed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::time::Duration;

use isobit_core::Grade;
use isobit_energy::{Joules, MeterStatus, Part, Power, Source};
use serde_json::{Value, json};

/// One device's meters and benchmarks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceEnergy {
    /// The backend, and which of its devices.
    pub device: String,
    /// Whether each meter works.
    pub meters: Vec<MeterStatus>,
    /// The power with nothing running.
    pub idle: Power,
    /// Each kernel that passed, on each of its timed cases.
    pub benchmarks: Vec<Benchmark>,
}

/// One kernel on one case. Each figure is for one call, which includes starting it and waiting for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    /// The kernel's name.
    pub kernel: String,
    /// Only exact kernels do the very same work.
    pub grade: Grade,
    /// The case's name.
    pub case: String,
    /// The op with its types and attributes.
    pub call: String,
    /// The calls in the window that gave the median joules.
    pub calls: usize,
    /// The time.
    pub seconds: Spread<f64>,
    /// The rate of arithmetic, for a product.
    pub gflop_s: Option<f64>,
    /// The rate of reading and writing.
    pub gb_s: f64,
    /// The energy, idle power included.
    pub joules: Spread<Joules>,
    /// The median, less idle power. Noise can make it negative.
    pub above_idle: Joules,
    /// The parts of the median, each with what is left after its idle power.
    pub parts: Vec<(Part, Option<Joules>)>,
}

/// A figure over several windows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Spread<T> {
    /// The middle one.
    pub median: T,
    /// The smallest.
    pub least: T,
    /// The largest.
    pub most: T,
}

impl Spread<f64> {
    pub(crate) fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        Self { median: values[values.len() / 2], least: values[0], most: values[values.len() - 1] }
    }

    /// Half the range, against the median.
    fn percent(self) -> String {
        format!("±{:.0}%", 50.0 * (self.most - self.least) / self.median.max(f64::MIN_POSITIVE))
    }
}

impl Benchmark {
    fn joule_values(&self) -> Spread<f64> {
        let Spread { median, least, most } = self.joules;
        Spread { median: median.value(), least: least.value(), most: most.value() }
    }

    fn time(&self) -> String {
        format!("{:.1?}", Duration::from_secs_f64(self.seconds.median))
    }

    fn rate(&self) -> String {
        self.gflop_s.map_or(format!("{:.2} GB/s", self.gb_s), |rate| format!("{rate:.2} GFLOP/s"))
    }

    /// The parts that are better known than the total, such as a GPU beside a host with no meter.
    fn measured_parts(&self) -> String {
        let show = |(part, above): &(Part, Option<Joules>)| {
            let above = above.map(|above| format!(", {above} above idle")).unwrap_or_default();
            (part.joules.source() > self.joules.median.source())
                .then(|| format!("  ({}: {}{above})", part.name, part.joules))
        };
        self.parts.iter().filter_map(show).collect()
    }

    fn json(&self) -> Value {
        let (seconds, joules) = (self.seconds, self.joules);
        let part = |(part, above): &(Part, Option<Joules>)| {
            let mut object = json!(part);
            object["above_idle"] = json!(above);
            object
        };
        json!({
            "kernel": self.kernel, "grade": self.grade.to_string(), "case": self.case, "call": self.call, "calls": self.calls,
            "seconds": { "median": seconds.median, "least": seconds.least, "most": seconds.most },
            "gflop_s": self.gflop_s, "gb_s": self.gb_s,
            "per_call": { "median": joules.median, "least": joules.least, "most": joules.most },
            "above_idle": self.above_idle, "parts": self.parts.iter().map(part).collect::<Vec<_>>(),
        })
    }
}

impl DeviceEnergy {
    pub(super) fn json(&self) -> Value {
        let benchmarks: Vec<_> = self.benchmarks.iter().map(Benchmark::json).collect();
        json!({ "device": self.device, "meters": self.meters, "idle": self.idle, "benchmarks": benchmarks })
    }
}

/// Each device's idle power, and then each meter once.
fn summary(devices: &[DeviceEnergy]) -> String {
    let idle = devices.iter().map(|device| format!("{}: idle {}\n", device.device, device.idle));
    let meters =
        devices.iter().flat_map(|device| &device.meters).map(|meter| match &meter.description {
            Ok(name) => format!("{} by {name}\n", meter.source),
            Err(_) => format!("{meter}\n"),
        });
    idle.chain(meters.collect::<BTreeSet<_>>()).collect()
}

/// For each case, every device's kernels that ran it.
fn by_case(devices: &[DeviceEnergy]) -> BTreeMap<&str, Vec<(String, &Benchmark)>> {
    let mut cases: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for device in devices {
        for benchmark in &device.benchmarks {
            let bounded = if benchmark.grade == Grade::Exact { "" } else { " (bounded)" };
            let name = format!("{}: {}{bounded}", device.device, benchmark.kernel);
            cases.entry(benchmark.case.as_str()).or_default().push((name, benchmark));
        }
    }
    cases
}

pub(super) fn write_table(text: &mut String, devices: &[DeviceEnergy]) -> fmt::Result {
    let cases = by_case(devices);
    let width = cases.values().flatten().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    writeln!(
        text,
        "\nFor one call: time, rate, joules, and joules above idle. ± is half the range of the windows."
    )?;
    for rows in cases.values() {
        writeln!(text, "{}", rows[0].1.call)?;
        for (name, b) in rows {
            let (time, joules) =
                (format!("{:>9} {:<5}", b.time(), b.seconds.percent()), b.joules.median);
            let (spread, parts) = (b.joule_values().percent(), b.measured_parts());
            writeln!(
                text,
                "  {name:<width$} {time} {:>16} {joules:9} {spread:<5} {:9}{parts}",
                b.rate(),
                b.above_idle
            )?;
        }
    }
    write!(
        text,
        "An op that a device decomposes has no kernel to time there.\n\n{}",
        summary(devices)
    )
}

/// What the web page plots. Backends differ by orders of magnitude, so bars have one logarithmic scale for each case.
pub(super) fn plots(devices: &[DeviceEnergy]) -> Value {
    let plot = |rows: &Vec<(String, &Benchmark)>| {
        let decade = |joules: f64| libm::log10(joules.max(1e-15));
        let decades = || {
            rows.iter().flat_map(|(_, b)| {
                [b.joules.least, b.joules.most].map(|joules| decade(joules.value()))
            })
        };
        let low = decades().fold(f64::INFINITY, f64::min).ceil() - 1.0;
        let span = decades().fold(f64::NEG_INFINITY, f64::max).ceil() - low;
        let place = |joules: Joules| (1e3 * (decade(joules.value()) - low) / span).round() / 10.0;
        let bar = |(name, b): &(String, &Benchmark)| {
            let Spread { median, least, most } = b.joules;
            json!({
                "name": name, "width": place(median), "least": place(least), "most": place(most),
                "measured": median.source() == Source::Measured,
                "joules": format!("{median} {}{}", b.joule_values().percent(), b.measured_parts()),
                "above_idle": b.above_idle.to_string(),
                "time": format!("{} {}", b.time(), b.seconds.percent()), "rate": b.rate(),
            })
        };
        json!({ "call": rows[0].1.call, "decade": 100.0 / span, "bars": rows.iter().map(bar).collect::<Vec<_>>() })
    };
    json!({ "summary": summary(devices), "cases": by_case(devices).values().map(plot).collect::<Vec<_>>() })
}
