//! Which backend has which op.

use isobit_core::{Grade, Op, OpKind, Registry};

/// A Markdown table of every op: its inputs, its attributes, and how each backend computes it.
pub fn support_table(registry: &Registry) -> String {
    let backends: Vec<&str> = registry.backends().map(|backend| backend.name()).collect();
    let mut table = format!(
        "| Op | Inputs | Attributes | Kind | {} |\n|{}\n",
        backends.join(" | "),
        "---|".repeat(4 + backends.len())
    );
    for op in registry.ops() {
        let inputs = match op.arity().into_inner() {
            (least, usize::MAX) => format!("{least} or more"),
            (least, most) if least < most => format!("{least} to {most}"),
            (count, _) => count.to_string(),
        };
        let attributes: Vec<_> = op.attributes().iter().map(|spec| format!("`{spec}`")).collect();
        let cells: Vec<_> = backends.iter().map(|backend| support(registry, backend, op)).collect();
        let kind = format!("{:?}", op.kind()).to_lowercase();
        table += &format!(
            "| `{}` | {inputs} | {} | {kind} | {} |\n",
            op.name(),
            attributes.join(" "),
            cells.join(" | ")
        );
    }
    table
}

fn support(registry: &Registry, backend: &str, op: &dyn Op) -> String {
    let kernels = registry.kernels_for(backend, op.name());
    match (op.kind(), kernels) {
        (OpKind::Primitive, []) => "missing".into(),
        (OpKind::Composite, []) => "decomposed".into(),
        (_, []) => "not needed".into(),
        (_, [only]) => only.grade().to_string(),
        _ if kernels.iter().all(|kernel| kernel.grade() == Grade::Exact) => {
            format!("exact, {} kernels", kernels.len())
        }
        (_, [first, second]) if first.grade() != Grade::Exact && second.grade() == Grade::Exact => {
            "exact, bounded".into()
        }
        _ => kernels
            .iter()
            .map(|kernel| format!("{} `{}`", kernel.grade(), kernel.name()))
            .collect::<Vec<_>>()
            .join(", "),
    }
}
