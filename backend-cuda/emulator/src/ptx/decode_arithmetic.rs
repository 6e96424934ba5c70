//! Arithmetic, comparisons and conversions.

use super::decode::{Decoder, exactly, unknown};
use super::operand::Type::{B32, F16, F32, Pred, S32, S64, U16, U32, U64};
use super::operand::{PtxOperand, Type};
use crate::error::{Result, error, require};
use crate::kernel::outcome::{EQUAL, GREATER, LESS, UNORDERED};
use crate::kernel::{Arithmetic as A, Op};

impl<'a> Decoder<'a> {
    pub(super) fn arithmetic(&mut self, parts: &[&str], operands: &[PtxOperand<'a>]) -> Result {
        let (ty, name) = parts.split_last().ok_or_else(unknown)?;
        let ty = Type::named(ty).ok_or_else(unknown)?;
        let signed = ty == S32;
        let wide = if signed { S64 } else { U64 };
        // The types are those of the result and the sources. The constants are further sources,
        // which make the instruction a special case of a more general operation.
        let (op, types, constants): (A, &[Type], &[u32]) = match (name, ty) {
            (["add"], U32 | S32) => (A::Add, &[ty; 3], &[]),
            (["add"], U64 | S64) => (A::Add64, &[ty; 3], &[]),
            (["sub"], U32 | S32) => (A::Subtract, &[ty; 3], &[]),
            (["mul", "lo"], U32 | S32) => (A::MultiplyAdd, &[ty; 3], &[0]),
            (["mad", "lo"], U32 | S32) => (A::MultiplyAdd, &[ty; 4], &[]),
            (["mul", "hi"], U32 | S32) => (A::MultiplyHigh { signed }, &[ty; 3], &[]),
            (["mul", "wide"], U32 | S32) => {
                (A::MultiplyAddWide { signed }, &[wide, ty, ty], &[0, 0])
            }
            (["mad", "wide"], U32 | S32) => {
                (A::MultiplyAddWide { signed }, &[wide, ty, ty, wide], &[])
            }
            ([name @ ("div" | "rem")], U32 | S32) => {
                let op = Op::Divide { signed, remainder: *name == "rem" };
                return self.typed(op, &[ty; 3], &[], operands);
            }
            (["min"], U32 | S32) => (A::Min { signed }, &[ty; 3], &[]),
            (["max"], U32 | S32) => (A::Max { signed }, &[ty; 3], &[]),
            (["neg"], S32) => (A::MultiplyAdd, &[ty; 2], &[u32::MAX, 0]),
            (["abs"], S32) => (A::Abs, &[ty; 2], &[]),
            (["and"], B32 | Pred) => (A::And, &[ty; 3], &[]),
            (["or"], B32 | Pred) => (A::Or, &[ty; 3], &[]),
            (["xor"], B32 | Pred) => (A::Xor, &[ty; 3], &[]),
            (["not"], B32 | Pred) => (A::Xor, &[ty; 2], &[u32::MAX]),
            (["shl"], B32) => (A::ShiftLeft, &[ty, ty, U32], &[]),
            (["shr"], B32 | U32 | S32) => (A::ShiftRight { signed }, &[ty, ty, U32], &[]),
            (["clz"], B32) => (A::LeadingZeros, &[U32, ty], &[]),
            (["prmt"], B32) => (A::Permute, &[ty; 4], &[]),
            (["dp4a", "s32"], S32) => (A::DotBytes, &[ty; 4], &[]),
            (["setp", test], B32 | U32 | S32) => {
                (A::Compare { signed, outcomes: outcomes(test, ty)? }, &[Pred, ty, ty], &[])
            }
            (["setp", test], F32) => {
                (A::FloatCompare { outcomes: outcomes(test, ty)? }, &[Pred, ty, ty], &[])
            }
            (["selp"], _) if !matches!(ty, Pred | F16) => return self.select(ty, operands),
            (["add", "rn"], F32) => (A::FloatAdd, &[ty; 3], &[]),
            (["sub", "rn"], F32) => (A::FloatSubtract, &[ty; 3], &[]),
            (["mul", "rn"], F32) => (A::FloatMultiply, &[ty; 3], &[]),
            (["div", "rn"], F32) => (A::FloatDivide, &[ty; 3], &[]),
            (["sqrt", "rn"], F32) => (A::FloatSqrt, &[ty; 2], &[]),
            (["fma", "rn"], F32) => (A::FloatFma, &[ty; 4], &[]),
            (["add" | "sub" | "mul" | "div" | "sqrt" | "fma", ..], F32) => {
                return Err(error!(
                    InvalidPtx,
                    "float arithmetic must have `.rn` and no other modifier"
                ));
            }
            (["neg"], F32) => (A::FloatNegate, &[ty; 2], &[]),
            (["abs"], F32) => (A::FloatAbs, &[ty; 2], &[]),
            (["cvt", "rn", "f32"], U32 | S32) => (A::IntegerToFloat { signed }, &[F32, ty], &[]),
            (["cvt", "rzi", "s32"], F32) => (A::FloatToSigned, &[S32, ty], &[]),
            (["cvt", "f32"], F16) => (A::HalfToFloat, &[F32, ty], &[]),
            (["cvt", "rn", "f16"], F32) => (A::FloatToHalf, &[F16, ty], &[]),
            (["cvt", "u64"], U32) => (A::MultiplyAddWide { signed }, &[U64, ty], &[1, 0, 0]),
            (["cvt", "u16"], U32) => (A::And, &[U16, ty], &[0xffff]),
            (["cvt", "u32"], U16) => (A::Move, &[U32, ty], &[]),
            _ => return Err(unknown()),
        };
        self.typed(Op::Arithmetic(op), types, constants, operands)
    }

    fn typed(
        &mut self,
        op: Op,
        types: &[Type],
        constants: &[u32],
        operands: &[PtxOperand<'a>],
    ) -> Result {
        let (expected, found) = (types.len(), operands.len());
        require!(found == expected, InvalidPtx, "expected {expected} operands, found {found}");
        let result = self.scope.destination(&operands[0], types[0])?;
        let mut reads = Vec::new();
        for (operand, &ty) in operands.iter().zip(types).skip(1) {
            reads.extend(&self.scope.source(operand, ty)?[..ty.rows() as usize]);
        }
        reads.extend(constants.iter().map(|&bits| self.scope.constant(bits)));
        self.emit(op, &result[..types[0].rows() as usize], &reads, 0);
        Ok(())
    }

    fn select(&mut self, ty: Type, operands: &[PtxOperand<'a>]) -> Result {
        let [to, if_true, if_false, condition] = exactly(operands)?;
        let to = self.scope.destination(to, ty)?;
        let (if_true, if_false) =
            (self.scope.source(if_true, ty)?, self.scope.source(if_false, ty)?);
        let [condition, _] = self.scope.source(condition, Pred)?;
        for half in 0..ty.rows() as usize {
            self.compute(A::Select, to[half], &[if_true[half], if_false[half], condition]);
        }
        Ok(())
    }
}

fn outcomes(test: &str, ty: Type) -> Result<u8> {
    Ok(match (test, ty) {
        ("eq", _) => EQUAL,
        ("ne", _) => LESS | GREATER,
        ("lt", U32 | S32 | F32) | ("lo", U32) => LESS,
        ("le", U32 | S32 | F32) | ("ls", U32) => LESS | EQUAL,
        ("gt", U32 | S32 | F32) | ("hi", U32) => GREATER,
        ("ge", U32 | S32 | F32) | ("hs", U32) => GREATER | EQUAL,
        ("equ" | "neu" | "ltu" | "leu" | "gtu" | "geu", F32) => {
            outcomes(&test[..2], ty)? | UNORDERED
        }
        ("num", F32) => LESS | EQUAL | GREATER,
        ("nan", F32) => UNORDERED,
        _ => return Err(unknown()),
    })
}
