//! Gives memory a pattern, and checks that it is still there.

use std::ops::Range;

use hsa_stress_model::Discrepancy;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::{Block, Extent, Mapping, Object};
use hsa_stress_model::pattern::{Cover, Difference, Pattern, Stamp};
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_scenario::text::bytes;
use hsa_stress_scenario::{AgentKind, Call, Check, Via};

use crate::cpu;
use crate::runner::{Runner, Site};

/// Memory, as one agent reaches it.
#[derive(Debug, Clone, Copy)]
pub struct Surface {
    pub extent: Extent,
    pub kind: MemoryKind,
    /// The GPU whose DMA engine goes there; none for the CPU.
    pub gpu: Option<AgentId>,
}

/// What an agent wants to do with memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Write,
}

/// What memory must hold, and what it means if it does not.
#[derive(Debug, Clone, Copy)]
pub struct Expectation {
    pub pattern: Pattern,
    pub flaw: Flaw,
    /// The call at fault. By default it is the one that reads.
    pub blame: Option<Site>,
}

impl Runner<'_> {
    /// The GPUs that have a block mapped at its own address.
    pub fn gpus_of(&self, block: &Block) -> Vec<AgentId> {
        match (
            block
                .extras
                .as_ref()
                .and_then(|extras| extras.gpus.as_ref()),
            self.world.gpu_of(block.memory()),
        ) {
            (Some(gpus), _) => gpus.clone(),
            (None, Some(owner)) => vec![owner],
            (None, None) if block.via == Via::Region => {
                self.world.machine.agents_of(AgentKind::Gpu).collect()
            }
            (None, None) => Vec::new(),
        }
    }

    /// How `by`, or else any agent that can, reaches an object.
    pub fn surface(
        &self,
        object: &Object,
        by: Option<AgentId>,
        purpose: Purpose,
    ) -> Option<Surface> {
        match object {
            Object::Block(block) => self.block_surface(block, by),
            Object::Mapping(mapping) => self.mapping_surface(mapping, by, purpose),
            _ => None,
        }
    }

    fn block_surface(&self, block: &Block, by: Option<AgentId>) -> Option<Surface> {
        let world = self.world;
        if !block.sound
            || block
                .backing()
                .is_some_and(|backing| backing.state().forfeit)
        {
            return None;
        }
        let surface = |address, gpu| Surface {
            extent: Extent {
                address,
                ..block.extent
            },
            kind: block.kind,
            gpu,
        };
        let owner = world.gpu_of(block.memory());
        match by.or(owner) {
            Some(gpu) if world.machine.agents[gpu].is_gpu() => {
                let lock = block.locks().iter().rfind(|(_, gpus)| gpus.contains(&gpu));
                let own = || {
                    (owner == Some(gpu) || self.gpus_of(block).contains(&gpu))
                        .then_some(block.extent.address)
                };
                Some(surface(lock.map(|lock| lock.0).or_else(own)?, Some(gpu)))
            }
            _ if owner.is_some()
                && !world.prober.rights(block.extent.address, self.thread).read =>
            {
                None
            }
            _ => Some(surface(block.extent.address, None)),
        }
    }

    fn mapping_surface(
        &self,
        mapping: &Mapping,
        by: Option<AgentId>,
        purpose: Purpose,
    ) -> Option<Surface> {
        let machine = self.world.machine;
        let may = |&agent: &AgentId| {
            let permitted = mapping.access[agent].is_some_and(|may| match purpose {
                Purpose::Read => may.reads(),
                Purpose::Write => may.writes(),
            });
            permitted
                && by.is_none_or(|by| by == agent)
                && machine.can_reach(agent, mapping.backing.memory)
        };
        let agent = machine
            .agents_of(AgentKind::Gpu)
            .chain(machine.agents_of(AgentKind::Cpu))
            .find(may)?;
        let gpu = machine.agents[agent].is_gpu().then_some(agent);
        (!mapping.backing.state().forfeit).then_some(Surface {
            extent: mapping.extent,
            kind: MemoryKind::Vmem,
            gpu,
        })
    }

    /// Writes a pattern into part of a surface. By DMA that is done only after [`Self::flush`].
    pub fn put(&mut self, surface: Surface, part: Range<u64>, pattern: Pattern) -> bool {
        if let Some(gpu) = surface.gpu {
            return self.transfer(gpu, surface, part, pattern, None);
        }
        let at = Extent {
            address: surface.extent.address + part.start,
            bytes: part.end - part.start,
        };
        self.showing(Site::on(Call::CpuWrite, surface.kind, at), |_| {
            cpu::write(at, pattern, part.start)
        });
        true
    }

    /// Checks part of a surface. By DMA that is done only after [`Self::flush`].
    pub fn look(&mut self, surface: Surface, part: Range<u64>, expectation: Expectation) {
        if let Some(gpu) = surface.gpu {
            self.transfer(gpu, surface, part, expectation.pattern, Some(expectation));
            return;
        }
        let at = Extent {
            address: surface.extent.address + part.start,
            bytes: part.end - part.start,
        };
        let site = Site::on(Call::CpuRead, surface.kind, at);
        if let Some(difference) =
            self.showing(site, |_| cpu::compare(at, expectation.pattern, part.start))
        {
            self.report_difference(surface, site, expectation, &difference);
        }
    }

    pub(super) fn report_difference(
        &self,
        surface: Surface,
        reader: Site,
        expectation: Expectation,
        found: &Difference,
    ) {
        let hex = |bytes: &[u8]| {
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<_>>()
                .join(" ")
        };
        let low_byte =
            (expectation.flaw == Flaw::WrongFill).then(|| expectation.pattern.low_byte());
        let flaw = match low_byte {
            Some(low) if found.actual.iter().all(|&byte| byte == low) => Flaw::LowByteFill,
            _ => expectation.flaw,
        };
        let place = format!(
            "at offset {} of the {} at {:#x}",
            found.offset,
            bytes(surface.extent.bytes),
            surface.extent.address
        );
        let wrong = Discrepancy::new(
            flaw,
            format!("bytes {} {place}", hex(&found.expected)),
            format!("bytes {}", hex(&found.actual)),
        );
        self.flag(Check::Content, expectation.blame.unwrap_or(reader), wrong);
    }

    /// Checks that an object still holds what was last written, if any agent can tell.
    pub fn verify(&mut self, object: &Object, by: Option<AgentId>) {
        let stamp = object.stamp();
        if stamp.cover != Cover::Nothing
            && let Some(surface) = self.surface(object, by, Purpose::Read)
        {
            let expectation = Expectation {
                pattern: stamp.pattern(),
                flaw: Flaw::Corrupted,
                blame: None,
            };
            stamp
                .windows(surface.extent.bytes)
                .for_each(|part| self.look(surface, part, expectation));
        }
    }

    /// Gives an object a fresh pattern, through `surface`.
    pub fn stamp(&mut self, object: &mut Object, surface: Surface, cover: Cover) {
        let (world, old) = (self.world, object.stamp());
        let Some(memory) = object.memory() else {
            return;
        };
        let shared = object.backing().cloned();
        // Another thread may be reading the same memory through an alias, so it must not change.
        if !self.is_alone()
            && shared
                .as_ref()
                .is_some_and(|backing| backing.state().aliases > 1)
        {
            return;
        }
        let new = |cover| Stamp {
            identity: 0,
            cover,
            len: surface.extent.bytes,
        };
        let fits = |&cover: &Cover| world.budget.touch(memory, old.bytes(), new(cover).bytes());
        let granted = [cover, Cover::Sampled, Cover::Nothing]
            .into_iter()
            .find(fits)
            .unwrap_or_default();
        if granted != cover {
            let cap = bytes(world.budget.touch_limit_bytes());
            world.not_checked(Check::Content, || {
                format!("patterns cover at most {cap} at once, within the budget")
            });
        }
        let mut stamp = Stamp {
            identity: self.identity(),
            ..new(granted)
        };
        if !stamp
            .windows(stamp.len)
            .all(|part| self.put(surface, part, stamp.pattern()))
        {
            world.budget.touch(memory, stamp.bytes(), 0);
            stamp.cover = Cover::Nothing;
        }
        match (shared, &mut *object) {
            (Some(backing), _) => {
                self.flush();
                backing.state().stamp = stamp;
            }
            (None, Object::Block(block)) => {
                (block.identity, block.cover) = (stamp.identity, stamp.cover)
            }
            (None, _) => {}
        }
    }

    /// Checks an object that has just become reachable, and gives it a pattern if it lacks one.
    pub fn refresh(&mut self, object: &mut Object) {
        if !self.world.runs(Check::Content) {
            return;
        }
        self.verify(object, None);
        let stamp = object.stamp();
        if (stamp.cover == Cover::Nothing || stamp.len < object.extent().bytes)
            && let Some(surface) = self.surface(object, None, Purpose::Write)
        {
            if stamp.cover != Cover::Nothing {
                self.flush();
            }
            self.stamp(object, surface, Cover::Sampled);
        }
    }
}
