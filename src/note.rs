//! Remarks on standard error.

use std::io::{self, Write};

use hsa_stress_report::words::printable;

/// Tells the user something, beside the output. Unlike `eprintln!`, it survives a closed pipe.
pub(crate) fn note(text: &str) {
    // The output itself is what must not be lost in silence.
    let _ = writeln!(io::stderr(), "{}", printable(text));
}
