//! Why a trace cannot be used.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use hsa_stress_scenario::text::UnknownWord;
use hsa_stress_scenario::{InputError, limits};

use super::MAX_CALLS;

/// What is wrong with a trace, and in which file.
#[derive(Debug, thiserror::Error)]
pub struct TraceError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong.
    pub cause: Box<Cause>,
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        match &*self.cause {
            Cause::At(..) => write!(f, "{path}:{}", self.cause),
            cause => write!(f, "{path}: {cause}"),
        }
    }
}

/// What is wrong with a trace.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Cause {
    /// At a line and a column.
    #[error("{0}:{1}: {2}")]
    At(u32, usize, Box<Cause>),
    #[error("record {0}: {1}")]
    InRecord(u32, Box<Cause>),
    #[error("in its list of agents, {0}")]
    Agents(TraceError),
    #[error("cannot read it: {0}")]
    Unreadable(#[from] io::Error),
    #[error("cannot write it: {0}")]
    Unwritable(io::Error),
    #[error("this is an input of the run, so the trace needs another name")]
    OverwritesInput,
    #[error("cannot use a temporary file: {0}; TMPDIR chooses their folder")]
    TempFile(io::Error),
    #[error("this is not UTF-8 text; save it as UTF-8, or unpack it if it is compressed")]
    NotText,
    #[error("the line is longer than the limit of {} KiB", super::lines::LINE_BYTES >> 10)]
    LongLine,
    #[error("it has more calls than the limit of {MAX_CALLS}")]
    TooManyCalls,
    #[error("it has more objects live at once than the limit of {}", limits::COUNT)]
    TooManyLive,
    #[error(
        "its {0} steps pass the limit of {mib} MiB on a scenario file; `hsa-stress run` takes the \
         trace as it is",
        mib = limits::FILE_BYTES >> 20
    )]
    TooLongToPrint(u64),
    /// With the notes on what it does hold.
    #[error("it holds no allocation to replay")]
    Empty(Vec<String>),
    #[error(
        "this is not an allocation trace: it has no {0}; rocprofv3 writes one with \
         --memory-allocation-trace"
    )]
    NotATrace(&'static str),
    #[error("the header has no column `{0}`")]
    NoColumn(&'static str),
    #[error("the header has the column `{0}` twice")]
    RepeatedColumn(&'static str),
    #[error("the row has {found} cells, and the header has {expected}")]
    Cells { found: usize, expected: usize },
    #[error("the {0} is missing")]
    Missing(&'static str),
    #[error(
        "the {what} `{text}` has been rounded, as a spreadsheet does to long numbers; use the \
         file as rocprofv3 wrote it"
    )]
    Rounded { what: &'static str, text: String },
    #[error("the {what} `{text}` is too large: it must fit in 64 bits")]
    Overflow { what: &'static str, text: String },
    #[error(
        "the {what} `{text}` is not a whole number in plain digits, with no sign, separator or unit"
    )]
    NotANumber { what: &'static str, text: String },
    #[error("`{0}` is not an agent; write a number, `Agent 1`, `CPU 0` or `GPU 0`")]
    Agent(String),
    #[error("{0}")]
    Word(UnknownWord),
    #[error("{0}")]
    Json(String),
    #[error("the JSON ends early, so the file was cut short")]
    JsonCutShort,
    #[error("cannot read the database: {0}")]
    Sqlite(#[from] rusqlite::Error),
    #[error("this recording has version {0}, which only a newer hsa-stress reads")]
    Version(u64),
    #[error("a call returns here that never began")]
    StrayReturn,
    #[error("it gives no valid scenario: {0}")]
    Invalid(InputError),
}

impl Cause {
    pub(super) fn at(self, line: u32, column: usize) -> Self {
        Self::At(line, column, Box::new(self))
    }

    pub(super) fn unknown(what: &'static str, word: &str, valid: &[&str]) -> Self {
        Self::Word(UnknownWord::new(what, word, valid))
    }

    pub(super) fn in_record(self, number: u32) -> Self {
        Self::InRecord(number, Box::new(self))
    }

    pub(super) fn in_file(self, path: &Path) -> TraceError {
        TraceError {
            path: path.to_owned(),
            cause: Box::new(self),
        }
    }

    /// Converts an error in JSON that starts on `first_line`.
    pub(super) fn from_json(error: &serde_json::Error, first_line: u32) -> Self {
        let (line, column) = (error.line(), error.column());
        let message = error.to_string();
        let message = message.trim_end_matches(&format!(" at line {line} column {column}"));
        let cause = if error.is_eof() {
            Self::JsonCutShort
        } else {
            Self::Json(message.to_owned())
        };
        let line = first_line.saturating_add(line.saturating_sub(1) as u32);
        cause.at(line, column)
    }
}
