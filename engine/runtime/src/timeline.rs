//! A profile as a timeline, in the JSON trace event format that Perfetto opens.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use isobit_energy::{Activity, Joules};
use serde_json::{Value, json};

use crate::Profile;

/// In microseconds.
fn stamp(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn slice(
    name: &str,
    track: usize,
    start: Duration,
    time: Duration,
    joules: Joules,
    mut args: Value,
) -> Value {
    (args["joules"], args["source"]) = (joules.value().into(), joules.source().to_string().into());
    json!({ "ph": "X", "pid": 1, "tid": track, "name": name, "ts": stamp(start), "dur": stamp(time), "args": args })
}

impl Profile {
    /// Writes the whole run and, from [`Detail::Timeline`](crate::Detail::Timeline), each step with its launches.
    /// Only the lengths of launches are known, so they are drawn end to end from their step's start.
    pub fn write_timeline(&self, mut to: impl Write) -> io::Result<()> {
        let name =
            json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": self.device } });
        write!(to, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{name}")?;
        let mut write = |event: Value| write!(to, ",\n{event}");
        let parts: Vec<String> = self.energy.parts.iter().map(ToString::to_string).collect();
        let args =
            json!({ "steps": self.steps, "steps_drawn": self.log.steps.len(), "parts": parts });
        write(slice("run", 1, Duration::ZERO, self.energy.time, self.energy.total, args))?;

        let mut steps: Vec<_> = self.log.steps.iter().collect();
        steps.sort_by_key(|step| step.start);
        // Steps from several threads can overlap, and slices on one track cannot.
        let mut ends: Vec<Instant> = Vec::new();
        for (number, step) in steps.into_iter().enumerate() {
            let lane = ends.iter().take_while(|&&end| end > step.start).count();
            ends.resize(ends.len().max(lane + 1), step.start);
            ends[lane] = step.start + step.activity.busy;
            let piece = |name, start, activity: Activity, args| {
                slice(
                    name,
                    2 + lane,
                    start,
                    activity.busy,
                    self.shares.of(activity.busy, activity),
                    args,
                )
            };
            let (plan, mut start) = (step.program.plan(), step.start - self.log.start);
            write(piece("step", start, step.activity, json!({ "number": number + 1 })))?;
            for (launch, activity) in
                plan.steps.iter().zip(step.launches.iter().flat_map(|l| l.iter()))
            {
                let (op, label) = plan.origin(launch);
                let args = json!({ "kernel": launch.kernel.id(), "call": launch.call.to_string(), "label": label });
                write(piece(op, start, activity, args))?;
                start += activity.busy;
            }
        }
        writeln!(to, "\n]}}")
    }
}
