//! A finding: one thing that a check saw go wrong.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Signature;
use crate::text::keywords;

keywords! {
    /// Something that the scenario had done by the time of a finding. It is no part of the
    /// signature, so that a shrinker may take it away, but a known failure can insist on it.
    pub enum Circumstance: "circumstance" {
        /// Several threads had run.
        Threads = "threads",
        /// An injected fault had failed a driver call.
        InjectedFault = "injected-fault",
        /// It had done so inside a call that gives something back.
        FailedReturn = "failed-return",
        /// The runtime had been restarted.
        Reinit = "reinit",
        /// The block's size is no multiple of what the runtime rounds it up to.
        OddSize = "odd-size",
        /// The agent at fault had been left out of a later `set-access`.
        Unlisted = "unlisted",
        /// The call covered several mappings.
        Span = "span",
        /// The CPU had been named in such a call.
        CpuSpan = "cpu-span",
        /// A GPU had been named in a `set-access` on another GPU's memory.
        PeerGrant = "peer-grant",
        /// The CPU had been given access to the mapping.
        CpuAccess = "cpu-access",
        /// The process's reservations and host memory came to more than the host can back.
        BeyondRam = "beyond-ram",
        /// Several threads had retained, exported, imported or asked about vmem handles, which
        /// ROCr does without a lock.
        RacingHandles = "racing-handles",
        /// An imported block had been given back.
        AfterImport = "after-import",
        /// The call was given flags that its header reserves.
        ReservedFlags = "reserved-flags",
        /// The memory came back once the CPU mappings that earlier unmaps had left were removed.
        StaleMapping = "stale-mapping",
        /// No more is held than the alignment of unregistered reservations pads them by.
        AlignedUnregistered = "aligned-unregistered",
        /// The runtime was restarted on a machine with a GPU whose firmware cannot serve a debugger.
        NoDebugFirmware = "no-debug-firmware",
    }
}

/// One thing that went wrong. Repeats of a signature on one line are counted, not listed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// What kind of bug it is.
    pub signature: Signature,
    /// The scenario's file.
    pub file: String,
    /// The step's line, from 1; 0 while the runtime starts or stops.
    pub line: u32,
    /// That line's text.
    pub source_line: String,
    /// The round of the innermost `repeat` or `random`, from 0.
    pub iteration: u64,
    /// The thread of a `parallel`, from 0.
    pub thread: Option<u32>,
    /// The call, with its arguments.
    pub call: String,
    /// What should have happened.
    pub expected: String,
    /// What did.
    pub actual: String,
    /// How many times it happened.
    pub occurrences: u64,
    /// What had gone before.
    pub circumstances: BTreeSet<Circumstance>,
    /// A shell command that runs the scenario again as it ran here.
    pub replay: String,
    /// Why it does not fail the run, if it does not.
    pub excuse: Option<Excuse>,
}

/// Why a finding does not fail a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Excuse {
    /// It is a known failure of this runtime.
    Known {
        /// The entry's name.
        id: String,
        /// What is wrong in the runtime.
        reason: String,
        /// The upstream report or fix.
        link: Option<String>,
    },
    /// The baseline run had it too.
    Baseline,
}

impl Finding {
    /// A finding that is not yet placed in a scenario.
    pub fn new(signature: Signature, call: String, expected: String, actual: String) -> Self {
        Self {
            signature,
            file: String::new(),
            line: 0,
            source_line: String::new(),
            iteration: 0,
            thread: None,
            call,
            expected,
            actual,
            occurrences: 1,
            circumstances: BTreeSet::new(),
            replay: String::new(),
            excuse: None,
        }
    }
}
