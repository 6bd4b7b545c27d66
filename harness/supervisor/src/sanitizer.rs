//! Turns what a sanitizer printed in a worker into findings.

use std::ffi::OsString;
use std::path::Path;

use hsa_stress_model::signature::{Flaw, Signature};
use hsa_stress_protocol::results::{Cause, Finding, Frame, Outcome};
use hsa_stress_protocol::sanitizer::{HEADER_WORDS, Sanitizer, UNDEFINED_BEHAVIOR, headline, word};
use hsa_stress_protocol::{self as protocol, SLOT_WORDS, Slot};
use hsa_stress_scenario::{Check, Scenario};

use crate::process::{Termination, WorkerExit};
use crate::symbols::Symbols;
use crate::{Device, crash};

/// The exit code of a worker that its sanitizer ends, or that ends after a report.
const EXIT_CODE: i32 = 66;
const UNDEFINED_BEHAVIOR_OPTIONS: &str = "UBSAN_OPTIONS";

/// How a report's first line names each kind of fault.
const KINDS: &[(&str, Flaw)] = &[
    ("heap-buffer-overflow", Flaw::HeapOverflow),
    ("stack-buffer-", Flaw::StackBufferOverflow),
    ("global-buffer-overflow", Flaw::GlobalOverflow),
    ("heap-use-after-free", Flaw::UseAfterFree),
    ("stack-use-after-", Flaw::UseAfterScope),
    ("attempting double-free", Flaw::DoubleFree),
    ("attempting free", Flaw::BadFree),
    ("alloc-dealloc-mismatch", Flaw::MismatchedFree),
    ("new-delete-type-mismatch", Flaw::MismatchedFree),
    ("detected memory leaks", Flaw::Unreachable),
    ("data race", Flaw::DataRace),
    ("lock-order-inversion", Flaw::LockOrder),
    ("mutex", Flaw::MutexMisuse),
];

