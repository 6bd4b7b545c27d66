//! `hsa-stress record`.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail};
use hsa_stress_trace::{Cause, RECORDING_HEADER, Trace, is_trace};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::import::print_notes;
use crate::embedded::RECORDER;
use crate::exit::{CannotTest, Exit};
use crate::stack::StackArgs;

/// The libraries that ROCr loads as it starts.
const TOOLS_VARIABLE: &str = "HSA_TOOLS_LIB";
/// The file that the recorder appends to.
const RECORDING_VARIABLE: &str = "HSA_STRESS_RECORDING";
const RECORDING_EXTENSION: &str = "jsonl";

#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 the program succeeded, 1 it failed or crashed (its calls are \
                        kept), 2 the recording could not be written, 125 it made no HSA memory call."
)]
pub(super) struct Args {
    /// The scenario to write; or, if it ends in .jsonl, a recording of any length that `run`
    /// streams
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    stack: StackArgs,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let output = &args.output;
    let keep_recording = output
        .extension()
        .is_some_and(|end| end.eq_ignore_ascii_case(RECORDING_EXTENSION));
    if output.is_dir() || (is_trace(output) && !keep_recording) {
        bail!(
            "cannot write {}: name a .toml or a .{RECORDING_EXTENSION} file",
            output.display()
        );
    }
    let (program, arguments) = args.command.split_first().context("no program was given")?;
    let stack = args.stack.resolve()?;
    let tools = tools(&RECORDER.path().context(CannotTest)?);

    // The recording grows beside the output, where it outlives even a kill of this process, and
    // an earlier output stays whole until there is a new one.
    let recording =
        output.with_added_extension(format!("{}.{RECORDING_EXTENSION}", std::process::id()));
    fs::write(&recording, RECORDING_HEADER)
        .with_context(|| format!("cannot write {}", output.display()))?;
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGHUP])?;
    let child = Command::new(program)
        .args(arguments)
        .envs(stack.env.clone())
        .env(TOOLS_VARIABLE, tools)
        // Otherwise a ROCr that finds rocprofiler-register may load no tool.
        .env("HSA_TOOLS_DISABLE_REGISTER", "1")
        .env(RECORDING_VARIABLE, std::path::absolute(&recording)?)
        .spawn()
        .inspect_err(|_| _ = fs::remove_file(&recording))
        .with_context(|| format!("cannot run {}", program.display()))?;
    let status = wait(child, &mut signals)?;
    hsa_stress_write_error::check().map_err(|error| {
        let recording = recording.display();
        anyhow!("{error}; the calls that were recorded are in {recording}")
    })?;

    let trace = match Trace::read(&recording) {
        Err(ref error) if let Cause::Empty(notes) = &*error.cause => {
            print_notes(notes);
            fs::remove_file(&recording)?;
            let why = anyhow!(
                "{} made no HSA memory call that can be replayed ({status})",
                program.display()
            );
            return Err(why.context(CannotTest));
        }
        other => other?,
    };
    print_notes(trace.notes());
    let saved = if keep_recording {
        fs::rename(&recording, output).map_err(Into::into)
    } else {
        write_scenario(&trace, program, output).and_then(|()| Ok(fs::remove_file(&recording)?))
    };
    saved.with_context(|| {
        format!(
            "cannot write {}, so the calls stay in {}",
            output.display(),
            recording.display()
        )
    })?;

    let mut messages = io::stderr();
    let (steps, output) = (trace.steps(), output.display());
    let _ = writeln!(messages, "recorded {steps} steps in {output}, from {stack}");
    if status.success() {
        return Ok(Exit::Clean);
    }
    let _ = writeln!(messages, "{} failed ({status})", program.display());
    Ok(Exit::Finding)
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

/// Waits for the program through any signal, so that stopping it still leaves a scenario. A
/// terminal sends Ctrl-C to both processes; `SIGTERM` and `SIGHUP` are forwarded.
fn wait(mut child: Child, signals: &mut Signals) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for signal in signals.wait() {
            match signal {
                SIGTERM => kill_process(Pid::from_child(&child), Signal::TERM)?,
                SIGHUP => kill_process(Pid::from_child(&child), Signal::HUP)?,
                _ => {}
            }
        }
    }
}

/// The description leaves out the program's folder and arguments, since scenarios get shared.
fn write_scenario(trace: &Trace, program: &OsStr, output: &Path) -> Result<()> {
    let name = Path::new(program).file_name().unwrap_or(program).display();
    let text = trace.to_toml(&format!("Recorded from {name}"))?;
    Ok(fs::write(output, text)?)
}
