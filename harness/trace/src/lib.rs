//! Real applications as scenarios: our own recordings, and rocprofv3's allocation traces.
//!
//! ```text
//! file -> reader -> sort by time -> spool of calls -> translator -> steps
//! ```
//!
//! A [`Trace`] is read once, which finds every mistake before anything runs. Its calls are kept in
//! a temporary file, from which they become steps one at a time, as often as needed. Memory then
//! grows with what the application had live, not with the length of the trace.

mod agents;
mod error;
mod lines;
mod nested;
mod outline;
mod print;
mod recording;
mod rocprof;
mod sort;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write as _;
use std::fs::File;
use std::hash::Hash;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hsa_stress_replay::Naming;
use hsa_stress_replay::entry::{Entry, Request};
use hsa_stress_replay::notes::Notes;
use hsa_stress_replay::processes::Call;
use hsa_stress_replay::spool::Spool;
use hsa_stress_replay::translate::Translator;
use hsa_stress_scenario::{Need, Scenario, Source, Time, Trial, Tuning, TuningValue, limits};

pub use self::error::{Cause, TraceError};
use self::nested::Nested;
use self::outline::Outline;
use self::print::Printer;
pub use self::recording::RECORDING_HEADER;
pub use self::rocprof::CsvWriter;

/// The most calls in a trace.
const MAX_CALLS: u64 = 100_000_000;

/// The extensions that mark a file as a trace, where an argument may be a scenario or a trace.
const EXTENSIONS: [&str; 8] = [
    "csv", "tsv", "json", "jsonl", "db", "rocpd", "sqlite", "sqlite3",
];

/// Heads a streamed trial's text, so that a reader of a bug report does not take it for the trace.
const OUTLINE_HEADING: &str =
    "# Only an outline of the memory that a trace needs. `hsa-stress import` prints its steps.\n";

/// Calls in the order that they took effect.
type Entries = Box<dyn Iterator<Item = std::io::Result<Entry>>>;

/// Whether a path has the extension of a trace, and is no folder.
pub fn is_trace(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let matches = |known| extension.eq_ignore_ascii_case(known);
    EXTENSIONS.iter().any(matches) && !path.is_dir()
}

/// A trace that has been read, and found valid.
#[derive(Debug)]
pub struct Trace {
    path: PathBuf,
    calls: Spool<Entry>,
    outline: Outline,
    threaded: bool,
    /// The runtime's variables that a replay must share with the application.
    env: BTreeMap<Tuning, TuningValue>,
    nested: Option<Nested>,
    notes: Vec<String>,
}

