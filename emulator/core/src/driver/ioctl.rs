//! Takes an ioctl apart and hands it to the method that answers it.

use std::fmt::Display;
use std::sync::MutexGuard;

use super::abi::Layout;
use super::abi::drm::{GemMetadata, TimelineWait};
use super::abi::kfd::{Svm, WaitEvents};
use super::files::File;
use super::kernel::Kernel;
use super::{Caller, Driver, Fd, Location, Result};
use crate::call::Number;
use crate::{Call, Errno};

/// Room for the largest argument structure.
const MOST_ARGUMENT_BYTES: usize = GemMetadata::BYTES;

/// One call in progress.
struct Request<'a, 'label> {
    driver: &'a Driver,
    kernel: MutexGuard<'a, Kernel>,
    caller: &'a mut Caller<'label>,
    call: Call,
    /// The request code, which holds the direction and the size of the argument.
    code: u32,
    argument: u64,
}

impl Driver {
    /// Answers an ioctl, or gives `None` if `fd` is not a device of ours.
    pub fn ioctl(
        &self,
        caller: &mut Caller<'_>,
        fd: Fd,
        code: u32,
        argument: u64,
    ) -> Option<Result> {
        let mut kernel = self.lock();
        let file = kernel.file(fd)?;
        let [number, family, ..] = code.to_le_bytes();
        let (number, unknown) = match (&file, family) {
            // The kernel answers `FIOCLEX` and its like before any driver sees them.
            (File::Counter(_) | File::Directory { .. }, _) | (_, b'T') => return None,
            (File::Kfd | File::InheritedKfd, b'K') => (Some(Number::Kfd(number)), Errno::ENOTTY),
            (File::Render(_), b'd') => (Some(Number::Drm(number)), Errno::EINVAL),
            _ => (None, Errno::ENOTTY),
        };
        let known = Call::ALL
            .iter()
            .find(|call| Some(call.number()) == number && call.exists_on(&kernel.profile));
        let Some(&call) = known else {
            kernel.log(
                caller,
                "unknown",
                &format_args!("request={code:#x}"),
                Err(unknown),
            );
            return Some(Err(unknown));
        };
        let request = Request {
            driver: self,
            kernel,
            caller,
            call,
            code,
            argument,
        };
        Some(match file {
            File::Render(client) => request.drm(client),
            File::InheritedKfd => request.refuse(Errno::EBADF),
            _ => request.kfd(),
        })
    }
}

