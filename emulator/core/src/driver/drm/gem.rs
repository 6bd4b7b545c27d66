//! GEM handles: a render node's references to buffers, and what it can do with them.

use super::syncobj::Syncobj;
use super::{ClientId, VA_HOLE};
use crate::Errno;
use crate::driver::abi::Layout;
use crate::driver::abi::drm::{
    GemCreateInfo, GemMetadata, GemMmap, GemOp, GemVa, Prime, gem_domain, gem_flags, gem_op,
    va_flags, va_op,
};
use crate::driver::abi::kfd::{Id, alloc_flags};
use crate::driver::kernel::Kernel;
use crate::driver::memory::{BufferId, LOWEST_VA, Pte};
use crate::driver::observer::Reference;
use crate::driver::{Location, PAGE, Result};
use crate::profile::Linux;

const VALID_VA_FLAGS: u32 = va_flags::DELAY_UPDATE
    | va_flags::PAGE_READABLE
    | va_flags::PAGE_WRITEABLE
    | va_flags::PAGE_EXECUTABLE
    | va_flags::MTYPE_MASK
    | va_flags::PAGE_NOALLOC;

pub(super) struct GemHandle {
    pub buffer: BufferId,
    mapped_at: Vec<u64>,
    /// Linux wraps another GPU's buffer in a new object, which has metadata of its own.
    pub foreign: Option<Box<GemMetadata>>,
}

impl Kernel {
    fn gem_handle(&self, id: ClientId, handle: u32) -> Result<&GemHandle> {
        self.clients[&id].handles.get(&handle).ok_or(Errno::ENOENT)
    }

    /// A client has one handle for a buffer, however often it imports it.
    pub fn fd_to_handle(&mut self, id: ClientId, args: &mut Prime) -> Result {
        let buffer = self.dmabuf(args.fd)?;
        let owner = self.buffers[buffer].gpu;
        let client = self.client_mut(id);
        if let Some(&handle) = client.handle_of.get(&buffer) {
            args.handle = handle;
            return Ok(());
        }
        let handle = client.handle_numbers.take();
        client.handles.insert(
            handle,
            GemHandle {
                buffer,
                mapped_at: Vec::new(),
                foreign: (owner != client.gpu).then(Box::default),
            },
        );
        client.handle_of.insert(buffer, handle);
        self.buffers.grant(buffer, id);
        self.observe_reference(Reference::GemHandle(handle), buffer, 1);
        args.handle = handle;
        Ok(())
    }

    pub fn handle_to_fd(&mut self, id: ClientId, args: &mut Prime) -> Result {
        let buffer = self.gem_handle(id, args.handle)?.buffer;
        args.fd = self.new_dmabuf(buffer, args.flags)?;
        Ok(())
    }

    /// Closing a handle takes its mappings with it.
    pub fn gem_close(&mut self, id: ClientId, args: &mut Id) -> Result {
        let client = self.client_mut(id);
        let handle = client.handles.remove(&args.id).ok_or(Errno::EINVAL)?;
        client.handle_of.remove(&handle.buffer);
        client.handle_numbers.give_back(args.id);
        handle
            .mapped_at
            .iter()
            .for_each(|&va| client.page_table.unmap(va));
        self.observe_reference(Reference::GemHandle(args.id), handle.buffer, -1);
        self.revoke_buffer(handle.buffer, id);
        Ok(())
    }

    pub fn gem_mmap(&mut self, id: ClientId, args: &mut GemMmap) -> Result {
        let handle = self.gem_handle(id, args.handle_then_offset as u32)?;
        args.handle_then_offset = handle.buffer.offset();
        Ok(())
    }

