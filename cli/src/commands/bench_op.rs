//! `bench --op`: one op, interleaved with peers.

use std::process::ExitCode;
use std::time::Duration;

use isobit::energy::MeanEnergy;
use isobit::internal::{OpGraph, Runner, random_tensor, time_interleaved};
use isobit::{CompileOptions, Cost, Device, Error, Instance, Result};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::metering::MeterArgs;
use crate::output;
use crate::single_op::SingleOp;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Peer {
    /// The same backend's bounded kernel
    Relaxed,
    /// cuBLAS in f32, for a plain matmul on cuda
    Cublas,
    /// cuBLAS with TF32 allowed
    CublasTf32,
    /// NVIDIA's device-to-device copy, moving as many bytes as the op does
    Memcpy,
}

#[derive(clap::Args)]
pub(crate) struct BenchOp {
    #[command(flatten)]
    single: SingleOp,
    /// Copies of the op in a step, each on its own operands; several hide launch time and defeat caches
    #[arg(long, value_name = "N", default_value_t = 1, requires = "op", value_parser = clap::value_parser!(u32).range(1..=1024))]
    copies: u32,
    /// Also time this, in turn with the op; may be repeated
    #[arg(long, value_name = "PEER", requires = "op")]
    against: Vec<Peer>,
}

/// Our kernel or a peer.
struct Contender {
    name: &'static str,
    run: Runner,
    /// The work of one copy.
    cost: Cost,
    /// For cuBLAS, how its result compares with ours.
    comparison: Option<Comparison>,
}

/// How far a peer's result is from ours.
pub(crate) struct Comparison {
    /// The peer's version and file.
    pub(crate) library: String,
    /// The largest difference in an element, over the norms of the row and the column that made it.
    pub(crate) difference: f64,
    /// The most that rounding explains.
    pub(crate) tolerance: f64,
}

impl Comparison {
    fn agrees(&self) -> bool {
        self.difference <= self.tolerance
    }

    fn to_json(&self) -> serde_json::Value {
        json!({
            "library": self.library, "difference": self.difference, "tolerance": self.tolerance,
            "agrees": self.agrees(),
        })
    }
}

impl std::fmt::Display for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { library, difference, tolerance } = self;
        write!(
            f,
            "differs from ours by {difference:.1e}, and rounding allows {tolerance:.1e} ({library})"
        )
    }
}

impl BenchOp {
    /// The op's graph, if an op was asked for.
    pub(super) fn graph(&self) -> Result<Option<OpGraph>> {
        self.single.graph(self.copies, random_tensor)
    }

