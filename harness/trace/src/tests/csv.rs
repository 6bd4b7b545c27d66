//! rocprofv3's CSV: its versions, what applications do, and what spreadsheets do.

use hsa_stress_replay::OpenStream;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const CURRENT: &str = r#""Kind","Operation","Agent_Id","Allocation_Size","Address","Correlation_Id","Start_Timestamp","End_Timestamp"
"MEMORY_ALLOCATION","MEMORY_ALLOCATION_ALLOCATE","Agent 0",512,"0x00007e00000a1000",1,5000000000000100,5000000000000150
"MEMORY_ALLOCATION","MEMORY_ALLOCATION_ALLOCATE","Agent 1",3145728,"0x00007e0000c00000",2,5000000000000200,5000000000000250
"MEMORY_ALLOCATION","MEMORY_ALLOCATION_FREE","",0,"0x00007e00000a1000",3,5000000000000300,5000000000000350
"#;

const STEPS: [&str; 3] = [
    "alloc block.1 size=512 agent=cpu",
    "alloc block.2 size=3 MiB agent=gpu",
    "free block.1",
];

/// A trace with the fewest columns, from rows of `operation,agent,size,address,start,end`.
fn short(rows: &[impl AsRef<str>]) -> String {
    let header = "Operation,Agent_Id,Allocation_Size,Address,Start_Timestamp,End_Timestamp\n";
    rows.iter()
        .fold(header.to_owned(), |text, row| text + row.as_ref() + "\n")
}

