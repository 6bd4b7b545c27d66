//! Locks on GPUs, shared between every hsa-stress process that uses the same folder.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use hsa_stress_scenario::{Check, Op, Scenario, walk};

use super::Device;

/// Waits for the device's GPUs. They are held until the files are dropped.
///
/// A scenario that fills a GPU or counts its memory takes it alone; others share it.
pub fn take(device: &Device, scenario: &Scenario) -> io::Result<Vec<File>> {
    let fills = walk(&scenario.steps)
        .any(|step| matches!(&step.op, Op::Alloc(keys) | Op::Create(keys) if keys.until.is_some()));
    let alone = fills || scenario.runs(Check::Leak) || scenario.runs(Check::Cost);
    // One order for everybody rules out deadlock.
    let addresses: std::collections::BTreeSet<&String> = device.shared_gpus.iter().collect();
    let lock = |address| {
        let path = device
            .lock_folder
            .join(format!("hsa-stress-{address}.lock"));
        let locked = open(&path).and_then(|file| {
            if alone {
                file.lock()
            } else {
                file.lock_shared()
            }
            .map(|()| file)
        });
        locked.map_err(|e| io::Error::new(e.kind(), format!("cannot lock {}: {e}", path.display())))
    };
    addresses.into_iter().map(lock).collect()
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
        let _held = take(&device, &trial.scenario).unwrap();
        let other = open(&device.lock_folder.join("hsa-stress-0000:03:00.0.lock")).unwrap();
        assert!(other.try_lock().is_err());
        other.try_lock_shared().is_ok()
    }

    #[test]
    fn counting_memory_takes_a_gpu_alone() {
        assert!(!can_share(""));
        assert!(can_share("checks = ['status']"));
    }
}
