//! Layouts with equal keys pack alike.
//!
//! A device keeps one packed copy of a constant for each key. If a key leaves out something that the packing depends
//! on, such as the number of rows, each node is right alone, and the second node of a model reads the first one's copy.

use std::collections::{HashMap, HashSet};

use isobit_core::{
    Attrs, Constant, DType, Graph, Hash, Hasher, Kernel, Layout, Result, Tensor, TensorType,
};
use isobit_ops::Ops;
use isobit_runtime::{CompileOptions, Device, Plan, PlannedCall};

use super::{Miss, Verdict};
use crate::draw::{Data, Draw};

/// How many types of matrix are tried as a tied embedding.
const TIED_TYPES: usize = 200;

#[derive(Default)]
pub(crate) struct Layouts {
    /// For each key and type that has been seen, what a fixed tensor packs to, and the call that asked for that.
    packed: HashMap<(String, TensorType), (Hash, String)>,
    tied: HashSet<TensorType>,
}

impl Layouts {
    /// Checks the layouts that a kernel asks for in a plan against those seen so far.
    pub(crate) fn check(&mut self, kernel: &dyn Kernel, plan: &Plan) -> Verdict {
        for launch in plan.calls().filter(|launch| launch.kernel.id() == kernel.id()) {
            self.check_launch(&launch)?;
        }
        Ok(())
    }

    /// Uses each packed matrix of a plan as a tied embedding, for `gather` and `matmul`, whose kernels may be of one
    /// plug-in and share its keys.
    pub(crate) fn check_tied(&mut self, device: &Device, plan: &Plan) -> Verdict {
        for launch in plan.calls() {
            for (input, ty) in launch.call.inputs().iter().enumerate() {
                let is_matrix =
                    ty.rank() == 2 && ty.dtype().widened() == DType::F32 && !ty.is_empty();
                let is_packed = launch.lowering.layout(input).is_some();
                if !is_matrix
                    || !is_packed
                    || self.tied.len() == TIED_TYPES
                    || !self.tied.insert(ty.clone())
                {
                    continue;
                }
                // A partial backend may lack one of the two.
                let Ok(tied) =
                    device.plan(&tied_embedding(ty)?, &CompileOptions::new().allow_bounded(true))
                else {
                    continue;
                };
                for launch in tied.calls() {
                    self.check_launch(&launch)?;
                }
            }
        }
        Ok(())
    }

    fn check_launch(&mut self, launch: &PlannedCall<'_>) -> Verdict {
        for (input, ty) in launch.call.inputs().iter().enumerate() {
            let Some(layout) = launch.lowering.layout(input) else { continue };
            let hash = packed_hash(layout, ty)?;
            let own = format!("{} for {}", launch.kernel.id(), launch.call);
            let (known, first) =
                self.packed.entry((layout.key(), ty.clone())).or_insert((hash, own.clone()));
            if *known != hash {
                let detail = format!(
                    "{own} packs a constant otherwise than {first}, but under the same key"
                );
                return Err(Miss::Failed("layout", detail));
            }
        }
        Ok(())
    }
}

fn tied_embedding(ty: &TensorType) -> Result<Graph> {
    let mut g = Graph::new();
    let lazy_type = ty.clone();
    let table = g.constant(Constant::lazy(ty.clone(), move || Tensor::zeros(lazy_type.clone())));
    let ids = g.input("ids", DType::I32, [1])?;
    let rows = g.op("gather", &[table, ids], &Attrs::new())?;
    let logits = g.op("matmul", &[rows, table], &Attrs::new().with("transpose_b", true))?;
    g.output("logits", logits)?;
    Ok(g)
}

fn packed_hash(layout: &dyn Layout, ty: &TensorType) -> Result<Hash> {
    let mut draw = Draw::new(0, 0, Data::Bits);
    // Integers may be indices, of which zero is the only safe one.
    let is_integer = ty.dtype() == DType::I32;
    let tensor =
        if is_integer { Tensor::zeros(ty.clone())? } else { draw.tensor(ty.dtype(), ty.shape())? };
    let len = layout.byte_len(ty);
    // A tensor of integers is zeroed, aligned memory whose allocation can fail.
    let words = TensorType::new(DType::I32, [len.div_ceil(4)])?;
    let packed = Tensor::filled_by(words, |bytes| layout.pack(&tensor, &mut bytes[..len]))?;
    Ok(Hasher::default().bytes(&packed.bytes()[..len]).finish())
}