fn each_line(change: impl Fn(&str) -> String) -> String {
    CURRENT.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn every_version_gives_the_same_steps() {
    let bare = CURRENT.replace("\"Agent ", "\"");
    let free_by = |agent: &str| bare.replace(r#"FREE","","#, &format!(r#"FREE",{agent},"#));
    let decimal = bare
        .replace("\"Address", "\"Starting_Address")
        .replace("\"0x00007e00000a1000\"", &0x7e00_000a_1000_u64.to_string());
    let rocpd = each_line(|line| match line.contains("Kind") {
        true => format!("\"Guid\",{line}"),
        false => format!("\"5a1c\",{}", line.replace("7e", "7E").replace("a1", "A1")),
    }) + "\"5a1c\",\"SCRATCH_MEMORY\",\"SCRATCH_MEMORY_ALLOC\",\"Agent 1\",64,\"\",4,1,2\n";
    let typed = CURRENT
        .replace("Agent 0", "CPU 0")
        .replace("Agent 1", "GPU 0");
    let frees = ["0", "", "\"", "\"\"\"", "18446744073709551615"].map(free_by);
    for text in [CURRENT.to_owned(), decimal, rocpd, typed]
        .iter()
        .chain(&frees)
    {
        assert_eq!(import(text).unwrap().steps, STEPS, "{text}");
    }
}

#[test]
fn a_file_as_people_save_it_is_the_same_trace() {
    let (header, rows) = CURRENT.split_once('\n').unwrap();
    let reversed = |parts: Vec<&str>, glue| Vec::from_iter(parts.into_iter().rev()).join(glue);
    for text in [
        CURRENT.replace('\n', "\r\n"),
        format!("\u{feff}{CURRENT}"),
        CURRENT.to_lowercase(),
        CURRENT.to_uppercase(),
        CURRENT.replace('"', ""),
        CURRENT.replace(',', ";"),
        CURRENT.replace(',', "\t"),
        CURRENT.replace(',', " , "),
        CURRENT.replace(",512,", ",512.0,"),
        CURRENT.replace(",512,", ",5.12E+02,"),
        CURRENT.replace('\n', "\r"),
        CURRENT.trim_end().to_owned(),
        format!("Tuesday's run,,\n\n{CURRENT},,,,,,,\n\n"),
        format!("{CURRENT}{header}\n"),
        format!("{header}\n{}\n", reversed(rows.lines().collect(), "\n")),
        each_line(|line| reversed(line.split(',').collect(), ",")),
        each_line(|line| format!("\"one, two\",{line},")),
    ] {
        assert_eq!(import(&text), import(CURRENT), "{text}");
    }
}

#[test]
fn an_error_has_its_position_and_its_cause() {
    let address = "\"0x00007e00000a1000\"";
    for (from, to, message) in [
        (
            address,
            "1.38538E+14",
            "t:2:64: the address `1.38538E+14` has been rounded, as a spreadsheet",
        ),
        (
            address,
            "138538000000000",
            "t:2:64: the address `138538000000000` has been rounded",
        ),
        (
            "5000000000000200",
            "\"5,00E+15\"",
            "the timestamp `5,00E+15` has been rounded",
        ),
        (
            "3145728",
            "3.15E+06",
            "t:3:60: the size `3.15E+06` has been rounded",
        ),
        ("3145728", "18446744073709551616", "is too large"),
        ("3145728", "-1", "the size `-1` is not a whole number"),
        ("3145728", "3.145", "the size `3.145` is not a whole number"),
        (
            "3145728",
            "3,145,728",
            "t:3:1: the row has 10 cells, and the header has 8",
        ),
        ("3145728", "3.000", "the size `3.000` is not a whole number"),
        ("3145728", "", "t:3:60: the size is missing"),
        ("Agent 1", "NPU 1", "t:3:50: `NPU 1` is not an agent"),
        ("_FREE", "_FRE", "did you mean `MEMORY_ALLOCATION_FREE`?"),
        (
            "Allocation_Size",
            "Bytes",
            "t:1:1: the header has no column `Allocation_Size`",
        ),
        (
            "Correlation_Id",
            "Address",
            "has the column `Address` twice",
        ),
        (
            "Operation",
            "Kernel_Name",
            "t: this is not an allocation trace",
        ),
        (
            "Agent 1",
            &"x".repeat(70_000),
            "t:3:1: the line is longer than the limit of 64 KiB",
        ),
    ] {
        let error = import(&CURRENT.replace(from, to)).unwrap_err();
        assert!(error.contains(message), "{message:?} in {error:?}");
    }
    let utf16 = import_with(&[("t", b"\xff\xfeK\0i\0n\0d\0")]).unwrap_err();
    assert!(utf16.contains("not UTF-8"), "{utf16}");
    assert_eq!(
        import(&short(&["FREE,,0,0x1000,1,2"])).unwrap_err(),
        "t: it holds no allocation to replay"
    );
}

#[test]
fn a_list_of_agents_replaces_the_guess() {
    let trace = short(&[
        "ALLOCATE,Agent 1,1,0x1000,1,2",
        "ALLOCATE,Agent 3,1,0x2000,3,4",
    ]);
    let guessed = import(&trace).unwrap();
    guessed.assert_note("guessed that agent 1 is gpu, agent 3 is gpu:1");

    let list = b"Node_Id,Logical_Node_Id,Agent_Type\n0,0,CPU\n1,1,CPU\n4,2,GPU\n7,3,GPU\n";
    for name in ["77_memory_allocation_trace.csv", "renamed.csv"] {
        let listed = import_with(&[(name, trace.as_bytes()), ("77_agent_info.csv", list)]).unwrap();
        assert_eq!(
            listed.steps,
            [
                "alloc block.1 size=1 agent=cpu",
                "alloc block.2 size=1 agent=gpu"
            ]
        );
        listed.assert_note("replayed cpu:1 as cpu, gpu:1 as gpu");
        assert!(!listed.notes.concat().contains("guessed"));
    }
}

#[test]
fn the_agents_in_use_keep_their_order_and_lose_their_gaps() {
    let rows = ["ALLOCATE,GPU 6,1,0x1000,1,2", "ALLOCATE,GPU 3,1,0x2000,3,4"];
    let expected = [
        "alloc block.1 size=1 agent=gpu:1",
        "alloc block.2 size=1 agent=gpu",
    ];
    assert_eq!(import(&short(&rows)).unwrap().steps, expected);
}

#[test]
fn a_row_that_is_no_allocation_or_free_is_skipped_whatever_else_it_holds() {
    let imported = import(&short(&[
        "RECLAIM,GPU 1,64,0x1000,1,2",
        "ALLOCATE,GPU 0,1,0x1000,3,4",
        "MEMORY_ALLOCATION_REALLOC,,,,,",
        ",GPU 2,,null,5,",
    ]))
    .unwrap();
    assert_eq!(imported.steps, ["alloc block.1 size=1 agent=gpu"]);
    imported.assert_note("3 rows of scratch memory, of RECLAIM");
}

#[test]
fn an_inconsistent_trace_is_repaired_with_notes() {
    let mut text = short(&[
        "FREE,,0,0x9000,1,2",
        "FREE,,0,0x0,3,4",
        "ALLOCATE,GPU 0,10,0x1000,5,6",
        "ALLOCATE,GPU 0,20,0x1000,7,8",
        "ALLOCATE,GPU 0,30,0x0,9,10",
        "VMEM_ALLOCATE,GPU 0,4096,0x1000,11,12",
        "VMEM_FREE,,0,0x1000,13,14",
    ]);
    text.push_str("FREE,,0,0x10");
    let imported = import(&text).unwrap();
    assert_eq!(
        imported.steps,
        [
            "alloc block.1 size=10 agent=gpu",
            "free block.1",
            "alloc block.2 size=20 agent=gpu",
            "alloc block.3 size=30 agent=gpu expect=[INVALID_ARGUMENT OUT_OF_RESOURCES INVALID_ALLOCATION SUCCESS]",
            "free block.3",
            "create handle.1 size=4 KiB agent=gpu",
            "release handle.1",
        ]
    );
    for note in [
        "line 9, the last, is cut short",
        "1 free of null",
        "1 call on memory that was not live",
        "1 address given out again",
        "1 allocation that failed",
        "1 object still live",
    ] {
        imported.assert_note(note);
    }
}

#[test]
fn an_address_allocated_again_during_its_free_is_no_reuse() {
    // The second allocation begins before the free, and is logged before it.
    let rows = [
        "ALLOCATE,0,1,0x1000,1,2",
        "ALLOCATE,0,2,0x1000,3,6",
        "FREE,,0,0x1000,4,9",
    ];
    let imported = import(&short(&rows)).unwrap();
    assert_eq!(
        imported.steps[1..],
        ["free block.1", "alloc block.2 size=2 agent=cpu"]
    );
    assert!(!imported.notes.concat().contains("given out again"));
}

#[test]
fn a_stream_has_as_many_names_as_live_objects_and_starts_again() {
    let rows = (1..=300_u64).flat_map(|n| {
        [
            format!("ALLOCATE,1,5000,{},{n},{n}", n << 12),
            format!("FREE,,0,{},{n},{n}", n.saturating_sub(2) << 12),
        ]
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, short(&Vec::from_iter(rows))).unwrap();
    let trial = Trace::read(file.path()).unwrap().into_trial("t").unwrap();
    drop(file);

    let outline: Vec<_> = trial.scenario.steps.iter().map(brief).collect();
    assert_eq!(outline, ["alloc peak.0 size=24 KiB agent=gpu"]);
    let stream = OpenStream::new(trial.source.stream.as_ref().unwrap()).unwrap();
    for _ in 0..2 {
        let steps = stream.steps().unwrap();
        let steps: Vec<Step> = steps.map(Result::unwrap).collect();
        let names =
            std::collections::BTreeSet::from_iter(steps.iter().filter_map(|step| step.op.makes()));
        assert_eq!(
            (steps.len(), names.len(), steps[597].at.line),
            (598, 3, 601)
        );
    }
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// `Imported` has already asserted that the scenario is valid.
    #[test]
    fn any_rows_keep_every_allocation(
        rows in prop::collection::vec((1..5_u8, 0..4_u64, 0..4_u64, 0..20_u64), 0..40)
    ) {
        let text = |&(operation, size, page, time): &(u8, u64, u64, u64)| {
            format!("{operation},GPU 0,{size},{:#x},{time},{}", page << 12, time + size)
        };
        let imported = import(&short(&Vec::from_iter(rows.iter().map(text))));
        let steps = imported.map(|imported| imported.steps).unwrap_or_default();
        let made = steps.iter().filter(|step| step.contains("size=")).count();
        prop_assert_eq!(made, rows.iter().filter(|row| row.0 <= 2).count());
    }
}
