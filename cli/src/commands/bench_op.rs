//! `bench --op`: one op, interleaved with peers.

use std::time::{Duration, Instant};

use isobit::extend::Call;
use isobit::extend::shape::MatmulShape;
use isobit::{CompileOptions, Cost, DType, Device, Error, Random, Result, Tensor, TensorType};
use serde_json::json;

use crate::device_options::DeviceArgs;
use crate::metering::{MeterArgs, Spent, median};
use crate::output;
use crate::single_op::{SingleOp, Workload};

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

/// Runs every copy once, and waits.
pub(crate) type Runner = Box<dyn FnMut() -> Result<()>>;

/// Floats are uniform in [-1, 1). Integers are zero, which is a valid index.
pub(crate) fn ordinary(ty: TensorType) -> Result<Tensor> {
    if ty.dtype().widened() != DType::F32 {
        return Tensor::zeros(ty);
    }
    let (mut random, wide) = (Random::new(0, 0), TensorType::new(DType::F32, ty.shape())?);
    let tensor = Tensor::filled_by(wide, |bytes| {
        bytes.as_chunks_mut().0.fill_with(|| random.uniform().to_le_bytes());
        Ok(())
    });
    tensor?.to_dtype(ty.dtype())
}

/// A runner, and the bounded kernels that it uses.
fn ours(
    device: &Device,
    workload: &Workload,
    options: &CompileOptions,
) -> Result<(Runner, Vec<String>)> {
    let program = device.compile_with(&workload.graph, options)?;
    let mut instance = program.instance()?;
    workload.inputs.iter().try_for_each(|(name, ty)| instance.set(name, &ordinary(ty.clone())?))?;
    Ok((Box::new(move || instance.step()), program.plan().bounded_kernels()))
}

impl BenchOp {
    /// Gives false if no op was asked for.
    pub(super) fn run(
        &self,
        args: &DeviceArgs,
        meter: &MeterArgs,
        rounds: u32,
        at_least: Duration,
        json: bool,
    ) -> Result<bool> {
        let Some(workload) = self.single.workload(self.copies, ordinary)? else { return Ok(false) };
        // The builder may add casts and reshapes round the op.
        let is_view = |call: &&Call| call.op().kind() == isobit::extend::OpKind::View;
        let call =
            workload.graph.nodes().iter().map(|node| node.call()).rfind(|call| !is_view(call));
        let call = call.ok_or_else(|| Error::invalid("the op computes nothing at these shapes"))?;
        let product = (call.op().name() == "matmul").then(|| MatmulShape::of(call)).transpose()?;
        let cost = call.op().cost(call)?;
        let flops = product.as_ref().map(|_| cost.operations);

        let device = meter.prepare(args.open()?)?;
        let (runner, bounded) = ours(&device, &workload, &args.compile())?;
        let mut runners = vec![(if bounded.is_empty() { "exact" } else { "bounded" }, runner)];
        for &peer in &self.against {
            runners.push(self.peer(
                peer,
                &device,
                &workload,
                product.as_ref(),
                cost.bytes as usize,
            )?);
        }
        let mut times = vec![Vec::new(); runners.len()];
        for round in 0..=rounds {
            for ((_, run), times) in runners.iter_mut().zip(&mut times) {
                let start = Instant::now();
                run()?;
                times.extend(
                    (round > 0).then(|| start.elapsed().as_secs_f64() / f64::from(self.copies)),
                );
            }
        }

        let (own, mut results) = (median(&mut times[0]), Vec::new());
        let mut text = format!("{call} on {device}");
        for ((name, run), times) in runners.iter_mut().zip(&mut times) {
            let cost = if *name == "memcpy" { Cost::new(0.0, cost.bytes) } else { cost };
            let spent = meter
                .is_on()
                .then(|| self.spent(&device, at_least, cost, run))
                .transpose()?
                .flatten();
            let (seconds, least, most) = (median(times), times[0], times[times.len() - 1]);
            let (gb_s, gflop_s) = (
                cost.bytes / seconds / 1e9,
                flops.filter(|_| *name != "memcpy").map(|flops| flops / seconds / 1e9),
            );
            results.push(json!({ "name": name, "seconds": seconds, "least": least, "most": most, "gb_s": gb_s, "gflop_s": gflop_s, "our_time_over_its": own / seconds, "energy": spent.as_ref().map(Spent::json) }));
            text += &format!(
                "\n{name:<12} {:>10.3} ms ({:.3} to {:.3}) {gb_s:>9.2} GB/s",
                1e3 * seconds,
                1e3 * least,
                1e3 * most
            );
            text.extend(gflop_s.map(|rate| format!(" {rate:>10.2} GFLOP/s")));
            text.extend(
                (results.len() > 1)
                    .then(|| format!("   ours takes {:.2} times as long", own / seconds)),
            );
            text.extend(
                spent.map(|spent| format!("\n  {}", spent.to_string().replace('\n', "\n  "))),
            );
        }
        if let Some(trace) = meter.trace(&device)? {
            runners[0].1()?;
            meter.write_trace(Some(trace.finish()))?;
        }
        let object =
            json!({ "call": call.to_string(), "device": device.to_string(), "results": results });
        output::print_line(if json { object.to_string() } else { text }).map(|()| true)
    }

    /// Timed rounds take turns, and are too short for a meter, so each runner then has a window of its own.
    fn spent(
        &self,
        device: &Device,
        at_least: Duration,
        cost: Cost,
        run: &mut Runner,
    ) -> Result<Option<Spent>> {
        let (steps, energy) = device.meter()?.repeat(at_least, cost * self.copies.into(), run)?;
        Ok(Spent::new(energy, steps * self.copies as usize, "call"))
    }

    fn peer(
        &self,
        peer: Peer,
        device: &Device,
        workload: &Workload,
        product: Option<&MatmulShape>,
        bytes: usize,
    ) -> Result<(&'static str, Runner)> {
        if let Peer::Relaxed = peer {
            let (runner, bounded) =
                ours(device, workload, &CompileOptions::new().allow_bounded(true))?;
            let none = || Error::invalid(format!("{device} has no bounded kernel for this op"));
            return bounded.first().map(|_| ("relaxed", runner)).ok_or_else(none);
        }
        #[cfg(feature = "cuda")]
        if device.backend() == "cuda" {
            let gpu = crate::vendor::Gpu::open(
                device.options().get("device").and_then(|index| index.parse().ok()).unwrap_or(0),
            )?;
            let plain = product.filter(|s| s.batches == 1).map(|s| [s.m, s.k, s.n]);
            let sizes = || {
                plain.ok_or_else(|| {
                    Error::invalid("cuBLAS is a peer only for a matmul with no batch axes")
                })
            };
            return Ok(match peer {
                Peer::Cublas => ("cublas", gpu.matmul(sizes()?, self.copies, false)?),
                Peer::CublasTf32 => ("cublas-tf32", gpu.matmul(sizes()?, self.copies, true)?),
                _ => ("memcpy", gpu.copy(bytes / 2 * self.copies as usize)?),
            });
        }
        let _ = (product, bytes);
        Err(Error::invalid("cublas, cublas-tf32 and memcpy are peers only for --backend cuda"))
    }
}
