//! What programs that share a buffer attach to it. The driver only stores it.

use super::ClientId;
use crate::Errno;
use crate::driver::abi::Layout;
use crate::driver::abi::drm::{GemMetadata, metadata_op};
use crate::driver::kernel::Kernel;
use crate::driver::memory::BufferId;
use crate::driver::{Location, Result};

impl GemMetadata {
    pub fn bytes(&self) -> &[u8] {
        &self.data[..self.data.len().min(self.size as usize)]
    }

    /// Does what `args` asks of this metadata.
    fn answer(&mut self, args: &mut Self) -> Result {
        match args.op {
            metadata_op::GET_METADATA => {
                (args.flags, args.tiling, args.size) = (self.flags, self.tiling, self.size);
                args.data[..self.bytes().len()].copy_from_slice(self.bytes());
            }
            metadata_op::SET_METADATA if args.size as usize > args.data.len() => {
                return Err(Errno::EINVAL);
            }
            metadata_op::SET_METADATA => {
                let flags = if args.size > 0 {
                    args.flags
                } else {
                    self.flags
                };
                *self = Self { flags, ..*args };
            }
            // Linux reports success for an operation that it does not know.
            _ => {}
        }
        Ok(())
    }
}

impl Kernel {
    /// It lies in storage, where every process finds it.
    fn metadata_location(&self, id: BufferId) -> Location {
        Location::Storage(id.offset() + self.buffers[id].bytes)
    }

    pub fn metadata(&self, id: BufferId) -> Result<GemMetadata> {
        let mut bytes = [0; GemMetadata::BYTES];
        self.host.read(self.metadata_location(id), &mut bytes)?;
        Ok(GemMetadata::decode(&bytes))
    }

    pub fn gem_metadata(&mut self, id: ClientId, args: &mut GemMetadata) -> Result {
        let handles = &mut self.client_mut(id).handles;
        let handle = handles.get_mut(&args.handle).ok_or(Errno::ENOENT)?;
        if let Some(metadata) = &mut handle.foreign {
            return metadata.answer(args);
        }
        let buffer = handle.buffer;
        let mut metadata = self.metadata(buffer)?;
        metadata.answer(args)?;
        if args.op == metadata_op::SET_METADATA {
            (self.host).write(self.metadata_location(buffer), &metadata.to_bytes())?;
        }
        Ok(())
    }
}
