//! Recordings, in orders and states that a real program reaches only by chance.

use super::*;
use crate::RECORDING_HEADER;

const VERSION_1: &str = "{\"hsa-stress-recording\":1}\n";
const ALLOC: &str = r#""call":{"alloc":{"place":{"agent":"gpu:0","memory":"coarse"},"via":"pool","size":8,"flags":0}}"#;
const FREE: &str = r#""call":{"free":{"address":4096}}"#;
const START: &str = r#""call":"start","status":0"#;
const GRANTED: &str = r#""status":0,"result":4096"#;
const DONE: &str = r#""status":0,"result":0"#;

/// A recording of one process, from each line's thread and the rest of it.
fn recording(lines: &[(u32, &str)]) -> String {
    let line =
        |(thread, rest): &(u32, &str)| format!("{{\"process\":7,\"thread\":{thread},{rest}}}\n");
    VERSION_1.to_owned() + &String::from_iter(lines.iter().map(line))
}

fn operations(imported: &Imported) -> Vec<&str> {
    imported
        .steps
        .iter()
        .map(|step| step.split(" size").next().unwrap())
        .collect()
}

#[test]
fn overlapping_calls_are_put_in_the_order_they_took_effect() {
    let text = recording(&[
        (1, ALLOC),
        (1, GRANTED),
        (2, ALLOC),
        (1, FREE),
        (2, GRANTED),
        (1, DONE),
    ]);
    let imported = import(&text).unwrap();
    assert_eq!(
        operations(&imported),
        ["alloc block.1", "free block.1", "alloc block.2"]
    );
    assert!(!imported.notes.concat().contains("given out again"));
}

#[test]
fn the_call_in_flight_is_kept() {
    let text = recording(&[(1, ALLOC), (1, GRANTED), (1, FREE)]) + r#"{"process":7,"thr"#;
    let imported = import(&text).unwrap();
    assert_eq!(operations(&imported), ["alloc block.1", "free block.1"]);
    imported.assert_note("1 call that never returned");
    imported.assert_note("line 5, the last, is cut short");
}

#[test]
fn a_recording_of_a_later_gpu_replays_on_the_first() {
    let alloc = ALLOC.replace("gpu:0", "gpu:3");
    let grant = r#""call":{"allow-access":{"address":4096,"agents":["gpu:3"]}},"status":0"#;
    let imported = import(&recording(&[(1, &alloc), (1, GRANTED), (1, grant)])).unwrap();
    let expected = [
        "alloc block.1 size=8 agent=gpu memory=coarse",
        "allow-access block.1 agents=gpu",
    ];
    assert_eq!(imported.steps, expected);
}

#[test]
fn a_second_start_is_a_restart() {
    let text = recording(&[
        (1, START),
        (1, ALLOC),
        (1, GRANTED),
        (1, START),
        (1, ALLOC),
        (1, GRANTED),
    ]);
    assert_eq!(
        operations(&import(&text).unwrap()),
        ["alloc block.1", "free block.1", "reinit", "alloc block.2"]
    );
}

#[test]
fn a_damaged_or_newer_recording_is_refused() {
    let stray = import(&recording(&[(1, DONE)])).unwrap_err();
    assert_eq!(stray, "t:2:1: a call returns here that never began");
    let newer = import(&RECORDING_HEADER.replace('2', "3")).unwrap_err();
    assert!(newer.contains("version 3"), "{newer}");
}
