//! Rows of a table.

use isobit_core::{Call, DType, Error, Lowering, Result, Site, register_kernel};

use super::{CpuKernel, split};
use crate::Work;
use crate::driver::Cpu;
use crate::gemm::{
    BAND, Bands, BlockBand, BlockBands, PART, Staged, Storage, band_width, with_storage,
};
use crate::simd::{WIDTH, with_simd};
use crate::work::Word;

/// Calls `copy` with the table, each row's number, and its place in the output.
fn rows<A: Word, R: Word>(
    call: &Call,
    copy: impl Fn(&[A], usize, &mut [R]) + Send + Sync + 'static,
) -> Work {
    let (count, ids) = (call.inputs()[0].shape()[0] as i32, call.inputs()[1].len());
    let width = call.outputs()[0].len() / ids;
    split(ids, width, width, move |task, range, out| {
        for (&id, out) in task.input::<i32>(1)[range].iter().zip(out.chunks_exact_mut(width)) {
            copy(task.input(0), if id < 0 { id + count } else { id } as usize, out);
        }
    })
}

fn plain<A: Word, R: Word>(call: &Call, widen: impl Fn(A) -> R + Send + Sync + 'static) -> Work {
    rows(call, move |table, row, out: &mut [R]| {
        let from = &table[row * out.len()..][..out.len()];
        out.iter_mut().zip(from).for_each(|(out, &value)| *out = widen(value));
    })
}

/// Reads a constant table in matmul's packed form, so that tied embeddings are stored once.
fn packed(site: &Site<'_>) -> Result<Lowering> {
    let table = &site.call().inputs()[0];
    if !site.is_constant(0) || table.rank() != 2 || table.dtype().widened() != DType::F32 {
        return Err(Error::unsupported("the table is not a constant matrix of floats"));
    }
    let count = table.shape()[0];
    let work = with_storage!(table.dtype(), |W| {
        rows(site.call(), move |table, row, out: &mut [f32]| {
            let (first, place) =
                (row / BAND * BAND, row % BAND / WIDTH * WIDTH + W::place(row % WIDTH));
            let column =
                table[first * out.len() + place..].iter().step_by(band_width(count, first));
            out.iter_mut().zip(column).for_each(|(out, &bits)| *out = W::widen(bits));
        })
    });
    Ok(work.lower(site)?.with_layout(0, Bands { transposed: true }))
}

/// The same for a table of GGUF blocks.
fn blocks(site: &Site<'_>) -> Result<Lowering> {
    let dtype = site.call().inputs()[0].dtype();
    let work = with_simd!(site.driver::<Cpu>()?.isa, |simd| {
        rows(site.call(), move |table, row, out: &mut [f32]| {
            let (band, mut scratch) =
                (BlockBand::at(table, dtype, out.len(), row), [0.0; PART * BAND]);
            for (start, out) in (0..).step_by(PART).zip(out.chunks_exact_mut(PART)) {
                let mut staged = band.stage(simd, start, Staged::new(simd, &mut scratch, PART));
                for (k, out) in out.iter_mut().enumerate() {
                    *out = staged.row(k, row % BAND / WIDTH)[row % WIDTH];
                }
            }
        })
    });
    Ok(work.lower(site)?.with_layout(0, BlockBands))
}

register_kernel! {
    kernel!("gather", |_simd, call| match call.inputs()[0].dtype() {
        DType::Bool => plain(call, |byte: u8| byte),
        DType::I32 => plain(call, |word: u32| word),
        float => with_storage!(float, |W| plain(call, W::widen)),
    }),
    CpuKernel { name: "gather-packed", op: "gather", priority: 1, lower: packed },
    CpuKernel { name: "gather-blocks", op: "gather", priority: 0, lower: blocks },
}
