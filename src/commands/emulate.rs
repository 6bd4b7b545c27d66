//! `hsa-stress emulate`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::device::{DeviceSpec, Emulated};
use crate::exit::Exit;
use crate::stack::StackArgs;

#[derive(clap::Args)]
#[command(
    after_help = "The runtime's folder comes first on the program's LD_LIBRARY_PATH, and \
                        HSA_RUNTIME_LIBRARY names its library. The exit code is the program's."
)]
pub(super) struct Args {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    stack: StackArgs,
}

/// Becomes the program, so that its signals, terminal and exit status are its own.
pub(super) fn run(mut args: Args) -> Result<Exit> {
    match args.stack.device {
        DeviceSpec::Auto => args.stack.device = DeviceSpec::Emulated(Emulated::default().name),
        DeviceSpec::Hardware => bail!("`emulate` needs --device emulated or emulated:PROFILE"),
        DeviceSpec::Emulated(_) => {}
    }
    let stack = args.stack.resolve()?;
    let (program, arguments) = args.command.split_first().context("no program was given")?;
    let failure = Command::new(program).args(arguments).envs(stack.env).exec();
    Err(failure).with_context(|| format!("cannot run {}", program.display()))
}
