//! What is asked about a block that was freed, or that a wrong call may have freed.

use hsa_stress_scenario::{Call, Check};

use super::{MISDESCRIBED, Notes, RUNTIMES_OWN, describing_vmem};
use crate::machine::Machine;

const FREED: &str = "{ op = 'alloc', name = 'a', size = '1 MiB' }, { op = 'free', name = 'a' }";
const FILL: &str =
    "{ op = 'alloc', name = 'b', size = '4 MiB' }, { op = 'fill', name = 'b', value = 1 }";
const RESTART: &str = "{ op = 'reinit' }";
const QUERY: &str = "{ op = 'query', name = 'a' }";
/// With these checks there is no warm-up.
const UNCOUNTED: &str = "checks = ['status', 'query']";

/// The steps, where the process holds the address of block `a` even after its free.
fn with_address_held(settings: &str, steps: &[&str]) -> Notes {
    let text = format!("{settings}\nsteps = [{}]", steps.join(", "));
    let run = |script: &[_]| Notes::of_file(&Machine::example(), text.clone(), script);
    let is_of_a = |site: &crate::action::Site| site.call.allocates() && site.bytes == 1 << 20;
    let allocation = run(&[]).calls.iter().position(is_of_a).unwrap();
    run(&[(allocation, Ok([RUNTIMES_OWN, 0]))])
}

#[test]
fn a_late_query_is_waived_only_if_the_runtime_may_have_made_a_buffer_since_the_free() {
    let in_threads = |steps: &[&str]| {
        format!(
            "{{ op = 'parallel', threads = 2, steps = [{}] }}",
            steps.join(", ")
        )
    };
    let cases: [(_, &[&str], _); 9] = [
        ("", &[FREED, QUERY], true),
        ("", &[FREED, FILL, QUERY], true),
        ("", &[RESTART, FREED, QUERY], true),
        ("", &[FREED, RESTART, QUERY], false),
        ("", &[&in_threads(&[FREED, FILL])], true),
        (UNCOUNTED, &[FREED, QUERY], true),
        (UNCOUNTED, &[FILL, FREED, QUERY], true),
        (UNCOUNTED, &[FREED, FILL, QUERY], false),
        (UNCOUNTED, &[&in_threads(&[FREED, FILL])], false),
    ];
    for (settings, steps, is_checked) in cases {
        let notes = with_address_held(settings, steps);
        let probe = format!("PointerInfo({RUNTIMES_OWN:x}, [NoBase])");
        let outcome = (
            notes.probes.contains(&probe),
            notes.waived.contains(&Check::Query),
        );
        assert_eq!(outcome, (is_checked, !is_checked), "{settings} {steps:?}");
    }
    let vacant = Notes::of(&[FREED, RESTART, QUERY].join(", "), &[]);
    assert!(vacant.probes.iter().any(|it| it.contains("NoBase")));
    assert!(!vacant.waived.contains(&Check::Query));
}

#[test]
fn a_freed_fragment_is_passed_to_a_call_until_the_runtime_may_have_a_buffer_there() {
    let stale = "{ op = 'set-userdata', name = 'a', expect = 'any' }";
    let calls = |steps: &[&str]| {
        with_address_held("", steps)
            .arguments(Call::SetUserData)
            .len()
    };
    assert_eq!(calls(&[FREED, stale]), 1);
    assert_eq!(calls(&[FREED, RESTART, stale]), 0);
}

#[test]
fn after_a_wrong_call_a_block_that_a_reservation_hides_is_asked_about_at_its_second_byte() {
    // Whether that byte was asked about, and whether the check was waived.
    let after_wrong_call = |bytes, gap: u64| {
        let steps = format!(
            "{{ op = 'reserve', name = 'r', size = '2 MiB' }}, {{ op = 'alloc', name = 'a', size = {bytes} }},
            {{ op = 'unmap', name = 'a', expect = 'any' }}"
        );
        let reserved = MISDESCRIBED - gap - (2 << 20);
        let script = [(0, Ok([reserved, 0])), (1, Ok([MISDESCRIBED, 0]))];
        let notes = Notes::on(&describing_vmem(), &steps, &script);
        let probe = format!("PointerInfo({:x}, [Type(Allocated", MISDESCRIBED + 1);
        let is_asked = notes.probes.iter().any(|it| it.starts_with(&probe));
        (is_asked, notes.waived.contains(&Check::Query))
    };
    assert_eq!(after_wrong_call(4096, 0), (true, false));
    assert_eq!(after_wrong_call(1, 0), (false, true));
    assert_eq!(after_wrong_call(4096, 4096), (false, false));
    assert_eq!(after_wrong_call(1, 4096), (false, false));
}

#[test]
fn every_block_that_threads_freed_is_asked_about() {
    let steps = "{ op = 'parallel', threads = 2, steps = [
        { op = 'alloc', name = 'a', size = 8, count = 300 }, { op = 'free', name = 'a' }] }";
    let probes = Notes::of(steps, &[]).probes;
    assert_eq!(
        probes.iter().filter(|it| it.contains("NoBase")).count(),
        600
    );
}

#[test]
fn a_freed_address_is_not_passed_once_the_runtime_has_a_buffer_there() {
    let steps = "{ op = 'alloc', name = 'a', size = '4 MiB' }, { op = 'free', name = 'a' },
        { op = 'export', name = 'fd', from = 'a', expect = 'any' }";
    assert_eq!(Notes::of(steps, &[]).arguments(Call::ExportDmabuf).len(), 1);
    let reused = Notes::of(steps, &[(0, Ok([RUNTIMES_OWN, 0]))]);
    assert!(reused.arguments(Call::ExportDmabuf).is_empty());
    assert!(reused.not_checked[0].contains("may name another"));
}
