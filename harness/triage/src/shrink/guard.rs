//! Keeps a wrong status wrong, and a leak on the step that should have ended it.
//!
//! Most checks follow a model, so they stay true of any scenario. A step's `expect` does not:
//! take away the `unmap` before an `unreserve`, and the same refusal is now the right answer.
//!
//! A leak shows without the steps that give its objects back, since the clean-up does the same. But the
//! scenario would then lack the very calls that its finding names.

use std::collections::{HashMap, HashSet};

use hsa_stress_model::signature::{Flaw, Mismatch, Signature};
use hsa_stress_scenario::{Call, Check, Name, Op, Status, Step, walk};

use super::tree::related;
use crate::Failure;

/// Whether a finding rests on what its step expects.
pub fn rests_on_expect(signature: Signature) -> bool {
    signature.check == Check::Status
        && matches!(
            signature.mismatch,
            Mismatch::Returned(_) | Mismatch::Flaw(Flaw::RefusedEarly)
        )
}

/// Whether the failing step means in `candidate` what it did. The candidate's steps still
/// have the lines that they had in the failure.
pub fn keeps_meaning(failure: &Failure, candidate: &[Step]) -> bool {
    let signature = failure.finding.signature;
    let is_leak = signature.check == Check::Leak;
    let guarded = |(_, step): &(usize, &Step)| {
        rests_on_expect(signature) || (is_leak && step.op.destroys() && !step.must_fail())
    };
    let Some((index, culprit)) = failure.culprit().filter(guarded) else {
        return true;
    };
    let steps = &failure.trial.scenario.steps;
    let now: HashMap<u32, &Step> = walk(candidate).map(|step| (step.at.line, step)).collect();
    let unchanged = |step: &Step| {
        let same = |kept: &&Step| kept.to_string() == step.to_string();
        now.get(&step.at.line).is_some_and(same)
    };
    let earlier = || walk(steps).take(index + 1).enumerate();
    if culprit.must_fail() {
        let related = related(steps, index);
        // Whether something runs out depends on all that is held.
        let runs_out = culprit
            .expect
            .iter()
            .any(|list| list.contains(&Status::OUT_OF_RESOURCES));
        let observes = |op: &Op| matches!(op, Op::Query(_) | Op::Write(_) | Op::Verify(_));
        return earlier().all(|(place, step)| {
            !(runs_out || related.contains(&place)) || observes(&step.op) || unchanged(step)
        });
    }
    // The objects that are still made, and so must still be given back.
    let mut made: HashSet<&Name> = HashSet::new();
    earlier().all(|(_, step)| {
        let kept = now.contains_key(&step.at.line);
        match &step.op {
            Op::Reserve(_)
                if kept && signature.call == Some(Call::Map) && !is_leak && !unchanged(step) =>
            {
                false
            }
            op if op.destroys() => kept | !step.op.names().any(|name| made.remove(name)),
            op => {
                made.extend(op.makes().filter(|_| kept));
                true
            }
        }
    })
}
