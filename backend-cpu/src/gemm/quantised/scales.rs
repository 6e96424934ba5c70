//! Decoding the scales and offsets of one chunk of a panel, as rule 2 (storage types) defines them.

use isobit_core::BlockFormat;

use super::MAX_GROUPS;
use super::layout::header_bytes;
use crate::gemm::{NR, NR_VECTORS};
use crate::simd::{LANES, Simd};

/// One float for each column of a panel.
pub(super) type FloatRow = [[f32; LANES]; NR_VECTORS];

/// The scale and the offset of each group of a chunk.
#[repr(align(64))]
pub(super) struct Scales {
    pub(super) scales: [FloatRow; MAX_GROUPS],
    pub(super) offsets: [FloatRow; MAX_GROUPS],
}

impl Scales {
    pub(super) fn new() -> Self {
        let rows = [[[0.0; LANES]; NR_VECTORS]; MAX_GROUPS];
        Self { scales: rows, offsets: rows }
    }

    /// Decodes a chunk's headers. Each scale is multiplied by `unit`, a power of two that keeps it exact.
    pub(super) fn decode<S: Simd>(
        &mut self,
        simd: S,
        format: BlockFormat,
        headers: &[u8],
        unit: f32,
    ) {
        with_constant_format!(format, |FORMAT| simd.vectorize(
            #[inline(always)]
            move || self.decode_as(simd, FORMAT, headers, unit)
        ))
    }

    #[inline(always)]
    fn decode_as<S: Simd>(&mut self, simd: S, format: BlockFormat, headers: &[u8], unit: f32) {
        let has_offset = format.coding().has_offset;
        let groups = format.block_len() / format.coding().group_len;
        let unit = simd.load(&[unit; LANES]);
        let sign = simd.load(&[if format.negates_offset() { -1.0 } else { 1.0 }; LANES]);

        for (block, header) in headers.chunks_exact(header_bytes(format) * NR).enumerate() {
            let (halves, bytes) = header.split_at(2 * format.scale_offsets().len() * NR);
            let halves = bytemuck::cast_slice::<_, u16>(halves).as_chunks::<LANES>().0;
            let bytes = bytes.as_chunks::<NR>().0;

            let mut d = [simd.zero(); NR_VECTORS];
            let mut m = [simd.zero(); NR_VECTORS];
            for vector in 0..NR_VECTORS {
                d[vector] = simd.mul(simd.load_f16(&halves[vector]), unit);
                if has_offset {
                    m[vector] = simd.mul(simd.load_f16(&halves[NR_VECTORS + vector]), sign);
                }
            }

            if groups == 1 {
                for vector in 0..NR_VECTORS {
                    simd.store(d[vector], &mut self.scales[block][vector]);
                    if has_offset {
                        simd.store(m[vector], &mut self.offsets[block][vector]);
                    }
                }
                continue;
            }
            for group in 0..groups {
                let mut scales = [0; NR];
                let mut offsets = [0; NR];
                for column in 0..NR {
                    let (scale, offset) = format.multipliers(group, |j| bytes[j][column]);
                    scales[column] = scale as u8;
                    offsets[column] = offset;
                }
                for vector in 0..NR_VECTORS {
                    let scale = simd.mul(d[vector], simd.load_i8(&scales.as_chunks().0[vector]));
                    simd.store(scale, &mut self.scales[group][vector]);
                    if has_offset {
                        let offset =
                            simd.mul(m[vector], simd.load_i8(&offsets.as_chunks().0[vector]));
                        simd.store(offset, &mut self.offsets[group][vector]);
                    }
                }
            }
        }
    }
}
