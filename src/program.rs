//! Running a user's program on a stack, for `emulate` and `record`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::{env, path};

use anyhow::{Context, Result, bail};
use hsa_stress_audit::{Summary, audit};
use hsa_stress_emulator::{Kernels, Launch, SCOPE_SYMBOL};
use hsa_stress_report::words::count;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::Signals;
use tempfile::TempPath;

use crate::device::Device;
use crate::embedded::RECORDER;
use crate::exit::CannotTest;
use crate::note::note;
use crate::stack::Stack;

#[path = "../recorder/src/settings.rs"]
mod recorder;

/// The libraries that ROCr loads as it starts.
const TOOLS_VARIABLE: &str = "HSA_TOOLS_LIB";

const FORWARDED: [Signal; 4] = [Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];
/// A terminal sends these to the program itself.
const FROM_TERMINAL: [Signal; 2] = [Signal::INT, Signal::QUIT];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum KernelsArg {
    /// End the program, with exit code 86
    Refuse,
    /// Allocate its scratch memory, and let it complete without effect
    Skip,
}

#[derive(clap::Args)]
pub(crate) struct ProgramArgs {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    /// What an emulated GPU does with a kernel that is not one of ROCr's or HIP's own
    #[arg(long, value_enum, value_name = "WHAT", default_value = "refuse")]
    kernels: KernelsArg,
}

/// A program that is ready to start.
pub(crate) struct Program {
    pub(crate) command: Command,
    skips_kernels: bool,
    /// Where the emulated driver writes what it sees, if anyone wants to know.
    journal: Option<TempPath>,
}

impl ProgramArgs {
    /// With `is_checked`, the recorder and the driver note what an audit needs.
    pub(crate) fn on(&self, stack: &Stack, is_checked: bool) -> Result<Program> {
        let (name, arguments) = self.command.split_first().context("no program was given")?;
        let mut program = Program {
            command: Command::new(name),
            skips_kernels: self.kernels == KernelsArg::Skip,
            journal: None,
        };
        program.command.args(arguments).envs(stack.env.clone());
        if !program.skips_kernels && !is_checked {
            return Ok(program);
        }
        let Device::Emulated(emulated) = &stack.device else {
            bail!("--kernels skip needs an emulated device");
        };
        let journal = tempfile::NamedTempFile::with_prefix("hsa-stress-journal-");
        let journal = journal.context("cannot make a temporary file")?;
        let launch = Launch {
            kernels: match self.kernels {
                KernelsArg::Refuse => Kernels::Refuse,
                KernelsArg::Skip => Kernels::Skip,
            },
            journal: Some(path::absolute(journal.path())?),
            ..emulated.launch.clone()
        };
        program.command.envs(launch.env());
        if is_checked {
            program.record_in(journal.path())?;
            let scope = OsStr::from_bytes(SCOPE_SYMBOL.to_bytes());
            program.command.env(recorder::SCOPE_VARIABLE, scope);
        }
        program.journal = Some(journal.into_temp_path());
        Ok(program)
    }
}

impl Program {
    pub(crate) fn name(&self) -> &OsStr {
        self.command.get_program()
    }

    /// Whether there will be something to say once it has ended.
    pub(crate) fn has_journal(&self) -> bool {
        self.journal.is_some()
    }

    /// Has the recorder append the program's calls to `file`.
    pub(crate) fn record_in(&mut self, file: &Path) -> Result<()> {
        self.command
            .env(TOOLS_VARIABLE, tools(&RECORDER.path().context(CannotTest)?))
            // Otherwise a ROCr that finds rocprofiler-register may load no tool.
            .env("HSA_TOOLS_DISABLE_REGISTER", "1")
            .env(recorder::FILE_VARIABLE, path::absolute(file)?)
            .env_remove(recorder::SCOPE_VARIABLE);
        Ok(())
    }

    /// Waits for it through signals, so that stopping it still leaves a result. Returns its process
    /// ID, and how it ended.
    pub(crate) fn run(&mut self) -> Result<(u32, ExitStatus)> {
        // A signal that is ignored, as under `nohup`, stays so for the program only if we leave it.
        let ignored = ignored_signals()?;
        let caught = FORWARDED
            .into_iter()
            .chain(FROM_TERMINAL)
            .map(Signal::as_raw);
        let caught = caught.filter(|signal| ignored >> (signal - 1) & 1 == 0);
        let mut signals = Signals::new(caught.chain([Signal::CHILD.as_raw()]))?;
        let child = self.command.spawn();
        let mut child = child.map_err(|error| self.cannot_run(error))?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok((child.id(), status));
            }
            let received = signals.wait().filter_map(Signal::from_named_raw);
            for signal in received.filter(|signal| FORWARDED.contains(signal)) {
                kill_process(Pid::from_child(&child), signal)?;
            }
        }
    }

    pub(crate) fn cannot_run(&self, error: io::Error) -> anyhow::Error {
        anyhow::Error::new(error).context(format!("cannot run {}", self.name().display()))
    }

    /// Reads the journal of a program that has ended, and says how many kernels were skipped.
    pub(crate) fn conclude(&mut self) -> Result<Summary> {
        let Some(journal) = self.journal.take() else {
            return Ok(Summary::default());
        };
        let summary = File::open(&journal).and_then(|file| audit(BufReader::new(file)));
        let summary = summary.with_context(|| format!("cannot read {}", journal.display()))?;
        match summary.skipped_kernels {
            _ if !self.skips_kernels => {}
            0 => note("hsa-stress: skipped 0 kernels"),
            number => note(&format!(
                "hsa-stress: skipped {}, so what the program computed is meaningless",
                count(number, "kernel")
            )),
        }
        Ok(summary)
    }
}

/// A bit for each signal that this process ignores, from signal 1.
fn ignored_signals() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    Ok(u64::from_str_radix(mask.unwrap_or("0").trim(), 16)?)
}

/// The user's tools and then ours. ROCr splits the list at spaces, unless escaped.
fn tools(recorder: &Path) -> OsString {
    let mut list = env::var_os(TOOLS_VARIABLE).unwrap_or_default().into_vec();
    if !list.is_empty() {
        list.push(b' ');
    }
    for &byte in recorder.as_os_str().as_bytes() {
        if b" \"\\".contains(&byte) {
            list.push(b'\\');
        }
        list.push(byte);
    }
    OsString::from_vec(list)
}
