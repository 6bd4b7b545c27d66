//! Memory: what may be allocated, how long it lives, and who can reach it.

mod allocation;
mod budget;
mod buffer;
mod cpu_mapping;
mod dmabuf;
mod neighbour;
mod page_table;
mod returning;
mod svm;
mod tables;
mod usage;

pub(super) use allocation::Allocation;
pub(super) use budget::{Budgets, Charge};
pub(super) use buffer::{BufferId, Buffers, EVENT_PAGE_BYTES, EVENT_PAGE_OFFSET, doorbell_offset};
pub(super) use cpu_mapping::CpuMapping;
pub use cpu_mapping::MapRequest;
pub(super) use page_table::{LOWEST_VA, PageTable, Pte};
pub(super) use svm::SvmRange;
