//! What steps are lowered to, with an executor that only takes notes.

mod freed;
mod sharing;

use std::time::Duration;

use hsa_stress_scenario::{Call, Check, Need, Source, Status};

use crate::action::{Action, Executor, Position, Probe, Reply, Report, Site, Value};
use crate::inheritance::Inheritance;
use crate::machine::Machine;
use crate::plan::{Context, Demand, Planned, Planner};
use crate::pointer::Fact;
use crate::signature::Flaw;
use crate::world::World;
use crate::{Flow, Stop, run};

const MAPPED: &str = "{ op = 'reserve', name = 'r', size = '4 MiB' },
    { op = 'create', name = 'h', size = '2 MiB', count = 2 },
    { op = 'map', name = 'm', handle = 'h', at = 'r' },";

/// An address at which the runtime puts a buffer of its own, once it is free.
const RUNTIMES_OWN: u64 = 1 << 45;

/// An address whose type the runtime gets wrong.
const MISDESCRIBED: u64 = 1 << 46;

/// A runtime that gives each object the next multiple of 1 GiB, unless it has a scripted reply.
#[derive(Default)]
struct Notes {
    /// The reply to a call, by its number from 0.
    script: Vec<(usize, Reply)>,
    calls: Vec<Site>,
    probes: Vec<String>,
    findings: Vec<String>,
    not_checked: Vec<String>,
    /// The checks that those reasons are about.
    waived: Vec<Check>,
    /// The VRAM that may be held after each step.
    allowed_mib: Vec<u64>,
    children: Vec<Inheritance>,
    stop: Option<Stop>,
}

impl Executor for Notes {
    fn enter(&mut self, _: Position) {}

    fn call(&mut self, _: Option<&Context>, &site: &Site, _: &[Value]) -> Reply {
        let scripted = self.script.iter().find(|it| it.0 == self.calls.len());
        self.calls.push(site);
        scripted.map_or(Ok([(self.calls.len() as u64) << 30, 0]), |it| it.1)
    }

    fn perform(&mut self, action: Action) -> bool {
        if let Action::Checkpoint(_, state) = action {
            let vram = state.allowance.total(|gpu| gpu.is_some());
            self.allowed_mib.push(vram.memory_bytes >> 20);
        }
        true
    }

    fn probe(&mut self, _: Site, probe: Probe) -> bool {
        self.probes.push(format!("{probe:x?}"));
        !matches!(
            probe,
            Probe::PointerInfo(MISDESCRIBED, [Fact::Type(..), ..])
        )
    }

    fn report(&mut self, report: Report) {
        match report {
            Report::Finding(_, _, wrong) => self.findings.push(wrong.flaw.to_string()),
            Report::WrongStatus(_, status, _) => self.findings.push(status.to_string()),
            Report::NotChecked(check, why) => {
                self.not_checked.push(why());
                self.waived.push(check);
            }
            _ => {}
        }
    }

    fn map_pages(&mut self, _: u64) -> Option<u64> {
        Some(1 << 50)
    }

    fn parallel<T: Send>(&mut self, jobs: Vec<impl FnOnce(&mut Self) -> T + Send>) -> Flow<Vec<T>> {
        Ok(jobs.into_iter().map(|job| job(self)).collect())
    }

    fn processes(&mut self, _: &Planned, children: Vec<Inheritance>) -> Flow<Vec<Inheritance>> {
        self.children.extend(children.iter().cloned());
        Ok(children)
    }

    fn duplicate(&mut self, fd: u64) -> Option<u64> {
        Some(fd)
    }

    fn is_open(&self, fd: u64) -> bool {
        fd as i32 == 0
    }

    fn is_held(&self, address: u64) -> bool {
        address == RUNTIMES_OWN
    }

    fn start_timer(&self, _: Duration) -> u64 {
        0
    }

    fn has_expired(&self, _: u64, _: u64) -> bool {
        true
    }
}

impl Notes {
    fn of(steps: &str, script: &[(usize, Reply)]) -> Self {
        Self::on(&Machine::example(), steps, script)
    }

    fn on(machine: &Machine, steps: &str, script: &[(usize, Reply)]) -> Self {
        Self::of_file(machine, format!("steps = [{steps}]"), script)
    }

    fn of_file(machine: &Machine, text: String, script: &[(usize, Reply)]) -> Self {
        let trials = Source::new("case", text).trials();
        let scenario = &trials.unwrap()[0].scenario;
        let plan = Planner::new(machine).plan(&scenario.steps).unwrap();
        let demand = Demand::of(scenario, &plan, machine);
        let world = World::new(scenario, machine, demand, &[Need::Disruptive].into(), 1).unwrap();
        let mut notes = Self {
            script: script.to_vec(),
            ..Self::default()
        };
        notes.stop = run::plan(&world, &mut notes, &plan).err();
        notes
    }

