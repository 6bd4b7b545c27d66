//! Allocating under a budget.

#![allow(unsafe_code, reason = "registers a deallocation callback")]

use std::sync::{Arc, atomic::Ordering};

use super::Budget;
use crate::{Agent, Allocation, Memory, Pool, Result, Runtime, lock, managed::Managed};

impl Budget {
    /// Whether the budget applies to an agent's pools: always for a CPU, and for a GPU whose
    /// memory is host RAM. A GPU that sysfs does not describe is taken to be one.
    pub fn governs(&self, agent: Agent<'_>) -> bool {
        agent.memory_is_host_ram().unwrap_or(true)
    }

    /// [`Pool::allocate`], unless the budget governs the pool and the request does not fit.
    pub fn allocate<'rt>(&self, pool: Pool<'rt>, size_bytes: usize) -> Result<Allocation<'rt>> {
        if !self.governs(pool.owner()) {
            return pool.allocate(size_bytes);
        }
        let bytes = size_bytes as u64;
        let _admission = lock(&self.admission);
        self.check(bytes)?;
        let allocation = pool.allocate(size_bytes)?;
        if !pool.owner().is_cpu() {
            let held = Arc::clone(&self.gtt_bytes);
            let credit = move |_| _ = held.fetch_sub(bytes, Ordering::Relaxed);
            // SAFETY: the callback only changes a counter.
            unsafe { allocation.on_free(credit) }?;
            self.gtt_bytes.fetch_add(bytes, Ordering::Relaxed);
        }
        Ok(allocation)
    }

    /// [`Managed::new`], if the request fits. Every page is touched, so that the next request
    /// finds it gone.
    pub fn allocate_managed<'rt>(
        &self,
        runtime: &'rt Runtime,
        size_bytes: usize,
    ) -> Result<Managed<'rt>> {
        let _admission = lock(&self.admission);
        self.check(size_bytes as u64)?;
        let mut managed = Managed::new(runtime, size_bytes)?;
        managed.fill(0)?;
        Ok(managed)
    }

    /// An agent's free memory, capped by what is usable on the host if the budget governs it.
    pub fn free_bytes(&self, agent: Agent<'_>) -> Result<u64> {
        let own = match agent.is_cpu() {
            true => u64::MAX,
            false => agent.free_bytes()?,
        };
        Ok(match self.governs(agent) {
            true => own.min(self.host()?.usable_bytes()),
            false => own,
        })
    }
}

/// Allocates under a budget, if there is one.
pub(crate) fn allocate<'rt>(
    budget: Option<&Budget>,
    pool: Pool<'rt>,
    size_bytes: usize,
) -> Result<Allocation<'rt>> {
    match budget {
        Some(budget) => budget.allocate(pool, size_bytes),
        None => pool.allocate(size_bytes),
    }
}
