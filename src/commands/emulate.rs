//! `hsa-stress emulate`.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, ExitStatus};

use anyhow::{Result, anyhow, bail};
use hsa_stress_audit::{Ending, Summary};
use hsa_stress_emulator::{CANNOT_EMULATE_EXIT_CODE, KERNEL_DISPATCH_EXIT_CODE};
use hsa_stress_report::words::printable_lines;
use hsa_stress_supervisor::Symbols;
use signal_hook::consts::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
use signal_hook::low_level::signal_name;

use crate::device::{DeviceSpec, Emulated};
use crate::exit::{CannotTest, Exit};
use crate::program::ProgramArgs;
use crate::stack::{Stack, StackArgs};

/// The signals of a program that went wrong, and was not merely told to stop.
const CRASHES: [i32; 5] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV];

#[derive(clap::Args)]
#[command(
    after_help = "The runtime's folder comes first on the program's LD_LIBRARY_PATH, and \
                        HSA_RUNTIME_LIBRARY names its library. The exit code is the program's. With \
                        --check it is 1 on a finding, and 125 if the runtime was never started."
)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArgs,

    /// Check the program's memory calls, and at its end report the peaks, what was never freed and
    /// what leaked
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    stack: StackArgs,
}

pub(super) fn run(mut args: Args) -> Result<Exit> {
    match args.stack.device {
        DeviceSpec::Auto => args.stack.device = DeviceSpec::Emulated(Emulated::default().name),
        DeviceSpec::Hardware => bail!("`emulate` needs --device emulated or emulated:PROFILE"),
        DeviceSpec::Emulated(_) => {}
    }
    let stack = args.stack.resolve()?;
    let mut program = args.program.on(&stack, args.check)?;
    if !program.has_journal() {
        // Becomes the program, so that its signals, terminal and exit status are its own.
        let failure = program.command.exec();
        return Err(program.cannot_run(failure));
    }
    let (process, status) = program.run()?;
    hsa_stress_write_error::check()?;
    let mut summary = program.conclude()?;
    if args.check {
        let name = program.name().display().to_string();
        if summary.processes.is_empty() {
            let why = anyhow!("{name} never started the runtime ({status})");
            return Err(why.context(CannotTest));
        }
        let crash = status.signal().filter(|signal| CRASHES.contains(signal));
        let stops = [KERNEL_DISPATCH_EXIT_CODE, CANNOT_EMULATE_EXIT_CODE];
        summary.ending = Ending {
            process,
            crash: crash.and_then(signal_name),
            is_early: status.code().is_none_or(|code| stops.contains(&code)),
        };
        report(&summary, &name, status, &stack);
        if summary.findings() > 0 {
            return Ok(Exit::Finding);
        }
    }
    // As a shell reports a signal.
    process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

/// Standard output is the program's.
fn report(summary: &Summary, name: &str, status: ExitStatus, stack: &Stack) {
    let mut symbols = Symbols::default();
    let sections = summary.text(|path, offset| symbols.frame(path, offset));
    let text = format!(
        "\nChecked {name} ({status}), with {stack} (an emulated GPU, not hardware)\n{sections}"
    );
    let _ = writeln!(io::stderr(), "{}", printable_lines(&text));
}
