//! How settings reach an emulated process: through its environment, which its children inherit.

use std::env;
use std::ffi::{CStr, OsString};
use std::path::{self, PathBuf};

use crate::{Fault, FaultError, Profile, ProfileError};

/// Names the file to which each driver call is appended, as `label`, `call`, `details` and `result`
/// with tabs between them.
pub const DRIVER_LOG_VARIABLE: &str = "HSA_STRESS_DRIVER_LOG";
/// Holds the text of the [`Profile`].
pub const PROFILE_VARIABLE: &str = "HSA_STRESS_DRIVER_PROFILE";
/// Says where the device is. A process that finds it empty makes a new device, and fills it in for
/// its descendants.
pub const DEVICE_VARIABLE: &str = "HSA_STRESS_DRIVER_DEVICE";
/// Holds the [`Fault`]s that count every call, with commas between them.
pub const FAULTS_VARIABLE: &str = "HSA_STRESS_DRIVER_FAULTS";
/// Holds `skip` for [`Kernels::Skip`].
const KERNELS_VARIABLE: &str = "HSA_STRESS_DRIVER_KERNELS";
/// Names the file of [`Launch::journal`].
const JOURNAL_VARIABLE: &str = "HSA_STRESS_DRIVER_JOURNAL";

/// `int (const char *spec)`: arms a [`Fault`] that counts, from now, the calls made inside a scope.
/// Null disarms all such faults. Returns 0, or -1 for a bad spec.
pub const INJECT_SYMBOL: &CStr = c"hsa_stress_driver_inject";
/// `void (const char *label)`: the calling thread is now inside the scope `label`, which must stay
/// valid until the next call. Null leaves the scope.
pub const SCOPE_SYMBOL: &CStr = c"hsa_stress_driver_scope";
/// `void (bool spared)`: whether faults only count the calling thread's calls, and fail none.
pub const SPARE_SYMBOL: &CStr = c"hsa_stress_driver_spare";
/// `uint64_t (void)`: how many of the calling thread's driver calls injection has failed.
pub const INJECTED_SYMBOL: &CStr = c"hsa_stress_driver_injected";
/// `uint64_t (void)`: how many of the process's faults, armed or disarmed, have failed no call.
pub const UNFIRED_SYMBOL: &CStr = c"hsa_stress_driver_unfired";
/// `void (bool spins)`: this thread starts or ends a call that may spin until a GPU has worked. That
/// only saves time: the queues are polled often during the call, and seldom after it.
pub const SPIN_SYMBOL: &CStr = c"hsa_stress_driver_spin";
/// `void (void (*observer)(const char *line))`: from now on `observer` is called with a line for each
/// event, on the thread that caused it. It must make no driver call. The fields have tabs between them:
///
/// - `call`, its name, its details, and its error or nothing;
/// - `reference`, its kind, a number for it, how its count has changed, a number for its buffer, and
///   the buffer's bytes of VRAM and of GTT;
/// - `buffer`, as a KFD handle is made: the buffer's number, its bytes, its address on the GPUs, and the
///   index of the GPU if it is VRAM;
/// - `usage`, the bytes of the host's memory that all processes have taken, the index of a GPU, the
///   bytes of its VRAM that they have taken, and the most that they may;
/// - `fault`, the index of a GPU, and the address that it could not reach;
/// - `skipped-kernel`.
pub const OBSERVE_SYMBOL: &CStr = c"hsa_stress_driver_observe";

/// The exit code of a process that dispatched a GPU kernel that the emulator does not recognise.
pub const KERNEL_DISPATCH_EXIT_CODE: i32 = 86;
/// The exit code of a process that gave the GPU a packet that the emulator does not know, or that
/// runs on a machine that cannot host the emulator. It is the command's "could not test".
pub const CANNOT_EMULATE_EXIT_CODE: i32 = 125;

/// What becomes of a GPU kernel that is neither ROCr's nor HIP's own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kernels {
    /// The process ends with [`KERNEL_DISPATCH_EXIT_CODE`].
    #[default]
    Refuse,
    /// It gets its scratch memory, and completes without effect.
    Skip,
}

/// The settings of an emulated process.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Launch {
    /// The machine to emulate.
    pub profile: Profile,
    /// Faults that count every call from the start of each process.
    pub faults: Vec<Fault>,
    /// Where to log driver calls.
    pub log: Option<PathBuf>,
    /// What becomes of the program's own kernels.
    pub kernels: Kernels,
    /// An absolute path to append each event of [`OBSERVE_SYMBOL`] to, except the calls. Three fields
    /// go before each: the process, the thread, and its [scope](SCOPE_SYMBOL) or nothing.
    pub journal: Option<PathBuf>,
}

/// Why the environment does not describe a [`Launch`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// The profile is invalid.
    #[error("{PROFILE_VARIABLE}: {0}")]
    Profile(#[from] ProfileError),
    /// A fault is invalid.
    #[error("{FAULTS_VARIABLE}: {0}")]
    Fault(#[from] FaultError),
}

impl Launch {
    /// Everything that a process needs in its environment, apart from `LD_PRELOAD`. Each process
    /// that is started with it has a new device, which it shares with its descendants.
    pub fn env(&self) -> Vec<(OsString, OsString)> {
        let faults: Vec<_> = self.faults.iter().map(Fault::to_string).collect();
        let kernels = match self.kernels {
            Kernels::Refuse => "",
            Kernels::Skip => "skip",
        };
        let journal = self.journal.clone().unwrap_or_default();
        let mut env = vec![
            (KERNELS_VARIABLE.into(), kernels.into()),
            (JOURNAL_VARIABLE.into(), journal.into()),
            (PROFILE_VARIABLE.into(), self.profile.to_string().into()),
            (FAULTS_VARIABLE.into(), faults.join(",").into()),
            (DEVICE_VARIABLE.into(), OsString::new()),
        ];
        if let Some(log) = &self.log {
            // The program may change folder before its first driver call.
            let log = path::absolute(log).unwrap_or_else(|_| log.clone());
            env.push((DRIVER_LOG_VARIABLE.into(), log.into()));
        }
        env
    }

    /// The settings of this process, if it is an emulated one.
    pub fn inherited() -> Option<Self> {
        env::var_os(PROFILE_VARIABLE).and_then(|_| Self::from_env().ok())
    }

    /// Reads back what [`env`](Self::env) gave this process. What is unset takes its default.
    pub fn from_env() -> Result<Self, LaunchError> {
        let profile = env::var(PROFILE_VARIABLE)
            .ok()
            .map(|text| Profile::parse(&text));
        let faults = env::var(FAULTS_VARIABLE).unwrap_or_default();
        let file = |name| Some(env::var_os(name).filter(|path| !path.is_empty())?.into());
        Ok(Self {
            profile: profile.transpose()?.unwrap_or_default(),
            faults: faults
                .split_terminator(',')
                .map(str::parse)
                .collect::<Result<_, _>>()?,
            log: file(DRIVER_LOG_VARIABLE),
            kernels: match env::var(KERNELS_VARIABLE).as_deref() {
                Ok("skip") => Kernels::Skip,
                _ => Kernels::Refuse,
            },
            journal: file(JOURNAL_VARIABLE),
        })
    }
}
