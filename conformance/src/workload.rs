//! Kernels with work to be timed on. Every backend gets the same cases, so their figures can be compared.

use isobit_core::{Cost, Kernel, Registry, Result};
use isobit_runtime::{CompileOptions, Device, Instance};

use crate::case::Case;
use crate::draw::Data;
use crate::example::sole_call;
use crate::{Cases, cases};

/// One kernel, ready to run one case again and again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Workload {
    /// The case's name.
    pub case: String,
    /// The op with its types and attributes.
    pub call: String,
    /// The work of a step.
    pub cost: Cost,
    /// Whether that is multiply-adds, whose rate is in FLOP/s. Otherwise the rate of bytes says more.
    pub is_product: bool,
    /// Its inputs are set. A step is one call, and first a copy if the op works in place.
    pub instance: Instance,
}

/// A kernel on each [timed](Cases::timed) built-in case of its op that it takes or, failing that, on the largest case
/// that it takes.
pub fn workloads(device: &Device, kernel: &dyn Kernel) -> Result<Vec<Workload>> {
    workloads_among(&cases::built_in(), Registry::linked()?, device, kernel)
}

pub(crate) fn workloads_among(
    families: &[Cases],
    registry: &Registry,
    device: &Device,
    kernel: &dyn Kernel,
) -> Result<Vec<Workload>> {
    let (op, id) = (registry.op(kernel.op())?, kernel.id());
    let prepare = |case: &Case<'_>| {
        let example = case.example(0)?;
        let graph = example.graph(op)?;
        let Some(call) = sole_call(&graph, op.name()) else { return Ok(None) };
        let program = match device
            .compile_with(&graph, &CompileOptions::new().allow_bounded(true).pin(&id))
        {
            Ok(program) if program.plan().kernels().any(|used| used == id) => program,
            Err(error) if error.kind() != isobit_core::ErrorKind::Unsupported => return Err(error),
            _ => return Ok(None),
        };
        let mut instance = program.instance()?;
        example.feeds().try_for_each(|(name, tensor)| instance.set(&name, tensor))?;
        let is_product = op.cost(call)?.operations > Cost::of_one_pass(call).operations;
        Ok(Some(Workload {
            case: case.to_string(),
            call: call.to_string(),
            cost: instance.cost()?,
            is_product,
            instance,
        }))
    };

    let families = || families.iter().filter(|family| family.op == op.name());
    let timed = families().flat_map(Cases::timed_cases);
    let timed = timed.filter_map(|case| prepare(&case).transpose()).collect::<Result<Vec<_>>>()?;
    if !timed.is_empty() {
        return Ok(timed);
    }
    let mut others: Vec<_> = families().flat_map(|family| family.list(0, false)).collect();
    others.retain(|case| case.data == Data::Ordinary && !case.is_extended);
    others.sort_by_key(|case| {
        std::cmp::Reverse(case.sizes.iter().fold(1usize, |n, &size| n.saturating_mul(size.max(1))))
    });
    others.iter().filter_map(|case| prepare(case).transpose()).take(1).collect()
}
