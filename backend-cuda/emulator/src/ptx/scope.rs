//! What names mean, and which types they fit.

use std::collections::HashMap;

use super::operand::{PtxOperand, Type};
use crate::error::{Result, error, require};
use crate::kernel::Space;

/// What a row holds, before rows are shared.
pub(super) enum Value<'a> {
    Constant(u32),
    Register(&'a str),
}

/// The low and the high row of a value. For a value of 32 bits or fewer, only the first counts.
pub(super) type Halves = [u32; 2];

pub(super) struct Scope<'a> {
    pub(super) parameters: Space,
    pub(super) shared: Space,
    pub(super) values: Vec<Value<'a>>,
    /// The declarations of the form `%r<N>`, whose members get rows when first named.
    families: HashMap<&'a str, (Type, u32)>,
    registers: HashMap<&'a str, (Type, Halves)>,
    constants: HashMap<u32, u32>,
}

impl<'a> Scope<'a> {
    pub(super) fn new() -> Self {
        Self {
            parameters: Space::parameters(),
            shared: Space::shared(),
            values: Vec::new(),
            families: HashMap::new(),
            registers: HashMap::new(),
            constants: HashMap::new(),
        }
    }

    pub(super) fn require_unused(&self, name: &str) -> Result {
        let is_used = self.register_type(name).is_some() || self.symbol(name).is_some();
        require!(!is_used, InvalidPtx, "`{name}` is declared twice");
        Ok(())
    }

    pub(super) fn declare_register(&mut self, name: &'a str, ty: Type) -> Result {
        self.require_unused(name)?;
        self.add_register(name, ty);
        Ok(())
    }

    pub(super) fn declare_family(&mut self, prefix: &'a str, ty: Type, count: u32) -> Result {
        let is_new = self.families.insert(prefix, (ty, count)).is_none();
        require!(is_new, InvalidPtx, "`{prefix}<>` is declared twice");
        Ok(())
    }

    pub(super) fn symbol(&self, name: &str) -> Option<u32> {
        self.shared.address_of(name).or_else(|| self.parameters.address_of(name))
    }

    pub(super) fn register_type(&self, name: &str) -> Option<Type> {
        if let Some(&(ty, _)) = self.registers.get(name) {
            return Some(ty);
        }
        let prefix = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let digits = &name[prefix.len()..];
        let &(ty, count) = self.families.get(prefix)?;
        let is_padded = digits.len() > 1 && digits.starts_with('0');
        (!is_padded && digits.parse::<u32>().ok()? < count).then_some(ty)
    }

    pub(super) fn register(&mut self, name: &'a str, ty: Type) -> Result<Halves> {
        let (declared, rows) = match self.registers.get(name) {
            Some(&known) => known,
            None => {
                let declared = self
                    .register_type(name)
                    .ok_or_else(|| error!(InvalidPtx, "undeclared register `{name}`"))?;
                (declared, self.add_register(name, declared))
            }
        };
        require!(
            declared.fits(ty),
            InvalidPtx,
            "register `{name}` is {declared:?}, which does not fit {ty:?}"
        );
        Ok(rows)
    }

    pub(super) fn destination(&mut self, operand: &PtxOperand<'a>, ty: Type) -> Result<Halves> {
        match operand {
            PtxOperand::Name(name) => self.register(name, ty),
            _ => Err(error!(InvalidPtx, "expected a register, found {operand:?}")),
        }
    }

    pub(super) fn source(&mut self, operand: &PtxOperand<'a>, ty: Type) -> Result<Halves> {
        let fits = |value| (-(1 << (ty.bits() - 1))..1 << ty.bits()).contains(&value);
        let bits = match *operand {
            PtxOperand::Name(name) => return self.register(name, ty),
            PtxOperand::Float(bits) if ty.fits(Type::F32) => u64::from(bits),
            PtxOperand::Integer(value) if ty == Type::Pred => {
                if value == 0 {
                    0
                } else {
                    u64::MAX
                }
            }
            PtxOperand::Integer(value) if !ty.is_float() && fits(value) => {
                value as u64 & (u64::MAX >> (64 - ty.bits()))
            }
            _ => return Err(error!(InvalidPtx, "{operand:?} does not fit {ty:?}")),
        };
        Ok([self.constant(bits as u32), self.constant((bits >> 32) as u32)])
    }

    pub(super) fn constant(&mut self, bits: u32) -> u32 {
        *self.constants.entry(bits).or_insert_with(|| {
            self.values.push(Value::Constant(bits));
            self.values.len() as u32 - 1
        })
    }

    /// A row for a result that the text does not name.
    pub(super) fn discarded(&mut self) -> u32 {
        self.add_row("_")
    }

    fn add_register(&mut self, name: &'a str, ty: Type) -> Halves {
        let low = self.add_row(name);
        let rows = [low, if ty.rows() == 2 { self.add_row(name) } else { low }];
        self.registers.insert(name, (ty, rows));
        rows
    }

    fn add_row(&mut self, name: &'a str) -> u32 {
        self.values.push(Value::Register(name));
        self.values.len() as u32 - 1
    }
}
