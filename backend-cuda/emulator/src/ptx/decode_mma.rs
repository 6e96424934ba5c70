//! `mma.sync` of signed bytes, as one instruction for each of its four results.

use super::decode::{Decoder, exactly};
use super::operand::{PtxOperand, Type};
use crate::error::{Result, error, require};
use crate::kernel::{Arithmetic, Op};

impl<'a> Decoder<'a> {
    /// `k` is 16 or 32.
    pub(super) fn mma(&mut self, k: usize, operands: &[PtxOperand<'a>]) -> Result {
        require!(self.target >= 80, InvalidPtx, "this shape needs .target sm_80 or later");
        let [d, a, b, c] = exactly(operands)?;
        let mut a = self.fragment(a, k / 8, Type::B32)?;
        let mut b = self.fragment(b, k / 16, Type::B32)?;
        let c = self.fragment(c, 4, Type::S32)?;
        let zero = self.scope.constant(0);
        a.resize(4, zero);
        b.resize(2, zero);

        // A result may replace an operand, so all four are computed before any is written.
        let results = [0, 1, 2, 3].map(|i| {
            let result = self.scope.discarded();
            let reads = [a[i / 2], b[0], a[2 + i / 2], b[1], c[i]];
            self.emit(Op::MatrixProduct { is_odd_column: i % 2 == 1 }, &[result], &reads, 0);
            result
        });
        for (to, result) in elements(d, 4)?.iter().zip(results) {
            let [to, _] = self.scope.destination(to, Type::S32)?;
            self.compute(Arithmetic::Move, to, &[result]);
        }
        Ok(())
    }

    fn fragment(&mut self, operand: &PtxOperand<'a>, len: usize, ty: Type) -> Result<Vec<u32>> {
        elements(operand, len)?.iter().map(|word| Ok(self.scope.source(word, ty)?[0])).collect()
    }
}

fn elements<'o, 'a>(operand: &'o PtxOperand<'a>, len: usize) -> Result<&'o [PtxOperand<'a>]> {
    match operand {
        PtxOperand::Vector(elements) if elements.len() == len => Ok(elements),
        _ => Err(error!(InvalidPtx, "expected a vector of {len}, found {operand:?}")),
    }
}
