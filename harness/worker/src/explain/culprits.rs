//! Draws the causes of leaks and costs from what a census has seen of one resource.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use hsa_stress_leak::{Held, RETAINED_BYTES};
use hsa_stress_model::signature::{MemoryKind, Mismatch, Resource, Signature};
use hsa_stress_protocol::results::{Cause, Finding, Holder, Origin, Reference};
use hsa_stress_scenario::{Call, Check};

use super::census::Account;

/// How many holders a finding names.
const MOST_HOLDERS: usize = 4;

/// The references of one kind that one call of the scenario has made.
type Culprit = ((Reference, Origin), Held<Origin>);

/// Something that the culprits of one leak may have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Mistake((Reference, Call)),
    /// As many of the same calls have left them.
    Calls(Origin, u64),
    Buffers(BufferSet),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum BufferSet {
    Named(BTreeSet<u64>),
    /// Their bytes and their number must do, where the driver does not name them.
    Sized((u64, u64)),
}

/// What culprits have in common if they are one mistake on several lines.
fn mistake((kind, made_by): (Reference, Origin)) -> (Reference, Call) {
    (kind, kind.maker(made_by.call))
}

/// Those of `all` that are the same mistake as `culprit`.
fn alike<'c>(all: &'c [Culprit], culprit: &Culprit) -> impl Iterator<Item = &'c Culprit> + use<'c> {
    let own = mistake(culprit.0);
    all.iter().filter(move |it| mistake(it.0) == own)
}

pub struct Culprits<'a> {
    pub account: &'a Account,
    pub resource: Resource,
    /// Whether the steps were run to their end. If not, they may have ended before they leaked.
    pub whole: bool,
    /// Whether the runtime was stopped on the way. What it then sets up anew stays, and is no leak.
    pub has_restarted: bool,
}

