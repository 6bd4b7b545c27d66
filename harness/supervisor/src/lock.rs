//! Locks on GPUs, shared between every hsa-stress process that uses the same folder.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use hsa_stress_scenario::{Check, Op, Scenario, walk};

use super::Device;

/// Locks the device's GPUs, waiting if need be. They are held until the files are dropped.
///
/// A scenario that fills a GPU or counts its memory locks it exclusively; others share it.
pub fn acquire(device: &Device, scenario: &Scenario) -> io::Result<Vec<File>> {
    let fills = walk(&scenario.steps)
        .any(|step| matches!(&step.op, Op::Alloc(keys) | Op::Create(keys) if keys.until.is_some()));
    let exclusive = fills || scenario.runs(Check::Leak) || scenario.runs(Check::Cost);
    let mut locks = Vec::new();
    // Every process locks in sorted order, which rules out deadlock.
    for address in BTreeSet::from_iter(&device.shared_gpus) {
        let name = format!("hsa-stress-{address}.lock");
        let path = device.lock_folder.join(name);
        let named =
            |e: io::Error| io::Error::new(e.kind(), format!("cannot lock {}: {e}", path.display()));
        let file = open(&path).map_err(named)?;
        let lock = if exclusive {
            File::lock
        } else {
            File::lock_shared
        };
        lock(&file).map_err(named)?;
        locks.push(file);
    }
    Ok(locks)
}

/// Opens a lock file that another user may have made, or makes one that others can open.
fn open(path: &Path) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    match File::create_new(path) {
        Ok(file) => file
            .set_permissions(Permissions::from_mode(0o666))
            .map(|()| file),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => File::options()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW)
            .open(path),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use hsa_stress_scenario::Source;

    use super::*;

    /// Whether another process could share the GPU while `header`'s scenario holds it.
    fn can_share(header: &str) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let device = Device {
            shared_gpus: vec!["0000:03:00.0".into()],
            lock_folder: folder.path().join("locks"),
            ..Device::default()
        };
        let text = format!("{header}\nsteps = [{{ op = 'alloc', name = 'a', size = 1 }}]");
        let trial = Source::new("t", text).trials().unwrap().remove(0);
        let _held = acquire(&device, &trial.scenario).unwrap();
        let other = open(&device.lock_folder.join("hsa-stress-0000:03:00.0.lock")).unwrap();
        assert!(other.try_lock().is_err());
        other.try_lock_shared().is_ok()
    }

    #[test]
    fn counting_memory_locks_a_gpu_exclusively() {
        assert!(!can_share(""));
        assert!(can_share("checks = ['status']"));
    }
}
