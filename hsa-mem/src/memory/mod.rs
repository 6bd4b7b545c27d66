//! Borrowed views of memory, wherever it is, and the trait of whatever owns some.

#![allow(unsafe_code, reason = "views vouch for raw addresses")]

mod dma;
mod scope;
mod staged;

use std::{ptr, slice};

pub(crate) use dma::{Completion, Spares};
pub use scope::{CopyScope, Transfer, copy_scope};
pub use staged::copy;

use crate::{Agent, Result, agent::GpuSet, error::check_bounds};

/// Where bytes are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Home<'a> {
    /// In system memory, which the CPU reaches at this address.
    Host(usize),
    /// In this agent's memory. The CPU never touches it: with a small BAR that would crash, and
    /// with a large one it is very slow.
    Device(Agent<'a>),
}

/// A description of some bytes, which by itself gives no right to them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'a> {
    /// The address for `gpus`.
    pub(crate) address: usize,
    pub(crate) size_bytes: usize,
    pub(crate) home: Home<'a>,
    /// The GPUs that have the bytes mapped.
    pub(crate) gpus: GpuSet,
}

impl Span<'_> {
    /// Host memory that no GPU is known to have mapped.
    pub(crate) fn plain(address: usize, size_bytes: usize) -> Self {
        Self {
            address,
            size_bytes,
            home: Home::Host(address),
            gpus: GpuSet::NONE,
        }
    }

    pub(crate) fn part(self, offset: usize, size_bytes: usize) -> Result<Self> {
        check_bounds(offset, size_bytes, self.size_bytes)?;
        let home = match self.home {
            Home::Host(address) => Home::Host(address + offset),
            device => device,
        };
        Ok(Self {
            address: self.address + offset,
            size_bytes,
            home,
            ..self
        })
    }

    fn host_pointer(self) -> Option<*mut u8> {
        match self.home {
            Home::Host(address) => Some(ptr::with_exposed_provenance_mut(address)),
            Home::Device(_) => None,
        }
    }
}

/// Bytes to read, on the host or on a GPU: the counterpart of `&[u8]`.
///
/// The memory cannot be freed while a slice of it is in use:
///
/// ```compile_fail,E0505
/// # use hsa_mem::Memory;
/// # let runtime = hsa_mem::Runtime::new()?;
/// let block = runtime.gpu()?.default_pool()?.allocate(4096)?;
/// let slice = block.slice();
/// block.free()?;
/// slice.part(0, 8)?;
/// # Ok::<(), hsa_mem::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a>(Span<'a>);

/// Bytes to write, on the host or on a GPU: the counterpart of `&mut [u8]`.
#[derive(Debug)]
pub struct SliceMut<'a>(Span<'a>);

impl<'a> Slice<'a> {
    /// # Safety
    /// The span must stay true for `'a`, and if it is on the host, nothing may write to it.
    pub(crate) unsafe fn new(span: Span<'a>) -> Self {
        Self(span)
    }

    /// `size_bytes` of it, from `offset`.
    pub fn part(self, offset: usize, size_bytes: usize) -> Result<Self> {
        self.0.part(offset, size_bytes).map(Self)
    }

    /// The bytes themselves, if they are in system memory.
    pub fn bytes(self) -> Option<&'a [u8]> {
        let start = self.0.host_pointer()?;
        // SAFETY: a slice's host bytes are readable and unchanging for `'a`.
        Some(unsafe { slice::from_raw_parts(start, self.0.size_bytes) })
    }
}

impl<'a> SliceMut<'a> {
    /// # Safety
    /// The span must stay true for `'a`, and if it is on the host, nothing else may use it.
    pub(crate) unsafe fn new(span: Span<'a>) -> Self {
        Self(span)
    }

    /// `size_bytes` of it, from `offset`.
    pub fn part(self, offset: usize, size_bytes: usize) -> Result<Self> {
        self.0.part(offset, size_bytes).map(Self)
    }

    /// The bytes before `offset`, and the rest.
    pub fn split_at(self, offset: usize) -> Result<(Self, Self)> {
        let head = self.0.part(0, offset)?;
        let tail = self.0.part(offset, self.0.size_bytes - offset)?;
        Ok((Self(head), Self(tail)))
    }

    /// The bytes themselves, if they are in system memory.
    pub fn bytes_mut(self) -> Option<&'a mut [u8]> {
        let start = self.0.host_pointer()?;
        // SAFETY: `self` had these host bytes to itself for `'a`, and is consumed.
        Some(unsafe { slice::from_raw_parts_mut(start, self.0.size_bytes) })
    }
}

impl<'a> From<&'a [u8]> for Slice<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Span::plain(bytes.as_ptr().expose_provenance(), bytes.len()))
    }
}

impl<'a> From<&'a mut [u8]> for SliceMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Span::plain(
            bytes.as_mut_ptr().expose_provenance(),
            bytes.len(),
        ))
    }
}

/// Anything that holds bytes, on the host or on a GPU.
///
/// The provided methods work on every kind of memory, whoever has access to it: see [`copy`].
pub trait Memory {
    /// All of it, to read.
    fn slice(&self) -> Slice<'_>;

    /// All of it, to write.
    fn slice_mut(&mut self) -> SliceMut<'_>;

    /// Its address, for a GPU that has access.
    fn address(&self) -> usize {
        self.slice().0.address
    }

    /// Its size.
    fn size_bytes(&self) -> usize {
        self.slice().0.size_bytes
    }

    /// Fills `bytes` from `offset` on.
    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.slice().part(offset, bytes.len())?;
        copy(bytes.into(), from)
    }

    /// Stores `bytes` from `offset` on.
    fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        copy(self.slice_mut().part(offset, bytes.len())?, bytes.into())
    }

    /// Reads all of it.
    fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size_bytes()];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Repeats the four bytes of `word` over all of it, cutting the last repeat short if need be.
    ///
    /// This does not call `hsa_amd_memory_fill`, which writes the wrong value to unshared host
    /// memory and refuses vmem.
    fn fill(&mut self, word: u32) -> Result<()> {
        staged::fill(self.slice_mut(), word)
    }
}

impl Memory for SliceMut<'_> {
    fn slice(&self) -> Slice<'_> {
        Slice(self.0)
    }

    fn slice_mut(&mut self) -> SliceMut<'_> {
        SliceMut(self.0)
    }
}