impl Culprits<'_> {
    /// The cause of each signature, and the further leaks that the counter could not tell from those.
    pub fn causes(&self, signatures: &[Signature]) -> (BTreeMap<Signature, Cause>, Vec<Finding>) {
        let holdings = &self.account.holdings;
        let (mut leaks, late) = (self.growing_leaks(), holdings.late());
        let mut kept = holdings.kept();
        kept.retain(|it| self.whole && self.is_large(it));
        let mut causes = BTreeMap::new();
        let mut further = Vec::new();
        if leaks.is_empty() && late.is_empty() {
            let cause = match kept.is_empty() {
                true => self.unknown(),
                false => self.cause(kept),
            };
            causes.extend(signatures.iter().map(|&it| (it, cause.clone())));
            return (causes, further);
        } else if leaks.is_empty() {
            let cause = |signature| self.cause(self.blamed_for(signature, &late));
            causes.extend(signatures.iter().map(|&it| (it, cause(it))));
        } else {
            let (mut claimed, mut overdue) = (vec![false; leaks.len()], self.overdue());
            for &signature in signatures {
                // What a cost takes comes back, so it is not what piles up.
                if signature.check == Check::Cost && self.account_for(&late, signature) {
                    overdue.take_if(|it| it.signature == signature);
                    causes.insert(signature, self.cause(self.blamed_for(signature, &late)));
                    continue;
                }
                // Any other goes to the leak that its call made or should have ended, or to the largest.
                let fit = |((_, made_by), _): &Culprit| {
                    let undo = signature.call.map(Call::undone_by);
                    (
                        Some(made_by.call) == signature.call,
                        Some(made_by.call.undone_by()) == undo,
                        made_by.memory == signature.memory,
                    )
                };
                let rank = |&index: &usize| Reverse(leaks[index].iter().map(fit).max());
                let own = (0..leaks.len()).min_by_key(rank).unwrap_or(0);
                claimed[own] = true;
                causes.insert(signature, self.cause(leaks[own].clone()));
            }
            let mut claimed = claimed.into_iter();
            leaks.retain(|_| claimed.next() == Some(false));
            let growth = |leak| {
                self.leak(
                    leak,
                    "nothing piles up from one run of the steps to the next",
                )
            };
            further.extend(leaks.into_iter().filter_map(growth));
            further.extend(overdue);
        }
        kept.retain(|_| !self.has_restarted);
        further.extend(self.leak(kept, "nothing stays from the first run of the steps"));
        (causes, further)
    }

    /// What piles up, divided into leaks with the largest first. What may be no more than a cache that
    /// is still filling goes with that one.
    fn growing_leaks(&self) -> Vec<Vec<Culprit>> {
        let growing = self.account.holdings.growing();
        let mut leaks = Vec::<(BTreeSet<Tie>, Vec<Culprit>)>::new();
        for culprit @ (group, held) in &growing {
            let mut ties = BTreeSet::from([
                Tie::Mistake(mistake(*group)),
                Tie::Calls(group.1, held.calls),
            ]);
            ties.extend(self.buffers([culprit].into_iter()).map(Tie::Buffers));
            // The same buffers may be made on one line and mapped on several.
            if alike(&growing, culprit).next() == Some(culprit) {
                ties.extend(self.buffers(alike(&growing, culprit)).map(Tie::Buffers));
            }
            let related = Vec::from_iter(leaks.extract_if(.., |it| !it.0.is_disjoint(&ties)));
            let mut leak = vec![culprit.clone()];
            for (mut their_ties, mut theirs) in related {
                ties.append(&mut their_ties);
                leak.append(&mut theirs);
            }
            leaks.push((ties, leak));
        }
        let leaks = leaks.into_iter().map(|it| it.1);
        let (mut leaks, doubtful): (Vec<_>, Vec<_>) =
            leaks.partition(|leak| leak.iter().any(|it| self.is_no_cache(it)));
        leaks.sort_by_key(|leak| Reverse(leak.iter().map(|it| self.size(&it.1)).max()));
        for cache in doubtful {
            match leaks.first_mut() {
                Some(largest) => largest.extend(cache),
                None => leaks.push(cache),
            }
        }
        leaks
    }

    /// The buffers that some culprits hold together, if the resource is a GPU's memory.
    fn buffers<'c>(&self, culprits: impl Iterator<Item = &'c Culprit>) -> Option<BufferSet> {
        match (&self.account.buffers, self.resource) {
            (Some(buffers), _) => {
                let held = culprits.flat_map(|it| buffers.held_by(it.0));
                Some(BufferSet::Named(held.collect()))
            }
            (None, Resource::Vram | Resource::Gtt) => Some(BufferSet::Sized(self.total(culprits))),
            (None, _) => None,
        }
    }

    fn is_no_cache(&self, culprit @ (group @ (_, made_by), _): &Culprit) -> bool {
        let is_alike = |other| mistake(other) == mistake(*group);
        let is_fragment = made_by.memory == Some(MemoryKind::VramFragment);
        self.account.holdings.piles_up(is_alike) && (!is_fragment || self.is_large(culprit))
    }

    /// As much as the detector would report, unless it may be the cached blocks of several pools.
    fn is_large(&self, ((_, made_by), held): &Culprit) -> bool {
        match (self.resource, made_by.memory) {
            (Resource::Descriptors | Resource::Threads, _) => true,
            (Resource::Mappings, _) => false,
            (_, Some(MemoryKind::VramFragment)) => {
                held.amount / held.calls.max(1) >= RETAINED_BYTES
            }
            _ => held.amount >= RETAINED_BYTES,
        }
    }

    /// How much is held, in the resource's own unit, and then in the other.
    fn size(&self, held: &Held<Origin>) -> (u64, u64) {
        match self.resource {
            Resource::Mappings => (held.calls, held.amount),
            _ => (held.amount, held.calls),
        }
    }

    /// The [`Self::size`] of several culprits together.
    fn total<'c>(&self, culprits: impl Iterator<Item = &'c Culprit>) -> (u64, u64) {
        let sizes = culprits.map(|it| self.size(&it.1));
        sizes.fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1))
    }

    /// Whether a call took too much for an object, and that goes when the object does. The allowance for
    /// fragments does not move in step with their blocks.
    fn is_surplus(&self, &(group @ (_, made_by), ref held): &Culprit) -> bool {
        let undoes = |it: &Origin| it.call.undone_by() == made_by.call.undone_by();
        self.account.holdings.is_overdrawn(group)
            && made_by.memory != Some(MemoryKind::VramFragment)
            && held.released_by.iter().map(undoes).min() == Some(true)
    }

    /// Of all that was released late, what best accounts for a signature.
    fn blamed_for(&self, signature: Signature, late: &[Culprit]) -> Vec<Culprit> {
        let fit = |culprit @ ((_, made_by), _): &Culprit| match signature.check {
            Check::Cost => (
                Some(made_by.call) == signature.call,
                self.is_surplus(culprit),
            ),
            _ => (
                !self.is_surplus(culprit),
                made_by.memory == signature.memory,
            ),
        };
        let best = late.iter().map(fit).max();
        let blamed = Vec::from_iter(late.iter().filter(|it| Some(fit(it)) == best).cloned());
        match self.account_for(&blamed, signature) {
            true => blamed,
            false => late.to_vec(),
        }
    }

    /// Whether some culprits hold enough for the rise at a signature's call. Something small that merely
    /// went in the same step does not.
    fn account_for(&self, culprits: &[Culprit], signature: Signature) -> bool {
        let rise = (self.account.holdings).rise_at(|it| Some(it.call) == signature.call);
        culprits.iter().map(|it| it.1.amount).sum::<u64>() >= (rise / 2).max(1)
    }

    /// The finding for a late release or a cost that a growing leak has hidden.
    fn overdue(&self) -> Option<Finding> {
        let overdue = self.account.holdings.overdue.as_ref()?;
        overdue.holders.iter().find(|it| self.is_large(it))?;
        let (check, expected) = match overdue.since.call.gives_back() {
            true => (Check::Leak, "this call releases what its objects held"),
            false => (Check::Cost, "no more than the step's allowance"),
        };
        let too_much = (expected, overdue.amount);
        Some(self.beside(check, overdue.since, too_much, overdue.holders.clone()))
    }

    /// The finding for what is never released, at the call that made the most of it.
    fn leak(&self, culprits: Vec<Culprit>, expected: &str) -> Option<Finding> {
        let ((_, made_by), held) = culprits.iter().max_by_key(|it| self.size(&it.1))?;
        let (made_by, too_much) = (*made_by, (expected, self.size(held).0));
        Some(self.beside(Check::Leak, made_by, too_much, culprits))
    }

    fn beside(
        &self,
        check: Check,
        at: Origin,
        (expected, amount): (&str, u64),
        culprits: Vec<Culprit>,
    ) -> Finding {
        let signature = Signature {
            check,
            call: Some(at.call),
            memory: at.memory,
            mismatch: Mismatch::Holds(self.resource),
        };
        let actual = format!(
            "{} too many, beside another leak",
            self.resource.amount(amount)
        );
        let call = at.call.with_arguments(Call::UNUSUAL_ARGUMENTS);
        Finding {
            line: at.line,
            amount: Some(amount),
            cause: Some(self.cause(culprits)),
            ..Finding::new(signature, call, expected.to_owned(), actual)
        }
    }

    fn cause(&self, mut culprits: Vec<Culprit>) -> Cause {
        // The first names the bug, so it must not depend on how the steps are divided into lines.
        let all = culprits.clone();
        culprits.sort_by_cached_key(|it| {
            let together = Reverse(self.total(alike(&all, it)));
            (together, mistake(it.0), Reverse(self.size(&it.1)), it.0)
        });
        let holder = |culprit @ &((reference, made_by), ref held): &Culprit| Holder {
            reference,
            made_by,
            calls: held.calls,
            amount: held.amount,
            released_by: held.released_by.iter().copied().collect(),
            is_surplus: self.is_surplus(culprit),
        };
        Cause::Holders(culprits.iter().take(MOST_HOLDERS).map(holder).collect())
    }

    fn unknown(&self) -> Cause {
        let why = match self.resource {
            _ if !self.whole => "there was no time to follow each call to the end of the steps",
            Resource::Vram | Resource::Gtt if self.account.buffers.is_none() => {
                "no mapping or dmabuf in /proc holds it, and the driver does not show its handles"
            }
            _ => "in a run that followed each call, no reference was seen to hold it",
        };
        Cause::Unknown(why.into())
    }
}
