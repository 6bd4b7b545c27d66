//! Sharing a buffer through a descriptor, which carries the buffer's token.

use super::allocation::Allocation;
use super::buffer::BufferId;
use crate::Errno;
use crate::driver::abi::CLOSE_ON_EXEC;
use crate::driver::abi::kfd::{DmabufInfo, ExportDmabuf, ImportDmabuf, alloc_flags};
use crate::driver::device::Kind;
use crate::driver::files::File;
use crate::driver::kernel::Kernel;
use crate::driver::{Fd, Location, Result};

impl Kernel {
    /// The buffer behind a dmabuf descriptor.
    pub fn dmabuf(&mut self, fd: u32) -> Result<BufferId> {
        match self.file(fd as Fd) {
            Some(File::Dmabuf(buffer)) => Ok(buffer),
            _ if self.host.identity(fd as Fd).is_some() => Err(Errno::EINVAL),
            _ => Err(Errno::EBADF),
        }
    }

    pub fn new_dmabuf(&mut self, id: BufferId, flags: u32) -> Result<u32> {
        let buffer = &self.buffers[id];
        if let Kind::UserPages { .. } = buffer.kind {
            return Err(Errno::EPERM);
        }
        let token = buffer.token;
        self.device.transaction(|shared| shared.note_dmabuf(token));
        let fd = self.host.open_token(token, flags & CLOSE_ON_EXEC != 0)?;
        self.install(fd, File::Dmabuf(id));
        Ok(fd as u32)
    }

    pub fn export_dmabuf(&mut self, args: &mut ExportDmabuf) -> Result {
        let buffer = self
            .allocations
            .get(&args.handle)
            .ok_or(Errno::EINVAL)?
            .buffer;
        args.fd = self.new_dmabuf(buffer, args.flags)?;
        Ok(())
    }

    pub fn import_dmabuf(&mut self, args: &mut ImportDmabuf) -> Result {
        let gpu = self.gpu(args.gpu_id)?;
        let buffer = self.dmabuf(args.fd)?;
        args.handle = self.new_allocation(Allocation::imported(buffer, gpu, args.va))?;
        Ok(())
    }

    pub fn get_dmabuf_info(&mut self, args: &mut DmabufInfo) -> Result {
        let id = self.dmabuf(args.fd)?;
        let buffer = &self.buffers[id];
        let metadata = self.metadata(id)?;
        let metadata = metadata.bytes();
        args.size = buffer.bytes;
        // The program learns the metadata's size even when it has left too little room.
        let room = std::mem::replace(&mut args.metadata_size, metadata.len() as u32);
        if args.metadata_size > room {
            return Err(Errno::EINVAL);
        }
        args.gpu_id = buffer.gpu.id();
        args.flags = if self.is_in_vram(buffer) {
            alloc_flags::VRAM | buffer.flags & alloc_flags::PUBLIC
        } else {
            alloc_flags::GTT
        };
        match args.metadata_pointer {
            0 => Ok(()),
            pointer => self.host.write(Location::Process(pointer), metadata),
        }
    }
}
