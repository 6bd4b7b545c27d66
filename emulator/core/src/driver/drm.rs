//! The render node: device information, and the GEM handles through which vmem maps buffers.

use std::collections::BTreeMap;

use super::abi::{DrmClient, DrmVersion, GemMmap, GemVa, Id, Info, Layout, Prime};
use super::kernel::{GpuIndex, Kernel};
use super::memory::{BufferId, LOWEST_VA, PageTable, Pte};
use super::numbers::Numbers;
use super::{Location, PAGE, Result};
use crate::Errno;

const VA_MAP: u32 = 1;
const VA_UNMAP: u32 = 2;
const PAGE_READABLE: u32 = 1 << 1;
const PAGE_WRITABLE: u32 = 1 << 2;
/// Delayed update, the three permissions, the memory type and `NOALLOC`.
const VALID_VA_FLAGS: u32 = 0x3ef;

const INFO_ACCEL_WORKING: u32 = 0x00;
const INFO_VRAM_USAGE: u32 = 0x10;
const INFO_GTT_USAGE: u32 = 0x11;
const INFO_READ_REGISTER: u32 = 0x15;
const INFO_DEVICE: u32 = 0x16;
const INFO_VISIBLE_VRAM_USAGE: u32 = 0x17;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClientId(u64);

/// One opening of a render node, which has an address space and handles of its own.
pub(super) struct Client {
    pub gpu: GpuIndex,
    pub page_table: PageTable,
    /// Descriptors, and KFD once it has acquired the address space.
    pub references: u64,
    handles: BTreeMap<u32, GemHandle>,
    handle_of: BTreeMap<BufferId, u32>,
    /// libdrm indexes an array by handle, so handles must stay small.
    handle_numbers: Numbers,
}

struct GemHandle {
    buffer: BufferId,
    mapped_at: Vec<u64>,
}

impl Kernel {
    pub fn new_client(&mut self, gpu: GpuIndex) -> ClientId {
        let id = ClientId(
            self.clients
                .last_key_value()
                .map_or(0, |(last, _)| last.0 + 1),
        );
        let client = Client {
            gpu,
            page_table: PageTable::default(),
            references: 0,
            handles: BTreeMap::new(),
            handle_of: BTreeMap::new(),
            handle_numbers: Numbers::starting_at(1),
        };
        self.clients.insert(id, client);
        id
    }

    pub fn client_mut(&mut self, id: ClientId) -> &mut Client {
        self.clients
            .get_mut(&id)
            .expect("a client outlives what refers to it")
    }

    pub fn release_client(&mut self, id: ClientId) {
        let client = self.client_mut(id);
        client.references -= 1;
        if client.references == 0 {
            for handle in std::mem::take(&mut client.handles).into_values() {
                self.revoke_buffer(handle.buffer, id);
            }
            self.clients.remove(&id);
        }
    }

    pub fn drm_version(&mut self, args: &mut DrmVersion) -> Result {
        (args.major, args.minor, args.patch) = (3, 61, 0);
        for (text, length, address) in [
            ("amdgpu", &mut args.name_length, args.name),
            ("20150101", &mut args.date_length, args.date),
            ("AMD GPU", &mut args.description_length, args.description),
        ] {
            let room = std::mem::replace(length, text.len() as u64).min(text.len() as u64);
            if address != 0 {
                self.host.write(
                    Location::Process(address),
                    &text.as_bytes()[..room as usize],
                )?;
            }
        }
        Ok(())
    }

    /// Only the primary node answers this.
    pub fn drm_get_client(&mut self, _: &mut DrmClient) -> Result {
        Err(Errno::EACCES)
    }

    pub fn amdgpu_info(&mut self, client: ClientId, args: &mut Info) -> Result {
        if args.size == 0 || args.pointer == 0 {
            return Err(Errno::EINVAL);
        }
        let (gpu, now) = (self.clients[&client].gpu, self.host.now());
        let mut answer = match args.query {
            INFO_ACCEL_WORKING => 1u32.to_bytes(),
            INFO_VRAM_USAGE => self.budgets.card_vram_used(gpu, now).to_bytes(),
            INFO_VISIBLE_VRAM_USAGE => self.budgets.card_visible_vram_used(gpu, now).to_bytes(),
            INFO_GTT_USAGE => self.budgets.gtt_used(gpu, now).to_bytes(),
            INFO_READ_REGISTER if args.count <= 128 => vec![0; 4 * args.count as usize],
            INFO_DEVICE => self.device_info(),
            _ => return Err(Errno::EINVAL),
        };
        answer.truncate(args.size as usize);
        self.host.write(Location::Process(args.pointer), &answer)
    }

