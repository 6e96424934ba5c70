//! A method on [`Graph`] for each op.

use isobit_core::{Attrs, DType, Element, Error, Graph, Result, TensorType, Value};

use crate::shape::integers;
use crate::{Sampling, Window};

mod sealed {
    pub trait Sealed {
        fn graph(&mut self) -> &mut isobit_core::Graph;
    }

    impl Sealed for isobit_core::Graph {
        fn graph(&mut self) -> &mut Self {
            self
        }
    }
}

/// Methods named after their ops, whose arguments are the inputs and then the attributes.
macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($input:ident),+ $(; $($attr:ident: $ty:ty),+)?);)*) => {$(
        $(#[$doc])*
        fn $name(&mut self, $($input: Value),+ $($(, $attr: $ty)+)?) -> Result<Value> {
            let attrs = Attrs::new()$($(.with(stringify!($attr), $attr))+)?;
            self.op(stringify!($name), &[$($input),+], &attrs)
        }
    )*};
}

/// The built-in ops, as methods of [`Graph`].
///
/// Elementwise ops broadcast as in NumPy, and a negative axis counts from the end. An f16 or bf16
/// input widens to f32. [`Ops::op`] reaches the attributes that these methods leave at their defaults.
pub trait Ops: sealed::Sealed {
    /// Any registered op, by name. Gives its first output.
    fn op(&mut self, name: &str, inputs: &[Value], attrs: &Attrs) -> Result<Value> {
        let outputs = self.graph().apply_named(name, inputs, attrs)?;
        outputs.first().copied().ok_or_else(|| Error::invalid(format!("{name}: has no output")))
    }

