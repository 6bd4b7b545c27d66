//! The checks that need only the addresses that calls return.

use std::ops::Range;

use hsa_stress_scenario::Check;

use crate::action::{Claim, Executor, Report, Site};
use crate::object::Extent;
use crate::run::Run;
use crate::signature::Flaw;

#[inline(always)]
pub fn claim(run: &mut Run<impl Executor>, site: &Site, claim: Claim) {
    run.executor.report(Report::Claim(site, claim));
}

#[inline(always)]
pub fn aligned(run: &mut Run<impl Executor>, site: &Site, address: u64, alignment: u64) {
    claim(run, site, Claim::Aligned(address, alignment));
    if address & alignment.saturating_sub(1) != 0 {
        let (expected, actual) = (
            format!("a multiple of {alignment}"),
            format!("{address:#x}"),
        );
        run.flag(
            Check::Alignment,
            *site,
            Flaw::Misaligned,
            &expected,
            &actual,
        );
    }
}

/// Puts a new range in the ledger. Returns false if it overlaps a live one.
#[inline(always)]
pub fn list(run: &mut Run<impl Executor>, site: &Site, extent: Extent) -> bool {
    if !run.world.keeps_ledger() {
        return true;
    }
    claim(run, site, Claim::Disjoint(extent));
    let listed = run.state().ledger.insert(extent.range());
    listed
        .map_err(|other| flag_overlap(run, *site, extent, other))
        .is_ok()
}

/// Takes a range out of the ledger, before the call at `site` gives it back.
#[inline(always)]
pub fn unlist(run: &mut Run<impl Executor>, site: &Site, address: u64) {
    if run.world.keeps_ledger() {
        claim(run, site, Claim::Vacated(address));
        run.state().ledger.remove(address);
    }
}

#[cold]
pub fn flag_overlap(run: &mut Run<impl Executor>, site: Site, new: Extent, other: Range<u64>) {
    let actual = format!("{:#x?} overlaps {other:#x?}, which is live", new.range());
    let expected = "a range apart from every live one";
    run.flag(Check::Overlap, site, Flaw::Overlaps, expected, &actual);
}
