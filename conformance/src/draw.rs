//! Seeded data for cases.

use std::ops::RangeInclusive;

use isobit_core::{BlockFormat, DType, Element, Hasher, Result, Storage, Tensor, TensorType};
use isobit_ops::host::Random;

/// A kind of data. Each aims at one kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    /// Bell-shaped around 0, with every bit of the significand in use.
    Ordinary,
    /// Mostly zeros and a few small integers, which any honest kernel sums exactly.
    Sparse,
    /// Up to ±128, where `exp` overflows and underflows.
    Wide,
    /// Every magnitude from 2^-24 to 2^16, each as likely as another.
    Scales,
    /// Rows with a pattern: one special value throughout, sorted, huge, tiny, or with a run of -∞ or 0 at one end.
    Rows,
    /// Values that rise evenly through ±128, so that neighbours take one branch and round thresholds are met exactly.
    Ramp,
    /// Long runs of zeros, of small integers and of ordinary values, so that no part of a tensor is like the rest.
    Patchy,
    /// Large values of both signs among small ones.
    Cancelling,
    /// Small differences on a large mean.
    Offset,
    /// Subnormals, and values whose products are.
    Tiny,
    /// Ordinary values with a few of ±0, ±∞, NaN and the extremes.
    Special,
    /// Only such values.
    Edges,
    /// A few distinct values, none above zero.
    Ties,
    /// Any bit pattern.
    Bits,
    /// Ordinary values, with some inputs made constants.
    Constant,
    /// Ordinary values, with every input a constant, so that whatever can be packed is.
    Packed,
    /// Ordinary values, with float inputs of one type all being the same tensor.
    Aliased,
}

impl Data {
    pub(crate) const ALL: [Data; 17] = {
        use Data::*;
        [
            Ordinary, Sparse, Wide, Scales, Rows, Ramp, Patchy, Cancelling, Offset, Tiny, Special,
            Edges, Ties, Bits, Constant, Packed, Aliased,
        ]
    };

    /// Together they cover the whole range of f32, and densely where activations lie.
    pub(crate) const RANGES: [Data; 8] = [
        Data::Ordinary,
        Data::Wide,
        Data::Scales,
        Data::Rows,
        Data::Ramp,
        Data::Patchy,
        Data::Special,
        Data::Bits,
    ];

    /// Whether nearly every sum is finite and rounded, so that another order of addition gives other bits.
    pub(crate) fn shows_order(self) -> bool {
        matches!(self, Data::Ordinary | Data::Constant | Data::Packed | Data::Aliased)
    }

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

pub(crate) const EDGES: [f32; 16] = [
    0.0,
    -0.0,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
    f32::MAX,
    f32::MIN,
    f32::MIN_POSITIVE,
    f32::from_bits(1),
    1.0,
    -1.0,
    2_147_483_648.0,
    // Halfway cases for narrowing: to infinity in f16, and to even in f16 and in bf16.
    65_520.0,
    1.0 + 1.0 / 2048.0,
    1.0 + 3.0 / 256.0,
    -0.5,
];

/// The source of a case's tensors. The suite chooses the kind of data, and the case its shapes.
#[derive(Debug)]
pub struct Draw {
    random: Random,
    data: Data,
}

impl Draw {
    pub(crate) fn new(seed: u64, stream: u32, data: Data) -> Self {
        Self { random: Random::new(seed, stream), data }
    }

    /// The data of whatever has this name, such as a case.
    pub(crate) fn named(seed: u64, name: &str, data: Data) -> Self {
        let hash = Hasher::default().bytes(name.as_bytes()).finish();
        Self::new(seed, u32::from_le_bytes(hash.as_bytes().as_chunks().0[0]), data)
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        self.random.below(limit)
    }