    fn names(&self) -> Vec<Call> {
        self.calls.iter().map(|site| site.call).collect()
    }

    /// The arguments of each call of a kind.
    fn arguments(&self, call: Call) -> Vec<[u64; 2]> {
        let sites = self.calls.iter().filter(|site| site.call == call);
        sites.map(|site| site.arguments).collect()
    }
}

/// A machine whose `pointer_info` knows reservations and mappings.
fn describing_vmem() -> Machine {
    Machine {
        interface: Some((1, 12)),
        ..Machine::example()
    }
}

#[test]
fn what_is_left_is_given_back_dependants_first() {
    use Call::*;
    let steps = format!("{MAPPED} {{ op = 'export', name = 'fd', from = 'h[0]' }}");
    let notes = Notes::of(&steps, &[(5, Ok([7, 0]))]);
    let teardown = [CloseDmabuf, Unmap, Unmap, Release, Release, Unreserve];
    assert_eq!(notes.names()[6..], teardown);
}

#[test]
fn a_restart_drops_every_reference_and_tries_one_more() {
    use Call::{Init, ShutDown};
    let notes = Notes::of("{ op = 'init' }, { op = 'reinit' }", &[]);
    assert_eq!(notes.names(), [Init, ShutDown, ShutDown, ShutDown, Init]);
    assert_eq!(notes.findings, ["SUCCESS"]);
}

#[test]
fn a_failed_call_is_one_finding_and_its_object_is_passed_over() {
    let steps = "{ op = 'alloc', name = 'a', size = 1, count = 3 }, { op = 'free', name = 'a' }";
    let notes = Notes::of(steps, &[(0, Err(Status::ERROR)), (1, Ok([0, 0]))]);
    assert_eq!(notes.findings, ["ERROR", Flaw::NullResult.word()]);
    assert_eq!(notes.arguments(Call::PoolFree), [[3 << 30, 1]]);
}

#[test]
fn a_misplaced_block_is_a_finding_and_one_that_overlaps_is_never_touched() {
    let steps = "{ op = 'alloc', name = 'a', size = 100, count = 2 }";
    let notes = Notes::of(steps, &[(1, Ok([(1 << 30) + 8, 0]))]);
    assert_eq!(notes.findings, ["misaligned", "overlaps"]);
    assert!(!notes.probes.concat().contains("40000008"));
}

#[test]
fn memory_is_due_back_when_its_last_user_goes() {
    let steps = "{ op = 'release', name = 'h' }, { op = 'unmap', name = 'm[0]' }";
    let notes = Notes::of(&[MAPPED, steps].concat(), &[]);
    assert_eq!(notes.allowed_mib, [0, 4, 4, 4, 2, 0, 0]);
}

#[test]
fn neighbours_get_access_by_one_call_or_else_by_one_each() {
    let steps = [
        MAPPED,
        "{ op = 'set-access', name = 'm', access = { gpu = 'ro' } }",
    ]
    .concat();
    let sizes = |notes: &Notes| {
        Vec::from_iter(
            notes
                .arguments(Call::SetAccess)
                .iter()
                .map(|it| it[1] >> 20),
        )
    };
    let granted = Notes::of(&steps, &[]);
    assert_eq!(sizes(&granted), [4]);
    assert!(
        granted
            .probes
            .contains(&"GpuAccess(403fffff, 1, ReadOnly)".into())
    );
    let refused = Notes::of(&steps, &[(5, Err(Status::INVALID_ALLOCATION))]);
    assert_eq!(sizes(&refused), [4, 2, 2]);
    assert_eq!(refused.findings, ["INVALID_ALLOCATION"]);
}

#[test]
fn a_stale_handle_is_used_only_while_its_value_names_nothing_else() {
    let steps = "{ op = 'create', name = 'old', size = 4096 }, { op = 'release', name = 'old' },
        { op = 'create', name = 'new', size = 4096 },
        { op = 'release', name = 'old', expect = 'INVALID_ALLOCATION' }";
    let [stale, reused] = [&[][..], &[(2, Ok([1 << 30, 0]))]].map(|it| Notes::of(steps, it));
    assert_eq!(stale.arguments(Call::Release).len(), 3);
    assert_eq!(stale.not_checked, [""; 0]);
    assert_eq!(reused.arguments(Call::Release).len(), 2);
    assert!(reused.not_checked[0].starts_with("line 3 left out a call"));
}

#[test]
fn a_copy_between_aliases_is_left_out_and_not_checked() {
    let steps = "{ op = 'map', name = 'alias', handle = 'h[0]', at = 'r', offset = '4 MiB' },
    { op = 'copy', from = 'm[0]', to = 'alias' }";
    let notes = Notes::of(&[&MAPPED.replace("4 MiB", "8 MiB"), steps].concat(), &[]);
    assert!(!notes.names().contains(&Call::AsyncCopy));
    assert!(notes.not_checked[0].ends_with("the same memory"));
    assert_eq!(notes.waived, [Check::Status, Check::Content]);
}

