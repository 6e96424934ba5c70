//! Edits to a template's source, for what Jinja does and the engine has no hook for.

use std::ops::Range;

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

/// The engine compiles a long expression by recursion.
const MAX_TAG_TOKENS: usize = 1024;

type Tag<'a> = [(Token<'a>, Span)];

#[derive(Default)]
pub(super) struct Rewritten {
    pub(super) source: String,
    pub(super) has_generation_blocks: bool,
}

pub(super) fn rewrite(source: &str, syntax: &SyntaxConfig) -> Result<Rewritten, Error> {
    let tokens = tokenize(source, false, syntax.clone()).collect::<Result<Vec<_>, _>>()?;
    let mut editor = Editor { original: source, done: 0, result: Rewritten::default() };
    for part in tokens.split(|(token, _)| matches!(token, Token::BlockEnd | Token::VariableEnd)) {
        if part.len() > MAX_TAG_TOKENS {
            let problem = format!("a tag has more than {MAX_TAG_TOKENS} words and signs");
            return Err(Error::new(ErrorKind::SyntaxError, problem));
        }
        let is_start = |(token, _): &(Token<'_>, Span)| {
            matches!(token, Token::BlockStart | Token::VariableStart)
        };
        match &part[part.iter().position(is_start).unwrap_or(part.len())..] {
            [(Token::BlockStart, _), statement @ ..] => editor.statement(statement),
            [(Token::VariableStart, _), expression @ ..] => editor.expression(expression),
            _ => {}
        }
    }
    editor.replace(source.len()..source.len(), "");
    Ok(editor.result)
}

struct Editor<'a> {
    original: &'a str,
    done: usize,
    result: Rewritten,
}

fn bytes(span: &Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

impl Editor<'_> {
    fn replace(&mut self, range: Range<usize>, text: &str) {
        self.result.source += &self.original[self.done..range.start];
        self.result.source += text;
        self.done = range.end;
    }

    fn append(&mut self, span: &Span, text: &str) {
        self.replace(bytes(span).end..bytes(span).end, text);
    }

    fn statement(&mut self, tag: &Tag<'_>) {
        match tag {
            // In `transformers` this block has a scope of its own.
            [(Token::Ident("generation"), span)] => {
                self.result.has_generation_blocks = true;
                self.replace(bytes(span), "with %}{% filter __generation");
            }
            [(Token::Ident("endgeneration"), span)] => {
                self.replace(bytes(span), "endfilter %}{% endwith")
            }
            [(Token::Ident("set"), span), (Token::Ident(name), _), rest @ ..] => {
                // The engine's macros do not see an outer variable that they set before they read it.
                self.replace(bytes(span), &format!("if {name} %}}{{% endif %}}{{% set"));
                // A value can only grow deep by being stored again and again, so that is where it is checked.
                match rest {
                    [(Token::Assign, equals), .., (_, last)] => {
                        self.append(equals, " (");
                        self.append(last, ") | __shallow");
                    }
                    [(Token::Dot, _), _, (Token::Assign, equals), .., (_, last)] => {
                        self.append(equals, " (");
                        self.append(last, &format!(") | __shallow({name})"));
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }

    /// In Jinja, `+` escapes as HTML whatever it adds to a `safe` string, and some models were trained on the result.
    fn expression(&mut self, tag: &Tag<'_>) {
        let mut depth = 0;
        let mut pluses = Vec::new();
        let mut has_safe = false;
        for (token, span) in tag {
            match token {
                Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
                Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
                _ if depth > 0 => {}
                Token::Plus => pluses.push(span),
                Token::Ident("safe") => has_safe = true,
                // The expression is more than a sum.
                Token::Ident("if" | "and" | "or" | "not" | "in") => return,
                Token::Ident(_)
                | Token::Str(_)
                | Token::String(_)
                | Token::Dot
                | Token::Pipe
                | Token::Tilde => {}
                _ => return,
            }
        }
        if let ([(_, first), .., (_, last)], true) = (tag, has_safe && !pluses.is_empty()) {
            self.replace(bytes(first).start..bytes(first).start, "__add_markup(");
            pluses.into_iter().for_each(|plus| self.replace(bytes(plus), ","));
            self.append(last, ")");
        }
    }
}
