//! Journals, in orders and states that a real program reaches only by chance.

use super::summary::Flaw;
use super::*;

const MIB: u64 = 1 << 20;
const GPU: &str = r#""place":{"agent":"gpu:0"},"flags":0"#;

struct Journal(String);

impl Journal {
    fn new() -> Self {
        let mut journal = Self(String::new());
        journal.line(1, r#""call":{"init":{}},"status":0"#);
        journal
    }

    fn line(&mut self, thread: u32, members: &str) -> &mut Self {
        self.0 += &format!("{{\"process\":1,\"thread\":{thread},{members}}}\n");
        self
    }

    fn begin(&mut self, thread: u32, name: &str, arguments: &str) -> &mut Self {
        let call = format!(r#""call":{{"{name}":{{{arguments}}}}},"origin":["{name}",null]"#);
        self.line(thread, &call)
    }

    fn end(&mut self, thread: u32, result: u64) -> &mut Self {
        self.line(thread, &format!(r#""status":0,"result":{result}"#))
    }

    fn refer(&mut self, thread: u32, kind: &str, buffer: u64, count: i64) -> &mut Self {
        self.0 += &format!("1\t{thread}\t\treference\t{kind}\t{buffer}\t{count}\t{buffer}\t0\t0\n");
        self
    }

    fn new_buffer(&mut self, thread: u32, buffer: u64, bytes: u64, address: u64) -> &mut Self {
        self.0 += &format!("1\t{thread}\t\tbuffer\t{buffer}\t{bytes}\t{address}\t0\n");
        self.refer(thread, "kfd-handle", buffer, 1)
    }

    /// A block that is a buffer of its own.
    fn alloc(&mut self, thread: u32, buffer: u64, bytes: u64, address: u64) -> &mut Self {
        self.begin(
            thread,
            "alloc",
            &format!(r#"{GPU},"via":"pool","size":{bytes}"#),
        )
        .new_buffer(thread, buffer, bytes, address)
        .end(thread, address)
    }

    fn begin_free(&mut self, thread: u32, address: u64) -> &mut Self {
        self.begin(thread, "free", &format!(r#""address":{address}"#))
    }

    fn summary(&self) -> Summary {
        audit(self.0.as_bytes()).unwrap()
    }

    fn flaws(&self) -> Vec<Flaw> {
        Vec::from_iter(self.summary().flaws.into_keys().map(|(flaw, _)| flaw))
    }
}

#[test]
fn an_address_may_be_given_again_before_its_free_returns() {
    let mut journal = Journal::new();
    journal.alloc(1, 1, 4 * MIB, MIB).begin_free(1, MIB);
    journal
        .refer(1, "kfd-handle", 1, -1)
        .alloc(2, 2, 4 * MIB, MIB)
        .end(1, 0);
    assert_eq!(journal.summary().findings(), 0);
}

#[test]
fn a_wrong_result_is_a_finding() {
    for (address, flaw) in [
        (2 * MIB, Flaw::Overlap),
        (8 * MIB + 256, Flaw::Misaligned),
        (0, Flaw::NullResult),
    ] {
        let mut journal = Journal::new();
        journal.alloc(1, 1, 4 * MIB, MIB).alloc(1, 2, 4096, address);
        assert_eq!(journal.flaws(), [flaw]);
    }
}

#[test]
fn only_a_block_of_the_caches_size_may_outlive_its_free() {
    for (bytes, leaks) in [(2 * MIB, 0), (4 * MIB, 1)] {
        let mut journal = Journal::new();
        journal
            .alloc(1, 1, bytes, 2 * MIB)
            .begin_free(1, 2 * MIB)
            .end(1, 0);
        let summary = journal.summary();
        assert_eq!((summary.leaks.len(), summary.kept.len()), (leaks, 1));
    }
}

#[test]
fn a_mapping_keeps_a_released_handles_memory_and_nothing_else_may() {
    let range = format!(r#""address":{MIB},"size":{MIB}"#);
    let mut journal = Journal::new();
    journal.begin(
        1,
        "create",
        &format!(r#"{GPU},"pinned":false,"size":{MIB}"#),
    );
    journal.new_buffer(1, 1, MIB, 0).end(1, 77);
    journal.begin(1, "map", &format!(r#"{range},"offset":0,"handle":77"#));
    journal.refer(1, "cpu-mapping", 1, MIB as i64).end(1, 0);
    journal.begin(1, "release", r#""handle":77"#).end(1, 0);
    assert_eq!(journal.summary().findings(), 0);

    journal
        .begin(1, "unmap", &range)
        .refer(1, "kfd-handle", 1, -1)
        .end(1, 0);
    let text = journal.summary().text(|_, _| unreachable!());
    assert!(
        text.contains("1 MiB of GPU 0's VRAM stayed after unmap"),
        "{text}"
    );
    assert!(
        text.contains("held by: a CPU mapping that map made\n    released: never"),
        "{text}"
    );
}

#[test]
fn a_descriptor_that_the_program_holds_is_no_leak_of_the_runtimes() {
    let mut journal = Journal::new();
    journal.alloc(1, 1, 4 * MIB, MIB);
    journal.begin(1, "export", &format!(r#""address":{MIB},"size":4096"#));
    journal.refer(1, "dmabuf", 1, 1).end(1, 9);
    journal
        .begin_free(1, MIB)
        .refer(1, "kfd-handle", 1, -1)
        .end(1, 0);
    let summary = journal.summary();
    assert_eq!((summary.findings(), summary.never_freed.len()), (0, 1));
}

#[test]
fn only_the_last_line_may_be_cut_short() {
    let whole = Journal::new().0;
    assert!(audit(format!("{whole}1\t1\t\tusa").as_bytes()).is_ok());
    assert!(audit(format!("1\t1\t\tusa\n{whole}").as_bytes()).is_err());
}

#[test]
fn a_lock_that_is_still_being_made_may_share_the_buffer_of_one_that_ends() {
    let (lock, unlock) = (
        r#""address":4096,"size":4096,"agents":[]"#,
        r#""address":4096"#,
    );
    let mut journal = Journal::new();
    journal.begin(1, "lock", lock).begin(2, "lock", lock);
    journal.new_buffer(1, 1, 4096, 0).end(1, 0);
    journal.begin(1, "unlock", unlock).end(1, 0).end(2, 0);
    assert_eq!(journal.summary().findings(), 0);
    journal.begin(2, "unlock", unlock).end(2, 0);
    assert_eq!(journal.summary().leaks.len(), 1);
}

#[test]
fn a_cached_block_may_not_keep_what_an_ipc_handle_took() {
    let mut journal = Journal::new();
    journal.alloc(1, 1, 2 * MIB, 2 * MIB);
    journal.begin(
        1,
        "ipc-create",
        &format!(r#""address":{},"size":4096"#, 2 * MIB),
    );
    journal.refer(1, "gem-handle", 1, 1).end(1, 0);
    journal.begin_free(1, 2 * MIB).end(1, 0);
    assert_eq!(journal.summary().leaks.len(), 1);
}
