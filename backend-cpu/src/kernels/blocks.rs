//! Matmul and gather on GGUF blocks, which stay packed. A chunk at a time is widened into the first-level cache.

use isobit_core::{Call, Lowering, Result, Site, register_kernel};
use isobit_ops::DOT_CHUNK;
use isobit_ops::shape::MatmulShape;

use super::matmul::{BLOCK_ROWS, THIN_ROWS, part, parts};
use super::{CpuKernel, split};
use crate::Work;
use crate::driver::Cpu;
use crate::gemm::{BlockPanels, F32, PART, Product, TILE_ROWS, row_bytes, stage_blocks, transpose};
use crate::simd::{Simd, WIDTH, with_simd};

fn matmul<S: Simd>(simd: S, call: &Call, threads: usize) -> Result<Work> {
    let (s, dtype, row_bytes) =
        (MatmulShape::of(call)?, call.inputs()[1].dtype(), row_bytes(&call.inputs()[1]));
    // A thin tile needs two panels to keep the multipliers busy.
    let group = S::PANELS[TILE_ROWS - 1].max(2) * WIDTH;
    let [row_parts, column_parts] = parts(&s, group, threads);
    let scratch = [DOT_CHUNK * group, if s.a_strides[1] == 1 { 0 } else { DOT_CHUNK * BLOCK_ROWS }];
    let work = Work::new(s.batches * row_parts * column_parts, move |task| {
        let (block, batch) = (task.index() / column_parts, task.index() / column_parts / row_parts);
        let rows = part(s.m, TILE_ROWS, row_parts, block % row_parts);
        let columns = part(s.n, group, column_parts, task.index() % column_parts);
        let output = task
            .output_ptr::<f32>(0, s.batches * s.m * s.n)
            .wrapping_add((batch * s.m + rows.start) * s.n);
        let a = task
            .input::<f32>(0)
            .get(s.offsets(batch).0 + rows.start * s.a_strides[0]..)
            .unwrap_or_default();
        let (b, [staged_b, staged_a]) =
            (task.input::<u8>(1), scratch.map(|floats| task.scratch::<f32>(floats)));
        // Few rows stream through each panel in turn. Many keep one chunk of `a` in the cache.
        let span = if s.m <= THIN_ROWS { group } else { columns.len() };
        for first in columns.clone().step_by(span) {
            for start in (0..s.k.max(1)).step_by(DOT_CHUNK) {
                let depth = DOT_CHUNK.min(s.k - start);
                let (a, a_stride) = if s.a_strides[1] == 1 {
                    (&a[start..], s.a_strides[0])
                } else {
                    transpose(
                        simd,
                        &a[start * s.a_strides[1]..],
                        s.a_strides[1],
                        [depth, rows.len()],
                        staged_a,
                        depth,
                    );
                    (&*staged_a, depth)
                };
                for column in (first..columns.end.min(first + span)).step_by(group) {
                    let end = columns.end.min(column + group);
                    for (i, panel) in (column..end).step_by(WIDTH).enumerate() {
                        let to = &mut staged_b[i * depth * WIDTH..][..depth * WIDTH];
                        stage_blocks(simd, dtype, &b[panel * row_bytes..], start, to);
                    }
                    let product = Product::<F32> {
                        rows: rows.len(),
                        columns: end - column,
                        depth,
                        a,
                        a_stride,
                        b: staged_b,
                        b_strides: [WIDTH, WIDTH * depth],
                        resume: start > 0,
                    };
                    // SAFETY: these rows and columns of the output are this task's alone.
                    unsafe { product.store_raw(simd, output.add(column), s.n) };
                }
            }
        }
    });
    Ok(work.with_scratch((scratch[0] + scratch[1]) * size_of::<f32>()))
}

/// It reads matmul's layout, so that tied embeddings are stored once.
fn gather<S: Simd>(simd: S, call: &Call) -> Work {
    let table = &call.inputs()[0];
    let (dtype, count, width, row_bytes) =
        (table.dtype(), table.shape()[0] as i32, table.row_len(), row_bytes(table));
    split(call.inputs()[1].len(), 8 * width, width, move |task, range, out: &mut [f32]| {
        let mut staged = [0.0; PART * WIDTH];
        for (&id, out) in task.input::<i32>(1)[range].iter().zip(out.chunks_exact_mut(width)) {
            let row = if id < 0 { id + count } else { id } as usize;
            for (part, out) in out.chunks_exact_mut(PART).enumerate() {
                stage_blocks(
                    simd,
                    dtype,
                    &task.input(0)[row / WIDTH * WIDTH * row_bytes..],
                    part * PART,
                    &mut staged,
                );
                out.iter_mut()
                    .zip(staged.chunks_exact(WIDTH))
                    .for_each(|(out, values)| *out = values[row % WIDTH]);
            }
        }
    })
}

fn lower(site: &Site<'_>) -> Result<Lowering> {
    let (call, cpu) = (site.call(), site.driver::<Cpu>()?);
    let input = usize::from(call.op().name() == "matmul");
    let work = with_simd!(cpu.isa, |simd| if input == 0 {
        gather(simd, call)
    } else {
        matmul(simd, call, cpu.threads)?
    });
    Ok(work.lower(site)?.with_layout(input, BlockPanels))
}

register_kernel! {
    CpuKernel { name: "matmul-blocks", op: "matmul", priority: 0, lower },
    CpuKernel { name: "gather-blocks", op: "gather", priority: 0, lower },
}