#[test]
fn after_a_refusal_a_mistaken_step_is_left_out_and_not_checked() {
    let refused = "{ op = 'alloc', name = 'a', size = 1, expect = ['SUCCESS', 'ERROR'] },";
    for mistake in [
        "op = 'unreserve', name = 'r'",
        "op = 'write', name = 'm'",
        "op = 'create', name = 'g', size = 100",
    ] {
        let notes = Notes::of(
            &format!("{refused} {MAPPED} {{ {mistake} }}"),
            &[(0, Err(Status::ERROR))],
        );
        assert_eq!((notes.stop, notes.findings), (None, Vec::new()));
        assert!(notes.not_checked[0].starts_with("line 3 "), "{mistake}");
    }
}

#[test]
fn threads_divide_a_group_that_they_change() {
    let steps = "{ op = 'alloc', name = 'a', size = 1, count = 4 },
        { op = 'parallel', threads = 2, steps = [{ op = 'free', name = 'a' }] }";
    let freed = Notes::of(steps, &[]).arguments(Call::PoolFree);
    assert_eq!(
        Vec::from_iter(freed.iter().map(|it| it[0] >> 30)),
        [1, 3, 2, 4]
    );
}

#[test]
fn a_pool_that_never_refuses_is_overcommitted() {
    let notes = Notes::of(
        "{ op = 'alloc', name = 'a', size = '4 MiB', until = 'refused' }",
        &[],
    );
    assert_eq!(notes.arguments(Call::PoolAllocate).len(), 5);
    assert_eq!(notes.findings, ["overcommitted"]);
}

#[test]
fn touching_memory_without_access_is_the_scenarios_mistake() {
    let notes = Notes::of(&[MAPPED, "{ op = 'write', name = 'm' }"].concat(), &[]);
    assert!(matches!(notes.stop, Some(Stop::Invalid(why)) if why.contains("`set-access`")));
}

#[test]
fn an_address_is_not_closed_if_its_low_half_is_an_open_descriptor() {
    let steps = "{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'close', name = 'a', expect = 'any' }";
    for (address, closes) in [(4 << 30, 0), (5 << 30, 1)] {
        let notes = Notes::of(steps, &[(0, Ok([address, 0]))]);
        assert_eq!(notes.arguments(Call::CloseDmabuf).len(), closes);
    }
}

/// Whether any probe of two threads that run `steps` holds `words`, and what they left unchecked.
fn threads_probe(steps: &str, words: &str) -> (bool, Vec<String>) {
    let threads = format!("{{ op = 'parallel', threads = 2, steps = [{steps}] }}");
    let notes = Notes::on(&describing_vmem(), &threads, &[]);
    let has_probed = notes.probes.iter().any(|it| it.contains(words));
    (has_probed, notes.not_checked)
}

#[test]
fn a_thread_asks_past_an_end_only_where_a_guard_page_lies_or_says_that_it_did_not() {
    let alloc = "{ op = 'alloc', name = 'a', size = '4 MiB' }";
    assert_eq!(threads_probe(alloc, "PastBlock"), (true, vec![]));
    let reserve = "{ op = 'reserve', name = 'r', size = '4 MiB' }";
    assert_eq!(threads_probe(reserve, "PastReservation"), (true, vec![]));
    let unregistered = "{ op = 'reserve', name = 'r', size = '4 MiB', flags = 'no-register' }";
    let (has_probed, not_checked) = threads_probe(unregistered, "PastReservation");
    assert!(!has_probed && not_checked[0].contains("no guard page"));
}

#[test]
fn what_threads_gave_back_is_asked_about_once_they_have_stopped() {
    let steps = format!(
        "{MAPPED} {{ op = 'unmap', name = 'm' }}, {{ op = 'release', name = 'h' }},
        {{ op = 'unreserve', name = 'r' }}"
    );
    for words in [
        "a mapping that is gone",
        "a handle that is gone",
        "Unreserved",
    ] {
        assert_eq!(threads_probe(&steps, words), (true, vec![]), "{words}");
    }
}

#[test]
fn a_handle_that_was_wrongly_refused_is_not_taken_for_one_that_threads_gave_back() {
    let steps = "{ op = 'parallel', threads = 2, steps = [
        { op = 'create', name = 'h', size = '2 MiB' }, { op = 'release', name = 'h' }] }";
    let notes = Notes::of(steps, &[(3, Err(Status::INVALID_ALLOCATION))]);
    assert!(!notes.probes.iter().any(|it| it.contains("is gone")));
    assert!(notes.not_checked[0].contains("a call that failed"));
}
