//! `hsa-stress record`.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use hsa_stress_trace::{Cause, RECORDING_HEADER, Trace, is_trace};

use super::import::print_notes;
use crate::exit::{CannotTest, Exit};
use crate::program::ProgramArgs;
use crate::stack::StackArgs;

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

    #[command(flatten)]
    program: ProgramArgs,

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
    let stack = args.stack.resolve()?;
    let mut running = args.program.on(&stack, false)?;
    let program = &running.name().to_owned();

    // The recording grows beside the output, where it outlives even a kill of this process, and
    // an earlier output stays whole until there is a new one.
    let recording =
        output.with_added_extension(format!("{}.{RECORDING_EXTENSION}", std::process::id()));
    running.record_in(&recording)?;
    fs::write(&recording, RECORDING_HEADER)
        .with_context(|| format!("cannot write {}", output.display()))?;
    let (_, status) = (running.run()).inspect_err(|_| _ = fs::remove_file(&recording))?;
    hsa_stress_write_error::check().map_err(|error| {
        let recording = recording.display();
        anyhow!("{error}; the calls that were recorded are in {recording}")
    })?;
    running.conclude()?;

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

/// The description leaves out the program's folder and arguments, since scenarios get shared.
fn write_scenario(trace: &Trace, program: &OsStr, output: &Path) -> Result<()> {
    let name = Path::new(program).file_name().unwrap_or(program).display();
    let text = trace.to_toml(&format!("Recorded from {name}"))?;
    Ok(fs::write(output, text)?)
}
