//! Writing to stdout and stderr.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::path::Path;

use isobit::{Error, Result};

/// Writes a result to stdout at once. Gives false if the reader has gone, as after `| head`.
pub(crate) fn print(text: impl Display) -> Result<bool> {
    let mut stdout = std::io::stdout().lock();
    let mut text = text.to_string();
    if stdout.is_terminal() {
        text = escape_high_controls(&text);
    }
    is_read(write!(stdout, "{text}").and_then(|()| stdout.flush()))
}

/// JSON may hold the control characters from DEL up as they are, and a terminal obeys some.
fn escape_high_controls(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// A text on the command line that names a file was probably meant for `--data`.
pub(crate) fn note_if_file(text: &str) {
    if Path::new(text).is_file() {
        note(format_args!("note: {text:?} is taken as a text; to read that file, use --data"));
    }
}

/// [`print`] for a model's text, whose control characters must not reach a terminal. A pipe gets it as it is.
pub(crate) fn print_generated(text: &str) -> Result<bool> {
    if !std::io::stdout().is_terminal() {
        return print(text);
    }
    print(text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}"))
}

/// What a write to stdout means.
pub(crate) fn is_read(written: std::io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::file(Path::new("stdout"), error)),
    }
}

pub(crate) fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n")).map(drop)
}

/// Writes a line to stderr. If that fails there is nowhere left to say so.
pub(crate) fn note(text: impl Display) {
    // Messages quote files, whose control characters must not reach a terminal.
    let text = text.to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// What follows a device's name, where the activations are not the default.
pub(crate) fn activations(activations: isobit::models::Activations) -> String {
    if activations == Default::default() {
        return String::new();
    }
    format!(", with {} activations", activations.name())
}

/// An object that has fields, with one more in front whose JSON stays as it was written, such as an `id`.
pub(crate) fn with_raw_field(object: &serde_json::Value, name: &str, json: Option<&str>) -> String {
    let text = object.to_string();
    json.map_or_else(|| text.clone(), |json| format!("{{\"{name}\":{json},{}", &text[1..]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaping_controls_keeps_the_value_of_json() {
        let json = "\"é\u{9b}2J\u{7f}\"";
        let escaped = super::escape_high_controls(json);
        assert_eq!(escaped, r#""é\u009b2J\u007f""#);
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), json.trim_matches('"'));
    }
}
