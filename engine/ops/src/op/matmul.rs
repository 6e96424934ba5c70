//! The matrix product, batched and broadcast as in NumPy. Each output element follows rule 3 (dot product).

use super::prelude::*;
use crate::shape::IndexMap;

/// Kernels see operands of two or more axes, of which only `b` may be narrow.
struct Matmul;

/// The dimensions of a matmul: for each batch, `[m, k] × [k, n]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MatmulShape {
    /// The product of the output's batch axes.
    pub batches: usize,
    /// The rows of one product.
    pub m: usize,
    /// The inner size, which may be 0.
    pub k: usize,
    /// The columns of one product.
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
        if !["matmul_chain", "linear_transpose"].contains(&call.op().name()) {
            shape::expect_op(call, "matmul")?;
        }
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

    /// The maps from a batch of the output to the batch of `a`, and to the batch of `b`, that it reads.
    pub fn batch_maps(&self) -> [&IndexMap; 2] {
        [&self.a_batch, &self.b_batch]
    }

    /// Where a batch's matrices start in `a` and in `b`.
    pub fn offsets(&self, batch: usize) -> (usize, usize) {
        (self.a_batch.offset(batch) * self.m * self.k, self.b_batch.offset(batch) * self.k * self.n)
    }
}

/// One operand as a batch of matrices, with any transposition applied.
struct MatrixView<'a> {
    batch: &'a [usize],
    /// The rows and the columns.
    sizes: [usize; 2],
    /// The distance between rows, and between columns.
    strides: [usize; 2],
}

impl<'a> MatrixView<'a> {
    /// As in NumPy, a vector is a row on the left and a column on the right.
    fn of(call: &'a Call, input: usize, transpose_attr: &str) -> Result<Self> {
        let transposed = call.attrs().has(transpose_attr) && call.attr(transpose_attr)?;
        Ok(match *call.inputs()[input].shape() {
            [] => return Err(Error::invalid("an operand has no axes")),
            [k] if input == 0 => Self { batch: &[], sizes: [1, k], strides: [1, 1] },
            [k] => Self { batch: &[], sizes: [k, 1], strides: [1, 1] },
            [ref batch @ .., rows, columns] if transposed => {
                Self { batch, sizes: [columns, rows], strides: [1, columns] }
            }
            [ref batch @ .., rows, columns] => {
                Self { batch, sizes: [rows, columns], strides: [columns, 1] }
            }
        })
    }
}

fn operands(call: &Call) -> Result<(MatrixView<'_>, MatrixView<'_>)> {
    Ok((MatrixView::of(call, 0, "transpose_a")?, MatrixView::of(call, 1, "transpose_b")?))
}

/// Adds a matmul node. Each operand comes with whether it is transposed.
fn product(g: &mut Graph, a: (Value, bool), b: (Value, bool)) -> Result<Value> {
    let attrs = Attrs::new().with("transpose_a", a.1).with("transpose_b", b.1);
    g.op("matmul", &[a.0, b.0], &attrs)
}

impl Op for Matmul {
    signature!("matmul", Primitive, 2..=2, "transpose_a": Bool = "false", "transpose_b": Bool = "false");

    fn reads_narrow(&self, input: usize, ty: &TensorType, attrs: &Attrs) -> bool {
        // Blocks are read as stored only when they run along the inner axis, as in a linear layer's weight.
        let is_linear_weight = ty.rank() == 2 && attrs.get("transpose_b") == Ok(true);
        input == 1 && (!ty.dtype().is_block() || is_linear_weight)
    }

    fn infer(&self, call: &Call) -> Result<Vec<TensorType>> {
        ensure!(call.inputs().iter().all(|ty| ty.dtype().widened() == F32), "takes floats");
        let (a, b) = operands(call)?;
        ensure!(a.sizes[1] == b.sizes[0], "inner sizes differ, {:?} × {:?}", a.sizes, b.sizes);
        let mut shape = shape::broadcast([a.batch, b.batch])?;
        // A vector operand contributes no axis.
        if call.inputs()[0].rank() > 1 {
            shape.push(a.sizes[0]);
        }
        if call.inputs()[1].rank() > 1 {
            shape.push(b.sizes[1]);
        }
        one_output(F32, shape)
    }

    fn rewrite(&self, g: &mut Graph, call: &Call, inputs: &[Value]) -> Rewritten {
        let (a, b) = operands(call)?;
        let mut inputs = [inputs[0], inputs[1]];
        let mut attrs = call.attrs().clone();
        match (call.inputs()[0].rank(), call.inputs()[1].rank()) {
            (1, _) => {
                inputs[0] = g.reshape(inputs[0], &a.sizes)?;
                attrs = attrs.with("transpose_a", false);
            }
            (_, 1) => {
                inputs[1] = g.reshape(inputs[1], &b.sizes)?;
                attrs = attrs.with("transpose_b", false);
            }
            // Batches that share one `b` are just more rows.
            (3.., 2) if !call.attr::<bool>("transpose_a")? => {
                let rows = a.batch.iter().product::<usize>() * a.sizes[0];
                inputs[0] = g.reshape(inputs[0], &[rows, a.sizes[1]])?;
            }
            _ => return Ok(None),
        }
        let product = g.op("matmul", &inputs, &attrs)?;
        Ok(Some(vec![g.reshape(product, call.outputs()[0].shape())?]))
    }

    /// `da = dy·bᵀ` and `db = aᵀ·dy`, each transposed if its operand was.
    fn gradient(&self, g: &mut Graph, backward: &mut Backward) -> Result<()> {
        let a = backward.inputs()[0];
        let b = backward.inputs()[1];
        let dy = backward.upstream()[0];
        let transpose_a: bool = backward.call().attr("transpose_a")?;
        let transpose_b: bool = backward.call().attr("transpose_b")?;
        if backward.wants(0) {
            let da = if transpose_a {
                product(g, (b, transpose_b), (dy, true))?
            } else {
                product(g, (dy, false), (b, !transpose_b))?
            };
            backward.give(0, da);
        }
        if backward.wants(1) {
            let db = if transpose_b {
                product(g, (dy, true), (a, transpose_a))?
            } else {
                product(g, (a, !transpose_a), (dy, false))?
            };
            backward.give(1, db);
        }
        Ok(())
    }

    fn cost(&self, call: &Call) -> Result<Cost> {
        let products = call.outputs()[0].len() as f64 * MatmulShape::of(call)?.k as f64;
        Ok(Cost::of_one_pass(call).with_products(products))
    }
}

impl Matmul {
    fn bound(&self, call: &Call, inputs: &[&[Interval]], rounding: &Rounding) -> Result<Bound> {
        let dims = MatmulShape::of(call)?;
        let element = |index: usize| {
            let (a_start, b_start) = dims.offsets(index / (dims.m * dims.n));
            let a_row = a_start + index / dims.n % dims.m * dims.a_strides[0];
            let b_column = b_start + index % dims.n * dims.b_strides[1];
            rounding.sum((0..dims.k).map(|k| {
                let a = inputs[0][a_row + k * dims.a_strides[1]];
                let b = inputs[1][b_column + k * dims.b_strides[0]];
                a * b
            }))
        };
        Ok(Bound::Within((0..call.outputs()[0].len()).map(element).collect()))
    }
}

register_op!(Matmul);
register_bound!(Matmul);
