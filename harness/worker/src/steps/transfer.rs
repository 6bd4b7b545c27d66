//! Operations on content: `write`, `verify`, `fill`, `copy` and `fault`.
//!
//! A fill or a copy is checked at once, and the destination then gets its own pattern back.

use std::ops::Range;
use std::time::{Duration, Instant};

use hsa_stress_model::Discrepancy;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::Object;
use hsa_stress_model::pattern::{Cover, Pattern, WINDOW_BYTES};
use hsa_stress_model::plan::Planned;
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::table::Table;
use hsa_stress_scenario::op::{CopyKeys, Fill, How, Touch};
use hsa_stress_scenario::{Call, Check};

use super::{chosen, chosen_mut};
use crate::checks::{Expectation, Purpose, Surface};
use crate::hsa::{End, Hsa, fault_address};
use crate::runner::{Runner, Site};
use crate::{Flow, Stop};

/// How long a GPU gets to raise a fault.
const FAULT_PATIENCE: Duration = Duration::from_secs(3);

impl Runner<'_> {
    /// How a step reaches an object. None if the model has lost track, or an earlier call failed.
    fn demand(
        &self,
        object: &Object,
        by: Option<AgentId>,
        purpose: Purpose,
    ) -> Flow<Option<Surface>> {
        let state = &self.world.state;
        let surface = self.surface(object, by, purpose);
        if surface.is_some()
            || object.is_doubtful()
            || state.refused.is_set()
            || state.derailed.is_set()
        {
            return Ok(surface);
        }
        let who = by.map_or("no agent has".to_owned(), |by| {
            format!("{} has no", self.world.machine.agents[by].label)
        });
        let (what, how) = (
            format!("{purpose:?}").to_lowercase(),
            match object {
                Object::Mapping(_) => "`set-access`",
                _ => "`allow-access` or `lock`",
            },
        );
        Err(self.invalid(format!(
            "{who} access to {what} this memory; grant it first with {how}"
        )))
    }

    pub(super) fn write(&mut self, table: &mut Table, step: &Planned, keys: &Touch) -> Flow {
        let cover = if keys.whole == Some(true) {
            Cover::Whole
        } else {
            Cover::Sampled
        };
        for object in chosen_mut(table, step) {
            if let Some(surface) =
                self.demand(object, step.agents.first().copied(), Purpose::Write)?
            {
                self.stamp(object, surface, cover);
            }
        }
        Ok(())
    }

    pub(super) fn verify_step(&mut self, table: &Table, step: &Planned, keys: &Touch) -> Flow {
        let by = step.agents.first().copied();
        for object in chosen(table, step, 0)
            .into_iter()
            .filter(|object| object.is_live())
        {
            let (reached, stamp) = (
                self.demand(object, by, Purpose::Read)?.is_some(),
                object.stamp(),
            );
            let partial = keys.whole == Some(true) && stamp.bytes() < object.extent().bytes;
            if reached && (stamp.cover == Cover::Nothing || partial) {
                let line = self.line;
                self.world.not_checked(Check::Content, || {
                    format!("line {line} verifies memory that was not all written")
                });
            }
            self.verify(object, by);
        }
        Ok(())
    }

    /// Has `change` overwrite the first `len` bytes of an object. If that worked, checks that
    /// `parts` hold what is expected and that the bytes after them are untouched.
    fn overwrite(
        &mut self,
        object: &Object,
        len: u64,
        (parts, expectation): (&[Range<u64>], Expectation),
        change: impl FnOnce(&mut Self) -> bool,
    ) {
        let (stamp, size) = (object.stamp(), object.extent().bytes);
        let (writer, reader) = (
            self.surface(object, None, Purpose::Write),
            self.surface(object, None, Purpose::Read),
        );
        let guard = len.min(size)..len.saturating_add(WINDOW_BYTES).min(size);
        let checked = self.world.runs(Check::Content);
        if let Some(writer) = writer.filter(|_| checked) {
            // Nothing left over from an earlier step may pass for the result.
            parts
                .iter()
                .chain([&guard])
                .for_each(|part| _ = self.put(writer, part.clone(), stamp.pattern()));
            self.flush();
        }
        if change(self)
            && let Some(reader) = reader.filter(|_| checked)
        {
            parts
                .iter()
                .for_each(|part| self.look(reader, part.clone(), expectation));
            self.look(
                reader,
                guard,
                Expectation {
                    pattern: stamp.pattern(),
                    flaw: Flaw::Overrun,
                    ..expectation
                },
            );
            self.flush();
        }
        if let Some(writer) = writer {
            stamp
                .windows(len)
                .for_each(|part| _ = self.put(writer, part, stamp.pattern()));
            self.flush();
        }
    }

    /// Whether another thread may be using the same memory, so that it must not change.
    fn is_contended(&self, object: &Object) -> bool {
        !self.is_alone()
            && object
                .backing()
                .is_some_and(|backing| backing.state().aliases > 1)
    }

    pub(super) fn fill(&mut self, table: &mut Table, step: &Planned, keys: &Fill) -> Flow {
        self.world.state.first_use.set(true);
        for object in chosen_mut(table, step) {
            let (extent, memory) = (object.extent(), object.memory().unwrap_or(self.world.cpu.1));
            let len = keys
                .size
                .map_or(extent.bytes, |size| self.bytes_of(size, memory))
                / 4
                * 4;
            if self.is_contended(object) || self.demand(object, None, Purpose::Write)?.is_none() {
                continue;
            }
            let site = Site::new(Call::Fill, object.kind(), [extent.address, len], len);
            let parts: Vec<_> = Cover::Sampled
                .windows(len.min(extent.bytes))
                .filter(|part| !part.is_empty())
                .collect();
            let expectation = Expectation {
                pattern: Pattern::repeating(keys.value),
                flaw: Flaw::WrongFill,
                blame: Some(site),
            };
            self.overwrite(object, len, (&parts, expectation), |this| {
                this.call(&step.context, site, |hsa| {
                    hsa.fill(extent.address, keys.value, len / 4)
                })
                .is_ok()
            });
        }
        Ok(())
    }

    pub(super) fn copy(&mut self, table: &Table, step: &Planned, keys: &CopyKeys) -> Flow {
        self.world.state.first_use.set(true);
        let live = |which| {
            chosen(table, step, which)
                .into_iter()
                .filter(|object| object.is_live())
        };
        for (to, from) in live(1).zip(live(0).cycle()) {
            let same_memory = matches!((from.backing(), to.backing()), (Some(a), Some(b)) if std::sync::Arc::ptr_eq(a, b));
            if !std::ptr::eq(to, from) && !same_memory && !self.is_contended(to) {
                self.copy_one(step, keys, to, from)?;
            }
        }
        Ok(())
    }

    fn copy_one(&mut self, step: &Planned, keys: &CopyKeys, to: &Object, from: &Object) -> Flow {
        let fits = to.extent().bytes.min(from.extent().bytes);
        let len = keys.size.map_or(fits, |size| {
            self.bytes_of(size, to.memory().unwrap_or(self.world.cpu.1))
        });
        if len > fits {
            return Err(self.invalid(format!("copying {len} bytes overruns an object of {fits}")));
        }
        let Some((to_end, from_end)) = self.ends(to, from, keys.how == Some(How::Sync))? else {
            return Ok(());
        };
        let Some(signal) = self.channel.spare_signal() else {
            return Ok(());
        };
        let call = if keys.how == Some(How::Sync) {
            Call::Copy
        } else {
            Call::AsyncCopy
        };
        let site = Site::new(call, to.kind(), [to_end.address, len], len);

        let stamp = from.stamp();
        let mut parts: Vec<_> = stamp.windows(len).collect();
        let tail = len.saturating_sub(WINDOW_BYTES)..len;
        // The end of a partial copy may fall between the source's samples.
        let writer = self
            .surface(from, None, Purpose::Write)
            .filter(|_| self.is_alone() && !parts.is_empty());
        if writer.is_some_and(|writer| self.put(writer, tail.clone(), stamp.pattern())) {
            parts.push(tail);
            self.flush();
        }
        let expectation = Expectation {
            pattern: stamp.pattern(),
            flaw: Flaw::WrongCopy,
            blame: Some(site),
        };
        self.overwrite(to, len, (&parts, expectation), |this| match call {
            Call::Copy => this
                .call(&step.context, site, |hsa| {
                    hsa.copy(to_end.address, from_end.address, len)
                })
                .is_ok(),
            _ => {
                let start = |hsa: &Hsa| {
                    hsa.signal_reset(signal)
                        .and_then(|()| hsa.async_copy(to_end, from_end, len, signal))
                };
                // A copy of nothing never touches its signal.
                this.call(&step.context, site, start).is_ok()
                    && len > 0
                    && this.await_signal(site, signal)
            }
        });
        Ok(())
    }

    /// The two ends of a copy. Every agent that takes part must reach both.
    fn ends(&self, to: &Object, from: &Object, sync: bool) -> Flow<Option<(End, End)>> {
        let cpu = self.world.cpu.0;
        // `hsa_memory_copy` takes a mapping for host memory, and pins ordinary pages itself.
        let by = |object: &Object| (sync && object.kind() == MemoryKind::Vmem).then_some(cpu);
        let (Some(target), Some(source)) = (
            self.demand(to, by(to), Purpose::Write)?,
            self.demand(from, by(from), Purpose::Read)?,
        ) else {
            return Ok(None);
        };
        let mut ends = [target, source].map(|surface| End {
            address: surface.extent.address,
            agent: surface.gpu.unwrap_or(cpu),
        });
        for gpu in [target.gpu, source.gpu].into_iter().flatten() {
            for (end, (object, purpose)) in ends
                .iter_mut()
                .zip([(to, Purpose::Write), (from, Purpose::Read)])
            {
                if !(sync && object.kind() == MemoryKind::System) {
                    let Some(reached) = self.demand(object, Some(gpu), purpose)? else {
                        return Ok(None);
                    };
                    end.address = reached.extent.address;
                }
            }
        }
        Ok(Some((ends[0], ends[1])))
    }

    pub(super) fn fault(&mut self, table: &Table, step: &Planned) -> Flow {
        let gpu = self.named_agent(step)?;
        let target = chosen(table, step, 0)
            .into_iter()
            .find(|object| object.is_live() && !object.is_doubtful());
        let (Some(target), Some(staging), Some(signal)) =
            (target, self.channel.staging(), self.channel.spare_signal())
        else {
            return Ok(());
        };
        if !self.world.machine.agents[gpu].is_gpu()
            || self.surface(target, Some(gpu), Purpose::Write).is_some()
        {
            return Err(self.invalid("`fault` needs a GPU that may not write this memory"));
        } else if self.world.hsa.gpus_reach_any_page() == Ok(true) {
            return Err(Stop::skip(
                "needs XNACK off: with it, a GPU is given any page that it touches".into(),
            ));
        }
        self.aside(Site::bare(Call::EventHandler), Hsa::accept_faults)
            .ok_or(Stop::Spent)?;
        let extent = target.extent();
        let (to, from) = (
            End {
                address: extent.address,
                agent: gpu,
            },
            End {
                address: staging.address,
                agent: self.world.cpu.0,
            },
        );
        let site = Site::new(Call::AsyncCopy, target.kind(), [to.address, 1], 1);
        let start = |hsa: &Hsa| {
            hsa.signal_reset(signal)
                .and_then(|()| hsa.async_copy(to, from, 1, signal))
        };
        if self.call(&step.context, site, start).is_ok() {
            let (started, ticks) = (
                Instant::now(),
                self.world.hsa.ticks_per_second().unwrap_or(0) / 100,
            );
            let mut patience = FAULT_PATIENCE;
            while fault_address().is_none() && started.elapsed() < patience {
                if self.showing(site, |hsa| hsa.signal_wait(signal, ticks)) == Ok(0) {
                    // The copy is over, so only the fault's report can still be on its way.
                    patience = patience.min(started.elapsed() + FAULT_PATIENCE / 10);
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            let expected = format!("a memory fault at {:#x}", extent.address);
            match fault_address() {
                Some(address) if address / 4096 == extent.address / 4096 => {}
                Some(address) => self.flag(
                    Check::Access,
                    site,
                    Discrepancy::new(Flaw::GpuFault, expected, format!("one at {address:#x}")),
                ),
                None => self.flag(
                    Check::Access,
                    site,
                    Discrepancy::new(Flaw::Allowed, expected, "no fault"),
                ),
            }
        }
        // The driver stops all of a process's queues at a fault.
        Err(Stop::Spent)
    }
}
