//! Makes the model's probes, and reports what differs from what they must find.

use std::time::{Duration, Instant};

use hsa_mem::raw;
use hsa_stress_model::action::{Probe, Site, SvmAttribute};
use hsa_stress_model::object::Extent;
use hsa_stress_model::pointer::{self, Fact};
use hsa_stress_model::signature::{Flaw, MemoryKind};
use hsa_stress_model::{Discrepancy, PAGE_BYTES, attributes};
use hsa_stress_scenario::{Call, Check, Permission, Status};

use super::Thread;
use crate::cpu::{self, Rights};
use crate::hsa::{self, Hsa, Signal, Survey};

/// What `get_access` may answer where an agent has no access, or nothing is mapped.
const NOT_MAPPED: Status = Status::INVALID_ALLOCATION;
/// How long a GPU gets to raise a fault.
const FAULT_TIMEOUT: Duration = Duration::from_secs(3);

/// A copy that must not begin is watched for this share of a second.
const PENDING_PER_SECOND: u64 = 4000;

/// What a probe expected and what it found, with the check that it belongs to.
type Wrong = (Check, Flaw, String, String);

/// Returns whether the probe found what it must.
pub fn run(thread: &mut Thread, site: Site, probe: Probe) -> bool {
    let mismatch = match probe {
        Probe::PointerInfo(address, facts) => return pointer_info(thread, site, address, facts),
        Probe::Contents(surface, part, pattern, flaw) => {
            return thread.read(site, surface, part, pattern, flaw);
        }
        Probe::Completion => return thread.await_own_signal(site),
        Probe::Signalled(signal) => return thread.await_signal(site, Signal::made(signal)),
        Probe::Pending(signal) => {
            let ticks = thread.session.hsa.ticks_per_second().unwrap_or(0) / PENDING_PER_SECOND;
            let value = thread.showing(site, |hsa| hsa.signal_wait(Signal::made(signal), ticks));
            value.ok().filter(|&value| value < 1).map(|value| {
                let expected = "its signal stays at 1 until the one that it depends on falls";
                (
                    Check::Status,
                    Flaw::RanEarly,
                    expected.into(),
                    format!("it fell to {value}"),
                )
            })
        }
        Probe::Refused(call, values, what) => {
            let asked = Site { call, ..site };
            thread.try_call(asked, values).is_ok().then(|| {
                let expected = format!("{call} then refuses {what}");
                (Check::Query, Flaw::StillLive, expected, "SUCCESS".into())
            })
        }
        // Another release may have no such thread and ask, so this is more than a note.
        Probe::Descriptor(_, false) if thread.has_dmabuf_ipc() => {
            let why = "the runtime's thread for IPC may take a closed descriptor's number";
            thread.session.not_checked(Check::Query, || why.into());
            None
        }
        Probe::Descriptor(fd, is_open) => (cpu::is_open(fd) != is_open).then(|| {
            let text = |is_open| {
                format!(
                    "descriptor {fd} is {}",
                    if is_open { "open" } else { "closed" }
                )
            };
            let flaw = if is_open {
                Flaw::Closed
            } else {
                Flaw::StillLive
            };
            (Check::Query, flaw, text(is_open), text(!is_open))
        }),
        Probe::Attributes => {
            let survey = thread.untimed_call(site, Hsa::survey_again);
            return survey.is_some_and(|survey| thread.judge_survey(&survey));
        }
        Probe::Usable(block) => (!cpu::is_held(block)).then(|| {
            let actual = format!(
                "part of the block at {:#x} is not mapped in the process",
                block.address
            );
            let expected = "a block of the size asked for";
            (Check::Status, Flaw::UnusableResult, expected.into(), actual)
        }),
        Probe::Reserved(range) => (!cpu::is_held(range)).then(|| {
            // Or this process's own next `mmap` could land there, and cause a string of crashes.
            cpu::plug(range);
            let range = range.range();
            let actual = format!("there is a hole in {range:#x?}, where any mmap can land");
            let expected = "the reservation stays whole";
            (Check::Access, Flaw::Hole, expected.into(), actual)
        }),
        Probe::CpuAccess(address, permission) => cpu_access(thread, address, permission),
        Probe::GpuAccess(address, gpu, permission) => {
            let actual = match thread.showing(site, |hsa| hsa.get_access(address, gpu)) {
                Ok(given) if given == Some(permission) => return true,
                Err(NOT_MAPPED) if permission == Permission::None => return true,
                Ok(given) => given
                    .map_or("an unknown permission", Permission::word)
                    .into(),
                Err(status) => status.to_string(),
            };
            let label = thread.session.world.machine.agents[gpu].label;
            let expected = format!("{permission} for {label}");
            Some((Check::Query, Flaw::WrongPermission, expected, actual))
        }
        Probe::Unmapped(address, gpu, flaw, what) => {
            let answer = thread.showing(site, |hsa| hsa.get_access(address, gpu));
            answer.ok().map(|given| {
                let given = given.map_or("unknown", Permission::word);
                let actual = format!("SUCCESS, with permission {given}");
                (
                    Check::Query,
                    flaw,
                    format!("{NOT_MAPPED} for {what}"),
                    actual,
                )
            })
        }
        Probe::Properties {
            handle,
            pool,
            imported,
            pinned,
        } => {
            let answer = thread.untimed_call(site, |hsa| hsa.handle_properties(handle));
            let Some((given, is_pinned)) = answer else {
                return false;
            };
            let owner = |id: usize| thread.session.world.machine.memories[id].owner;
            let fits = given == Some(pool) || (imported && given.map(owner) == Some(owner(pool)));
            let pinned = pinned.unwrap_or(is_pinned);
            (!fits || pinned != is_pinned).then(|| {
                let given = given.map_or("that no agent lists".into(), |id| id.to_string());
                let expected = format!("pool {pool}, pinned: {pinned}");
                let actual = format!("pool {given}, pinned: {is_pinned}");
                (Check::Query, Flaw::WrongProperties, expected, actual)
            })
        }
        Probe::Svm(range, wanted) => {
            let Some(actual) = svm_attributes(thread, site, range, wanted) else {
                return false;
            };
            let expected = wanted
                .iter()
                .map(|it| thread.session.hsa.svm_words(it.pair()));
            let text = |pairs: &[[u64; 2]]| format!("attributes and values {pairs:x?}");
            differ(
                Flaw::WrongProperties,
                &Vec::from_iter(expected),
                &actual,
                text,
            )
        }
        Probe::Callback(token, address) => {
            let text = |calls: &[u64]| format!("callbacks for {calls:x?}");
            differ(
                Flaw::WrongCallback,
                address.as_slice(),
                &hsa::take_notices(token),
                text,
            )
        }
        Probe::Fault(address) => fault(thread, site, address),
    };
    let Some((check, flaw, expected, actual)) = mismatch else {
        return true;
    };
    thread.flag(check, site, Discrepancy::new(flaw, expected, actual));
    false
}