    pub(super) fn run(
        &self,
        op: &OpGraph,
        args: &DeviceArgs,
        meter: &MeterArgs,
        rounds: u32,
        min_time: Duration,
        json: bool,
    ) -> Result<ExitCode> {
        let call = op.call()?;
        let cost = call.op().cost(call)?;
        let device = meter.prepare(args.open()?)?;
        let (mut ours, bounded) = op.instance(&device, &args.compile())?;
        let mut contenders = Vec::new();
        let mut disagreeing = Vec::new();
        for &peer in &self.against {
            let peer = self.peer(peer, &device, op, cost, &mut ours)?;
            match peer.comparison {
                Some(comparison) if !comparison.agrees() => {
                    disagreeing.push((peer.name, comparison))
                }
                _ => contenders.push(peer),
            }
        }
        let name = if bounded.is_empty() { "exact" } else { "bounded" };
        let run = Box::new(move || ours.step());
        contenders.insert(0, Contender { name, run, cost, comparison: None });
        let mut runners: Vec<&mut Runner> =
            contenders.iter_mut().map(|contender| &mut contender.run).collect();
        let times = time_interleaved(&mut runners, rounds, self.copies)?;

        let mut results = Vec::new();
        let mut text = format!("{call} on {device}");
        for (contender, time) in contenders.iter_mut().zip(&times) {
            let energy =
                if meter.is_on() { self.meter(&device, min_time, contender)? } else { None };
            let gb_s = cost.bytes / time.median / 1e9;
            let products = ["matmul", "linear_int8", "linears", "linear_chain"];
            let is_product = products.contains(&call.op().name()) && contender.name != "memcpy";
            let gflop_s = is_product.then(|| cost.operations / time.median / 1e9);
            let ratio = times[0].median / time.median;

            let [median, least, most] =
                [time.median, time.least, time.most].map(|seconds| 1e3 * seconds);
            text += &format!(
                "\n{:<12} {median:>10.3} ms ({least:.3} to {most:.3}) {gb_s:>9.2} GB/s",
                contender.name
            );
            if let Some(rate) = gflop_s {
                text += &format!(" {rate:>10.2} GFLOP/s");
            }
            if !results.is_empty() {
                text += &format!("   ours takes {ratio:.2} times as long");
            }
            if let Some(comparison) = &contender.comparison {
                text += &format!("\n  {comparison}");
            }
            if let Some(energy) = &energy {
                text += &format!("\n{energy}").replace('\n', "\n  ");
            }
            results.push(json!({
                "name": contender.name, "seconds": time.median, "least": time.least, "most": time.most,
                "gb_s": gb_s, "gflop_s": gflop_s, "our_time_over_its": ratio, "energy": energy,
                "comparison": contender.comparison.as_ref().map(Comparison::to_json),
            }));
        }
        for (name, comparison) in &disagreeing {
            text += &format!("\n{name:<12} FAILED, and was not timed: it {comparison}");
            results.push(json!({ "name": name, "comparison": comparison.to_json() }));
        }
        if let Some(trace) = meter.trace(&device)? {
            (contenders[0].run)()?;
            meter.write_trace(Some(trace.finish()))?;
        }
        let object =
            json!({ "call": call.to_string(), "device": device.to_string(), "results": results });
        output::print_line(if json { object.to_string() } else { text })?;
        if disagreeing.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
        output::note(
            "cuBLAS did not compute our product; if `isobit conform --backend cuda --op matmul` passes, \
             unset NVIDIA_TF32_OVERRIDE, or name another library in ISOBIT_CUBLAS",
        );
        Ok(ExitCode::FAILURE)
    }

    /// Interleaved rounds are too short for a meter, so each contender then has a window of its own.
    fn meter(
        &self,
        device: &Device,
        min_time: Duration,
        contender: &mut Contender,
    ) -> Result<Option<MeanEnergy>> {
        let cost = contender.cost * self.copies.into();
        let (steps, energy) = device.meter()?.repeat(min_time, cost, &mut contender.run)?;
        Ok(MeanEnergy::new(energy, steps * self.copies as usize, "call"))
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    fn peer(
        &self,
        peer: Peer,
        device: &Device,
        op: &OpGraph,
        cost: Cost,
        ours: &mut Instance,
    ) -> Result<Contender> {
        if let Peer::Relaxed = peer {
            let options = CompileOptions::new().allow_bounded(true);
            let (mut instance, bounded) = op.instance(device, &options)?;
            if bounded.is_empty() {
                return Err(Error::invalid(format!("{device} has no bounded kernel for this op")));
            }
            let run = Box::new(move || instance.step());
            return Ok(Contender { name: "relaxed", run, cost, comparison: None });
        }
        #[cfg(feature = "cuda")]
        if device.backend() == "cuda" {
            let index = device.options().get("device").and_then(|index| index.parse().ok());
            let gpu = crate::vendor::Gpu::open(index.unwrap_or(0))?;
            if let Peer::Memcpy = peer {
                let run = gpu.copy(cost.bytes as usize / 2 * self.copies as usize)?;
                let cost = Cost::new(0.0, cost.bytes);
                return Ok(Contender { name: "memcpy", run, cost, comparison: None });
            }
            let allows_tf32 = matches!(peer, Peer::CublasTf32);
            let product = crate::vendor::Product::of(op, ours)?;
            let (run, comparison) = gpu.matmul(&product, self.copies, allows_tf32)?;
            let name = if allows_tf32 { "cublas-tf32" } else { "cublas" };
            return Ok(Contender { name, run, cost, comparison: Some(comparison) });
        }
        Err(Error::invalid("cublas, cublas-tf32 and memcpy are peers only for --backend cuda"))
    }
}
