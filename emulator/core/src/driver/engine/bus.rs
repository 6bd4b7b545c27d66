//! Memory as an engine reaches it: through its GPU's page table.

use std::ops::Range;

use crate::driver::kernel::{GpuIndex, Kernel};
use crate::driver::process::NANOS_PER_GPU_TICK;
use crate::driver::{CopyFault, Location};

/// Why a queue cannot go on.
pub(super) enum Stop {
    Fault {
        va: u64,
        read_only: bool,
    },
    /// It has a kernel that the emulator does not recognise, which these words describe.
    UnknownKernel(String),
    Unsupported(String),
}

pub(super) type Outcome<T = ()> = Result<T, Stop>;

fn absent(va: u64) -> Stop {
    Stop::Fault {
        va,
        read_only: false,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    Write,
}

pub(super) struct Bus<'a> {
    pub kernel: &'a mut Kernel,
    pub gpu: GpuIndex,
}

impl Bus<'_> {
    /// Where `va` leads, and for how many bytes.
    fn translate(&self, va: u64, access: Access) -> Outcome<(Location, u64)> {
        let kernel = &*self.kernel;
        let mapped = kernel
            .vm(self.gpu)
            .ok()
            .and_then(|vm| kernel.clients[&vm].page_table.get(va));
        let (range, pte) = mapped
            .or_else(|| kernel.svm_mapping(self.gpu, va))
            .ok_or(absent(va))?;
        match access {
            Access::Read if !pte.readable => Err(absent(va)),
            Access::Write if !pte.writable => Err(Stop::Fault {
                va,
                read_only: pte.readable,
            }),
            _ => Ok((pte.location.after(va - range.start), range.end - va)),
        }
    }

    /// A failed write to a page that the GPU has mapped: the CPU's own mapping forbids it.
    fn write_fault(&self, va: u64, location: Location) -> Stop {
        Stop::Fault {
            va,
            read_only: self.kernel.host.read(location, &mut [0]).is_ok(),
        }
    }

    pub fn read(&self, mut va: u64, mut bytes: &mut [u8]) -> Outcome {
        while !bytes.is_empty() {
            let (location, room) = self.translate(va, Access::Read)?;
            let (now, later) = bytes.split_at_mut(room.min(bytes.len() as u64) as usize);
            self.kernel
                .host
                .read(location, now)
                .map_err(|_| absent(va))?;
            (va, bytes) = (va + now.len() as u64, later);
        }
        Ok(())
    }

    pub fn write(&self, mut va: u64, mut bytes: &[u8]) -> Outcome {
        while !bytes.is_empty() {
            let (location, room) = self.translate(va, Access::Write)?;
            let (now, later) = bytes.split_at(room.min(bytes.len() as u64) as usize);
            self.kernel
                .host
                .write(location, now)
                .map_err(|_| self.write_fault(va, location))?;
            (va, bytes) = (va + now.len() as u64, later);
        }
        Ok(())
    }

    pub fn copy(&self, mut to: u64, mut from: u64, mut length: u64) -> Outcome {
        while length > 0 {
            let (source, source_room) = self.translate(from, Access::Read)?;
            let (target, target_room) = self.translate(to, Access::Write)?;
            let step = length.min(source_room).min(target_room);
            self.kernel
                .host
                .copy(target, source, step)
                .map_err(|fault| match fault {
                    CopyFault::Source => absent(from),
                    CopyFault::Destination => self.write_fault(to, target),
                })?;
            (to, from, length) = (to + step, from + step, length - step);
        }
        Ok(())
    }

    /// Repeats `pattern` over `length` bytes.
    pub fn fill(&self, mut va: u64, pattern: &[u8], mut length: u64) -> Outcome {
        const CHUNK_BYTES: u64 = 64 << 10;
        let is_zero = pattern.iter().all(|&byte| byte == 0);
        let chunk = pattern.repeat((length.min(CHUNK_BYTES) as usize).div_ceil(pattern.len()));
        while length > 0 {
            let step = match self.translate(va, Access::Write)? {
                // Zeros cost no RAM, so that a laptop can clear a large card.
                (Location::Storage(offset), room) if is_zero => {
                    let step = length.min(room);
                    self.kernel.host.discard(offset..offset + step);
                    step
                }
                _ => {
                    let step = length.min(chunk.len() as u64);
                    self.write(va, &chunk[..step as usize])?;
                    step
                }
            };
            (va, length) = (va + step, length - step);
        }
        Ok(())
    }

    pub fn read_vec(&self, va: u64, length: u64) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.read(va, &mut bytes).map(|()| bytes)
    }

    /// The addresses of the mapping that holds `va`.
    pub fn mapping(&self, va: u64) -> Option<Range<u64>> {
        let table = &self.kernel.clients[&self.kernel.vm(self.gpu).ok()?].page_table;
        Some(table.get(va)?.0)
    }

    /// An address at which the CPU can race with us for `location`, so that only atomics will do.
    fn shared_with_cpu(&self, likely_address: u64, location: Location) -> Option<u64> {
        match location {
            Location::Process(address) => Some(address),
            Location::Storage(_) => self.kernel.cpu_view(likely_address, location),
        }
    }

    fn load_at(&self, va: u64, location: Location) -> Outcome<u64> {
        let host = &self.kernel.host;
        if let Some(word) = self
            .shared_with_cpu(va, location)
            .and_then(|at| host.load(at).ok())
        {
            return Ok(word);
        }
        let mut word = [0; 8];
        host.read(location, &mut word).map_err(|_| absent(va))?;
        Ok(u64::from_le_bytes(word))
    }

    /// Reads the aligned word that holds `va`.
    pub fn load(&self, va: u64) -> Outcome<u64> {
        let va = va & !7;
        self.load_at(va, self.translate(va, Access::Read)?.0)
    }

    pub fn load_u32(&self, va: u64) -> Outcome<u32> {
        Ok((self.load(va)? >> ((va & 4) * 8)) as u32)
    }

    /// Changes the aligned word that holds `va`.
    pub fn update(&self, va: u64, change: impl Fn(u64) -> u64) -> Outcome {
        let va = va & !7;
        let (location, _) = self.translate(va, Access::Write)?;
        let outcome = match self.shared_with_cpu(va, location) {
            Some(address) if self.kernel.host.update(address, &change).is_ok() => Ok(()),
            _ => self.write(va, &change(self.load_at(va, location)?).to_le_bytes()),
        };
        // This may tell the program that its work is done, and so that it can `free` the memory.
        self.kernel.forget_pages();
        outcome
    }

    pub fn store(&self, va: u64, value: u64) -> Outcome {
        self.update(va, |_| value)
    }

    pub fn store_u32(&self, va: u64, value: u32) -> Outcome {
        let shift = (va & 4) * 8;
        self.update(va, |word| {
            word & !(0xffff_ffff << shift) | u64::from(value) << shift
        })
    }

    /// What was last written to the doorbell at `offset` of this GPU's page.
    pub fn doorbell(&self, offset: u64) -> Outcome<u64> {
        let address = self.kernel.gpus[self.gpu.0].doorbell_address + offset;
        self.load_at(
            address,
            Location::Storage(self.kernel.doorbell_offset(self.gpu) + offset),
        )
    }

    pub fn timestamp(&self) -> u64 {
        self.kernel.host.now().as_nanos() as u64 / NANOS_PER_GPU_TICK
    }
}
