//! Text from a user's file or pipe: UTF-8, or UTF-16 with its byte-order mark, and never without end.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult};
use isobit_core::{Error, ErrorKind, Result, ensure};

/// The most bytes in a prompt: as it is read, as a line of a file, and as a template renders it.
pub const MAX_PROMPT_BYTES: usize = 16 << 20;

const NOT_TEXT: &str = "is not UTF-8 text; decompress it, or save it as UTF-8";

/// The text of bytes, without a byte-order mark.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 of plain letters with no mark is also valid UTF-8, with zeros between them.
    if is_damaged || text.contains('\0') {
        let line = text
            .split(['\0', char::REPLACEMENT_CHARACTER])
            .next()
            .unwrap_or_default()
            .split('\n')
            .count();
        let place = if line > 1 { format!(" (see line {line})") } else { String::new() };
        return Err(Error::invalid(format!("{NOT_TEXT}{place}")));
    }
    match text {
        Cow::Borrowed(whole) if whole.len() == bytes.len() => {
            String::from_utf8(bytes).map_err(|_| Error::invalid(NOT_TEXT))
        }
        text => Ok(text.into_owned()),
    }
}

/// All the text of a reader, which is refused if it has more than `limit` bytes.
pub fn read_text(reader: impl Read, limit: u64) -> Result<String> {
    let mut bytes = crate::read_up_to(reader, limit).map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => {
            Error::invalid(format!("is longer than the limit of {} MiB", limit >> 20))
        }
        _ => failed(error),
    })?;
    bytes.shrink_to_fit();
    decode(bytes)
}

fn failed(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string()).with_source(error)
}

/// The lines of a reader as they come, with any kind of line ending.
pub struct Lines<R> {
    reader: R,
    /// `None` once the input has ended.
    decoder: Option<Decoder>,
    /// UTF-8, with a zero for anything that was not a character.
    decoded: VecDeque<u8>,
    /// Whether the last line ended with a carriage return, so that a line feed would be part of that ending.
    after_return: bool,
}

impl<R: Read> Lines<R> {
    /// Reads nothing yet.
    pub fn new(reader: R) -> Self {
        let decoder = Some(encoding_rs::UTF_8.new_decoder());
        Self { reader, decoder, decoded: VecDeque::new(), after_return: false }
    }

    /// Waits until there is something to take, or the input ends.
    fn fill(&mut self) -> Result<()> {
        let mut bytes = [0; 4096];
        let mut text = [0; 4096];
        while self.decoded.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let len = match self.reader.read(&mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.map_err(failed)?,
            };
            let mut rest = &bytes[..len];
            loop {
                let (result, read, written) =
                    decoder.decode_to_utf8_without_replacement(rest, &mut text, len == 0);
                rest = &rest[read..];
                self.decoded.extend(&text[..written]);
                match result {
                    DecoderResult::InputEmpty => break,
                    DecoderResult::Malformed(..) => self.decoded.push_back(0),
                    DecoderResult::OutputFull => {}
                }
            }
            self.decoder.take_if(|_| len == 0);
        }
        Ok(())
    }

    /// The next line, or `None` at the end. The outer error ends the input, and the inner one only spoils its line.
    pub fn read(&mut self) -> Result<Option<Result<String>>> {
        let mut line = Vec::new();
        loop {
            self.fill()?;
            let buffer = self.decoded.fill_buf().map_err(failed)?;
            if buffer.is_empty() {
                return Ok((!line.is_empty()).then(|| decode(line)));
            }
            if std::mem::take(&mut self.after_return) && buffer[0] == b'\n' {
                self.decoded.consume(1);
                continue;
            }
            let len = buffer.iter().take_while(|byte| !b"\r\n".contains(byte)).count();
            let ending = buffer.get(len).copied();
            line.extend(&buffer[..len]);
            ensure!(
                line.len() <= MAX_PROMPT_BYTES,
                "is longer than the limit of {} MiB",
                MAX_PROMPT_BYTES >> 20
            );
            self.decoded.consume(len + usize::from(ending.is_some()));
            if let Some(ending) = ending {
                self.after_return = ending == b'\r';
                return Ok(Some(decode(line)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_and_line_ending_gives_the_same_lines() {
        let text = "\u{feff}é\r\n\nb\rc";
        let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes().to_vec(), little, big] {
            assert_eq!(read_text(&bytes[..], 99).unwrap(), text[3..]);
            let mut lines = Lines::new(&bytes[..]);
            let lines = std::iter::from_fn(|| lines.read().unwrap()).map(Result::unwrap);
            assert_eq!(lines.collect::<Vec<_>>(), ["é", "", "b", "c"]);
        }
    }

    #[test]
    fn half_a_character_spoils_only_its_line() {
        let utf16 = [0xfeff, 0xd83d, 10, 97].map(u16::to_le_bytes);
        for bytes in [utf16.as_flattened(), b"\xe9\na"] {
            let mut lines = Lines::new(bytes);
            assert!(lines.read().unwrap().unwrap().is_err());
            assert_eq!(lines.read().unwrap().unwrap().unwrap(), "a");
        }
    }

    #[test]
    fn endless_input_is_refused_at_the_limit() {
        let error = read_text(io::repeat(b'a'), 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "is longer than the limit of 1 MiB");
        assert!(read_text(io::repeat(b'a').take(9), 9).is_ok());
        let error = Lines::new(io::repeat(b'a')).read().unwrap_err();
        assert_eq!(error.to_string(), "is longer than the limit of 16 MiB");
    }
}
