//! The environment variables that a scenario may set.
//!
//! People run scenarios from strangers' bug reports, so this is a closed list, and nothing on it
//! makes the runtime load code or write a file.

use std::fmt;
use std::str::FromStr;

keywords! {
    /// One of the runtime's tuning variables.
    pub enum Tuning: "tuning variable" {
        CheckUserptr = "HSA_CHECK_USERPTR",
        DisableCache = "HSA_DISABLE_CACHE",
        DisableFragmentAllocator = "HSA_DISABLE_FRAGMENT_ALLOCATOR",
        EnableInterrupt = "HSA_ENABLE_INTERRUPT",
        EnableIpcModeLegacy = "HSA_ENABLE_IPC_MODE_LEGACY",
        EnablePeerSdma = "HSA_ENABLE_PEER_SDMA",
        EnableSdma = "HSA_ENABLE_SDMA",
        EnableSdmaGang = "HSA_ENABLE_SDMA_GANG",
        ForceFineGrainPcie = "HSA_FORCE_FINE_GRAIN_PCIE",
        ForceSdmaSize = "HSA_FORCE_SDMA_SIZE",
        MaxVaAlign = "HSA_MAX_VA_ALIGN",
        NoScratchReclaim = "HSA_NO_SCRATCH_RECLAIM",
        SvmGuardPages = "HSA_SVM_GUARD_PAGES",
        UseSvm = "HSA_USE_SVM",
        UserptrForPagedMem = "HSA_USERPTR_FOR_PAGED_MEM",
        Xnack = "HSA_XNACK",
    }
}

/// A tuning variable's value. All of them take a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TuningValue(pub u32);

/// A value that is not a number.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("tuning variables take a number, such as 0 or 1, not `{0}`")]
pub struct NotANumber(String);

impl FromStr for TuningValue {
    type Err = NotANumber;

    fn from_str(text: &str) -> Result<Self, NotANumber> {
        text.trim()
            .parse()
            .map(Self)
            .map_err(|_| NotANumber(text.to_owned()))
    }
}

impl fmt::Display for TuningValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

text_form!(TuningValue, "a number", { "type": ["integer", "string"] });