    /// Tells how a buffer was made.
    pub fn gem_op(&mut self, id: ClientId, args: &mut GemOp) -> Result {
        if args.must_be_zero != 0 && self.profile.linux() >= Linux::V7_2 {
            return Err(Errno::EINVAL);
        }
        let handle = self.gem_handle(id, args.handle)?;
        if args.op != gem_op::GET_GEM_CREATE_INFO {
            return Err(Errno::EINVAL);
        }
        let buffer = &self.buffers[handle.buffer];
        let in_vram = handle.foreign.is_none() && self.is_in_vram(buffer);
        let has = |flag| buffer.flags & flag != 0;
        let flags = [
            (true, gem_flags::VRAM_WIPE_ON_RELEASE),
            (in_vram, gem_flags::VRAM_CLEARED),
            (
                in_vram && has(alloc_flags::PUBLIC),
                gem_flags::CPU_ACCESS_REQUIRED,
            ),
            (
                in_vram && has(alloc_flags::CONTIGUOUS),
                gem_flags::VRAM_CONTIGUOUS,
            ),
            (has(alloc_flags::COHERENT), gem_flags::COHERENT),
            (has(alloc_flags::EXT_COHERENT), gem_flags::EXT_COHERENT),
            (has(alloc_flags::UNCACHED), gem_flags::UNCACHED),
        ];
        let info = GemCreateInfo {
            bo_size: buffer.bytes,
            alignment: PAGE,
            domains: if in_vram {
                gem_domain::VRAM
            } else {
                gem_domain::GTT
            },
            domain_flags: flags
                .iter()
                .filter(|(set, _)| *set)
                .map(|(_, flag)| flag)
                .sum(),
        };
        self.host
            .write(Location::Process(args.value), &info.to_bytes())
    }

    pub fn gem_va(&mut self, id: ClientId, args: &mut GemVa) -> Result {
        let known = args.flags & !VALID_VA_FLAGS == 0
            && [va_op::MAP, va_op::UNMAP].contains(&args.operation);
        if args.va < LOWEST_VA || VA_HOLE.contains(&args.va) || !known {
            return Err(Errno::EINVAL);
        }
        // Before DRM 3.64 the argument ends before the fences, and its tail is ignored.
        let timeline = match self.profile.linux() {
            Linux::V6_12 => None,
            Linux::V7_2 => self.check_fences(id, args)?,
        };
        self.change_mapping(id, args)?;
        if let Some(timeline) = timeline {
            timeline.signal(args.timeline_point);
        }
        Ok(())
    }

    /// Checks the sync objects that a change waits for, and gives the one that it is to signal.
    fn check_fences(&self, id: ClientId, args: &GemVa) -> Result<Option<Syncobj>> {
        let output = Some(args.timeline_syncobj).filter(|&handle| handle != 0);
        if output.is_some() && args.flags & va_flags::DELAY_UPDATE != 0 {
            return Err(Errno::EINVAL);
        }
        self.gem_handle(id, args.handle)?;
        let syncobjs = &self.clients[&id].syncobjs;
        for input in self.read_array(args.input_syncobjs_pointer, args.input_syncobjs)? {
            if input == 0 || !syncobjs.find(input)?.has_reached(0) {
                return Err(Errno::EINVAL);
            }
        }
        output.map(|handle| syncobjs.find(handle)).transpose()
    }

    fn change_mapping(&mut self, id: ClientId, args: &GemVa) -> Result {
        let va = args.va & ((1 << 48) - 1);
        let client = self.clients.get_mut(&id).ok_or(Errno::EBADF)?;
        let handle = client.handles.get_mut(&args.handle).ok_or(Errno::ENOENT)?;
        if args.operation == va_op::UNMAP {
            let index = handle
                .mapped_at
                .iter()
                .position(|&at| at == va)
                .ok_or(Errno::ENOENT)?;
            client.page_table.unmap(handle.mapped_at.swap_remove(index));
            return Ok(());
        }
        let buffer = &self.buffers[handle.buffer];
        if !args.offset.is_multiple_of(PAGE) || args.offset.saturating_add(args.size) > buffer.bytes
        {
            return Err(Errno::EINVAL);
        }
        let pte = Pte {
            location: buffer.location.after(args.offset),
            readable: args.flags & va_flags::PAGE_READABLE != 0,
            writable: args.flags & va_flags::PAGE_WRITEABLE != 0,
        };
        client
            .page_table
            .map(va, args.size, pte, buffer.contiguity)?;
        handle.mapped_at.push(va);
        Ok(())
    }
}
