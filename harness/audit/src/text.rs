//! A summary in words.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use hsa_stress_protocol::results::Frame;
use hsa_stress_replay::entry::Origin;
use hsa_stress_report::words::{count, some_of};
use hsa_stress_scenario::text::bytes;

use crate::summary::{During, Flaw, Leak, LeakCause, ObjectKind, Place, Summary, Tally};

/// The most rows of a list of memory. The largest come first.
const MOST_ROWS: usize = 12;

fn place(place: Place) -> String {
    place.map_or("host memory".to_owned(), |gpu| format!("GPU {gpu}'s VRAM"))
}

/// Gives the frame at an address of a file.
struct Callers<'f>(&'f mut dyn FnMut(&Path, u64) -> Frame);

impl Callers<'_> {
    fn call(&mut self, origin: &Origin) -> String {
        let Some((path, offset)) = &origin.caller else {
            return origin.function.clone();
        };
        let frame = self.0(path, *offset);
        let address = format!("{}+{offset:#x}", frame.library);
        let caller = (frame.function).map_or(address.clone(), |it| format!("{it} ({address})"));
        format!("{}, from {caller}", origin.function)
    }

    fn during(&mut self, during: &During) -> String {
        match during {
            Some(origin) => self.call(origin),
            None => "work of the runtime's own, such as making scratch".to_owned(),
        }
    }

    fn leak(&mut self, cause: &LeakCause, leak: &Leak) -> String {
        let holders = cause.holders.iter();
        let holders = holders.map(|(kind, by)| format!("a {} that {by} made", kind.noun()));
        let made_by = leak.made_by.iter().map(|it| self.during(it));
        let releases = leak.released_by.iter().map(|function| match function {
            Some(function) => format!("in {function}"),
            None => "outside any call".to_owned(),
        });
        let stayed =
            (leak.held_bytes > 0).then(|| format!("never, for {}", bytes(leak.held_bytes)));
        format!(
            "leak: {} of {} stayed after {} had left it no user, in {}; at most {} at once\n    \
             made by: {}\n    held by: {}\n    released: {}",
            bytes(leak.total.bytes),
            place(cause.place),
            cause.after,
            count(leak.total.count, "buffer"),
            bytes(leak.most_held_bytes),
            some_of(made_by, leak.made_by.len()),
            Vec::from_iter(holders).join(" and "),
            Vec::from_iter(releases.chain(stayed)).join("; "),
        )
    }
}

/// A row for each of the largest tallies, and one for the rest.
fn largest<K>(
    tallies: &BTreeMap<K, Tally>,
    mut row: impl FnMut(&K, Tally) -> String,
) -> Vec<String> {
    let mut all = Vec::from_iter(tallies);
    all.sort_by_key(|(_, tally)| Reverse(tally.bytes));
    let rest = all.split_off(all.len().min(MOST_ROWS));
    let rest_bytes = rest.iter().map(|(_, tally)| tally.bytes).sum();
    let others = format!(
        "{} more, by {}",
        bytes(rest_bytes),
        count(rest.len(), "other call")
    );
    let rows = all.into_iter().map(|(key, &tally)| row(key, tally));
    rows.chain((!rest.is_empty()).then_some(others)).collect()
}

impl Summary {
    /// Its sections, and a line that concludes. `frame` gives the frame at an address of a file.
    pub fn text(&self, mut frame: impl FnMut(&Path, u64) -> Frame) -> String {
        let callers = &mut Callers(&mut frame);
        let sections = [
            ("Peak", self.peak_rows(callers)),
            ("Refused for want of memory", self.refusal_rows(callers)),
            (
                "Never freed by the program or by HIP",
                self.never_freed_rows(callers),
            ),
            ("Kept by the runtime", self.kept_rows(callers)),
            ("Not checked", self.unchecked_rows()),
            ("Findings", self.finding_rows(callers)),
        ];
        let mut text = String::new();
        for (heading, rows) in sections.iter().filter(|(_, rows)| !rows.is_empty()) {
            text += &format!("{heading}\n  {}\n", rows.join("\n  "));
        }
        let findings = match self.findings() {
            0 => "No finding".to_owned(),
            number => count(number, "finding"),
        };
        text + &format!("{findings} in {}", count(self.calls, "memory call"))
    }

