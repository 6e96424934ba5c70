//! Calls and types, to C and back.

use isobit_core::{Attr, Attrs, Call, Error, Registry, Result, TensorType};

use crate::abi;
#[cfg(feature = "load")]
use crate::abi::{Arena, Table};

#[cfg(feature = "load")]
impl Arena {
    fn ty(&mut self, ty: &TensorType, is_constant: bool) -> abi::Type {
        abi::Type {
            dtype: abi::number(&abi::DTYPES, ty.dtype()),
            is_constant: is_constant.into(),
            shape: self.slice(ty.shape().iter().copied()),
            rank: ty.rank(),
            elements: ty.len(),
            bytes: ty.byte_len(),
            ..Table::empty()
        }
    }

    fn attr(&mut self, name: &str, value: &Attr) -> abi::Attr {
        let named = abi::Attr { name: self.text(name), ..Table::empty() };
        match *value {
            Attr::Bool(truth) => abi::Attr { kind: abi::ATTR_BOOL, integer: truth.into(), ..named },
            Attr::Int(integer) => abi::Attr { kind: abi::ATTR_INT, integer, ..named },
            Attr::Float(number) => abi::Attr { kind: abi::ATTR_FLOAT, number, ..named },
            Attr::Ints(ref all) => abi::Attr {
                kind: abi::ATTR_INTS,
                integers: self.slice(all.clone()),
                integer_count: all.len(),
                ..named
            },
            _ => abi::Attr { kind: abi::ATTR_TEXT, text: self.text(&value.to_string()), ..named },
        }
    }

    pub(crate) fn call(
        &mut self,
        call: &Call,
        is_constant: impl Fn(usize) -> bool,
    ) -> *const abi::Call {
        let inputs =
            call.inputs().iter().enumerate().map(|(i, ty)| self.ty(ty, is_constant(i))).collect();
        let outputs = call.outputs().iter().map(|ty| self.ty(ty, false)).collect();
        let attrs: Vec<_> =
            call.attrs().iter().map(|(name, value)| self.attr(name, value)).collect();
        let table = abi::Call {
            op: self.text(call.op().name()),
            inputs: self.list(inputs),
            input_count: call.inputs().len(),
            outputs: self.list(outputs),
            output_count: call.outputs().len(),
            attr_count: attrs.len(),
            attrs: self.list(attrs),
            in_place: call.op().in_place(),
            ..Table::empty()
        };
        self.one(table)
    }
}

/// # Safety
/// The table is as the header says.
unsafe fn read_type(ty: &abi::Type) -> Result<TensorType> {
    // SAFETY: the caller's duty.
    TensorType::new(abi::numbered(&abi::DTYPES, "type", ty.dtype)?, unsafe {
        abi::slice(ty.shape, ty.rank)?
    })
}

/// A call, with this library's own op of that name, and which of its inputs are constants.
///
/// What a later host has added is declined, since this library's kernels would ignore it.
///
/// # Safety
/// The table is as the header says.
pub(crate) unsafe fn read_call(call: *const abi::Call) -> Result<(Call, Vec<bool>)> {
    // SAFETY: the caller's duty.
    unsafe {
        let call = abi::table(call)?;
        let op = Registry::linked()?.op(&abi::text(call.op, "the op")?)?;
        let mut attrs = Attrs::new();
        for attr in abi::list(call.attrs, call.attr_count)? {
            let (name, known) = (abi::text(attr.name, "an attribute")?, op.attributes());
            let value = match attr.kind {
                _ if known.iter().all(|spec| spec.name() != name) => None,
                abi::ATTR_BOOL => Some(Attr::Bool(attr.integer != 0)),
                abi::ATTR_INT => Some(Attr::Int(attr.integer)),
                abi::ATTR_FLOAT => Some(Attr::Float(attr.number)),
                abi::ATTR_INTS => {
                    Some(Attr::Ints(abi::slice(attr.integers, attr.integer_count)?.into()))
                }
                abi::ATTR_TEXT => Some(Attr::Text(abi::text(attr.text, "an attribute")?)),
                _ => None,
            };
            let unknown = || Error::unsupported(format!("it was built before `{name}` existed"));
            attrs = attrs.with(&name, value.ok_or_else(unknown)?);
        }
        let [inputs, outputs] = [
            abi::list(call.inputs, call.input_count)?,
            abi::list(call.outputs, call.output_count)?,
        ];
        let types =
            |list: &[&abi::Type]| list.iter().map(|ty| read_type(ty)).collect::<Result<_>>();
        let constants = inputs.iter().map(|ty| ty.is_constant != 0).collect();
        Ok((Call::new(op, attrs, types(&inputs)?, types(&outputs)?), constants))
    }
}
