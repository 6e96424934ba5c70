//! One `.entry`: its declarations, labels and statements.

use std::collections::HashMap;

use super::decode::Decoder;
use super::operand::{PtxOperand, Type};
use super::rows;
use super::scope::Scope;
use super::tokens::{Tokens, is_identifier};
use crate::error::{Result, error, require};
use crate::kernel::{Guard, Kernel, Op, Source, Space};

/// A parameter or a shared variable.
pub(super) struct Declaration<'a> {
    name: &'a str,
    bytes: u32,
    alignment: u32,
}

/// Parses what follows an entry's name.
pub(super) fn parse<'a>(
    tokens: &mut Tokens<'a>,
    name: &str,
    target: u32,
    module_shared: &[Declaration],
) -> Result<Kernel> {
    let mut scope = Scope::new();
    parameters(tokens, &mut scope)?;

    let (mut required_block, mut max_threads) = (None, None);
    loop {
        match tokens.next()? {
            ".reqntid" => required_block = Some(block_shape(tokens)?),
            ".maxntid" => {
                max_threads = Some(
                    block_shape(tokens)?.map(u64::from).into_iter().fold(1, u64::saturating_mul),
                );
            }
            ".minnctapersm" => _ = tokens.positive_number()?,
            ".pragma" => pragma(tokens)?,
            "{" => break,
            other => return Err(error!(InvalidPtx, "unknown directive `{other}`")),
        }
    }
    let has_both = required_block.is_some() && max_threads.is_some();
    require!(!has_both, InvalidPtx, ".reqntid cannot be used with .maxntid");

    let mut decoder = Decoder::new(scope, target);
    body(tokens, &mut decoder, module_shared)?;
    let Decoder { scope, mut code, .. } = decoder;
    if let Some((line, register)) = rows::read_but_never_written(&code, &scope.values) {
        tokens.line = line;
        return Err(error!(InvalidPtx, "register `{register}` is read but never written"));
    }
    let (constants, rows) = rows::share(&mut code, &scope.values);
    let has = |op| code.iter().any(|instruction| instruction.op == op);
    Ok(Kernel {
        name: name.to_owned(),
        parameters: scope.parameters,
        shared: scope.shared,
        required_block,
        max_threads,
        has_barrier: has(Op::Barrier),
        has_non_coherent_load: has(Op::Load(Source::NonCoherent)),
        code,
        constants,
        rows,
    })
}

fn parameters(tokens: &mut Tokens, scope: &mut Scope) -> Result {
    if !tokens.take("(") || tokens.take(")") {
        return Ok(());
    }
    tokens.list(|tokens| {
        tokens.expect(".param")?;
        let Declaration { name, bytes, alignment } = declaration(tokens)?;
        scope.require_unused(name)?;
        scope.parameters.declare(name, bytes, alignment);
        let (used, limit) = (scope.parameters.bytes, Space::MAX_PARAMETER_BYTES);
        require!(used <= limit, InvalidPtx, "{used} bytes of parameters; the limit is {limit}");
        Ok(())
    })?;
    tokens.expect(")")
}

fn block_shape(tokens: &mut Tokens) -> Result<[u32; 3]> {
    let sizes = tokens.list(Tokens::positive_number)?;
    require!(sizes.len() <= 3, InvalidPtx, "a block has at most three dimensions");
    Ok([0, 1, 2].map(|axis| sizes.get(axis).copied().unwrap_or(1)))
}

fn body<'a>(
    tokens: &mut Tokens<'a>,
    decoder: &mut Decoder<'a>,
    module_shared: &[Declaration],
) -> Result {
    let mut labels = HashMap::new();
    loop {
        match tokens.next()? {
            "}" => break,
            ".reg" => registers(tokens, &mut decoder.scope)?,
            ".shared" => {
                declare_shared(&declaration(tokens)?, &mut decoder.scope)?;
                tokens.expect(";")?;
            }
            ".pragma" => pragma(tokens)?,
            other if other.starts_with('.') => {
                return Err(error!(InvalidPtx, "unknown directive `{other}`"));
            }
            label if is_identifier(label) && tokens.take(":") => {
                let is_new = labels.insert(label, decoder.code.len()).is_none();
                require!(is_new, InvalidPtx, "label `{label}` is defined twice");
            }
            first => statement(first, tokens, decoder, module_shared)?,
        }
    }
    decoder.instruction(tokens.line, None, "ret", &[])?;
    for &(branch, label) in &decoder.branches {
        let Some(&target) = labels.get(label) else {
            tokens.line = decoder.code[branch].line;
            return Err(error!(InvalidPtx, "undefined label `{label}`"));
        };
        decoder.code[branch].immediate = target as i32;
    }
    Ok(())
}

