//! Ops that move elements without looking at them, so only an element's size matters.

use bytemuck::Pod;
use isobit::Result;
use isobit::extend::shape::{self, IndexMap, SliceRange};
use isobit::extend::{Call, Lowering, Site};

use super::lowering;

pub(super) fn transpose(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    let sizes = call.inputs()[0].shape();
    let strides = shape::strides(sizes);
    let axes = shape::permutation(call)?.into_iter().map(|axis| (sizes[axis], strides[axis]));
    Ok(strided(call, 0, IndexMap::new(axes)))
}

pub(super) fn broadcast_to(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    Ok(strided(call, 0, IndexMap::broadcast(call.inputs()[0].shape(), call.outputs()[0].shape())))
}

pub(super) fn slice(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    let SliceRange { axis, start, step, len, .. } = SliceRange::of(call)?;
    let (outer, size, inner) = shape::around(call.inputs()[0].shape(), axis);
    // A step past the end is never taken, and could overflow.
    let axes = [(outer, size * inner), (len, step.min(size) * inner), (inner, 1)];
    Ok(strided(call, start * inner, IndexMap::new(axes)))
}

pub(super) fn concat(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    let (outer, ..) = shape::around(call.outputs()[0].shape(), shape::axis_of(call)?);
    let widths: Vec<_> = call.inputs().iter().map(|part| part.byte_len() / outer).collect();
    let total = widths.iter().sum();
    Ok(lowering(move |mut io| {
        let (joined, mut at) = (io.output(0), 0);
        for (part, &width) in widths.iter().enumerate() {
            paste(io.input(part), width, joined, total, at);
            at += width;
        }
    }))
}

pub(super) fn write(site: &Site<'_>) -> Result<Lowering> {
    let call = site.call();
    let (target, part) = (&call.inputs()[0], &call.inputs()[1]);
    let (outer, size, _) = shape::around(target.shape(), shape::axis_of(call)?);
    let (total, width) = (target.byte_len() / outer, part.byte_len() / outer);
    Ok(lowering(move |mut io| {
        let position = io.input::<i32>(2)[0] as usize;
        paste(io.input(1), width, io.output(0), total, position * (total / size));
    }))
}

pub(super) fn copy(_site: &Site<'_>) -> Result<Lowering> {
    Ok(lowering(|mut io| io.output::<u8>(0).copy_from_slice(io.input(0))))
}

/// Copies each row of `width` bytes into a row of `total` bytes, starting at byte `at`.
fn paste(from: &[u8], width: usize, to: &mut [u8], total: usize, at: usize) {
    for (row, to) in to.chunks_mut(total).enumerate() {
        to[at..][..width].copy_from_slice(&from[row * width..][..width]);
    }
}

/// The output's element i is the input's element `first + map.offset(i)`.
fn strided(call: &Call, first: usize, map: IndexMap) -> Lowering {
    fn of<T: Pod>(first: usize, map: IndexMap) -> Lowering {
        lowering(move |mut io| fetch(&io.input::<T>(0)[first..], &map, 0, io.output(0)))
    }
    match call.outputs()[0].dtype().size() {
        1 => of::<u8>(first, map),
        2 => of::<u16>(first, map),
        _ => of::<u32>(first, map),
    }
}

/// Fills `to` with the elements that `map` gives from `index` on, a run at a time.
pub(super) fn fetch<T: Copy>(from: &[T], map: &IndexMap, mut index: usize, mut to: &mut [T]) {
    let (run, stride) = map.run();
    while !to.is_empty() {
        let (now, later) = to.split_at_mut(to.len().min(run - index % run));
        let from = &from[map.offset(index)..];
        match stride {
            0 => now.fill(from[0]),
            1 => now.copy_from_slice(&from[..now.len()]),
            _ => now.iter_mut().zip(from.iter().step_by(stride)).for_each(|(to, x)| *to = *x),
        }
        index += now.len();
        to = later;
    }
}