fn differ<T: PartialEq>(
    flaw: Flaw,
    expected: &[T],
    actual: &[T],
    text: impl Fn(&[T]) -> String,
) -> Option<Wrong> {
    (expected != actual).then(|| (Check::Query, flaw, text(expected), text(actual)))
}

/// If the call fails, that is a finding, but says nothing against the facts.
fn pointer_info(thread: &mut Thread, mut site: Site, address: u64, facts: &[Fact]) -> bool {
    let answer = thread.untimed_call(site, |hsa| match facts {
        [Fact::Gpus(..)] => hsa.pointer_info_with_gpus(address),
        _ => hsa.pointer_info(address),
    });
    if answer
        .as_ref()
        .is_some_and(|it| it.overruns_reservation(address))
    {
        // The fault is the query's, also where it follows another call that is under suspicion.
        site = Site::at(Call::PointerInfo, MemoryKind::Vmem, address);
    }
    let all = answer
        .iter()
        .flat_map(|answer| pointer::judge(address, facts, answer));
    all.map(|wrong| thread.flag(Check::Query, site, wrong))
        .count()
        == 0
}

fn cpu_access(thread: &Thread, address: u64, permission: Permission) -> Option<Wrong> {
    let actual = thread.session.prober.rights(address, thread.number);
    // A page that x86 can write, it can read.
    let read = permission.reads() || (permission.writes() && actual.read);
    let expected = Rights {
        read,
        write: permission.writes(),
    };
    let too_much = (actual.read && !expected.read) || (actual.write && !expected.write);
    let flaw = if too_much {
        Flaw::Allowed
    } else {
        Flaw::Denied
    };
    let describe = |rights: Rights| match (rights.read, rights.write) {
        (true, true) => "the CPU can read and write",
        (true, false) => "the CPU can only read",
        (false, true) => "the CPU can only write",
        (false, false) => "the CPU has no access",
    };
    (actual != expected).then(|| {
        let expected = format!("{} at {address:#x}", describe(expected));
        (Check::Access, flaw, expected, describe(actual).into())
    })
}

