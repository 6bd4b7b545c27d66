//! Copies and fills that have ended when they return.

use std::ptr;

use super::{
    Home, Slice, SliceMut, Span,
    dma::{self, Staging},
};
use crate::{Error, Result};

/// Copies between any two slices of the same size.
///
/// The CPU copies within system memory. Otherwise a GPU's copy engine does, directly if that GPU
/// has access to both sides and through a staging buffer if not, so no access need be granted.
/// It does not call `hsa_memory_copy`, which crashes on vmem and on unshared host pool memory.
pub fn copy(to: SliceMut<'_>, from: Slice<'_>) -> Result<()> {
    check_sizes(&to, from)?;
    let (to, from) = (to.0, from.0);
    let gpu = match (to.home, from.home) {
        (Home::Device(gpu), _) | (_, Home::Device(gpu))
            if to.size_bytes > 0 && dma::engine(to, from).is_none() =>
        {
            gpu
        }
        // SAFETY: the spans are those of slices that are borrowed for this call.
        _ => return unsafe { copy_directly(to, from) },
    };
    let staging = Staging::take(gpu.runtime())?;
    for (offset, size_bytes) in pieces(to.size_bytes) {
        let stage = staging.span.part(0, size_bytes)?;
        // SAFETY: the slices are borrowed for this call, and the staging buffer is its own.
        unsafe {
            copy_directly(stage, from.part(offset, size_bytes)?)?;
            copy_directly(to.part(offset, size_bytes)?, stage)?;
        }
    }
    Ok(())
}

pub(super) fn fill(to: SliceMut<'_>, word: u32) -> Result<()> {
    let Home::Device(gpu) = to.0.home else {
        let (words, rest) = to.bytes_mut().unwrap_or_default().as_chunks_mut();
        words.fill(word.to_ne_bytes());
        rest.copy_from_slice(&word.to_ne_bytes()[..rest.len()]);
        return Ok(());
    };
    let staging = Staging::take(gpu.runtime())?;
    let pattern = staging
        .span
        .part(0, to.0.size_bytes.min(Staging::SIZE_BYTES))?;
    fill(SliceMut(pattern), word)?;
    for (offset, size_bytes) in pieces(to.0.size_bytes) {
        // SAFETY: `to` is borrowed for this call, and the staging buffer is its own.
        unsafe { copy_directly(to.0.part(offset, size_bytes)?, pattern.part(0, size_bytes)?) }?;
    }
    Ok(())
}

pub(super) fn check_sizes(to: &SliceMut<'_>, from: Slice<'_>) -> Result<()> {
    let (to_bytes, from_bytes) = (to.0.size_bytes, from.0.size_bytes);
    match to_bytes == from_bytes {
        true => Ok(()),
        false => Err(Error::SizeMismatch {
            to_bytes,
            from_bytes,
        }),
    }
}

/// The offsets and sizes of the pieces that pass through a staging buffer.
fn pieces(size_bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    let offsets = (0..size_bytes).step_by(Staging::SIZE_BYTES);
    offsets.map(move |offset| (offset, Staging::SIZE_BYTES.min(size_bytes - offset)))
}

/// # Safety
/// The spans must be true and of one size, with `to` the caller's to write and `from` to read.
unsafe fn copy_directly(to: Span<'_>, from: Span<'_>) -> Result<()> {
    // SAFETY: the caller lends both spans, and the copy has ended when this returns.
    unsafe {
        match (to.host_pointer(), from.host_pointer()) {
            // The runtime would never signal the end of an empty copy.
            _ if to.size_bytes == 0 => {}
            (Some(target), Some(source)) => ptr::copy_nonoverlapping(source, target, to.size_bytes),
            _ => dma::start(to, from, &[])?.wait()?,
        }
    }
    Ok(())
}
