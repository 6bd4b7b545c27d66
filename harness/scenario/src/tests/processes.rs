//! What other processes can see and do, and which calls may be given a wrong object.

use super::{ALLOC, meaning, refused, steps};

const HOST: &str = "{ op = 'alloc', name = 'a', size = 1, agent = 'cpu' }";
const HANDLE: &str = "{ op = 'ipc-create', name = 'h', from = 'a' }";
const FREE: &str = "{ op = 'free', name = 'a' }";

fn process(start: &str, body: &str) -> String {
    format!("{{ op = 'process', start = '{start}', steps = [{body}] }}")
}

#[test]
fn a_spawned_process_sees_handles_and_no_blocks() {
    let attach = process("spawn", "{ op = 'ipc-attach', name = 'v', from = 'h' }");
    meaning(&steps(&[ALLOC, HANDLE, &attach]));
    let verify = process("spawn", "{ op = 'verify', name = 'a' }");
    refused(&steps(&[ALLOC, &verify]), "of another process; share it");
    let outside = "{ op = 'verify', name = 'v' }";
    refused(&steps(&[ALLOC, HANDLE, &attach, outside]), "name `v`");
}

#[test]
fn only_the_restart_of_its_maker_ends_an_ipc_handle() {
    let attach = "{ op = 'reinit' }, { op = 'ipc-attach', name = 'v', from = 'h' }";
    meaning(&steps(&[ALLOC, HANDLE, &process("spawn", attach)]));
    refused(&steps(&[ALLOC, HANDLE, attach]), "to make the call anyway");
}

#[test]
fn a_forked_process_has_blocks_but_no_working_runtime() {
    let forked = |body| steps(&[HOST, &process("fork", body), FREE]);
    meaning(&forked("{ op = 'verify', name = 'a' }"));
    meaning(&forked("{ op = 'free', name = 'a', expect = 'any' }"));
    meaning(&forked(
        "{ op = 'alloc', name = 'b', size = 1, via = 'system' }",
    ));
    refused(&forked(FREE), "or give `expect`");
    refused(&forked("{ op = 'reinit' }"), "inside a forked process");
}

#[test]
fn parallel_has_threads_or_a_bounded_number_of_processes() {
    let parallel = |keys| format!("steps = [{{ op = 'parallel', {keys}, steps = [{ALLOC}] }}]");
    meaning(&parallel("processes = 64, end = 'kill'"));
    refused(&parallel("processes = 65"), "64");
    refused(&parallel("processes = 2, threads = 2"), "and not both");
    refused(
        &parallel("threads = 2, end = 'kill'"),
        "go with `processes`",
    );
}

#[test]
fn a_fault_at_the_start_opens_a_spawned_process() {
    let inject = "{ op = 'inject', call = 'acquire-vm', at-start = true }";
    meaning(&steps(&[&process("spawn", inject)]));
    let late = process("spawn", &format!("{ALLOC}, {inject}"));
    for step in [inject, &late] {
        refused(&steps(&[step]), "first step of a spawned `process`");
    }
}

#[test]
fn a_wrong_object_needs_expect_and_an_undefined_call_needs_leave() {
    for (made, call) in [
        (&[ALLOC][..], "op = 'unreserve', name = 'a'"),
        (&[ALLOC, FREE], "op = 'export', name = 'fd', from = 'a'"),
    ] {
        let with = |keys| steps(&[made, &[&format!("{{ {call}{keys} }}")]].concat());
        refused(&with(""), "give an error or \"any\" in `expect`");
        meaning(&with(", expect = 'any'"));
        meaning(&with(", expect = 'INVALID_ALLOCATION'"));
    }
    let range = "{ op = 'reserve', name = 'a', size = 4096 }";
    let text = steps(&[range, "{ op = 'free', name = 'a', expect = 'any' }"]);
    refused(&text, "allow-undefined");
    meaning(&format!("allow-undefined = true\n{text}"));
}

#[test]
fn a_step_may_have_a_thread_of_its_own() {
    let parallel = |body: &[&str]| {
        let body = body.join(", ");
        steps(&[
            ALLOC,
            &format!("{{ op = 'parallel', threads = 2, steps = [{body}] }}"),
        ])
    };
    let [read_0, read_1, read_2] =
        [0, 1, 2].map(|it| format!("{{ op = 'verify', name = 'a', thread = {it} }}"));
    let free_1 = "{ op = 'free', name = 'a', thread = 1 }";
    meaning(&parallel(&[&read_0, &read_1]));
    meaning(&parallel(&[&read_1, free_1]));
    refused(&parallel(&[&read_0, free_1]), "thread 1 changes `a`");
    refused(&parallel(&[&read_2]), "below the 2 of `threads`");
    refused(&parallel(&[&read_0, FREE]), "or to none");
    refused(&steps(&[ALLOC, &read_0]), "directly inside `parallel`");
}
