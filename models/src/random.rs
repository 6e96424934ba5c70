//! Seeded Llamas whose tokens are bytes. They need no download, and their hashes are committed.

use isobit_core::{Constant, DType, Error, Hasher, Result, Tensor, TensorType, float};
use isobit_ops::host::{Random, RopeTable};

use crate::config::Config;
use crate::weights::Weights;

pub(crate) const PREFIX: &str = "random:";

pub(crate) fn config(name: &str) -> Result<Config> {
    let (vocabulary, width, feed_forward, layers, heads, kv_heads, head_size, tied) = match name {
        "tiny" => (256, 160, 224, 2, 4, 2, 32, false),
        "135m" => (49152, 576, 1536, 30, 9, 3, 64, true),
        _ => {
            return Err(Error::invalid(format!(
                "there is no model `{PREFIX}{name}`; use {PREFIX}tiny or {PREFIX}135m"
            )));
        }
    };
    Ok(Config {
        vocabulary,
        width,
        feed_forward,
        layers,
        heads,
        kv_heads,
        head_size,
        max_positions: 8192,
        eps: 1e-5,
        rope: RopeTable::new(head_size, 1e5)?,
        tied,
        attention_bias: false,
        mlp_bias: false,
        stops: Vec::new(),
    })
}

/// Uniform bf16 weights, seeded by their names: matrices that keep a unit variance, and gains near 1.
pub(crate) struct RandomWeights;

impl Weights for RandomWeights {
    fn get(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let ty = TensorType::new(DType::BF16, shape)?;
        let digest = Hasher::default().bytes(name.as_bytes()).finish();
        let seed = u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
        Ok(Constant::lazy(ty.clone(), move || {
            let (centre, reach) = if ty.rank() == 1 {
                (1.0, 0.25)
            } else {
                (0.0, (3.0 / ty.row_len() as f32).sqrt())
            };
            let mut random = Random::new(seed, 0);
            Tensor::filled_by(ty.clone(), |bytes| {
                for element in bytes.as_chunks_mut().0 {
                    *element = float::narrow_bf16(random.uniform() * reach + centre).to_le_bytes();
                }
                Ok(())
            })
        }))
    }
}
