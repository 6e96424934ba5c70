//! The parameter list of a PTX entry that a user supplies.
//!
//! `cuLaunchKernel` is not told how many arguments it has, or how large they are. It reads from the host's memory
//! whatever the entry declares. So the declaration is checked against the arguments first.

use isobit_core::{Error, Result, ensure};

/// The size in bytes of each parameter of an entry.
#[derive(Debug, PartialEq)]
pub(crate) struct Signature(Vec<usize>);

impl Signature {
    /// Reads the declaration of `entry`, in text that the driver has compiled.
    pub(crate) fn of(text: &str, entry: &str) -> Result<Self> {
        Self::parse(&tokens(text), entry)
            .ok_or_else(|| Error::invalid(format!("cannot read the parameters of `{entry}`")))
    }

    fn parse(tokens: &[&str], entry: &str) -> Option<Self> {
        let start = tokens.windows(2).position(|pair| pair == [".entry", entry])?;
        let ["(", rest @ ..] = &tokens[start + 2..] else { return Some(Self(Vec::new())) };
        let list = &rest[..rest.iter().position(|&token| token == ")")?];
        let declarations = list.split(|&token| token == ",").filter(|tokens| !tokens.is_empty());
        declarations.map(declared_bytes).collect::<Option<_>>().map(Self)
    }

    /// An error unless the entry takes this many pointers, and then an array of at most this many words if any.
    pub(crate) fn check(&self, entry: &str, operands: usize, params: usize) -> Result<()> {
        let (pointers, rest) = self.0.split_at(operands.min(self.0.len()));
        let takes_pointers = pointers.len() == operands && pointers.iter().all(|&bytes| bytes == 8);
        let takes_params = match *rest {
            [] => params == 0,
            [bytes] => (1..=4 * params).contains(&bytes),
            _ => false,
        };
        ensure!(
            takes_pointers && takes_params,
            "`{entry}` has parameters of {:?} bytes, but the launch has {operands} operands and {params} words of \
             parameters; declare a .u64 for each operand, and then one array of the words if there are any",
            self.0
        );
        Ok(())
    }
}

/// The size of a declaration such as `.param .u64 .ptr .global x` or `.param .align 4 .b8 params[12]`.
fn declared_bytes(tokens: &[&str]) -> Option<usize> {
    let mut bytes = None;
    let mut len = 1;
    let mut tokens = tokens.iter();
    while let Some(&token) = tokens.next() {
        match token {
            ".param" | ".ptr" | ".global" | ".const" | ".local" | ".shared" | "]" => {}
            ".align" => _ = tokens.next(),
            ".b8" | ".u8" | ".s8" => bytes = Some(1),
            ".b16" | ".u16" | ".s16" | ".f16" => bytes = Some(2),
            ".b32" | ".u32" | ".s32" | ".f32" => bytes = Some(4),
            ".b64" | ".u64" | ".s64" | ".f64" => bytes = Some(8),
            "[" => len = integer(tokens.next()?)?.checked_mul(len)?,
            _ if token.starts_with('.') => return None,
            // This is the parameter's name, unless it is part of an expression.
            _ if token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) => {}
            _ => return None,
        }
    }
    len.checked_mul(bytes?)
}

/// An integer constant, which PTX writes as C does.
fn integer(token: &str) -> Option<usize> {
    let digits = token.trim_end_matches('U').to_ascii_lowercase();
    match digits.as_bytes() {
        [b'0', b'x', ..] => usize::from_str_radix(&digits[2..], 16).ok(),
        [b'0', b'b', ..] => usize::from_str_radix(&digits[2..], 2).ok(),
        [b'0', ..] => usize::from_str_radix(&digits, 8).ok(),
        _ => digits.parse().ok(),
    }
}

/// Words and punctuation, without comments and strings. A dot starts a word.
fn tokens(mut text: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_$%".contains(c);
    let mut tokens = Vec::new();
    'tokens: loop {
        text = text.trim_start();
        for (open, close) in [("//", "\n"), ("/*", "*/"), ("\"", "\"")] {
            if let Some(inside) = text.strip_prefix(open) {
                text = inside.split_once(close).map_or("", |(_, after)| after);
                continue 'tokens;
            }
        }
        let Some(first) = text.chars().next() else { return tokens };
        let mut rest = &text[first.len_utf8()..];
        if first == '.' || is_in_word(first) {
            rest = rest.trim_start_matches(is_in_word);
        }
        tokens.push(&text[..text.len() - rest.len()]);
        text = rest;
    }
}

#[test]
fn a_declaration_is_read_past_comments_strings_and_other_entries() {
    let text = r#"
        .file 1 "a/*b .entry k()"
        // .entry k(.param .u64 x)
        .visible .entry k2(.param .u32 n) { ret; }
        .visible .entry k(/* (é, */ .param .u64 .ptr.global.align 16 x, .param.b64 y,
            .param .align 4 .b8 params[0x10]) { ret; }
        .entry bare { ret; }
        .entry vector(.param .v4 .b32 x) { ret; }
        .entry sum(.param .b8 x[4 + 4]) { ret; }"#;
    assert_eq!(Signature::of(text, "k"), Ok(Signature(vec![8, 8, 16])));
    assert_eq!(Signature::of(text, "bare"), Ok(Signature(Vec::new())));
    for unread in ["vector", "sum", "absent"] {
        assert!(Signature::of(text, unread).is_err(), "{unread}");
    }
}

#[test]
fn an_entry_must_take_the_launchs_arguments_and_no_more() {
    let fits = |bytes: &[usize], params| Signature(bytes.into()).check("k", 2, params).is_ok();
    assert!(fits(&[8, 8], 0) && fits(&[8, 8, 8], 2) && fits(&[8, 8, 4], 2));
    for (bytes, params) in [
        (&[8, 8, 8][..], 0),
        (&[8], 0),
        (&[8, 16], 0),
        (&[8, 8], 1),
        (&[8, 8, 8], 1),
        (&[8, 8, 4, 4], 2),
    ] {
        assert!(!fits(bytes, params), "{bytes:?} with {params}");
    }
}
