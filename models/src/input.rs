//! Text from a user's file or pipe: UTF-8, or UTF-16 with its byte-order mark, and never without end.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use isobit_core::{Error, ErrorKind, Result, ensure};

/// The most bytes in a prompt: as it is read, as a line of a file, and as a template renders it.
pub const MAX_PROMPT_BYTES: usize = 16 << 20;

const NOT_TEXT: &str = "is not UTF-8 text; decompress it, or save it as UTF-8";

/// The text of bytes, without a byte-order mark.
pub(crate) fn decode(bytes: Vec<u8>) -> Result<String> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 of plain letters with no mark is also valid UTF-8, with zeros between them.
    ensure!(!is_damaged && !text.contains('\0'), "{NOT_TEXT}");
    match text {
        Cow::Borrowed(whole) if whole.len() == bytes.len() => {
            String::from_utf8(bytes).map_err(|_| Error::invalid(NOT_TEXT))
        }
        text => Ok(text.into_owned()),
    }
}

/// All the text of a reader, which is refused if it has more than `limit` bytes.
pub fn read_text(reader: impl Read, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let mut reader = reader.take(limit);
    reader.read_to_end(&mut bytes).map_err(failed)?;
    reader.set_limit(1);
    let more = io::copy(&mut reader, &mut io::sink()).map_err(failed)?;
    ensure!(more == 0, "is longer than the limit of {} MiB", limit >> 20);
    bytes.shrink_to_fit();
    decode(bytes)
}

fn failed(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string())
}

/// The lines of a reader as they come, with any kind of line ending.
pub struct Lines<R> {
    reader: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    /// Whether the last line ended with a carriage return, so that a line feed would be part of that ending.
    after_return: bool,
}

impl<R: Read> Lines<R> {
    /// Reads nothing yet.
    pub fn new(reader: R) -> Self {
        let mut decoding = DecodeReaderBytesBuilder::new();
        let decoded = decoding.utf8_passthru(true).strip_bom(true).build(reader);
        Self { reader: BufReader::new(decoded), after_return: false }
    }

    /// The next line, or `None` at the end. The outer error ends the input, and the inner one only spoils its line.
    pub fn read(&mut self) -> Result<Option<Result<String>>> {
        let mut line = Vec::new();
        loop {
            let buffer = match self.reader.fill_buf() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.map_err(failed)?,
            };
            if buffer.is_empty() {
                return Ok((!line.is_empty()).then(|| decode(line)));
            }
            if std::mem::take(&mut self.after_return) && buffer[0] == b'\n' {
                self.reader.consume(1);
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
            self.reader.consume(len + usize::from(ending.is_some()));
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
    fn endless_input_is_refused_at_the_limit() {
        let error = read_text(io::repeat(b'a'), 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "is longer than the limit of 1 MiB");
        assert!(read_text(io::repeat(b'a').take(9), 9).is_ok());
        let error = Lines::new(io::repeat(b'a')).read().unwrap_err();
        assert_eq!(error.to_string(), "is longer than the limit of 16 MiB");
    }
}
