//! Output is short by default, and a long run still shows its progress.

use hsa_stress_report::Results;

use crate::support::{Run, Sandbox, has_left_archive};

#[test]
#[ignore = "needs ROCr 6.4.3 and 7.2.4"]
fn a_green_suite_is_quiet_and_two_releases_compare_on_one_screen() {
    if has_left_archive("6.4.3") || has_left_archive("7.2.4") {
        return;
    }
    let sandbox = Sandbox::new();
    for release in ["6.4.3", "7.2.4"] {
        let ran = sandbox
            .hsa_stress(["run", "--runtime", release, "--out", release])
            .exits(0);
        assert!(
            ran.stdout.lines().count() + ran.stderr.lines().count() <= 40,
            "{ran}"
        );
        for bug in Results::load(&sandbox.path(release)).unwrap().bugs() {
            assert_eq!(ran.stdout.matches(&bug.name).count(), 1);
        }
    }
    let ran = sandbox.hsa_stress(["compare", "6.4.3", "7.2.4"]).exits(1);
    assert!(ran.stdout.lines().count() <= 48, "{ran}");
    assert_eq!(ran.stdout.matches("unmap-keeps-memory").count(), 1);
}

#[test]
fn verbose_gives_each_trial_a_line_and_a_long_run_shows_progress_in_a_log() {
    let sandbox = Sandbox::new();
    let run = ["run", "smoke/allocation"];
    sandbox
        .hsa_stress(run)
        .exits(0)
        .never_says("smoke/allocation (");
    sandbox
        .hsa_stress(run)
        .arg("--verbose")
        .exits(0)
        .says("smoke/allocation (");
    let slow =
        "checks = ['status']\nsteps = [{ op = 'repeat', for = '11s', steps = [{ op = 'query' }] }]";
    sandbox.write("slow.toml", slow);
    let ran = sandbox.hsa_stress(["run", "slow.toml"]).exits(0);
    assert!(
        ran.stderr.contains(" s] 0 of 1 done; running slow\n"),
        "{ran}"
    );
}
