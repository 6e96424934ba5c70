//! The tiled matmul.
//!
//! A group computes a square tile, and each thread a rectangle of its outputs, in
//! registers. The inner axis passes through shared memory in slabs, widened, with the next slab in flight
//! while this one is used. Each output has its own accumulator and takes its terms in order, so the
//! tiling cannot change a bit.
//!
//! Under guarded arithmetic, operands are watched as they are staged. A tile that leaves doubt is
//! computed again in integers.

use isobit_core::Result;

use super::dot::CHUNK;
use super::group::Team;
use super::matmul::Product;
use super::panels::{Line, Lines, STEP};
use crate::float::{Extremes, F32, Role, Watch, in_integers, needs_watch, vouched};
use crate::job::Draft;
use crate::lang::{Bool, Shared, U32, Var, barrier, group, param, repeat, thread, when};

/// A device wants about this many groups to be busy.
const GROUPS_WANTED: usize = 128;

#[derive(Clone, Copy)]
struct Tiling {
    side: u32,
    /// The rows and the columns of a thread's outputs: one or two runs of 4.
    each: [u32; 2],
    /// The terms in a slab.
    depth: u32,
}

const LIGHT: Tiling = Tiling { side: 64, each: [4, 4], depth: 16 };
const SMALL: Tiling = Tiling { side: 64, each: [8, 4], depth: 16 };
const LARGE: Tiling = Tiling { side: 128, each: [8, 8], depth: 8 };

impl Tiling {
    /// The threads down the tile, for axis 0, or across it.
    fn threads_along(self, axis: usize) -> u32 {
        self.side / self.each[axis]
    }

    fn threads(self) -> u32 {
        self.threads_along(0) * self.threads_along(1)
    }

    fn outputs(self) -> u32 {
        self.each[0] * self.each[1]
    }

    /// The words between terms in shared memory. The padding spreads stores over the banks.
    fn pitch(self) -> u32 {
        self.side + 4
    }

    /// The place in the tile of a thread's output number `i` along an axis. Runs of 4 interleave, so
    /// that neighbouring threads load neighbouring quads.
    fn place(self, axis: usize, thread: U32, i: U32) -> U32 {
        let (run, within) = i.div_rem(4);
        thread * 4 + (run * (4 * self.threads_along(axis)) + within)
    }
}

/// One quad of each slab, which this thread moves if `exists`.
struct Share {
    exists: Bool,
    line: Line,
    quad: U32,
    first_word: U32,
}

/// One operand's way from device memory into shared memory, which has room for two slabs.
struct Stage {
    tiling: Tiling,
    slabs: Shared<F32>,
    shares: Vec<Share>,
    quads_in_slab: u32,
    quads_in_line: U32,
    watch: Option<(Watch, Role)>,
}

/// A quad for each share.
type Fetched = Vec<[Var<U32>; 4]>;

impl Stage {
    /// The tile's lines start at `first`. Those past `last` repeat it, and their outputs are dropped.
    fn new(
        tiling: Tiling,
        lines: Lines,
        [batch, first, last]: [U32; 3],
        steps: U32,
        watch: Option<(Watch, Role)>,
    ) -> Self {
        let quads_in_slab = tiling.depth / lines.per_quad();
        let (quads, interleaved) =
            (tiling.side * quads_in_slab, param(lines.are_interleaved().into()).eq(1));
        let share = |start: u32| {
            // Neighbouring threads go the way that memory runs.
            let index = thread() + start;
            let (across, along) = (index.div_rem(tiling.side), index.div_rem(quads_in_slab));
            let (line, quad) =
                (interleaved.select(across.1, along.0), interleaved.select(across.0, along.1));
            Share {
                exists: if quads < tiling.threads() { index.lt(quads) } else { Bool::TRUE },
                line: lines.line(batch, (first + line).min(last)),
                quad,
                first_word: quad * (lines.per_quad() * tiling.pitch()) + line,
            }
        };
        Self {
            tiling,
            slabs: Shared::new(2 * tiling.depth * tiling.pitch()),
            shares: (0..quads).step_by(tiling.threads() as usize).map(share).collect(),
            quads_in_slab,
            quads_in_line: steps * (STEP / lines.per_quad()),
            watch,
        }
    }

    /// Past the end of a line there are zeros.
    fn fetch(&self, slab: U32) -> Fetched {
        let fetch = |share: &Share| {
            let (quad, words) =
                (slab * self.quads_in_slab + share.quad, [(); 4].map(|()| Var::new(U32::ZERO)));
            when(share.exists & quad.lt(self.quads_in_line), || {
                words.iter().zip(share.line.quad(quad)).for_each(|(word, loaded)| word.set(loaded));
            });
            words
        };
        self.shares.iter().map(fetch).collect()
    }

    fn start(&self, slab: U32) -> U32 {
        (slab & 1) * (self.tiling.depth * self.tiling.pitch())
    }

    fn put(&self, slab: U32, fetched: Fetched) {
        for (share, words) in self.shares.iter().zip(fetched) {
            when(share.exists, || {
                let first = self.start(slab) + share.first_word;
                for (term, value) in (0..).zip(share.line.widen(words.map(Var::get))) {
                    self.slabs.set(first + term * self.tiling.pitch(), value);
                    self.watch.into_iter().for_each(|(watch, role)| watch.note(role, value));
                }
            });
        }
    }

