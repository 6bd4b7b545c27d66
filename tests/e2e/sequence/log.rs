//! Reads what `logger.c` writes, into a form that is the same in any process.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The size of the copies with which a worker warms a GPU up.
const WARM_UP_BYTES: &str = "64";

/// How the names end of the calls that give an object's addresses back to the process.
const FREES: [&str; 3] = ["_free", "interop_unmap_buffer", "ipc_memory_detach"];

struct Call<'l> {
    thread: &'l str,
    /// Its name, its arguments and its status.
    words: Vec<Word<'l>>,
    /// The object that it made.
    made: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Word<'l> {
    Text(&'l str),
    /// An offset into what the call with this number made.
    Object(usize, u64),
}

impl Call<'_> {
    fn is(&self, name: &str) -> bool {
        matches!(self.words[0], Word::Text(own) if own.ends_with(name))
    }

    fn objects(&self) -> impl Iterator<Item = usize> {
        let used = self.words.iter().filter_map(|word| match word {
            Word::Object(object, _) => Some(*object),
            Word::Text(_) => None,
        });
        used.chain(self.made)
    }
}

/// Whether a call takes another number for a descriptor, or a descriptor for an address. Its error
/// then depends on which descriptors the process has, and a worker has more than a program.
fn passes_stray_number(calls: &[Call], number: usize) -> bool {
    let call = &calls[number];
    let is_descriptor = |object: usize| {
        let maker = &calls[object];
        maker.is("export_shareable_handle") || maker.is("export_dmabuf") || maker.is("_dmabuf_v2")
    };
    let passes_one = call.objects().any(is_descriptor);
    let takes_one = [
        "import_shareable_handle",
        "interop_map_buffer",
        "close_dmabuf",
    ];
    passes_one != takes_one.iter().any(|name| call.is(name))
}

fn parse<'l>(log: &[&'l str]) -> Vec<Call<'l>> {
    let mut calls: Vec<Call> = Vec::new();
    // The end and the maker of each live object, by its start.
    let mut live: BTreeMap<u64, (u64, usize)> = BTreeMap::new();
    // Each thread's call in flight, with the object that it frees.
    let mut in_flight = HashMap::new();
    let mut starts = 0;
    for line in log {
        let (thread, rest) = line.split_once(' ').unwrap();
        if let ["=", status, made, bytes] = Vec::from_iter(rest.split(' '))[..] {
            let (number, freed): (usize, Option<_>) = in_flight.remove(thread).unwrap();
            let made = made.parse::<u64>().unwrap();
            if made != 0 {
                let end = made + bytes.parse::<u64>().unwrap();
                // Whatever was there before has gone, though not by a call that frees.
                live.extract_if(made..end, |_, _| true).for_each(drop);
                live.insert(made, (end, number));
                calls[number].made = Some(number);
            }
            let is_vague = status != "0" && passes_stray_number(&calls, number);
            let status = if is_vague { "error" } else { status };
            calls[number].words.push(Word::Text(status));
            live.extend(freed.filter(|_| status != "0"));
            if status == "0" && calls[number].is("hsa_init") {
                starts += 1;
            } else if status == "0" && calls[number].is("hsa_shut_down") {
                starts -= 1;
                // The last stop may unmap any range. A descriptor or a handle covers none.
                live.retain(|start, (end, _)| starts > 0 || *end == start + 1);
            }
            continue;
        }
        let address = |text: &str| text.strip_prefix('@')?.parse::<u64>().ok();
        let word = |text| match address(text).map(|at| (at, live.range(..=at).next_back())) {
            Some((at, Some((start, &(end, maker))))) if at < end => Word::Object(maker, at - start),
            Some(_) => Word::Text("?"),
            None => Word::Text(text),
        };
        let call = Call {
            thread,
            words: rest.split(' ').map(word).collect(),
            made: None,
        };
        let first = rest.split(' ').find_map(address);
        let freed = first
            .filter(|_| FREES.iter().any(|name| call.is(name)))
            .and_then(|start| live.remove_entry(&start));
        in_flight.insert(thread, (calls.len(), freed));
        calls.push(call);
    }
    calls
}

