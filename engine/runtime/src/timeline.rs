//! A profile as a timeline, in the JSON trace event format that Perfetto opens.
//!
//! The device is a process, and each track is one of its threads. The first track has one slice for the whole run. The
//! others have a slice for each step, with a slice for each of its launches nested inside.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use isobit_energy::{Activity, Joules};
use serde_json::{Value as Json, json};

use crate::Profile;
use crate::step_log::StepRecord;

const RUN_TRACK: usize = 1;
const FIRST_STEP_TRACK: usize = 2;

impl Profile {
    /// Writes the whole run and, from [`Detail::Timeline`](crate::Detail::Timeline), each step with its launches.
    ///
    /// Only the durations of launches are known, so they are drawn end to end from the start of their step.
    pub fn write_timeline(&self, mut to: impl Write) -> io::Result<()> {
        let process_name = json!({
            "ph": "M",
            "pid": 1,
            "name": "process_name",
            "args": { "name": self.device_name },
        });
        write!(to, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{process_name}")?;
        self.run_slice().write(&mut to)?;

        let mut steps: Vec<&StepRecord> = self.log.timeline.iter().collect();
        steps.sort_by_key(|step| step.start);
        let mut tracks = StepTracks::default();
        for (index, step) in steps.into_iter().enumerate() {
            let track = tracks.assign(step);
            self.write_step(&mut to, step, index + 1, track)?;
        }
        writeln!(to, "\n]}}")
    }

    fn run_slice(&self) -> TimelineSlice {
        let parts: Vec<String> = self.energy.parts.iter().map(ToString::to_string).collect();
        let steps_drawn = self.log.timeline.len();
        TimelineSlice {
            name: "run",
            track: RUN_TRACK,
            start: Duration::ZERO,
            duration: self.energy.time,
            joules: self.energy.total,
            args: json!({ "steps": self.steps, "steps_drawn": steps_drawn, "parts": parts }),
        }
    }

    fn write_step(
        &self,
        to: &mut impl Write,
        step: &StepRecord,
        number: usize,
        track: usize,
    ) -> io::Result<()> {
        let slice = |name, start, activity: Activity, args| TimelineSlice {
            name,
            track,
            start,
            duration: activity.busy,
            joules: self.attribution.share(activity.busy, activity),
            args,
        };
        let mut start = step.start - self.log.start;
        slice("step", start, step.activity, json!({ "number": number })).write(to)?;

        let Some(timings) = &step.launches else {
            return Ok(());
        };
        let plan = step.program.plan();
        for (launch, activity) in plan.launches().iter().zip(timings.activities()) {
            let origin = plan.origin(launch);
            let args = json!({
                "kernel": launch.kernel.id(),
                "call": launch.call.to_string(),
                "label": origin.label,
            });
            slice(origin.op, start, activity, args).write(to)?;
            start += activity.busy;
        }
        Ok(())
    }
}

/// Spreads steps over tracks, since steps from several threads can overlap and the slices of one track cannot.
#[derive(Default)]
struct StepTracks {
    busy_until: Vec<Instant>,
}

impl StepTracks {
    /// The first track that is free when the step starts. Steps must come in order of their starts.
    fn assign(&mut self, step: &StepRecord) -> usize {
        let end = step.start + step.activity.busy;
        if let Some(free) = self.busy_until.iter().position(|&until| until <= step.start) {
            self.busy_until[free] = end;
            return FIRST_STEP_TRACK + free;
        }
        self.busy_until.push(end);
        FIRST_STEP_TRACK + self.busy_until.len() - 1
    }
}

/// A named interval on a track, which the format calls a complete event.
struct TimelineSlice {
    name: &'static str,
    track: usize,
    /// Since the recording began.
    start: Duration,
    duration: Duration,
    joules: Joules,
    /// A JSON object of details, which a viewer shows when the slice is selected.
    args: Json,
}

impl TimelineSlice {
    /// Appends the slice to an array of events that is not empty.
    fn write(mut self, to: &mut impl Write) -> io::Result<()> {
        self.args["joules"] = self.joules.value().into();
        self.args["source"] = self.joules.source().to_string().into();
        let event = json!({
            "ph": "X",
            "pid": 1,
            "tid": self.track,
            "name": self.name,
            "ts": microseconds(self.start),
            "dur": microseconds(self.duration),
            "args": self.args,
        });
        write!(to, ",\n{event}")
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
