//! Moves, memory and control instructions.

use super::operand::{PtxOperand, Type};
use super::scope::{Halves, Scope};
use crate::error::{Error, Result, error, require};
use crate::kernel::{Arithmetic, Guard, Instruction, Op, Shuffle, Source};

pub(super) struct Decoder<'a> {
    pub(super) scope: Scope<'a>,
    pub(super) code: Vec<Instruction>,
    /// The place of each branch in `code`, and its label.
    pub(super) branches: Vec<(usize, &'a str)>,
    /// The module's `.target`, as a compute capability.
    pub(super) target: u32,
    line: u32,
    guard: Option<Guard>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(scope: Scope<'a>, target: u32) -> Self {
        Self { scope, code: Vec::new(), branches: Vec::new(), target, line: 0, guard: None }
    }

    pub(super) fn instruction(
        &mut self,
        line: u32,
        guard: Option<Guard>,
        opcode: &str,
        operands: &[PtxOperand<'a>],
    ) -> Result {
        (self.line, self.guard) = (line, guard);
        let parts: Vec<&str> = opcode.split('.').collect();
        self.dispatch(&parts, operands)
            .map_err(|error| Error { detail: format!("`{opcode}`: {}", error.detail), ..error })
    }

    fn dispatch(&mut self, parts: &[&str], operands: &[PtxOperand<'a>]) -> Result {
        match *parts {
            ["mov", ty] => self.mov(Type::named(ty).ok_or_else(unknown)?, operands),
            ["cvta", "to", "global", "u64"] => self.mov(Type::U64, operands),
            ["ld", "global", "nc", ref shape @ ..] => {
                self.load(Source::NonCoherent, shape, operands)
            }
            ["ld", "global", ref shape @ ..] => self.load(Source::Global, shape, operands),
            ["ld", "shared", ref shape @ ..] => self.load(Source::Shared, shape, operands),
            ["ld", "param", ref shape @ ..] => self.load(Source::Parameters, shape, operands),
            ["st", "global", ref shape @ ..] => self.store(Source::Global, shape, operands),
            ["st", "shared", ref shape @ ..] => self.store(Source::Shared, shape, operands),
            ["shfl", "sync", mode, "b32"] => self.shuffle(mode, operands),
            ["mma", "sync", "aligned", shape, "row", "col", "s32", "s8", "s8", "s32"] => {
                match shape {
                    "m16n8k16" => self.mma(16, operands),
                    "m16n8k32" => self.mma(32, operands),
                    _ => Err(unknown()),
                }
            }
            ["bar", "sync"] | ["barrier", "sync"] | ["barrier", "sync", "aligned"] => {
                let is_plain = matches!(operands, [PtxOperand::Integer(0..16)]);
                require!(is_plain, InvalidPtx, "expected only a barrier's number, from 0 to 15");
                self.emit(Op::Barrier, &[], &[], 0);
                Ok(())
            }
            ["bra"] | ["bra", "uni"] => {
                let [PtxOperand::Name(label)] = operands else {
                    return Err(error!(InvalidPtx, "expected a label"));
                };
                self.branches.push((self.code.len(), label));
                self.emit(Op::Branch { uniform: parts.len() == 2 }, &[], &[], 0);
                Ok(())
            }
            ["ret" | "exit"] => {
                let [] = exactly(operands)?;
                self.emit(Op::Exit, &[], &[], 0);
                Ok(())
            }
            _ => self.arithmetic(parts, operands),
        }
    }

    pub(super) fn emit(&mut self, op: Op, writes: &[u32], reads: &[u32], immediate: i32) {
        let mut rows = [0; 6];
        rows[..writes.len()].copy_from_slice(writes);
        rows[writes.len()..][..reads.len()].copy_from_slice(reads);
        let (writes, reads) = (writes.len() as u8, reads.len() as u8);
        self.code.push(Instruction {
            op,
            guard: self.guard,
            rows,
            writes,
            reads,
            immediate,
            line: self.line,
        });
    }

    pub(super) fn compute(&mut self, op: Arithmetic, result: u32, reads: &[u32]) {
        self.emit(Op::Arithmetic(op), &[result], reads, 0);
    }

    fn mov(&mut self, ty: Type, operands: &[PtxOperand<'a>]) -> Result {
        let [to, from] = exactly(operands)?;
        if let (PtxOperand::Vector(halves), Type::B32) = (to, ty) {
            return self.unpack(exactly(halves)?, from);
        }
        require!(ty != Type::F16, InvalidPtx, "halves move as .b16");
        let to = self.scope.destination(to, ty)?;
        let from = match from {
            PtxOperand::Vector(halves) if ty == Type::B32 => {
                let [low, high] = exactly(halves)?;
                let halves =
                    [self.scope.source(low, Type::B16)?[0], self.scope.source(high, Type::B16)?[0]];
                self.compute(Arithmetic::PackHalves, to[0], &halves);
                return Ok(());
            }
            PtxOperand::Name(name) => {
                if let Some(op) = special_register(name) {
                    require!(ty.fits(Type::U32), InvalidPtx, "`{name}` is a 32-bit integer");
                    self.emit(op, &to[..1], &[], 0);
                    return Ok(());
                }
                match self.scope.symbol(name) {
                    Some(address) => self.scope.source(&PtxOperand::Integer(address.into()), ty)?,
                    None => self.scope.register(name, ty)?,
                }
            }
            _ => self.scope.source(from, ty)?,
        };
        for half in 0..ty.rows() as usize {
            self.compute(Arithmetic::Move, to[half], &[from[half]]);
        }
        Ok(())
    }

    fn unpack(&mut self, [low, high]: &[PtxOperand<'a>; 2], from: &PtxOperand<'a>) -> Result {
        let [from, _] = self.scope.source(from, Type::B32)?;
        let shift = Arithmetic::ShiftRight { signed: false };
        for (half, op, constant) in [(low, Arithmetic::And, 0xffff), (high, shift, 16)] {
            if !matches!(half, PtxOperand::Name("_")) {
                let [to, _] = self.scope.destination(half, Type::B16)?;
                let constant = self.scope.constant(constant);
                self.compute(op, to, &[from, constant]);
            }
        }
        Ok(())
    }

    fn load(&mut self, source: Source, shape: &[&str], operands: &[PtxOperand<'a>]) -> Result {
        let [data, address] = exactly(operands)?;
        let words = self.data_rows(shape, data, Scope::destination)?;
        if let (Source::Parameters, &PtxOperand::Address { base, offset }) = (source, address)
            && let Some(start) = self.scope.parameters.address_of(base)
        {
            let address = start.wrapping_add_signed(offset).into();
            let first = self.scope.parameters.locate(address, 4 * words.len() as u32);
            let first = first.map_err(|cause| error!(InvalidPtx, "{}", cause.detail))?;
            for (index, &row) in words.iter().enumerate() {
                self.emit(Op::Parameter, &[row], &[], (first + index) as i32);
            }
            return Ok(());
        }
        let (address, offset) = self.address(source, address)?;
        self.emit(Op::Load(source), &words, &address, offset);
        Ok(())
    }

    fn store(&mut self, space: Source, shape: &[&str], operands: &[PtxOperand<'a>]) -> Result {
        let [address, data] = exactly(operands)?;
        let words = self.data_rows(shape, data, Scope::source)?;
        let (address, offset) = self.address(space, address)?;
        let op = if space == Source::Shared { Op::StoreShared } else { Op::StoreGlobal };
        self.emit(op, &[], &[&address[..], &words].concat(), offset);
        Ok(())
    }

    /// The row of each word that a load or store moves.
    fn data_rows(
        &mut self,
        shape: &[&str],
        data: &PtxOperand<'a>,
        resolve: fn(&mut Scope<'a>, &PtxOperand<'a>, Type) -> Result<Halves>,
    ) -> Result<Vec<u32>> {
        let (count, ty) = match *shape {
            [ty] => (1, ty),
            ["v2", ty] => (2, ty),
            ["v4", ty] => (4, ty),
            _ => return Err(unknown()),
        };
        let ty = Type::named(ty)
            .filter(|ty| ty.bits() >= 32 && ty.rows() * count <= 4)
            .ok_or_else(unknown)?;
        let elements = match data {
            PtxOperand::Vector(elements) => elements,
            scalar => std::slice::from_ref(scalar),
        };
        require!(elements.len() == count as usize, InvalidPtx, "expected {count} elements");
        let mut rows = Vec::new();
        for element in elements {
            rows.extend(&resolve(&mut self.scope, element, ty)?[..ty.rows() as usize]);
        }
        Ok(rows)
    }

    fn address(&mut self, space: Source, operand: &PtxOperand<'a>) -> Result<(Halves, i32)> {
        let &PtxOperand::Address { base, offset } = operand else {
            return Err(error!(InvalidPtx, "expected an address, found {operand:?}"));
        };
        if let Some(address) = self.scope.symbol(base) {
            let is_shared = space == Source::Shared && self.scope.shared.address_of(base).is_some();
            require!(is_shared, InvalidPtx, "`{base}` is in another state space");
            return Ok(([self.scope.constant(address), self.scope.constant(0)], offset));
        }
        let may_be_narrow = matches!(space, Source::Shared | Source::Parameters);
        if may_be_narrow && self.scope.register_type(base).is_some_and(|ty| ty.bits() == 32) {
            return Ok((
                [self.scope.register(base, Type::U32)?[0], self.scope.constant(0)],
                offset,
            ));
        }
        Ok((self.scope.register(base, Type::U64)?, offset))
    }

    fn shuffle(&mut self, mode: &str, operands: &[PtxOperand<'a>]) -> Result {
        let mode = match mode {
            "up" => Shuffle::Up,
            "down" => Shuffle::Down,
            "bfly" => Shuffle::Butterfly,
            "idx" => Shuffle::Index,
            _ => return Err(unknown()),
        };
        let [to, sources @ ..] = exactly::<5>(operands)?;
        let writes = match to {
            PtxOperand::Pair(value, in_range) => [
                self.scope.register(value, Type::B32)?[0],
                self.scope.register(in_range, Type::Pred)?[0],
            ],
            _ => [self.scope.destination(to, Type::B32)?[0], self.scope.discarded()],
        };
        let mut reads = [0; 4];
        for (row, source) in reads.iter_mut().zip(sources) {
            *row = self.scope.source(source, Type::B32)?[0];
        }
        self.emit(Op::Shuffle(mode), &writes, &reads, 0);
        Ok(())
    }
}

fn special_register(name: &str) -> Option<Op> {
    if name == "%laneid" {
        return Some(Op::LaneIndex);
    }
    let (name, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)? as u8;
    match name {
        "%tid" => Some(Op::ThreadIndex(axis)),
        "%ntid" => Some(Op::BlockSize(axis)),
        "%ctaid" => Some(Op::BlockIndex(axis)),
        "%nctaid" => Some(Op::GridSize(axis)),
        _ => None,
    }
}

pub(super) fn exactly<'o, 'a, const N: usize>(
    operands: &'o [PtxOperand<'a>],
) -> Result<&'o [PtxOperand<'a>; N]> {
    operands
        .try_into()
        .map_err(|_| error!(InvalidPtx, "expected {N} operands, found {}", operands.len()))
}

pub(super) fn unknown() -> Error {
    error!(InvalidPtx, "unknown instruction or modifier")
}
