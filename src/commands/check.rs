//! `hsa-stress check`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hsa_stress_scenario::Source;
use hsa_stress_trace::{Trace, is_trace};

use super::{print, report_error};
use crate::exit::Exit;
use crate::suite::{self, KNOWN_FAILURES_FILE};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Scenario files, folders of them, traces, or a known-failures.toml
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub(super) fn run(args: Args) -> Result<Exit> {
    let (mut valid, mut invalid) = (0, 0);
    for result in args.paths.iter().flat_map(|path| check(path)) {
        match result {
            Ok(()) => valid += 1,
            Err(error) => {
                report_error(&error);
                invalid += 1;
            }
        }
    }
    print(format!("{valid} valid, {invalid} invalid\n"))?;
    Ok(if invalid == 0 {
        Exit::Clean
    } else {
        Exit::Usage
    })
}

/// A result for each file at or under `path`.
fn check(path: &Path) -> Vec<Result<()>> {
    let known_failures = |path: &Path| suite::known_failures(Some(path)).map(drop);
    if path.ends_with(KNOWN_FAILURES_FILE) {
        return vec![known_failures(path)];
    }
    if is_trace(path) {
        return vec![Trace::read(path).map(drop).map_err(Into::into)];
    }
    let files = match suite::files(path) {
        Ok(files) => files,
        Err(error) => return vec![Err(error)],
    };
    let validate = |source: Source| Ok(source.trials().map(drop)?);
    let list = Some(path.join(KNOWN_FAILURES_FILE)).filter(|list| list.exists());
    let scenarios = files.iter().map(|file| file.read().and_then(validate));
    scenarios
        .chain(list.as_deref().map(known_failures))
        .collect()
}
