use super::prelude::*;
use crate::shape::IndexMap;

/// Rule 3. Kernels see operands of two or more axes, of which only `b` may be narrow.
struct Matmul;

/// The dimensions of a matmul: for each batch, `[m, k] × [k, n]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MatmulShape {
    /// The product of the output's batch axes.
    pub batches: usize,
    /// The rows of one product.
    pub m: usize,
    /// Its inner size, which may be 0.
    pub k: usize,
    /// Its columns.
    pub n: usize,
    /// The distance between elements of `a` along `m` and along `k`.
    pub a_strides: [usize; 2],
    /// The distance between elements of `b` along `k` and along `n`.
    pub b_strides: [usize; 2],
    a_batch: IndexMap,
    b_batch: IndexMap,
}

impl MatmulShape {
    /// The dimensions of a call that a kernel is offered.
    pub fn of(call: &Call) -> Result<Self> {
        shape::expect_op(call, "matmul")?;
        let (a, b) = operands(call)?;
        let batch = shape::broadcast([a.batch, b.batch])?;
        Ok(Self {
            batches: batch.iter().product(),
            m: a.sizes[0],
            k: a.sizes[1],
            n: b.sizes[1],
            a_strides: a.strides,
            b_strides: b.strides,
            a_batch: IndexMap::broadcast(a.batch, &batch),
            b_batch: IndexMap::broadcast(b.batch, &batch),
        })
    }

    /// From a batch of the output to its batch of `a`, and to its batch of `b`.
    pub fn batch_maps(&self) -> [&IndexMap; 2] {
        [&self.a_batch, &self.b_batch]
    }

    /// Where a batch's matrices start in `a` and in `b`.
    pub fn offsets(&self, batch: usize) -> (usize, usize) {
        (self.a_batch.offset(batch) * self.m * self.k, self.b_batch.offset(batch) * self.k * self.n)
    }
}

struct Operand<'a> {
    batch: &'a [usize],
    sizes: [usize; 2],
    strides: [usize; 2],
}

/// Both operands as matrices. As in NumPy, a vector is a row on the left and a column on the right.
fn operands(call: &Call) -> Result<(Operand<'_>, Operand<'_>)> {
    let operand = |input: usize, transpose: &str| {
        Ok(match (call.inputs()[input].shape(), call.attr::<bool>(transpose)?) {
            ([], _) => return Err(Error::invalid("an operand has no axes")),
            (&[k], _) => Operand {
                batch: &[],
                sizes: if input == 0 { [1, k] } else { [k, 1] },
                strides: [1, 1],
            },
            (&[ref batch @ .., rows, columns], false) => {
                Operand { batch, sizes: [rows, columns], strides: [columns, 1] }
            }
            (&[ref batch @ .., rows, columns], true) => {
                Operand { batch, sizes: [columns, rows], strides: [1, columns] }
            }
        })
    };
    Ok((operand(0, "transpose_a")?, operand(1, "transpose_b")?))
}

impl Op for Matmul {
    signature!("matmul", Primitive, 2..=2, "transpose_a": Bool = "false", "transpose_b": Bool = "false");

    fn reads_narrow(&self, input: usize, ty: &TensorType, attrs: &Attrs) -> bool {
        input == 1
            && (!ty.dtype().is_block() || ty.rank() == 2 && attrs.get("transpose_b") == Ok(true))
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        ensure!(call.inputs().iter().all(|ty| ty.dtype().widened() == F32), "takes floats");
        let (a, b) = operands(call)?;
        ensure!(a.sizes[1] == b.sizes[0], "inner sizes differ, {:?} × {:?}", a.sizes, b.sizes);
        let mut shape = shape::broadcast([a.batch, b.batch])?;
        shape.extend((call.inputs()[0].rank() > 1).then_some(a.sizes[0]));
        shape.extend((call.inputs()[1].rank() > 1).then_some(b.sizes[1]));
        one(F32, shape)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let ((a, b), attrs) = (operands(call)?, call.attrs().clone());
        let (inputs, attrs) = match (call.inputs()[0].rank(), call.inputs()[1].rank()) {
            (1, _) => {
                ([g.reshape(inputs[0], &a.sizes)?, inputs[1]], attrs.with("transpose_a", false))
            }
            (_, 1) => {
                ([inputs[0], g.reshape(inputs[1], &b.sizes)?], attrs.with("transpose_b", false))
            }
            // Batches that share one `b` are just more rows.
            (3.., 2) if !call.attr::<bool>("transpose_a")? => {
                let rows = a.batch.iter().product::<usize>() * a.sizes[0];
                ([g.reshape(inputs[0], &[rows, a.sizes[1]])?, inputs[1]], attrs)
            }
            _ => return Ok(None),
        };
        let product = g.op("matmul", &inputs, &attrs)?;
        Ok(Some(vec![g.reshape(product, call.outputs()[0].shape())?]))
    }

    fn gradient(&self, g: &mut Graph, b: &mut Backward) -> Result<()> {
        let (left, right, up) = (b.inputs()[0], b.inputs()[1], b.upstream()[0]);
        let (turned_a, turned_b) =
            (b.call().attr("transpose_a")?, b.call().attr::<bool>("transpose_b")?);
        let mut product = |(a, transpose_a): (Value, bool), (b, transpose_b): (Value, bool)| {
            let attrs =
                Attrs::new().with("transpose_a", transpose_a).with("transpose_b", transpose_b);
            g.op("matmul", &[a, b], &attrs)
        };
        if b.wants(0) {
            let gradient = match turned_a {
                false => product((up, false), (right, !turned_b))?,
                true => product((right, turned_b), (up, true))?,
            };
            b.give(0, gradient);
        }
        if b.wants(1) {
            let gradient = match turned_b {
                false => product((left, !turned_a), (up, false))?,
                true => product((up, true), (left, turned_a))?,
            };
            b.give(1, gradient);
        }
        Ok(())
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let products = call.outputs()[0].len() as f64 * MatmulShape::of(call)?.k as f64;
        Ok(Cost::of_one_pass(call).with_products(products))
    }

    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let s = MatmulShape::of(call)?;
        let element = |index: usize| {
            let (a, b) = s.offsets(index / (s.m * s.n));
            let (a, b) = (a + index / s.n % s.m * s.a_strides[0], b + index % s.n * s.b_strides[1]);
            rounding.sum(
                (0..s.k)
                    .map(|k| inputs[0][a + k * s.a_strides[1]] * inputs[1][b + k * s.b_strides[0]]),
            )
        };
        Ok(Bound::Within((0..call.outputs()[0].len()).map(element).collect()))
    }
}

register_op!(Matmul);
