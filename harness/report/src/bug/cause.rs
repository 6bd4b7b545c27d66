//! A finding's evidence, in words.

use hsa_stress_protocol::results::{Cause, DriverCall, Finding, Frame, Holder, Origin, Reference};

use crate::words::count;

/// Whether anything was seen of a finding's cause.
pub(crate) fn has_evidence(finding: &Finding) -> bool {
    !matches!(finding.cause, None | Some(Cause::Unknown(_)))
}

/// The innermost frame that is not one of the system's own, which only pass an abort or a bad pointer on.
pub(super) fn frame_at_fault(frames: &[Frame]) -> Option<&Frame> {
    let system = [
        "libc.",
        "libc-",
        "libpthread",
        "libstdc++",
        "libgcc_s",
        "libasan",
        "libtsan",
        "libclang_rt",
        "[no library]",
    ];
    let is_system = |frame: &Frame| system.iter().any(|name| frame.library.starts_with(name));
    frames.iter().find(|frame| !is_system(frame))
}

fn origin(origin: &Origin) -> String {
    match (origin.line, origin.is_implicit) {
        (0, _) => origin.call.to_string(),
        (line, false) => format!("{} on line {line}", origin.call),
        (line, true) => format!(
            "{}, as hsa-stress checks or cleans up line {line}",
            origin.call
        ),
    }
}

/// The other call that may have made a holder. Only the size of the heap is known, and that may just as
/// well grow in the call that should shrink it.
pub(super) fn other_maker(holder: &Holder) -> String {
    match holder.made_by.call.undone_by() {
        undo if holder.reference == Reference::HeapBlock && undo != holder.made_by.call => {
            format!(" or by {undo}")
        }
        _ => String::new(),
    }
}

fn holder(holder: &Holder) -> String {
    let (kind, maker) = (
        holder.reference.noun(),
        origin(&holder.made_by) + &other_maker(holder),
    );
    let times = match holder.calls {
        ..=1 => String::new(),
        calls => format!(", in each of {}", count(calls as usize, "call")),
    };
    let releasers = &holder.released_by;
    let all = Vec::from_iter(releasers.iter().map(origin)).join(", or by ");
    let end = match releasers.len() {
        0 => "no later call releases it".to_owned(),
        _ if holder.is_surplus => format!("that call takes too much, and it is released by {all}"),
        _ => format!("it is released only by {all}"),
    };
    format!("a {kind} holds it, made by {maker}{times}; {end}")
}

fn driver_call(call: &DriverCall) -> String {
    let result = call.error.as_deref().unwrap_or("ok");
    format!("  {}({}) = {result}", call.name, call.arguments)
}

fn frames(frames: &[Frame]) -> Vec<String> {
    let frame = |(number, frame): (usize, &Frame)| {
        let place = format!("{}+{:#x}", frame.library, frame.offset);
        match (&frame.function, &frame.build_id) {
            (Some(function), _) => format!("  #{number} {function} ({place})"),
            (None, Some(id)) => format!("  #{number} {place} (build id {id})"),
            (None, None) => format!("  #{number} {place}"),
        }
    };
    frames.iter().enumerate().map(frame).collect()
}

/// The lines that give a cause. Those that list something start with spaces.
pub fn lines(cause: &Cause) -> Vec<String> {
    let under = |heading: &str, list: Vec<String>| [vec![heading.to_owned()], list].concat();
    match cause {
        Cause::Holders(holders) => holders.iter().map(holder).collect(),
        Cause::DriverCalls(calls) => {
            let heading = match calls.iter().find(|call| call.error.is_some()) {
                Some(_) => "a call to the driver failed beneath it:",
                None if calls.is_empty() => {
                    "the runtime gave this answer without calling the driver"
                }
                None => "no call to the driver failed beneath it:",
            };
            under(heading, calls.iter().map(driver_call).collect())
        }
        Cause::Backtrace(list) => under("the thread was here:", frames(list)),
        Cause::Sanitizer { report, .. } => under(
            "the sanitizer reports:",
            report.lines().map(|line| format!("  {line}")).collect(),
        ),
        Cause::Unknown(why) => vec![format!("unknown: {why}")],
    }
}
