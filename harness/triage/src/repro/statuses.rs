//! Which status a printed call is taken to return, and how the program checks the real one.

use hsa_stress_model::action::{Site, Value};
use hsa_stress_model::ceiling::{Ceiling, Refuser};
use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::plan::Context;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch};
use hsa_stress_scenario::{Call, Check, Status};

use super::code::status;
use super::printer::Printer;

impl Printer<'_> {
    /// The status that the program goes on from. Where the failing run took one of several paths,
    /// and no variable can tell the program which, it takes the same.
    pub fn status(&self, context: &Context, site: Site, has_result: bool) -> Status {
        let (outcome, allowed) = (&self.failure.outcome, context.expect.unwrap_or_default());
        let others = outcome
            .findings
            .iter()
            .filter(|it| it.signature != self.sought);
        let mut here =
            others.filter(|it| it.line == context.line && it.signature.call == Some(site.call));
        let is_odd_range = matches!(site.under, Some(Circumstance::Span | Circumstance::Part));
        let by_other_defect = here.find_map(|finding| {
            // Any other refusal may come of the sought defect, and so not on a runtime that lacks it.
            let is_provoked =
                is_odd_range || finding.circumstances.contains(&Circumstance::WrongUnmap);
            match finding.signature.mismatch {
                Mismatch::Returned(it) if is_provoked || it == Status::SUCCESS => Some(it),
                _ => None,
            }
        });
        let seen = outcome
            .steps
            .get(context.index as usize)
            .map(|it| &it.statuses);
        let seen = seen.and_then(|seen| seen.keys().next().filter(|it| allowed.contains(it)));
        // A program may have more room on a GPU than the worker had, so it goes on past the run's
        // ceiling until it is refused itself. So must one that looks for an early refusal or a leak.
        let in_vram = matches!(
            site.memory,
            Some(MemoryKind::Vram | MemoryKind::VramFragment)
        );
        let goes_on = in_vram
            || matches!(
                self.sought.mismatch,
                Mismatch::Holds(_) | Mismatch::Flaw(Flaw::RefusedEarly | Flaw::FreeMemory)
            );
        let is_full = |it: &Ceiling| {
            (it.line, it.objects, it.refused_by) == (context.line, self.granted, Refuser::Runtime)
        };
        let is_on_wrong_object = matches!(
            site.under,
            Some(Circumstance::WrongObject | Circumstance::CachedBuffer)
        );
        match (by_other_defect, seen) {
            (Some(status), _) => status,
            _ if has_result && !goes_on && outcome.ceilings.iter().any(is_full) => {
                allowed.first().copied().unwrap_or(Status::SUCCESS)
            }
            _ if !context.may_succeed() => allowed[0],
            (_, Some(&status)) if !has_result => status,
            // A run that crashed has left no statuses. A call on a wrong object is mostly refused.
            (_, None) if !has_result && is_on_wrong_object => {
                let mut errors = allowed.iter().copied().filter(|&it| it != Status::SUCCESS);
                errors.next().unwrap_or(Status::SUCCESS)
            }
            _ => Status::SUCCESS,
        }
    }

    /// The statuses that a call may return without showing the finding, if it can show it at all.
    fn allowed(&self, context: &Context, site: Site) -> Option<Vec<Status>> {
        let finding = &self.failure.finding;
        // A race may show in any of the threads' calls, or in those that clean up after them.
        let follows_threads = finding.circumstances.contains(&Circumstance::Threads)
            && self.sought.call.is_some_and(Call::gives_back);
        let may_show_race = (finding.thread.is_some() || follows_threads)
            && (self.is_in_thread || site.call.gives_back());
        if self.sought.call != Some(site.call) && !may_show_race {
            return None;
        }
        let here = (self.failure.outcome.findings.iter())
            .filter(|it| it.line == context.line && it.signature.call == Some(site.call))
            .map(|it| it.signature);
        let is_sought_here =
            site.memory == self.sought.memory && here.clone().any(|it| it == self.sought);
        let mut allowed = context.expect.unwrap_or(&[Status::SUCCESS]).to_vec();
        // Another finding's status proves nothing of this one.
        for signature in here {
            match signature.mismatch {
                Mismatch::Returned(_) if signature != self.sought && !is_sought_here => {
                    return None;
                }
                Mismatch::Returned(other) if signature.mismatch != self.sought.mismatch => {
                    allowed.push(other)
                }
                _ => {}
            }
        }
        Some(allowed)
    }

    pub fn plain_call(&mut self, call: Call, values: &[Value]) -> String {
        let arguments = Vec::from_iter(values.iter().map(|&value| self.value(value)));
        format!("{call}({})", arguments.join(", "))
    }

    /// A call as an expression whose value is its status, and whether that status is checked.
    pub fn checked(&mut self, context: &Context, site: Site, values: &[Value]) -> (String, bool) {
        let mut plain = self.plain_call(site.call, values);
        let (blamed, may_fault) = (self.sought.call == Some(site.call), self.may_fault(context));
        if may_fault {
            plain = format!("MAY_FAULT({plain})");
        }
        if let Some(bounds) = self.free_memory.take() {
            self.checks += 1;
            plain = format!("AS_REPORTED({bounds}, {plain})");
        }
        match self.sought.mismatch {
            Mismatch::Returned(_) if let Some(allowed) = self.allowed(context, site) => {
                self.checks += 1;
                let names = Vec::from_iter(allowed.into_iter().map(status)).join(", ");
                let check = match may_fault && context.may_succeed() {
                    true => "EXPECT_UNLESS_FAULTED",
                    false => "EXPECT",
                };
                (format!("{check}({plain}, {names})"), true)
            }
            _ if blamed && self.sought.check == Check::Latency => {
                self.checks += 1;
                let limit = context.max_latency.unwrap_or(Context::DEFAULT_LATENCY);
                (format!("WITHIN_MS({}, {plain})", limit.as_millis()), false)
            }
            _ => (plain, false),
        }
    }
}
