//! One op at given shapes, and timing it in turn with its peers.

use std::time::Instant;

use isobit_core::Storage;
use isobit_energy::median;

use crate::extend::{Call, OpKind};
use crate::{
    Attrs, CompileOptions, Constant, DType, Device, Error, Graph, Instance, Random, Result, Tensor,
    TensorType,
};

/// Runs one round of a benchmark, and waits for it.
pub type Runner = Box<dyn FnMut() -> Result<()>>;

/// An operand of an [`OpGraph`].
#[derive(Clone, Debug)]
pub struct OpInput {
    pub ty: TensorType,
    /// Whether it is a constant, which a device may pack, and not an input of the graph.
    pub is_constant: bool,
}

/// A graph that holds only copies of one op, each on operands of its own.
#[derive(Debug)]
pub struct OpGraph {
    pub graph: Graph,
    operands: Vec<OpInput>,
    /// The name of each input of the graph, and which operand it is.
    inputs: Vec<(String, usize)>,
}

impl OpGraph {
    /// `constant` gives the value of each constant operand, from its type and its position, when a device packs it.
    pub fn new(
        op: &str,
        operands: &[OpInput],
        attrs: &Attrs,
        copies: u32,
        constant: fn(TensorType, usize) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut graph = Graph::new();
        let mut inputs = Vec::new();
        for copy in 0..copies {
            let mut values = Vec::new();
            for (position, OpInput { ty, is_constant }) in operands.iter().cloned().enumerate() {
                if is_constant {
                    let value = Constant::lazy(ty.clone(), move || constant(ty.clone(), position));
                    values.push(graph.constant(value));
                } else {
                    let name = inputs.len().to_string();
                    values.push(graph.input(&name, ty.dtype(), ty.shape())?);
                    inputs.push((name, position));
                }
            }
            for (index, output) in graph.apply_named(op, &values, attrs)?.into_iter().enumerate() {
                graph.output(&format!("{copy}.{index}"), output)?;
            }
        }
        Ok(Self { graph, operands: operands.into(), inputs })
    }

    /// The op's own call. The graph builder may have put casts before it, and reshapes around it.
    pub fn call(&self) -> Result<&Call> {
        let mut calls = self.graph.nodes().iter().map(|node| node.call());
        calls
            .rfind(|call| call.op().kind() != OpKind::View)
            .ok_or_else(|| Error::invalid("the op computes nothing at these shapes"))
    }

    /// The [random](random_tensor) value of an operand, which is the same in every copy.
    pub fn operand(&self, position: usize) -> Result<Tensor> {
        random_tensor(self.operands[position].ty.clone(), position)
    }

    /// An instance of all the copies with their [operands](Self::operand) set, and the bounded kernels that it uses.
    pub fn instance(
        &self,
        device: &Device,
        options: &CompileOptions,
    ) -> Result<(Instance, Vec<String>)> {
        let program = device.compile_with(&self.graph, options)?;
        let mut instance = program.instance()?;
        for (name, position) in &self.inputs {
            instance.set(name, &self.operand(*position)?)?;
        }
        Ok((instance, program.plan().bounded_kernels()))
    }

    /// Steps such an instance, and gives the first output of its first copy.
    pub fn result(instance: &mut Instance) -> Result<Tensor> {
        instance.step()?;
        instance.get("0.0")
    }
}

/// Floats are uniform in [-1, 1), blocks are of about that size, and both differ from stream to stream. Integers are zero, which is a valid index.
pub fn random_tensor(ty: TensorType, stream: usize) -> Result<Tensor> {
    if ty.dtype().widened() != DType::F32 {
        return Tensor::zeros(ty);
    }
    let mut random = Random::new(0, stream as u32);
    if let Storage::Block(format) = ty.dtype().storage() {
        return Tensor::filled_by(ty, |bytes| {
            random.fill_blocks(format, 1.0, bytes);
            Ok(())
        });
    }
    let tensor = Tensor::filled_by(TensorType::new(DType::F32, ty.shape())?, |bytes| {
        bytes.as_chunks_mut().0.fill_with(|| random.uniform().to_le_bytes());
        Ok(())
    })?;
    tensor.to_dtype(ty.dtype())
}

/// The seconds that one copy of an op took, over the rounds.
#[derive(Clone, Copy, Debug)]
pub struct TimeRange {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

/// Times runners in turn, so that a change in the machine's speed touches all alike. One more round warms them up.
pub fn time_interleaved(
    runners: &mut [&mut Runner],
    rounds: u32,
    copies: u32,
) -> Result<Vec<TimeRange>> {
    let mut times = vec![Vec::new(); runners.len()];
    for round in 0..=rounds.max(1) {
        for (run, times) in runners.iter_mut().zip(&mut times) {
            let start = Instant::now();
            run()?;
            if round > 0 {
                times.push(start.elapsed().as_secs_f64() / f64::from(copies));
            }
        }
    }
    let summarise = |mut times: Vec<f64>| {
        let median = median(&mut times).unwrap_or_default();
        TimeRange { median, least: times[0], most: times[times.len() - 1] }
    };
    Ok(times.into_iter().map(summarise).collect())
}
