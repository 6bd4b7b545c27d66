//! What a render node says of the driver and the device.

use super::ClientId;
use crate::Errno;
use crate::driver::abi::Layout;
use crate::driver::abi::drm::{
    DeviceInfo, DrmClient, DrmVersion, EngineInfo, Info, hw_ip, ids_flags, info_query,
};
use crate::driver::kernel::Kernel;
use crate::driver::memory::LOWEST_VA;
use crate::driver::{Location, PAGE, Result};
use crate::profile::Linux;

impl Kernel {
    pub fn drm_version(&mut self, args: &mut DrmVersion) -> Result {
        let (minor, date) = match self.profile.linux() {
            Linux::V6_12 => (61, "20150101"),
            Linux::V7_2 => (64, "0"),
        };
        (args.major, args.minor, args.patch) = (3, minor, 0);
        for (text, length, address) in [
            ("amdgpu", &mut args.name_length, args.name),
            (date, &mut args.date_length, args.date),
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
        let gpu = self.clients[&client].gpu;
        let mut answer = match args.query {
            info_query::ACCEL_WORKING => 1u32.to_bytes(),
            info_query::HW_IP_INFO if args.count == 0 => {
                self.engine_info(args.register)?.to_bytes()
            }
            info_query::HW_IP_COUNT => self.engine_count(args.register)?.to_bytes(),
            info_query::VRAM_USAGE => self
                .device
                .read(|shared| shared.card_vram_used(gpu))
                .to_bytes(),
            info_query::VIS_VRAM_USAGE => self
                .device
                .read(|shared| shared.card_visible_vram_used(gpu))
                .to_bytes(),
            info_query::GTT_USAGE => self.device.read(|shared| shared.gtt_used(gpu)).to_bytes(),
            info_query::READ_MMR_REG if args.count <= 128 => vec![0; 4 * args.count as usize],
            info_query::DEV_INFO => self.device_info().to_bytes(),
            _ => return Err(Errno::EINVAL),
        };
        answer.truncate(args.size as usize);
        self.host.write(Location::Process(args.pointer), &answer)
    }

    /// Linux refuses a kind of engine that the GPU lacks, and ours have none for video.
    fn engine_count(&self, kind: u32) -> Result<u32> {
        let chip = self.profile.chip;
        match kind {
            hw_ip::GFX | hw_ip::COMPUTE => Ok(chip.compute_dies),
            hw_ip::DMA => Ok(chip.all_sdma_engines().end),
            _ => Err(Errno::EINVAL),
        }
    }

    /// No ring is on offer, since work reaches our GPUs only through KFD's queues.
    fn engine_info(&self, kind: u32) -> Result<EngineInfo> {
        let chip = self.profile.chip;
        let ([major, minor, revision], ib_start_alignment, ib_size_alignment) = match kind {
            hw_ip::GFX | hw_ip::COMPUTE => (chip.core_version, 32, 32),
            hw_ip::DMA => (chip.sdma_version, 256, 4),
            _ => return Err(Errno::EINVAL),
        };
        // This version is that of the code in Linux, which can serve a whole generation.
        let code_minor = if matches!(major, 6 | 10 | 11) {
            0
        } else {
            minor
        };
        Ok(EngineInfo {
            hw_ip_version_major: major.into(),
            hw_ip_version_minor: code_minor.into(),
            ib_start_alignment,
            ib_size_alignment,
            ip_discovery_version: u32::from_be_bytes([0, major, minor, revision]),
            ..EngineInfo::default()
        })
    }

    /// The fields that matter to compute programs. The rest read zero.
    fn device_info(&self) -> DeviceInfo {
        let chip = self.profile.chip;
        DeviceInfo {
            device_id: chip.pci_device,
            pci_rev: chip.pci_revision,
            family: chip.drm_family,
            num_shader_engines: chip.shader_engines,
            num_shader_arrays_per_engine: chip.arrays_per_engine,
            gpu_counter_freq: 100_000, // Clocks are in kHz.
            max_engine_clock: u64::from(chip.clock_mhz) * 1000,
            max_memory_clock: u64::from(chip.memory_clock_mhz) * 1000,
            cu_active_number: chip.compute_units,
            ids_flags: if chip.is_apu() { ids_flags::FUSION } else { 0 },
            virtual_address_offset: LOWEST_VA,
            virtual_address_max: super::VA_HOLE.start,
            virtual_address_alignment: PAGE as u32,
            pte_fragment_size: 2 << 20,
            gart_page_size: PAGE as u32,
            vram_bit_width: chip.memory_bus_bits,
            wave_front_size: chip.wavefront_size,
            high_va_offset: super::VA_HOLE.end,
            high_va_max: 0xffff_ffff_ffbf_0000,
            ..DeviceInfo::default()
        }
    }
}