impl<'a> Request<'a, '_> {
    fn kfd(self) -> Result {
        match self.call {
            Call::GetVersion => self.answer(Kernel::get_version),
            Call::GetProcessAperturesNew => self.answer(Kernel::get_apertures),
            Call::AcquireVm => self.answer(Kernel::acquire_vm),
            Call::SetMemoryPolicy => self.answer(Kernel::set_memory_policy),
            Call::GetClockCounters => self.answer(Kernel::get_clock_counters),
            Call::SetScratchBackingVa => self.answer(Kernel::set_scratch_backing),
            Call::GetTileConfig => self.answer(Kernel::get_tile_config),
            Call::SetTrapHandler => self.answer(Kernel::set_trap_handler),
            Call::SetXnackMode => self.answer(Kernel::set_xnack_mode),
            Call::RuntimeEnable => self.answer(Kernel::runtime_enable),
            Call::Profiler => self.answer(Kernel::profiler),
            Call::AllocMemoryOfGpu => self.exchange(Driver::alloc_memory),
            Call::FreeMemoryOfGpu => self.answer(Kernel::free_memory),
            Call::MapMemoryToGpu => self.answer(Kernel::map_memory),
            Call::UnmapMemoryFromGpu => self.answer(Kernel::unmap_memory),
            Call::AvailableMemory => self.answer(Kernel::available_memory),
            Call::ExportDmabuf => self.answer(Kernel::export_dmabuf),
            Call::ImportDmabuf => self.answer(Kernel::import_dmabuf),
            Call::GetDmabufInfo => self.answer(Kernel::get_dmabuf_info),
            Call::IpcExportHandle => self.answer(Kernel::ipc_export),
            Call::IpcImportHandle => self.answer(Kernel::ipc_import),
            Call::Svm => {
                let attributes = self.argument.wrapping_add(Svm::BYTES as u64);
                let room = self.declared_bytes().saturating_sub(Svm::BYTES);
                self.answer(|kernel, args| kernel.svm(args, attributes, room))
            }
            Call::CreateEvent => self.answer(Kernel::create_event),
            Call::DestroyEvent => self.answer(Kernel::destroy_event),
            Call::SetEvent => self.answer(Kernel::set_event),
            Call::ResetEvent => self.answer(Kernel::reset_event),
            Call::WaitEvents => {
                let driver = self.driver;
                self.exchange(|kernel, args: &mut WaitEvents| driver.wait_events(kernel, args))
            }
            Call::CreateQueue => {
                self.driver.engines.notify_one();
                self.answer(Kernel::create_queue)
            }
            Call::UpdateQueue => self.answer(Kernel::update_queue),
            Call::DestroyQueue => self.answer(Kernel::destroy_queue),
            Call::SetCuMask => self.answer(Kernel::set_cu_mask),
            _ => Err(Errno::ENOTTY),
        }
    }

    fn drm(self, client: super::drm::ClientId) -> Result {
        match self.call {
            Call::DrmVersion => self.answer(Kernel::drm_version),
            Call::DrmGetClient => self.answer(Kernel::drm_get_client),
            Call::AmdgpuInfo => self.answer(|kernel, args| kernel.amdgpu_info(client, args)),
            Call::PrimeFdToHandle => self.answer(|kernel, args| kernel.fd_to_handle(client, args)),
            Call::PrimeHandleToFd => self.answer(|kernel, args| kernel.handle_to_fd(client, args)),
            Call::GemClose => self.answer(|kernel, args| kernel.gem_close(client, args)),
            Call::AmdgpuGemMmap => self.answer(|kernel, args| kernel.gem_mmap(client, args)),
            Call::AmdgpuGemMetadata => {
                self.answer(|kernel, args| kernel.gem_metadata(client, args))
            }
            Call::AmdgpuGemOp => self.answer(|kernel, args| kernel.gem_op(client, args)),
            Call::AmdgpuGemVa => {
                self.driver.fences.notify_all();
                self.answer(|kernel, args| kernel.gem_va(client, args))
            }
            Call::SyncobjCreate => self.answer(|kernel, args| kernel.syncobj_create(client, args)),
            Call::SyncobjDestroy => {
                self.answer(|kernel, args| kernel.syncobj_destroy(client, args))
            }
            Call::SyncobjTimelineWait => {
                let driver = self.driver;
                self.exchange(|kernel, args: &mut TimelineWait| {
                    driver.timeline_wait(kernel, client, args)
                })
            }
            _ => Err(Errno::EINVAL),
        }
    }

    fn refuse(self, errno: Errno) -> Result {
        (self.kernel).log(self.caller, self.call.name(), &"", Err(errno));
        Err(errno)
    }

    fn declared_bytes(&self) -> usize {
        (self.code >> 16 & 0x3fff) as usize
    }

    /// [`exchange`](Self::exchange), for a handler that does not sleep.
    fn answer<A: Layout + Display>(
        self,
        handler: impl FnOnce(&mut Kernel, &mut A) -> Result,
    ) -> Result {
        self.exchange(|mut kernel, args| {
            let result = handler(&mut kernel, args);
            (kernel, result)
        })
    }

    /// Copies the argument in, runs `handler` unless a fault is due, and copies the argument out.
    ///
    /// Releases of the runtime disagree on sizes. As in the kernel, a short argument is extended
    /// with zeros, and the tail of a long one is left alone.
    fn exchange<A: Layout + Display>(
        self,
        handler: impl FnOnce(MutexGuard<'a, Kernel>, &mut A) -> (MutexGuard<'a, Kernel>, Result),
    ) -> Result {
        const { assert!(A::BYTES <= MOST_ARGUMENT_BYTES) };
        let length = self.declared_bytes().min(A::BYTES);
        let Self {
            mut kernel,
            caller,
            call,
            code,
            argument,
            ..
        } = self;
        let argument = Location::Process(argument);
        let mut before = [0; MOST_ARGUMENT_BYTES];
        let mut result = kernel.host.read(argument, &mut before[..length]);
        let mut args = A::decode(&before);
        result = result.and_then(|()| kernel.injector.admit(caller, call));
        if result.is_ok() {
            (kernel, result) = handler(kernel, &mut args);
            if call.changes_usage() {
                kernel.publish_usage();
            }
            let mut after = before;
            args.encode(&mut after);
            let gives_output = code >> 31 == 1;
            if gives_output && after != before {
                result = kernel.host.write(argument, &after[..length]).and(result);
            }
        }
        kernel.log(caller, call.name(), &args, result);
        result
    }
}
