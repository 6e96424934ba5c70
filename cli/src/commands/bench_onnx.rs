//! `bench` for an ONNX model.

use std::time::Duration;

use isobit::Result;
use isobit::energy::Detail;
use isobit::internal::OnnxBench;
use isobit::internal::onnx_arrays::borrowed;
use isobit::onnx::SessionOptions;
use serde_json::json;

use super::bench::Bench;
use crate::onnx_inputs::ModelWithInputs;
use crate::options::note_bounded;
use crate::output;

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Bench {
    pub(super) fn run_onnx(
        &self,
        ModelWithInputs { model, inputs }: &ModelWithInputs,
    ) -> Result<()> {
        let device = self.meter.prepare(self.model.device.open()?)?;
        let idle = if self.meter.is_on() { Some(device.meter()?.idle()) } else { None };
        let options = SessionOptions::new().compile(self.model.device.compile());
        let inputs = borrowed(inputs);
        let bench = OnnxBench::measure(
            model,
            &device,
            &options,
            &inputs,
            (self.repeat, self.seconds),
            self.meter.is_on(),
        )?;
        note_bounded(&bench.session.program(&inputs)?.plan().bounded_kernels());

        let name = self.model.source.model().display().to_string();
        let [run, first_run, new_shape_run] =
            [bench.run, bench.first_run, bench.new_shape_run].map(milliseconds);
        let shapes: serde_json::Map<_, _> =
            inputs.iter().map(|(name, tensor)| (name.to_string(), json!(tensor.shape()))).collect();
        let listed: Vec<String> = inputs
            .iter()
            .map(|(name, tensor)| format!("{} {:?}", name.escape_debug(), tensor.shape()))
            .collect();
        let mut text = format!("{name} on {device}, with {}", listed.join(", "));
        text += &format!(
            "\nfirst run      {first_run:>9.2} ms\non a new shape {new_shape_run:>9.2} ms\nrun            {run:>9.2} ms"
        );
        let mut object = json!({
            "model": name, "device": device.to_string(), "inputs": shapes, "run_ms": run, "first_run_ms": first_run,
            "new_shape_run_ms": new_shape_run, "energy": idle.as_ref().map(|idle| json!({ "idle": idle, "run": bench.energy })),
        });
        text.extend(bench.energy.iter().map(|energy| format!("  {energy}")));
        if self.meter.is_on() && (self.json || self.by_op) {
            let recording = device.record(Detail::Ops)?;
            bench.session.run(&inputs)?;
            let mut rows = Vec::new();
            for op in recording.finish().ops {
                text += &format!("\n    {op}");
                rows.push(json!({ "op": op.op, "ms": milliseconds(op.time), "joules": op.joules.value(), "source": op.joules.source() }));
            }
            object["energy"]["ops"] = rows.into();
        }
        text.extend(idle.map(|idle| format!("\nidle {idle}, which is part of that")));
        if let Some(trace) = self.meter.trace(&device)? {
            bench.session.run(&inputs)?;
            self.meter.write_trace(Some(trace.finish()))?;
        }
        output::print_line(if self.json { object.to_string() } else { text })
    }
}
