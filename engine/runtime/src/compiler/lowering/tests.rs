use std::ops::RangeInclusive;

use isobit_core::{Attrs, Call, DType, Graph, Op, OpKind, Result, TensorType, Value};
use isobit_ops::Ops;

use crate::testing::{
    FakeKernel, device_with, f32_input, kernel_names, listing, plan, reference, vector,
};
use crate::{CompileOptions, compiler};

/// An op with one input, whose output is an f32 vector of 2 elements.
struct FakeOp {
    name: &'static str,
    kind: OpKind,
    decompose: fn(&mut Graph, Value) -> Result<Value>,
}

impl Op for FakeOp {
    fn name(&self) -> &str {
        self.name
    }

    fn kind(&self) -> OpKind {
        self.kind
    }

    fn arity(&self) -> RangeInclusive<usize> {
        1..=1
    }

    fn infer(&self, _: &Call) -> Result<Vec<TensorType>> {
        Ok(vec![TensorType::new(DType::F32, [2])?])
    }

    fn decompose(&self, graph: &mut Graph, _: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(vec![(self.decompose)(graph, inputs[0])?])
    }
}

impl FakeOp {
    const fn composite(
        name: &'static str,
        decompose: fn(&mut Graph, Value) -> Result<Value>,
    ) -> Self {
        Self { name, kind: OpKind::Composite, decompose }
    }

    fn apply(&'static self, graph: &mut Graph, x: Value) -> Result<Value> {
        Ok(graph.apply(self, &[x], &Attrs::new())?[0])
    }

    /// `y = op(x)`, for an `x` of `len` elements.
    fn graph(&'static self, len: usize) -> Result<Graph> {
        let mut g = Graph::new();
        let x = f32_input(&mut g, "x", &[len])?;
        let y = self.apply(&mut g, x)?;
        g.output("y", y)?;
        Ok(g)
    }
}

static ROOT_OF_ABS: FakeOp = FakeOp::composite("root-of-abs", |g, x| {
    let magnitude = g.abs(x)?;
    g.sqrt(magnitude)
});

/// `y = relu(x)`. The op is composite, and decomposes into a comparison and a `select`.
fn relu() -> Result<Graph> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[4])?;
    let y = g.relu(x)?;
    g.output("y", y)?;
    Ok(g)
}

#[test]
fn a_composite_op_is_decomposed_only_if_no_kernel_accepts_it() -> Result<()> {
    let kernel = FakeKernel::new("fused-relu", "relu", 0);
    assert_eq!(kernel_names(&plan(&device_with(&[kernel]), &relu()?)?), ["fused-relu"]);
    assert_eq!(kernel_names(&plan(&reference(), &relu()?)?), ["less_equal", "select"]);

    let declined = plan(&device_with(&[kernel.declining()]), &relu()?)?;
    assert_eq!(kernel_names(&declined), ["less_equal", "select"]);
    assert_eq!(declined.declined().collect::<Vec<_>>(), ["reference/fused-relu: not this shape"]);
    Ok(())
}

#[test]
fn primitives_only_decomposes_an_op_that_has_a_kernel() -> Result<()> {
    let device = device_with(&[FakeKernel::new("fused-relu", "relu", 0)]);
    let plan = compiler::compile(&device, &relu()?, &CompileOptions::new().primitives_only(true))?;
    assert_eq!(kernel_names(&plan), ["less_equal", "select"]);
    Ok(())
}

#[test]
fn nested_decompositions_run_in_order_and_are_attributed_to_the_users_op() -> Result<()> {
    static OUTER: FakeOp = FakeOp::composite("outer", |g, x| {
        let root = ROOT_OF_ABS.apply(g, x)?;
        g.neg(root)
    });
    let program = reference().compile(&OUTER.graph(2)?)?;
    let plan = program.plan();
    assert_eq!(kernel_names(plan), ["abs", "sqrt", "neg"]);
    assert!(plan.launches().iter().all(|launch| plan.origin(launch).op == "outer"), "{plan}");
    assert_eq!(program.run(&[("x", &vector(&[-4.0, 9.0]))])?, [vector(&[-2.0, -3.0])]);
    Ok(())
}

#[test]
fn a_circular_decomposition_is_an_error() -> Result<()> {
    static ENDLESS: FakeOp = FakeOp::composite("endless", |g, x| ENDLESS.apply(g, x));
    let error = plan(&reference(), &ENDLESS.graph(2)?).unwrap_err();
    assert_eq!(error.to_string(), "the decomposition of `endless` never ends");
    Ok(())
}

#[test]
fn an_op_cannot_use_the_kernels_of_another_with_its_name() -> Result<()> {
    static IMPOSTOR: FakeOp = FakeOp::composite("neg", |_, x| Ok(x));
    let error = plan(&reference(), &IMPOSTOR.graph(1000)?).unwrap_err();
    assert_eq!(error.to_string(), "another op is registered as `neg`");
    Ok(())
}

#[test]
fn views_launch_nothing_and_their_readers_see_the_new_shape() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[6])?;
    let wide = g.reshape(x, &[2, 3])?;
    let tall = g.reshape(wide, &[3, 2])?;
    let y = g.neg(tall)?;
    g.output("y", y)?;

    let plan = plan(&reference(), &g)?;
    assert_eq!(listing(&plan), ["neg: %0 = x"]);
    assert_eq!(plan.launches()[0].call.inputs()[0].shape(), [3, 2]);
    Ok(())
}

#[test]
fn a_view_must_keep_the_size_of_its_input() -> Result<()> {
    static VIEW: FakeOp = FakeOp { name: "a-view", kind: OpKind::View, decompose: |_, x| Ok(x) };
    let error = plan(&reference(), &VIEW.graph(1)?).unwrap_err();
    assert!(error.to_string().ends_with("cannot be a view"), "{error}");
    Ok(())
}

#[test]
fn a_node_with_empty_outputs_launches_nothing_and_can_be_read() -> Result<()> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[0])?;
    let y = g.neg(x)?;
    g.output("y", y)?;

    let program = reference().compile(&g)?;
    assert_eq!(program.plan().kernels().len(), 0);
    assert_eq!(program.run(&[("x", &vector(&[]))])?, [vector(&[])]);
    Ok(())
}
