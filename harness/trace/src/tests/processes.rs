//! Recordings of several processes or threads, and of calls in any order.

use std::collections::{HashMap, HashSet};

use hsa_stress_scenario::{Op, walk};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::RECORDING_HEADER;

const INIT: &str = r#""call":{"init":{}},"status":0"#;
const SHUT_DOWN: &str = r#""call":"shut-down","status":0"#;
const PLACE: &str = r#""place":{"agent":"gpu:0"},"size":4096,"flags":0"#;

/// A call's line. It makes the object at `result`, which also serves as the identity.
fn call(name: &str, arguments: &str, status: u32, result: u64) -> String {
    format!(
        r#""call":{{"{name}":{{{arguments}}}}},"status":{status},"result":{result},"identity":"{result}""#
    )
}

/// Allocates a block, and makes an IPC handle of it.
fn share(process: u32, block: u64) -> [(u32, String); 2] {
    let alloc = call("alloc", &format!(r#"{PLACE},"via":"pool""#), 0, block);
    let range = format!(r#""address":{block},"size":4096"#);
    [
        (process, alloc),
        (process, call("ipc-create", &range, 0, block)),
    ]
}

/// Attaches a block's IPC handle, and detaches it.
fn visit(process: u32, block: u64) -> [(u32, String); 2] {
    let attach = format!(r#""identity":"{block}","size":4096,"agents":[]"#);
    let detach = call("detach", r#""address":1,"via":"ipc""#, 0, 0);
    [
        (process, call("ipc-attach", &attach, 0, 1)),
        (process, detach),
    ]
}

fn free(process: u32, block: u64) -> [(u32, String); 1] {
    [(
        process,
        call("free", &format!(r#""address":{block}"#), 0, 0),
    )]
}

/// A recording in which processes 0 to `count` start, and then write `lines`.
fn recording(count: u32, lines: &[&[(u32, String)]]) -> String {
    let starts = (0..count).map(|process| (process, INIT.to_owned()));
    let line = |(id, rest)| format!("{{\"process\":{id},\"thread\":{id},{rest}}}\n");
    RECORDING_HEADER.to_owned() + &String::from_iter(starts.chain(lines.concat()).map(line))
}

/// A recording of one process, in which the numbers of `lines` are threads.
fn threaded(lines: &[&[(u32, String)]]) -> String {
    let line = |(id, rest)| format!("{{\"process\":0,\"thread\":{id},{rest}}}\n");
    recording(1, &[]) + &String::from_iter(lines.concat().into_iter().map(line))
}

fn parse(text: &str) -> Vec<Step> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let printed = Trace::read(file.path()).unwrap().import().unwrap();
    let trials = Source::new("trace", &printed).trials();
    let mut trials = trials.unwrap_or_else(|error| panic!("{error}\n{printed}"));
    trials.remove(0).scenario.steps
}

/// The operations, with those of a process in brackets.
fn shape(steps: &[Step]) -> String {
    let word = |step: &Step| match step.op.processes() {
        Some(how) => format!("{}[{}]", how.end, shape(step.op.body())),
        None if let Op::Parallel(keys) = &step.op => format!("threads[{}]", shape(&keys.steps)),
        None => step.thread.map_or(String::new(), |it| format!("{it}:")) + step.op.word(),
    };
    Vec::from_iter(steps.iter().map(word)).join(" ")
}

#[test]
fn a_sibling_runs_inside_its_exporter() {
    let text = recording(3, &[&share(2, 8192), &visit(1, 8192), &free(2, 8192)]);
    assert_eq!(
        shape(&parse(&text)),
        "exit[alloc ipc-create exit[ipc-attach free] free]"
    );
}

#[test]
fn processes_that_import_from_each_other_are_both_served() {
    let lines: [&[_]; 4] = [
        &share(0, 8192),
        &share(1, 16384),
        &visit(0, 16384),
        &visit(1, 8192),
    ];
    let text = recording(2, &lines);
    assert_eq!(
        shape(&parse(&text)),
        "alloc ipc-create kill[alloc ipc-create kill[ipc-attach free] ipc-attach free]"
    );
    import(&text).unwrap().assert_note("1 set of imports moved");
}

#[test]
fn a_handle_whose_bytes_recur_names_the_latest_block() {
    let round = [&share(0, 8192)[..], &visit(1, 8192), &free(0, 8192)].concat();
    let steps = parse(&recording(2, &[&round, &round]));
    assert_eq!(
        shape(&steps),
        ["alloc ipc-create exit[ipc-attach free] free"; 2].join(" ")
    );
    assert!(steps[6].to_string().contains(r#"from = "ipc.2""#));
}

#[test]
fn imports_that_move_out_of_their_process_take_a_copy_of_its_reservation() {
    let map = r#""address":8192,"size":4096,"offset":0,"handle":2"#;
    let round = [
        (
            0,
            call("create", &format!(r#"{PLACE},"pinned":false"#), 0, 1),
        ),
        (0, call("export-handle", r#""handle":1"#, 0, 9)),
        (
            1,
            call("import", r#""identity":"9","via":"vmem","agents":[]"#, 0, 2),
        ),
        (1, call("map", map, 0, 0)),
        (1, call("unmap", r#""address":8192,"size":4096"#, 0, 0)),
        (0, call("close", r#""descriptor":9"#, 0, 0)),
        (0, call("release", r#""handle":1"#, 0, 0)),
    ];
    let reserve = [(1, call("reserve", r#""size":4096"#, 0, 8192))];
    let expected = " create export kill[reserve import map unmap] close release";
    assert_eq!(
        shape(&parse(&recording(2, &[&reserve, &round, &round]))),
        format!("kill[reserve]{expected}{expected}")
    );
}

#[test]
fn a_fork_of_a_running_runtime_is_left_out_and_an_exec_is_a_new_process() {
    let exec = [(0, INIT.to_owned())];
    let text = recording(
        1,
        &[&share(0, 8192), &free(5, 8192), &exec, &share(0, 8192)],
    );
    assert_eq!(
        shape(&parse(&text)),
        "kill[alloc ipc-create] kill[alloc ipc-create]"
    );
    import(&text)
        .unwrap()
        .assert_note("1 call in a forked copy");
}

#[test]
fn a_chain_of_importers_stays_within_the_limit_on_nesting() {
    let link = |process| {
        [
            visit(process, u64::from(process) << 12),
            share(process, u64::from(process + 1) << 12),
        ]
        .concat()
    };
    let links = Vec::from_iter((0..40).flat_map(link));
    let steps = parse(&recording(40, &[&links]));
    assert_eq!(
        walk(&steps)
            .filter(|it| matches!(it.op, Op::IpcAttach(_)))
            .count(),
        39
    );
}

#[test]
fn version_1_replays_its_processes_in_turn() {
    let text = recording(2, &[&share(0, 8192)[..1], &share(1, 8192)[..1]]);
    let text = text
        .replace(":2}", ":1}")
        .replace(r#"{"init":{}}"#, r#""start""#);
    assert_eq!(shape(&parse(&text)), "alloc free alloc");
}

/// Any call, on so few addresses and identities that most of them meet an object.
fn any_call() -> impl Strategy<Value = String> {
    let address = prop::sample::select(&[8192, 8192, 8192, 12288, 16384][..]);
    let size = prop::sample::select(&[4096, 4096, 4096, 8192, 100, 0][..]);
    let status = prop::sample::select(&[0, 0, 0, 0, 0, 0, 0x1001, 0x1008][..]);
    (0..26, address.clone(), address, size, status).prop_map(|(which, at, other, size, status)| {
        let address = format!(r#""address":{at}"#);
        let range = format!(r#"{address},"size":{size}"#);
        let import = format!(r#""identity":"{at}","agents":[]"#);
        let (name, arguments) = match which {
            0 | 1 => ("alloc", format!(r#"{PLACE},"via":"pool""#)),
            2 => ("free", address),
            3 => ("create", format!(r#"{PLACE},"pinned":false"#)),
            4 => ("release", format!(r#""handle":{at}"#)),
            5 => ("reserve", r#""size":8192"#.to_owned()),
            6 => ("unreserve", range),
            7 => ("map", format!(r#"{range},"offset":0,"handle":{other}"#)),
            8 => ("unmap", range),
            9 => ("set-access", format!(r#"{range},"access":[["gpu","rw"]]"#)),
            10 => ("retain", address),
            11 => ("lock", format!(r#"{range},"agents":[]"#)),
            12 => ("unlock", address),
            13 => (
                "svm-set",
                format!(r#"{range},"attributes":[{{"granularity":{size}}}]"#),
            ),
            14 => ("prefetch", format!(r#"{range},"agent":"gpu""#)),
            15 => ("ipc-create", range),
            16 => ("ipc-attach", format!(r#"{import},"size":{size}"#)),
            17 => ("export", range),
            18 => ("export-handle", format!(r#""handle":{at}"#)),
            19 => ("import", format!(r#"{import},"via":"interop""#)),
            20 => ("import", format!(r#"{import},"via":"vmem""#)),
            21 => ("detach", format!(r#"{address},"via":"ipc""#)),
            22 => ("close", format!(r#""descriptor":{at}"#)),
            23 => ("allow-access", format!(r#"{address},"agents":["gpu"]"#)),
            24 if size == 0 => return SHUT_DOWN.to_owned(),
            25 if size == 0 => return INIT.to_owned(),
            _ => ("export-handle", format!(r#""handle":{at}"#)),
        };
        call(
            name,
            &arguments,
            status,
            if status == 0 { other } else { 0 },
        )
    })
}

/// Asserts that no step without `expect` attaches an IPC handle after its block was freed, which the
/// validator leaves to the worker.
fn assert_blocks_outlive_attaches(steps: &[Step]) {
    let (mut blocks, mut freed) = (HashMap::new(), HashSet::new());
    for step in walk(steps).filter(|step| step.expect.is_none()) {
        match &step.op {
            Op::IpcCreate(keys) => _ = blocks.insert(&keys.name, &keys.from.name),
            Op::Free(keys) => _ = freed.insert(&keys.name.name),
            Op::IpcAttach(keys) => assert!(!freed.contains(blocks[&keys.from.name]), "{step}"),
            _ => {}
        }
    }
}

#[test]
fn threads_run_together_until_one_needs_what_another_did() {
    for (lines, expected) in [
        (
            [
                &share(0, 8192)[..],
                &share(1, 16384),
                &free(1, 16384),
                &free(0, 8192),
            ],
            "threads[0:alloc 0:ipc-create 1:alloc 1:ipc-create 1:free 0:free]",
        ),
        // The free does not name the handle that the other thread attaches.
        (
            [&share(0, 8192), &visit(1, 8192), &free(0, 8192), &[]],
            "alloc ipc-create threads[0:ipc-attach 0:free] free",
        ),
    ] {
        assert_eq!(shape(&parse(&threaded(&lines))), expected);
    }
}

#[test]
fn a_thread_does_not_allocate_before_another_has_made_room() {
    let large = |thread, block| {
        let keys = format!(r#"{},"via":"pool""#, PLACE.replace("4096", "1000000000"));
        [(thread, call("alloc", &keys, 0, block))]
    };
    let lines = threaded(&[&large(0, 8192), &free(0, 8192), &large(1, 8192)]);
    assert_eq!(shape(&parse(&lines)), "alloc free threads[0:alloc]");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_interleaving_of_any_calls_gives_a_valid_scenario(
        count in 1..5u32,
        lines in prop::collection::vec((0..12u32, any_call()), 0..200),
    ) {
        let lines = Vec::from_iter(lines.into_iter().map(|(id, line)| (id % count, line)));
        assert_blocks_outlive_attaches(&parse(&recording(count, &[&share(0, 8192), &lines])));
        assert_blocks_outlive_attaches(&parse(&threaded(&[&share(0, 8192), &lines])));
    }
}
