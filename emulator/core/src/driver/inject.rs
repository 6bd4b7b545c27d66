//! Fault injection and the driver log, which every call passes through.

use std::fmt::Display;

use super::Result;
use super::kernel::Kernel;
use crate::{Call, Fault};

/// The thread that makes a driver call.
#[derive(Debug, Default)]
pub struct Caller<'a> {
    /// The label of the scope that it is in.
    pub scope: Option<&'a str>,
    /// Whether faults fail none of its calls. They count them as they otherwise would.
    pub is_spared: bool,
    /// Set by the driver when injection failed the call.
    pub injected: bool,
}

struct Armed {
    fault: Fault,
    /// Whether only calls inside a scope count.
    scoped: bool,
    seen: u64,
}

pub(super) struct Injector {
    armed: Vec<Armed>,
    /// How many faults, armed or disarmed, have failed no call.
    pub unfired: u64,
}

impl Injector {
    pub fn new(faults: Vec<Fault>) -> Self {
        let mut injector = Self {
            armed: Vec::new(),
            unfired: 0,
        };
        faults
            .into_iter()
            .for_each(|fault| injector.arm(fault, false));
        injector
    }

    pub fn arm(&mut self, fault: Fault, scoped: bool) {
        self.unfired += 1;
        self.armed.push(Armed {
            fault,
            scoped,
            seen: 0,
        });
    }

    pub fn disarm_scoped(&mut self) {
        self.armed.retain(|armed| !armed.scoped);
    }

    /// Counts a call against every fault, and fails it for the first that is due.
    pub fn admit(&mut self, caller: &mut Caller<'_>, call: Call) -> Result {
        let mut verdict = Ok(());
        for Armed {
            fault,
            scoped,
            seen,
        } in &mut self.armed
        {
            if fault.call == call && (!*scoped || caller.scope.is_some()) {
                *seen += 1;
                let nth = fault.nth.get();
                self.unfired -= u64::from(*seen == nth);
                let is_due = *seen == nth || (fault.persistent && *seen > nth);
                if is_due && !caller.is_spared {
                    verdict = verdict.and(Err(fault.errno));
                }
            }
        }
        caller.injected = verdict.is_err();
        verdict
    }
}

impl Kernel {
    pub fn log(&self, caller: &Caller<'_>, call: &str, details: &dyn Display, result: Result) {
        self.observe_call(call, details, result);
        if !self.logging {
            return;
        }
        let label = caller.scope.unwrap_or("-").replace(char::is_control, " ");
        let result = match result {
            Ok(()) => "ok".to_owned(),
            Err(errno) if caller.injected => format!("{errno} injected"),
            Err(errno) => errno.to_string(),
        };
        self.host
            .log(&format!("{label}\t{call}\t{details}\t{result}\n"));
    }
}
