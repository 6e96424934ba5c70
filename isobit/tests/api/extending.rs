//! An op, a kernel and its cases, written against the public API alone.

use isobit::conformance::{Cases, Example, Suite, first_divergence};
use isobit::extend::cpu::Work;
use isobit::extend::{Call, FloatFormat, Grade, Kernel, Lowering, Op, Precision, Registry, Site};
use isobit::models::{Model, ModelOptions};
use isobit::{CompileOptions, Device, DeviceOptions, Graph, Ops, Result, TensorType, Value};

struct Cube;

impl Op for Cube {
    fn name(&self) -> &str {
        "cube"
    }

    fn arity(&self) -> std::ops::RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        Ok(call.inputs().to_vec())
    }

    fn decompose(&self, g: &mut Graph, _: &Call, x: &[Value]) -> Result<Vec<Value>> {
        let square = g.mul(x[0], x[0])?;
        Ok(vec![g.mul(square, x[0])?])
    }
}

/// A kernel of one task that maps each element.
struct Map(&'static str, Grade, fn(f32) -> f32);

impl Kernel for Map {
    fn name(&self) -> &str {
        "mine"
    }

    fn backend(&self) -> &str {
        "cpu"
    }

    fn op(&self) -> &str {
        self.0
    }

    fn grade(&self) -> Grade {
        self.1
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        let map = self.2;
        let work = Work::new(1, move |task| {
            let x = task.input::<f32>(0);
            // SAFETY: there is only one task.
            let y = unsafe { task.output::<f32>(0, 0..x.len()) };
            y.iter_mut().zip(x).for_each(|(y, &x)| *y = map(x));
        });
        work.lower(site)
    }
}

fn registry_with(kernel: Map) -> Result<Registry> {
    let mut registry = Registry::linked()?.clone();
    registry.add_op(&Cube)?;
    registry.add_kernel(Box::leak(Box::new(kernel)))?;
    Ok(registry)
}

const BOUNDED: Grade = Grade::Bounded(Precision::uniform(FloatFormat::F32).flushing());

#[test]
fn no_built_in_name_is_of_a_kind_that_is_left_to_users() -> Result<()> {
    let registry = Registry::linked()?;
    let ops = registry.ops().map(|op| op.name());
    assert!(
        !ops.chain(registry.backends().map(|backend| backend.name()))
            .any(|name| name.contains('-'))
    );
    assert!(
        registry
            .kernels()
            .iter()
            .all(|kernel| kernel.name().starts_with(kernel.op()) && kernel.priority() < 10)
    );
    Ok(())
}

#[test]
fn the_functions_for_kernels_give_the_bits_of_their_ops() -> Result<()> {
    use isobit::extend::math::{cos, erf, exp, fma, log, sigmoid, sin, tanh};
    let (mut random, reference) = (isobit::Random::new(0, 0), Device::open("reference")?);
    let x: Vec<f32> =
        (0..1000).flat_map(|_| [f32::from_bits(random.word()), 8.0 * random.uniform()]).collect();
    let names = ["cos", "erf", "exp", "log", "sigmoid", "sin", "tanh", "fma"];
    let functions = [cos, erf, exp, log, sigmoid, sin, tanh, |x| fma(x, x, x)];
    for (op, function) in names.into_iter().zip(functions) {
        let inputs = vec![isobit::Tensor::new([x.len()], &x)?; if op == "fma" { 3 } else { 1 }];
        let y =
            isobit::Tensor::new([x.len()], &x.iter().map(|&x| function(x)).collect::<Vec<_>>())?;
        assert_eq!(reference.eval(op, &inputs, &isobit::Attrs::new())?, [y], "{op}");
    }
    Ok(())
}

#[test]
fn a_kernel_that_is_asked_for_but_can_never_run_is_an_error() -> Result<()> {
    for (op, id, words) in [
        ("rmsnorm", "cpu/mine", "there is no op `rmsnorm`"),
        ("greater", "cpu/mine", "no node is ever a `greater`"),
        ("relu", "mine", "an id is backend/name"),
    ] {
        let suite = Suite::new().registry(registry_with(Map(op, Grade::Exact, |x| x))?);
        crate::assert_error(suite.backend("cpu").kernel("cpu/neg").kernel(id).run(), words);
    }
    Ok(())
}

#[test]
fn a_new_op_is_checked_by_its_decomposition_once_it_has_cases() -> Result<()> {
    let cases = Cases::new("cube", "f32", |[n], draw| Ok(Example::new([draw.floats(&[n])?])))
        .sizes([[100]]);
    let suite =
        |kernel| Ok(Suite::new().registry(registry_with(kernel)?).backend("cpu").op("cube"));
    let passes = |kernel| {
        suite(kernel)
            .and_then(|suite| suite.with_cases(cases.clone()).run())
            .map(|report| report.is_pass())
    };
    let in_f64 = |x| (f64::from(x) * f64::from(x) * f64::from(x)) as f32;
    assert!(passes(Map("cube", Grade::Exact, |x| x * x * x))?);
    assert!(!passes(Map("cube", Grade::Exact, in_f64))?);
    assert!(passes(Map("cube", BOUNDED, in_f64))?);
    assert!(!passes(Map("cube", BOUNDED, |x| x * x * x * 1.000001))?);

    let report = suite(Map("cube", Grade::Exact, |x| x * x * x))?.run()?;
    assert!(
        !report.is_pass() && report.to_string().contains("no case reaches it: `cube` has no cases"),
        "{report}"
    );
    Ok(())
}

#[test]
fn a_bounded_kernel_runs_only_when_allowed_and_diff_finds_its_first_node() -> Result<()> {
    let registry = registry_with(Map("silu", BOUNDED, |x| x * (0.5 + x / (2.0 + 2.0 * x.abs()))))?;
    let (device, reference) =
        (Device::open_in(&registry, "cpu", &DeviceOptions::new())?, Device::open("reference")?);
    let (graph, inputs) = Model::load("random:tiny", &device)?.logits_graph(&[1, 2, 3])?;
    assert!(
        first_divergence(&graph, &inputs, &device, &CompileOptions::new(), &reference)?.is_none()
    );

    let allowed = CompileOptions::new().allow_bounded(true);
    let found = first_divergence(&graph, &inputs, &device, &allowed, &reference)?.unwrap();
    assert_eq!(
        (&*found.label, &*found.call),
        ("layer 0 feed-forward", "silu(f32[3, 224]) -> f32[3, 224]")
    );
    let model = Model::load_with("random:tiny", &device, &ModelOptions::new().compile(allowed))?;
    assert_eq!(model.decode_program().plan().bounded_kernels(), ["cpu/mine"]);
    Ok(())
}

/// Lowers every node as it lowered its first.
struct Forgetful(&'static dyn Kernel, std::sync::OnceLock<Result<Lowering>>);

impl Kernel for Forgetful {
    fn name(&self) -> &str {
        "forgetful"
    }

    fn backend(&self) -> &str {
        "cpu"
    }

    fn op(&self) -> &str {
        "matmul"
    }

    fn lower(&self, site: &Site<'_>) -> Result<Lowering> {
        self.1.get_or_init(|| self.0.lower(site)).clone()
    }
}

#[test]
fn work_that_was_lowered_for_another_node_is_an_error_not_a_stray_write() -> Result<()> {
    let mut registry = Registry::linked()?.clone();
    let plain = *registry.kernels().iter().find(|kernel| kernel.id() == "cpu/matmul").unwrap();
    registry.add_kernel(Box::leak(Box::new(Forgetful(plain, Default::default()))))?;
    let device = Device::open_in(&registry, "cpu", &DeviceOptions::new())?;
    let [column, row] = [[1, 300, 1], [1, 1, 300]].map(|shape| crate::uniform(0, &shape, 1.0));
    device.eval("matmul", &[column.clone(), row.clone()], &Default::default())?;
    crate::assert_error(
        device.eval("matmul", &[row, column], &Default::default()),
        "the output has another size",
    );
    Ok(())
}
