//! Starts each program on a newer C library than the host's, for a runtime that needs one.
//!
//! A C library works only with the loader that it was built with, and a program names the host's
//! loader. So the newer C library cannot go on `LD_LIBRARY_PATH`. This library goes in `LD_AUDIT`
//! instead, which the host's loader opens before any of the program's libraries. It then maps the
//! newer loader and jumps to it, and that loader starts the program afresh.
//!
//! No `execve` is involved, so `/proc/self/exe` and the command line remain the program's own.
//! Children inherit `LD_AUDIT`, however they are started. One that loses it runs on the host's
//! libraries alone, never on a mixture.

#![allow(unsafe_code, reason = "replaces the process's loader")]

mod image;
mod settings;

use std::cell::Cell;
use std::error::Error;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{env, mem, process, slice};

use elf::endian::NativeEndian;
use elf::{ElfStream, abi};

use image::Image;
use settings::{FOLDERS_VARIABLE, HOST_LOADER};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const AUDIT_VARIABLE: &str = "LD_AUDIT";

/// What a shell exits with when it cannot start a program.
const CANNOT_START: i32 = 126;

/// Tells a loader that this library audits nothing, in the processes that it leaves alone.
#[unsafe(no_mangle)]
pub extern "C" fn la_version(_: c_uint) -> c_uint {
    0
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn(c_int, *const *const c_char) = on_load;

/// Runs twice in a process: as the host loader's audit library, then preloaded by the newer loader.
extern "C" fn on_load(count: c_int, arguments: *const *const c_char) {
    // SAFETY: glibc passes each constructor the program's argument count and vector.
    let arguments = unsafe { slice::from_raw_parts(arguments, count as usize) };
    if let Some(folders) = env::var_os(FOLDERS_VARIABLE)
        && let Err(error) = start(&folders, arguments)
    {
        let folders = folders.display();
        eprintln!("hsa-stress: cannot start a program on the C library in {folders}: {error}");
        process::exit(CANNOT_START);
    }
}

fn start(folders: &OsStr, arguments: &[*const c_char]) -> Result<()> {
    unsafe extern "C" {
        /// Defined by the loader. A variable would not do, as a program may hold a copy of it.
        fn _dl_mcount();
    }
    let running_loader = file_holding(_dl_mcount as *const c_void)?.canonicalize()?;
    let this_library = file_holding(on_load as *const c_void)?;
    let libc_folder = env::split_paths(folders).next().unwrap_or_default();
    let newer_loader = libc_folder.join(Path::new(HOST_LOADER).file_name().unwrap_or_default());

    if running_loader == newer_loader.canonicalize()? {
        let audit = join([this_library.as_os_str(), &other_auditors(&this_library)]);
        set_auditors(&audit)?;
    } else if running_loader == Path::new(HOST_LOADER).canonicalize()?
        && let Some(program) = program(&running_loader, arguments)
    {
        let options = loader_options(folders, &this_library, &program)?;
        let mut command = vec![leak(newer_loader.clone().into())?];
        for option in options {
            command.push(leak(option)?);
        }
        if let Some((&name, rest)) = arguments.split_first() {
            command.extend([c"--argv0".as_ptr(), name, leak(program.into())?]);
            command.extend(rest);
            // A loader that audits fixes the size of thread-local storage too early for some
            // programs, so this library is left out until its second run.
            set_auditors(&other_auditors(&this_library))?;
            Image::map(&newer_loader)?.enter(&command, environment())?;
        }
    }
    Ok(())
}

/// The file from which `address` was loaded.
fn file_holding(address: *const c_void) -> Result<PathBuf> {
    // SAFETY: `Dl_info` holds only pointers, and `dladdr` sets its file name to a C string that
    // lives as long as that file stays loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr(address, &mut info) == 0 || info.dli_fname.is_null() {
            return Err("the loader does not know its own files".into());
        }
        Ok(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// The program for the newer loader to start, unless it must stay with the host's.
fn program(running_loader: &Path, arguments: &[*const c_char]) -> Option<PathBuf> {
    let mut program = env::current_exe().ok()?;
    if program == running_loader {
        // Whoever runs a loader by name has chosen it. `ldd` does so only to list libraries.
        env::var_os("LD_TRACE_LOADED_OBJECTS")?;
        // SAFETY: each argument is a C string.
        program =
            OsStr::from_bytes(unsafe { CStr::from_ptr(*arguments.first()?) }.to_bytes()).into();
    }
    File::open(&program).is_ok().then_some(program)
}

fn loader_options(folders: &OsStr, this_library: &Path, program: &Path) -> Result<Vec<OsString>> {
    let (own_folder, own_name) = (this_library.parent())
        .zip(this_library.file_name())
        .ok_or("this library has no folder")?;
    // A program's RPATH outranks the library path, and may lead to the host's C library. It is
    // searched after the newer libraries instead.
    let rpath = rpath(program);
    let search_path = join([
        folders,
        rpath.as_deref().unwrap_or_default(),
        &env::var_os("LD_LIBRARY_PATH").unwrap_or_default(),
        own_folder.as_os_str(),
    ]);
    // `--preload` splits at spaces, so it gets a bare name.
    let mut options = vec![
        "--library-path".into(),
        search_path,
        "--preload".into(),
        own_name.into(),
    ];
    if rpath.is_some() {
        // The loader's name for the main program is the empty string.
        options.extend(["--inhibit-rpath".into(), OsString::new()]);
    }
    Ok(options)
}

/// The program's `DT_RPATH`, unless a `DT_RUNPATH` overrides it.
fn rpath(program: &Path) -> Option<OsString> {
    let mut elf = ElfStream::<NativeEndian, _>::open_stream(File::open(program).ok()?).ok()?;
    let dynamic = elf.dynamic().ok()??;
    let find = |tag| dynamic.iter().find(|entry| entry.d_tag == tag);
    let entry = find(abi::DT_RPATH).filter(|_| find(abi::DT_RUNPATH).is_none())?;
    let strings = *elf.section_header_by_name(".dynstr").ok()??;
    let strings = elf.section_data_as_strtab(&strings).ok()?;
    Some(OsStr::from_bytes(strings.get_raw(entry.d_val() as usize).ok()?).into())
}

/// The process's array of `NAME=VALUE` strings.
fn environment() -> &'static [Cell<*const c_char>] {
    unsafe extern "C" {
        static environ: *const Cell<*const c_char>;
    }
    // SAFETY: `environ` is a writable array that ends in null. The program has not started yet, so
    // nothing else moves or changes it.
    unsafe {
        let count = (0..).take_while(|&index| !(*environ.add(index)).get().is_null());
        slice::from_raw_parts(environ, count.count())
    }
}

/// Sets `LD_AUDIT` in place. A program may have a `setenv` of its own, as Bash does, which does not
/// work this early.
fn set_auditors(list: &OsStr) -> Result<()> {
    let prefix = format!("{AUDIT_VARIABLE}=");
    for slot in environment() {
        // SAFETY: each entry of the environment is a C string.
        let variable = unsafe { CStr::from_ptr(slot.get()) };
        if variable.to_bytes().starts_with(prefix.as_bytes()) {
            slot.set(leak(OsString::from_iter([prefix.as_ref(), list]))?);
        }
    }
    Ok(())
}

fn other_auditors(this_library: &Path) -> OsString {
    let all = env::var_os(AUDIT_VARIABLE).unwrap_or_default();
    let mut others: Vec<_> = env::split_paths(&all).collect();
    others.retain(|other| other.file_name() != this_library.file_name());
    join(others.iter().map(|other| other.as_os_str()))
}

/// Joins lists with colons. An empty entry would mean the current folder.
fn join<'a>(lists: impl IntoIterator<Item = &'a OsStr>) -> OsString {
    let lists: Vec<_> = lists.into_iter().filter(|list| !list.is_empty()).collect();
    lists.join(OsStr::new(":"))
}

/// A C string that lasts as long as the process.
fn leak(text: OsString) -> Result<*const c_char> {
    Ok(CString::new(text.into_vec())?.into_raw())
}
