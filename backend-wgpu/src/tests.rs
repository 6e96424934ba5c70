//! What the conformance kit cannot see. The ignored tests need an adapter, and fail without one.

use std::sync::Arc;

use isobit_backend_reference as _;
use isobit_core::{
    Attrs, Backend, DType, DeviceInfo, DeviceOptions, Driver, Error, ErrorKind, Graph, Kernel,
    Reason, Registry, Result, Tensor, Usage,
};
use isobit_gpu_kernels::{Arithmetic, Target, failed_self_test, probe, self_test};
use isobit_lm::{GenerateOptions, Model};
use isobit_ops::host::Random;
use isobit_ops::{Ops, Sampling};
use isobit_runtime::Device;

use crate::context::{Context, Part};
use crate::driver::{Gpu, choose};
use crate::{NAME, Wgpu, adapter};

/// The backend with one device, which the test can also reach.
struct Opened(Arc<Gpu>);

impl Backend for Opened {
    fn name(&self) -> &str {
        NAME
    }

    fn open(&self, _: &DeviceOptions) -> Result<Arc<dyn Driver>> {
        Ok(self.0.clone())
    }

    fn kernels(&self) -> Vec<&'static dyn Kernel> {
        Wgpu.kernels()
    }
}

fn open(limit: impl FnOnce(&mut wgpu::Limits)) -> Result<(Device, Arc<Gpu>)> {
    let mut context = Context::new(&adapter::choose(None)?)?;
    limit(&mut context.limits);
    device_of(Gpu::new(context, DeviceInfo::new("test"), None, true)?)
}

/// A device with no self-tests, which is quick to open.
fn untested_gpu() -> Result<Gpu> {
    Gpu::open(&DeviceOptions::new(), false)
}

fn device_of(gpu: Gpu) -> Result<(Device, Arc<Gpu>)> {
    let gpu = Arc::new(gpu);
    let mut registry = Registry::default();
    Registry::linked()?.ops().try_for_each(|op| registry.add_op(op))?;
    registry.add_backend(Box::leak(Box::new(Opened(gpu.clone()))))?;
    Ok((Device::open_in(&registry, NAME, &DeviceOptions::new())?, gpu))
}

fn uniform(shape: &[usize]) -> Result<Tensor> {
    let mut random = Random::new(shape[0] as u64, 0);
    Tensor::new(shape, &(0..shape.iter().product()).map(|_| random.uniform()).collect::<Vec<f32>>())
}

fn agrees(device: &Device, graph: &Graph) -> Result<bool> {
    Ok(device.compile(graph)?.run(&[])? == Device::open("reference")?.compile(graph)?.run(&[])?)
}

#[test]
fn the_fastest_arithmetic_that_passes_is_chosen_and_none_is_a_refusal() {
    use Arithmetic::{Guarded, Integer};
    let choice = |wanted, objection, passing: &[Arithmetic]| {
        let test = |arithmetic| {
            if passing.contains(&arithmetic) {
                Ok(())
            } else {
                Err(failed_self_test(Error::invalid("wrong bits")))
            }
        };
        choose(wanted, objection, test)
    };
    assert_eq!(choice(None, None, &[Guarded, Integer]).unwrap().0, Guarded);
    assert_eq!(choice(Some(Integer), None, &[Guarded, Integer]).unwrap().0, Integer);
    assert_eq!(
        choice(None, Some("no fma"), &[Guarded, Integer]),
        Ok((Integer, "integer only, since no fma".into()))
    );
    assert_eq!(
        choice(None, None, &[Integer]),
        Ok((Integer, "integer only, since wrong bits".into()))
    );
    for refusal in [choice(None, None, &[]), choice(Some(Guarded), None, &[Integer])] {
        let error = refusal.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_eq!(error.reason(), Some(&Reason::WrongResults));
        assert!(error.to_string().contains("wrong bits"), "{error}");
    }
    // What the probe refuses has computed nothing wrong.
    let error = choice(Some(Guarded), Some("no fma"), &[Integer]).unwrap_err();
    assert_eq!((error.kind(), error.reason()), (ErrorKind::Unavailable, None));
}

