//! The runtime under test, with agents and memories named by index.
//!
//! The calls of steps go through [`Hsa::invoke`]. The other methods are for probes.
//!
//! These methods are safe to the worker's own data. The handles come from the latest survey, which
//! only the main thread renews, and every address is one that the runtime or `cpu::map_pages`
//! gave, where no Rust value lives. What the runtime then does is the subject of the test, and the
//! reason that a worker is a process of its own.

#![allow(unsafe_code, reason = "this is where a worker calls the runtime")]

mod callbacks;
mod invoke;
mod library;
mod survey;

use std::path::PathBuf;
use std::sync::RwLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use hsa_mem::raw::{self, Api, attr};
use hsa_mem::{Condition, GlobalFlags, MemoryType};
use hsa_stress_model::action::Value;
use hsa_stress_model::machine::{AgentId, MemoryId};
use hsa_stress_model::object::Extent;
use hsa_stress_model::pointer::{Answer, PointerType};
use hsa_stress_scenario::{Permission, Status};

pub use self::callbacks::{fault_address, take_notices};
pub use self::invoke::Arguments;
pub use self::survey::Survey;

/// A call's result, or the status with which it failed.
pub type Reply<T = ()> = Result<T, Status>;

/// A live signal.
#[derive(Debug, Clone, Copy)]
pub struct Signal(pub raw::Signal);

impl Signal {
    /// The signal that a call of the model's has made.
    pub fn made(handle: u64) -> Self {
        Self(raw::Signal(handle))
    }
}

/// One side of a copy.
#[derive(Debug, Clone, Copy)]
pub struct End {
    pub address: u64,
    pub agent: AgentId,
}

pub struct Hsa {
    path: PathBuf,
    /// There is none only while the main thread loads the library again.
    api: RwLock<Option<Api>>,
    functions: Vec<AtomicPtr<()>>,
    agents: Vec<AtomicU64>,
    memories: Vec<AtomicU64>,
}

#[inline]
fn reply<T>(result: hsa_mem::Result<T>) -> Reply<T> {
    result.map_err(|error| {
        error
            .status()
            .map_or(Status::ERROR, |status| Status(status.0))
    })
}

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
    pub fn init(&self) -> Reply {
        reply(self.api().init())
    }

    /// The runtime's own words for a status.
    pub fn describe(&self, status: Status) -> String {
        self.api()
            .status_string(hsa_mem::Status(status.0))
            .unwrap_or_else(|| status.to_string())
    }

    /// Takes on the handles of the first survey.
    pub fn adopt(&mut self, survey: &Survey) {
        self.agents
            .resize_with(survey.agents.len(), AtomicU64::default);
        self.memories
            .resize_with(survey.memories.len(), AtomicU64::default);
        self.renew(survey);
    }

    /// Takes on the handles of a survey of the same shape, after a restart.
    pub fn renew(&self, survey: &Survey) {
        for (own, new) in self.agents.iter().zip(&survey.agents) {
            own.store(new.0, Relaxed);
        }
        for (own, &new) in self.memories.iter().zip(&survey.memories) {
            own.store(new, Relaxed);
        }
    }

    #[inline]
    fn agent(&self, id: AgentId) -> raw::Agent {
        raw::Agent(self.agents[id].load(Relaxed))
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
        fn free_bytes(self, gpu: AgentId) -> u64 = self.api().agent_info(self.agent(gpu), attr::agent::MEMORY_AVAIL);
        fn pci_address(self, gpu: AgentId) -> hsa_mem::PciAddress = self.api().pci_address(self.agent(gpu));
        fn gpus_reach_any_page(self) -> bool = self.api().system_info(attr::system::SVM_ACCESSIBLE_BY_DEFAULT);
        fn ticks_per_second(self) -> u64 = self.api().system_info(attr::system::TIMESTAMP_FREQUENCY);

        fn async_copy(self, to: End, from: End, bytes: u64, done: Signal) = self.api().async_copy(
            to.address as usize,
            self.agent(to.agent),
            from.address as usize,
            self.agent(from.agent),
            bytes as usize,
            &[],
            done.0,
        );
        fn signal_create(self) -> Signal = self.api().signal_create(1).map(Signal);
        fn signal_destroy(self, signal: Signal) = self.api().signal_destroy(signal.0);
        fn signal_reset(self, signal: Signal) = self.api().signal_store(signal.0, 1);
        fn signal_lower(self, signal: Signal) = self.api().signal_store(signal.0, 0);
        fn signal_wait(self, signal: Signal, ticks: u64) -> i64 =
            self.api().signal_wait(signal.0, Condition::LESS, 1, ticks);

        fn get_access(self, address: u64, gpu: AgentId) -> Option<Permission> = self
            .api()
            .vmem_get_access(address as usize, self.agent(gpu))
            .map(|given| Permission::ALL.get(given.0 as usize).copied());
        fn handle_properties(self, handle: u64) -> (Option<MemoryId>, bool) =
            self.api().vmem_properties(raw::VmemHandle(handle)).map(|(pool, kind)| {
                ((0..self.memories.len()).find(|&id| self.pool(id) == pool), kind == MemoryType::PINNED)
            });

        fn svm_get(self, range: Extent, attributes: &mut [raw::SvmAttribute]) =
            self.api().svm_attributes_get(range.address as usize, range.bytes as usize, attributes);
        fn pointer_info(self, address: u64) -> Answer =
            self.api().pointer_info(address as usize).map(|info| self.answer(info, &[]));
        fn pointer_info_with_gpus(self, address: u64) -> Answer =
            self.api().pointer_info_with_agents(address as usize).map(|(info, gpus)| self.answer(info, &gpus));
    }

    /// An SVM attribute and its value, as the runtime takes them.
    pub fn svm_words(&self, pair: [Value; 2]) -> [u64; 2] {
        pair.map(|value| match value {
            Value::Agent(agent) => self.agent(agent).0,
            Value::Literal(_, word) | Value::Number(word) => word,
            other => unreachable!("an SVM attribute has no {other:?}"),
        })
    }

    /// Another survey, whose failure is a finding and not the end.
    pub fn survey_again(&self) -> Reply<Survey> {
        reply(self.survey())
    }

    fn answer(&self, info: raw::PointerInfo, gpus: &[raw::Agent]) -> Answer {
        Answer {
            pointer_type: match info.pointer_type {
                hsa_mem::PointerType::UNKNOWN => PointerType::Unknown,
                hsa_mem::PointerType::HSA => PointerType::Allocated,
                hsa_mem::PointerType::LOCKED => PointerType::Locked,
                hsa_mem::PointerType::RESERVED_ADDR => PointerType::Reserved,
                hsa_mem::PointerType::HSA_VMEM => PointerType::Mapped,
                hsa_mem::PointerType::GRAPHICS => PointerType::Graphics,
                hsa_mem::PointerType::IPC => PointerType::Ipc,
                _ => PointerType::Otherwise,
            },
            extent: Extent::new(wide(info.agent_base), wide(info.size_bytes)),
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
