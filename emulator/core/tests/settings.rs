//! Profiles and fault specs, as users write them.

use hsa_stress_emulator::{Call, Fault, Profile};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const CLEAN: &str = "version = 1\n[gpu]\nchip = \"gfx1030\"\nvram = \"512 MiB\"\n";

#[test]
fn built_in_profiles_print_back_to_themselves() {
    for name in Profile::BUILT_IN {
        let profile = Profile::built_in(name).unwrap();
        assert_eq!(Profile::parse(&profile.to_string()), Ok(profile));
    }
    assert_eq!(Profile::built_in("RADEON"), Some(Profile::default()));
}

#[test]
fn a_profile_may_be_saved_or_typed_untidily() {
    for text in [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.to_uppercase(),
        CLEAN.replace("512 MiB", " 512MB "),
        CLEAN.replace("512 MiB", "0.5g"),
        CLEAN.replace("\"512 MiB\"", "536_870_912"),
        format!("{CLEAN}VRAM_in_host_RAM = false"),
    ] {
        assert_eq!(
            Profile::parse(&text),
            Ok(Profile::parse(CLEAN).unwrap()),
            "{text}"
        );
    }
}

#[test]
fn a_profile_that_names_no_interface_stays_on_linux_6_12() {
    let explicit = format!("{CLEAN}[driver]\nkfd-interface = '1.17'");
    assert_eq!(
        Profile::parse(CLEAN).unwrap(),
        Profile::parse(&explicit).unwrap()
    );
}

#[test]
fn a_bad_profile_is_refused_at_its_line_and_column() {
    for (text, expected) in [
        (
            format!("{CLEAN}  cuont = 2"),
            "line 5, column 3: unknown key `cuont`; the nearest is `count`",
        ),
        (
            format!("{CLEAN}count = 17"),
            "line 5, column 9: `count` must be a whole number from 1 to 16",
        ),
        (
            format!("{CLEAN}xgmi = true"),
            "line 5, column 8: `xgmi` must be false on gfx1030",
        ),
        (
            format!("{CLEAN}[driver]\nkfd-interface = '1.24'"),
            "must be from \"1.1\" to \"1.23\"",
        ),
        (
            CLEAN.replace("gfx1030", "gfx942-apu"),
            "line 4, column 8: `vram` must be left out on gfx942-apu",
        ),
        (
            CLEAN.replace("1030", "1151")
                + "vram-in-host-ram = true\n[driver]\nkfd-interface = '1.18'",
            "line 5, column 20: `vram-in-host-ram` must be left out after interface 1.17",
        ),
        (
            format!("{CLEAN}[untidy]\nwipe-rate = '4 GiB/h'"),
            "line 6, column 13: `wipe-rate` must be 0, or from \"1 MiB/s\"",
        ),
        (
            format!("{CLEAN}[untidy]\ngraphics-neighbour = '1 GiB'"),
            "`graphics-neighbour` must be from 0 MiB to 256 MiB",
        ),
        (format!("{CLEAN}Vram = 1"), "`vram` is set twice"),
        (format!("{CLEAN}[gpu"), "line 5, column 5: "),
        (
            CLEAN.replace("1030", "1031"),
            "line 3, column 8: unknown chip `gfx1031`; the nearest is `gfx1030`",
        ),
        (
            CLEAN.replace("512 MiB", "99999999 TiB"),
            "line 4, column 8: `vram` must be",
        ),
        (
            CLEAN.replace("= 1", "= 2\nnew = 1"),
            "line 1, column 11: `version` must be the number 1",
        ),
        (String::new(), "needs `chip`"),
        ("#".repeat(Profile::MAX_BYTES + 1), "at most 64 KiB"),
    ] {
        let message = Profile::parse(&text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_profile_knows_which_runtimes_are_too_old() {
    let profile = Profile::built_in("mi300x-8").unwrap();
    assert!(
        profile
            .check_runtime(1, 5)
            .unwrap_err()
            .to_string()
            .contains("ROCm 6.0 or later")
    );
    assert_eq!(profile.check_runtime(1, 12), Ok(()));
}

#[test]
fn fault_specs_have_defaults_and_clear_errors() {
    for (spec, expected) in [
        ("mmap", "mmap:1:ENOMEM"),
        (" Free_Memory_Of_Gpu : 2+ ", "free-memory-of-gpu:2+:EBUSY"),
        ("svm:eio", "svm:1:EIO"),
        ("alloc-memory", "the nearest is `alloc-memory-of-gpu`"),
        ("svm:ENOMEN", "the nearest is `ENOMEM`"),
        ("svm:0", "NTH must be"),
        ("svm:EIO:2", "CALL[:NTH[+]][:ERRNO]"),
        ("svm:", "CALL[:NTH[+]][:ERRNO]"),
        ("svm:1+:EINTR", "would never end"),
    ] {
        let text = spec
            .parse::<Fault>()
            .map_or_else(|e| e.to_string(), |fault| fault.to_string());
        assert!(text.contains(expected), "{spec}: {text}");
    }
}

#[test]
fn the_manual_lists_every_call_and_profile() {
    let manual = [
        include_str!("../../../docs/emulator.md"),
        include_str!("../../../docs/driver-calls.md"),
    ]
    .concat();
    for name in Call::NAMES.iter().chain(Profile::BUILT_IN) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_profile_is_read_or_refused_at_a_real_line(at: prop::sample::Index, junk in ".{0,4}") {
        let mut text = Profile::built_in_source("radeon").unwrap().to_owned();
        text.insert_str(at.index(text.len()), &junk);
        match Profile::parse(&text) {
            Ok(profile) => prop_assert_eq!(Profile::parse(&profile.to_string()), Ok(profile)),
            Err(error) => prop_assert!(error.line <= text.lines().count() + 1),
        }
    }
}