#[test]
#[ignore = "needs an adapter"]
fn the_self_test_alone_rejects_what_the_probe_objects_to() -> Result<()> {
    let (_, gpu) = open(|_| ())?;
    let (findings, test) =
        (probe(&*gpu)?, |arithmetic| self_test(&*gpu, Target { arithmetic, ..gpu.target }));
    assert_eq!(
        test(Arithmetic::Guarded).is_ok(),
        findings.why_guarded_is_inexact().is_none(),
        "{findings}"
    );
    assert!(!findings.flushes_subnormals || test(Arithmetic::Relaxed).is_err(), "{findings}");
    Ok(())
}

/// The rounding error of `(1 + 2^-23)²` is the least that there can be. It becomes subnormal at the very
/// exponent at which the range check must fail.
#[test]
#[ignore = "needs an adapter"]
fn results_stay_exact_on_both_sides_of_the_guards_thresholds() -> Result<()> {
    let ((device, _), mut g) = (open(|_| ())?, Graph::new());
    let power = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
    let odd = |exponent| power(exponent).next_up();
    let mut results = Vec::new();
    for step in -3..=3 {
        let (x, y) = (odd(-40), odd(step - 40));
        for rows in [1, 16] {
            let a = g.constant(Tensor::new([rows, 2], &[x, -x].repeat(rows))?);
            let b = g.constant(Tensor::new([2, rows], &[y, y].repeat(rows))?);
            results.push(g.matmul(a, b)?);
        }
        let [a, b, c, d] = [x, y, odd(step - 103), power(step - 103)].map(|value| g.scalar(value));
        let product = g.scalar(-(x * y));
        results.extend([g.fma(a, b, product)?, g.sub(c, d)?]);
    }
    results.into_iter().enumerate().try_for_each(|(i, value)| g.output(&i.to_string(), value))?;
    assert!(agrees(&device, &g)?);
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn operands_past_the_binding_limit_and_grids_past_one_axis_are_split() -> Result<()> {
    // Under a lower limit, the self-test of softmax would need more than SwiftShader's 10 bindings.
    let (device, _) = open(|limits| {
        (limits.max_storage_buffer_binding_size, limits.max_compute_workgroups_per_dimension) =
            (140_000, 7);
    })?;
    let mut g = Graph::new();
    let (x, weights) = (
        g.constant(uniform(&[180, 200])?),
        g.constant(uniform(&[340, 200])?.to_dtype(DType::BF16)?),
    );
    let (ids, at) = (g.constant(Tensor::new([3], &[339, 0, -140])?), g.scalar(162));
    let (rows, product) = (g.gather(weights, ids)?, g.linear(x, weights)?);
    let (few, written) = (g.linear(rows, weights)?, g.write(x, rows, at, 0)?);
    let (soft, narrow) = (g.softmax(product, 0)?, g.cast(written, DType::F16)?);
    let (mixed, (_, order)) = (g.causal_attention(x, written, x)?, g.top_k(product, 170)?);
    for (i, value) in [few, soft, narrow, mixed, order].into_iter().enumerate() {
        g.output(&i.to_string(), value)?;
    }
    assert!(agrees(&device, &g)?);
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_long_step_is_cut_between_dispatches_and_within_them() -> Result<()> {
    let mut g = Graph::new();
    // Each launch has 157 workgroups, which are 5 parts at the most.
    let x = g.input("x", DType::I32, [100, 200])?;
    let negated = g.neg(x)?;
    let y = g.transpose(negated, &[1, 0])?;
    g.output("y", y)?;
    let x = Tensor::new([100, 200], &Vec::from_iter(0..20_000))?;
    let expected = Device::open("reference")?.compile(&g)?.run(&[("x", &x)])?;
    for (instructions, submissions) in [(u64::MAX, 1..=1), (500_000, 3..=6), (1, 10..=10)] {
        let mut context = Context::new(&adapter::choose(None)?)?;
        context.submission_instructions = instructions;
        let (device, gpu) = device_of(Gpu::new(context, DeviceInfo::new("test"), None, false)?)?;
        let mut instance = device.compile(&g)?.instance()?;
        instance.set("x", &x)?;
        // A later run starts with commands that were recorded ahead.
        for _ in 0..3 {
            let before = gpu.context.progress.lock().submissions;
            instance.step()?;
            let count = gpu.context.progress.lock().submissions - before;
            assert!(submissions.contains(&count), "{count} of {instructions} instructions");
            assert_eq!(instance.outputs()?, expected);
        }
        instance.step_traced()?;
        assert_eq!(instance.outputs()?, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_tensor_past_128_mib_is_right_at_both_ends() -> Result<()> {
    let (mut g, rows) = (Graph::new(), (1 << 15) + 9);
    let (column, row) = (g.constant(uniform(&[rows, 1])?), g.constant(uniform(&[1024])?));
    let (large, ids) =
        (g.maximum(column, row)?, g.constant(Tensor::new([4], &[0, 32_767, 32_768, -1])?));
    let ends = g.gather(large, ids)?;
    g.output("ends", ends)?;
    assert!(agrees(&open(|_| ())?.0, &g)?);
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_loop_past_the_drivers_cap_is_refused_and_never_cut_short() -> Result<()> {
    let ((device, gpu), mut g) = (open(|_| ())?, Graph::new());
    let one = g.scalar(1);
    let ones = g.broadcast_to(one, &[17 << 20])?;
    let running = g.cumsum(ones, 0)?;
    let last = g.slice(running, 0, -1, i64::MAX)?;
    g.output("last", last)?;
    match gpu.target.loop_cap {
        Some(_) => {
            assert!(device.compile(&g).unwrap_err().to_string().contains("stops loops at 65535"))
        }
        None => assert_eq!(device.compile(&g)?.run(&[])?[0].values::<i32>()?, [17 << 20]),
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_decode_step_is_one_submission_with_its_results_and_so_is_a_draw() -> Result<()> {
    let (device, gpu) = open(|_| ())?;
    let mut conversation = Model::load("random:tiny", &device)?.conversation();
    let submissions = || gpu.context.progress.lock().submissions;
    let (greedy, drawn) = (Sampling::greedy(), Sampling::temperature(0.8).top_k(9).top_p(0.9));
    for (hash, sampling, programs) in
        [(false, greedy, 1), (true, greedy, 1), (false, drawn, 2), (true, drawn, 2)]
    {
        let options =
            GenerateOptions::new().max_tokens(7).ignore_stops(true).sampling(sampling).hash(hash);
        let counts =
            conversation.complete(&[1, 2], &options)?.map(|token| token.map(|_| submissions()));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        // The first decode step also uploads its parameters and learns which results are read.
        assert_eq!(counts[6] - counts[1], 5 * programs, "{counts:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_write_of_any_bytes_leaves_its_neighbours() -> Result<()> {
    let (buffer, mut bytes) = (open(|_| ())?.1.allocate(11, Usage::Output)?, [0; 11]);
    // SAFETY: the ranges lie inside a buffer that nothing else has.
    unsafe {
        buffer.write(0, &[1; 11])?;
        buffer.write(3, &[2; 6])?;
        buffer.read(1, &mut bytes[1..])?;
    }
    assert_eq!(bytes, [0, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1]);
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn exhausted_memory_and_a_lost_device_are_errors() -> Result<()> {
    let ((device, gpu), mut g) = (open(|_| ())?, Graph::new());
    let x = g.input("x", DType::F32, [2])?;
    let y = g.neg(x)?;
    g.output("y", y)?;
    let mut instance = device.compile(&g)?.instance()?;
    instance.set_values("x", &[1.0, 2.0])?;

    let error = gpu.allocate(1 << 50, Usage::State).err().unwrap();
    assert!(
        error.kind() == ErrorKind::Device && error.reason() == Some(&Reason::OutOfMemory),
        "{error}"
    );
    instance.step()?;
    assert_eq!(instance.get("y")?.values::<f32>()?, [-1.0, -2.0]);

    gpu.context.device.destroy();
    for error in [instance.step().unwrap_err(), device.compile(&g)?.instance().unwrap_err()] {
        assert!(
            error.kind() == ErrorKind::Device && error.reason() == Some(&Reason::DeviceLost),
            "{error}"
        );
    }
    assert!(instance.get("y").is_err());
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_submission_that_silently_loses_any_part_loses_the_device() -> Result<()> {
    let mut g = Graph::new();
    let x = g.input("x", DType::I32, [100])?;
    let y = g.neg(x)?;
    g.output("y", y)?;
    // The first output is too large to come back with its step, so reading it is a submission with no pass.
    for (part, is_in_step) in
        [(Part::Writes, true), (Part::Pass, true), (Part::Copies, true), (Part::Copies, false)]
    {
        let (device, gpu) = device_of(untested_gpu()?)?;
        let mut instance = device.compile(&g)?.instance()?;
        instance.set_values("x", &[1; 100])?;
        instance.step()?;

        *gpu.context.dropped.lock() = Some(part);
        let error = if is_in_step {
            instance.set_values("x", &[2; 100])?;
            instance.step().unwrap_err()
        } else {
            instance.get("y").unwrap_err()
        };
        assert_eq!(error.reason(), Some(&Reason::DeviceLost), "{part:?}");
        assert!(error.to_string().contains("stopped work before its end"), "{error}");
        *gpu.context.dropped.lock() = None;
        assert_eq!(instance.step().unwrap_err().reason(), Some(&Reason::DeviceLost));
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_device_that_cannot_finish_its_checks_has_failed_and_is_not_absent() -> Result<()> {
    let context = Context::new(&adapter::choose(None)?)?;
    *context.dropped.lock() = Some(Part::Pass);
    let error = Gpu::new(context, DeviceInfo::new("test"), None, true).err().unwrap();
    assert_eq!(
        (error.kind(), error.reason()),
        (ErrorKind::Unavailable, Some(&Reason::WrongResults))
    );
    Ok(())
}

/// A driver that splits every `fma` stands in for one that passed the probe and splits only this one.
#[test]
#[ignore = "needs an adapter"]
fn a_shader_that_splits_its_fma_runs_in_integers_or_is_refused() -> Result<()> {
    let inputs = [uniform(&[99])?, uniform(&[1])?, uniform(&[98, 1])?];
    let expected = Device::open("reference")?.eval("fma", &inputs, &Attrs::new());
    for may_fall_back in [true, false] {
        let mut gpu = untested_gpu()?;
        let splits = !probe(&gpu)?.fuses_fma;
        gpu.target.arithmetic = Arithmetic::Guarded;
        gpu.has_self_tests = true;
        gpu.may_fall_back = may_fall_back;
        let (device, _) = device_of(gpu)?;
        let result = device.eval("fma", &inputs, &Attrs::new());
        if splits && !may_fall_back {
            let error = result.unwrap_err();
            assert_eq!(error.reason(), Some(&Reason::WrongResults));
            assert!(error.to_string().contains("the kernel `fma`"), "{error}");
        } else {
            assert_eq!(result, expected);
            let note = "in integers, after a failed self-test: fma".to_string();
            assert_eq!(device.info().details().contains(&note), splits);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs an adapter"]
fn a_shader_is_tested_once_for_each_paging_and_with_no_other_pipeline() -> Result<()> {
    let mut context = Context::new(&adapter::choose(None)?)?;
    context.limits.max_storage_buffer_binding_size = 1 << 16;
    let mut gpu = Gpu::new(context, DeviceInfo::new("test"), None, false)?;
    gpu.has_self_tests = true;
    let (device, gpu) = device_of(gpu)?;
    let counts = || (gpu.pipelines.count(), gpu.context.progress.lock().submissions);
    // Linking submits nothing but the tests, and the longer operands have two pages.
    for (len, is_new) in [(20_000, true), (30_000, false), (5, true), (6, false)] {
        let mut g = Graph::new();
        let x = g.input("x", DType::F32, [len])?;
        let y = g.mul(x, x)?;
        g.output("y", y)?;
        let before = counts();
        device.compile(&g)?.instance()?;
        let after = counts();
        assert_eq!((after.0 - before.0, after.1 > before.1), (is_new.into(), is_new), "{len}");
    }
    Ok(())
}
