//! What makes two findings one bug: evidence of the same cause, or for want of any the same symptom.

use std::collections::{BTreeSet, HashMap};

use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind, Mismatch, Resource, Signature};
use hsa_stress_protocol::results::{Cause, Excuse, Finding, Origin, Reference};
use hsa_stress_scenario::{Call, Check};

use super::Sighting;
use super::cause::frame_at_fault;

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
    /// This trial ran out of descriptors, or took too many.
    Descriptors(String),
    /// A library, and the place in it.
    Frame(Mismatch, String, u64),
    Symptom(Signature),
}

/// A signature without the parts that one defect varies.
fn symptom(mut signature: Signature) -> Link {
    use MemoryKind::{Host, Vram, VramFragment};
    // The same code serves every pool.
    if let Some(Host | VramFragment) = signature.memory {
        signature.memory = Some(Vram);
    }
    // Whichever call is the next to look finds the damage.
    if signature.mismatch == Flaw::Corrupted.into() {
        signature.call = None;
    }
    Link::Symptom(signature)
}

/// The links of a finding of `trial`. There is at least one.
pub(crate) fn links(trial: &str, finding: &Finding) -> Vec<Link> {
    let signature = finding.signature_by_cause();
    if let Some(Excuse::Known { id, .. }) = &finding.excuse {
        return vec![Link::Known(id.clone())];
    } else if let Some(cause) = finding.proven_cause() {
        return vec![Link::Proven(cause)];
    }
    let descriptors = Link::Descriptors(trial.to_owned());
    match &finding.cause {
        _ if let Some(holder) = finding.holder() => {
            let late = (!holder.released_by.is_empty()).then_some(signature.check);
            let mut links = vec![Link::Holder(holder.reference, holder.made_by.call, late)];
            // A buffer comes with a range of addresses, which leaks with it.
            let kinds = match holder.reference {
                Reference::KfdHandle => &[Reference::CpuMapping, Reference::AnonymousMapping],
                _ => std::slice::from_ref(&holder.reference),
            };
            let left =
                |&kind| Link::SameCalls(trial.to_owned(), kind, holder.made_by, holder.calls);
            links.extend(kinds.iter().map(left));
            links.extend(
                (signature.resource() == Some(Resource::Descriptors)).then_some(descriptors),
            );
            links
        }
        Some(Cause::DriverCalls(calls))
            if calls.iter().any(|it| it.error.as_deref() == Some("EMFILE")) =>
        {
            vec![descriptors]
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
    let (mut first, mut leaking) = (HashMap::new(), BTreeSet::new());
    let (mut by_evidence, mut by_symptom) = (Vec::new(), Vec::new());
    for (index, Sighting { trial, finding, .. }) in sightings.iter().enumerate() {
        let (mut links, is_new) = (links(trial, finding), finding.excuse.is_none());
        // A refusal goes with the worst leak of descriptors, which does not make the others the same bug.
        let is_leak = finding.holder().is_some();
        links.retain(|it| {
            !(is_leak && matches!(it, Link::Descriptors(_))) || leaking.insert((is_new, trial))
        });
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
