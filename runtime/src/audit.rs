//! A step that checks what kernels do to memory.

use isobit_core::{Error, ErrorKind, Result};

use crate::Instance;
use crate::region::Region;

/// Bytes on each side of every buffer in an audited program. Wider than any vector or tile row.
pub(crate) const GUARD_BAND: usize = 1024;

impl Instance {
    /// Steps with outputs, scratch and guard bands filled with `poison`. It is an error if a band,
    /// an input or a constant changes.
    ///
    /// # Safety
    /// No other instance of the program steps meanwhile, since the constants' bands are written.
    #[doc(hidden)]
    pub unsafe fn step_audited(&mut self, poison: u8) -> Result<()> {
        isobit_core::ensure!(self.program.0.band > 0, "the program was not compiled to be audited");
        let inputs = self
            .inputs
            .iter()
            .map(|input| (format!("input `{}`", input.name), input.region.clone(), true));
        let constants = self.program.0.constants.iter().flatten().flatten();
        let constants = constants.map(|region| ("a constant".to_string(), region.clone(), true));
        let slots =
            self.slots.iter().map(|region| ("an output".to_string(), region.clone(), false));
        let watched: Vec<_> = inputs.chain(constants).chain(slots).collect();

        let mut before = Vec::new();
        for (_, region, read_only) in &watched {
            let mut bytes = vec![poison; region.len + 2 * region.band];
            // SAFETY: the range is the whole buffer, and the caller's duty keeps others off it.
            unsafe {
                if *read_only {
                    region.read(&mut bytes[region.band..][..region.len])?;
                }
                region.buffer.write(0, &bytes)?;
            }
            before.push(bytes);
        }
        self.step()?;
        for ((name, region, read_only), before) in watched.iter().zip(before) {
            let mut after = vec![0; before.len()];
            // SAFETY: as above.
            unsafe { region.buffer.read(0, &mut after)? };
            if let Some(damage) = damage(region, *read_only, &before, &after) {
                return Err(Error::new(ErrorKind::Device, format!("{damage} {name}")));
            }
        }
        Ok(())
    }
}

fn damage(region: &Region, read_only: bool, before: &[u8], after: &[u8]) -> Option<&'static str> {
    let (start, end) = (region.band, region.band + region.len);
    if before[..start] != after[..start] {
        Some("wrote before the start of")
    } else if before[end..] != after[end..] {
        Some("wrote past the end of")
    } else {
        (read_only && before != after).then_some("changed")
    }
}
