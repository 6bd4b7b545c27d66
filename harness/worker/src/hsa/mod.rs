//! The runtime under test, with agents and memories named by index.
//!
//! These methods are safe to the worker's own data. The handles come from the latest survey, which
//! only the main thread renews, and every address is one that the runtime or `cpu::map_pages`
//! gave, where no Rust value lives. What the runtime then does is the subject of the test, and the
//! reason that a worker is a process of its own.

#![allow(unsafe_code, reason = "this is where a worker calls the runtime")]

mod callbacks;
mod misuse;
mod survey;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hsa_mem::raw::{self, Api, attr};
use hsa_mem::{Condition, GlobalFlags, MemoryType, PointerType};
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_model::object::Extent;
use hsa_stress_model::pointer::{Answer, Known};
use hsa_stress_scenario::{Permission, Status};

pub use self::callbacks::{fault_address, take_notices};
pub use self::misuse::Props;
pub use self::survey::Survey;

/// A call's result, or the status with which it failed.
pub type Reply<T = ()> = Result<T, Status>;

/// A live signal.
#[derive(Debug, Clone, Copy)]
pub struct Signal(raw::Signal);

/// One side of a copy.
#[derive(Debug, Clone, Copy)]
pub struct End {
    pub address: u64,
    pub agent: AgentId,
}

pub struct Hsa {
    api: Api,
    agents: Vec<AtomicU64>,
    memories: Vec<AtomicU64>,
}

/// A function that the release lacks is never planned, so it can pass as a plain error.
#[inline]
fn reply<T>(result: hsa_mem::Result<T>) -> Reply<T> {
    result.map_err(|error| {
        error
            .status()
            .map_or(Status::ERROR, |status| Status(status.0))
    })
}

const PERMISSIONS: [(Permission, hsa_mem::Permission); 4] = [
    (Permission::None, hsa_mem::Permission::NONE),
    (Permission::ReadOnly, hsa_mem::Permission::READ_ONLY),
    (Permission::WriteOnly, hsa_mem::Permission::WRITE_ONLY),
    (Permission::ReadWrite, hsa_mem::Permission::READ_WRITE),
];

