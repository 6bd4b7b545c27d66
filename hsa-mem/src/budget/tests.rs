use std::path::Path;

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

use super::*;
use crate::sysfs::tests::write;

const MIB: u64 = 1 << 20;

fn write_meminfo(root: &Path, available_mib: u64, cma_mib: u64) {
    let (available, cma) = (available_mib << 10, cma_mib << 10);
    let text = format!("MemTotal: 99999999 kB\nMemAvailable:  {available} kB\nCmaFree: {cma} kB\n");
    write(root, "proc/meminfo", text);
}

/// Writes nested cgroups, each as (limit, anonymous memory, file cache) in MiB.
fn write_cgroups(root: &Path, v1: bool, groups: &[(Option<u64>, u64, u64)]) {
    let mut group = String::new();
    for &(limit, anonymous, cache) in groups {
        group += "/a:b";
        let limit = limit.map(|mib| (mib * MIB).to_string());
        let (usage, cache) = ((anonymous + cache) * MIB, cache * MIB);
        if v1 {
            let file = |name| format!("sys/fs/cgroup/memory{group}/memory.{name}");
            write(
                root,
                &file("limit_in_bytes"),
                limit.unwrap_or("9223372036854771712".into()),
            );
            write(root, &file("usage_in_bytes"), usage);
            write(
                root,
                &file("stat"),
                format!("inactive_file 1\ntotal_inactive_file {cache}\n"),
            );
        } else {
            let file = |name| format!("sys/fs/cgroup{group}/memory.{name}");
            write(root, &file("max"), limit.unwrap_or("max".into()));
            write(root, &file("current"), usage);
            write(
                root,
                &file("stat"),
                format!("active_file {cache}\ninactive_file 0\n"),
            );
        }
    }
    let hierarchy = if v1 { "0::/\n4:cpu,memory" } else { "0:" };
    write(root, "proc/self/cgroup", format!("{hierarchy}:{group}/\n"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn the_largest_request_that_fits_is_the_models(
        (available, cma) in (0..8000u64, 0..1000u64),
        v1: bool,
        groups in vec((option::of(0..9000u64), 0..2000u64, 0..2000u64), 0..4),
        (gtt, reserve) in (0..500u64, 0..2000u64),
    ) {
        let root = tempfile::tempdir().unwrap();
        write_meminfo(root.path(), available, cma);
        write_cgroups(root.path(), v1, &groups);
        let host = HostMemory::read_under(root.path()).unwrap().holding_gtt(gtt * MIB);

        let rooms = groups.iter().filter_map(|&(limit, used, _)| Some(limit?.saturating_sub(used + gtt)));
        let usable = rooms.fold(available.saturating_sub(cma), u64::min);
        prop_assert_eq!(host.usable_bytes(), usable * MIB);
        let fits = |bytes| Budget::with_reserve(reserve * MIB).check_against(host, bytes).is_ok();
        let largest = usable.saturating_sub(reserve) * MIB;
        prop_assert_eq!(fits(largest), usable >= reserve);
        prop_assert!(!fits(largest + 1) && !fits(u64::MAX));
    }
}

#[test]
fn a_refusal_gives_the_figures() {
    let root = tempfile::tempdir().unwrap();
    write_meminfo(root.path(), 8192, 512);
    write_cgroups(root.path(), false, &[(Some(4096), 1024, 100)]);
    let refusal = Budget::default().judge(HostMemory::read_under(root.path()), 1025 * MIB);
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "1025 MiB of host memory was asked for, but 3072 MiB is usable (MemAvailable 8192 MiB \
         less CmaFree 512 MiB, capped by the cgroup's headroom of 3072 MiB) and 2048 MiB must \
         stay in reserve"
    );
}

#[test]
fn unreadable_figures_refuse_everything() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    let culprit = || match Budget::with_reserve(0).judge(HostMemory::read_under(root), 1) {
        Err(Refusal::Unreadable { source, .. }) => source.path,
        other => panic!("{other:?}"),
    };
    assert!(culprit().ends_with("meminfo"));
    write(root, "proc/meminfo", "MemTotal: 4096 kB\n");
    assert!(culprit().ends_with("meminfo"));
    write_meminfo(root, 8192, 0);
    write(root, "proc/self/cgroup", "0::/\n");
    write(root, "sys/fs/cgroup/memory.max", "lots");
    assert!(culprit().ends_with("memory.max"));
}
