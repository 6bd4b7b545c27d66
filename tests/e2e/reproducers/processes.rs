//! Programs for findings in other processes, in parts of blocks, and around a restart.

use super::{PROVEN, build, reproducers_follow_their_faults};
use crate::planted::Planted;
use crate::support::Run;

const CRASHES: &str = "{ op = 'alloc', name = 'a', size = '2 MiB + 1' }";
const PAGES: &str = "{ op = 'alloc', name = 'pages', via = 'system', size = '64 KiB' },";

fn within(keys: &str, steps: &str) -> String {
    format!("{{ {keys}, steps = [\n{steps}\n] }}")
}

#[test]
fn a_program_follows_a_fault_into_any_kind_of_process() {
    let racing = |steps: &str| within("op = 'parallel', processes = 2", steps);
    let leaks = "{ op = 'alloc', name = 'a', agent = 'cpu', size = 4096 }";
    let forked = within(
        "op = 'process', start = 'fork'",
        "{ op = 'verify', name = 'pages' }",
    );
    #[rustfmt::skip]
    let cases = [
        ("crash", &*within("op = 'process', end = 'kill'", CRASHES)),
        ("exits", &within("op = 'process'", CRASHES)),
        ("crash", &racing(&racing(CRASHES))),
        ("guard-page-leak", &within("op = 'process'", &within("op = 'process'", leaks))),
        ("lock-hides-pages", &format!("{{ op = 'lock', name = 'pages' }}, {forked}")),
    ];
    reproducers_follow_their_faults(None, PAGES, &cases);
}

#[test]
fn a_program_follows_a_fault_in_a_part_or_a_chain() {
    let blocks = format!("{PAGES} {{ op = 'alloc', name = 'a', size = '64 KiB', count = 3 }},");
    #[rustfmt::skip]
    let cases = [
        ("lock-gives-page", "{ op = 'lock', name = 'pages', offset = 100, size = 4096 }"),
        ("copy-drops-offset", "{ op = 'copy', from = 'a[0]', to = 'a[1]', from-offset = 3, size = 4096 }"),
        ("copy-never-waits", "{ op = 'copy', from = 'a[0]', to = 'a[1..3]', chain = true }"),
    ];
    reproducers_follow_their_faults(None, &blocks, &cases);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_finding_in_an_importer_shrinks_to_a_program_with_two_processes() {
    let (planted, fault) = (Planted::around(Some("6.3.3")), "offset-stays-in-exporter");
    let mut repro = planted.hsa_stress("repro", fault);
    repro.args([
        "processes/ipc[legacy=0]",
        "--signature=content/hsa_amd_ipc_memory_attach/*/*",
    ]);
    let ran = repro.exits(0);
    ran.says("to 4 steps").says(PROVEN).says("1, SPAWN, EXIT);");
    let program = build(&planted.sandbox, &ran.stdout);
    planted.hsa_stress("emulate", "").arg(program).exits(0);
}

#[test]
#[ignore = "needs ROCr 6.3.3"]
fn a_program_that_unloads_the_library_is_not_linked_to_it() {
    let planted = Planted::around(Some("6.3.3"));
    let mut repro = planted.hsa_stress("repro", "unload-leaks");
    repro.args([
        "lifecycle/unload",
        "--no-shrink",
        "--signature=leak/*/*/address-space",
    ]);
    repro.exits(0).says(PROVEN).says("reload_runtime();");
}
