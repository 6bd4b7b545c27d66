//! Turns what a check saw into a finding, and passes the model's reports on to the supervisor.

use std::sync::atomic::Ordering::Relaxed;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::action::{Executor, Report, Site};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Mismatch, Signature};
use hsa_stress_protocol::Event;
use hsa_stress_protocol::results::{Finding, Verdict};
use hsa_stress_scenario::{Call, Check, Status};

use super::Thread;
use crate::session::Session;

impl Thread<'_> {
    #[inline(never)]
    pub(super) fn pass_on(&mut self, report: Report) {
        let session = self.session;
        match report {
            Report::Finding(check, site, wrong) => self.flag(check, site, wrong),
            Report::WrongStatus(site, status, allowed) => self.wrong_status(site, status, allowed),
            Report::NotChecked(check, why) => session.not_checked(check, why),
            Report::LeftOut(check, what) => session.leave_out(check, what),
            Report::Circumstance(circumstance) => session.board.record(circumstance),
            Report::Ceiling(_) if session.rerun.load(Relaxed) => {}
            Report::Ceiling(ceiling) => session.outbox.send(&Event::Ceiling(ceiling)),
            Report::Allocation(&site, agent, at, status) => self.record(site, agent, at, status),
            Report::Claim(..) | Report::Size(..) => {}
        }
    }

    #[cold]
    pub(super) fn wrong_status(&self, site: Site, status: Status, allowed: &[Status]) {
        let Session {
            user_limits,
            host,
            outbox,
            ..
        } = self.session;
        // The steps go on, since a leak that used the limit up is still a finding.
        if matches!(status, Status::OUT_OF_RESOURCES | Status::ERROR)
            && let Some(why) = user_limits.reached(host, site.bytes)
        {
            let why = format!(
                "needs a higher limit: on line {}, {why}",
                self.position.line
            );
            return outbox.send(&Event::Stopped(Verdict::Skipped, why));
        }
        self.flag_lazily(Check::Status, site, Mismatch::Returned(status), || {
            let mut expected = Vec::from_iter(allowed.iter().map(Status::to_string)).join(" or ");
            if self.session.world.scenario.undocumented == Some(true) {
                expected += ", which earlier releases return, though no header promises it";
            }
            let allocates = matches!(site.call, Call::PoolAllocate | Call::RegionAllocate);
            match status {
                Status::INVALID_ARGUMENT if allocates && site.bytes == 0 => (
                    expected,
                    format!(
                        "{status}, as the header promises for a size of 0; give that in `expect`"
                    ),
                ),
                Status::OUT_OF_RESOURCES => {
                    (expected, format!("{status}: {}", self.scarcity(site)))
                }
                _ => (expected, status.to_string()),
            }
        });
    }

    /// Reports a difference from the model, if its check runs.
    pub fn flag(&self, check: Check, site: Site, wrong: Discrepancy) {
        let describe = || (wrong.expected, wrong.actual);
        self.flag_lazily(check, site, wrong.flaw.into(), describe);
    }

    fn flag_lazily(
        &self,
        check: Check,
        site: Site,
        mismatch: Mismatch,
        describe: impl FnOnce() -> (String, String),
    ) {
        let signature = site.signature(check, mismatch);
        if let Some(explainer) = &self.session.explainer {
            return explainer.wrong_status(self, signature);
        }
        self.submit(signature, self.position.line, site.under, || {
            let call = match site.arguments {
                Call::UNUSUAL_ARGUMENTS => self.arguments.describe(site.call),
                arguments => site.call.with_arguments(arguments),
            };
            let (expected, actual) = describe();
            Finding {
                iteration: self.position.iteration,
                ..Finding::new(signature, call, expected, actual)
            }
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
        let session = self.session;
        if session.world.runs(signature.check) && session.outbox.is_new(signature, under, line) {
            let mut finding = describe();
            (finding.line, finding.thread) = (line, self.number);
            finding.process = session.board.process;
            finding.circumstances.extend(session.board.circumstances());
            finding.circumstances.extend(under);
            session.outbox.send(&Event::Finding(finding));
        }
    }
}
