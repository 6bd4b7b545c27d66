//! How a program tells its own crash, hang or sanitizer's report from any other.

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, Mismatch};
use hsa_stress_protocol::results::Finding;
use hsa_stress_protocol::sanitizer::{RUNTIME_ERROR, UNDEFINED_BEHAVIOR};
use hsa_stress_scenario::{Call, Check};

use super::code::string;
use super::program::functions_of;

/// The call that a finding must come back in, unless timing may move it to another.
pub fn blamed_call(finding: &Finding) -> Option<Call> {
    let is_sure = match finding.signature.check {
        // A report is made at the access, but a crash may come long after the race that caused it.
        Check::Sanitizer => true,
        Check::Crash => {
            !finding.circumstances.contains(&Circumstance::Threads)
                && !finding.actual.contains("a thread of the runtime's own")
        }
        _ => false,
    };
    let is_in_main_call = finding.thread.is_none() && !finding.call.starts_with("after ");
    let is_made = |call: &Call| *call == Call::Exit || call.word().starts_with("hsa_");
    (finding.signature.call).filter(|call| is_sure && is_in_main_call && is_made(call))
}

/// The macros that mark each use of the blamed function, in the steps and in the helpers.
pub fn marks(finding: &Finding) -> String {
    let functions = match blamed_call(finding) {
        None | Some(Call::Exit) => Vec::new(),
        // A worker's first description of the machine goes by this name, whichever call it is in.
        Some(Call::IterateAgents) => functions_of(Call::PoolInfo),
        Some(call) => functions_of(call),
    };
    let mark = |name| format!("#define {name}(...) BLAMED({name}(__VA_ARGS__))\n");
    functions.into_iter().map(mark).collect()
}

/// The statements that install the handlers, if a finding needs any.
pub fn handlers(finding: &Finding) -> String {
    let sought = finding.signature;
    let mut code = match sought.check {
        Check::Sanitizer => format!("catch_reports({});\n", string(&report_words(finding))),
        check if check.is_fatal() => "poison_heap();\n".to_owned(),
        _ => return String::new(),
    };
    code += &match sought.mismatch {
        Mismatch::Signal(number) => format!("catch_signals({number});\n"),
        _ if sought.check == Check::Timeout => "catch_signals(SIGALRM);\n".to_owned(),
        _ => "catch_signals(0);\n".to_owned(),
    };
    if sought.mismatch == Flaw::Exited.into() {
        code += "atexit(exited_early);\n";
    }
    if blamed_call(finding).is_none() {
        code += "in_blamed_call = 1; /* The failure is tied to no one call. */\n";
    }
    code
}

/// The statement that a process needs as it is about to exit, if any.
pub fn before_exit(finding: &Finding, is_blamed_process: bool) -> Option<&'static str> {
    if finding.signature.mismatch == Flaw::Exited.into() {
        return Some("_exit(0);");
    }
    (is_blamed_process && blamed_call(finding) == Some(Call::Exit)).then_some("in_blamed_call = 1;")
}

/// How the first line of a report names the finding's kind of fault.
fn report_words(finding: &Finding) -> String {
    match finding.actual.split_once(" reported ").unwrap_or_default() {
        (UNDEFINED_BEHAVIOR, what) => format!("{RUNTIME_ERROR}{what}"),
        (tool, what) => format!("{tool}: {what}"),
    }
}