fn statement<'a>(
    first: &'a str,
    tokens: &mut Tokens<'a>,
    decoder: &mut Decoder<'a>,
    module_shared: &[Declaration],
) -> Result {
    let line = tokens.line;
    let (guard, opcode) = if first == "@" {
        let negated = tokens.take("!");
        let [row, _] = decoder.scope.register(tokens.identifier()?, Type::Pred)?;
        (Some(Guard { row, negated }), tokens.next()?)
    } else {
        (None, first)
    };
    require!(opcode != "{", InvalidPtx, "nested blocks are not supported");
    let operands =
        if tokens.peek() == ";" { Vec::new() } else { tokens.list(PtxOperand::parse)? };
    tokens.expect(";")?;

    // A module's shared variable takes room only in the kernels that name it.
    for variable in module_shared {
        let is_named = operands.iter().any(|operand| {
            matches!(operand, PtxOperand::Name(name) | PtxOperand::Address { base: name, .. } if *name == variable.name)
        });
        if is_named && decoder.scope.require_unused(variable.name).is_ok() {
            declare_shared(variable, &mut decoder.scope)?;
        }
    }
    decoder.instruction(line, guard, opcode, &operands)
}

fn registers<'a>(tokens: &mut Tokens<'a>, scope: &mut Scope<'a>) -> Result {
    let ty = declared_type(tokens)?;
    tokens.list(|tokens| {
        let name = tokens.identifier()?;
        if !tokens.take("<") {
            return scope.declare_register(name, ty);
        }
        let count = if tokens.take("0") { 0 } else { tokens.positive_number()? };
        scope.declare_family(name, ty, count)?;
        tokens.expect(">")
    })?;
    tokens.expect(";")
}

fn declare_shared(variable: &Declaration, scope: &mut Scope) -> Result {
    scope.require_unused(variable.name)?;
    scope.shared.declare(variable.name, variable.bytes, variable.alignment);
    let (used, limit) = (scope.shared.bytes, Space::MAX_SHARED_BYTES);
    require!(used <= limit, InvalidPtx, "{used} bytes of shared memory; the limit is {limit}");
    Ok(())
}

/// Parses what follows `.param` or `.shared`.
pub(super) fn declaration<'a>(tokens: &mut Tokens<'a>) -> Result<Declaration<'a>> {
    let alignment = tokens.take(".align").then(|| tokens.positive_number()).transpose()?;
    let element = if tokens.take(".b8") { 1 } else { declared_type(tokens)?.bits() / 8 };
    require!(element > 0, InvalidPtx, "only a register can be a predicate");
    let alignment = alignment.unwrap_or(element);
    require!(alignment.is_power_of_two(), InvalidPtx, ".align {alignment} is not a power of two");
    let name = tokens.identifier()?;
    let mut bytes = element;
    if tokens.take("[") {
        bytes = element.saturating_mul(tokens.positive_number()?);
        tokens.expect("]")?;
    }
    Ok(Declaration { name, bytes, alignment })
}

fn declared_type(tokens: &mut Tokens) -> Result<Type> {
    let token = tokens.next()?;
    token
        .strip_prefix('.')
        .and_then(Type::named)
        .ok_or_else(|| error!(InvalidPtx, "unknown type `{token}`"))
}

/// Parses what follows `.pragma`.
pub(super) fn pragma(tokens: &mut Tokens) -> Result {
    tokens.expect("\"nounroll\"")?;
    tokens.expect(";")
}
