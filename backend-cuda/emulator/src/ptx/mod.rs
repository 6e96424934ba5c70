//! From text to kernels.
//!
//! | Module | Job |
//! |---|---|
//! | `tokens` | Words and punctuation, with their lines |
//! | `entry` | One `.entry`: its declarations, labels and statements |
//! | `operand` | The syntax of operands, and types |
//! | `scope` | What names mean, and which types they fit |
//! | `decode` | Moves, memory and control instructions |
//! | `decode_arithmetic` | Arithmetic, comparisons and conversions |
//! | `decode_mma` | Matrix products |
//! | `rows` | Sharing rows between registers that are not live together |

mod decode;
mod decode_arithmetic;
mod decode_mma;
mod entry;
mod operand;
mod rows;
mod scope;
mod tokens;

use crate::error::{Error, Result, error, require};
use crate::kernel::Kernel;
use crate::settings::EmulatorSettings;
use tokens::Tokens;

/// Each target, with the first version of PTX that has it.
const TARGETS: [(u32, (u32, u32)); 8] = [
    (75, (6, 3)),
    (80, (7, 0)),
    (86, (7, 1)),
    (87, (7, 4)),
    (89, (7, 8)),
    (90, (7, 8)),
    (100, (8, 6)),
    (120, (8, 7)),
];

pub(crate) fn compile(text: &[u8], settings: &EmulatorSettings) -> Result<Vec<Kernel>> {
    if let Some(text) = &settings.jit_error {
        return Err(error!(InvalidPtx, "{text}"));
    }
    let mut tokens = Tokens::new(text)?;
    module(&mut tokens, settings).map_err(|error| at_line(tokens.line, error))
}

fn at_line(line: u32, error: Error) -> Error {
    Error { detail: format!("line {line}; error: {}", error.detail), ..error }
}

fn module(tokens: &mut Tokens, settings: &EmulatorSettings) -> Result<Vec<Kernel>> {
    let target = header(tokens, settings)?;
    let mut shared = Vec::new();
    let mut kernels = Vec::<Kernel>::new();
    while !tokens.peek().is_empty() {
        match tokens.next()? {
            ".visible" => {
                tokens.expect(".entry")?;
                let name = tokens.identifier()?;
                let is_new = kernels.iter().all(|kernel| kernel.name != name);
                require!(is_new, InvalidPtx, "`{name}` is defined twice");
                kernels.push(entry::parse(tokens, name, target, &shared)?);
            }
            ".shared" => {
                shared.push(entry::declaration(tokens)?);
                tokens.expect(";")?;
            }
            ".pragma" => entry::pragma(tokens)?,
            other => return Err(error!(InvalidPtx, "unknown directive `{other}`")),
        }
    }
    Ok(kernels)
}

/// Gives the compute capability of the `.target`.
fn header(tokens: &mut Tokens, settings: &EmulatorSettings) -> Result<u32> {
    tokens.expect(".version")?;
    let text = tokens.next()?;
    let version = text
        .split_once('.')
        .and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?)))
        .ok_or_else(|| error!(InvalidPtx, "`{text}` is not a version"))?;
    let (major, minor) = settings.newest_ptx();
    require!(
        version <= (major, minor),
        UnsupportedPtxVersion,
        "unsupported .version {text}; the current version is {major}.{minor}"
    );
    let exists = matches!(version, (6, 3..=5) | (7 | 8, 0..=8));
    require!(exists, InvalidPtx, "unknown .version {text}");

    tokens.expect(".target")?;
    let target = tokens.next()?;
    let (capability, since) = TARGETS
        .into_iter()
        .find(|(capability, _)| target == format!("sm_{capability}"))
        .ok_or_else(|| error!(InvalidPtx, "unknown .target {target}"))?;
    require!(version >= since, InvalidPtx, ".version {text} does not have .target {target}");
    require!(
        capability <= settings.capability,
        InvalidPtx,
        ".target {target} is newer than the device, which is sm_{}",
        settings.capability
    );

    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    Ok(capability)
}
