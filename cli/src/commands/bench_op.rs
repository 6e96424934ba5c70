//! `bench --op`: one op, interleaved with peers.

use std::time::Duration;

use isobit::energy::MeanEnergy;
use isobit::extend::shape::MatmulShape;
use isobit::internal::{OpGraph, Runner, random_tensor, time_interleaved};
use isobit::{CompileOptions, Cost, Device, Error, Result};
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
    ) -> Result<()> {
        let call = op.call()?;
        let cost = call.op().cost(call)?;
        let device = meter.prepare(args.open()?)?;
        let (run, bounded) = op.runner(&device, &args.compile())?;
        let name = if bounded.is_empty() { "exact" } else { "bounded" };
        let mut contenders = vec![Contender { name, run, cost }];
        for &peer in &self.against {
            contenders.push(self.peer(peer, &device, op, cost)?);
        }
        let mut runners: Vec<&mut Runner> =
            contenders.iter_mut().map(|contender| &mut contender.run).collect();
        let times = time_interleaved(&mut runners, rounds, self.copies)?;

        let mut results = Vec::new();
        let mut text = format!("{call} on {device}");
        for (contender, time) in contenders.iter_mut().zip(&times) {
            let energy =
                if meter.is_on() { self.meter(&device, min_time, contender)? } else { None };
            let gb_s = cost.bytes / time.median / 1e9;
            let is_product = call.op().name() == "matmul" && contender.name != "memcpy";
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
            if let Some(energy) = &energy {
                text += &format!("\n{energy}").replace('\n', "\n  ");
            }
            results.push(json!({
                "name": contender.name, "seconds": time.median, "least": time.least, "most": time.most,
                "gb_s": gb_s, "gflop_s": gflop_s, "our_time_over_its": ratio, "energy": energy,
            }));
        }
        if let Some(trace) = meter.trace(&device)? {
            (contenders[0].run)()?;
            meter.write_trace(Some(trace.finish()))?;
        }
        let object =
            json!({ "call": call.to_string(), "device": device.to_string(), "results": results });
        output::print_line(if json { object.to_string() } else { text })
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

    fn peer(&self, peer: Peer, device: &Device, op: &OpGraph, cost: Cost) -> Result<Contender> {
        if let Peer::Relaxed = peer {
            let (run, bounded) = op.runner(device, &CompileOptions::new().allow_bounded(true))?;
            if bounded.is_empty() {
                return Err(Error::invalid(format!("{device} has no bounded kernel for this op")));
            }
            return Ok(Contender { name: "relaxed", run, cost });
        }
        #[cfg(feature = "cuda")]
        if device.backend() == "cuda" {
            let index = device.options().get("device").and_then(|index| index.parse().ok());
            let gpu = crate::vendor::Gpu::open(index.unwrap_or(0))?;
            if let Peer::Memcpy = peer {
                let run = gpu.copy(cost.bytes as usize / 2 * self.copies as usize)?;
                return Ok(Contender { name: "memcpy", run, cost: Cost::new(0.0, cost.bytes) });
            }
            let allows_tf32 = matches!(peer, Peer::CublasTf32);
            let run = gpu.matmul(plain_matmul_sizes(op)?, self.copies, allows_tf32)?;
            return Ok(Contender {
                name: if allows_tf32 { "cublas-tf32" } else { "cublas" },
                run,
                cost,
            });
        }
        Err(Error::invalid("cublas, cublas-tf32 and memcpy are peers only for --backend cuda"))
    }
}

/// M, K and N.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
fn plain_matmul_sizes(op: &OpGraph) -> Result<[usize; 3]> {
    let call = op.call()?;
    if call.op().name() == "matmul"
        && let MatmulShape { batches: 1, m, k, n, .. } = MatmulShape::of(call)?
    {
        return Ok([m, k, n]);
    }
    Err(Error::invalid("cuBLAS is a peer only for a matmul with no batch axes"))
}