    /// A tensor of any type, with the kind of data being tried.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let row = shape.last().copied().unwrap_or(1);
        match dtype.storage() {
            Storage::I32 => self.fill(shape, Self::int),
            Storage::Bool => self.fill(shape, |draw| draw.below(2) == 1),
            Storage::F32 | Storage::F16 | Storage::BF16 | Storage::Block(_)
                if self.data == Data::Bits =>
            {
                self.random_bytes(TensorType::new(dtype, shape)?)
            }
            Storage::Block(format) => self.blocks(format, shape),
            // The subnormals of f16 are not those of f32.
            Storage::F16 if self.data == Data::Tiny => {
                self.fill(shape, |draw| draw.random.uniform() / 8192.0)?.to_dtype(dtype)
            }
            Storage::F32 | Storage::F16 | Storage::BF16 if self.data == Data::Rows => {
                self.patterned_rows(shape)?.to_dtype(dtype)
            }
            Storage::F32 | Storage::F16 | Storage::BF16 if self.data == Data::Ramp => {
                self.ramp(shape)?.to_dtype(dtype)
            }
            Storage::F32 | Storage::F16 | Storage::BF16 if self.data == Data::Patchy => {
                self.patches(shape)?.to_dtype(dtype)
            }
            Storage::F32 | Storage::F16 | Storage::BF16 => {
                self.fill(shape, |draw| draw.float(row))?.to_dtype(dtype)
            }
        }
    }

    /// The rows take the patterns in turn.
    fn patterned_rows(&mut self, shape: &[usize]) -> Result<Tensor> {
        const PATTERNS: usize = 21;
        let ty = TensorType::new(DType::F32, shape)?;
        let mut values: Vec<f32> = (0..ty.len()).map(|_| self.ordinary()).collect();
        let first = self.below(PATTERNS);
        for (number, row) in values.chunks_mut(ty.row_len().max(1)).enumerate() {
            let split = self.below(row.len());
            let mut map =
                |change: fn(f32) -> f32| row.iter_mut().for_each(|value| *value = change(*value));
            match (first + number) % PATTERNS {
                0 => map(|value| value - 200.0),
                1 => map(|value| value * 1e18),
                2 => map(|value| -1e37 * (1.0 + value.abs())),
                3 => map(|value| value * 1e-22),
                4 => row.sort_by(f32::total_cmp),
                5 => row.sort_by(|a, b| b.total_cmp(a)),
                6 => row[..split].fill(f32::NEG_INFINITY),
                7 => row[split..].fill(f32::NEG_INFINITY),
                8 => row[split..].fill(0.0),
                9 => row[split / 4..split].fill(f32::NEG_INFINITY),
                pattern => row.fill(EDGES[pattern - 10]),
            }
        }
        Tensor::new(shape, &values)
    }

    /// The first patch is up to half of the tensor, and never ordinary. The last is ordinary.
    fn patches(&mut self, shape: &[usize]) -> Result<Tensor> {
        let len = TensorType::new(DType::F32, shape)?.len();
        let mut values: Vec<f32> = (0..len).map(|_| self.ordinary()).collect();
        let mut start = 0;
        let mut end = len / 4 + self.below(len / 4 + 1);
        while end < len {
            let is_zero = self.below(2) == 0;
            for value in &mut values[start..end] {
                *value = if is_zero { 0.0 } else { value.round() };
            }
            start = end + 1 + self.below(len / 6);
            end = start + self.below(len / 6);
        }
        Tensor::new(shape, &values)
    }

    /// It starts anywhere, and wraps from 128 to -128. The step is the power of two at which it goes round once.
    fn ramp(&mut self, shape: &[usize]) -> Result<Tensor> {
        let len = TensorType::new(DType::F32, shape)?.len();
        let period = 1 << len.clamp(256, 1 << 24).ilog2();
        let mut place = self.below(period);
        self.fill(shape, |_| {
            place = (place + 1) % period;
            place as f32 * (256.0 / period as f32) - 128.0
        })
    }

    fn random_bytes(&mut self, ty: TensorType) -> Result<Tensor> {
        Tensor::filled_by(ty, |bytes| {
            for part in bytes.chunks_mut(4) {
                part.copy_from_slice(&self.random.word().to_le_bytes()[..part.len()]);
            }
            Ok(())
        })
    }

