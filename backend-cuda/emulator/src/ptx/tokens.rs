//! Words and punctuation, with their lines.

use super::at_line;
use super::operand::integer;
use crate::error::{Result, error, require};

pub(super) struct Tokens<'a> {
    /// In reverse order.
    rest: Vec<(&'a str, u32)>,
    /// The line that an error is blamed on: that of the latest token, unless set since.
    pub(super) line: u32,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Result<Self> {
        // NVIDIA's compiler refuses these even in comments.
        if let Some(place) = bytes.iter().position(|byte| !byte.is_ascii()) {
            let line = 1 + count_lines(&bytes[..place]);
            return Err(at_line(line, error!(InvalidPtx, "a character is not ASCII")));
        }
        let mut text = str::from_utf8(bytes).expect("ASCII is UTF-8");
        let (mut rest, mut line) = (Vec::new(), 1);
        while !text.is_empty() {
            let unclosed = |what| at_line(line, error!(InvalidPtx, "unclosed {what}"));
            let (length, is_token) = match text.as_bytes() {
                [b'/', b'/', ..] => (text.find('\n').unwrap_or(text.len()), false),
                [b'/', b'*', ..] => {
                    (text[2..].find("*/").ok_or_else(|| unclosed("comment"))? + 4, false)
                }
                [b'"', ..] => (text[1..].find('"').ok_or_else(|| unclosed("string"))? + 2, true),
                [first, ..] if first.is_ascii_whitespace() => (1, false),
                bytes => (bytes.iter().take_while(|&&byte| is_in_word(byte)).count().max(1), true),
            };
            let (piece, after) = text.split_at(length);
            if is_token {
                rest.push((piece, line));
            } else {
                line += count_lines(piece.as_bytes());
            }
            text = after;
        }
        rest.reverse();
        Ok(Self { rest, line: 1 })
    }

    /// The next token, which is empty at the end.
    pub(super) fn peek(&self) -> &'a str {
        self.rest.last().map_or("", |&(token, _)| token)
    }

    pub(super) fn next(&mut self) -> Result<&'a str> {
        let (token, line) = self.rest.pop().ok_or_else(|| error!(InvalidPtx, "unexpected end"))?;
        self.line = line;
        Ok(token)
    }

    pub(super) fn take(&mut self, token: &str) -> bool {
        self.peek() == token && self.next().is_ok()
    }

    pub(super) fn expect(&mut self, expected: &str) -> Result {
        let found = self.next()?;
        require!(found == expected, InvalidPtx, "expected `{expected}`, found `{found}`");
        Ok(())
    }

    pub(super) fn identifier(&mut self) -> Result<&'a str> {
        let token = self.next()?;
        require!(is_identifier(token), InvalidPtx, "expected a name, found `{token}`");
        Ok(token)
    }

    pub(super) fn positive_number(&mut self) -> Result<u32> {
        let token = self.next()?;
        integer(token)
            .and_then(|number| u32::try_from(number).ok())
            .filter(|&number| number > 0)
            .ok_or_else(|| error!(InvalidPtx, "expected a positive number, found `{token}`"))
    }

    /// One or more items with commas between them.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.take(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }
}

pub(super) fn is_identifier(token: &str) -> bool {
    let follows = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
    match token.as_bytes() {
        [b'_' | b'$' | b'%', rest @ ..] => !rest.is_empty() && rest.iter().all(follows),
        [first, rest @ ..] => first.is_ascii_alphabetic() && rest.iter().all(follows),
        [] => false,
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.')
}

fn count_lines(bytes: &[u8]) -> u32 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u32
}
