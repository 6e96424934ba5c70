//! Finding all that a model needs and isobit lacks, so that one error can list it.

use std::collections::{BTreeMap, HashSet};

use isobit_core::{Error, Result};

use crate::element::FLOAT64;
use crate::file::{Attribute, GraphDef, ModelDef, NodeDef, OpId, Opsets};
use crate::mapping::{self, NEWEST_OPSET};
use crate::{ElementType, quote};

/// The most things that the error names.
const MAX_LISTED: usize = 300;

pub(crate) fn check(model: &ModelDef) -> Result<()> {
    let mut survey =
        Survey { model, missing: BTreeMap::new(), called: HashSet::new(), unvisited: Vec::new() };
    survey.graph(&model.graph, &model.opsets);
    while let Some(id) = survey.unvisited.pop() {
        let function = &model.functions[id];
        survey.attributes(&function.defaults, &function.opsets);
        for node in &function.nodes {
            survey.node(node, &function.opsets);
        }
    }
    if survey.missing.is_empty() {
        return Ok(());
    }
    let describe = |(what, count): (&String, &usize)| match count {
        1 => what.clone(),
        _ => format!("{what} ({count} times)"),
    };
    let mut listed: Vec<String> = survey.missing.iter().take(MAX_LISTED).map(describe).collect();
    if survey.missing.len() > MAX_LISTED {
        listed.push(format!("and {} more", survey.missing.len() - MAX_LISTED));
    }
    Err(Error::unsupported(format!("needs what isobit does not support: {}", listed.join(", "))))
}

struct Survey<'a> {
    model: &'a ModelDef,
    /// A phrase for each thing that is not supported, and how often it occurs.
    missing: BTreeMap<String, usize>,
    called: HashSet<&'a OpId>,
    unvisited: Vec<&'a OpId>,
}

impl<'a> Survey<'a> {
    fn lacks(&mut self, what: impl Into<String>) {
        *self.missing.entry(what.into()).or_default() += 1;
    }

    fn graph(&mut self, graph: &'a GraphDef, opsets: &Opsets) {
        let types = graph
            .inputs
            .iter()
            .chain(&graph.outputs)
            .filter_map(|value| value.element.as_ref()?.as_ref().err());
        let tensors = graph.initializers.iter().filter_map(|(_, tensor)| tensor.as_ref().err());
        for what in types.chain(tensors) {
            self.lacks(what);
        }
        for node in &graph.nodes {
            self.node(node, opsets);
        }
    }

    fn attributes(&mut self, attributes: &'a [(String, Attribute)], opsets: &Opsets) {
        for (_, attribute) in attributes {
            match attribute {
                Attribute::Graph(graph) => self.graph(graph, opsets),
                Attribute::Unsupported(what) => self.lacks(what),
                _ => {}
            }
        }
    }

    fn node(&mut self, node: &'a NodeDef, opsets: &Opsets) {
        self.attributes(&node.attributes, opsets);
        let op = &node.op;
        if self.model.functions.contains_key(op) {
            if self.called.insert(op) {
                self.unvisited.push(op);
            }
            return;
        }
        if !op.domain.is_empty() {
            return self.lacks(format!("the op {}", quote(&format!("{}.{}", op.domain, op.name))));
        }
        let Some(mapping) = mapping::find(&op.name) else {
            return self.lacks(format!("the op {}", quote(&op.name)));
        };
        let opset = opsets.get("").copied().unwrap_or(0);
        if opset > NEWEST_OPSET {
            return self.lacks(format!("opset {opset}, which is later than {NEWEST_OPSET}"));
        }
        if opset < mapping.since {
            return self.lacks(format!(
                "the op `{}` at opset {opset}, which is before {}",
                mapping.op, mapping.since
            ));
        }
        for (name, attribute) in &node.attributes {
            if !mapping.attributes.split_whitespace().any(|known| known == name) {
                self.lacks(format!("the attribute {} of `{}`", quote(name), mapping.op));
            } else if let ("to" | "dtype", &Attribute::Int(code)) = (name.as_str(), attribute)
                && (mapping.op, code) != ("Cast", FLOAT64)
                && let Err(error) = ElementType::from_code(code)
            {
                self.lacks(error.to_string());
            }
        }
    }
}
