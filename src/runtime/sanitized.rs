//! A runtime that was built with a sanitizer: finding the sanitizer's library, and its options.

use std::env::{self, consts::ARCH};
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use elf::ElfStream;
use elf::endian::AnyEndian;
use hsa_stress_protocol::sanitizer::Sanitizer;

use super::loading::Listing;

type Elf = ElfStream<AnyEndian, File>;

/// The sanitizer that `library` or one of its dependencies needs, if any, and the file that holds it.
pub(super) fn find(library: &Path, listing: &Listing) -> Result<Option<(Sanitizer, PathBuf)>> {
    let mut elf = (File::open(library).ok()).and_then(|file| Elf::open_stream(file).ok());
    for sanitizer in Sanitizer::ALL {
        let short = sanitizer.abbreviation();
        let stems = [format!("lib{short}.so"), format!("libclang_rt.{short}")];
        let is_its = |name: &str| stems.iter().any(|stem| name.starts_with(stem));
        let mut files = listing.files.iter();
        let found = files.find(|it| is_its(&it.file_name().unwrap_or_default().to_string_lossy()));
        let lacking = listing.lacking.iter().find(|name| is_its(name));
        // By default clang links a sanitizer into programs alone.
        let is_unlinked = |elf| imports(elf, &format!("__{short}_init")) == Some(true);
        let names = match lacking {
            Some(name) => vec![name.clone()],
            None if found.is_some() || elf.as_mut().is_some_and(is_unlinked) => {
                vec![
                    format!("{}-{ARCH}.so", stems[1]),
                    format!("{}.so", stems[1]),
                ]
            }
            None => continue,
        };
        let file = (found.cloned()).or_else(|| from_clang(elf.as_mut()?, &names));
        let file = file.with_context(|| {
            format!(
                "{} was built with {sanitizer}, whose library {} cannot be found\n  \
                 remedy: link with the shared one, as gcc does and clang does with -shared-libsan, \
                 and put its folder on LD_LIBRARY_PATH",
                library.display(),
                names[0]
            )
        })?;
        return Ok(Some((sanitizer, file)));
    }
    Ok(None)
}

fn imports(elf: &mut Elf, name: &str) -> Option<bool> {
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let mut undefined = symbols.iter().filter(|it| it.is_undefined());
    Some(undefined.any(|it| names.get(it.st_name as usize).is_ok_and(|it| it == name)))
}

/// Asks the clang that built a library, as near as that can be told, for one of its own files.
fn from_clang(elf: &mut Elf, names: &[String]) -> Option<PathBuf> {
    let section = *elf.section_header_by_name(".comment").ok()??;
    let comment = String::from_utf8_lossy(elf.section_data(&section).ok()?.0);
    let (vendor, version) = comment.split_once("clang version ")?;
    let major: u32 = version.split('.').next()?.parse().ok()?;
    let rocm = env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
    let amds = vendor
        .ends_with("AMD ")
        .then(|| rocm.join("llvm/bin/clang"));
    let others = [format!("clang-{major}").into(), "clang".into()];
    amds.into_iter().chain(others).find_map(|clang| {
        names.iter().find_map(|name| {
            let mut ask = Command::new(&clang);
            let answer = ask.arg(format!("-print-file-name={name}")).output().ok()?;
            // It repeats a name that it cannot find.
            let file = PathBuf::from(String::from_utf8(answer.stdout).ok()?.trim_end());
            file.is_absolute().then_some(file)
        })
    })
}

/// Sees that a program can start with the sanitizer's `file` loaded, as `env` has it.
pub(super) fn try_out(file: &Path, env: Vec<(OsString, OsString)>) -> Result<()> {
    let ran = Command::new("/bin/sh").args(["-c", ":"]).envs(env).output();
    let ran = ran.context("cannot run /bin/sh")?;
    let said = String::from_utf8_lossy(&ran.stderr);
    let said = String::from_iter(said.lines().take(3).map(|line| format!("\n  {line}")));
    ensure!(
        ran.status.success(),
        "the runtime needs the sanitizer {}, with which even a shell ends with {}{said}\n  \
         remedy: lift any `ulimit -v` or `ulimit -d`, check the sanitizer's options, or build with \
         a newer compiler",
        file.display(),
        ran.status
    );
    Ok(())
}

/// The sanitizer's options for a program that was not built with it.
pub(super) fn options(sanitizer: Sanitizer) -> OsString {
    let own = match sanitizer {
        // Our libraries come before it. Its search for leaks would judge the program too.
        Sanitizer::Address => "verify_asan_link_order=0:detect_leaks=0",
        // It sees the C library's copies in the program and the emulator, but not their locks. The
        // runtime leaves a thread unjoined unless it is shut down.
        Sanitizer::Thread => {
            "ignore_interceptors_accesses=1:report_thread_leaks=0:atexit_sleep_ms=0"
        }
    };
    // A request that is too large fails, as it does without a sanitizer.
    format!("allocator_may_return_null=1:{own}").into()
}
