//! `Einsum`, as matrix products from left to right.

use std::collections::BTreeMap;

use super::prelude::*;
use super::{ANY, Mapping, op};
use crate::file::MAX_RANK;
use crate::quote;

#[rustfmt::skip]
pub(super) const OPS: &[Mapping] = &[
    op("Einsum", 12, ANY, "equation", "For floats, from left to right: `sum` over the labels that only one operand still has, and `matmul` over those that a pair shares, in the left one's order", Float(einsum)),
];

/// A letter, or for an axis under the ellipsis a number below any letter's. Those are aligned at the last.
type Label = u8;

/// A tensor with a label for each axis.
struct Term {
    value: Value,
    labels: Vec<Label>,
}

/// The labels of one term of an equation, whose ellipsis stands for `hidden(letters)` axes.
fn parse_term(text: &str, hidden: impl Fn(usize) -> Option<usize>) -> Option<Vec<Label>> {
    let (before, after) = text.split_once("...").unwrap_or((text, ""));
    let letters = before.len() + after.len();
    let count = if text.contains("...") { hidden(letters)? } else { 0 };
    let is_valid = before.bytes().chain(after.bytes()).all(|letter| letter.is_ascii_alphabetic());
    is_valid.then(|| {
        before
            .bytes()
            .chain((MAX_RANK - count..MAX_RANK).map(|axis| axis as Label))
            .chain(after.bytes())
            .collect()
    })
}

/// The labels of each input, and of the output.
fn parse(equation: &str, inputs: &[&Operand]) -> Option<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation
        .split_once("->")
        .map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    let mut terms = Vec::new();
    let mut counts = BTreeMap::<Label, usize>::new();
    for (number, text) in left.split(',').enumerate() {
        let rank = inputs.get(number)?.rank();
        let labels = parse_term(text, |letters| rank.checked_sub(letters))
            .filter(|labels| labels.len() == rank)?;
        for &label in &labels {
            *counts.entry(label).or_default() += 1;
        }
        terms.push(labels);
    }
    let is_hidden = |label: Label| usize::from(label) < MAX_RANK;
    let output = match right {
        Some(text) => {
            parse_term(text, |_| Some(counts.keys().filter(|&&label| is_hidden(label)).count()))?
        }
        None => counts
            .iter()
            .filter(|&(&label, &count)| count == 1 || is_hidden(label))
            .map(|(&label, _)| label)
            .collect(),
    };
    let is_valid =
        terms.len() == inputs.len() && output.iter().all(|label| counts.remove(label).is_some());
    is_valid.then_some((terms, output))
}

impl Term {
    fn size(&self, g: &Builder<'_>, label: Label) -> Result<usize> {
        let axis = self.labels.iter().position(|&own| own == label);
        axis.map_or(Ok(1), |axis| Ok(g.shape(self.value)?[axis]))
    }

    /// The tensor with its axes in this order. The labels must be its own, each once.
    fn arranged(&self, g: &mut Builder<'_>, labels: &[Label]) -> Result<Value> {
        let axes: Vec<usize> = labels
            .iter()
            .filter_map(|label| self.labels.iter().position(|own| own == label))
            .collect();
        g.transpose(self.value, &axes)
    }

    /// Takes the diagonal wherever a label is repeated.
    fn without_repeats(mut self, g: &mut Builder<'_>) -> Result<Self> {
        while let Some(second) =
            (0..self.labels.len()).find(|&axis| self.labels[..axis].contains(&self.labels[axis]))
        {
            let label = self.labels[second];
            let size = self.size(g, label)?;
            let shape = g.shape(self.value)?;
            ensure!(
                shape[second] == size,
                "the axes of the label `{}` differ in size",
                label as char
            );
            let first = self.labels.iter().position(|&own| own == label).unwrap_or_default();
            let others: Vec<usize> =
                (0..shape.len()).filter(|&axis| axis != first && axis != second).collect();
            let moved = g.transpose(self.value, &[&others[..], &[first, second]].concat())?;
            let flat_shape: Vec<usize> =
                others.iter().map(|&axis| shape[axis]).chain([size * size]).collect();
            let flat = g.reshape(moved, &flat_shape)?;
            self.value =
                g.op("slice", &[flat], &Attrs::new().with("axis", -1).with("step", size + 1))?;
            self.labels = others.iter().map(|&axis| self.labels[axis]).chain([label]).collect();
        }
        Ok(self)
    }