    /// Blocks of random quants, with scales of the kind of data being tried.
    fn blocks(&mut self, format: BlockFormat, shape: &[usize]) -> Result<Tensor> {
        let ty = TensorType::new(format.dtype(), shape)?;
        let offsets = format.scale_offsets();
        let scales = self.tensor(DType::F16, &[ty.len() / format.block_len(), offsets.len()])?;
        Tensor::filled_by(ty, |bytes| {
            bytes.fill_with(|| self.random.word() as u8);
            for (i, scale) in scales.bytes().chunks(2).enumerate() {
                let start = i / offsets.len() * format.block_bytes() + offsets[i % offsets.len()];
                bytes[start..][..2].copy_from_slice(scale);
            }
            Ok(())
        })
    }

    /// An f32 tensor.
    pub fn floats(&mut self, shape: &[usize]) -> Result<Tensor> {
        self.tensor(DType::F32, shape)
    }

    /// An i32 tensor within a range, which often holds the range's ends.
    pub fn indices(&mut self, shape: &[usize], range: RangeInclusive<i32>) -> Result<Tensor> {
        let (low, high) = range.into_inner();
        self.fill(shape, |draw| match draw.below(8) {
            0 => low,
            1 => high,
            _ => low.wrapping_add(draw.below(high.abs_diff(low) as usize + 1) as i32),
        })
    }

    fn fill<T: Element>(
        &mut self,
        shape: &[usize],
        mut element: impl FnMut(&mut Self) -> T,
    ) -> Result<Tensor> {
        Tensor::filled_by(TensorType::new(T::DTYPE, shape)?, |bytes| {
            for place in bytes.chunks_exact_mut(size_of::<T>()) {
                place.copy_from_slice(T::as_bytes(&[element(self)]));
            }
            Ok(())
        })
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.below(values.len())]
    }

    fn ordinary(&mut self) -> f32 {
        let word = self.random.word();
        (f32::from(word as i16) + f32::from((word >> 16) as i16)) / 26_753.3
    }

    /// An element of a row of this length.
    fn float(&mut self, row: usize) -> f32 {
        let data = self.data;
        match data {
            // Few enough in any row that even bf16 holds the sum of their magnitudes.
            Data::Sparse if self.below((row / 96).max(8)) == 0 => {
                self.pick(&[-2.0, -1.0, 1.0, 2.0])
            }
            Data::Sparse => 0.0,
            Data::Wide => self.random.uniform() * 128.0,
            Data::Scales => {
                let exponent = 127 - 24 + self.below(40) as u32;
                f32::from_bits(self.random.word() & 0x807f_ffff | exponent << 23)
            }
            Data::Cancelling if self.below(2) == 0 => self.pick(&[-1e8, 1e8, -4096.0, 4096.0]),
            Data::Offset => 10_000.0 + self.ordinary(),
            Data::Tiny => self.ordinary() * self.pick(&[1e-44, 1e-40, 1e-38, 1e-38, 1e-20, 1e-20]),
            // Rare enough that not every sum is NaN.
            Data::Special if self.below(4 * row.clamp(1, 64)) == 0 => self.pick(&EDGES[..7]),
            Data::Edges => self.pick(&EDGES),
            Data::Ties => {
                self.pick(&[-3.0, -3.0, -2.0, -2.0, -2.0, -1.5, -0.0, 0.0][..6 + 2 * (row % 2)])
            }
            _ => self.ordinary(),
        }
    }

    fn int(&mut self) -> i32 {
        match self.data {
            Data::Edges | Data::Special => {
                self.pick(&[0, 1, -1, 31, 32, 33, i32::MIN, i32::MAX, (1 << 24) + 1])
            }
            Data::Sparse | Data::Ties => self.below(4) as i32 - 3,
            Data::Ordinary => self.below(81) as i32 - 40,
            _ => self.random.word() as i32,
        }
    }
}
