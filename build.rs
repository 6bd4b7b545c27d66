//! Embeds the built-in scenarios and our shared libraries, so that the command is one file.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// A `cdylib` of this workspace that travels inside the command.
struct Library {
    /// The constant that names it in `src/embedded.rs`.
    constant: &'static str,
    package: &'static str,
    /// The folders that it is built from.
    sources: &'static [&'static str],
}

const LIBRARIES: &[Library] = &[
    Library {
        constant: "PRELOAD",
        package: "hsa-stress-preload",
        sources: &["emulator", "harness/write-error"],
    },
    Library {
        constant: "RECORDER",
        package: "hsa-stress-recorder",
        sources: &["recorder", "hsa-sys", "harness/write-error"],
    },
    Library {
        constant: "HANDOVER",
        package: "hsa-stress-handover",
        sources: &["handover"],
    },
    Library {
        constant: "SANITIZER_TAP",
        package: "hsa-stress-sanitizer-tap",
        sources: &["sanitizer-tap"],
    },
];

/// The profile in `Cargo.toml` that the libraries are built with, whatever ours is.
const PROFILE: &str = "embedded";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let built = build_libraries(&out_dir)?;

    let mut code = String::new();
    for library in LIBRARIES {
        let stem = format!("lib{}", library.package.replace('-', "_"));
        let bytes = fs::read(built.join(format!("{stem}.so")))?;
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        fs::write(out_dir.join(format!("{stem}.so")), bytes)?;
        writeln!(
            code,
            r#"pub(crate) static {constant}: Library = Library {{
                file_name: "{stem}.so",
                digest: "{digest:016x}",
                bytes: include_bytes!("{stem}.so"),
            }};"#,
            constant = library.constant,
            digest = hasher.finish(),
        )?;
    }

    println!("cargo::rerun-if-changed=scenarios");
    let root = env::current_dir()?;
    let mut files = BTreeSet::new();
    find_toml(Path::new("scenarios"), &mut files)?;
    code.push_str("/// Every file under `scenarios/`: its path in the repository, and its text.\n");
    code.push_str("pub(crate) static SCENARIO_FILES: &[(&str, &str)] = &[\n");
    for file in files {
        writeln!(code, "({file:?}, include_str!({:?})),", root.join(&file))?;
    }
    code.push_str("];\n");
    Ok(fs::write(out_dir.join("embedded.rs"), code)?)
}

/// Runs Cargo on the libraries, and returns the folder that holds them.
fn build_libraries(out_dir: &Path) -> Result<PathBuf, Box<dyn std::error::Error>> {
    // `check`, `clippy`, `build` and `--release` each have their own OUT_DIR, at
    // TARGET/PROFILE/build/PACKAGE/out. One folder above them all builds the libraries once.
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(out_dir);
    let target_dir = target_dir.join("hsa-stress-embedded");
    let target = env::var("TARGET")?;

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "--locked", "--profile", PROFILE])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        // These libraries load into other people's programs, so they must not pick up the
        // outer build's lints, sanitisers or coverage.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .stdout(io::stderr());
    for library in LIBRARIES {
        cargo.args(["--package", library.package]);
        for folder in library.sources {
            println!("cargo::rerun-if-changed={folder}");
        }
    }
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rerun-if-changed=Cargo.lock");

    if !cargo.status()?.success() {
        return Err("the embedded libraries did not build".into());
    }
    Ok(target_dir.join(target).join(PROFILE))
}

fn find_toml(folder: &Path, found: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            find_toml(&path, found)?;
        } else if path
            .extension()
            .is_some_and(|extension| extension == "toml")
        {
            found.insert(path);
        }
    }
    Ok(())
}
