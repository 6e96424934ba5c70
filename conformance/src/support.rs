//! The Markdown tables of `isobit devices --ops`: each op's signature, and where a backend lacks a plain exact kernel.

use isobit_core::{Grade, Op, OpKind, Registry};

/// How a backend computes an op, when that is not by exact kernels alone.
#[derive(Clone, Copy, PartialEq)]
enum Exception {
    Missing,
    Decomposed,
    BoundedOnly,
    AlsoBounded,
}

impl Exception {
    const ALL: [Self; 4] = [Self::Missing, Self::Decomposed, Self::BoundedOnly, Self::AlsoBounded];

    /// `None` if the backend has only exact kernels for the op, or if the op is a view or an alias, which needs no kernel.
    fn of(registry: &Registry, backend: &str, op: &dyn Op) -> Option<Self> {
        let kernels = registry.kernels_for(backend, op.name());
        let has_exact = kernels.iter().any(|kernel| kernel.grade() == Grade::Exact);
        let has_bounded = kernels.iter().any(|kernel| kernel.grade() != Grade::Exact);
        match (has_exact, has_bounded, op.kind()) {
            (true, true, _) => Some(Self::AlsoBounded),
            (false, true, _) => Some(Self::BoundedOnly),
            (false, false, OpKind::Primitive) => Some(Self::Missing),
            (false, false, OpKind::Composite) => Some(Self::Decomposed),
            _ => None,
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Missing => "Lacks",
            Self::Decomposed => "Decomposes",
            Self::BoundedOnly => "Has only a bounded kernel for",
            Self::AlsoBounded => "Also has a bounded kernel for",
        }
    }
}

/// Markdown: a table of every op with its inputs and attributes, and then a table of each backend's exceptions.
pub fn support_table(registry: &Registry) -> String {
    let rule = "Each backend has an exact kernel for every primitive and composite op, with these exceptions:";
    format!("{}\n{rule}\n\n{}", signature_table(registry), exception_table(registry))
}

fn signature_table(registry: &Registry) -> String {
    let mut table = String::from("| Op | Inputs | Attributes | Kind |\n|---|---|---|---|\n");
    for op in registry.ops() {
        let inputs = match op.arity().into_inner() {
            (least, usize::MAX) => format!("{least} or more"),
            (least, most) if least < most => format!("{least} to {most}"),
            (count, _) => count.to_string(),
        };
        let attributes: Vec<_> = op.attributes().iter().map(|spec| format!("`{spec}`")).collect();
        let kind = format!("{:?}", op.kind()).to_lowercase();
        table += &format!("| `{}` | {inputs} | {} | {kind} |\n", op.name(), attributes.join(" "));
    }
    table
}

fn exception_table(registry: &Registry) -> String {
    let composite_count = registry.ops().filter(|op| op.kind() == OpKind::Composite).count();
    let mut table = String::from("| Backend | Exception | Ops |\n|---|---|---|\n");
    for backend in registry.backends().map(|backend| backend.name()) {
        for exception in Exception::ALL {
            let names: Vec<_> = registry
                .ops()
                .filter(|op| Exception::of(registry, backend, *op) == Some(exception))
                .map(|op| format!("`{}`", op.name()))
                .collect();
            if names.is_empty() {
                continue;
            }
            let ops = if exception == Exception::Decomposed && names.len() == composite_count {
                "Every composite op".to_string()
            } else {
                names.join(", ")
            };
            table += &format!("| `{backend}` | {} | {ops} |\n", exception.description());
        }
    }
    table
}
