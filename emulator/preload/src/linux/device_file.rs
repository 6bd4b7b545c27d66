//! The one file behind a device, and how a process comes by it.
//!
//! It is in memory and has no path, so it goes with the last process that has it. The first process
//! makes it, and names it in its own environment. Descendants inherit the descriptor. One that has
//! lost that looks for the file among the descriptors of other processes.

use std::ffi::{CStr, CString, c_char};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, iter};

use hsa_stress_emulator::driver::{Fd, Result};
use hsa_stress_emulator::{DEVICE_VARIABLE, PROFILE_VARIABLE};

use super::{CANNOT_EMULATE, checked, exit, read_clock, sys};

/// The descriptor goes here or above, out of the way of those that programs and shells choose.
const LOWEST_FD: Fd = 240;

struct DeviceFile {
    /// The number under which other processes have it.
    usual_fd: Fd,
    name: String,
    identity: Option<u64>,
    fd: AtomicI32,
}

static FILE: OnceLock<DeviceFile> = OnceLock::new();

/// Even a process that never touches a GPU must pass the device on to its children.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        let errno = sys::errno();
        _ = file();
        sys::set_errno(errno);
    }
    at_start
};

/// Where the environment points to a variable, and its value. Shells define a `getenv` and a
/// `setenv` of their own, which are not ready before `main`.
fn variable(name: &str) -> Option<(*mut *mut c_char, String)> {
    // SAFETY: `environ` is null, or an array of C strings that ends in a null pointer.
    unsafe {
        let first = Some(libc::environ).filter(|first| !first.is_null());
        let mut entries = iter::successors(first, |entry| Some(entry.wrapping_add(1)))
            .take_while(|&entry| !(*entry).is_null());
        entries.find_map(|entry| {
            let text = CStr::from_ptr(*entry).to_bytes();
            let value = text.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
            Some((entry, String::from_utf8_lossy(value).into_owned()))
        })
    }
}

fn has_name(path: &str, name: &str) -> bool {
    let expected = format!("/memfd:{name} (deleted)");
    fs::read_link(path).is_ok_and(|link| link.as_os_str().as_bytes() == expected.as_bytes())
}

/// Opens the file that another process has as `fd`. The parent is the most likely to.
fn find_elsewhere(fd: Fd, name: &str) -> Option<Fd> {
    let others = iter::once_with(|| fs::read_dir("/proc"))
        .flatten()
        .flatten();
    let others = others.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let mut pids = iter::once(std::os::unix::process::parent_id()).chain(others);
    pids.find_map(|pid| {
        let path = Some(format!("/proc/{pid}/fd/{fd}")).filter(|path| has_name(path, name))?;
        sys::open(&CString::new(path).ok()?, libc::O_RDWR).ok()
    })
}

/// Gives a new descriptor its lasting number: `lowest` or above, if the limit allows.
fn settle(fd: Fd, lowest: Fd) -> Fd {
    // If this fails, reads are only slower.
    _ = sys::control(fd, libc::F_SETFL, libc::O_NOATIME);
    if fd == lowest {
        return fd;
    }
    sys::control(fd, libc::F_DUPFD, lowest).map_or(fd, |moved| {
        sys::close(fd);
        moved
    })
}

fn attach() -> DeviceFile {
    let setting = variable(DEVICE_VARIABLE);
    let inherited = (setting.as_ref())
        .and_then(|(_, value)| value.split_once(':'))
        .and_then(|(fd, id)| Some((fd.parse::<Fd>().ok()?, id.to_owned())));
    let id = inherited.as_ref().map_or_else(
        || {
            let nanos = read_clock(libc::CLOCK_BOOTTIME).as_nanos();
            format!("{}-{nanos:x}", std::process::id())
        },
        |(_, id)| id.clone(),
    );
    // A process that has been given another profile is on another machine.
    let profile = variable(PROFILE_VARIABLE).map(|(_, text)| text);
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((&id, profile));
    // It is short, since Linux spells it out for each buffer in `/proc/self/maps`.
    let name = format!("/dev/dri/{:012x}", hash >> 16);

    let found = inherited.and_then(|(usual_fd, _)| {
        if has_name(&format!("/proc/self/fd/{usual_fd}"), &name) {
            return Some((usual_fd, usual_fd));
        }
        find_elsewhere(usual_fd, &name).map(|fd| (usual_fd, settle(fd, usual_fd)))
    });
    let (usual_fd, fd) = found.unwrap_or_else(|| {
        let fd = sys::memory_file(&name, false).map_or(-1, |fd| settle(fd, LOWEST_FD));
        let text = CString::new(format!("{DEVICE_VARIABLE}={fd}:{id}"));
        if let (Some((entry, _)), Ok(text)) = (&setting, text) {
            // SAFETY: the entry is one of `environ`, which no thread uses while libraries start, and
            // the new string is never freed.
            unsafe { entry.write(text.into_raw()) };
        }
        (fd, fd)
    });
    DeviceFile {
        usual_fd,
        name,
        identity: sys::identity(fd),
        fd: AtomicI32::new(fd),
    }
}

fn file() -> &'static DeviceFile {
    FILE.get_or_init(attach)
}

/// Whether `fd` is open on the device's file, as our own descriptor and every token are.
pub fn is_behind(fd: Fd) -> bool {
    let identity = FILE.get().and_then(|file| file.identity);
    fd >= 0 && identity.is_some() && identity == sys::identity(fd)
}

/// Our descriptor, if it lies from `first` to `last`. A program that closes those must spare it.
pub fn among(first: Fd, last: Fd) -> Option<Fd> {
    let fd = FILE.get()?.fd.load(Relaxed);
    ((first..=last).contains(&fd) && is_behind(fd)).then_some(fd)
}

/// The descriptor. Its number may have come to mean one of the program's files, so it is checked.
pub fn fd() -> Fd {
    let file = file();
    let fd = file.fd.load(Relaxed);
    if checked::descriptor(fd, || is_behind(fd)) {
        return fd;
    }
    let Some(fd) = find_elsewhere(file.usual_fd, &file.name).filter(|&fd| is_behind(fd)) else {
        let message = format!("the emulated GPU has lost its memory, which was descriptor {fd}");
        exit(CANNOT_EMULATE, &message)
    };
    let fd = settle(fd, file.usual_fd);
    file.fd.store(fd, Relaxed);
    fd
}

/// Opens the file anew, with a position and locks of its own.
pub fn reopen(flags: i32) -> Result<Fd> {
    let path = CString::new(format!("/proc/thread-self/fd/{}", fd())).unwrap_or_default();
    sys::open(&path, flags)
}