    methods! {
        /// `a + b`.
        add(a, b);
        /// `a - b`.
        sub(a, b);
        /// `a * b`.
        mul(a, b);
        /// `a / b`, for floats.
        div(a, b);
        /// `a * b + c`, rounded once.
        fma(a, b, c);
        /// The square root.
        sqrt(x);
        /// `-x`.
        neg(x);
        /// `|x|`.
        abs(x);
        /// The larger of each pair; NaN if either is.
        maximum(a, b);
        /// The smaller of each pair; NaN if either is.
        minimum(a, b);
        /// `a == b`.
        equal(a, b);
        /// `a != b`.
        not_equal(a, b);
        /// `a < b`.
        less(a, b);
        /// `a <= b`.
        less_equal(a, b);
        /// `a > b`.
        greater(a, b);
        /// `a >= b`.
        greater_equal(a, b);
        /// `a` where `condition` is true, otherwise `b`.
        select(condition, a, b);
        /// `a & b`, for i32 or bool.
        bitwise_and(a, b);
        /// `a | b`, for i32 or bool.
        bitwise_or(a, b);
        /// `a ^ b`, for i32 or bool.
        bitwise_xor(a, b);
        /// `x << count`, with the count taken modulo 32.
        shift_left(x, count);
        /// `x >> count`, filling with the sign, with the count taken modulo 32.
        shift_right(x, count);
        /// `x >> count`, filling with zeros, with the count taken modulo 32.
        shift_right_logical(x, count);
        /// The upper 32 bits of the unsigned product.
        mul_high(a, b);
        /// Converts values to another type.
        cast(x; dtype: DType);
        /// Reads f32 bits as i32, or i32 bits as f32.
        bitcast(x);
        /// `e^x`.
        exp(x);
        /// The natural logarithm.
        log(x);
        /// The hyperbolic tangent.
        tanh(x);
        /// The error function.
        erf(x);
        /// The sine.
        sin(x);
        /// The cosine.
        cos(x);
        /// The arctangent.
        atan(x);
        /// `x` to the power `y`.
        pow(x, y);
        /// Rounds to an integer: the `nearest` with ties to even, or by `floor`, `ceil` or `trunc`.
        round(x; mode: &str);
        /// `a / b` for i32, truncated. Dividing by 0 gives 0.
        div_int(a, b);
        /// `1 / (1 + e^-x)`.
        sigmoid(x);
        /// `x * sigmoid(x)`.
        silu(x);
        /// `maximum(x, 0)`.
        relu(x);
        /// `x` where it is positive, otherwise `x * negative_slope`.
        leaky_relu(x; negative_slope: f32);
        /// GELU, by the error function.
        gelu(x);
        /// The sum along an axis, which is dropped.
        sum(x; axis: i64);
        /// The maximum along an axis, which is dropped.
        max(x; axis: i64);
        /// The minimum along an axis, which is dropped.
        min(x; axis: i64);
        /// The index of the first maximum along an axis.
        argmax(x; axis: i64);
        /// The running sum of i32 values along an axis.
        cumsum(x; axis: i64);
        /// The mean along an axis, which is dropped.
        mean(x; axis: i64);
        /// The mean of `|x|` along an axis, which is dropped.
        mean_abs(x; axis: i64);
        /// The root of the mean of `x²` along an axis, which is dropped.
        rms(x; axis: i64);
        /// `-Σ p·log(p)` along an axis, which is dropped.
        entropy(p; axis: i64);
        /// `sum(a * b)` along the last axis, which is dropped.
        mul_sum(a, b);
        /// The counts of `|x|` in 256 equal bins from 0 to `limit`. The last bin also counts what lies beyond.
        histogram(x, limit);
        /// For each row of logits, the log-probability of its class in the i32 `targets`.
        log_prob(logits, targets);
        /// The mean of `-log_prob` over the rows.
        cross_entropy(logits, targets);
        /// The mean of `(a - b)²`.
        mse_loss(a, b);
        /// `x`, as a value that no gradient passes through.
        stop_gradient(x);
        /// Softmax along an axis.
        softmax(x; axis: i64);
        /// The logarithm of softmax along an axis.
        log_softmax(x; axis: i64);
        /// RMS norm over the last axis.
        rms_norm(x, weight; eps: f32);
        /// Layer norm over the last axis.
        layer_norm(x, weight, bias; eps: f32);
        /// The matrix product, batched and broadcast as in NumPy.
        matmul(a, b);
        /// `x · weightᵀ` for a weight in GGUF blocks, with each 32 elements of `x` first rounded to 8 bits.
        linear_int8(x, weight);
        /// The rows of `table` at i32 `ids`. A negative id counts from the end.
        gather(table, ids);
        /// `table` with the rows of `source` added at i32 `ids`, in ascending order of the source.
        scatter_add(table, ids, source);
        /// The slices of `x` at i32 `ids` along an axis, as NumPy's `take`.
        take(x, ids; axis: i64);
        /// For each element of `ids`, the element of `x` at that index along an axis, as NumPy's `take_along_axis`.
        take_along_axis(x, ids; axis: i64);
        /// `x` with the slices at i32 `ids` along an axis replaced by `source`. Of equal indices, the last wins.
        scatter(x, ids, source; axis: i64);
        /// Resizes an axis. Output `o` is the sum of `weights[o, t] * x[ids[o, t]]` over the taps `t`.
        resample(x, ids, weights; axis: i64);
        /// Pads the last axes, by the amounts at all their starts and then at all their ends. A negative amount crops.
        ///
        /// The mode is `constant`, which pads with zeros, `edge`, `reflect` or `wrap`.
        pad(x; padding: &[i64], mode: &str);
        /// The same elements in another shape.
        reshape(x; shape: &[usize]);
        /// Reorders axes: axis `i` of the result is axis `axes[i]` of `x`.
        transpose(x; axes: &[usize]);
        /// Repeats `x` to fill a shape.
        broadcast_to(x; shape: &[usize]);
        /// Elements `start..end` along an axis, with Python's rules.
        slice(x; axis: i64, start: i64, end: i64);
        /// `target` with `part` written at an i32 `position` along an axis. On state, this is done in place.
        write(target, part, position; axis: i64);
        /// Rotates each pair `(x[i], x[i + d/2])` of the last axis. See [`RopeTable`](crate::host::RopeTable).
        rope(x, cos, sin);
        /// Grouped-query attention over `[.., heads, positions, size]`.
        ///
        /// Each query sees as many leading keys as its entry in `visible`, an i32 `[.., queries]`.
        attention(q, k, v, visible);
        /// Attention in which `mask`, which broadcasts to `[.., heads, queries, keys]`, is added to the scores.
        masked_attention(q, k, v, mask);
        /// Attention of `[rows, heads, size]` over pools of `[kv_heads, pages, page_len, size]`.
        ///
        /// `tables` is i32 `[tables, width]`, and the rows divide evenly among the tables. Each row sees as many leading
        /// keys of its table's pages as its entry in `visible`.
        paged_attention(q, keys, values, visible, tables);
        /// `pool` with each of `[rows, kv_heads, size]` written at its i32 slot, which is `page * page_len + offset`.
        ///
        /// Of equal slots, the last wins. On state, this is done in place.
        paged_write(pool, rows, slots);
        /// `count` Philox words for each key `[seed low, seed high, stream, position]`.
        random_bits(key; count: usize);
    }

    /// Adds nodes for the gradient of `loss`, one f32, with respect to each of some float values.
    ///
    /// Gradients are f32, and zeros where the loss does not depend on a value. A gradient can be
    /// differentiated again.
    fn gradients(&mut self, loss: Value, of: &[Value]) -> Result<Vec<Value>> {
        crate::autograd::gradients(self.graph(), loss, of)
    }

    /// A tensor with one value throughout.
    fn full<T: Element>(&mut self, shape: &[usize], value: T) -> Result<Value> {
        self.graph().transaction(|g| {
            let value = g.scalar(value);
            g.broadcast_to(value, shape)
        })
    }

