//! Mistakes in a file, shown with their line and column.

use std::ops::Range;
use std::path::PathBuf;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::text::UnknownWord;

/// A mistake at a place in some text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    /// What is wrong, and how to mend it.
    pub message: String,
    /// The bytes at fault.
    pub span: Range<usize>,
}

impl Problem {
    /// A mistake at `span`.
    pub fn new(span: Range<usize>, message: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            span,
        }
    }

    /// Takes over a TOML error. An unknown key gets the nearest of those that serde lists and
    /// of `also_valid`; an error with no place of its own is put at `around`.
    pub fn from_toml(error: &toml::de::Error, around: Range<usize>, also_valid: &[&str]) -> Self {
        let span = error.span().unwrap_or(around);
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        match quoted.next() {
            Some(key) if error.message().starts_with("unknown field") => {
                let valid: Vec<&str> = quoted.chain(also_valid.iter().copied()).collect();
                Self::new(span, UnknownWord::new("key", key, &valid))
            }
            Some(key) if error.message().starts_with("missing field") => {
                Self::new(span, format!("the key `{key}` is missing"))
            }
            _ => Self::new(span, error.message()),
        }
    }

    /// Takes over a syntax error in `text`. Pasting from a web page leaves marks that are hard
    /// to see, so one on the line at fault is named.
    pub(super) fn from_syntax(error: &toml::de::Error, text: &str) -> Self {
        let span = error.span().unwrap_or_default();
        let before = &text[..text.floor_char_boundary(span.start)];
        let mut lines = text[before.rfind('\n').map_or(0, |at| at + 1)..].lines();
        let advice = match lines.next().unwrap_or_default() {
            line if line.contains("```") => "; remove the Markdown fence",
            line if line.contains('\u{a0}') => "; this line has a no-break space",
            line if line.contains(['“', '”', '‘', '’']) => "; this line has curly quotes",
            _ => "",
        };
        Self::new(span, format!("{}{advice}", error.message()))
    }

    /// Places the mistake in its file.
    pub fn in_file(self, file: &str, text: &str) -> InputError {
        let span =
            text.floor_char_boundary(self.span.start)..text.ceil_char_boundary(self.span.end);
        // A step can run over many lines, and its first is enough to find it by.
        let first_line = text[span.clone()]
            .split(['\r', '\n'])
            .next()
            .unwrap_or_default();
        let mark = AnnotationKind::Primary.span(span.start..span.start + first_line.len());
        let snippet = Snippet::source(text).path(file).annotation(mark);
        let report = [Level::ERROR
            .no_name()
            .primary_title(&self.message)
            .element(snippet)];
        InputError::Mistake {
            shown: Renderer::plain().render(&report),
            problem: self,
        }
    }
}

/// Why a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    /// It cannot be read as UTF-8 text.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// It is past [`FILE_BYTES`](super::limits::FILE_BYTES).
    #[error("{} is larger than the limit of {} MiB", .0.display(), super::limits::FILE_BYTES >> 20)]
    TooLarge(PathBuf),
    /// It holds a mistake.
    #[error("{shown}")]
    Mistake {
        /// The mistake.
        problem: Problem,
        /// The mistake with its file, line, column and source line.
        shown: String,
    },
}