impl Trace {
    /// Reads a recording, or a trace of rocprofv3 in any of its forms.
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        Self::scan(path).map_err(|cause| cause.in_file(path))
    }

    fn scan(path: &Path) -> Result<Self, Cause> {
        let mut notes = Notes::default();
        let entries = entries(path, &mut notes)?;
        let mut calls = Spool::writer().map_err(Cause::TempFile)?;
        let mut outline = Outline::default();
        let mut translator = Translator::new(Naming::Reused, notes.clone());
        let mut first_threads = HashMap::new();
        let mut threaded = false;
        let (mut count, mut ipc_mode, mut is_version_2, mut has_processes) =
            (0, None, false, false);
        for entry in entries {
            let entry = entry.map_err(Cause::TempFile)?;
            calls.push(&entry).map_err(Cause::TempFile)?;
            count += 1;
            if let Request::Init { legacy_ipc } = entry.call {
                is_version_2 = true;
                has_processes |= entry.process > 0;
                ipc_mode = ipc_mode.or(legacy_ipc);
            }
            for step in translator.translate(&entry) {
                // Processes that are replayed in one count as its threads.
                let process = is_version_2.then_some(entry.process);
                threaded |= *first_threads.entry(process).or_insert(entry.thread) != entry.thread;
                outline.add(&step);
            }
            if translator.live_objects() > limits::COUNT {
                return Err(Cause::TooManyLive);
            }
        }
        if outline.steps() == 0 {
            return Err(Cause::Empty(translator.finish().into_sentences()));
        }
        let calls = calls.finish().map_err(Cause::TempFile)?;
        // A recording of version 1 gives the steps that it always gave.
        let nests = has_processes || (threaded && is_version_2);
        let nested = match nests && count <= Nested::MAX_CALLS {
            true => Nested::new(&calls, notes).map_err(Cause::TempFile)?,
            false => None,
        };
        let (nested, notes) = nested.unzip();
        let mut notes = notes.unwrap_or_else(|| translator.finish());
        if nests && nested.is_none() {
            notes.push("the steps do not fit in a scenario file, so no `process` or `parallel` step is made");
        }
        let ipc_mode = ipc_mode.filter(|_| outline.needs.contains(&Need::Ipc));
        let env = ipc_mode.map(|mode| (Tuning::EnableIpcModeLegacy, TuningValue(mode)));
        if threaded && nested.is_none() {
            notes.push(
                "the calls of several threads are replayed on one, in the order they took effect",
            );
        }
        Ok(Self {
            path: path.to_owned(),
            calls,
            outline,
            threaded,
            env: env.into_iter().collect(),
            nested,
            notes: notes.into_sentences(),
        })
    }

    /// What had to be guessed or left out, a sentence each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Whether its trial is a stream, whose outcome then has the notes.
    pub fn is_streamed(&self) -> bool {
        self.nested.is_none()
    }

    /// How many steps it makes.
    pub fn steps(&self) -> u64 {
        let nested = self.nested.as_ref();
        nested.map_or(self.outline.steps(), |nested| nested.steps)
    }

    /// A time limit, if the default may be too short.
    fn timeout(&self) -> Option<Time> {
        const STEPS_PER_MINUTE: u64 = 6000;
        const PROCESSES_PER_MINUTE: u64 = 30;
        let processes = self.nested.as_ref().map_or(0, |nested| nested.processes);
        let minutes = self.steps() / STEPS_PER_MINUTE + processes / PROCESSES_PER_MINUTE;
        (minutes > 0).then(|| Time(Duration::from_secs(60 * (2 + minutes))))
    }

    /// The text of a scenario file that makes the same calls.
    pub fn to_toml(&self, description: &str) -> Result<String, TraceError> {
        self.print(description)
            .map_err(|cause| cause.in_file(&self.path))
    }

    /// The trace as `import` prints it.
    pub fn import(&self) -> Result<String, TraceError> {
        let name = self.path.file_name().unwrap_or_default().display();
        self.to_toml(&format!("Imported from {name}"))
    }

    fn print(&self, description: &str) -> Result<String, Cause> {
        let mut text = String::new();
        for note in &self.notes {
            // A note may quote a file's name, which must not end the comment.
            _ = writeln!(text, "# Note: {}.", note.replace(char::is_control, " "));
        }
        _ = writeln!(text, "description = {}", toml::Value::from(description));
        if let Some(timeout) = self.timeout() {
            _ = writeln!(text, "timeout = \"{timeout}\"");
        }
        for (variable, value) in &self.env {
            _ = writeln!(text, "env.{variable} = {}", value.0);
        }
        text.push_str("\nsteps = [\n");
        if let Some(nested) = &self.nested {
            return Ok(text + &nested.text + "]\n");
        }
        let mut translator = Translator::new(Naming::Fresh, Notes::default());
        let mut printer = Printer::new(self.threaded);
        for entry in self.calls.read().map_err(Cause::TempFile)? {
            let entry = entry.map_err(Cause::TempFile)?;
            for step in translator.translate(&entry) {
                printer.call(&Call::new(step, &entry));
            }
            if (text.len() + printer.text.len() + "]\n".len()) as u64 > limits::FILE_BYTES {
                return Err(Cause::TooLongToPrint(self.steps()));
            }
        }
        Ok(text + &printer.text + "]\n")
    }

    /// A trial that streams the trace. Its scenario is only an outline, which tells what the
    /// trace needs of a machine; a worker runs the stream in place of its steps. With nested
    /// processes or threads, it is the scenario that `import` prints.
    pub fn into_trial(self, name: impl Into<String>) -> Result<Trial, TraceError> {
        let (path, file) = (self.path.clone(), self.path.display().to_string());
        let mut source = Source {
            argument: file.clone(),
            file,
            ..Source::new(name, "")
        };
        if self.nested.is_some() {
            source.file += ", as imported";
            source.text = self.import()?;
        } else {
            let outline = Scenario {
                description: Some(format!("A trace of {} steps", self.steps())),
                timeout: self.timeout(),
                requires: self.outline.needs.clone(),
                env: self.env,
                steps: self.outline.into_steps(),
                ..Scenario::default()
            };
            source.text = format!("{OUTLINE_HEADING}{outline}");
            source.stream = Some(self.calls.into_stream(self.notes));
        }
        let trials = source.trials();
        let mut trials = trials.map_err(|error| Cause::Invalid(error).in_file(&path))?;
        Ok(trials.swap_remove(0))
    }
}

/// Reads a file, whose format is detected from its first bytes.
fn entries(path: &Path, notes: &mut Notes) -> Result<Entries, Cause> {
    let mut input = open(path)?;
    let start = input.fill_buf()?;
    if start.starts_with(b"SQLite format 3\0") {
        rocprof::sqlite::read(path, notes)
    } else if recording::version(start).is_some() {
        recording::read(input, notes)
    } else if start.trim_ascii_start().starts_with(b"{") {
        rocprof::json::read(input, notes)
    } else {
        rocprof::csv::read(input, path, notes)
    }
}

/// Numbers processes or threads from 0, in order of first appearance.
fn ordinal<K: Eq + Hash>(seen: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = seen.len() as u32;
    *seen.entry(key).or_insert(next)
}

/// Opens a file, past any byte order mark.
fn open(path: &Path) -> Result<BufReader<File>, Cause> {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    let mut input = BufReader::new(File::open(path)?);
    if input.fill_buf()?.starts_with(MARK) {
        input.consume(MARK.len());
    }
    Ok(input)
}
