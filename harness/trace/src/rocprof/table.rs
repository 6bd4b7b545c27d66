//! CSV whose columns are found by name.
//!
//! One release of rocprofv3 writes a lone quote for the agent of a free. A CSV library would take
//! that to open a cell that runs on for rows, so lines are split here.

use std::io::BufRead;

use crate::Fault;
use crate::lines::Lines;

/// How many lines, such as a title, may come before the header.
const PREAMBLE_LINES: u32 = 32;

/// A column's names: the current one, and any earlier.
pub(super) type Column = &'static [&'static str];

pub(super) struct Table<R> {
    lines: Lines<R>,
    delimiter: char,
    header: Vec<String>,
    header_line: u32,
}

/// A line of a table.
pub(super) struct Cells<'t> {
    /// Each cell's offset in the line, and its text without padding or quotes.
    cells: Vec<(usize, &'t str)>,
    header: &'t [String],
    pub line: u32,
    pub unended: bool,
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

impl<R: BufRead> Table<R> {
    /// Finds the header: the first line with the column `telling`.
    pub fn open(input: R, telling: Column) -> Result<Option<Self>, Fault> {
        let mut lines = Lines::new(input);
        while let Some(line) = lines.next()?.filter(|line| line.number <= PREAMBLE_LINES) {
            for delimiter in [',', ';', '\t', '|'] {
                let cells = split(line.text, delimiter);
                if cells.iter().any(|(_, cell)| same_name(cell, telling[0])) {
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

    pub fn optional(&self, column: Column) -> Result<Option<usize>, Fault> {
        let is_it = |heading| column.iter().any(|name| same_name(heading, name));
        let mut found = (0..self.header.len()).filter(|&index| is_it(&self.header[index]));
        match (found.next(), found.next()) {
            (first, None) => Ok(first),
            _ => Err(Fault::RepeatedColumn(column[0]).at(self.header_line, 1)),
        }
    }

    pub fn required(&self, column: Column) -> Result<usize, Fault> {
        self.optional(column)?
            .ok_or_else(|| Fault::NoColumn(column[0]).at(self.header_line, 1))
    }

    pub fn next(&mut self) -> Result<Option<Cells<'_>>, Fault> {
        Ok(self.lines.next()?.map(|line| Cells {
            cells: split(line.text, self.delimiter),
            header: &self.header,
            line: line.number,
            unended: line.unended,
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

    /// Whether it has fewer cells than the header, or its last cell has yet to begin.
    pub fn is_short(&self) -> bool {
        let last = self.header.iter().rposition(|name| !name.is_empty());
        self.text(last.unwrap_or(0)).is_empty()
    }

    /// Fails if the cells do not line up with the header. Empty ones at the end do no harm.
    pub fn check_width(&self) -> Result<(), Fault> {
        let (found, expected) = (self.cells.len(), self.header.len());
        let extra = (expected..found).any(|index| !self.text(index).is_empty());
        if extra || (found < expected && self.is_short()) {
            return Err(Fault::Cells { found, expected }.at(self.line, 1));
        }
        Ok(())
    }

    pub fn text(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |(_, cell)| cell)
    }

    /// Reads a cell, and places any fault at it.
    pub fn read<T>(
        &self,
        column: usize,
        read: impl FnOnce(&str) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let offset = self.cells.get(column).map_or(0, |&(offset, _)| offset);
        read(self.text(column)).map_err(|fault| fault.at(self.line, offset + 1))
    }
}
