//! Memory: what may be allocated, how long it lives, and who can reach it.

mod allocation;
mod buffer;
mod cpu_mapping;
mod dmabuf;
mod ipc;
mod kfd_pages;
mod page_table;
mod svm;
mod tables;

pub(super) use allocation::Allocation;
pub(super) use buffer::{BufferId, Buffers};
pub(super) use cpu_mapping::CpuMapping;
pub use cpu_mapping::MapRequest;
pub(super) use kfd_pages::EVENT_PAGE_BYTES;
pub(super) use page_table::{LOWEST_VA, PageTable, Pte};
pub(super) use svm::SvmRange;
