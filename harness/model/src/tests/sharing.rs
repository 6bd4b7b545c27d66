//! Processes, IPC handles, parts of objects and wrong objects.

use hsa_stress_scenario::{Call, Status};

use super::{MAPPED, Notes};

const GIB: u64 = 1 << 30;
const BLOCK: &str = "{ op = 'alloc', name = 'a', size = '4 MiB' },";

#[test]
fn shared_memory_is_allowed_until_its_last_user_goes() {
    let steps = format!(
        "{BLOCK} {{ op = 'ipc-create', name = 'h', from = 'a' }},
        {{ op = 'ipc-attach', name = 'v', from = 'h' }},
        {{ op = 'free', name = 'a' }}, {{ op = 'free', name = 'v' }}"
    );
    assert_eq!(Notes::of(&steps, &[]).allowed_mib, [4, 4, 8, 8, 0, 0]);
}

#[test]
fn an_exported_block_is_allowed_once_and_stays_allowed_if_its_free_fails() {
    let steps = format!(
        "{BLOCK} {{ op = 'export', name = 'fd', from = 'a' }}, {{ op = 'close', name = 'fd' }},
        {{ op = 'free', name = 'a' }}"
    );
    let exported = (1, Ok([7, 0]));
    assert_eq!(Notes::of(&steps, &[exported]).allowed_mib, [4, 4, 4, 0]);
    let refused = Notes::of(&steps, &[exported, (3, Err(Status::ERROR))]);
    assert_eq!(refused.allowed_mib, [4, 4, 4, 4]);
}

#[test]
fn each_process_gets_the_handles_that_it_names_and_patterns_of_its_own() {
    let steps = format!(
        "{BLOCK} {{ op = 'ipc-create', name = 'h', from = 'a' }},
        {{ op = 'ipc-create', name = 'unused', from = 'a' }},
        {{ op = 'parallel', processes = 2, steps = [{{ op = 'ipc-attach', name = 'v', from = 'h' }}] }}"
    );
    let [first, second] = &Notes::of(&steps, &[]).children[..] else {
        panic!("two processes start");
    };
    assert_eq!([first.objects.len(), second.objects.len()], [1, 1]);
    assert_ne!(first.first_identity, second.first_identity);
    assert_ne!(first.stream, second.stream);
}

#[test]
fn a_restart_that_keeps_objects_frees_none_and_allows_nothing_for_them() {
    let steps = format!("{BLOCK} {MAPPED} {{ op = 'reinit', keep = true }}");
    let notes = Notes::of(&steps, &[]);
    assert!(
        !notes
            .names()
            .iter()
            .any(|call| call.gives_back() && *call != Call::ShutDown)
    );
    assert_eq!(notes.allowed_mib.last(), Some(&0));
}

#[test]
fn a_part_is_passed_as_its_own_address_and_size() {
    let steps = "{ op = 'alloc', name = 'a', via = 'system', size = '1 MiB' },
        { op = 'lock', name = 'a', offset = 100, size = 5000 }";
    let notes = Notes::of(steps, &[]);
    let start = (1 << 50) + 100;
    assert_eq!(notes.arguments(Call::Lock), [[start, 5000]]);
    assert_eq!(notes.arguments(Call::Unlock)[0][0], start);
}

#[test]
fn what_a_wrong_object_yields_is_given_back_at_once() {
    let steps = format!("{BLOCK} {{ op = 'retain', name = 'h', from = 'a', expect = 'any' }}");
    let worked = Notes::of(&steps, &[]);
    let calls = [
        Call::PoolAllocate,
        Call::Retain,
        Call::Release,
        Call::PoolFree,
    ];
    assert_eq!(worked.names(), calls);
    assert_eq!(worked.arguments(Call::Release)[0][0], 2 * GIB);

    let refused = Notes::of(&steps, &[(1, Err(Status::ERROR))]);
    assert_eq!(refused.names(), [calls[0], calls[1], calls[3]]);
    assert!(refused.findings.is_empty());
}

#[test]
fn a_freed_address_that_a_live_block_has_taken_is_not_passed() {
    let steps = format!(
        "{BLOCK} {{ op = 'free', name = 'a' }}, {{ op = 'alloc', name = 'b', size = '4 MiB' }},
        {{ op = 'export', name = 'fd', from = 'a', expect = 'any' }}"
    );
    let elsewhere = Notes::of(&steps, &[]);
    assert_eq!(elsewhere.arguments(Call::ExportDmabuf), [[GIB, 4 << 20]]);

    let reused = Notes::of(&steps, &[(2, Ok([GIB, 0]))]);
    assert!(reused.arguments(Call::ExportDmabuf).is_empty());
    assert!(reused.not_checked[0].contains("may name another"));
}