/// Drops a worker's calls on its signals, its staging buffer and the blocks that it warms up with.
fn without_set_up(mut calls: Vec<Call>) -> Vec<Call> {
    let mut own = BTreeSet::new();
    for three in calls.windows(3) {
        let [first, second, third] = three else {
            unreachable!()
        };
        let stages = first.is("signal_create")
            && first.thread == calls[0].thread
            && second.is("allocate")
            && third.is("allow_access");
        own.extend(second.made.filter(|_| stages));
        // A step could make the same three calls, which are then dropped for its program too.
        let tries_ipc = second.is("ipc_memory_create") && third.is("pool_free");
        own.extend(first.made.filter(|_| tries_ipc && first.is("allocate")));
        let warms = third.words.contains(&Word::Text(WARM_UP_BYTES))
            && third.objects().any(|object| own.contains(&object));
        own.extend(
            second
                .made
                .filter(|_| warms && second.words.contains(&Word::Text("4096"))),
        );
    }
    calls.retain(|call| !call.is("signal_create") && !call.objects().any(|it| own.contains(&it)));
    calls
}

/// The calls of each thread of the first process, and then those of the others in sorted order.
pub fn calls_by_thread(log: &str) -> Vec<Vec<String>> {
    let mut processes: Vec<(&str, Vec<&str>)> = Vec::new();
    for (process, rest) in log.lines().filter_map(|line| line.split_once(' ')) {
        match processes.iter_mut().find(|it| it.0 == process) {
            Some((_, lines)) => lines.push(rest),
            None => processes.push((process, vec![rest])),
        }
    }
    let mut all = Vec::from_iter(processes.iter().map(|(_, lines)| of_process(lines)));
    all[1..].sort();
    all.concat()
}

/// The calls of the main thread, and then those of the others in sorted order. An object is named by
/// how many its thread had made before it.
fn of_process(log: &[&str]) -> Vec<Vec<String>> {
    let calls = without_set_up(parse(log));
    let (mut names, mut made) = (HashMap::new(), HashMap::new());
    let mut threads: HashMap<&str, Vec<String>> = HashMap::new();
    for call in &calls {
        let word = |word: &Word| match word {
            Word::Text(text) => (*text).to_owned(),
            Word::Object(object, offset) => format!("{}+{offset}", names[object]),
        };
        let text = Vec::from_iter(call.words.iter().map(word)).join(" ");
        threads.entry(call.thread).or_default().push(text);
        if let Some(object) = call.made {
            let count = made
                .entry(call.thread)
                .and_modify(|it| *it += 1)
                .or_insert(0);
            let maker = if call.thread == calls[0].thread {
                "main"
            } else {
                "thread"
            };
            names.insert(object, format!("{maker}{count}"));
        }
    }
    let main = threads.remove(calls[0].thread);
    let mut others = Vec::from_iter(threads.into_values());
    others.sort();
    main.into_iter().chain(others).collect()
}

#[test]
fn host_pages_are_not_named_after_an_object_that_was_there() {
    let last_call = |between: &[&str]| {
        let made = [
            ["hsa_init", "= 0 0 1"].as_slice(),
            &["hsa_amd_ipc_memory_attach", "= 0 4096 8192"],
            between,
            &["hsa_memory_register @8192", "= 0 0 1"],
        ];
        let log = String::from_iter(made.concat().iter().map(|it| format!("1 1 {it}\n")));
        calls_by_thread(&log).remove(0).pop().unwrap()
    };
    let (live, gone) = (
        "hsa_memory_register main0+4096 0",
        "hsa_memory_register ? 0",
    );
    let (succeeds, fails) = ("= 0 0 1", "= 4097 0 1");
    for end in [
        "hsa_memory_free @4096",
        "hsa_amd_interop_unmap_buffer @4096",
        "hsa_amd_ipc_memory_detach @4096",
        "hsa_shut_down",
    ] {
        assert_eq!(last_call(&[end, succeeds]), gone, "{end}");
        assert_eq!(last_call(&[end, fails]), live, "{end}");
    }
    let nested = ["hsa_init", succeeds, "hsa_shut_down", succeeds];
    assert_eq!(last_call(&nested), live);
}

#[test]
fn a_descriptor_keeps_its_name_past_the_last_stop() {
    let log = "1 1 hsa_init\n1 1 = 0 0 1
1 1 hsa_amd_portable_export_dmabuf\n1 1 = 0 7 1
1 1 hsa_shut_down\n1 1 = 0 0 1
1 1 hsa_amd_portable_close_dmabuf @7\n1 1 = 0 0 1";
    let calls = calls_by_thread(log).remove(0);
    assert_eq!(calls[3], "hsa_amd_portable_close_dmabuf main0+0 0");
}
