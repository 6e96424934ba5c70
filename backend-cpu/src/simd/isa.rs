//! Choosing the instruction set at run time, and dispatching to the code that is compiled for it.

use isobit_core::{Error, ErrorKind, Result, ensure};

#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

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

impl Isa {
    /// The values of the `isa` option, fastest first.
    pub(crate) const NAMES: [&str; 4] = ["avx512", "avx2", "neon", "scalar"];

    pub(crate) fn best() -> Self {
        Self::NAMES.into_iter().find_map(Self::detect).unwrap_or(Self::Portable(Portable))
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        ensure!(
            Self::NAMES.contains(&name),
            "unknown ISA `{name}`; use {}",
            Self::NAMES.join(", ")
        );
        Self::detect(name).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("this processor lacks {name}"))
        })
    }

    fn detect(name: &str) -> Option<Self> {
        match name {
            "scalar" => Some(Self::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            "avx2" => Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            "avx512" => Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            "neon" => Neon::detect().map(Self::Neon),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
        }
    }
}
