//! The syntax of operands, and types.

use super::tokens::Tokens;
use crate::error::{Result, error};

#[derive(Debug)]
pub(super) enum PtxOperand<'a> {
    Name(&'a str),
    Integer(i128),
    Float(u32),
    Vector(Vec<PtxOperand<'a>>),
    Address {
        base: &'a str,
        offset: i32,
    },
    /// `value|predicate`
    Pair(&'a str, &'a str),
}

impl<'a> PtxOperand<'a> {
    pub(super) fn parse(tokens: &mut Tokens<'a>) -> Result<Self> {
        if tokens.take("{") {
            let elements = tokens.list(Self::scalar)?;
            tokens.expect("}")?;
            return Ok(Self::Vector(elements));
        }
        if tokens.take("[") {
            let base = tokens.identifier()?;
            let offset = match tokens.take("+").then(|| Self::scalar(tokens)).transpose()? {
                None => Some(0),
                Some(Self::Integer(offset)) => i32::try_from(offset).ok(),
                Some(_) => None,
            };
            let offset =
                offset.ok_or_else(|| error!(InvalidPtx, "an offset is a signed 32-bit integer"))?;
            tokens.expect("]")?;
            return Ok(Self::Address { base, offset });
        }
        match Self::scalar(tokens)? {
            Self::Name(value) if tokens.take("|") => Ok(Self::Pair(value, tokens.identifier()?)),
            scalar => Ok(scalar),
        }
    }

    fn scalar(tokens: &mut Tokens<'a>) -> Result<Self> {
        let sign = if tokens.take("-") { -1 } else { 1 };
        let token = tokens.next()?;
        let operand = match token.as_bytes() {
            [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 && sign == 1 => {
                u32::from_str_radix(&token[2..], 16).ok().map(Self::Float)
            }
            [b'0'..=b'9', ..] => integer(token).map(|size| Self::Integer(sign * i128::from(size))),
            [b'%' | b'$' | b'_' | b'a'..=b'z' | b'A'..=b'Z', ..] if sign == 1 => {
                Some(Self::Name(token))
            }
            _ => None,
        };
        operand.ok_or_else(|| error!(InvalidPtx, "`{token}` is not an operand"))
    }
}

pub(super) fn integer(token: &str) -> Option<u64> {
    let token = token.strip_suffix('U').unwrap_or(token);
    let (digits, radix) = match token.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&token[2..], 16),
        [b'0', b'b' | b'B', ..] => (&token[2..], 2),
        [b'0', ..] => (token, 8),
        _ => (token, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Type {
    Pred,
    B16,
    U16,
    F16,
    B32,
    U32,
    S32,
    F32,
    B64,
    U64,
    S64,
}

impl Type {
    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "b16" => Self::B16,
            "u16" => Self::U16,
            "f16" => Self::F16,
            "b32" => Self::B32,
            "u32" => Self::U32,
            "s32" => Self::S32,
            "f32" => Self::F32,
            "b64" => Self::B64,
            "u64" => Self::U64,
            "s64" => Self::S64,
            _ => return None,
        })
    }

    pub(super) fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::B16 | Self::U16 | Self::F16 => 16,
            Self::B32 | Self::U32 | Self::S32 | Self::F32 => 32,
            Self::B64 | Self::U64 | Self::S64 => 64,
        }
    }

    pub(super) fn rows(self) -> u32 {
        self.bits().div_ceil(32)
    }

    pub(super) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32)
    }

    /// PTX's rule: sizes agree, and floats mix with integers only through the untyped `.b` types.
    pub(super) fn fits(self, other: Self) -> bool {
        let is_untyped = |ty| matches!(ty, Self::B16 | Self::B32 | Self::B64);
        self.bits() == other.bits()
            && (is_untyped(self) || is_untyped(other) || self.is_float() == other.is_float())
    }
}
