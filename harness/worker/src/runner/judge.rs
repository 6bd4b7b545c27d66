//! Judges a call's status and time, and turns what any check saw into a finding.

use std::time::Duration;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Circumstance, Flaw, Mismatch, Signature};
use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_scenario::{Call, Check, Status};

use super::{Runner, Site};
use crate::Stop;

/// How long any call may take, before its size and the number of threads add to that.
pub(super) const DEFAULT_LATENCY_NS: u64 = 1_000_000_000;
/// What each byte adds: pinning or clearing memory may be as slow as 256 MB a second.
const LATENCY_NS_PER_BYTE: u64 = 4;

impl Runner<'_> {
    pub(super) fn judge(&mut self, context: &Context, site: Site, status: Status) {
        let (state, allowed) = (
            &self.world.state,
            context.expect.unwrap_or(&[Status::SUCCESS]),
        );
        if allowed.contains(&status) {
            if status != Status::SUCCESS && context.may_succeed() {
                state.refused.set(true);
            }
            return;
        }
        let excused = if context.may_succeed() {
            self.injected
        } else {
            state.derailed.is_set()
        };
        if !excused {
            self.wrong_status(site, allowed, status);
        }
        if context.may_succeed() {
            state.derailed.set(true);
        }
    }

    #[cold]
    pub(super) fn wrong_status(&self, site: Site, allowed: &[Status], status: Status) {
        self.report(Check::Status, site, Mismatch::Returned(status), || {
            let allowed: Vec<String> = allowed.iter().map(Status::to_string).collect();
            let basis = match self.world.scenario.undocumented {
                Some(true) => ", which earlier releases return, though no header promises it",
                _ => "",
            };
            (
                allowed.join(" or ") + basis,
                self.explain(status, site.bytes),
            )
        });
    }

    /// A status, and where it says that something ran out, what did.
    pub fn explain(&self, status: Status, request_bytes: u64) -> String {
        match status {
            Status::OUT_OF_RESOURCES => format!("{status}: {}", self.scarcity(request_bytes)),
            _ => status.to_string(),
        }
    }

    #[cold]
    pub(super) fn judge_latency(&self, context: &Context, site: Site, elapsed_ns: u64) {
        let generous =
            DEFAULT_LATENCY_NS.saturating_add(site.bytes.saturating_mul(LATENCY_NS_PER_BYTE));
        let starts = matches!(site.call, Call::Init | Call::ShutDown);
        let generous =
            generous.saturating_mul(u64::from(self.threads) * if starts { 30 } else { 1 });
        let limit = context
            .max_latency
            .unwrap_or(Duration::from_nanos(generous));
        if Duration::from_nanos(self.measures.stopwatch.own_share_ns(elapsed_ns)) > limit {
            let actual = format!("it took {:.1?}", Duration::from_nanos(elapsed_ns));
            self.flag(
                Check::Latency,
                site,
                Discrepancy::new(Flaw::Slow, format!("at most {limit:?}"), actual),
            );
        }
    }

    /// Reports a difference from the model, if its check runs.
    pub fn flag(&self, check: Check, site: Site, wrong: Discrepancy) {
        self.report(check, site, wrong.flaw.into(), || {
            (wrong.expected, wrong.actual)
        });
    }

    fn report(
        &self,
        check: Check,
        site: Site,
        mismatch: Mismatch,
        describe: impl FnOnce() -> (String, String),
    ) {
        let signature = Signature {
            check,
            call: Some(site.call),
            memory: site.memory,
            mismatch,
        };
        self.submit(signature, self.line, site.under, || {
            let (expected, actual) = describe();
            let mut finding = Finding::new(
                signature,
                site.call.with_arguments(site.arguments),
                expected,
                actual,
            );
            finding.iteration = self.iteration;
            finding
        });
    }

    /// Sends a finding, unless its check is off or it has been sent for this line already. `under`
    /// is a circumstance of this finding alone.
    #[cold]
    pub fn submit(
        &self,
        signature: Signature,
        line: u32,
        under: Option<Circumstance>,
        describe: impl FnOnce() -> Finding,
    ) {
        let world = self.world;
        if !world.runs(signature.check) || !world.outbox.is_news(signature, under, line) {
            return;
        }
        let mut finding = Finding {
            line,
            thread: self.thread,
            ..describe()
        };
        finding.circumstances.extend(under);
        finding.circumstances.extend(world.board.circumstances());
        world.outbox.finding(finding);
    }

    /// The end of a scenario that asks for something impossible.
    pub fn invalid(&self, why: impl std::fmt::Display) -> Stop {
        Stop::Because(Verdict::Invalid, format!("line {}: {why}", self.line))
    }
}
