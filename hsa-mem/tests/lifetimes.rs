//! Nothing can outlive its runtime.
//!
//! A stable `rustdoc` accepts any error in a `compile_fail` example, whatever code it names. So
//! this test runs the compiler itself, on two programs for each type that differ only in whether
//! the runtime stops before or after the value's last line.

use std::{collections::BTreeSet, fmt::Write, fs, path::Path, process::Command};

/// Types whose drop releases something, and how to make one. Even that drop must come in time.
const OWNERS: &[(&str, &str)] = &[
    ("Allocation", "pool.allocate(1)?"),
    ("Arena", "Arena::new(pool)"),
    ("Dmabuf", "leak(pool.allocate(1)?).export_dmabuf()?"),
    ("GrowableBuffer", "GrowableBuffer::new(pool, 1)?"),
    ("Handle", "handle(pool)?"),
    (
        "Imported",
        "leak(leak(pool.allocate(1)?).export_dmabuf()?).map(gpu)?",
    ),
    ("Locked", "Locked::new(vec![0], &[gpu])?"),
    ("Managed", "Managed::new(&runtime, 1)?"),
    (
        "Mapping",
        "Reservation::new(&runtime, 4096)?.map(0, &handle(pool)?)?",
    ),
    ("Reservation", "Reservation::new(&runtime, 4096)?"),
    ("Signal", "Signal::new(&runtime, 1)?"),
    (
        "Tracker",
        "{ let all = Tracker::new(); all.allocate(gpu, 1, Residence::Device)?; all }",
    ),
];

/// Types that own nothing, and so must only not be used late.
const VIEWS: &[(&str, &str)] = &[
    ("Agent", "gpu"),
    ("Entry", "Entry::device(gpu, 1, 1)"),
    ("Pool", "pool"),
    ("Region", "gpu.regions().next().unwrap()"),
    ("Slice", "leak(pool.allocate(1)?).slice()"),
    ("SliceMut", "leak(pool.allocate(1)?).slice_mut()"),
];

/// Types that exist only inside `copy_scope`, which borrows their memory until it returns.
const SCOPED: &[&str] = &["CopyScope", "Transfer"];

/// `leak` keeps a parent alive with no drop of its own, which would hide a child's fault.
const PRELUDE: &str = "#![allow(unused, non_snake_case)]
use hsa_mem::{*, managed::*, sharing::*, tracker::*, vmem::*};
fn leak<'a, T>(value: T) -> &'a mut T { Box::leak(Box::new(value)) }
fn handle(pool: Pool<'_>) -> Result<Handle<'_>> { Handle::new(pool, 4096, MemoryType::NONE) }
";

const LIBRARY: &str = env!("CARGO_MANIFEST_DIR");

/// Checks a crate that uses this one, and returns the line and the code of each error.
fn errors(source: &str) -> (BTreeSet<(usize, String)>, String) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("lifetimes");
    let manifest = format!(
        "package = {{ name = 'lifetimes', edition = '2024' }}\n\
         dependencies.hsa-mem.path = {LIBRARY:?}\n[workspace]"
    );
    fs::create_dir_all(folder.join("src")).unwrap();
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.join("src/lib.rs"), source).unwrap();
    let mut locks = Path::new(LIBRARY)
        .ancestors()
        .map(|path| path.join("Cargo.lock"));
    fs::copy(
        locks.find(|lock| lock.exists()).unwrap(),
        folder.join("Cargo.lock"),
    )
    .unwrap();
    let output = Command::new(env!("CARGO"))
        .args([
            "check",
            "--offline",
            "--color=never",
            "--message-format=short",
            "--target-dir=target",
        ])
        .current_dir(folder)
        .output()
        .unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    let parse = |message: &str| {
        let (line, rest) = message.strip_prefix("src/lib.rs:")?.split_once(':')?;
        let (code, _) = rest.split_once(" error")?.1.split_once(':')?;
        Some((line.parse().ok()?, code.to_owned()))
    };
    (messages.lines().filter_map(parse).collect(), messages)
}

#[test]
fn stopping_the_runtime_first_does_not_compile() {
    let (mut source, mut expected) = (PRELUDE.to_owned(), BTreeSet::new());
    let owners = OWNERS.iter().map(|row| (row, ""));
    for ((name, make), late_use) in owners.chain(VIEWS.iter().map(|row| (row, "drop(value);"))) {
        let mut function = |prefix: &str, ending: &str| {
            writeln!(
                source,
                "fn {prefix}{name}(runtime: Runtime) -> Result<()> {{ let gpu = runtime.gpu()?; \
                 let pool = gpu.default_pool()?; let value: {name}<'_> = {make}; {ending} Ok(()) }}"
            )
            .unwrap();
            source.lines().count()
        };
        function("in_time_", "drop(value); runtime.shut_down()?;");
        let line = function("late_", &format!("runtime.shut_down()?; {late_use}"));
        // "Cannot move out of `runtime` because it is borrowed".
        expected.insert((line, "[E0505]".to_owned()));
    }
    let (found, messages) = errors(&source);
    assert_eq!(found, expected, "{source}\n{messages}");
}

fn borrowing_types(path: &Path, names: &mut BTreeSet<String>) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.for_each(|entry| borrowing_types(&entry.unwrap().path(), names));
    }
    let name = |line: &str| {
        Some(
            line.strip_prefix("pub struct ")?
                .split_once("<'")?
                .0
                .to_owned(),
        )
    };
    names.extend(fs::read_to_string(path).unwrap().lines().filter_map(name));
}

#[test]
fn every_type_with_a_lifetime_is_covered() {
    let mut declared = BTreeSet::new();
    borrowing_types(&Path::new(LIBRARY).join("src"), &mut declared);
    let covered = OWNERS
        .iter()
        .chain(VIEWS)
        .map(|(name, _)| name)
        .chain(SCOPED);
    assert_eq!(declared, covered.map(|&name| name.to_owned()).collect());
}
