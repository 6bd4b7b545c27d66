//! The driver under test, on a host that is only a few maps.

mod budgets;
mod calls;
mod counters;
mod headers;
mod host;
mod machines;
mod malformed;
mod page_tables;
mod processes;
mod queues;
mod svm;

use std::sync::Arc;

use host::{FakeHost, Machine};

use super::abi::Layout;
use super::abi::kfd::{
    AcquireVm, AllocMemory, AvailableMemory, ExportDmabuf, Handle, MapMemory, alloc_flags,
};
use super::kernel::GpuIndex;
use super::{Caller, Driver, Fd, Host, Location, MapRequest, Result};
use crate::call::Number;
use crate::{Call, Launch, Profile};

const MIB: u64 = 1 << 20;
/// Where tests put an ioctl's argument, and an array that it points to.
const ARGUMENT: u64 = 0x1_0000;
const ARRAY: u64 = 0x2_0000;

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

/// A process that has opened the devices and acquired every GPU.
struct Process {
    driver: Driver,
    host: Arc<FakeHost>,
    kfd: Fd,
    render: Vec<Fd>,
}

impl Process {
    fn on(profile: &str) -> Self {
        Self::join(profile, FakeHost::new(&Machine::new()))
    }

    fn join(profile: &str, host: Arc<FakeHost>) -> Self {
        let profile =
            Profile::built_in(profile).unwrap_or_else(|| Profile::parse(profile).unwrap());
        let launch = Launch {
            profile,
            log: Some("log".into()),
            ..Launch::default()
        };
        let mut process = Self {
            driver: Driver::new(launch, host.clone()).unwrap(),
            host,
            kfd: -1,
            render: Vec::new(),
        };
        process.acquire();
        process
    }

    fn acquire(&mut self) {
        self.kfd = self.driver.open("/dev/kfd", true, true).unwrap();
        self.render.clear();
        let gpus = GpuIndex::all(&self.driver.lock().profile);
        for gpu in gpus {
            let path = format!("/dev/dri/renderD{}", gpu.render_minor());
            let fd = self.driver.open(&path, true, true).unwrap();
            self.render.push(fd);
            let (drm_fd, gpu_id) = (fd as u32, gpu.id());
            self.call(Call::AcquireVm, AcquireVm { drm_fd, gpu_id })
                .unwrap();
        }
    }

    fn close(&self, fd: Fd) {
        self.driver.closing(fd, fd);
        self.host.close(fd);
        self.driver.closed();
    }

    /// What is taken from the system and TTM budgets.
    fn host_used(&self) -> (u64, u64) {
        self.driver.lock().device.read(|shared| shared.host_used())
    }

    /// Makes an ioctl whose argument is `bytes`. DRM calls go to the first GPU.
    fn raw(&self, caller: &mut Caller<'_>, call: Call, bytes: &mut [u8]) -> Result {
        let (fd, family, number) = match call.number() {
            Number::Drm(number) => (self.render[0], b'd', number),
            Number::Kfd(number) => (self.kfd, b'K', number),
            Number::NotAnIoctl => (self.kfd, 0, 0),
        };
        let code =
            3 << 30 | (bytes.len() as u32) << 16 | u32::from(family) << 8 | u32::from(number);
        self.host.write(Location::Process(ARGUMENT), bytes).unwrap();
        let result = self.driver.ioctl(caller, fd, code, ARGUMENT).unwrap();
        self.host.read(Location::Process(ARGUMENT), bytes).unwrap();
        result
    }

    fn call<A: Layout>(&self, call: Call, args: A) -> Result<A> {
        let mut bytes = args.to_bytes();
        self.raw(&mut Caller::default(), call, &mut bytes)
            .map(|()| A::decode(&bytes))
    }

    /// User pages, if `flags` asks for them, are those at `va`.
    fn allocate(&self, gpu: usize, va: u64, size: u64, flags: u32) -> Result<AllocMemory> {
        let (gpu_id, flags) = (GpuIndex(gpu).id(), flags | alloc_flags::WRITABLE);
        self.call(
            Call::AllocMemoryOfGpu,
            AllocMemory {
                va,
                size,
                handle: 0,
                mmap_offset: va,
                gpu_id,
                flags,
            },
        )
    }

    fn free(&self, handle: u64) -> Result {
        self.call(Call::FreeMemoryOfGpu, Handle { handle })
            .map(drop)
    }

    /// Maps or unmaps, as `call` says.
    fn page_table(&self, call: Call, handle: u64, gpu: usize) -> Result {
        self.host
            .write(Location::Process(ARRAY), &GpuIndex(gpu).id().to_bytes())
            .unwrap();
        self.call(
            call,
            MapMemory {
                handle,
                gpu_ids_pointer: ARRAY,
                devices: 1,
                done: 0,
            },
        )
        .map(drop)
    }

    fn export(&self, handle: u64) -> Result<Fd> {
        self.call(
            Call::ExportDmabuf,
            ExportDmabuf {
                handle,
                ..Default::default()
            },
        )
        .map(|args| args.fd as Fd)
    }

    fn mmap(&self, fd: Fd, offset: u64, length: u64, at: u64) -> Result<u64> {
        let request = MapRequest {
            offset,
            length,
            copy_on_write: false,
        };
        self.driver
            .mmap(&mut Caller::default(), fd, request, |_, _| Ok(at))
            .unwrap()
    }

    fn available(&self, gpu: usize) -> u64 {
        let args = AvailableMemory {
            gpu_id: GpuIndex(gpu).id(),
            ..Default::default()
        };
        self.call(Call::AvailableMemory, args).unwrap().available
    }

    fn text(&self, path: &str) -> Result<String> {
        let fd = self.driver.open(path, false, true)?;
        self.close(fd);
        Ok(self.host.state().texts[&fd].clone())
    }

    fn figure(&self, path: &str) -> Result<u64> {
        Ok(self.text(path)?.trim().parse().unwrap())
    }

    fn card(&self, gpu: usize, name: &str) -> u64 {
        self.figure(&format!("/sys/class/drm/card{gpu}/device/mem_info_{name}"))
            .unwrap()
    }

    /// The `vram_GPUID` file of each process that KFD lists.
    fn process_counters(&self) -> Vec<String> {
        let directory = (self.driver.open("/sys/class/kfd/kfd/proc", false, true)).unwrap();
        let entries = std::iter::from_fn(|| self.driver.next_entry(directory).unwrap()).skip(2);
        entries
            .map(|entry| format!("{}/vram_{}", entry.path, GpuIndex(0).id()))
            .collect()
    }

    fn process_vram(&self, gpu: usize) -> Result<u64> {
        self.figure(&format!(
            "/sys/class/kfd/kfd/proc/{}/vram_{}",
            self.host.pid(),
            GpuIndex(gpu).id()
        ))
    }
}
