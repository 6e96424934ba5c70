//! The bytes that one token stands for, which need not be whole characters.

use super::Tokenizer;
use super::components::METASPACE;

pub(super) fn is_byte_level(tokenizer: &tokenizers::Tokenizer) -> bool {
    let decoder = serde_json::to_string(&tokenizer.get_decoder());
    decoder.is_ok_and(|json| json.contains(r#""type":"ByteLevel""#))
}

impl Tokenizer {
    /// The bytes of a token in the middle of a text. A special token is spelt out, and an id with no token has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let Some(inner) = &self.inner else { return vec![id as u8] };
        if let Some(added) = self.added_token(id) {
            return added.into();
        }
        let token = inner.id_to_token(id).unwrap_or_default();
        if self.is_byte_level {
            let bytes: Option<Vec<u8>> = token.chars().map(byte_of).collect();
            return bytes.unwrap_or_else(|| token.into());
        }
        let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace(METASPACE, " ").into(),
        }
    }
}

/// GPT-2 writes a printable byte of Latin-1 as itself, and the others, in order, as the characters from U+0100.
fn byte_of(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=255).filter(|byte| !is_printable(byte)).nth(character as usize - 0x100),
    }
}
