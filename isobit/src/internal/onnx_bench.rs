//! The speed and the energy of an ONNX model.

use std::time::{Duration, Instant};

use isobit_energy::median;

use crate::energy::{Detail, MeanEnergy};
use crate::onnx::{OnnxModel, Session, SessionOptions};
use crate::{Device, Result, Tensor};

/// What runs of a model take. Each run includes copying the inputs in and the outputs out.
#[derive(Debug)]
pub struct OnnxBench {
    /// A session that has run.
    pub session: Session,
    /// The first run, which compiles the model and packs its weights.
    pub first_run: Duration,
    /// A run that compiles the model while its weights are packed already, as one on a new shape does.
    pub new_shape_run: Duration,
    /// The median of the other runs.
    pub run: Duration,
    pub energy: Option<MeanEnergy>,
}

impl OnnxBench {
    /// Times at least `runs` runs, for at least `min_time`, or longer if the meter needs that.
    pub fn measure(
        model: &OnnxModel,
        device: &Device,
        options: &SessionOptions,
        inputs: &[(&str, &Tensor)],
        (runs, min_time): (u32, Duration),
        meters_energy: bool,
    ) -> Result<Self> {
        let time = |session: &Session| {
            let start = Instant::now();
            session.run(inputs).map(|_| start.elapsed())
        };
        // Compiling ahead of the first run leaves its working memory unused, so that only one session's is resident.
        let start = Instant::now();
        let packed = Session::new(model, device, options);
        packed.program(inputs)?;
        let packing = start.elapsed();
        let session = Session::new(model, device, options);
        let start = Instant::now();
        session.program(inputs)?;
        let compiling = start.elapsed();
        let cold_run = time(&session)?;

        let min_time =
            if meters_energy { min_time.max(device.meter()?.shortest_window()) } else { min_time };
        let recording = meters_energy.then(|| device.record(Detail::Totals)).transpose()?;
        let start = Instant::now();
        let mut seconds = Vec::new();
        while seconds.len() < runs.max(1) as usize || start.elapsed() < min_time {
            seconds.push(time(&session)?.as_secs_f64());
        }
        let energy = recording
            .and_then(|recording| MeanEnergy::new(recording.finish().energy, seconds.len(), "run"));
        let run = Duration::from_secs_f64(median(&mut seconds).unwrap_or_default());
        Ok(Self {
            session,
            first_run: packing + cold_run,
            new_shape_run: compiling + cold_run,
            run,
            energy,
        })
    }
}
