//! Text, a numbered line at a time.

use std::io::BufRead;

use super::Cause;

/// The longest line.
pub(super) const LINE_BYTES: usize = 64 << 10;

pub(super) struct LineReader<R> {
    input: R,
    bytes: Vec<u8>,
    number: u32,
}

pub(super) struct Line<'t> {
    /// Its text, without the ending.
    pub text: &'t str,
    /// Its number, from 1.
    pub number: u32,
    /// Whether the file stops before the line's ending, perhaps because its writer died.
    pub unterminated: bool,
}

impl<R: BufRead> LineReader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            bytes: Vec::new(),
            number: 0,
        }
    }

    /// The next line, which may end in LF, CRLF or CR.
    pub fn next(&mut self) -> Result<Option<Line<'_>>, Cause> {
        self.bytes.clear();
        self.number = self.number.saturating_add(1);
        let ending = loop {
            let buffer = self.input.fill_buf()?;
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(buffer.len());
            let ending = end.map(|end| buffer[end]);
            self.bytes.extend_from_slice(&buffer[..length]);
            self.input.consume(length + usize::from(ending.is_some()));
            if self.bytes.len() > LINE_BYTES {
                return Err(Cause::LongLine.at(self.number, 1));
            } else if ending.is_some() || length == 0 {
                break ending;
            }
        };
        if ending == Some(b'\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let text = str::from_utf8(&self.bytes).map_err(|_| Cause::NotText.at(self.number, 1))?;
        let line = Line {
            text,
            number: self.number,
            unterminated: ending.is_none(),
        };
        Ok((ending.is_some() || !text.is_empty()).then_some(line))
    }
}
