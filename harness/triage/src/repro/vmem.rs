//! The vmem steps, and those that share memory, as C.

use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::Flaw;
use hsa_stress_scenario::op::{Map, Reserve, SetAccess};
use hsa_stress_scenario::{Call, ExportFlag, Offset, Op, ReserveFlag};

use super::calls::is_certain;
use super::code::number;
use super::objects::{Batch, Bytes, Kind, Member, Run};
use super::probes::{Moment, permission};
use super::{NoForm, Program};

/// Mappings that lie side by side.
pub struct Stretch {
    pub start: String,
    pub reservation: String,
    pub offsets: std::ops::Range<u64>,
}

impl Program<'_> {
    pub(super) fn reserve(&mut self, planned: &Planned, keys: &Reserve) -> Result<(), NoForm> {
        let count = keys.count.unwrap_or(1) * keys.size.per_count();
        self.make_all(
            planned,
            (Kind::Reservation, &keys.size, Some(count)),
            |this, member| {
                let start = format!("&{}, {}, 0", member.value, member.size);
                let flags = ReserveFlag::bits(&keys.flags);
                let Some(align) = keys.align else {
                    return this.making(
                        Call::Reserve,
                        &format!("{start}, {flags}"),
                        &planned.context,
                        member,
                    );
                };
                let align = this.bytes(align, member.batch.place).c;
                this.making(
                    Call::ReserveAligned,
                    &format!("{start}, {align}, {flags}"),
                    &planned.context,
                    member,
                );
                if this.seeks(Flaw::Misaligned) {
                    this.probe(&format!(
                        "CHECK((uintptr_t){} % {align}, ==, 0);",
                        member.value
                    ));
                }
            },
        )
    }

    /// Declares one object for each of a run, and writes `make` with each and its source.
    fn make_from(
        &mut self,
        planned: &Planned,
        (run, kind, size): (&Run, Kind, Option<&Bytes>),
        make: impl FnOnce(&mut Self, &Member, &Member),
    ) -> Result<usize, NoForm> {
        let source = &self.batches[run.first.batch];
        let own = (0..source.sizes.len() as u64)
            .map(|turn| source.size(run.first.index + turn * run.stride));
        let batch = self.add_batch(Batch {
            variable: planned
                .step
                .op
                .makes()
                .map(ToString::to_string)
                .unwrap_or_default(),
            kind,
            place: source.place,
            count: run.len(),
            sizes: size.map_or_else(|| own.cloned().collect(), |size| vec![size.clone()]),
            doubtful: source.doubtful
                || !is_certain(&planned.context)
                || self.divided.contains(&run.group),
            origin: source.origin,
        })?;
        let made = self.batches[batch].clone();
        if made.doubtful {
            let (field, absent) = kind.presence(&made.member("i").value);
            self.code.line(format!(
                "for (size_t i = 0; i < {}; i++) {field} = {absent};",
                made.count
            ));
        }
        self.each(run, false, |this, from| {
            make(this, &made.member(&from.turn), from)
        });
        Ok(batch)
    }

    pub(super) fn map(&mut self, planned: &Planned, keys: &Map) -> Result<(), NoForm> {
        let handles = self.used(planned, 0);
        for reservations in self.used(planned, 1) {
            for turn in 0..reservations.len() {
                let reservation = self.member(&reservations, &turn.to_string());
                let place = reservation.batch.place;
                let mut offset = match keys.offset {
                    None => 0,
                    Some(Offset::At(size)) => self.bytes(size, place).here,
                    Some(Offset::Next) if self.loops > 0 || self.threads.is_some() => {
                        return Err(NoForm::new("it grows a reservation inside a loop"));
                    }
                    Some(Offset::Next) => {
                        let sites = self.live().filter_map(|slot| slot.site.as_ref());
                        let here = sites.filter(|site| site.0 == reservation.value);
                        here.map(|site| site.1.end).max().unwrap_or(0)
                    }
                };
                let size = keys.size.map(|size| self.bytes(size, place));
                for run in &handles {
                    offset =
                        self.map_run(planned, (run, size.as_ref()), &reservation.value, offset)?;
                }
            }
        }
        Ok(())
    }

    /// Maps a run of handles end to end. Returns the offset of the end.
    fn map_run(
        &mut self,
        planned: &Planned,
        (run, size): (&Run, Option<&Bytes>),
        reservation: &str,
        offset: u64,
    ) -> Result<u64, NoForm> {
        let batch = self.make_from(
            planned,
            (run, Kind::Mapping, size),
            |this, mapping, handle| {
                let Member {
                    value,
                    size,
                    turn,
                    batch,
                    ..
                } = mapping;
                let mut terms = vec![format!("(char *){reservation}")];
                terms.extend((offset > 0).then(|| number(offset)));
                if batch.count > 1 && batch.sizes.len() == 1 {
                    terms.push(format!("{turn} * {size}"));
                } else if batch.count > 1 {
                    let (list, count) = (&batch.sizes, batch.sizes.len());
                    let before = |n: usize| list[..n].iter().map(|size| size.here).sum::<u64>();
                    let starts = Vec::from_iter((0..count).map(|n| number(before(n)))).join(", ");
                    terms.push(format!(
                        "{turn} / {count} * {} + ((size_t[]){{{starts}}})[{turn} % {count}]",
                        number(before(count))
                    ));
                }
                this.code.line(format!("{value} = {};", terms.join(" + ")));
                let arguments = format!("{value}, {size}, 0, {}, 0", handle.value);
                this.making(Call::Map, &arguments, &planned.context, mapping);
            },
        )?;
        let (made, mut end) = (self.batches[batch].clone(), offset);
        if planned.context.may_succeed() {
            for slot in self.join(planned.makes, batch) {
                let start = end;
                end += made.size(slot.index).here;
                slot.site = Some((reservation.to_owned(), start..end));
            }
        }
        Ok(end)
    }

    /// The runs' mappings, with neighbours joined. None, if their places are not all known.
    fn stretches(&self, runs: &[Run]) -> Option<Vec<Stretch>> {
        let mut all: Vec<Stretch> = Vec::new();
        for run in runs {
            for (turn, &place) in run.places.iter().enumerate() {
                let (reservation, offsets) = self.groups[&run.group][place].site.clone()?;
                match all.last_mut() {
                    _ if self.divided.contains(&run.group) && self.threads.is_some() => {
                        return None;
                    }
                    Some(last)
                        if last.reservation == reservation && last.offsets.end == offsets.start =>
                    {
                        last.offsets.end = offsets.end;
                    }
                    _ => {
                        let start = self.member(run, &turn.to_string()).value;
                        all.push(Stretch {
                            start,
                            reservation,
                            offsets,
                        });
                    }
                }
            }
        }
        Some(all)
    }

    pub(super) fn set_access(&mut self, planned: &Planned, keys: &SetAccess) {
        let granted: Vec<_> = planned
            .agents
            .iter()
            .copied()
            .zip(keys.access.values().copied())
            .collect();
        let entries = granted
            .iter()
            .map(|&(agent, p)| format!("{{{}, {}}}", permission(p), self.agent(agent)));
        let entries = Vec::from_iter(entries).join(", ");
        let (name, count) = (self.identifiers.like("access"), granted.len());
        let mut runs = self.used(planned, 0);
        if !runs.is_empty() {
            self.code.line(format!(
                "hsa_amd_memory_access_desc_t {name}[] = {{{entries}}};"
            ));
        }
        let set = |this: &mut Self, start: &str, size: &str| {
            this.call(
                Call::SetAccess,
                &format!("{start}, {size}, {name}, {count}"),
                Some(&planned.context),
            );
        };
        let stretches = self.stretches(&runs).unwrap_or_default();
        let joined = (1..runs.iter().map(|run| run.places.len()).sum()).contains(&stretches.len());
        if joined && keys.separately != Some(true) {
            stretches
                .iter()
                .for_each(|s| set(self, &s.start, &number(s.offsets.end - s.offsets.start)));
        } else {
            runs.iter()
                .for_each(|run| self.each(run, false, |this, m| set(this, &m.value, &m.size)));
        }
        if planned.context.may_succeed() {
            for run in &mut runs {
                self.change(run, |state| {
                    state.access = granted.iter().copied().collect()
                });
                self.each(run, false, |this, mapping| {
                    this.watch(Moment::Granted, mapping)
                });
            }
            stretches
                .iter()
                .for_each(|stretch| self.watch_edges(stretch, &granted));
        }
    }

    pub(super) fn derive(&mut self, planned: &Planned) -> Result<(), NoForm> {
        for run in self.used(planned, 0) {
            let (call, kind) = match (&planned.step.op, self.batches[run.first.batch].kind) {
                (Op::Retain(_), _) => (Call::Retain, Kind::Handle),
                (Op::IpcAttach(_), _) => (Call::IpcAttach, Kind::Attached),
                (_, Kind::Handle) => (Call::ExportHandle, Kind::HandleDescriptor),
                (_, Kind::HandleDescriptor) => (Call::ImportHandle, Kind::Handle),
                (_, Kind::BlockDescriptor) => (Call::InteropMap, Kind::Imported),
                (Op::Export(keys), _) if keys.flags.is_some() => {
                    (Call::ExportDmabufV2, Kind::BlockDescriptor)
                }
                _ => (Call::ExportDmabuf, Kind::BlockDescriptor),
            };
            let batch = self.make_from(planned, (&run, kind, None), |this, made, from| {
                let mut arguments = this.sharing_arguments(call, made, from);
                if let (Call::ExportDmabufV2, Op::Export(keys)) = (call, &planned.step.op) {
                    arguments += &format!(", {}", ExportFlag::bits(&keys.flags));
                }
                this.making(call, &arguments, &planned.context, made);
                let origin = &this.batches[made.batch.origin];
                if call == Call::Retain
                    && this.seeks(Flaw::WrongHandle)
                    && origin.count == made.batch.count
                {
                    let mapped = origin.member(&made.turn).value;
                    this.probe(&format!(
                        "CHECK({}.handle, ==, {mapped}.handle);",
                        made.value
                    ));
                }
            })?;
            if planned.context.may_succeed() {
                self.join(planned.makes, batch);
            }
        }
        Ok(())
    }

    fn sharing_arguments(&mut self, call: Call, made: &Member, from: &Member) -> String {
        let (new, old, size) = (&made.value, &from.value, &from.size);
        match call {
            Call::Retain => format!("&{new}, {old}"),
            Call::ExportHandle => format!("&{new}, {old}, 0"),
            Call::ImportHandle => format!("{old}, &{new}"),
            Call::ExportDmabuf | Call::ExportDmabufV2 => {
                format!("{old}, {size}, &{new}, &(uint64_t){{0}}")
            }
            Call::InteropMap => {
                let gpu = self.agent(from.batch.place.agent);
                format!("1, &{gpu}, {old}, 0, &(size_t){{0}}, &{new}, NULL, NULL")
            }
            _ => {
                let (key, gpu) = (
                    self.identifiers.like("key"),
                    self.agent(from.batch.place.agent),
                );
                self.code.line(format!("hsa_amd_ipc_memory_t {key};"));
                self.call(Call::IpcCreate, &format!("{old}, {size}, &{key}"), None);
                format!("&{key}, {size}, 1, &{gpu}, &{new}")
            }
        }
    }
}
