//! Writes [`Launch::journal`](hsa_stress_emulator::Launch::journal).

use std::sync::Arc;

use hsa_stress_emulator::driver::Driver;

use crate::control;
use crate::linux::Output;

/// Has the driver's events written to `journal` from now on.
pub fn follow(driver: &Driver, journal: &Arc<Output>) {
    let journal = Arc::clone(journal);
    driver.observe(Box::new(move |event| {
        if event.starts_with("call\t") {
            return;
        }
        // SAFETY: `gettid` takes no argument and touches no memory.
        let (process, thread) = (std::process::id(), unsafe {
            libc::syscall(libc::SYS_gettid)
        });
        control::as_caller(|caller| {
            let scope = caller.scope.unwrap_or("").replace(char::is_control, " ");
            journal.append(&format!("{process}\t{thread}\t{scope}\t{event}\n"));
        });
    }));
}
