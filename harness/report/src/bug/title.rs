//! A bug's title in plain words, and its short name.

use hsa_stress_model::circumstance::Circumstance;
use hsa_stress_model::signature::{Flaw, Mismatch, Resource};
use hsa_stress_protocol::results::Finding;
use hsa_stress_scenario::{Call, Check, Status};

use super::cause::other_maker;

/// What a finding shows, in a sentence that holds none of the user's text.
pub fn title(finding: &Finding) -> String {
    let signature = finding.signature;
    let call = match signature.call {
        Some(Call::Load) => "Loading the runtime",
        Some(Call::Exit) => "Leaving the program",
        Some(Call::CpuRead) => "A read by the CPU",
        Some(Call::CpuWrite) => "A write by the CPU",
        Some(call) => call.word(),
        None => "The scenario",
    };
    let what = match signature.mismatch {
        Mismatch::Holds(resource) => leak(finding, call, resource),
        Mismatch::Returned(Status::SUCCESS) => format!("{call} succeeds where it should fail"),
        Mismatch::Returned(status) => format!("{call} wrongly returns {status}"),
        Mismatch::Signal(number) => {
            let name = signal_hook::low_level::signal_name(number);
            let name = name.map_or(format!("signal {number}"), str::to_owned);
            format!("{call} dies of {name}")
        }
        Mismatch::Flaw(flaw) => format!("{call} {}", predicate(flaw)),
    };
    match finding.circumstances.contains(&Circumstance::InjectedFault) {
        true => what + ", after a driver call was made to fail",
        false => what,
    }
}

fn leak(finding: &Finding, call: &str, resource: Resource) -> String {
    let what = resource.name();
    let Some(holder) = finding.holder() else {
        return match (finding.signature.check, finding.signature.call) {
            (Check::Cost, _) => format!("{call} takes more {what} than it should"),
            (_, Some(call)) => format!("A leak of {what} shows at {call}"),
            (_, None) => format!("A leak of {what}"),
        };
    };
    let (kind, maker) = (
        holder.reference.noun(),
        format!("{}{}", holder.made_by.call, other_maker(holder)),
    );
    match (finding.signature_by_cause().check, finding.signature.call) {
        (Check::Cost, _) => format!("{maker} takes more {what} than it should, through a {kind}"),
        _ if holder.released_by.is_empty() => {
            format!("A leak of {what}: a {kind} made by {maker} is never released")
        }
        (_, Some(call)) => format!("A leak of {what}: a {kind} made by {maker} outlives {call}"),
        (_, None) => format!("A leak of {what}: a {kind} made by {maker} is released too late"),
    }
}

/// What follows the name of the call.
fn predicate(flaw: Flaw) -> &'static str {
    use Flaw::*;
    match flaw {
        NullResult => "succeeds and gives nothing",
        UnusableResult => "gives a block that is not all there",
        RefusedEarly => "is refused while there is still room",
        Overcommitted => "grants more memory than there is",
        SignalFailed => "reports failure through its signal",
        RanEarly => "completes before the copy that it depends on",
        Misaligned => "gives a misaligned address",
        Overlaps => "gives memory that is already in use",
        Corrupted => "finds that memory no longer holds what was written",
        WrongMemory => "gives other memory than it was asked for",
        WrongFill => "writes the wrong bytes",
        LowByteFill => "repeats only the low byte of its value",
        WrongCopy => "does not copy every byte",
        Overrun => "writes outside its range",
        WrongType => "gives the wrong type for a live object",
        WrongBase => "gives the wrong base address",
        GraphicsForIpc => "takes an attached block for a graphics API's",
        QueryAsBase => "gives the address asked about as the base",
        WrongSize => "gives the wrong size",
        RoundedSize => "gives a size that is rounded up",
        WrongOwner => "names the wrong owner",
        WrongFlags => "gives the wrong flags",
        WrongUserdata => "gives the wrong user data",
        WrongRegistered => "is wrong about whether memory is registered",
        WrongAgents => "leaves out an agent that was given access",
        ExtraAgents => "lists an agent that should have no access",
        SlackReported => "takes the bytes after a block for part of it",
        PastEnd => "takes the first byte past an object for part of it",
        BeforeStart => "takes the byte before a mapping for part of it",
        StillLive => "reports an object that is gone",
        Closed => "closes a descriptor that is not its own",
        WrongPermission => "gives the wrong permission",
        WrongHandle => "gives another handle than the one that is mapped",
        WrongProperties => "gives other properties than were set",
        WrongCallback => "does not run a deallocation callback as registered",
        Inconsistent => "gives attributes that contradict each other",
        MaxSizeChanged => "changes its answer for the largest request",
        AttributeChanged => "changes its answer for an attribute",
        FreeMemory => "misreports the free memory",
        Denied => "does not give the access that was granted",
        Allowed => "allows access that was not granted",
        Hole => "leaves a hole in its reservation",
        GpuFault => "makes the GPU fault on memory that it was given",
        Slow => "takes too long",
        Hung => "never returns",
        OutOfTime => "runs past its time limit",
        Exited => "ends the process",
        Allocations => "makes other allocations than it expects",
        Frees => "makes other frees than it expects",
        Agents => "allocates on other agents than it expects",
        Records => "records calls that cannot be right",
        HeapOverflow => "reaches outside a block of the heap",
        StackBufferOverflow => "reaches outside a variable on the stack",
        GlobalOverflow => "reaches outside a global variable",
        UseAfterFree => "uses heap memory that has been freed",
        UseAfterScope => "uses a variable whose scope has ended",
        DoubleFree => "frees a block of the heap twice",
        BadFree => "frees what is no block of the heap",
        MismatchedFree => "frees a block otherwise than it was allocated",
        Unreachable => "leaves heap memory that nothing points to",
        DataRace => "races with another thread",
        LockOrder => "takes locks in an order that could deadlock",
        MutexMisuse => "misuses a mutex",
        OtherReport => "draws a report from the sanitizer",
    }
}

/// The words of a name that stays the same from run to run: `leak vram vmem map cpu-mapping late`.
pub(super) fn name(finding: &Finding) -> String {
    let signature = finding.signature_by_cause();
    let call = finding
        .holder()
        .map(|it| it.made_by.call)
        .or(signature.call);
    let call = call.map_or("", |call| {
        call.word()
            .trim_start_matches("hsa_")
            .trim_start_matches("amd_")
    });
    let (check, mismatch) = (signature.check, signature.mismatch);
    let name = match mismatch {
        Mismatch::Holds(_) => {
            let kind = finding.holder().map_or("", |it| it.reference.word());
            let is_late = finding
                .holder()
                .is_some_and(|it| !it.released_by.is_empty());
            let late = if is_late && check == Check::Leak {
                "late"
            } else {
                ""
            };
            format!("{check} {mismatch} {call} {kind} {late}")
        }
        _ => format!("{check} {call} {mismatch}"),
    };
    name.replace('_', " ").to_lowercase()
}
