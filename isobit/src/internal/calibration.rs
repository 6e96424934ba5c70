//! Fitting the coefficients of the energy estimate to a device's meter.

use std::time::Duration;

use isobit_energy::Fit;

use super::{OpGraph, OpInput, random_tensor};
use crate::energy::Energy;
use crate::{Attrs, CompileOptions, DType, Device, Result, TensorType};

/// Loads that are bound by arithmetic, by memory, by both and by neither: a name, an op and its operands' shapes.
const LOADS: [(&str, &str, [[usize; 2]; 2]); 6] = [
    ("large product", "matmul", [[1024, 1024], [1024, 1024]]),
    ("small product", "matmul", [[96, 256], [256, 256]]),
    ("thin product", "matmul", [[8, 4096], [4096, 8192]]),
    ("matrix and vector", "matmul", [[1, 4096], [4096, 8192]]),
    ("large sum", "add", [[4096, 4096], [4096, 4096]]),
    ("small quotient", "div", [[64, 1024], [1, 1024]]),
];
const TIME_PER_LOAD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Calibration {
    pub fit: Fit,
    /// The name and the metered energy of each load, in the order of the fit's errors.
    pub loads: Vec<(&'static str, Energy)>,
}

/// Meters each load, after telling `on_load` its name, and fits the estimate to the results.
pub fn calibrate(
    device: &Device,
    options: &CompileOptions,
    on_load: impl Fn(&str),
) -> Result<Calibration> {
    let meter = device.meter()?;
    if let Some(own_meter) = meter.status().pop() {
        own_meter.description.map_err(|error| error.about("fitting needs a meter"))?;
    }
    let mut samples = Vec::new();
    for (name, op, [a, b]) in LOADS {
        on_load(name);
        let operands = [
            OpInput { ty: TensorType::new(DType::F32, a)?, is_constant: false },
            OpInput { ty: TensorType::new(DType::F32, b)?, is_constant: true },
        ];
        let load = OpGraph::new(op, &operands, &Attrs::new(), 1, random_tensor)?;
        let call = load.call()?;
        let (mut instance, _) = load.instance(device, options)?;
        instance.step()?;
        let (_, energy) = meter.repeat(TIME_PER_LOAD, call.op().cost(call)?, || instance.step())?;
        samples.push(energy);
    }
    let fit = meter.fit(&samples)?;
    let names = LOADS.map(|(name, ..)| name);
    Ok(Calibration { fit, loads: names.into_iter().zip(samples).collect() })
}
