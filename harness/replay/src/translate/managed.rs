//! Managed memory. The application maps and unmaps it without the runtime, so a range is known only
//! from the first call on it.

use hsa_stress_scenario::{AgentRef, Kind, OneOrMore, Op, Ref, Window, limits, op};

use super::Translator;
use super::operand::Operand;
use crate::PAGE_BYTES;
use crate::entry::{Ending, SvmAttribute};
use crate::notes::Note;

impl Translator {
    pub(super) fn svm_set(
        &mut self,
        address: u64,
        size: u64,
        attributes: &[SvmAttribute],
        ending: Ending,
    ) -> Result<(), Note> {
        let (name, Window { offset, size }) = self.managed(address, size, ending)?;
        let mut keys = op::SvmSet {
            name,
            offset,
            size,
            ..Default::default()
        };
        let add =
            |list: &mut Option<OneOrMore<_>>, agent| list.get_or_insert_default().0.push(agent);
        for &attribute in attributes {
            match attribute {
                SvmAttribute::Accessible(agent) => add(&mut keys.agents, agent),
                SvmAttribute::InPlace(agent) => add(&mut keys.in_place, agent),
                SvmAttribute::NoAccess(agent) => add(&mut keys.no_access, agent),
                SvmAttribute::Preferred(agent) => keys.preferred = Some(agent),
                SvmAttribute::Coarse(is_on) => keys.coarse = Some(is_on),
                SvmAttribute::ReadOnly(is_on) => keys.read_only = Some(is_on),
                SvmAttribute::ReadMostly(is_on) => keys.read_mostly = Some(is_on),
                SvmAttribute::HiveLocal(is_on) => keys.hive_local = Some(is_on),
                SvmAttribute::GpuExec(is_on) => keys.gpu_exec = Some(is_on),
                SvmAttribute::Granularity(power) => {
                    keys.granularity = Some(power.min(limits::GRANULARITY.into()) as u8)
                }
            }
        }
        self.push(Op::SvmSet(keys), ending);
        Ok(())
    }

    pub(super) fn prefetch(
        &mut self,
        address: u64,
        size: u64,
        agent: AgentRef,
        ending: Ending,
    ) -> Result<(), Note> {
        let (name, Window { offset, size }) = self.managed(address, size, ending)?;
        let keys = op::Prefetch {
            name,
            agent: Some(agent),
            offset,
            size,
        };
        self.push(Op::Prefetch(keys), ending);
        Ok(())
    }

    /// The object that holds a range, and the part of it that the range is.
    fn managed(&mut self, address: u64, size: u64, ending: Ending) -> Result<(Ref, Window), Note> {
        let end = address.checked_add(size).filter(|_| size > 0);
        let end = end.and_then(|end| end.checked_next_multiple_of(PAGE_BYTES));
        let end = end.ok_or(Note::UnsupportedArguments)?;
        let known = self.table(Kind::Pages).containing(address);
        let operand = match known.filter(|pages| pages.is_managed && end <= pages.end()) {
            // On the application's own pages, a call fails for their state, which a replay lacks.
            _ if ending.is_failure() => {
                let other = self.wrong_operand(Kind::Pages, address, ending);
                other.or(Err(Note::UnsupportedArguments))?
            }
            Some(pages) => Operand::new(pages, address, false),
            None => {
                let start = address - address % PAGE_BYTES;
                self.unmap_managed(start, end);
                self.notes.count(Note::ManagedPages);
                let pages = self.stand_in(start, end - start);
                pages.is_managed = true;
                Operand::new(pages, address, false)
            }
        };
        let window = operand.window(size);
        Ok((operand.name, window))
    }

    /// Frees the managed memory that overlaps a range, which is now something else.
    pub(super) fn unmap_managed(&mut self, start: u64, end: u64) {
        let table = self.table(Kind::Pages);
        let first = table.containing(start).map_or(start, |pages| pages.address);
        let overlapping = table.within(first..=end.saturating_sub(1).max(first));
        let managed = overlapping.filter(|pages| pages.is_managed && pages.end() > start);
        for address in Vec::from_iter(managed.map(|pages| pages.address)) {
            self.tear_down(Kind::Pages, address);
        }
    }
}
