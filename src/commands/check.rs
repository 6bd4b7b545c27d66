//! `hsa-stress check`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{print, report_error};
use crate::exit::Exit;
use crate::files::{self, Format};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Scenarios, lists of known failures, profiles, folders of those, or traces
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
    let validate = |file: &PathBuf| Format::of(file).validate(file);
    match files::inputs(path) {
        Ok(files) => files.iter().map(validate).collect(),
        Err(error) => vec![Err(error)],
    }
}
