//! The KFD calls with which a runtime sets itself up.

use super::abi::kfd::{
    AcquireVm, Aperture, Apertures, ClockCounters, MemoryPolicy, Profiler, RuntimeEnable,
    ScratchBacking, TileConfig, TrapHandler, Version, XnackMode, cache_policy, profiler,
    runtime_mode,
};
use super::files::File;
use super::kernel::{GpuIndex, Kernel};
use super::memory::LOWEST_VA;
use super::{Fd, Result};
use crate::Errno;

/// The GPU's timestamp counter runs at 100 MHz.
pub(super) const NANOS_PER_GPU_TICK: u64 = 10;

impl Kernel {
    pub fn get_version(&mut self, args: &mut Version) -> Result {
        *args = Version {
            major: 1,
            minor: self.profile.kfd_minor,
        };
        Ok(())
    }

    pub fn get_apertures(&mut self, args: &mut Apertures) -> Result {
        if args.nodes == 0 {
            args.nodes = self.profile.gpus;
            return Ok(());
        }
        if args.nodes > self.profile.gpus + self.profile.cpu_nodes {
            return Err(Errno::EINVAL);
        }
        let aperture = |gpu: GpuIndex| Aperture {
            lds_base: 1 << 48,
            lds_limit: 1 << 48 | 0xffff_ffff,
            scratch_base: 2 << 48,
            scratch_limit: 2 << 48 | 0xffff_ffff,
            gpuvm_base: LOWEST_VA,
            gpuvm_limit: (1 << 47) - 1,
            gpu_id: gpu.id(),
            pad: 0,
        };
        args.nodes = args.nodes.min(self.profile.gpus);
        let all: Vec<_> = GpuIndex::all(&self.profile).map(aperture).collect();
        self.write_array(args.pointer, &all[..args.nodes as usize])
    }

    pub fn acquire_vm(&mut self, args: &mut AcquireVm) -> Result {
        let gpu = self.gpu(args.gpu_id)?;
        let Some(File::Render(client)) = self.file(args.drm_fd as Fd) else {
            return Err(Errno::EINVAL);
        };
        match self.gpus[gpu.0].vm {
            Some(acquired) if acquired == client => {}
            Some(_) => return Err(Errno::EBUSY),
            None if self.clients[&client].gpu != gpu => return Err(Errno::EINVAL),
            None if self.clients[&client].is_acquired_elsewhere() => return Err(Errno::EINVAL),
            None => {
                self.client_mut(client).references += 1;
                self.gpus[gpu.0].vm = Some(client);
            }
        }
        Ok(())
    }

    pub fn set_memory_policy(&mut self, args: &mut MemoryPolicy) -> Result {
        if args.default_policy.max(args.alternate_policy) > cache_policy::NONCOHERENT {
            return Err(Errno::EINVAL);
        }
        self.check_bound(args.gpu_id)
            .map_err(|e| if e == Errno::ENODEV { Errno::ESRCH } else { e })
    }

    pub fn set_scratch_backing(&mut self, args: &mut ScratchBacking) -> Result {
        self.check_bound(args.gpu_id)
    }

    pub fn set_trap_handler(&mut self, args: &mut TrapHandler) -> Result {
        self.check_bound(args.gpu_id)
            .map_err(|e| if e == Errno::ENODEV { Errno::ESRCH } else { e })
    }

    fn check_bound(&self, gpu_id: u32) -> Result {
        self.vm(self.gpu(gpu_id)?).map(drop)
    }

    pub fn get_clock_counters(&mut self, args: &mut ClockCounters) -> Result {
        let nanos = self.host.now().as_nanos() as u64;
        args.gpu = self
            .gpu(args.gpu_id)
            .map_or(0, |_| nanos / NANOS_PER_GPU_TICK);
        (args.cpu, args.system, args.system_frequency) = (nanos, nanos, 1_000_000_000);
        Ok(())
    }

    /// The chips that we pose as have no tiling tables.
    pub fn get_tile_config(&mut self, args: &mut TileConfig) -> Result {
        self.gpu(args.gpu_id)?;
        (
            args.tiles,
            args.macro_tiles,
            args.gb_addr_config,
            args.banks,
            args.ranks,
        ) = (0, 0, 0, 0, 0);
        Ok(())
    }

    pub fn set_xnack_mode(&mut self, args: &mut XnackMode) -> Result {
        let wanted = args.enabled > 0;
        if args.enabled.cast_signed() < 0 {
            args.enabled = self.xnack.into();
        } else if !self.queues.is_empty() {
            return Err(Errno::EBUSY);
        } else if wanted && !self.profile.chip.xnack {
            return Err(Errno::EPERM);
        } else if wanted != self.xnack {
            self.switch_xnack(wanted)?;
        }
        Ok(())
    }

    pub fn runtime_enable(&mut self, args: &mut RuntimeEnable) -> Result {
        let enable = args.mode & runtime_mode::ENABLE_MASK != 0;
        if enable && self.runtime_enabled {
            return Err(Errno::EBUSY);
        }
        if enable && !self.queues.is_empty() {
            return Err(Errno::EEXIST);
        }
        self.runtime_enabled = enable;
        Ok(())
    }

    /// Answers as Linux does a process without `CAP_PERFMON`, on a GPU with no peak TOPS limiter.
    pub fn profiler(&mut self, args: &mut Profiler) -> Result {
        match args.op {
            profiler::VERSION => args.gpu_id_or_version = profiler::VERSION_NUM,
            profiler::PMC => return Err(Errno::EPERM),
            profiler::PTL_CONTROL => {
                self.gpu(args.gpu_id_or_version)?;
                if args.enable == 0 {
                    return Err(Errno::EOPNOTSUPP);
                }
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }
}
