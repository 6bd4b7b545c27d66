//! Programs of several processes, and those that share or manage memory.

use super::{command, steps};
use crate::support::{Run, Sandbox};

const RELEASE: &str = "6.4.3";
const PROGRAM: [&str; 4] = [
    include_str!("../emulator/common.h"),
    include_str!("../emulator/runtime.h"),
    include_str!("../emulator/peer.h"),
    include_str!("sharing.c"),
];

/// Records a case of the program, which must give the `expected` steps. Replays both the recording
/// and its scenario, without the program's environment.
fn assert_replays(case: &str, expected: &str) {
    let sandbox = Sandbox::new();
    sandbox.compile_c("app", &PROGRAM.concat(), Some(RELEASE));
    let record = format!("record --runtime {RELEASE} -o calls.jsonl -- ./app {case}");
    command(&sandbox, &record)
        .env("HSA_ENABLE_IPC_MODE_LEGACY", "0")
        .exits(0)
        .never_says("left out");
    let scenario = command(&sandbox, "import calls.jsonl").exits(0).stdout;
    assert_eq!(steps(&scenario), expected);
    sandbox.write("app.toml", &scenario);
    command(
        &sandbox,
        &format!("run --runtime {RELEASE} app.toml calls.jsonl"),
    )
    .exits(0)
    .says("2 scenarios")
    .never_says("skipped");
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_child_attaches_its_parents_ipc_handle() {
    let expected = r#"
  { op = "alloc", name = "block.1", size = "4 MiB", agent = "gpu", memory = "coarse" },
  { op = "ipc-create", name = "ipc.1", from = "block.1" },
  { op = "process", steps = [ # process 2
    { op = "ipc-attach", name = "view.1", from = "ipc.1", agents = "gpu" },
    { op = "free", name = "view.1" },
  ] },
  { op = "free", name = "block.1" },
"#;
    assert_replays("ipc", expected);
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_parent_that_attaches_runs_inside_its_killed_child() {
    let expected = r#"
  { op = "process", end = "kill", steps = [ # process 2
    { op = "alloc", name = "block.1", size = "4 MiB", agent = "gpu", memory = "coarse" },
    { op = "ipc-create", name = "ipc.1", from = "block.1" },
    { op = "process", steps = [ # process 1
      { op = "ipc-attach", name = "view.1", from = "ipc.1", agents = "gpu" },
      { op = "free", name = "view.1" },
    ] },
  ] },
"#;
    assert_replays("killed_exporter", expected);
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn a_descriptor_is_followed_over_a_socket_to_a_killed_child() {
    let expected = r#"
  { op = "create", name = "handle.1", size = "4 MiB", agent = "gpu", memory = "coarse" },
  { op = "create", name = "handle.2", size = "4 MiB", agent = "gpu", memory = "coarse" },
  { op = "export", name = "fd.1", from = "handle.1" },
  { op = "export", name = "fd.2", from = "handle.2" },
  { op = "process", end = "kill", steps = [ # process 2
    { op = "import", name = "handle.3", from = "fd.1" },
    { op = "reserve", name = "range.1", size = "4 MiB" },
    { op = "map", name = "mapping.1", handle = "handle.3", at = "range.1" },
  ] },
  { op = "close", name = "fd.1" },
  { op = "release", name = "handle.1" },
"#;
    assert_replays("vmem", expected);
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn ranges_and_a_call_on_a_freed_block_are_kept() {
    let expected = r#"
  { op = "alloc", name = "block.1", size = "4 MiB", agent = "gpu", memory = "coarse" },
  { op = "export", name = "fd.1", from = "block.1", offset = "1 MiB", size = "1 MiB" },
  { op = "import", name = "view.1", from = "fd.1" },
  { op = "free", name = "view.1" },
  { op = "close", name = "fd.1" },
  { op = "free", name = "block.1" },
  { op = "export", name = "fd.2", from = "block.1", expect = "INVALID_ALLOCATION" },
  { op = "alloc", name = "pages.1", size = "16 KiB", via = "system" },
  { op = "lock", name = "pages.1" },
  { op = "lock", name = "pages.1", offset = "4 KiB", size = "4 KiB" },
  { op = "unlock", name = "pages.1" },
  { op = "unlock", name = "pages.1" },
  { op = "free", name = "pages.1" },
"#;
    assert_replays("ranges", expected);
}

#[test]
#[ignore = "needs ROCr 6.4.3"]
fn managed_memory_is_kept_across_a_restart() {
    let expected = r#"
  { op = "alloc", name = "pages.1", size = "4 MiB", via = "system" },
  { op = "svm-set", name = "pages.1", agents = "gpu" },
  { op = "svm-set", name = "pages.1", preferred = "gpu", read-mostly = true, coarse = true, offset = "1 MiB", size = "1 MiB" },
  { op = "prefetch", name = "pages.1", agent = "gpu", offset = "2 MiB" },
  { op = "reinit", keep = true },
"#;
    assert_replays("managed", expected);
}
