//! What makes two findings one bug: evidence of the same cause, or for want of any the same symptom.

use std::collections::{BTreeSet, HashMap};

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, MemoryKind, Mismatch, Resource, Signature};
use hsa_stress_protocol::results::{Cause, Excuse, Finding, Origin, Reference};
use hsa_stress_scenario::{Call, Check};

use super::Sighting;
use super::cause::frame_at_fault;

/// The most heap that the runtime and the emulated driver are taken to keep as the records of a buffer.
const RECORD_BYTES: u64 = 4 << 10;

/// Something that the findings of one bug, and of no other, may have in common.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Link {
    Known(String),
    Proven(Circumstance),
    /// The kind of reference that holds a resource, the call that made it, and if it goes in the end,
    /// the check that saw it stay.
    Holder(Reference, Call, Option<Check>),
    /// In this trial, as many of the same calls have left this behind.
    SameCalls(String, Reference, Origin, u64),
    /// A library, and the place in it.
    Frame(Mismatch, String, u64),
    Symptom(Signature),
}

/// A signature without the parts that one defect varies.
fn symptom(mut signature: Signature) -> Link {
    use MemoryKind::{Host, Vram, VramFragment};
    // The same code serves every pool, and reservations with and without an alignment.
    if let Some(Host | VramFragment) = signature.memory {
        signature.memory = Some(Vram);
    }
    if signature.call == Some(Call::ReserveAligned) {
        signature.call = Some(Call::Reserve);
    }
    // Whichever call is the next to look finds the damage.
    if signature.mismatch == Flaw::Corrupted.into() {
        signature.call = None;
    }
    Link::Symptom(signature)
}

/// Whether a finding is no more than a consequence of a `leak` in the same trial.
fn follows_from(finding: &Finding, leak: &Finding) -> bool {
    let (Some(holder), true) = (leak.holder(), leak.excuse == finding.excuse) else {
        return false;
    };
    match (&finding.cause, finding.holder(), leak.signature.resource()) {
        (Some(Cause::DriverCalls(calls)), _, Some(Resource::Descriptors)) => {
            calls.iter().any(|it| it.error.as_deref() == Some("EMFILE"))
        }
        (_, Some(heap), Some(Resource::Vram | Resource::Gtt)) => {
            heap.reference == Reference::HeapBlock
                && holder.released_by.is_empty()
                && heap.made_by.call.undone_by() == holder.made_by.call.undone_by()
                && finding.amount <= Some(RECORD_BYTES.saturating_mul(holder.calls))
        }
        // A handle that lives on keeps its memory.
        (_, None, Some(Resource::Vram | Resource::Gtt)) => {
            finding.signature.mismatch == Flaw::StillLive.into()
                && matches!(finding.signature.call, Some(Call::Release | Call::Unmap))
                && holder.made_by.call.undone_by() == Call::Release
        }
        _ => false,
    }
}

/// The links of a finding, which is one of `all` that `trial` has. There is at least one.
pub(crate) fn links(trial: &str, finding: &Finding, all: &[&Finding]) -> Vec<Link> {
    let leaks = all.iter().filter(|leak| follows_from(finding, leak));
    let finding = leaks.max_by_key(|it| it.amount).unwrap_or(&finding);
    let signature = finding.signature_by_cause();
    if let Some(Excuse::Known { id, .. }) = &finding.excuse {
        return vec![Link::Known(id.clone())];
    } else if let Some(cause) = finding.proven_cause() {
        return vec![Link::Proven(cause)];
    }
    match &finding.cause {
        _ if let Some(holder) = finding.holder() => {
            let late = (!holder.released_by.is_empty()).then_some(signature.check);
            let mut links = vec![Link::Holder(holder.reference, holder.maker(), late)];
            // A buffer comes with a range of addresses, which leaks with it.
            let kinds = match holder.reference {
                Reference::KfdHandle => &[Reference::CpuMapping, Reference::AnonymousMapping],
                _ => std::slice::from_ref(&holder.reference),
            };
            let left =
                |&kind| Link::SameCalls(trial.to_owned(), kind, holder.made_by, holder.calls);
            links.extend(kinds.iter().map(left));
            links
        }
        // A thread that hangs may be anywhere in a loop.
        Some(Cause::Backtrace(frames) | Cause::Sanitizer { frames, .. })
            if let Some(frame) = frame_at_fault(frames)
                && signature.check != Check::Timeout =>
        {
            let library = frame.library.clone();
            vec![Link::Frame(signature.mismatch, library, frame.offset)]
        }
        _ => vec![symptom(signature)],
    }
}

/// Sets of numbers that can be joined. Each goes by its least member.
struct Sets(Vec<usize>);

impl Sets {
    fn find(&self, mut member: usize) -> usize {
        while self.0[member] != member {
            member = self.0[member];
        }
        member
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// Splits sightings into bugs, keeping their order.
pub(super) fn partition(sightings: Vec<Sighting>) -> Vec<Vec<Sighting>> {
    let mut sets = Sets((0..sightings.len()).collect());
    let (mut first, mut by_trial) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    for Sighting { trial, finding, .. } in &sightings {
        by_trial.entry(trial).or_default().push(finding);
    }
    let (mut by_evidence, mut by_symptom) = (Vec::new(), Vec::new());
    for (index, Sighting { trial, finding, .. }) in sightings.iter().enumerate() {
        let links = links(trial, finding, &by_trial[trial]);
        let is_new = finding.excuse.is_none();
        match links[0] {
            Link::Known(_) => {}
            Link::Symptom(_) => by_symptom.push((index, (is_new, finding.signature))),
            _ => by_evidence.push((index, (is_new, finding.signature))),
        }
        for link in links {
            sets.join(index, *first.entry((is_new, link)).or_insert(index));
        }
    }
    let mut causes = HashMap::<_, BTreeSet<_>>::new();
    for (index, symptom) in by_evidence {
        causes.entry(symptom).or_default().insert(sets.find(index));
    }
    // Where the evidence could not be had, a finding goes with the only bug that has its signature. A
    // wrong status has had its evidence, and that named no cause.
    for (index, symptom) in by_symptom {
        let is_unexplained = matches!(
            sightings[index].finding.cause,
            None | Some(Cause::Unknown(_))
        );
        if let Some(bugs) = causes
            .get(&symptom)
            .filter(|it| it.len() == 1 && is_unexplained)
        {
            bugs.iter().for_each(|&bug| sets.join(index, bug));
        }
    }
    let mut bugs = vec![Vec::new(); sightings.len()];
    for (index, sighting) in sightings.into_iter().enumerate() {
        bugs[sets.find(index)].push(sighting);
    }
    bugs.retain(|bug| !bug.is_empty());
    bugs
}
