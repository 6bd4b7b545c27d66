//! The checks of what memory holds. Only a program that looks for such a bug touches any.

use hsa_stress_model::machine::AgentId;
use hsa_stress_model::signature::Flaw;
use hsa_stress_scenario::{Call, Check, Permission};

use super::Program;
use super::objects::{Kind, Member};
use super::probes::Moment;

impl Program<'_> {
    /// Whether the bug shows in the worker's patterns, or when it writes or reads them.
    fn needs_patterns(&self) -> bool {
        let touches = [Call::CpuWrite, Call::CpuRead, Call::SignalWait];
        let in_touch = self
            .signature
            .call
            .is_some_and(|call| touches.contains(&call));
        let low_level = self.seeks(Flaw::WrongFill) || self.seeks(Flaw::LowByteFill);
        (self.signature.check == Check::Content || in_touch || self.seeks(Flaw::GpuFault))
            && !low_level
    }

    /// An agent that can read and write an object.
    fn user(&self, member: &Member) -> Option<AgentId> {
        let mut granted = member.state.access.iter();
        match member.batch.kind {
            Kind::Block | Kind::Pages => {
                Some(self.machine.memories[member.batch.place.memory].owner)
            }
            Kind::Mapping => granted
                .find(|(_, p)| **p == Permission::ReadWrite)
                .map(|(&agent, _)| agent),
            _ => None,
        }
    }

    /// What tells an object's pattern from others. Mappings of the same handles have the same.
    fn tag(member: &Member) -> String {
        match member.batch.kind {
            Kind::Mapping => format!("{} + {}", (member.batch.origin + 1) << 20, member.turn),
            _ => format!("(size_t){}", member.value),
        }
    }

    /// Writes `pattern(ACTION, ...)` for a range of an object, with the pattern of `like`.
    fn pattern(
        &mut self,
        action: &str,
        member: &Member,
        by: Option<AgentId>,
        range: [&str; 2],
        like: &Member,
    ) {
        if let Some(by) = by.or(self.user(member)).filter(|_| self.needs_patterns()) {
            let (by, value, [start, end]) = (self.agent(by), &member.value, range);
            self.probe(&format!(
                "pattern({action}, {by}, {value}, {start}, {end}, {});",
                Self::tag(like)
            ));
        }
    }

    /// Writes an object's pattern.
    pub(super) fn stamp(&mut self, member: &Member, by: Option<AgentId>) {
        // A GPU reaches locked pages at another address.
        let by = by.filter(|_| member.batch.kind != Kind::Pages);
        self.pattern("WRITE", member, by, ["0", &member.size], member);
        self.stamped
            .extend(self.user(member).map(|_| member.batch.origin));
    }

    pub(super) fn watch_content(&mut self, moment: Moment, member: &Member) {
        let stamped = self.stamped.contains(&member.batch.origin);
        match moment {
            Moment::Made | Moment::Granted if !stamped => self.stamp(member, None),
            Moment::Granted | Moment::Used | Moment::Ending
                if stamped && !self.seeks(Flaw::WrongCopy) && !self.seeks(Flaw::Overrun) =>
            {
                self.pattern("VERIFY", member, None, ["0", &member.size], member);
            }
            _ => {}
        }
    }

    pub(super) fn watch_fill(&mut self, member: &Member, word: u32, filled: &str) {
        if let Some(by) = self
            .user(member)
            .filter(|_| self.seeks(Flaw::WrongFill) || self.seeks(Flaw::LowByteFill))
        {
            let (by, value) = (self.agent(by), &member.value);
            for offset in ["0".to_owned(), format!("{filled} / 4 * 4 - 4")] {
                self.probe(&format!(
                    "CHECK(word_at({by}, {value}, {offset}), ==, {word:#x});"
                ));
            }
        }
        self.watch_rest(member, &format!("{filled} / 4 * 4"));
    }

    pub(super) fn watch_copy(&mut self, from: &Member, to: &Member, size: &str) {
        if !self.seeks(Flaw::Overrun) {
            self.pattern("VERIFY", to, None, ["0", size], from);
        }
        self.watch_rest(to, size);
    }

    /// After a fill or a copy: the rest is untouched, and the whole gets its pattern again.
    fn watch_rest(&mut self, member: &Member, changed: &str) {
        if self.seeks(Flaw::Overrun) {
            self.pattern("VERIFY", member, None, [changed, &member.size], member);
        }
        self.stamp(member, None);
    }
}
