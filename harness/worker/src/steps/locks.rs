//! Host memory for GPUs: `lock`, `unlock`, `svm-set` and `prefetch`.

use hsa_mem::raw::SvmAttribute;
use hsa_stress_model::Discrepancy;
use hsa_stress_model::allowance::Cost;
use hsa_stress_model::object::{Block, Extent};
use hsa_stress_model::plan::{Context, Planned};
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_scenario::op::SvmSet;
use hsa_stress_scenario::{AgentKind, Call, Check, Status};
use hsa_sys as sys;

use crate::Flow;
use crate::runner::{Runner, Site};

/// The header asks for ordinary pages. libhsakmt took a pool's block too until 6.2.4, and has
/// refused it on purpose since.
const LOCK_OF_POOL_MEMORY: &[Status] = &[Status::SUCCESS, Status::ERROR];

/// What a lock may cost: it splits the mapping, and gets an address range for the GPUs to use.
fn lock_cost(block: &Block) -> Cost {
    Cost::addresses(block.extent.bytes).plus(Cost::SPLIT)
}

fn attribute(attribute: sys::hsa_amd_svm_attribute_t, value: u64) -> SvmAttribute {
    SvmAttribute {
        attribute: attribute.0.into(),
        value,
    }
}

/// The whole pages of a block, which is what the SVM calls act on.
fn pages(block: &Block) -> Extent {
    Extent {
        bytes: block.extent.bytes.next_multiple_of(4096),
        ..block.extent
    }
}

impl Runner<'_> {
    pub(super) fn lock(&mut self, step: &Planned, block: &mut Block) -> Flow {
        let (world, extent, agents) = (self.world, block.extent, &step.agents);
        if world.gpu_of(block.memory()).is_some() {
            return Err(self.invalid("only host memory can be locked"));
        }
        let site = |call| Site::on(call, block.kind, extent);
        let context = match (block.kind, step.context.expect) {
            (MemoryKind::Host, None) => step.context.expecting(LOCK_OF_POOL_MEMORY),
            _ => step.context,
        };
        let locked = match step.place {
            None => self.call_making(&context, site(Call::Lock), |hsa| hsa.lock(extent, agents)),
            Some(pool) => self.call_making(&context, site(Call::LockToPool), |hsa| {
                hsa.lock_to_pool(extent, agents, pool.memory)
            }),
        };
        if let Ok(address) = locked {
            let gpus = match agents.is_empty() {
                true => world.machine.agents_of(AgentKind::Gpu).collect(),
                false => self.only_gpus(agents),
            };
            world.account(|allowance| allowance.charge(lock_cost(block)));
            self.forget_gpus(block);
            block.extras_mut().locks.push((address, gpus));
        }
        Ok(())
    }

    /// Locking and unlocking pool memory both remap it, so only the latest lock's GPUs are certain.
    /// Locks of ordinary pages nest.
    fn forget_gpus(&self, block: &mut Block) {
        let from_pool = block.kind == MemoryKind::Host;
        let extras = block.extras_mut();
        if from_pool {
            extras.locks.iter_mut().for_each(|(_, gpus)| gpus.clear());
            extras.gpus = Some(Vec::new());
            extras.maybe_others = true;
        }
    }

    pub(super) fn unlock(&mut self, context: &Context, block: &mut Block) {
        let held = block.extras_mut().locks.pop().is_some();
        if held || self.world.scenario.allow_undefined == Some(true) {
            let (site, address) = (
                Site::on(Call::Unlock, block.kind, block.extent),
                block.extent.address,
            );
            let unlocked = self.call(context, site, |hsa| hsa.unlock(address)).is_ok();
            self.forget_gpus(block);
            if held && unlocked {
                self.world
                    .account(|allowance| allowance.refund(lock_cost(block)));
            }
        }
    }

    pub(super) fn svm_set(&mut self, step: &Planned, keys: &SvmSet, block: &mut Block) {
        let hsa = &self.world.hsa;
        let (listed, preferred) = step
            .agents
            .split_at(step.agents.len() - usize::from(keys.preferred.is_some()));
        let gpus = self.only_gpus(listed);
        let access = gpus.iter().map(|&gpu| {
            attribute(
                sys::HSA_AMD_SVM_ATTRIB_AGENT_ACCESSIBLE,
                hsa.agent_value(gpu),
            )
        });
        let place = preferred.iter().map(|&id| {
            attribute(
                sys::HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION,
                hsa.agent_value(id),
            )
        });
        let reading = keys
            .read_mostly
            .map(|mostly| attribute(sys::HSA_AMD_SVM_ATTRIB_READ_MOSTLY, mostly.into()));
        let wanted: Vec<SvmAttribute> = access.chain(place).chain(reading).collect();
        let range = pages(block);
        self.world.state.first_use.set(true);
        if self
            .call(
                &step.context,
                Site::on(Call::SvmSet, block.kind, range),
                |hsa| hsa.svm_set(range, &wanted),
            )
            .is_ok()
        {
            let as_wanted = self.check_svm(range, &wanted, gpus.len());
            block
                .extras_mut()
                .gpus
                .get_or_insert_default()
                .extend(gpus.into_iter().filter(|_| as_wanted));
        }
    }

    /// Reads attributes back. The first `grants` of them give a GPU access.
    fn check_svm(&mut self, range: Extent, wanted: &[SvmAttribute], grants: usize) -> bool {
        let question = |(index, wanted): (usize, &SvmAttribute)| match index < grants {
            true => attribute(sys::HSA_AMD_SVM_ATTRIB_ACCESS_QUERY, wanted.value),
            false => SvmAttribute {
                value: u64::MAX,
                ..*wanted
            },
        };
        let mut answers: Vec<SvmAttribute> = wanted.iter().enumerate().map(question).collect();
        let site = Site::on(Call::SvmGet, MemoryKind::System, range);
        if wanted.is_empty()
            || self
                .aside(site, |hsa| hsa.svm_get(range, &mut answers))
                .is_none()
        {
            return false;
        }
        // Any value but 0 is true.
        let reading = u64::from(sys::HSA_AMD_SVM_ATTRIB_READ_MOSTLY.0);
        answers
            .iter_mut()
            .filter(|a| a.attribute == reading)
            .for_each(|a| a.value = a.value.min(1));
        let [expected, actual] = [wanted, &answers].map(|all| {
            all.iter()
                .map(|a| (a.attribute, a.value))
                .collect::<Vec<_>>()
        });
        if expected != actual {
            let [expected, actual] =
                [&expected, &actual].map(|pairs| format!("attributes and values {pairs:x?}"));
            self.flag(
                Check::Query,
                site,
                Discrepancy::new(Flaw::WrongProperties, expected, actual),
            );
        }
        expected == actual
    }

    pub(super) fn prefetch(&mut self, step: &Planned, block: &mut Block) -> Flow {
        let (agent, range) = (self.named_agent(step)?, pages(block));
        let Some(signal) = self.channel.spare_signal() else {
            return Ok(());
        };
        let site = Site::on(Call::SvmPrefetch, block.kind, range);
        self.world.state.first_use.set(true);
        if self.world.machine.agents[agent].is_gpu() {
            // The driver frees the VRAM that pages moved to in its own time, so this is for good.
            self.world
                .account(|allowance| allowance.charge(Cost::buffer(Some(agent), range.bytes)));
        }
        let start = |hsa: &crate::hsa::Hsa| {
            hsa.signal_reset(signal)
                .and_then(|()| hsa.svm_prefetch(range, agent, signal))
        };
        if self.call(&step.context, site, start).is_ok() {
            self.await_signal(site, signal);
        }
        Ok(())
    }
}
