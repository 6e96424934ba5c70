//! The order in which steps take a dataset's sequences.
//!
//! The epochs are laid end to end and cut into batches, so a batch may span two epochs. Each epoch's order is drawn
//! from the seed and the epoch's number alone, so any batch can be computed without those before it.

use isobit_ops::host::Random;

use super::Dataset;
use crate::Sequence;

/// Gives the batches of one dataset by number. It caches the order of the latest epoch.
pub(crate) struct Batcher {
    batch_size: usize,
    epoch: Option<u32>,
    order: Vec<usize>,
}

impl Batcher {
    pub(crate) fn new(batch_size: usize) -> Self {
        Self { batch_size, epoch: None, order: Vec::new() }
    }

    /// The batch with this index, from 0.
    pub(crate) fn batch(&mut self, data: &Dataset, index: u128) -> Vec<Sequence> {
        let epoch_len = data.sequence_count() as u128;
        let first = index * self.batch_size as u128;
        let mut batch = Vec::new();
        for position in first..first + self.batch_size as u128 {
            // A random stream's number has 32 bits, so the orders repeat after 2^32 epochs.
            let epoch = (position / epoch_len) as u32;
            if self.epoch != Some(epoch) {
                self.order = epoch_order(data, epoch);
                self.epoch = Some(epoch);
            }
            batch.push(data.sequence(self.order[(position % epoch_len) as usize]));
        }
        batch
    }
}

/// The file's order, or a Fisher–Yates shuffle of it.
fn epoch_order(data: &Dataset, epoch: u32) -> Vec<usize> {
    let mut order: Vec<usize> = (0..data.sequence_count()).collect();
    if let Some(seed) = data.seed() {
        let mut random = Random::new(seed, epoch);
        for i in 1..order.len() {
            order.swap(i, random.below(i + 1));
        }
    }
    order
}
