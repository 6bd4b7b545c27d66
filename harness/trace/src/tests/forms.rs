//! rocprofv3's JSON and SQLite, which hold the same trace here.

use super::*;

const STEPS: [&str; 5] = [
    "alloc block.1 size=512 agent=cpu",
    "create handle.1 size=2 MiB agent=gpu:1",
    "release handle.1",
    // The first process ends with this live.
    "free block.1",
    "alloc block.2 size=64 agent=gpu",
];

const JSON: &str = r#"{"rocprofiler-sdk-tool": [
 {"metadata": {"pid": 10},
  "agents": [{"id": {"handle": 900}, "type": 1, "node_id": 0},
             {"id": {"handle": 902}, "type": 2, "node_id": 2},
             {"id": {"handle": 901}, "type": 2, "node_id": 1}],
  "buffer_records": {"kernel_dispatch": [{"size": 1}], "memory_allocation": [
   {"size": 96, "operation": 4, "thread_id": 10, "start_timestamp": 50, "end_timestamp": 60,
    "agent_id": {"handle": 18446744073709551615}, "address": "0x55aa10", "allocation_size": 0},
   {"size": 96, "operation": 1, "thread_id": 10, "start_timestamp": 10, "end_timestamp": 20,
    "agent_id": {"handle": 900}, "address": "0x00007e0000001000", "allocation_size": 512},
   {"size": 96, "operation": 2, "thread_id": 10, "start_timestamp": 30, "end_timestamp": 40,
    "agent_id": {"handle": 902}, "address": "0x55aa10", "allocation_size": 2097152}]}},
 {"buffer_records": {"memory_allocation": [
   {"size": 96, "operation": 1, "thread_id": 11, "start_timestamp": 15, "end_timestamp": 25,
    "agent_id": {"handle": 900}, "address": "0x00007e0000001000", "allocation_size": 64}]},
  "agents": [{"id": {"handle": 900}, "type": 2, "node_id": 1}]}]}"#;

/// The first process has the schema of ROCm 7.0, and the second a later one.
const SQL: &str = "
    CREATE TABLE rocpd_info_agent_1a (id INTEGER PRIMARY KEY, type, type_index);
    INSERT INTO rocpd_info_agent_1a VALUES (0, 'CPU', 0), (5, 'GPU', 1), (6, NULL, 0);
    CREATE TABLE rocpd_memory_allocate_1a (pid, tid, agent_id, type, level, start, end, address, size);
    INSERT INTO rocpd_memory_allocate_1a VALUES
        (10, 10, NULL, 'FREE', 'VIRTUAL', 50, 60, 5614096, 0),
        (10, 10, 5, 'ALLOC', 'SCRATCH', 1, 2, NULL, 8192),
        (10, 10, 0, 'ALLOC', 'REAL', 10, 20, 138538465103872, 512),
        (10, 10, 5, 'ALLOC', 'VIRTUAL', 30, 40, 5614096, 2097152);
    CREATE VIEW rocpd_memory_allocate AS SELECT * FROM rocpd_memory_allocate_1a;

    CREATE TABLE rocpd_info_agent_2b (id INTEGER PRIMARY KEY, type, type_index);
    INSERT INTO rocpd_info_agent_2b VALUES (0, 'GPU', 0);
    CREATE TABLE rocpd_track_2b (id INTEGER PRIMARY KEY, pid, tid, agent_id);
    INSERT INTO rocpd_track_2b VALUES (3, 11, 11, 0);
    CREATE TABLE rocpd_timestamp_2b (id INTEGER PRIMARY KEY, value);
    INSERT INTO rocpd_timestamp_2b VALUES (1, 15), (2, 25);
    CREATE TABLE rocpd_memory_allocate_2b (track_id, type, level, start_id, end_id, address, size);
    INSERT INTO rocpd_memory_allocate_2b VALUES (3, 'ALLOC', 'REAL', 1, 2, 138538465103872, 64);";

fn import_database(sql: &str) -> Result<Imported, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t");
    let database = rusqlite::Connection::open(&path).unwrap();
    database
        .execute_batch(&format!("BEGIN; {sql} COMMIT;"))
        .unwrap();
    Imported::from_file(&path)
}

#[test]
fn json_gives_its_steps() {
    for text in [
        JSON.to_owned(),
        format!("\u{feff}\r\n{}", JSON.replace('\n', "\r\n")),
    ] {
        let imported = import(&text).unwrap();
        assert_eq!(imported.steps, STEPS);
        imported.assert_note("1 further process");
    }
}

#[test]
fn json_that_is_cut_short_keeps_its_whole_records() {
    let imported = import(&JSON[..JSON.find("2097152").unwrap() + 3]).unwrap();
    assert_eq!(imported.steps, STEPS[..1]);
    imported.assert_note("cut short: kept its first 2 records");
}

#[test]
fn a_database_gives_its_steps() {
    let imported = import_database(SQL).unwrap();
    assert_eq!(imported.steps, STEPS);
    imported.assert_note("1 row of scratch memory");
}

#[test]
fn a_record_that_is_no_allocation_or_free_is_skipped_whatever_else_it_holds() {
    let list = r#""memory_allocation": ["#;
    let records = r#"{"operation": "RECLAIM"}, {"operation": "", "address": null},"#;
    let json = JSON.replacen(list, &format!("{list}{records}"), 1);
    let sql = format!("{SQL} INSERT INTO rocpd_memory_allocate_1a (type) VALUES ('RECLAIM');");
    for imported in [import(&json).unwrap(), import_database(&sql).unwrap()] {
        assert_eq!(imported.steps, STEPS);
        imported.assert_note("2 rows of scratch memory, of RECLAIM");
    }
}

#[test]
fn errors_have_their_position_and_their_cause() {
    for (result, message) in [
        (
            import(&JSON.replace(": 512", ": 1.2345e+25")),
            "has been rounded",
        ),
        (
            import(&JSON.replace(": 512", ": -1")),
            "t:11:4: record 2: the size `-1` is not a whole number",
        ),
        (
            import(&JSON.replace("\"operation\": 2", "\"operation\": 9")),
            "unknown operation `9`",
        ),
        (import(&JSON[..40]), "the file was cut short"),
        (import(r#"{"traceEvents": []}"#), "not an allocation trace"),
        (
            import_database(&SQL.replace("512", "NULL")),
            "t: record 3: the size is missing",
        ),
        (
            import_database(&SQL.replace("'FREE'", "'FRE'")),
            "did you mean `FREE`?",
        ),
        (
            import_database("CREATE TABLE other (a);"),
            "no table `rocpd_memory_allocate`",
        ),
        (
            import("SQLite format 3\0 and nothing more"),
            "cannot read the database",
        ),
    ] {
        let error = result.unwrap_err();
        assert!(error.contains(message), "{message:?} in {error:?}");
    }
}