/// Declares methods that are one call of the raw layer each.
macro_rules! calls {
    ($(fn $name:ident($this:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? = $call:expr;)*) => {$(
        #[inline]
        pub fn $name(&$this $(, $argument: $type)*) -> Reply<$($result)?> {
            // SAFETY: the handles are current, and no address is Rust's; see the module's header.
            reply(unsafe { $call })
        }
    )*};
}

fn wide(address: usize) -> u64 {
    address as u64
}

impl Hsa {
    pub fn load(library: &Path) -> hsa_mem::Result<Self> {
        // SAFETY: the user chose this library as the runtime to test.
        let api = unsafe { Api::load(library) }?;
        Ok(Self {
            api,
            agents: Vec::new(),
            memories: Vec::new(),
        })
    }

    pub fn init(&self) -> Reply {
        reply(self.api.init())
    }

    /// The runtime's own words for a status.
    pub fn describe(&self, status: Status) -> String {
        self.api
            .status_string(hsa_mem::Status(status.0))
            .unwrap_or_else(|| status.to_string())
    }

    /// Another survey, whose failure is a finding and not the end.
    pub fn survey_again(&self) -> Reply<Survey> {
        reply(self.survey())
    }

    /// Takes on the handles of the first survey.
    pub fn adopt(&mut self, survey: &Survey) {
        self.agents = survey.agents.iter().map(|agent| agent.0.into()).collect();
        self.memories = survey
            .memories
            .iter()
            .map(|&handle| handle.into())
            .collect();
    }

    /// Takes on the handles of a survey of the same shape, after a restart.
    pub fn renew(&self, survey: &Survey) {
        self.agents
            .iter()
            .zip(&survey.agents)
            .for_each(|(own, new)| own.store(new.0, Relaxed));
        self.memories
            .iter()
            .zip(&survey.memories)
            .for_each(|(own, &new)| own.store(new, Relaxed));
    }

    #[inline]
    fn agent(&self, id: AgentId) -> raw::Agent {
        raw::Agent(self.agents[id].load(Relaxed))
    }

    fn agents(&self, ids: &[AgentId]) -> Vec<raw::Agent> {
        ids.iter().map(|&id| self.agent(id)).collect()
    }

    fn agent_id(&self, agent: raw::Agent) -> Option<AgentId> {
        self.agents
            .iter()
            .position(|own| own.load(Relaxed) == agent.0)
    }

    #[inline]
    fn pool(&self, id: MemoryId) -> raw::Pool {
        raw::Pool(self.memories[id].load(Relaxed))
    }

    calls! {
        fn shut_down(self) = self.api.shut_down();
        fn free_bytes(self, gpu: AgentId) -> u64 = self.api.agent_info(self.agent(gpu), attr::agent::MEMORY_AVAIL);
        fn pci_address(self, gpu: AgentId) -> hsa_mem::PciAddress = self.api.pci_address(self.agent(gpu));
        fn gpus_reach_any_page(self) -> bool = self.api.system_info(attr::system::SVM_ACCESSIBLE_BY_DEFAULT);
        fn ticks_per_second(self) -> u64 = self.api.system_info(attr::system::TIMESTAMP_FREQUENCY);

        fn region_allocate(self, memory: MemoryId, bytes: u64) -> u64 =
            self.api.memory_allocate(raw::Region(self.pool(memory).0), bytes as usize).map(wide);
        fn region_free(self, address: u64) = self.api.memory_free(address as usize);
        fn pool_allocate(self, memory: MemoryId, bytes: u64, flags: u32) -> u64 =
            self.api.pool_allocate(self.pool(memory), bytes as usize, flags).map(wide);
        fn pool_free(self, address: u64) = self.api.pool_free(address as usize);
        fn allow_access(self, agents: &[AgentId], address: u64) =
            self.api.allow_access(&self.agents(agents), address as usize);
        fn set_userdata(self, address: u64, data: u64) = self.api.set_user_data(address as usize, data as usize);

        fn lock(self, host: Extent, agents: &[AgentId]) -> u64 =
            self.api.lock(host.address as usize, host.bytes as usize, &self.agents(agents)).map(wide);
        fn lock_to_pool(self, host: Extent, agents: &[AgentId], pool: MemoryId) -> u64 = self
            .api
            .lock_to_pool(host.address as usize, host.bytes as usize, &self.agents(agents), self.pool(pool), 0)
            .map(wide);
        fn unlock(self, address: u64) = self.api.unlock(address as usize);
        fn register(self, host: Extent) = self.api.register(host.address as usize, host.bytes as usize);
        fn deregister(self, host: Extent) = self.api.deregister(host.address as usize, host.bytes as usize);
        fn assign(self, address: u64, agent: AgentId) =
            self.api.assign_agent(address as usize, self.agent(agent), hsa_mem::Permission::READ_WRITE);

        fn fill(self, address: u64, value: u32, words: u64) = self.api.fill(address as usize, value, words as usize);
        fn copy(self, to: u64, from: u64, bytes: u64) = self.api.copy(to as usize, from as usize, bytes as usize);
        fn async_copy(self, to: End, from: End, bytes: u64, done: Signal) = self.api.async_copy(
            to.address as usize,
            self.agent(to.agent),
            from.address as usize,
            self.agent(from.agent),
            bytes as usize,
            &[],
            done.0,
        );
        fn signal_create(self) -> Signal = self.api.signal_create(1).map(Signal);
        fn signal_destroy(self, signal: Signal) = self.api.signal_destroy(signal.0);
        fn signal_reset(self, signal: Signal) = self.api.signal_store(signal.0, 1);
        fn signal_wait(self, signal: Signal, ticks: u64) -> i64 =
            self.api.signal_wait(signal.0, Condition::LESS, 1, ticks);

        fn reserve(self, bytes: u64, flags: u32) -> u64 =
            self.api.vmem_address_reserve(bytes as usize, 0, flags.into()).map(wide);
        fn reserve_aligned(self, bytes: u64, alignment: u64, flags: u32) -> u64 =
            self.api.vmem_address_reserve_align(bytes as usize, 0, alignment as usize, flags.into()).map(wide);
        fn unreserve(self, range: Extent) = self.api.vmem_address_free(range.address as usize, range.bytes as usize);
        fn create(self, pool: MemoryId, bytes: u64, pinned: bool, flags: u32) -> u64 = {
            let kind = if pinned { MemoryType::PINNED } else { MemoryType::NONE };
            self.api.vmem_handle_create(self.pool(pool), bytes as usize, kind, flags.into()).map(|handle| handle.0)
        };
        fn release(self, handle: u64) = self.api.vmem_handle_release(raw::VmemHandle(handle));
        fn map(self, range: Extent, handle: u64) =
            self.api.vmem_map(range.address as usize, range.bytes as usize, 0, raw::VmemHandle(handle), 0);
        fn unmap(self, range: Extent) = self.api.vmem_unmap(range.address as usize, range.bytes as usize);
        fn set_access(self, range: Extent, access: &[(AgentId, Permission)]) = {
            let access = access.iter().map(|&(id, permission)| (self.agent(id), PERMISSIONS[permission as usize].1));
            self.api.vmem_set_access(range.address as usize, range.bytes as usize, &access.collect::<Vec<_>>())
        };
        fn get_access(self, address: u64, gpu: AgentId) -> Option<Permission> = self
            .api
            .vmem_get_access(address as usize, self.agent(gpu))
            .map(|given| PERMISSIONS.iter().find(|pair| pair.1 == given).map(|pair| pair.0));
        fn retain(self, address: u64) -> u64 = self.api.vmem_retain(address as usize).map(|handle| handle.0);
        fn handle_properties(self, handle: u64) -> (Option<MemoryId>, bool) =
            self.api.vmem_properties(raw::VmemHandle(handle)).map(|(pool, kind)| {
                ((0..self.memories.len()).find(|&id| self.pool(id) == pool), kind == MemoryType::PINNED)
            });

        fn export_handle(self, handle: u64) -> i32 = self.api.vmem_export(raw::VmemHandle(handle), 0);
        fn import_handle(self, fd: i32) -> u64 = self.api.vmem_import(fd).map(|handle| handle.0);
        fn export_dmabuf(self, block: Extent) -> (i32, u64) =
            self.api.export_dmabuf(block.address as usize, block.bytes as usize);
        fn export_dmabuf_v2(self, block: Extent, flags: u32) -> (i32, u64) = {
            let flags = hsa_mem::DmabufFlags::from_bits_retain(flags.into());
            self.api.export_dmabuf_v2(block.address as usize, block.bytes as usize, flags)
        };
        fn close_dmabuf(self, fd: i32) = self.api.close_dmabuf(fd);
        fn interop_map(self, gpu: AgentId, fd: i32) -> Extent = self
            .api
            .interop_map(&[self.agent(gpu)], fd, 0)
            .map(|buffer| Extent { address: wide(buffer.address), bytes: wide(buffer.size_bytes) });
        fn interop_unmap(self, address: u64) = self.api.interop_unmap(address as usize);
        fn ipc_create(self, block: Extent) -> raw::IpcHandle =
            self.api.ipc_create(block.address as usize, block.bytes as usize);
        fn ipc_attach(self, handle: raw::IpcHandle, bytes: u64, gpu: AgentId) -> u64 =
            self.api.ipc_attach(handle, bytes as usize, &[self.agent(gpu)]).map(wide);
        fn ipc_detach(self, address: u64) = self.api.ipc_detach(address as usize);

        fn svm_set(self, range: Extent, attributes: &[raw::SvmAttribute]) =
            self.api.svm_attributes_set(range.address as usize, range.bytes as usize, attributes);
        fn svm_get(self, range: Extent, attributes: &mut [raw::SvmAttribute]) =
            self.api.svm_attributes_get(range.address as usize, range.bytes as usize, attributes);
        fn svm_prefetch(self, range: Extent, agent: AgentId, done: Signal) =
            self.api.svm_prefetch_async(range.address as usize, range.bytes as usize, self.agent(agent), &[], done.0);

        fn pointer_info(self, address: u64) -> Answer =
            self.api.pointer_info(address as usize).map(|info| self.answer(info, &[]));
        fn pointer_info_with_gpus(self, address: u64) -> Answer =
            self.api.pointer_info_with_agents(address as usize).map(|(info, gpus)| self.answer(info, &gpus));
    }

    /// An agent as the value of an SVM attribute.
    pub fn agent_value(&self, id: AgentId) -> u64 {
        self.agent(id).0
    }

    fn answer(&self, info: raw::PointerInfo, gpus: &[raw::Agent]) -> Answer {
        Answer {
            known: match info.pointer_type {
                PointerType::UNKNOWN => Known::Not,
                PointerType::HSA => Known::Allocated,
                PointerType::LOCKED => Known::Locked,
                PointerType::RESERVED_ADDR => Known::Reserved,
                PointerType::HSA_VMEM => Known::Mapped,
                _ => Known::Otherwise,
            },
            extent: Extent {
                address: wide(info.agent_base),
                bytes: wide(info.size_bytes),
            },
            host_base: wide(info.host_base),
            userdata: wide(info.user_data),
            owner: self.agent_id(info.owner),
            coarse: info.global_flags.contains(GlobalFlags::COARSE),
            registered: info.registered,
            gpus: gpus.iter().filter_map(|&gpu| self.agent_id(gpu)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scenarios_know_each_status_as_the_headers_do() {
        let row = |status: &hsa_mem::Status| {
            let (short, c_name) = (status.short_name().unwrap(), status.name().unwrap());
            (Status(status.0), short, c_name)
        };
        assert_eq!(
            Status::NAMED,
            Vec::from_iter(hsa_mem::Status::ALL.iter().map(row))
        );
    }
}
