//! What the kernel does to start a loader, done from inside the process.

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::c_char;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, ptr};

use elf::endian::NativeEndian;
use elf::{ElfStream, abi};

use crate::Result;

/// A loader that is mapped and has not run yet.
pub struct Image {
    entry: usize,
    program_headers: usize,
    program_header_count: usize,
}

impl Image {
    /// Maps a position-independent ELF file whose first segment holds its headers.
    pub fn map(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let elf = ElfStream::<NativeEndian, _>::open_stream(&file)?;
        let segments = (elf.segments().iter()).filter(|segment| segment.p_type == abi::PT_LOAD);
        let ends = segments.clone().map(|it| it.p_vaddr + it.p_memsz);
        let size = ends.max().ok_or("the loader has no segment")? as usize;
        // SAFETY: this only reads a constant.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;

        // Zeroed pages for the whole image, which remain wherever the file supplies nothing.
        let writable = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { map(0, size, writable, libc::MAP_ANONYMOUS, -1, 0) }?;
        for segment in segments {
            let start = base + segment.p_vaddr as usize;
            let end = start + segment.p_filesz as usize;
            let lead = start % page;
            let protection = [
                (abi::PF_R, libc::PROT_READ),
                (abi::PF_W, libc::PROT_WRITE),
                (abi::PF_X, libc::PROT_EXEC),
            ];
            let granted = protection.iter().filter(|it| segment.p_flags & it.0 != 0);
            let protection = granted.map(|it| it.1).sum();
            // SAFETY: the segment lies within the pages mapped above, which nothing else uses. One
            // that is longer in memory than in the file holds variables, and so is writable.
            unsafe {
                map(
                    start - lead,
                    end - start + lead,
                    protection,
                    libc::MAP_FIXED,
                    file.as_raw_fd(),
                    segment.p_offset as usize - lead,
                )?;
                if segment.p_memsz > segment.p_filesz {
                    ptr::write_bytes(end as *mut u8, 0, end.next_multiple_of(page) - end);
                }
            }
        }
        Ok(Self {
            entry: base + elf.ehdr.e_entry as usize,
            program_headers: base + elf.ehdr.e_phoff as usize,
            program_header_count: elf.segments().len(),
        })
    }

    /// Runs the loader as if the kernel had been asked to execute it, and never comes back.
    pub fn enter(
        self,
        arguments: &[*const c_char],
        environment: &[Cell<*const c_char>],
    ) -> Result<Infallible> {
        // A new process's stack: the count of arguments, two lists that each end in null, and the
        // auxiliary vector, whose pairs describe the machine and the executable.
        let mut stack = vec![arguments.len()];
        stack.extend(arguments.iter().map(|&it| it as usize).chain([0]));
        stack.extend(environment.iter().map(|it| it.get() as usize).chain([0]));
        let auxiliary = fs::read("/proc/self/auxv")?;
        for pair in auxiliary.as_chunks().0.as_chunks::<2>().0 {
            let [key, value] = pair.map(usize::from_ne_bytes);
            let value = match key as libc::c_ulong {
                libc::AT_ENTRY => self.entry,
                libc::AT_PHDR => self.program_headers,
                libc::AT_PHNUM => self.program_header_count,
                libc::AT_BASE => 0,
                _ => value,
            };
            stack.extend([key, value]);
        }
        // SAFETY: the entry point is a loader's, and the stack is laid out as it expects.
        unsafe { jump(self.entry, &stack) }
    }
}

/// A private mapping.
///
/// # Safety
/// With `MAP_FIXED`, nothing may be using the pages at `address`.
unsafe fn map(
    address: usize,
    length: usize,
    protection: i32,
    flags: i32,
    file: i32,
    offset: usize,
) -> io::Result<usize> {
    let flags = flags | libc::MAP_PRIVATE;
    // SAFETY: the caller vouches for the address.
    match unsafe { libc::mmap(address as _, length, protection, flags, file, offset as _) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(mapped as usize),
    }
}

/// Pushes `stack`, and jumps to `entry`.
///
/// # Safety
/// `entry` must be the entry point of an ELF file, and `stack` what the kernel would give it.
#[cfg(target_arch = "x86_64")]
unsafe fn jump(entry: usize, stack: &[usize]) -> Result<Infallible> {
    // SAFETY: the copy goes below the stack pointer, and no frame above it is ever returned to.
    unsafe {
        std::arch::asm!(
            "sub rsp, r8",
            "and rsp, -16",
            "mov rdi, rsp",
            "rep movsq",
            "xor ebp, ebp",
            "jmp rax",
            in("rax") entry,
            in("rsi") stack.as_ptr(),
            in("rcx") stack.len(),
            in("r8") size_of_val(stack),
            // The ABI passes a function to run at exit here. There is none.
            in("rdx") 0,
            options(noreturn),
        )
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn jump(_: usize, _: &[usize]) -> Result<Infallible> {
    Err("that is possible on x86-64 only".into())
}