/// Reads attributes back, in the form that they are set in.
fn svm_attributes(
    thread: &mut Thread,
    site: Site,
    range: Extent,
    wanted: &[SvmAttribute],
) -> Option<Vec<[u64; 2]>> {
    let question = |&wanted: &SvmAttribute| {
        let [attribute, value] = thread.session.hsa.svm_words(wanted.question());
        raw::SvmAttribute { attribute, value }
    };
    let mut answers = Vec::from_iter(wanted.iter().map(question));
    thread.untimed_call(site, |hsa| hsa.svm_get(range, &mut answers))?;
    let pairs = wanted
        .iter()
        .zip(answers)
        .map(|(wanted, it)| match wanted.is_boolean() {
            true => [it.attribute, it.value.min(1)],
            false => [it.attribute, it.value],
        });
    Some(pairs.collect())
}

fn fault(thread: &Thread, site: Site, address: u64) -> Option<Wrong> {
    let ticks = thread.session.hsa.ticks_per_second().unwrap_or(0) / 100;
    let (signal, started, mut timeout) =
        (thread.channel.own_signal()?, Instant::now(), FAULT_TIMEOUT);
    while hsa::fault_address().is_none() && started.elapsed() < timeout {
        if thread.showing(site, |hsa| hsa.signal_wait(signal, ticks)) == Ok(0) {
            // The copy is over, so only the fault's report can still be on its way.
            timeout = timeout.min(started.elapsed() + FAULT_TIMEOUT / 10);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let (flaw, actual) = match hsa::fault_address() {
        Some(at) if at / PAGE_BYTES == address / PAGE_BYTES => return None,
        Some(at) => (Flaw::GpuFault, format!("one at {at:#x}")),
        None => (Flaw::Allowed, "no fault".into()),
    };
    let expected = format!("a memory fault at {address:#x}");
    Some((Check::Access, flaw, expected, actual))
}

impl Thread<'_> {
    /// Checks a survey against itself, and against the first. Returns whether all is well.
    pub fn judge_survey(&self, survey: &Survey) -> bool {
        let mut all = attributes::contradictions(&survey.machine, &survey.as_regions);
        all.extend(attributes::changes(
            self.session.world.machine,
            &survey.machine,
        ));
        let is_clean = all.is_empty();
        for (memory, wrong) in all {
            let mut site = Site::bare(Call::PoolInfo);
            site.memory = memory.map(|memory| match survey.machine.gpu_of(memory) {
                Some(_) => MemoryKind::Vram,
                None => MemoryKind::Host,
            });
            self.flag(Check::Query, site, wrong);
        }
        is_clean
    }
}
