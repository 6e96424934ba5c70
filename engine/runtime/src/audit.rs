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
        // Each region with its name and, if kernels must not change it, its contents.
        let mut watched = Vec::new();
        for input in &self.inputs {
            watched.push((
                format!("input `{}`", input.name),
                input.region.clone(),
                Some(input.given.clone()),
            ));
        }
        for region in self.program.0.constants.iter().flatten().flatten() {
            let mut bytes = vec![0; region.len];
            // SAFETY: the caller's duty keeps others off it.
            unsafe { region.read(&mut bytes)? };
            watched.push(("a constant".into(), region.clone(), Some(bytes)));
        }
        watched.extend(
            self.slots
                .iter()
                .map(|region| ("an output or scratch memory".into(), region.clone(), None)),
        );

        let mut before = Vec::new();
        for (_, region, contents) in &mut watched {
            let (mut bytes, kept) = (
                vec![poison; region.len + 2 * region.band],
                contents.as_mut().map(std::mem::take).unwrap_or_default(),
            );
            bytes[region.band..][..kept.len()].copy_from_slice(&kept);
            // SAFETY: the range is the whole buffer, and the caller's duty keeps others off it.
            unsafe { region.buffer.write(0, &bytes)? };
            before.push(bytes);
        }
        self.step()?;
        for ((name, region, contents), before) in watched.iter().zip(before) {
            let mut after = vec![0; before.len()];
            // SAFETY: as above.
            unsafe { region.buffer.read(0, &mut after)? };
            if let Some(damage) = damage(region, contents.is_some(), &before, &after) {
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
