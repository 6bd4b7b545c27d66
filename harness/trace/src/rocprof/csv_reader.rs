//! CSV whose columns are found by name.
//!
//! One release of rocprofv3 writes a lone quote for the agent of a free. A CSV library would take
//! that to open a cell that runs on for rows, so lines are split here.

use std::io::BufRead;

use crate::Cause;
use crate::lines::LineReader;

/// How many lines, such as a title, may come before the header.
const PREAMBLE_LINES: u32 = 32;

/// A column's names: the current one, and any earlier.
pub(super) type Column = &'static [&'static str];

pub(super) struct CsvReader<R> {
    lines: LineReader<R>,
    delimiter: char,
    header: Vec<String>,
    header_line: u32,
}

/// A line, split into cells.
pub(super) struct Cells<'t> {
    /// Each cell's offset in the line, and its text without padding or quotes.
    cells: Vec<(usize, &'t str)>,
    header: &'t [String],
    pub line: u32,
    pub unterminated: bool,
}

fn split(line: &str, delimiter: char) -> Vec<(usize, &str)> {
    let paired = line.bytes().filter(|&byte| byte == b'"').count() % 2 == 0;
    let (mut quoted, mut offset) = (false, 0);
    let cells = line.split(|character| {
        quoted ^= paired && character == '"';
        character == delimiter && !quoted
    });
    cells
        .map(|cell| {
            let start = offset;
            offset += cell.len() + 1;
            (start, cell.trim().trim_matches('"').trim())
        })
        .collect()
}

/// Whether two names differ only in case, spaces and punctuation.
fn same_name(one: &str, other: &str) -> bool {
    let letters = |name| str::bytes(name).filter(u8::is_ascii_alphanumeric);
    let folded = |name| letters(name).map(|byte| byte.to_ascii_lowercase());
    folded(one).eq(folded(other))
}

impl<R: BufRead> CsvReader<R> {
    /// Finds the header: the first line with the column `key_column`.
    pub fn open(input: R, key_column: Column) -> Result<Option<Self>, Cause> {
        let mut lines = LineReader::new(input);
        while let Some(line) = lines.next()?.filter(|line| line.number <= PREAMBLE_LINES) {
            for delimiter in [',', ';', '\t', '|'] {
                let cells = split(line.text, delimiter);
                if cells.iter().any(|(_, cell)| same_name(cell, key_column[0])) {
                    let header = cells.iter().map(|&(_, cell)| cell.to_owned()).collect();
                    let header_line = line.number;
                    return Ok(Some(Self {
                        lines,
                        delimiter,
                        header,
                        header_line,
                    }));
                }
            }
        }
        Ok(None)
    }

    pub fn optional(&self, column: Column) -> Result<Option<usize>, Cause> {
        let is_it = |heading| column.iter().any(|name| same_name(heading, name));
        let mut found = (0..self.header.len()).filter(|&index| is_it(&self.header[index]));
        match (found.next(), found.next()) {
            (first, None) => Ok(first),
            _ => Err(Cause::RepeatedColumn(column[0]).at(self.header_line, 1)),
        }
    }

    pub fn required(&self, column: Column) -> Result<usize, Cause> {
        self.optional(column)?
            .ok_or_else(|| Cause::NoColumn(column[0]).at(self.header_line, 1))
    }

    pub fn next(&mut self) -> Result<Option<Cells<'_>>, Cause> {
        Ok(self.lines.next()?.map(|line| Cells {
            cells: split(line.text, self.delimiter),
            header: &self.header,
            line: line.number,
            unterminated: line.unterminated,
        }))
    }
}

impl Cells<'_> {
    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(|(_, cell)| cell.is_empty())
    }

    /// Whether this is the header again, as in files that were joined.
    pub fn is_header(&self) -> bool {
        let mut pairs = self.cells.iter().zip(self.header);
        pairs.all(|((_, cell), name)| same_name(cell, name))
    }

    /// Whether it has fewer cells than the header, or its last cell is empty.
    pub fn is_short(&self) -> bool {
        let last = self.header.iter().rposition(|name| !name.is_empty());
        self.text(last.unwrap_or(0)).is_empty()
    }

    /// Fails if the cells do not line up with the header. Empty ones at the end do no harm.
    pub fn check_width(&self) -> Result<(), Cause> {
        let (found, expected) = (self.cells.len(), self.header.len());
        let extra = (expected..found).any(|index| !self.text(index).is_empty());
        if extra || (found < expected && self.is_short()) {
            return Err(Cause::Cells { found, expected }.at(self.line, 1));
        }
        Ok(())
    }

    pub fn text(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |(_, cell)| cell)
    }

    /// Reads a cell, and gives any error the cell's position.
    pub fn read<T>(
        &self,
        column: usize,
        read: impl FnOnce(&str) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        let offset = self.cells.get(column).map_or(0, |&(offset, _)| offset);
        read(self.text(column)).map_err(|cause| cause.at(self.line, offset + 1))
    }
}