    fn peak_rows(&self, callers: &mut Callers) -> Vec<String> {
        let used = self.peaks.iter().filter(|(_, peak)| peak.bytes > 0);
        Vec::from_iter(used.map(|(&at, peak)| {
            let limit = (peak.limit_bytes).map(|it| format!(", which offers {}", bytes(it)));
            let (limit, during) = (limit.unwrap_or_default(), callers.during(&peak.during));
            format!(
                "{} of {}{limit}: reached in {during}",
                bytes(peak.bytes),
                place(at)
            )
        }))
    }

    fn refusal_rows(&self, callers: &mut Callers) -> Vec<String> {
        largest(&self.refusals, |(origin, status), tally| {
            let (requests, call) = (count(tally.count, "request"), callers.call(origin));
            format!(
                "{} in {requests}, with {status}: {call}",
                bytes(tally.bytes)
            )
        })
    }

    fn never_freed_rows(&self, callers: &mut Callers) -> Vec<String> {
        largest(&self.never_freed, |(kind, at, during), tally| {
            let noun = match kind {
                ObjectKind::Block => "block",
                ObjectKind::Lock => "lock",
                ObjectKind::Reservation => "reservation",
                ObjectKind::Handle => "vmem handle",
                ObjectKind::Mapping => "mapping",
                ObjectKind::Import => "import",
                ObjectKind::Descriptor => "dmabuf",
            };
            let of = at.map_or(String::new(), |at| format!(" of {}", place(at)));
            let (objects, call) = (count(tally.count, noun), callers.during(during));
            format!("{}{of} in {objects}: {call}", bytes(tally.bytes))
        })
    }

    fn kept_rows(&self, callers: &mut Callers) -> Vec<String> {
        largest(&self.kept, |(at, during, is_cached), tally| {
            let noun = if *is_cached { "cached block" } else { "buffer" };
            let (buffers, call) = (count(tally.count, noun), callers.during(during));
            format!(
                "{} of {} in {buffers}: {call}",
                bytes(tally.bytes),
                place(*at)
            )
        })
    }

    fn unchecked_rows(&self) -> Vec<String> {
        let mut rows = vec![
            "the memory's content and permissions, the answers to queries, managed memory, and leaks of \
             heap or descriptors: to check those, `record` the program and `run` the result"
                .to_owned(),
        ];
        if self.ending.is_early {
            rows.push("the rest of the program, which was stopped before its end".to_owned());
        }
        if self.processes.iter().any(|&it| it != self.ending.process) {
            rows.push("whether the program's descendants crashed".to_owned());
        }
        if self.kept.keys().any(|&(.., is_cached)| is_cached) {
            rows.push("whether the cached blocks would ever return".to_owned());
        }
        if self.unfollowed_calls > 0 {
            let calls = count(self.unfollowed_calls, "call");
            rows.push(format!(
                "{calls} with unknown arguments or in a fork of a running runtime, and any misuse that \
                 follows in the same process"
            ));
        }
        rows
    }

    fn finding_rows(&self, callers: &mut Callers) -> Vec<String> {
        let leaks = self.leaks.iter();
        let mut rows = Vec::from_iter(leaks.map(|(cause, leak)| callers.leak(cause, leak)));
        for ((flaw, origin), &(address, times)) in &self.flaws {
            let what = match flaw {
                Flaw::NullResult => "status: success came with no result".to_owned(),
                Flaw::Misaligned => format!("alignment: the runtime gave {address:#x}"),
                Flaw::Overlap => format!("overlap: the runtime gave {address:#x}, which is in use"),
                Flaw::NotLive => {
                    format!("misuse: the program gave back {address:#x}, which it did not hold")
                }
            };
            let (calls, call) = (count(times, "call"), callers.call(origin));
            rows.push(format!("{what}; {calls} of {call}"));
        }
        for (gpu, address) in &self.faults {
            rows.push(format!("fault: GPU {gpu} could not reach {address:#x}"));
        }
        if let Some(signal) = self.ending.crash {
            let calls = self.never_returned.iter();
            let calls = calls.map(|it| format!("\n    never returned: {}", callers.call(it)));
            let calls = String::from_iter(calls);
            rows.push(format!("crash: the program died of {signal}{calls}"));
        }
        rows
    }
}
