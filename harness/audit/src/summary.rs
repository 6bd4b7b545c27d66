//! What an audit has learned.

use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_protocol::results::Reference;
use hsa_stress_replay::entry::Origin;
use hsa_stress_scenario::Status;

/// The index of a GPU, or none for the host.
pub(crate) type Place = Option<u32>;
/// The call that a thread was in, if it was one that the recorder follows.
pub(crate) type During = Option<Origin>;

/// What a program must give back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ObjectKind {
    Block,
    Lock,
    Reservation,
    Handle,
    Mapping,
    Import,
    Descriptor,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(crate) struct Tally {
    pub count: usize,
    pub bytes: u64,
}

impl Tally {
    pub fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Peak {
    pub bytes: u64,
    pub limit_bytes: Option<u64>,
    pub during: During,
}

/// Why buffers outlived their last user.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeakCause {
    pub place: Place,
    /// The function after which they had no user.
    pub after: String,
    /// What held them, and the function that had made it.
    pub holders: BTreeSet<(Reference, String)>,
}

#[derive(Debug, Default)]
pub(crate) struct Leak {
    pub total: Tally,
    pub held_bytes: u64,
    pub most_held_bytes: u64,
    /// The calls that made the buffers.
    pub made_by: BTreeSet<During>,
    /// The functions in which they went at last.
    pub released_by: BTreeSet<Option<String>>,
}

/// A finding other than a leak.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flaw {
    NullResult,
    Misaligned,
    Overlap,
    /// The program gave back what it did not hold.
    NotLive,
}

/// What a program and its runtime did with memory.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many of the program's kernels completed without effect.
    pub skipped_kernels: usize,
    /// The processes that started the runtime with the recorder.
    pub processes: BTreeSet<u32>,
    /// How the program's own process ended.
    pub ending: Ending,
    pub(crate) calls: usize,
    /// Those whose arguments the recorder could not name, or that a fork of a running runtime made.
    pub(crate) unfollowed_calls: usize,
    pub(crate) peaks: BTreeMap<Place, Peak>,
    /// The requests that were refused for want of memory.
    pub(crate) refusals: BTreeMap<(Origin, Status), Tally>,
    pub(crate) never_freed: BTreeMap<(ObjectKind, Option<Place>, During), Tally>,
    /// The buffers that no object of the program's used in the end, and whether they are cached blocks.
    pub(crate) kept: BTreeMap<(Place, During, bool), Tally>,
    pub(crate) leaks: BTreeMap<LeakCause, Leak>,
    /// The address of the first of each, and how many there were.
    pub(crate) flaws: BTreeMap<(Flaw, Origin), (u64, usize)>,
    /// A GPU, and the address that it could not reach.
    pub(crate) faults: Vec<(u32, u64)>,
    pub(crate) never_returned: BTreeSet<Origin>,
}

/// The end of the process that the command started.
#[derive(Debug, Default)]
pub struct Ending {
    pub process: u32,
    /// The signal of which it died, if that was a crash.
    pub crash: Option<&'static str>,
    /// Whether the emulator or a signal ended it.
    pub is_early: bool,
}

impl Summary {
    pub fn findings(&self) -> usize {
        self.leaks.len()
            + self.flaws.len()
            + self.faults.len()
            + usize::from(self.ending.crash.is_some())
    }

    pub(crate) fn flag(&mut self, flaw: Flaw, origin: &Origin, address: u64) {
        let key = (flaw, origin.clone());
        self.flaws.entry(key).or_insert((address, 0)).1 += 1;
    }

    pub(crate) fn reach(&mut self, place: Place, bytes: u64, during: &During) -> &mut Peak {
        let peak = self.peaks.entry(place).or_default();
        if bytes > peak.bytes {
            (peak.bytes, peak.during) = (bytes, during.clone());
        }
        peak
    }
}
