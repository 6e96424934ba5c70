//! Choosing the instruction set at run time, and dispatching to the code that is compiled for it.

use isobit_core::{Error, ErrorKind, Result};

use super::DotIsa;
#[cfg(target_arch = "x86_64")]
use super::byte_dot::{Vnni256, Vnni512};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "aarch64")]
use super::{byte_dot::NeonDot, neon::Neon};

/// The token of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub(crate) enum Isa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Evaluates an expression with `$simd` bound to the token inside an [`Isa`]. The expression is compiled once for each
/// instruction set.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// What a value of the `isa` option stands for on this processor.
#[derive(Clone, Copy)]
pub(crate) struct NamedIsa {
    pub(crate) name: &'static str,
    pub(crate) isa: Isa,
    pub(crate) dot: DotIsa,
}

impl NamedIsa {
    /// The values of the `isa` option, fastest first.
    pub(crate) const NAMES: [&str; 5] = ["avx512", "avx2vnni", "avx2", "neon", "scalar"];

    const PORTABLE: Self =
        Self { name: "scalar", isa: Isa::Portable(Portable), dot: DotIsa::Portable(Portable) };

    pub(crate) fn best() -> Self {
        Self::NAMES.into_iter().find_map(Self::detect).unwrap_or(Self::PORTABLE)
    }

    pub(crate) fn parse(name: &str) -> Result<Self> {
        let Some(name) = Self::NAMES.into_iter().find(|&known| known == name) else {
            let names = Self::NAMES.join(", ");
            return Err(Error::invalid(format!("unknown ISA `{name}`; use {names}")));
        };
        Self::detect(name).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("this processor lacks {name}"))
        })
    }

    fn detect(name: &'static str) -> Option<Self> {
        match name {
            "scalar" => Some(Self::PORTABLE),
            #[cfg(target_arch = "x86_64")]
            "avx2" => {
                let avx2 = Avx2::detect()?;
                Some(Self { name, isa: Isa::Avx2(avx2), dot: DotIsa::Avx2(avx2) })
            }
            #[cfg(target_arch = "x86_64")]
            "avx2vnni" => {
                let dot = match Vnni256::detect() {
                    Some(vex) => DotIsa::Vnni256Vex(vex),
                    None => DotIsa::Vnni256Evex(Vnni256::detect()?),
                };
                Some(Self { name, isa: Isa::Avx2(Avx2::detect()?), dot })
            }
            #[cfg(target_arch = "x86_64")]
            "avx512" => {
                let avx512 = Avx512::detect()?;
                let dot = Vnni512::detect().map_or(DotIsa::Avx2(avx512.0), DotIsa::Vnni512);
                Some(Self { name, isa: Isa::Avx512(avx512), dot })
            }
            #[cfg(target_arch = "aarch64")]
            "neon" => {
                let dot = match NeonDot::detect() {
                    Some(with_sdot) => DotIsa::NeonDot(with_sdot),
                    None => DotIsa::Neon(NeonDot::detect()?),
                };
                Some(Self { name, isa: Isa::Neon(Neon::detect()?), dot })
            }
            _ => None,
        }
    }
}