    /// The i32 constant `[0, 1, …, len - 1]`.
    fn arange(&mut self, len: usize) -> Result<Value> {
        let numbers = integers(TensorType::new(DType::I32, [len])?, |number| number as i32)?;
        Ok(self.graph().constant(numbers))
    }

    /// Reshapes a tensor to a single axis.
    fn flatten(&mut self, x: Value) -> Result<Value> {
        let len = self.graph().ty(x)?.len();
        self.reshape(x, &[len])
    }

    /// A quantile of `|x|` over all of `tensors`, to within a 256th of the largest. `q` is from 0 to 1.
    fn quantile(&mut self, tensors: &[Value], q: f32) -> Result<Value> {
        self.op("quantile", tensors, &Attrs::new().with("q", q))
    }

    /// `|Σ w·g| / Σ w²` over pairs of a weight and its gradient.
    fn alignment(&mut self, pairs: &[[Value; 2]]) -> Result<Value> {
        self.op("alignment", pairs.as_flattened(), &Attrs::new())
    }

    /// `mean|g| / mean|w| × (1 - H / ln K)` over pairs of a weight and its gradient. H is the entropy of the
    /// normalised norms of the gradients' K columns.
    fn l1_rate(&mut self, pairs: &[[Value; 2]]) -> Result<Value> {
        self.op("l1_rate", pairs.as_flattened(), &Attrs::new())
    }

    /// Adds `samples` to adaptive moving averages. Gives the next `slots`, the means and the gains.
    ///
    /// `slots` is `[4, ..samples]`, and starts as zeros. Slots where `reset` is true are emptied first. A sample
    /// that is 0 or not finite is ignored.
    fn moving_average(
        &mut self,
        slots: Value,
        samples: Value,
        reset: Option<Value>,
    ) -> Result<[Value; 3]> {
        let inputs: Vec<Value> = [slots, samples].into_iter().chain(reset).collect();
        let outputs = self.graph().apply_named("moving_average", &inputs, &Attrs::new())?;
        Ok([outputs[0], outputs[1], outputs[2]])
    }

    /// GELU, by its tanh approximation.
    fn gelu_tanh(&mut self, x: Value) -> Result<Value> {
        self.op("gelu", &[x], &Attrs::new().with("approximate", "tanh"))
    }

    /// `x · weightᵀ`, for a weight stored as `[outputs, inputs]`.
    fn linear(&mut self, x: Value, weight: Value) -> Result<Value> {
        self.op("matmul", &[x, weight], &Attrs::new().with("transpose_b", true))
    }

    /// Attention in which the last query sees every key, the one before it one fewer, and so on.
    fn causal_attention(&mut self, q: Value, k: Value, v: Value) -> Result<Value> {
        self.op("attention", &[q, k, v], &Attrs::new().with("causal", true))
    }

    /// Convolves `[batch, channels, ..]` with a weight of `[filters, channels / groups, ..]`, over 1 to 3 spatial axes.
    fn conv(&mut self, x: Value, weight: Value, window: &Window, groups: usize) -> Result<Value> {
        self.op("conv", &[x, weight], &window.attrs().with("groups", groups))
    }

    /// The transpose of [`Ops::conv`], with a weight of `[channels, filters / groups, ..]`.
    fn conv_transpose(
        &mut self,
        x: Value,
        weight: Value,
        window: &Window,
        groups: usize,
    ) -> Result<Value> {
        self.op("conv_transpose", &[x, weight], &window.attrs().with("groups", groups))
    }

    /// The maximum of each window of `[batch, channels, ..]`.
    fn max_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        self.op("max_pool", &[x], &window.attrs().with("kernel", kernel))
    }

    /// The average of each window of `[batch, channels, ..]`. The padding counts, as zeros.
    fn avg_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        self.op("avg_pool", &[x], &window.attrs().with("kernel", kernel))
    }

    /// Joins tensors along an axis.
    fn concat(&mut self, parts: &[Value], axis: i64) -> Result<Value> {
        self.op("concat", parts, &Attrs::new().with("axis", axis))
    }

    /// The `k` largest values along the last axis, largest first, and their indices.
    fn top_k(&mut self, x: Value, k: usize) -> Result<(Value, Value)> {
        let outputs = self.graph().apply_named("top_k", &[x], &Attrs::new().with("k", k))?;
        Ok((outputs[0], outputs[1]))
    }

    /// Draws one index for each row of logits, with that row's key. See [`Ops::random_bits`].
    fn sample(&mut self, logits: Value, key: Value, sampling: Sampling) -> Result<Value> {
        self.op("sample", &[logits, key], &sampling.attrs())
    }
}

impl Ops for Graph {}