    /// Sums over the labels that are not needed any more.
    fn keeping(self, g: &mut Builder<'_>, is_needed: impl Fn(Label) -> bool) -> Result<Self> {
        let summed: Vec<usize> =
            (0..self.labels.len()).filter(|&axis| !is_needed(self.labels[axis])).collect();
        if summed.is_empty() {
            return Ok(self);
        }
        let value = g.op("sum", &[self.value], &Attrs::new().with("axis", &summed[..]))?;
        Ok(Self {
            value,
            labels: self.labels.into_iter().filter(|&label| is_needed(label)).collect(),
        })
    }
}

/// The product of two terms, summed over the shared labels that are not needed any more.
fn contract(
    g: &mut Builder<'_>,
    a: &Term,
    b: &Term,
    is_needed: impl Fn(Label) -> bool,
) -> Result<Term> {
    let (shared, rows): (Vec<Label>, Vec<Label>) =
        a.labels.iter().partition(|label| b.labels.contains(label));
    let (batch, inner): (Vec<Label>, Vec<Label>) =
        shared.iter().partition(|&&label| is_needed(label));
    let columns: Vec<Label> =
        b.labels.iter().copied().filter(|label| !a.labels.contains(label)).collect();
    let sizes = |g: &Builder<'_>, labels: &[Label]| -> Result<Vec<usize>> {
        let size = |&label: &Label| {
            Ok(shape::broadcast([&[a.size(g, label)?][..], &[b.size(g, label)?]])?[0])
        };
        labels.iter().map(size).collect()
    };
    let mut matrices = Vec::new();
    for (term, groups) in [(a, [&batch, &rows, &inner]), (b, [&batch, &inner, &columns])] {
        let labels: Vec<Label> = groups.into_iter().flatten().copied().collect();
        let arranged = term.arranged(g, &labels)?;
        let full_shape = sizes(g, &labels)?;
        let full = g.broadcast_to(arranged, &full_shape)?;
        let merged = groups
            .iter()
            .map(|group| Ok(sizes(g, group)?.iter().product()))
            .collect::<Result<Vec<usize>>>()?;
        // One matrix on the right can be a packed weight.
        matrices.push(g.reshape(full, &merged[usize::from(batch.is_empty())..])?);
    }
    let product = g.matmul(matrices[0], matrices[1])?;
    let labels = [batch, rows, columns].concat();
    let shape = sizes(g, &labels)?;
    Ok(Term { value: g.reshape(product, &shape)?, labels })
}

fn einsum(g: &mut Builder<'_>, n: &Node<'_>, _: Value) -> Result<Value> {
    let inputs = n.alike_inputs()?;
    let equation = n.optional_text("equation")?.ok_or_else(|| Node::missing("equation"))?;
    let Some((terms, output)) = parse(equation, &inputs) else {
        return Err(Error::invalid(format!(
            "the equation {} does not fit its inputs",
            quote(equation)
        )));
    };
    // The last term that has each label. The output counts as one more.
    let mut last_use = BTreeMap::new();
    for (number, labels) in terms.iter().chain([&output]).enumerate() {
        last_use.extend(labels.iter().map(|&label| (label, number)));
    }
    let mut result: Option<Term> = None;
    for (number, (input, labels)) in inputs.into_iter().zip(terms).enumerate() {
        let is_needed = |label: Label| last_use[&label] > number;
        let term = Term { value: g.value(input)?, labels }.without_repeats(g)?;
        result = Some(match result {
            None => term.keeping(g, is_needed)?,
            Some(left) => {
                let term =
                    term.keeping(g, |label| is_needed(label) || left.labels.contains(&label))?;
                contract(g, &left, &term, is_needed)?
            }
        });
        g.expect_room()?;
    }
    result.ok_or_else(|| Node::missing("Inputs"))?.arranged(g, &output)
}
