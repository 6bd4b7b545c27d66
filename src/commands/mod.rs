//! The command line. Each subcommand is a module with its `Args` and a `run`.

mod completions;
mod emulate;
mod profiles;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::exit::Exit;

const EXIT_CODES: &str = "Exit codes: 0 nothing new found, 1 a finding, 2 bad usage or input, \
                          3 the device became unhealthy, 125 could not test.";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run any program on an emulated GPU
    Emulate(emulate::Args),
    /// List the emulator's built-in profiles, or print one to copy and edit
    Profiles(profiles::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> Result<Exit> {
        match self {
            Self::Emulate(args) => emulate::run(args),
            Self::Profiles(args) => profiles::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

/// The `hsa-stress` executable's `main`. Not a stable interface.
pub fn main() -> ExitCode {
    let exit = Cli::parse().command.run().unwrap_or_else(|error| {
        // With standard error closed too, the exit code is all that is left to say it.
        let _ = writeln!(io::stderr(), "error: {error:#}");
        Exit::of_error(&error)
    });
    exit.into()
}

/// Writes to standard output. Unlike `print!`, it reports a closed pipe or a full disk.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = out.write_all(text.as_ref()).and_then(|()| out.flush());
    anyhow::Context::context(written, "cannot write to standard output")
}

#[test]
fn the_command_line_is_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
