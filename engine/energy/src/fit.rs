//! Fitting the estimate to a meter.

use isobit_core::{Result, ensure};

use crate::{Coefficients, Energy, EnergyModel, Meter, Processor, unavailable};

/// Coefficients that were fitted to a meter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fit {
    /// The meter's model, with the device's own processor replaced.
    pub model: EnergyModel,
    /// That processor.
    pub processor: Processor,
    /// For each sample, how far the new estimate is above the meter, as a fraction.
    pub errors: Vec<f64>,
}

impl Meter {
    /// Fits the device's coefficients to samples from this meter, which should differ in their rates of operations
    /// and bytes. Idle power is measured here, and the rest is a least-squares fit of relative errors, with no
    /// coefficient below 0.
    #[doc(hidden)]
    pub fn fit(&self, samples: &[Energy]) -> Result<Fit> {
        let (processor, supply) = self.worker();
        let about = |error: isobit_core::Error| error.about("fitting needs a meter");
        let name = supply.working().map_err(about)?.0.name();
        ensure!(samples.len() >= 3, "fitting takes 3 or more samples, not {}", samples.len());
        // What the meter gave, less the estimates for the other processors that it covers.
        let own = |energy: &Energy| {
            let counted: Vec<_> =
                energy.parts.iter().filter(|part| part.meter.as_deref() == Some(name)).collect();
            // The worker's part is the last, and may be an estimate even when its meter gave the others.
            let reason = energy.parts.last().and_then(|part| part.unavailable.as_deref());
            if counted.is_empty() || reason.is_some() {
                return Err(about(unavailable(reason.unwrap_or("a sample is from another"))));
            }
            let others = supply.covers.iter().filter(|&&other| other != processor);
            let others = others
                .map(|&other| self.estimate_one(other, energy.time, &energy.activity).value());
            let total = counted.iter().map(|part| part.joules.value()).sum::<f64>();
            Ok((total, total - others.sum::<f64>()))
        };
        let rest = self.rest();
        let idle = own(&rest)?.1.max(0.0) / rest.time.as_secs_f64();
        let row = |sample: &Energy| {
            let ((total, own), [time, terms @ ..]) =
                (own(sample)?, self.terms(processor, sample.time, &sample.activity));
            Ok((terms.map(|term| term / total), (own - idle * time) / total))
        };
        let rows = samples.iter().map(row).collect::<Result<Vec<_>>>()?;
        let found = least_squares(&rows);
        let mut model = self.model().clone();
        model.set(processor, Coefficients::from_array([idle, found[0], found[1], found[2]]))?;
        Ok(Fit { model, processor, errors: residuals(&rows, found).collect() })
    }
}

type Row = ([f64; 3], f64);

fn residuals(rows: &[Row], x: [f64; 3]) -> impl Iterator<Item = f64> {
    rows.iter().map(move |(terms, wanted)| (0..3).map(|i| terms[i] * x[i]).sum::<f64>() - wanted)
}

/// With no unknown below 0, by coordinate descent. A term that no row has stays at 0.
fn least_squares(rows: &[Row]) -> [f64; 3] {
    const ROUNDS: usize = 10_000;
    let mut x = [0.0; 3];
    for i in (0..3).cycle().take(3 * ROUNDS) {
        let column = || rows.iter().map(|(terms, _)| terms[i]);
        let gradient: f64 =
            column().zip(residuals(rows, x)).map(|(term, residual)| term * residual).sum();
        let curvature: f64 = column().map(|term| term * term).sum();
        if curvature > 0.0 {
            x[i] = (x[i] - gradient / curvature).max(0.0);
        }
    }
    x
}

#[test]
fn known_coefficients_are_recovered_and_none_is_negative() {
    let terms = [[2.0, 0.2, 0.001], [2.0, 0.002, 0.02], [2.0, 0.0001, 0.0004], [1.0, 0.05, 0.01]];
    let rows = |x: [f64; 3]| terms.map(|t| (t, t[0] * x[0] + t[1] * x[1] + t[2] * x[2]));
    let (wanted, found) = ([4.0, 40.0, 100.0], least_squares(&rows([4.0, 40.0, 100.0])));
    assert!((0..3).all(|i| (found[i] / wanted[i] - 1.0).abs() < 1e-6), "{found:?}");
    assert_eq!(least_squares(&rows([4.0, 40.0, -100.0]))[2], 0.0);
    assert_eq!(least_squares(&[([1.0, 0.0, 0.0], 3.0)]), [3.0, 0.0, 0.0]);
}
