//! Formulas written as nested calls.

/// Adds the nodes of a formula such as `mul(x, sub(1.0, y))` to a graph, from left to right, and gives its value.
///
/// A call names an op with no attributes. An operand is a call, a literal, a variable that holds a value, or a
/// number in brackets. [`Ops`](crate::Ops) must be in scope.
#[doc(hidden)]
#[macro_export]
macro_rules! expression {
    ($g:ident, $number:literal) => { $g.scalar($number) };
    ($g:ident, [$number:expr]) => { $g.scalar($number) };
    ($g:ident, $op:ident($($head:tt $(($($rest:tt)*))?),+)) => {{
        let inputs = [$($crate::expression!($g, $head $(($($rest)*))?)),+];
        $g.op(stringify!($op), &inputs, &::core::default::Default::default())?
    }};
    ($g:ident, $value:expr) => { $value };
}
