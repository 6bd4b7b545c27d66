//! Checks a call that overwrites part of an object, which then gets its own pattern back.

use std::ops::Range;

use hsa_stress_scenario::Check;

use crate::action::{Action, Executor, Probe, Site};
use crate::checks::content::{self, Purpose, surface};
use crate::object::Object;
use crate::pattern::{Pattern, WINDOW_BYTES};
use crate::run::Run;
use crate::signature::Flaw;

/// What a fill or a copy must leave in an object.
pub struct Overwrite<'o> {
    pub site: Site,
    pub object: &'o Object,
    pub part: Range<u64>,
    /// The offset in `pattern` that lands at the start of `part`.
    pub source_start: u64,
    pub pattern: Pattern,
    /// The parts of `pattern` that are checked, and what it means if one is wrong.
    pub samples: Vec<Range<u64>>,
    pub flaw: Flaw,
}

impl Overwrite<'_> {
    /// How far the object's offsets are above the pattern's.
    fn shift(&self) -> u64 {
        self.part.start.wrapping_sub(self.source_start)
    }

    /// The bytes on either side, which must stay as they are.
    fn guards(&self) -> [Range<u64>; 2] {
        let Range { start, end } = self.part;
        let past = end
            .saturating_add(WINDOW_BYTES)
            .min(self.object.extent().bytes);
        [start.saturating_sub(WINDOW_BYTES)..start, end..past]
    }

    /// Precedes the call, so that nothing left over from an earlier step may pass for its result.
    pub fn prepare(&self, run: &mut Run<impl Executor>) {
        let writer = surface(run, self.object, None, Purpose::Write);
        if let Some(writer) = writer.filter(|_| run.world.runs(Check::Content)) {
            let shifted = |it: &Range<u64>| {
                it.start.wrapping_add(self.shift())..it.end.wrapping_add(self.shift())
            };
            let parts = self.samples.iter().map(shifted).chain(self.guards());
            content::write(run, writer, parts, self.object.stamp().pattern());
            run.perform(Action::Flush);
        }
    }

    /// Follows the call, and checks its result if it `has_worked`.
    pub fn finish(self, run: &mut Run<impl Executor>, has_worked: bool) {
        let (stamp, site) = (self.object.stamp(), self.site);
        let reader = surface(run, self.object, None, Purpose::Read);
        if let Some(reader) = reader.filter(|_| has_worked && run.world.runs(Check::Content)) {
            let mut as_source = reader;
            as_source.extent.address = reader.extent.address.wrapping_add(self.shift());
            let samples = self
                .samples
                .iter()
                .map(|it| (as_source, it.clone(), self.pattern, self.flaw));
            let guards = self
                .guards()
                .map(|it| (reader, it, stamp.pattern(), Flaw::Overrun));
            for (surface, part, pattern, flaw) in
                samples.chain(guards).filter(|it| !it.1.is_empty())
            {
                run.executor
                    .probe(site, Probe::Contents(surface, part, pattern, flaw));
            }
            run.perform(Action::Flush);
        }
        if let Some(writer) = surface(run, self.object, None, Purpose::Write) {
            content::write(
                run,
                writer,
                stamp.windows_within(self.part),
                stamp.pattern(),
            );
            run.perform(Action::Flush);
        }
    }
}
