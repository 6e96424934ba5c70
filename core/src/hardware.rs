//! What draws a device's power, so that the right meter is read for it.

use std::fmt;

use crate::Result;

/// The hardware that runs a device's launches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hardware {
    /// The host's processor. Make it with [`Self::cpu`].
    #[non_exhaustive]
    Cpu {
        /// How many threads run a step.
        threads: usize,
    },
    /// A GPU in the processor's package, such as Apple's.
    IntegratedGpu,
    /// An NVIDIA GPU. Make it with [`Self::nvidia_gpu`].
    #[non_exhaustive]
    NvidiaGpu {
        /// The GPU's name, as its driver reports it.
        name: String,
        /// The GPU's PCI address, such as `0000:01:00.0`.
        pci_address: Option<String>,
    },
    /// Apple's Neural Engine.
    NeuralEngine,
    /// Any other hardware. Its energy is estimated as a GPU's, unless its driver has an [`EnergyCounter`].
    #[default]
    Other,
}

impl Hardware {
    /// The host's processor, on this many threads.
    pub fn cpu(threads: usize) -> Self {
        Self::Cpu { threads }
    }

    /// An NVIDIA GPU. Its meter is found by its address or, if that is empty, by its name.
    pub fn nvidia_gpu(name: &str, pci_address: &str) -> Self {
        Self::NvidiaGpu {
            name: name.into(),
            pci_address: (!pci_address.is_empty()).then(|| pci_address.into()),
        }
    }
}

/// A running total of energy, which is all that a meter has to offer.
pub trait EnergyCounter: Send + Sync {
    /// The name of the domain that the counter covers, such as `package-0`.
    fn name(&self) -> &str;

    /// Microjoules since some time in the past. An error's message gives the remedy, if there is one.
    fn read(&self) -> Result<u64>;

    /// The reading, in microjoules, at which the counter wraps to 0, if that is known.
    fn range(&self) -> Option<u64> {
        None
    }

    /// Whether the vendor says that readings come from a model, not a sensor. Figures are then labelled `estimated`.
    fn is_modelled(&self) -> bool {
        false
    }
}

impl fmt::Debug for dyn EnergyCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
