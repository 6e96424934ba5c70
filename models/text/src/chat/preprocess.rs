//! Edits to a template's source, for what Jinja does and `minijinja` has no hook for.
//!
//! | Source | Becomes |
//! |---|---|
//! | `{% generation %}` | `{% with %}{% filter __generation %}` |
//! | `{% set x = value %}` | `{% if x %}{% endif %}{% set x = (value) \| __shallow %}` |
//! | `{{ a \| safe + b }}` | `{{ __add_markup(a \| safe, b) }}` |
//!
//! The edits are placed by `minijinja`'s own lexer, so text in strings, comments and raw blocks is left alone.

use std::ops::Range;

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

/// `minijinja` compiles an expression by recursion, so a very long one would overflow the stack.
const MAX_TAG_TOKENS: usize = 1024;

/// The tokens between a tag's delimiters.
type Tag<'a> = [(Token<'a>, Span)];

#[derive(Default)]
pub(super) struct Preprocessed {
    pub(super) source: String,
    pub(super) has_generation_blocks: bool,
}

pub(super) fn preprocess(source: &str, syntax: &SyntaxConfig) -> Result<Preprocessed, Error> {
    let tokens = tokenize(source, false, syntax.clone()).collect::<Result<Vec<_>, _>>()?;
    let mut editor =
        SourceEditor { original: source, copied_to: 0, result: Preprocessed::default() };
    // Each part is any plain text, and then a tag without its closing delimiter.
    for part in tokens.split(|(token, _)| matches!(token, Token::BlockEnd | Token::VariableEnd)) {
        if part.len() > MAX_TAG_TOKENS {
            let problem = format!("a tag has more than {MAX_TAG_TOKENS} words and signs");
            return Err(Error::new(ErrorKind::SyntaxError, problem));
        }
        let opening = part
            .iter()
            .position(|(token, _)| matches!(token, Token::BlockStart | Token::VariableStart));
        let Some(opening) = opening else { continue };
        let tag = &part[opening + 1..];
        match part[opening].0 {
            Token::BlockStart => editor.edit_statement(tag),
            _ => editor.edit_expression(tag),
        }
    }
    Ok(editor.finish())
}

/// Copies a source with edits, which must be made from left to right.
struct SourceEditor<'a> {
    original: &'a str,
    copied_to: usize,
    result: Preprocessed,
}

fn byte_range(span: &Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

impl SourceEditor<'_> {
    fn edit_statement(&mut self, tag: &Tag<'_>) {
        match tag {
            // In `transformers` this block has a scope of its own, which `with` gives it here.
            [(Token::Ident("generation"), keyword)] => {
                self.result.has_generation_blocks = true;
                self.replace(keyword, "with %}{% filter __generation");
            }
            [(Token::Ident("endgeneration"), keyword)] => {
                self.replace(keyword, "endfilter %}{% endwith");
            }
            [(Token::Ident("set"), keyword), (Token::Ident(name), _), rest @ ..] => {
                // A `minijinja` macro does not capture an outer variable that it sets before it reads it. The empty
                // `if` reads it first.
                self.replace(keyword, &format!("if {name} %}}{{% endif %}}{{% set"));
                // A value can only grow deep by being stored again and again, so this is where it is checked.
                match rest {
                    [(Token::Assign, equals), .., (_, last)] => {
                        self.insert_after(equals, " (");
                        self.insert_after(last, ") | __shallow");
                    }
                    [(Token::Dot, _), _field, (Token::Assign, equals), .., (_, last)] => {
                        self.insert_after(equals, " (");
                        self.insert_after(last, &format!(") | __shallow({name})"));
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// In Jinja, `+` escapes as HTML whatever it adds to a `safe` string, and some models were trained on the result.
    fn edit_expression(&mut self, tag: &Tag<'_>) {
        if let [(_, first), .., (_, last)] = tag
            && let Some(pluses) = pluses_of_safe_sum(tag)
        {
            self.insert_before(first, "__add_markup(");
            for plus in pluses {
                self.replace(plus, ",");
            }
            self.insert_after(last, ")");
        }
    }

    fn replace(&mut self, token: &Span, text: &str) {
        self.splice(byte_range(token), text);
    }

    fn insert_before(&mut self, token: &Span, text: &str) {
        let start = byte_range(token).start;
        self.splice(start..start, text);
    }

    fn insert_after(&mut self, token: &Span, text: &str) {
        let end = byte_range(token).end;
        self.splice(end..end, text);
    }

    fn splice(&mut self, bytes: Range<usize>, text: &str) {
        self.result.source += &self.original[self.copied_to..bytes.start];
        self.result.source += text;
        self.copied_to = bytes.end;
    }

    fn finish(mut self) -> Preprocessed {
        self.result.source += &self.original[self.copied_to..];
        self.result
    }
}

/// The outermost `+` signs of an expression, if it is just a sum and one of its terms uses the filter `safe`.
fn pluses_of_safe_sum<'a>(expression: &'a Tag<'_>) -> Option<Vec<&'a Span>> {
    let mut depth = 0;
    let mut pluses = Vec::new();
    let mut has_safe = false;
    for (token, span) in expression {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            _ if depth > 0 => {}
            Token::Plus => pluses.push(span),
            Token::Ident("safe") => has_safe = true,
            // These operators bind more loosely than `+`, so the expression is more than a sum.
            Token::Ident("if" | "and" | "or" | "not" | "in") => return None,
            Token::Ident(_)
            | Token::Str(_)
            | Token::String(_)
            | Token::Dot
            | Token::Pipe
            | Token::Tilde => {}
            _ => return None,
        }
    }
    if has_safe && !pluses.is_empty() { Some(pluses) } else { None }
}
