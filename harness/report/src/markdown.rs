//! Markdown in which a user's text stays text.
//!
//! All of it goes in code spans and blocks. Escaping would not do: GitHub makes links, mentions
//! and emoji of plain text after it has read the escapes.

use super::words::{printable, printable_lines};

/// More backticks than `text` has in a row, and at least `least`.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}

/// Text within a line.
pub(super) fn span(text: &str) -> String {
    let text = printable(text);
    let fence = fence(&text, 1);
    let padded = text.is_empty() || text.contains('`');
    let padding = if padded { " " } else { "" };
    format!("{fence}{padding}{text}{padding}{fence}")
}

/// Lines of text, and a blank line after them.
pub(super) fn block(language: &str, text: &str) -> String {
    let fence = fence(text, 3);
    format!("{fence}{language}\n{}{fence}\n\n", printable_lines(text))
}

/// Markdown that is hidden until the reader opens `title`, which must be our own words.
pub(super) fn folded(title: &str, body: &str) -> String {
    format!("<details><summary>{title}</summary>\n\n{body}</details>\n\n")
}
