use isobit_core::{Error, ErrorKind, Graph, Layout, Registry, Result, Tensor, TensorType};
use isobit_ops::Ops;

use crate::testing::{FakeKernel, device_from, device_with, f32_input, kernel_names, plan, vector};
use crate::{CompileOptions, Plan, compiler};

/// `y = -x`.
fn negation() -> Result<Graph> {
    let mut g = Graph::new();
    let x = f32_input(&mut g, "x", &[4])?;
    let y = g.neg(x)?;
    g.output("y", y)?;
    Ok(g)
}

fn plan_negation(kernels: &[FakeKernel], options: CompileOptions) -> Result<Plan> {
    compiler::compile(&device_with(kernels), &negation()?, &options)
}

fn neg_kernel(name: &'static str, priority: i32) -> FakeKernel {
    FakeKernel::new(name, "neg", priority)
}

#[test]
fn the_highest_priority_wins_and_then_the_first_name() -> Result<()> {
    let kernels = [neg_kernel("a", 1), neg_kernel("c", 2), neg_kernel("b", 2)];
    let plan = plan_negation(&kernels, CompileOptions::new())?;
    assert_eq!(kernel_names(&plan), ["b"]);
    assert_eq!(plan.declined().count(), 0);
    Ok(())
}

#[test]
fn a_call_that_is_declined_goes_to_the_next_kernel() -> Result<()> {
    let plan = plan_negation(&[neg_kernel("picky", 1).declining()], CompileOptions::new())?;
    assert_eq!(kernel_names(&plan), ["neg"]);
    assert_eq!(plan.declined().collect::<Vec<_>>(), ["reference/picky: not this shape"]);
    Ok(())
}

#[test]
fn any_other_error_from_a_kernel_stops_the_compilation() {
    let broken = neg_kernel("broken", 1).adjusted(|_| Err(Error::invalid("a bug")));
    let error = plan_negation(&[broken], CompileOptions::new()).unwrap_err();
    assert_eq!(error, Error::invalid("reference/broken: a bug"));
}

#[test]
fn a_pinned_kernel_wins_whatever_its_priority() -> Result<()> {
    let options = CompileOptions::new().pin("reference/slow");
    let plan = plan_negation(&[neg_kernel("slow", -1), neg_kernel("fast", 1)], options)?;
    assert_eq!(kernel_names(&plan), ["slow"]);
    Ok(())
}

#[test]
fn a_call_that_a_pinned_kernel_declines_goes_to_the_others_by_priority() -> Result<()> {
    let kernels = [neg_kernel("picky", -1).declining(), neg_kernel("fast", 1)];
    let plan = plan_negation(&kernels, CompileOptions::new().pin("reference/picky"))?;
    assert_eq!(kernel_names(&plan), ["fast"]);
    Ok(())
}

#[test]
fn pinning_a_kernel_that_the_device_lacks_is_an_error() {
    let error = plan_negation(&[], CompileOptions::new().pin("cpu/neg")).unwrap_err();
    assert!(error.to_string().starts_with("cannot pin `cpu/neg`"), "{error}");
}

#[test]
fn a_bounded_kernel_is_refused_by_default_even_if_pinned() -> Result<()> {
    for options in [CompileOptions::new(), CompileOptions::new().pin("reference/half")] {
        let plan = plan_negation(&[neg_kernel("half", 1).bounded()], options)?;
        assert_eq!(kernel_names(&plan), ["neg"]);
        assert!(plan.bounded_kernels().is_empty());
        let declined: Vec<&str> = plan.declined().collect();
        assert_eq!(declined, ["reference/half is bounded, which was not allowed"]);
    }
    Ok(())
}

#[test]
fn a_bounded_kernel_that_is_allowed_is_named_in_the_plan() -> Result<()> {
    let options = CompileOptions::new().allow_bounded(true);
    let plan = plan_negation(&[neg_kernel("half", 1).bounded()], options)?;
    assert_eq!(plan.bounded_kernels(), ["reference/half"]);
    assert!(plan.to_string().ends_with("  [bounded]\n"), "{plan}");
    Ok(())
}

#[test]
fn a_primitive_with_no_kernel_is_an_error_that_lists_each_reason() -> Result<()> {
    let mut registry = Registry::linked()?.clone();
    registry.retain_kernels(|kernel| kernel.op() != "neg");
    let kernels = [neg_kernel("half", 2).bounded(), neg_kernel("picky", 1).declining()];
    let device = device_from(registry, &kernels);

    let graph = negation()?;
    let error = plan(&device, &graph).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    let call = graph.nodes()[0].call();
    let expected = format!(
        "{device} has no kernel for {call}; reference/picky: not this shape; \
         reference/half is bounded, which was not allowed"
    );
    assert_eq!(error.to_string(), expected);
    Ok(())
}

/// A constant's bytes as they are.
struct IdentityLayout;

impl Layout for IdentityLayout {
    fn key(&self) -> String {
        "identity".into()
    }

    fn byte_len(&self, ty: &TensorType) -> usize {
        ty.byte_len()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        packed.copy_from_slice(tensor.bytes());
        Ok(())
    }
}

#[test]
fn a_kernel_may_pack_only_a_constant() -> Result<()> {
    let packing =
        neg_kernel("packing", 1).adjusted(|lowering| Ok(lowering.with_layout(0, IdentityLayout)));
    let error = plan_negation(&[packing], CompileOptions::new()).unwrap_err();
    assert_eq!(error.to_string(), "reference/packing asks to pack an input that is not constant");

    let mut g = Graph::new();
    let weights = g.constant(vector(&[1.0, 2.0]));
    let y = g.neg(weights)?;
    g.output("y", y)?;
    assert_eq!(kernel_names(&plan(&device_with(&[packing]), &g)?), ["packing"]);
    Ok(())
}