/// A worker's options: the device's or the user's, and then those that reading reports depends on.
pub fn options(sanitizer: Sanitizer, device: &Device) -> [(&'static str, OsString); 2] {
    let name = sanitizer.options_variable();
    let given = device.env.iter().rfind(|(it, _)| *it == *name);
    let own = given.map(|(_, value)| value.clone()).unwrap_or_default();
    let mut undefined = OsString::from("print_stacktrace=1:");
    undefined.extend(std::env::var_os(UNDEFINED_BEHAVIOR_OPTIONS));
    [(name, own), (UNDEFINED_BEHAVIOR_OPTIONS, undefined)].map(|(name, mut options)| {
        options.push(format!(
            ":exitcode={EXIT_CODE}:abort_on_error=0:color=never:strip_path_prefix=''\
             :stack_trace_format='    #%n %f %S (%m+%o)'"
        ));
        (name, options)
    })
}

/// Whether a worker's exit code is the sanitizer's, after a report.
pub fn has_set_exit_code(exit: &WorkerExit) -> bool {
    !exit.sanitizer_log.reports.is_empty()
        && matches!(exit.termination, Termination::Exited(it) if it.code() == Some(EXIT_CODE))
}

/// Whether reports are all that is wrong with how a worker ended. ThreadSanitizer also sets the
/// code of an `exit` in the middle of a scenario, but then it prints a count of its reports last.
pub fn explains(exit: &WorkerExit, has_finished: bool) -> bool {
    has_set_exit_code(exit) && (has_finished || exit.sanitizer_log.ends_with_report)
}

/// Says what the sanitizer has kept a trial from checking.
pub fn waive(sanitizer: Sanitizer, log: &Log, scenario: &Scenario, outcome: &mut Outcome) {
    let mut waive = |check, why: &str| {
        let said = outcome.not_checked.entry(check).or_default();
        said.insert_str(0, if said.is_empty() { "" } else { "; " });
        said.insert_str(0, why);
    };
    if log.has_overflowed {
        let why = format!("{sanitizer} printed too much, so its later reports are lost");
        waive(Check::Sanitizer, &why);
    }
    // The worker stops counting descriptors at a report, even at one that the log has no room for.
    let uncounted = match log.reports.is_empty() && !log.has_overflowed {
        true => "address space and mappings",
        false => "address space, mappings and descriptors",
    };
    let why = format!("{uncounted} are not counted, as {sanitizer} takes its own");
    for check in [Check::Leak, Check::Cost] {
        if scenario.runs(check) {
            waive(check, &why);
        }
    }
    if !log.reports.is_empty() && scenario.runs(Check::Latency) {
        let why = format!("calls stood still while {sanitizer} made a report");
        waive(Check::Latency, &why);
        (outcome.findings).retain(|finding| finding.signature.check != Check::Latency);
    }
}

/// The reports in a worker's [log](protocol::sanitizer).
#[derive(Default)]
pub struct Log {
    reports: Vec<Report>,
    /// Whether the sanitizer printed nothing after its last report.
    ends_with_report: bool,
    has_overflowed: bool,
}

struct Report {
    text: String,
    /// The slot of the thread whose call was in flight as it began.
    slot: [u64; SLOT_WORDS],
}

impl Log {
    /// Reads the entries that are whole.
    pub fn decode(entries: &[u8], has_overflowed: bool) -> Self {
        let (mut reports, mut rest) = (Vec::<Report>::new(), entries.as_chunks::<8>().0);
        let (mut is_open, mut ends_with_report) = (false, false);
        while let Some((header, after)) = rest.split_first_chunk::<HEADER_WORDS>()
            && let header = header.map(u64::from_ne_bytes)
            && let length @ 1.. = header[word::TEXT_BYTES] as usize
            && let Some((text, after)) = after.split_at_checked(length.div_ceil(8))
        {
            let bytes = &text.as_flattened()[..length];
            let text = String::from_utf8_lossy(bytes);
            if headline(bytes).is_some() {
                is_open = true;
                reports.push(Report {
                    text: String::new(),
                    slot: std::array::from_fn(|index| header[word::SLOT + index]),
                });
            }
            // A sanitizer prints one report at a time, with rules between them.
            let is_rule = text.starts_with("========");
            is_open &= !is_rule && reports.last().is_some_and(|it| it.goes_on_with(&text));
            ends_with_report = is_open || (ends_with_report && is_rule);
            if let Some(report) = reports.last_mut().filter(|_| is_open) {
                report.text += &text;
            }
            rest = after;
        }
        Self {
            reports,
            ends_with_report: ends_with_report && !has_overflowed,
            has_overflowed,
        }
    }

    /// A finding for each report. The sanitizer itself leaves out those that repeat another.
    pub fn findings(&self, worker: &Path) -> Vec<Finding> {
        let mut symbols = Symbols::default();
        let finding = |report: &Report| report.finding(worker, &mut symbols);
        self.reports.iter().map(finding).collect()
    }
}

impl Report {
    /// Whether the text that comes next is more of it. One of undefined behaviour has no rule at its
    /// end, and only notes, a stack and a summary after its first line.
    fn goes_on_with(&self, text: &str) -> bool {
        match headline(self.text.as_bytes()) {
            Some((UNDEFINED_BEHAVIOR, _)) => {
                text.starts_with(char::is_whitespace)
                    || text.starts_with("SUMMARY: ")
                    || text.contains("note: ")
            }
            _ => true,
        }
    }

    fn finding(&self, worker: &Path, symbols: &mut Symbols) -> Finding {
        let (tool, what) = headline(self.text.as_bytes()).unwrap_or_default();
        // What follows the kind of fault is addresses and ids.
        let what = [" on ", " (", ":", " 0x"]
            .into_iter()
            .fold(what, |what, end| what.split(end).next().unwrap_or(what));
        let kind = KINDS.iter().find(|(words, _)| what.contains(words));
        // Undefined behaviour is described with the names of types, which may hold any word.
        let kind = kind.filter(|_| tool != UNDEFINED_BEHAVIOR);
        let slot = Slot::decode(&self.slot);
        let signature = Signature {
            check: Check::Sanitizer,
            call: slot.map(|slot| slot.call),
            memory: slot.and_then(|slot| slot.memory),
            mismatch: kind.map_or(Flaw::OtherReport, |&(_, flaw)| flaw).into(),
        };
        let expected = "no report from the sanitizer".to_owned();
        let actual = format!("{tool} reported {what}");
        let mut finding = Finding::new(signature, String::new(), expected, actual);
        finding.circumstances = protocol::circumstances(self.slot[protocol::word::CIRCUMSTANCES]);
        if let Some(slot) = slot {
            crash::place(&mut finding, &slot);
        }
        finding.cause = Some(Cause::Sanitizer {
            report: self.text.trim().to_owned(),
            frames: self.frames(worker, symbols),
        });
        finding
    }

    /// The first stack, which is that of the access, up to the worker's call.
    fn frames(&self, worker: &Path, symbols: &mut Symbols) -> Vec<Frame> {
        let is_frame = |line: &&str| line.starts_with("    #");
        let lines = self.text.lines().skip_while(|line| !is_frame(line));
        let mut places = Vec::from_iter(lines.take_while(is_frame).filter_map(place));
        // A function and those inlined into it have a line each.
        places.dedup();
        symbols.frames(&places, Some(worker))
    }
}

/// The `(FILE+0xADDRESS)` that ends a frame's line.
fn place(line: &str) -> Option<(&Path, u64)> {
    let (start, address) = line.strip_suffix(')')?.rsplit_once("+0x")?;
    let file = &start[start.rfind(" (/").or_else(|| start.rfind(" ("))? + 2..];
    Some((Path::new(file), u64::from_str_radix(address, 16).ok()?))
}
