//! The command line. Each subcommand is a module with its `Args` and a `run`.

mod bench;
mod bisect;
mod check;
mod compare;
mod completions;
mod emulate;
mod fuzz;
mod import;
mod info;
mod known;
mod list;
mod profiles;
mod record;
mod report;
mod repro;
mod run;
mod shrink;
mod verbose;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use hsa_stress_report::ReportError;
use hsa_stress_scenario as scenario;
use hsa_stress_worker as worker;
use hsa_stress_write_error as write_error;

use crate::exit::Exit;

const EXIT_CODES: &str = "Exit codes: 0 nothing new found, 1 a finding, 2 bad usage or input, \
                          3 the device became unhealthy, 125 could not test.";

#[derive(Parser)]
#[command(version, about, after_help = EXIT_CODES, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    run: run::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run scenarios (the default command)
    #[command(after_help = EXIT_CODES)]
    Run(Box<run::Args>),
    /// List scenarios, a name a line
    List(list::Args),
    /// Validate scenarios, traces, known failures and profiles without running anything
    Check(check::Args),
    /// Print the JSON Schema of scenario files
    Schema,
    /// Show the stack in use and its memory, or why it cannot be used
    Info(info::Args),
    /// Run random scenarios, and write each new finding as a small scenario and as C
    Fuzz(fuzz::Args),
    /// Print the smallest scenario with the same finding
    Shrink(shrink::Args),
    /// Print a stand-alone C program that shows a scenario's finding
    Repro(repro::Args),
    /// Name the first runtime, or results folder, at which a scenario fails
    Bisect(bisect::Args),
    /// Print the built-in known failures, and an entry for each new bug of a results folder
    Known(known::Args),
    /// Time each call by pool, size, live objects and threads
    Bench(bench::Args),
    /// Show what changed between two folders of `run` or `bench`; exit 1 on a regression
    Compare(compare::Args),
    /// Merge results folders, and write their reports again
    Report(report::Args),
    /// Write a scenario from a program's HSA memory calls
    Record(record::Args),
    /// Print a scenario from an allocation trace of rocprofv3
    Import(import::Args),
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
            Self::Run(args) => run::run(*args),
            Self::List(args) => list::run(args),
            Self::Check(args) => check::run(args),
            Self::Schema => print(scenario::schema()).map(|()| Exit::Clean),
            Self::Info(args) => info::run(args),
            Self::Fuzz(args) => fuzz::run(args),
            Self::Shrink(args) => shrink::run(args),
            Self::Repro(args) => repro::run(args),
            Self::Bisect(args) => bisect::run(args),
            Self::Known(args) => known::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Compare(args) => compare::run(args),
            Self::Report(args) => report::run(args),
            Self::Record(args) => record::run(args),
            Self::Import(args) => import::run(args),
            Self::Emulate(args) => emulate::run(args),
            Self::Profiles(args) => profiles::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

/// The `hsa-stress` executable's `main`. Not a stable interface.
pub fn main() -> ExitCode {
    worker::run_if_asked();
    let exit = run_command_line().unwrap_or_else(|error| {
        // A reader that closes the pipe, as `head` does, has seen all that it wants.
        let pipe_closed = matches!(
            error.downcast_ref(),
            Some(ReportError::Stdout(cause)) if cause.kind() == io::ErrorKind::BrokenPipe
        );
        if !pipe_closed {
            report_error(&error);
        }
        Exit::of_error(&error)
    });
    exit.into()
}

fn run_command_line() -> Result<Exit> {
    let words = command_first(env::args_os().collect());
    let matches = without_empty_variables(Cli::command()).try_get_matches_from(words);
    let Cli { command, run } = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => {
            help.print().map_err(ReportError::Stdout)?;
            return Ok(Exit::Clean);
        }
    };
    // Where a sandbox forbids sockets, the libraries say it on their own standard error.
    let _ = write_error::listen();
    let exit = command.unwrap_or(Command::Run(Box::new(run))).run()?;
    write_error::check()?;
    Ok(exit)
}

/// A variable that is set to nothing, as CI systems leave them, counts as not set.
pub(crate) fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |arg: &clap::Arg| {
        arg.get_env()
            .and_then(env::var_os)
            .is_some_and(|value| value.is_empty())
    };
    command
        .mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg })
        .mut_subcommands(without_empty_variables)
}

/// Reads `--device hardware info` as `info --device hardware`, and not as a scenario called `info`.
fn command_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_command = |at: usize| {
        let only_options =
            |cli: Cli| cli.command.is_none() && cli.run.selection.scenarios.is_empty();
        words[at].to_str().is_some_and(Command::has_subcommand)
            && Cli::try_parse_from(&words[..at]).is_ok_and(only_options)
    };
    if let Some(at) = (2..words.len()).find(|&at| is_command(at)) {
        words[1..=at].rotate_right(1);
    }
    words
}

fn report_error(error: &anyhow::Error) {
    // With standard error closed too, the exit code is all that is left to say it.
    let _ = writeln!(io::stderr(), "error: {error:#}");
}

/// Writes to standard output. Unlike `print!`, it reports a closed pipe or a full disk.
fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = out.write_all(text.as_ref()).and_then(|()| out.flush());
    Ok(written.map_err(ReportError::Stdout)?)
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn options_may_come_before_the_command() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        let moved = command_first(words("x --tag run --offline list --long"));
        assert_eq!(moved, words("x list --tag run --offline --long"));
        for line in [
            "x run list",
            "x --tag info",
            "x a.toml info",
            "x emulate -- sh run",
        ] {
            assert_eq!(command_first(words(line)), words(line));
        }
    }
}
