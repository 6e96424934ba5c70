//! Fitting a case to what a function can be told. A case is changed rather than left out, so that a function with few
//! parameters still meets every size.

use isobit_core::{Attrs, DType, Op, Result, Tensor, ensure};
use isobit_ops::shape::AttentionShape;
use isobit_runtime::Device;

use crate::Example;
use crate::checks::Trial;
use crate::example::sole_call;

/// Values below this give finite scores, which vanish when a mask adds -∞.
const LARGEST_MASKED: f32 = 128.0;

/// What a function can be told.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The attributes that it takes. The others keep their defaults.
    pub attributes: Vec<String>,
    /// Values that attributes have in every case.
    pub fixed: Attrs,
    /// The type of its floats. It is given f32 values that this type holds.
    pub dtype: DType,
    /// For `attention`, which keys it can hide.
    pub visibility: Visibility,
}

/// How a function for `attention` is told which keys a query sees. Its fourth input has the counts in each case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// By those counts. It must not read a key that is hidden.
    Counts,
    /// By a mask that is added to the scores.
    Mask,
    /// By a flag, under which the last query sees the last key.
    CausalFromEnd,
    /// By a flag, under which the first query sees only the first key.
    CausalFromStart,
    /// It sees them all.
    All,
}

impl Interface {
    pub(super) fn check(&self, op: &dyn Op) -> Result<()> {
        self.fixed.resolve(op.attributes()).map_err(|error| error.about(op.name()))?;
        ensure!(
            !self.fixed.has("causal"),
            "`causal` cannot be fixed; give the function a parameter `causal` or `is_causal`"
        );
        Ok(())
    }

    /// `None` if the example is not for a function. An error if it needs what the function cannot be told.
    pub(super) fn fit(
        &self,
        op: &'static dyn Op,
        example: Example,
        reference: &Device,
    ) -> Result<Option<Example>> {
        // Such a family repeats one in f32, and the function's own type is `dtype`.
        if op.name() != "cast" && example.inputs.iter().any(|input| input.dtype().is_narrow()) {
            return Ok(None);
        }
        // Libraries agree on what an empty axis means only in a product.
        if op.name() != "matmul" && example.inputs.iter().any(|input| input.ty().is_empty()) {
            return Ok(None);
        }
        let batch = example.batch.clone();
        let trial = Trial::new(reference, op, example)?;
        let call = sole_call(&trial.graph, op.name());
        let (inputs, given) = match call {
            Some(call) => {
                let operands = trial.operands()?.into_iter().map(|(tensor, _)| tensor);
                (operands.collect(), call.attrs())
            }
            None if op.name() == "attention" => return Ok(None),
            None => (trial.example.inputs.clone(), &trial.example.attrs),
        };

        let mut example = Example::new(inputs);
        example.batch = batch;
        let resolved = self.fixed.resolve(op.attributes())?;
        let taken = given.iter().filter(|(name, _)| self.attributes.iter().any(|own| own == name));
        let fixed = resolved.iter().filter(|(name, _)| self.fixed.has(name));
        for (name, value) in taken.chain(fixed) {
            example = example.with(name, value.clone());
        }
        if let Some(call) = call.filter(|_| op.name() == "attention") {
            let shape = AttentionShape::of(call)?;
            if !example.attrs.has("scale") {
                example = example.with("scale", (1.0 / (shape.size as f64).sqrt()) as f32);
            }
            // A negative scale would turn a mask's -∞ into +∞.
            if self.visibility != Visibility::Counts && !self.fixed.has("scale") {
                let scale: f32 = example.attrs.get("scale")?;
                example = example.with("scale", scale.abs());
            }
            self.fit_visibility(&mut example.inputs, shape.queries, shape.keys)?;
        }
        example.inputs = self.rounded(&example.inputs)?;
        Ok(Some(example))
    }

    /// The tensors, with their f32 values rounded to the function's type.
    pub(super) fn rounded(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let round = |tensor: &Tensor| match tensor.dtype() {
            DType::F32 => tensor.to_dtype(self.dtype)?.to_dtype(DType::F32),
            _ => Ok(tensor.clone()),
        };
        tensors.iter().map(round).collect()
    }

    fn fit_visibility(&self, inputs: &mut [Tensor], queries: usize, keys: usize) -> Result<()> {
        let mut counts = inputs[3].values::<i32>()?.to_vec();
        let is_causal = counts.iter().any(|&count| count < keys as i32);
        for (row, count) in counts.iter_mut().enumerate() {
            let query = row % queries;
            *count = match self.visibility {
                Visibility::Counts => return Ok(()),
                // Functions differ in what they give for a query that sees no key.
                Visibility::Mask => (*count).max(1),
                Visibility::CausalFromEnd if is_causal && queries <= keys => {
                    (keys - queries + query + 1) as i32
                }
                Visibility::CausalFromStart if is_causal => keys.min(query + 1) as i32,
                _ => keys as i32,
            };
        }
        inputs[3] = Tensor::new(inputs[3].shape(), &counts)?;
        // Functions also differ where scores are not finite, and a mask hides no value that is not.
        let hides_keys = counts.iter().any(|&count| count < keys as i32);
        let tamed = |&value: &f32| {
            if value.is_nan() { 0.0 } else { value.clamp(-LARGEST_MASKED, LARGEST_MASKED) }
        };
        for input in &mut inputs[..2 + usize::from(hides_keys)] {
            let values: Vec<f32> = input.values()?.iter().map(tamed).collect();
            *input = Tensor::new(input.shape(), &values)?;
        }
        Ok(())
    }
}
