//! Asks the runtime about what the model knows, and compares the answers.

use hsa_stress_model::allowance::VRAM_BLOCK_BYTES;
use hsa_stress_model::machine::AgentId;
use hsa_stress_model::object::{Block, Extent, Handle};
use hsa_stress_model::pointer::{self, Answer, Known, Truth};
use hsa_stress_model::signature::{Circumstance, Flaw, MemoryKind};
use hsa_stress_model::{Discrepancy, attributes};
use hsa_stress_scenario::{Call, Check, Via};

use crate::hsa::Survey;
use crate::lock;
use crate::runner::{Runner, Site};

/// How many addresses a thread keeps, to ask about once the others have stopped.
const VACATED_KEPT: usize = 256;

fn asking(kind: MemoryKind, address: u64) -> Site {
    Site::new(Call::PointerInfo, kind, [address, 0], 0)
}

impl Runner<'_> {
    fn ask(&mut self, kind: MemoryKind, address: u64) -> Option<Answer> {
        self.aside(asking(kind, address), |hsa| hsa.pointer_info(address))
    }

    /// Asks about a live block at its base, inside it, at its last byte and just past it.
    pub fn query_block(&mut self, block: &Block) {
        if !self.world.runs(Check::Query) || !block.sound {
            return;
        }
        match block.kind {
            MemoryKind::System => return self.query_pages(block),
            MemoryKind::Shared => return,
            _ => {}
        }
        let (extent, memory) = (block.extent, &self.world.machine.memories[block.memory()]);
        let truth = Truth {
            extent,
            granule_bytes: memory.granule_bytes,
            userdata: block.extras.as_ref().map_or(0, |extras| extras.userdata),
            owner: memory.owner,
            grain: memory
                .grain
                .filter(|_| !block.extras.as_ref().is_some_and(|extras| extras.flagged)),
            is_host: block.kind == MemoryKind::Host,
        };
        for address in [
            extent.address,
            extent.address + extent.bytes / 2,
            extent.end() - 1,
        ] {
            let wrong = self
                .ask(block.kind, address)
                .map(|answer| truth.inside(&answer));
            for wrong in wrong.into_iter().flatten() {
                self.flag(Check::Query, asking(block.kind, address), wrong);
            }
        }
        if let Some(wrong) = self
            .ask(block.kind, extent.end())
            .and_then(|answer| truth.past_end(&answer))
        {
            self.flag(Check::Query, asking(block.kind, extent.end()), wrong);
        }
    }

    /// Ordinary pages are unknown until they are locked. Locked through SVM, they stay so.
    fn query_pages(&mut self, block: &Block) {
        let (address, site) = (
            block.extent.address,
            asking(block.kind, block.extent.address),
        );
        let Some(answer) = self.ask(block.kind, address) else {
            return;
        };
        let wrong = match (block.locks().is_empty(), answer.known) {
            (true, _)
                if block
                    .extras
                    .as_ref()
                    .is_some_and(|extras| extras.maybe_others) =>
            {
                None
            }
            (true, _) => pointer::vacant(&answer),
            (false, Known::Not) => None,
            (false, Known::Locked) if answer.host_base == address => None,
            (false, Known::Locked) => Some(Discrepancy::new(
                Flaw::WrongBase,
                format!("host base {address:#x}"),
                format!("{:#x}", answer.host_base),
            )),
            (false, other) => Some(Discrepancy::new(
                Flaw::WrongType,
                "locked memory",
                format!("type {other:?}"),
            )),
        };
        wrong
            .into_iter()
            .for_each(|wrong| self.flag(Check::Query, site, wrong));
    }

    /// Checks which GPUs have a block mapped. Where one that should has not, the model follows the
    /// runtime, so that no later check makes that GPU fault.
    pub fn query_gpus(&mut self, block: &mut Block) {
        let checked = self.world.runs(Check::Query) || self.world.runs(Check::Access);
        if !checked || !block.sound || matches!(block.kind, MemoryKind::System | MemoryKind::Shared)
        {
            return;
        }
        let (address, site) = (
            block.extent.address,
            asking(block.kind, block.extent.address),
        );
        let answer = self.aside(site, |hsa| hsa.pointer_info_with_gpus(address));
        let Some(answer) = answer.filter(|answer| answer.known == Known::Allocated) else {
            return;
        };
        let granted = self.gpus_of(block);
        // Fragments of one buffer share their GPUs, and regions map to every GPU that they can.
        let exact = block.kind != MemoryKind::VramFragment
            && block.via == Via::Pool
            && block
                .extras
                .as_ref()
                .is_none_or(|extras| !extras.maybe_others);
        if let Some(wrong) = pointer::gpus(&granted, exact, &answer.gpus) {
            let unit = if block.kind == MemoryKind::Host {
                4096
            } else {
                VRAM_BLOCK_BYTES
            };
            let odd = !block.extent.bytes.is_multiple_of(unit);
            self.flag(Check::Query, site.under(Circumstance::OddSize, odd), wrong);
            let extras = block.extras_mut();
            extras.gpus = Some(
                granted
                    .into_iter()
                    .filter(|gpu| answer.gpus.contains(gpu))
                    .collect(),
            );
            extras.maybe_others = true;
            block.sound = self
                .world
                .gpu_of(block.memory())
                .is_none_or(|owner| answer.gpus.contains(&owner));
        }
    }

    /// Whether the runtime lists `gpus` as having a host buffer mapped, as it was told to.
    pub(super) fn is_mapped_to(&mut self, buffer: Extent, gpus: &[AgentId]) -> bool {
        let site = asking(MemoryKind::Host, buffer.address);
        let answer = self.aside(site, |hsa| hsa.pointer_info_with_gpus(buffer.address));
        let wrong = answer
            .filter(|a| a.known == Known::Allocated)
            .and_then(|a| pointer::gpus(gpus, false, &a.gpus));
        wrong
            .map(|wrong| self.flag(Check::Query, site, wrong))
            .is_none()
    }

    /// Checks that a freed address is unknown. Another thread could be given it meanwhile, so
    /// with threads this waits until they have stopped.
    pub fn query_vacated(&mut self, address: u64, kind: MemoryKind) {
        if !self.world.runs(Check::Query) {
            return;
        }
        if !self.is_alone() {
            if self.vacated.len() < VACATED_KEPT {
                self.vacated.push((address, kind));
            }
            return;
        }
        let Some(answer) = self.ask(kind, address) else {
            return;
        };
        // Since the free, the address may have gone to another block, or to the rest of its page.
        let reused = answer.extent.address != address
            && self.site.is_none_or(|site| site.arguments[0] != address);
        let page = address / 4096 * 4096;
        if !reused
            && lock(&self.world.state.ledger)
                .overlapping(page..address + 1)
                .is_none()
        {
            pointer::vacant(&answer)
                .into_iter()
                .for_each(|wrong| self.flag(Check::Query, asking(kind, address), wrong));
        }
    }

    /// Checks a handle's pool and type.
    pub fn query_handle(&mut self, handle: &Handle) {
        // ROCr reads its table of handles without a lock here. The scenario may race it; a check
        // must not.
        if !self.world.runs(Check::Query) || !self.is_alone() {
            return;
        }
        let imported = handle.backing.state().imported;
        let kind = if imported {
            MemoryKind::Shared
        } else {
            MemoryKind::Vmem
        };
        let site = Site::new(Call::HandleProperties, kind, [handle.value, 0], 0);
        let Some((pool, pinned)) = self.aside(site, |hsa| hsa.handle_properties(handle.value))
        else {
            return;
        };
        let (machine, own) = (self.world.machine, handle.backing.memory);
        // An import may name any pool of the GPU.
        let same_gpu = |pool: usize| machine.memories[pool].owner == machine.memories[own].owner;
        let right = pool.is_some_and(|pool| pool == own || (imported && same_gpu(pool)))
            && handle.pinned.is_none_or(|asked| asked == pinned);
        if !right {
            let expected = format!("pool {own}, pinned: {}", handle.pinned.unwrap_or(pinned));
            let pool = pool.map_or("that no agent lists".to_owned(), |pool| pool.to_string());
            self.flag(
                Check::Query,
                site,
                Discrepancy::new(
                    Flaw::WrongProperties,
                    expected,
                    format!("pool {pool}, pinned: {pinned}"),
                ),
            );
        }
    }

    /// Checks a survey against itself, and against the first.
    pub fn query_attributes(&self, survey: &Survey) {
        let contradictions = attributes::contradictions(&survey.machine, &survey.as_regions);
        for (memory, wrong) in contradictions
            .into_iter()
            .chain(attributes::changes(self.world.machine, &survey.machine))
        {
            let on_gpu = memory.map(|memory| survey.machine.owner(memory).is_gpu());
            let memory = on_gpu.map(|on_gpu| {
                if on_gpu {
                    MemoryKind::Vram
                } else {
                    MemoryKind::Host
                }
            });
            self.flag(
                Check::Query,
                Site {
                    memory,
                    ..Site::bare(Call::PoolInfo)
                },
                wrong,
            );
        }
    }
}