    /// A `drm_amdgpu_info_device`, with the fields that matter to compute programs.
    fn device_info(&self) -> Vec<u8> {
        let chip = self.profile.chip;
        let mut info = vec![0; 448];
        for (offset, value) in [
            (0, chip.pci_device),
            (12, chip.pci_revision),
            (16, chip.drm_family),
            (20, chip.shader_engines),
            (24, chip.arrays_per_engine),
            (28, 100_000), // The timestamp counter, in kHz.
            (48, chip.compute_units),
            (160, PAGE as u32), // The alignment of addresses.
            (164, 2 << 20),     // The size of a page table fragment.
            (168, PAGE as u32), // The size of a GART page.
            (180, chip.memory_bus_bits),
            (240, chip.wavefront_size),
        ] {
            value.encode(&mut info[offset..]);
        }
        for (offset, value) in [
            (32, u64::from(chip.clock_mhz) * 1000),
            (40, u64::from(chip.memory_clock_mhz) * 1000),
            (136, chip.integrated.into()), // AMDGPU_IDS_FLAGS_FUSION.
            (144, LOWEST_VA),
            (152, 1 << 47),
            (336, 0xffff_8000_0000_0000), // The upper half of the address space.
            (344, 0xffff_ffff_ffbf_0000),
        ] {
            value.encode(&mut info[offset..]);
        }
        info
    }

    /// A client has one handle for a buffer, however often it imports it.
    pub fn fd_to_handle(&mut self, id: ClientId, args: &mut Prime) -> Result {
        let buffer = self.dmabuf(args.fd)?;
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
            },
        );
        client.handle_of.insert(buffer, handle);
        self.buffers.grant(buffer, id);
        args.handle = handle;
        Ok(())
    }

    pub fn handle_to_fd(&mut self, id: ClientId, args: &mut Prime) -> Result {
        let buffer = self.clients[&id]
            .handles
            .get(&args.handle)
            .ok_or(Errno::ENOENT)?
            .buffer;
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
        self.revoke_buffer(handle.buffer, id);
        Ok(())
    }

    pub fn gem_mmap(&mut self, id: ClientId, args: &mut GemMmap) -> Result {
        let handle = self.clients[&id]
            .handles
            .get(&(args.handle_then_offset as u32));
        args.handle_then_offset = handle.ok_or(Errno::ENOENT)?.buffer.offset();
        Ok(())
    }

    pub fn gem_va(&mut self, id: ClientId, args: &mut GemVa) -> Result {
        let &mut GemVa {
            operation,
            flags,
            offset,
            size,
            ..
        } = args;
        let in_hole = (1 << 47..0xffff_8000_0000_0000).contains(&args.va);
        let known = flags & !VALID_VA_FLAGS == 0 && [VA_MAP, VA_UNMAP].contains(&operation);
        if args.va < LOWEST_VA || in_hole || !known {
            return Err(Errno::EINVAL);
        }
        let va = args.va & ((1 << 48) - 1);
        let client = self.clients.get_mut(&id).ok_or(Errno::EBADF)?;
        let handle = client.handles.get_mut(&args.handle).ok_or(Errno::ENOENT)?;
        if operation == VA_UNMAP {
            let index = handle
                .mapped_at
                .iter()
                .position(|&at| at == va)
                .ok_or(Errno::ENOENT)?;
            client.page_table.unmap(handle.mapped_at.swap_remove(index));
            return Ok(());
        }
        let buffer = &self.buffers[handle.buffer];
        if !offset.is_multiple_of(PAGE) || offset.saturating_add(size) > buffer.bytes {
            return Err(Errno::EINVAL);
        }
        let pte = Pte {
            location: buffer.location.after(offset),
            readable: flags & PAGE_READABLE != 0,
            writable: flags & PAGE_WRITABLE != 0,
        };
        client.page_table.map(va, size, pte)?;
        handle.mapped_at.push(va);
        Ok(())
    }
}
