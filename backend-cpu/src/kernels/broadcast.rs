//! Broadcasting for elementwise kernels, which then only ever see slices of equal length.

use isobit_core::Call;
use isobit_ops::shape::IndexMap;

use super::split;
use crate::Work;
use crate::simd::Simd;
use crate::work::Word;

/// Elements at a time, when an operand has to be spelled out in scratch memory.
const BLOCK: usize = 1024;

type Slices = dyn Fn([&[u8]; 3], &mut [u8]) + Send + Sync;

/// Fills `out` with the elements of `from` that `map` gives for indices from `first` on.
pub(super) fn read_mapped(map: &IndexMap, size: usize, from: &[u8], first: usize, out: &mut [u8]) {
    fn typed<T: Word>(map: &IndexMap, from: &[u8], mut index: usize, out: &mut [u8]) {
        let (from, mut out): (&[T], &mut [T]) =
            (bytemuck::cast_slice(from), bytemuck::cast_slice_mut(out));
        let (run, stride) = map.run();
        while !out.is_empty() {
            let (part, rest) = out.split_at_mut((run - index % run).min(out.len()));
            let from = &from[map.offset(index)..];
            match stride {
                0 => part.fill(from[0]),
                1 => part.copy_from_slice(&from[..part.len()]),
                _ => part
                    .iter_mut()
                    .zip(from.iter().step_by(stride))
                    .for_each(|(to, &from)| *to = from),
            }
            (index, out) = (index + part.len(), rest);
        }
    }
    match size {
        1 => typed::<u8>(map, from, first, out),
        2 => typed::<u16>(map, from, first, out),
        _ => typed::<u32>(map, from, first, out),
    }
}

fn elementwise(call: &Call, cost: usize, slices: Box<Slices>) -> Work {
    let (output, out_size) = (&call.outputs()[0], call.outputs()[0].dtype().size());
    let operand = |ty: &isobit_core::TensorType| {
        (
            ty.dtype().size(),
            (ty.len() != output.len()).then(|| IndexMap::broadcast(ty.shape(), output.shape())),
        )
    };
    let operands: Vec<_> = call.inputs().iter().map(operand).collect();
    let spelled = if operands.iter().any(|(_, map)| map.is_some()) { BLOCK * 4 } else { 0 };
    let work = split(output.len(), cost, out_size, move |task, range, out: &mut [u8]| {
        let mut spare = [(); 3].map(|()| task.scratch::<u8>(spelled));
        let block = if spelled > 0 { BLOCK } else { range.len() };
        for (first, out) in range.step_by(block).zip(out.chunks_mut(block * out_size)) {
            let mut inputs = [&[][..]; 3];
            for (i, ((size, map), spare)) in operands.iter().zip(&mut spare).enumerate() {
                let bytes = out.len() / out_size * size;
                inputs[i] = match map {
                    None => &task.input(i)[first * size..][..bytes],
                    Some(map) => {
                        read_mapped(map, *size, task.input(i), first, &mut spare[..bytes]);
                        &spare[..bytes]
                    }
                };
            }
            slices(inputs, out);
        }
    });
    work.with_scratch(3 * spelled)
}

/// `cost` is the time of an element, in units of an addition's.
pub(super) fn unary<S: Simd, A: Word, R: Word>(
    simd: S,
    call: &Call,
    cost: usize,
    f: impl Fn(A) -> R + Send + Sync + 'static,
) -> Work {
    let slices = move |[a, ..]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (out, &a) in
                    bytemuck::cast_slice_mut(out).iter_mut().zip(bytemuck::cast_slice(a))
                {
                    *out = f(a);
                }
            },
        );
    };
    elementwise(call, cost, Box::new(slices))
}

pub(super) fn binary<S: Simd, A: Word, R: Word>(
    simd: S,
    call: &Call,
    f: impl Fn(A, A) -> R + Send + Sync + 'static,
) -> Work {
    let slices = move |[a, b, _]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let pairs = bytemuck::cast_slice(a).iter().zip(bytemuck::cast_slice(b));
                for (out, (&a, &b)) in bytemuck::cast_slice_mut(out).iter_mut().zip(pairs) {
                    *out = f(a, b);
                }
            },
        );
    };
    elementwise(call, 1, Box::new(slices))
}

pub(super) fn ternary<S: Simd, A: Word, B: Word>(
    simd: S,
    call: &Call,
    f: impl Fn(A, B, B) -> B + Send + Sync + 'static,
) -> Work {
    let slices = move |[a, b, c]: [&[u8]; 3], out: &mut [u8]| {
        simd.vectorize(
            #[inline(always)]
            || {
                let triples = bytemuck::cast_slice(a)
                    .iter()
                    .zip(bytemuck::cast_slice(b))
                    .zip(bytemuck::cast_slice(c));
                for (out, ((&a, &b), &c)) in bytemuck::cast_slice_mut(out).iter_mut().zip(triples) {
                    *out = f(a, b, c);
                }
            },
        );
    };
    elementwise(call, 1, Box::new(slices))
}
