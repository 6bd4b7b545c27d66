//! Finds the call that leaks heap memory.
//!
//! The C library does not say whose a block is, only how much is in use. So each call is charged with
//! the change across it. Calls that give back what others took are added up with those, and a call is
//! named only if no other took as much. Whether it leaks, or the call that undoes it, cannot be told.

use std::collections::BTreeMap;

use hsa_stress_model::signature::Resource;
use hsa_stress_protocol::results::{Cause, Holder, Origin, Reference};
use hsa_stress_scenario::Call;

/// How often each call was made in this pass, and how far the heap grew across it.
#[derive(Default)]
pub struct HeapGrowth(BTreeMap<Origin, (u64, i64)>);

impl HeapGrowth {
    pub fn charge(&mut self, origin: Origin, bytes: i64) {
        let (calls, total) = self.0.entry(origin).or_default();
        (*calls, *total) = (*calls + 1, *total + bytes);
    }

    pub fn cause(&self) -> Cause {
        let mut kept = BTreeMap::<Call, i64>::new();
        for (origin, (_, bytes)) in &self.0 {
            *kept.entry(origin.call.undone_by()).or_default() += bytes;
        }
        let most = kept.into_iter().max_by_key(|&(_, bytes)| bytes);
        let Some((undo, kept @ 1..)) = most else {
            return Cause::Unknown("the heap does not grow during any HSA call".into());
        };
        let could_have = |(origin, (_, bytes)): &(&Origin, &(u64, i64))| {
            origin.call.undone_by() == undo && *bytes >= kept / 2
        };
        let suspects = Vec::from_iter(self.0.iter().filter(could_have));
        let mut names = Vec::from_iter(suspects.iter().map(|(origin, _)| origin.call.word()));
        names.sort_unstable();
        names.dedup();
        match (suspects.iter().max_by_key(|(_, it)| it.1), &names[..]) {
            (Some(&(&made_by, &(calls, _))), [_]) => Cause::Holders(vec![Holder {
                reference: Reference::HeapBlock,
                made_by,
                calls,
                amount: kept as u64,
                released_by: Vec::new(),
                is_surplus: false,
            }]),
            _ => Cause::Unknown(format!(
                "{undo} leaves {} of what earlier calls took, and no one call stands out",
                Resource::Heap.amount(kept as u64)
            )),
        }
    }
}
