//! The CPU's mappings of buffers, each of which keeps its buffer alive.

use std::ops::Range;

use super::buffer::BufferId;
use crate::driver::device::Kind;
use crate::driver::files::File;
use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::observer::Reference;
use crate::driver::{Caller, Fd, Location, PAGE, Result};
use crate::profile::Linux;
use crate::{Call, Errno};

/// What a program asks `mmap` to map of a file.
#[derive(Debug, Clone, Copy)]
pub struct MapRequest {
    /// Where in the file the mapping begins.
    pub offset: u64,
    /// Its length in bytes.
    pub length: u64,
    /// Whether it is `MAP_PRIVATE` with any protection but `PROT_NONE`.
    pub copy_on_write: bool,
}

/// Some addresses of the process that show part of storage.
#[derive(Clone, Copy)]
pub(in crate::driver) struct CpuMapping {
    /// `None` for the fixed pages of `/dev/kfd`.
    pub buffer: Option<BufferId>,
    /// Added to an address, gives its offset in storage. It holds for any piece of the mapping.
    shift: u64,
    /// Whether a child of `fork` has it too.
    pub is_inherited: bool,
}

impl Kernel {
    pub fn mmap(
        &mut self,
        caller: &mut Caller<'_>,
        fd: Fd,
        request: MapRequest,
        map: impl FnOnce(Fd, u64) -> Result<u64>,
    ) -> Option<Result<u64>> {
        let MapRequest {
            offset,
            length,
            copy_on_write,
        } = request;
        let file = self.file(fd)?;
        if let File::Counter(_) | File::Directory { .. } = file {
            return Some(Err(Errno::ENODEV));
        }
        let inherited = self.hold_inherited_buffer(&file, offset);
        let result = self.injector.admit(caller, Call::Mmap).and_then(|()| {
            let bytes = length.checked_next_multiple_of(PAGE).ok_or(Errno::ENOMEM)?;
            if bytes == 0 || !offset.is_multiple_of(PAGE) {
                return Err(Errno::EINVAL);
            }
            let (buffer, storage) = self.mmap_target(&file, offset, bytes, inherited)?;
            // Even a read-only private mapping is refused, since `mprotect` could make it writable.
            if copy_on_write && buffer.is_some() {
                return Err(Errno::EINVAL);
            }
            let address = map(self.host.storage()?, storage)?;
            let mapping = CpuMapping {
                buffer,
                shift: storage.wrapping_sub(address),
                is_inherited: buffer.is_some(),
            };
            if let Some(buffer) = buffer {
                self.buffers.retain(buffer, bytes);
                self.observe_reference(Reference::CpuMapping(mapping.shift), buffer, bytes as i64);
            } else {
                self.host.keep_from_children(address..address + bytes);
            }
            self.unmapped(address..address + bytes);
            self.cpu_mappings.insert(address..address + bytes, mapping);
            if let Some(gpu) =
                GpuIndex::all(&self.profile).find(|&gpu| self.doorbell_offset(gpu) == storage)
            {
                self.gpus[gpu.0].doorbell_address = address;
            }
            Ok(address)
        });
        if let Some(buffer) = inherited {
            self.release_buffer(buffer, 0);
        }
        let address = result.unwrap_or(0);
        let details = format_args!("offset={offset:#x} length={length:#x} address={address:#x}");
        self.log(caller, Call::Mmap.name(), &details, result.map(drop));
        Some(result)
    }

    /// The buffer, if any, and the offset in storage that `offset` of `file` stands for.
    fn mmap_target(
        &self,
        file: &File,
        offset: u64,
        bytes: u64,
        inherited: Option<BufferId>,
    ) -> Result<(Option<BufferId>, u64)> {
        let (id, within) = match *file {
            File::Dmabuf(id) => (id, offset),
            File::Render(_) => (self.buffers.at_offset(offset).ok_or(Errno::EINVAL)?, 0),
            File::InheritedKfd if self.profile.linux() >= Linux::V7_2 => return Err(Errno::EBADF),
            // Linux 6.12 goes by the caller, not by the descriptor.
            File::InheritedKfd if !self.has_opened_kfd => return Err(Errno::EINVAL),
            _ => return Ok((None, self.kfd_mmap_target(offset, bytes)?)),
        };
        let buffer = &self.buffers[id];
        if within.saturating_add(bytes) > buffer.bytes {
            return Err(Errno::EINVAL);
        }
        if inherited.is_none()
            && matches!(*file, File::Render(client) if !buffer.is_granted(client))
        {
            return Err(Errno::EACCES);
        }
        match buffer.kind {
            Kind::Vram | Kind::Gtt => Ok((Some(id), id.offset() + within)),
            _ => Err(Errno::EPERM),
        }
    }

    /// Linux will not have a device's mapping inherited again.
    pub fn advise_fork(&mut self, addresses: Range<u64>, is_inherited: bool) -> Result {
        if is_inherited && self.cpu_mappings.overlaps(addresses.clone()) {
            return Err(Errno::EINVAL);
        }
        for (range, mapping) in self.cpu_mappings.take(addresses) {
            let mapping = CpuMapping {
                is_inherited,
                ..mapping
            };
            self.cpu_mappings.insert(range, mapping);
        }
        Ok(())
    }

    pub fn unmapped(&mut self, addresses: Range<u64>) {
        for (range, mapping) in self.cpu_mappings.take(addresses.clone()) {
            if let Some(buffer) = mapping.buffer {
                let (bytes, reference) = (
                    range.end - range.start,
                    Reference::CpuMapping(mapping.shift),
                );
                self.observe_reference(reference, buffer, -(bytes as i64));
                self.release_buffer(buffer, bytes);
            }
        }
        self.fixed_mappings.take(addresses.clone());
        self.drop_svm(addresses);
    }

    pub fn remap(
        &mut self,
        old: Range<u64>,
        remap: impl FnOnce() -> Result<Range<u64>>,
    ) -> Result<u64> {
        // Growing one of our mappings would expose the next buffer in storage, so none may change.
        if self
            .cpu_mappings
            .overlaps(old.start..old.end.max(old.start.saturating_add(1)))
        {
            return Err(Errno::EFAULT);
        }
        let new = remap()?;
        if new.start == old.start {
            self.unmapped(new.end.min(old.end)..new.end.max(old.end));
        } else {
            self.unmapped(old);
            self.unmapped(new.clone());
        }
        Ok(new.start)
    }

    /// `address`, if the CPU sees `location` there.
    pub fn cpu_view(&self, address: u64, location: Location) -> Option<u64> {
        let (_, mapping) = self.cpu_mappings.get(address)?;
        (Location::Storage(address.wrapping_add(mapping.shift)) == location).then_some(address)
    }
}
