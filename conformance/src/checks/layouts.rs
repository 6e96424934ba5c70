//! Layouts with equal keys pack alike.
//!
//! A device keeps one packed copy of a constant for each key. If a key leaves out something that the packing depends on,
//! such as the number of rows, each node is right alone, and the second node of a model reads the first one's copy.

use std::collections::HashMap;

use isobit_core::{DType, Hash, Hasher, Kernel, Layout, Result, Tensor, TensorType};
use isobit_runtime::Plan;

use super::{Miss, Verdict};
use crate::draw::{Data, Draw};

/// For each key and type that has been seen, what a fixed tensor packs to, and the call that asked for that.
#[derive(Default)]
pub(crate) struct Layouts(HashMap<(String, TensorType), (Hash, String)>);

impl Layouts {
    /// Checks the layouts that a kernel asks for in a plan against those seen so far.
    pub(crate) fn check(&mut self, kernel: &dyn Kernel, plan: &Plan) -> Verdict {
        for launch in plan.calls().filter(|launch| launch.kernel.id() == kernel.id()) {
            for (input, ty) in launch.call.inputs().iter().enumerate() {
                let Some(layout) = launch.lowering.layout(input) else { continue };
                let hash = packed_hash(layout, ty)?;
                let entry = self.0.entry((layout.key(), ty.clone()));
                let (known, first_call) = entry.or_insert_with(|| (hash, launch.call.to_string()));
                if *known != hash {
                    let detail = format!(
                        "it packs input {input} of {} otherwise than that of {first_call}, but under the same key, so \
                         they would share one copy",
                        launch.call
                    );
                    return Err(Miss::Failed("layout", detail));
                }
            }
        }
        Ok(())
    }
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