    /// A thread's operands for one term. `first` is its first quad in the slab.
    fn operands(&self, axis: usize, first: U32, term: u32) -> Vec<F32> {
        let (pitch, threads) = (self.tiling.pitch() / 4, self.tiling.threads_along(axis));
        let run = |run| self.slabs.quad(first + (term * pitch + run * threads));
        (0..self.tiling.each[axis] / 4).flat_map(run).collect()
    }
}

pub(super) fn tiled(draft: &mut Draft<'_>, product: &Product) -> Result<()> {
    let s = &product.shape;
    let tiles = |tiling: Tiling| [s.m, s.n].map(|size| size.div_ceil(tiling.side as usize));
    let groups = |tiling| s.batches * tiles(tiling)[0] * tiles(tiling)[1];
    let fills_large = s.m.min(s.n) > SMALL.side as usize && groups(LARGE) >= GROUPS_WANTED;
    let tiling = match (draft.target.large_tiles, fills_large) {
        (false, _) => LIGHT,
        (true, false) => SMALL,
        (true, true) => LARGE,
    };
    let name = if draft.input(1).dtype.is_block() { "matmul_blocks_tiled" } else { "matmul_tiled" };
    draft.pass(name, (groups(tiling), tiling.threads()), || {
        // Groups that run together share their columns of `b`, which is usually the larger operand.
        let (rest, tile_row) = group().div_rem(param(tiles(tiling)[0]));
        let (batch, tile_column) = rest.div_rem(param(tiles(tiling)[1]));
        let (corner, sizes) =
            ([tile_row, tile_column].map(|tile| tile * tiling.side), [s.m, s.n].map(param));
        let (sources, watch) = (product.sources(batch), needs_watch().then(Watch::new));
        let stages =
            [(0, product.a, Role::Left), (1, product.b, Role::Right)].map(|(i, lines, role)| {
                let lines_here = [sources[i], corner[i], sizes[i] - 1];
                Stage::new(
                    tiling,
                    lines,
                    lines_here,
                    product.steps(),
                    watch.map(|watch| (watch, role)),
                )
            });
        let (y, x) = thread().div_rem(tiling.threads_along(1));
        let totals = vouched(|| accumulate(tiling, &stages, [y, x], s.k));

        let output = |i: U32, value: &dyn Fn(U32, U32) -> F32| {
            let (i, j) = i.div_rem(tiling.each[1]);
            let (row, column) =
                (corner[0] + tiling.place(0, y, i), corner[1] + tiling.place(1, x, j));
            when(row.lt(sizes[0]) & column.lt(sizes[1]), || {
                product
                    .out
                    .set_word((batch * sizes[0] + row) * sizes[1] + column, value(row, column));
            });
        };
        (0..).zip(totals).for_each(|(i, total): (u32, _)| output(i.into(), &|_, _| total.get()));
        if let Some(watch) = watch {
            let seen = Team::whole_group()
                .combine(watch.extremes().0, |a, b| Extremes(a).merge(Extremes(b)).0);
            let again = |row, column| {
                in_integers(|| product.with_terms(sources, (row, column), |terms| terms.total()))
            };
            when(Extremes(seen).leave_doubt(), || {
                repeat(0, tiling.outputs(), 1, |i| output(i, &again))
            });
        }
    })
}

/// Rule 3 for a thread's outputs, row by row.
fn accumulate(tiling: Tiling, stages: &[Stage; 2], place: [U32; 2], terms: usize) -> Vec<Var<F32>> {
    let zeros = || (0..tiling.outputs()).map(|_| Var::new(F32::ZERO)).collect::<Vec<_>>();
    let (slabs, per_chunk) = (param(terms.div_ceil(tiling.depth as usize)), CHUNK / tiling.depth);
    stages.iter().for_each(|stage| stage.put(U32::ZERO, stage.fetch(U32::ZERO)));
    barrier();
    let totals = zeros();
    repeat(0, slabs, per_chunk, |first| {
        let chunk = zeros();
        repeat(0, (slabs - first).min(per_chunk), 1, |i| {
            let slab = first + i;
            let next = stages.each_ref().map(|stage| stage.fetch(slab + 1));
            let firsts = [0, 1].map(|i| (stages[i].start(slab) >> 2) + place[i]);
            let mut sums: Vec<_> = chunk.iter().map(|sum| sum.get()).collect();
            for term in 0..tiling.depth {
                let [a, b] = [0, 1].map(|i| stages[i].operands(i, firsts[i], term));
                let pairs = a.iter().flat_map(|&a| b.iter().map(move |&b| (a, b)));
                sums.iter_mut().zip(pairs).for_each(|(sum, (a, b))| *sum = a.fma(b, *sum));
            }
            chunk.iter().zip(sums).for_each(|(kept, sum)| kept.set(sum));
            stages.iter().zip(next).for_each(|(stage, words)| stage.put(slab + 1, words));
            barrier();
        });
        totals.iter().zip(chunk).for_each(|(total, chunk)| total.set(total.get() + chunk.get()));
    });
    totals
}
