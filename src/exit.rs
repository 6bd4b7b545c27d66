//! The exit codes, which people script against.

use std::process::ExitCode;

use hsa_stress_supervisor::Conclusion;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Nothing new was found.
    Clean = 0,
    /// There is a finding.
    Finding = 1,
    /// Bad usage or input. clap uses the same code.
    Usage = 2,
    /// The device became unhealthy, and the run stopped.
    Unhealthy = 3,
    /// No runtime, no device, or nothing ran. `git bisect run` reads this as "skip".
    CannotTest = 125,
}

impl Exit {
    /// The code for a command that ended in `error`.
    pub(crate) fn of_error(error: &anyhow::Error) -> Self {
        if error.is::<CannotTest>() {
            Self::CannotTest
        } else if error.is::<hsa_stress_triage::Unhealthy>() {
            Self::Unhealthy
        } else {
            Self::Usage
        }
    }
}

impl From<Conclusion> for Exit {
    fn from(conclusion: Conclusion) -> Self {
        match conclusion {
            Conclusion::Clean => Self::Clean,
            Conclusion::Findings => Self::Finding,
            Conclusion::BadInput => Self::Usage,
            Conclusion::Unhealthy => Self::Unhealthy,
            Conclusion::CouldNotTest => Self::CannotTest,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// Marks an error as the machine's fault and not the input's: `result.context(CannotTest)`.
#[derive(Debug, thiserror::Error)]
#[error("cannot test")]
pub(crate) struct CannotTest;
