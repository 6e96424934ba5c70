//! `sharded` without the feature `ane`: no model is ever sharded.

use isobit_core::{Result, Tensor};
use isobit_runtime::{CompileOptions, Device};

use crate::ModelOptions;
use crate::network::Network;

pub(crate) enum Sequence {}

pub(crate) struct Sharded {
    pub(crate) host: Device,
    pub(crate) kernels: Vec<String>,
    never: Sequence,
}

impl Sharded {
    pub(crate) fn options(_: &Device, options: &ModelOptions) -> ModelOptions {
        options.clone()
    }

    pub(crate) fn new(
        _: &Network,
        _: &Device,
        _: &CompileOptions,
        _: Option<usize>,
    ) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn feed(
        &self,
        _: &mut Option<Sequence>,
        _: &[u32],
        _: usize,
        _: usize,
    ) -> Result<Tensor> {
        match self.never {}
    }
}
