//! Which paths the driver answers for.

/// The trees that the driver provides, or hides so that a runtime finds no other accelerator.
/// A name that ends in a colon stands for all that begin with it.
const CLAIMED: [&str; 16] = [
    "dev/kfd",
    "dev/dri",
    "proc/modules",
    "sys/class/drm",
    "sys/class/kfd",
    "sys/devices/virtual/kfd",
    "sys/module/amdgpu",
    "sys/dev/char/226:",
    "sys/devices/pci00ae:",
    "sys/bus/pci/devices/00ae:",
    // WSL's way to the GPUs of Windows.
    "dev/dxg",
    // NPUs, such as a Ryzen AI's.
    "dev/accel",
    "sys/class/accel",
    "sys/dev/char/261:",
    // These make dmabufs, which our driver could not import.
    "dev/udmabuf",
    "dev/dma_heap",
];
/// A directory that lists the driver's entries alone. The machine's are still there by name.
const PCI_DEVICES: [&[u8]; 4] = [b"sys", b"bus", b"pci", b"devices"];
/// The most names in any of them.
const DEPTH: usize = 5;

fn is_claimed(names: &[&[u8]]) -> bool {
    CLAIMED.iter().any(|tree| {
        let mut names = names.iter();
        let mut wanted = tree.split('/').map(str::as_bytes);
        wanted.all(|wanted| {
            (names.next()).is_some_and(|name| {
                *name == wanted || (wanted.ends_with(b":") && name.starts_with(wanted))
            })
        })
    })
}

/// If an absolute path leads into a tree of the driver's, gives it without any detour on the way
/// there. It allocates nothing for other paths, which may come from a signal handler.
pub fn emulated_path(path: &[u8]) -> Option<Vec<u8>> {
    let (mut names, mut depth) = ([&b""[..]; DEPTH], 0usize);
    let mut ahead = path.strip_prefix(b"/")?.split(|&byte| byte == b'/');
    while let Some(name) = ahead.next() {
        match name {
            b"" | b"." => {}
            b".." => depth = depth.saturating_sub(1),
            _ if depth >= DEPTH => depth += 1,
            _ => {
                names[depth] = name;
                depth += 1;
                if is_claimed(&names[..depth]) {
                    return Some(join(names[..depth].iter().copied().chain(ahead)));
                }
            }
        }
    }
    (names.get(..depth)? == PCI_DEVICES).then(|| join(PCI_DEVICES))
}

fn join<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    Vec::from_iter(names.into_iter().flat_map(|name| [b"/", name].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_claimed_however_it_is_spelt() {
        for (path, expected) in [
            ("/dev/kfd", Some("/dev/kfd")),
            ("//dev/.//dxg/", Some("/dev/dxg/")),
            (
                "/../a/b/c/d/e/f/../../../../../../dev/dri/../kfd",
                Some("/dev/dri/../kfd"),
            ),
            (
                "/sys/bus/pci/devices/00ae:03:00.0/vendor",
                Some("/sys/bus/pci/devices/00ae:03:00.0/vendor"),
            ),
            ("/sys/bus/pci/devices/0000:03:00.0", None),
            ("/sys/bus/pci/devices/", Some("/sys/bus/pci/devices")),
            ("/sys/bus/pci/devices/..", None),
            ("/dev/kfd2", None),
            ("/dev", None),
            ("/tmp/dev/kfd", None),
            ("dev/kfd", None),
        ] {
            assert_eq!(
                emulated_path(path.as_bytes()).as_deref(),
                expected.map(str::as_bytes),
                "{path}"
            );
        }
        assert!(CLAIMED.iter().all(|tree| tree.split('/').count() <= DEPTH));
    }
}
