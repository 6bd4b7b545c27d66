//! The legacy IPC of AMD's own driver, which shares a buffer through a 128-bit share handle.
//!
//! A share handle is good for as long as the exporter's allocation lives, or any that was imported
//! through it. It keeps nothing alive by itself.

use super::allocation::Allocation;
use crate::Errno;
use crate::driver::abi::ipc::{IpcExport, IpcImport};
use crate::driver::device::Kind;
use crate::driver::kernel::Kernel;
use crate::driver::{Result, Token};

/// Share handles are random in the real driver. Here the high half is a hash of the low, so that a
/// damaged handle, or another device's, names nothing.
fn high_half(token: Token, boot_id: u64) -> u64 {
    token.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ boot_id
}

impl Kernel {
    /// An allocation has one share handle, however often it is exported.
    pub fn ipc_export(&mut self, args: &mut IpcExport) -> Result {
        let gpu = self.gpu(args.gpu_id)?;
        let allocation = self.allocations.get_mut(&args.handle);
        let allocation = allocation.filter(|it| it.gpu == gpu).ok_or(Errno::EINVAL)?;
        let buffer = &self.buffers[allocation.buffer];
        let token = match allocation.ipc_object {
            Some(token) => token,
            None if matches!(buffer.kind, Kind::UserPages { .. }) => return Err(Errno::EPERM),
            None => {
                let object = (self.device)
                    .transaction(|shared| shared.new_ipc_object(buffer.token, args.flags))?;
                self.ipc_objects.insert(object.token, 1);
                *allocation.ipc_object.insert(object.token)
            }
        };
        let boot_id = self.device.transaction(|shared| shared.boot_id());
        (args.share_low, args.share_high) = (token.0, high_half(token, boot_id));
        Ok(())
    }

    pub fn ipc_import(&mut self, args: &mut IpcImport) -> Result {
        let gpu = self.gpu(args.gpu_id)?;
        self.vm(gpu)?;
        let token = Token(args.share_low);
        let found = self.device.read(|shared| {
            let is_intact = args.share_high == high_half(token, shared.boot_id());
            is_intact.then(|| shared.hold_ipc_object(token))?
        });
        let (object, buffer) = found.ok_or(Errno::EINVAL)?;
        *self.ipc_objects.entry(token).or_default() += 1;
        let buffer = self.add_buffer(buffer);
        args.handle = self.new_allocation(Allocation {
            ipc_object: Some(token),
            ..Allocation::imported(buffer, gpu, args.va)
        })?;
        (args.mmap_offset, args.flags) = (buffer.offset(), object.flags);
        Ok(())
    }

    pub(super) fn release_ipc_object(&mut self, token: Token) {
        match self.ipc_objects.remove(&token) {
            Some(count @ 2..) => _ = self.ipc_objects.insert(token, count - 1),
            _ => _ = self.device.transaction(|shared| shared.release(token)),
        }
    }
}
