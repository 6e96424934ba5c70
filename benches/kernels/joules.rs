//! Joules as a measurement for `criterion`.

use criterion::Throughput;
use criterion::measurement::{Measurement, ValueFormatter};
use isobit::Cost;
use isobit::energy::{Meter, Source};
use isobit::internal::{Activity, Window};

#[derive(Clone)]
pub(crate) struct Metered {
    meter: Meter,
    /// The label of every sample.
    pub(crate) source: Source,
}

impl Metered {
    pub(crate) fn new(meter: Meter) -> Self {
        let source = meter.status().iter().map(|status| status.source).min();
        Self { meter, source: source.unwrap_or(Source::Estimated) }
    }

    /// The joules of `calls` calls. Too few for the meter are made up with more, and the result is scaled back.
    pub(crate) fn sample(&self, calls: u64, cost: Cost, mut call: impl FnMut()) -> f64 {
        let (shortest, window, mut made) = (self.meter.shortest_window(), self.start(), 0);
        while made < calls || window.elapsed() < shortest {
            call();
            made += 1;
        }
        self.joules(&window, cost * made as f64) * calls as f64 / made as f64
    }

    fn joules(&self, window: &Window, cost: Cost) -> f64 {
        let energy = window.energy(Activity::new(window.elapsed(), cost));
        assert_eq!(energy.total.source(), self.source, "the meter failed: {energy}");
        energy.total.value()
    }

    /// Scales values for a typical one, and gives the unit from `units`: those of 1, 10⁻³, 10⁻⁶, 10⁻⁹ and 10⁻¹².
    fn scale(
        &self,
        typical: f64,
        values: &mut [f64],
        units: [[&'static str; 5]; 2],
    ) -> &'static str {
        const FACTORS: [f64; 5] = [1.0, 1e3, 1e6, 1e9, 1e12];
        let step = FACTORS[..4].iter().take_while(|&factor| typical * factor < 1.0).count();
        values.iter_mut().for_each(|value| *value *= FACTORS[step]);
        units[usize::from(self.source == Source::Measured)][step]
    }
}

/// A unit with each prefix, as estimated and as measured. `criterion` needs them to be static.
macro_rules! units {
    ($unit:literal) => { [units!($unit, " estimated"), units!($unit, " measured")] };
    ($unit:literal, $source:literal) => { units!($unit, $source, "" "m" "µ" "n" "p") };
    ($unit:literal, $source:literal, $($prefix:literal)+) => { [$(concat!($prefix, $unit, $source)),+] };
}

impl Measurement for Metered {
    type Intermediate = Window;
    type Value = f64;

    fn start(&self) -> Window {
        self.meter.start()
    }

    fn end(&self, window: Window) -> f64 {
        self.joules(&window, Cost::default())
    }

    fn add(&self, a: &f64, b: &f64) -> f64 {
        a + b
    }

    fn zero(&self) -> f64 {
        0.0
    }

    /// In nanojoules, since `criterion` expects magnitudes like those of nanoseconds.
    fn to_f64(&self, joules: &f64) -> f64 {
        1e9 * joules
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        self
    }
}

impl ValueFormatter for Metered {
    fn scale_values(&self, typical: f64, values: &mut [f64]) -> &'static str {
        values.iter_mut().for_each(|value| *value *= 1e-9);
        self.scale(1e-9 * typical, values, units!("J"))
    }

    fn scale_throughputs(
        &self,
        typical: f64,
        work: &Throughput,
        values: &mut [f64],
    ) -> &'static str {
        let (count, units) = match *work {
            Throughput::Elements(operations) => (operations, units!("J/FLOP")),
            Throughput::BytesDecimal(bytes) => (bytes, units!("J/B")),
            _ => (1, units!("J")),
        };
        let each = 1e-9 / count.max(1) as f64;
        values.iter_mut().for_each(|value| *value *= each);
        self.scale(typical * each, values, units)
    }

    fn scale_for_machines(&self, _: &mut [f64]) -> &'static str {
        if self.source == Source::Measured { "nJ measured" } else { "nJ estimated" }
    }
}
