//! The layout that a convolution's constant weight is prepacked into for the [direct kernel](super::direct).

use isobit_core::{Layout, Result, Tensor, TensorType};

use crate::gemm::transpose;
use crate::simd::{LANES, NamedIsa, with_simd};

/// Floats as `[group][panel][k][filter]`, where `k` counts channels and then taps. A group's last panel is padded with
/// zeros to a whole number of vectors.
#[derive(Clone, Copy, Debug)]
pub(super) struct FilterPanels {
    pub(super) groups: usize,
    /// The filters of one group.
    pub(super) filters: usize,
    pub(super) k: usize,
    /// The filters of a full panel, which is the width of the ISA's register tile.
    pub(super) width: usize,
}

/// One panel of a [`FilterPanels`].
pub(super) struct Panel {
    pub(super) group: usize,
    /// Its first filter among those of all the groups.
    pub(super) first_filter: usize,
    pub(super) filters: usize,
    /// The filters, with their padding.
    pub(super) width: usize,
    /// The offset of its first float.
    pub(super) start: usize,
}

impl FilterPanels {
    pub(super) fn count(&self) -> usize {
        self.groups * self.filters.div_ceil(self.width)
    }

    pub(super) fn panel(&self, number: usize) -> Panel {
        let per_group = self.filters.div_ceil(self.width);
        let group = number / per_group;
        let first = number % per_group * self.width;
        let filters = self.width.min(self.filters - first);
        Panel {
            group,
            first_filter: group * self.filters + first,
            filters,
            width: filters.next_multiple_of(LANES),
            start: (group * self.filters.next_multiple_of(LANES) + first) * self.k,
        }
    }
}

impl Layout for FilterPanels {
    fn key(&self) -> String {
        format!("cpu {self:?}")
    }

    fn byte_len(&self, _: &TensorType) -> usize {
        self.groups * self.filters.next_multiple_of(LANES) * self.k * size_of::<f32>()
    }

    fn pack(&self, tensor: &Tensor, packed: &mut [u8]) -> Result<()> {
        let weights = tensor.values::<f32>()?;
        let packed: &mut [f32] = bytemuck::cast_slice_mut(packed);
        for panel in (0..self.count()).map(|number| self.panel(number)) {
            let src = &weights[panel.first_filter * self.k..];
            let dst = &mut packed[panel.start..];
            with_simd!(NamedIsa::best().isa, |simd| {
                transpose(simd, src, self.k, [panel.filters, self.k], dst, panel.width)
            });
        }
        Ok(())
    }
}
