//! A Rust kernel behind `lower`.

use std::ffi::{c_char, c_void};

use isobit_core::{Call, Error, Grade, Kernel, Layout, Lowering, Result, Site, Tensor};

use super::device::Opened;
use super::{handle, release};
use crate::abi::{self, Arena, Opaque, Status, Table};
use crate::call::read_call;
use crate::status::answer;

/// A lowering's state.
pub(super) struct Lowered {
    pub(super) call: Call,
    pub(super) lowering: Lowering,
    _arena: Arena,
}

pub(super) fn describe(kernel: &'static dyn Kernel, arena: &mut Arena) -> abi::Kernel {
    let format = |format| abi::number(&abi::FORMATS, format);
    let bounded = match kernel.grade() {
        Grade::Bounded(precision) => arena.one(abi::Precision {
            input: format(precision.input),
            accumulator: format(precision.accumulator),
            output: format(precision.output),
            flushes: precision.flushes.into(),
            ..Table::empty()
        }),
        _ => std::ptr::null(),
    };
    abi::Kernel {
        name: arena.text(kernel.name()),
        backend: arena.text(kernel.backend()),
        op: arena.text(kernel.op()),
        priority: kernel.priority(),
        bounded,
        data: arena.slice([kernel]).cast_mut().cast(),
        lower: Some(lower),
        ..Table::empty()
    }
}

unsafe extern "C" fn lower(
    data: Opaque,
    site: *const abi::Site,
    out: *mut abi::Lowering,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties. `out` is checked for size, and keeps it.
    unsafe {
        answer(error, || {
            let (kernel, site, size) =
                (*data.cast::<&'static dyn Kernel>(), abi::table(site)?, abi::table(out)?.size);
            let ((call, constants), mut arena) = (read_call(site.call)?, Arena::default());
            let lowering = kernel.lower(&Site::new(
                &call,
                &constants,
                &*(*site.device.cast::<Opened>()).driver,
            ))?;
            let layouts =
                (0..constants.len()).filter_map(|input| Some((input, lowering.layout(input)?)));
            let layouts =
                layouts.map(|(input, layout)| describe_layout(&call, input, layout, &mut arena));
            let layouts = layouts.collect::<Result<Vec<_>>>()?;
            out.write(abi::Lowering {
                size,
                release: Some(release::<Lowered>),
                scratch_bytes: lowering.scratch(),
                layout_count: layouts.len(),
                layouts: arena.list(layouts),
                state: handle(Lowered { call, lowering, _arena: arena }),
                ..Table::empty()
            });
            Ok(())
        })
    }
}

fn describe_layout(
    call: &Call,
    input: usize,
    layout: &dyn Layout,
    arena: &mut Arena,
) -> Result<abi::Layout> {
    let (key, bytes) = (arena.text(&layout.key()), layout.byte_len(&call.inputs()[input]));
    Ok(abi::Layout { input, key, bytes, pack: Some(pack), ..Table::empty() })
}

unsafe extern "C" fn pack(
    state: Opaque,
    _: *const abi::Call,
    input: usize,
    tensor: *const c_void,
    packed: Opaque,
    error: *mut c_char,
) -> Status {
    // SAFETY: the host's duties. `packed` has the bytes that the layout asked for.
    unsafe {
        answer(error, || {
            let Lowered { call, lowering, .. } = &*state.cast();
            let (layout, ty) = (
                lowering.layout(input).ok_or_else(|| Error::invalid("no such layout"))?,
                &call.inputs()[input],
            );
            let tensor = Tensor::from_bytes(ty.clone(), abi::slice(tensor.cast(), ty.byte_len())?)?;
            layout.pack(&tensor, std::slice::from_raw_parts_mut(packed.cast(), layout.byte_len(ty)))
        })
    }
}
