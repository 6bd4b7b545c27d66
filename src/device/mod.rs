//! Choosing between the machine's GPUs and emulated ones.

mod machine;
pub(crate) mod visible;

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use hsa_stress_emulator::{Launch, Profile};

pub(crate) use machine::Machine;

use crate::embedded;

/// What `--device` asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeviceSpec {
    /// The hardware, unless nothing on the machine suggests that there should be any.
    #[default]
    Auto,
    Hardware,
    /// A built-in profile's name, or a profile file.
    Emulated(String),
}

impl FromStr for DeviceSpec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, profile) = match text.split_once(':') {
            Some((kind, profile)) => (kind, Some(profile)),
            None => (text, None),
        };
        Ok(match (kind.trim().to_lowercase().as_str(), profile) {
            ("auto" | "", None) => Self::Auto,
            ("hardware", None) => Self::Hardware,
            ("emulated", None) => Self::Emulated(Profile::BUILT_IN[0].to_owned()),
            ("emulated", Some(profile)) => Self::Emulated(profile.to_owned()),
            _ => bail!("expected auto, hardware, emulated or emulated:PROFILE"),
        })
    }
}

/// What the runtime will talk to.
#[derive(Clone, Debug)]
pub(crate) enum Device {
    Hardware,
    Emulated(Emulated),
}

impl Device {
    /// Never falls back: a GPU that is present but unusable must not turn a CI job green.
    pub(crate) fn choose(spec: &DeviceSpec, machine: &Machine) -> Result<Self> {
        Ok(match spec {
            DeviceSpec::Emulated(profile) => Self::Emulated(Emulated::load(profile)?),
            DeviceSpec::Auto if !machine.expects_gpu() => Self::Emulated(Emulated::default()),
            DeviceSpec::Auto | DeviceSpec::Hardware => Self::Hardware,
        })
    }
}

impl fmt::Display for Device {
    /// As `--device` takes it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hardware => f.write_str("hardware"),
            Self::Emulated(emulated) => write!(f, "emulated:{}", emulated.name),
        }
    }
}

/// An emulated machine.
#[derive(Clone, Debug)]
pub(crate) struct Emulated {
    /// The profile, as the user named it.
    pub(crate) name: String,
    pub(crate) launch: Launch,
}

impl Default for Emulated {
    fn default() -> Self {
        Self {
            name: Profile::BUILT_IN[0].to_owned(),
            launch: Launch::default(),
        }
    }
}

impl Emulated {
    fn load(name: &str) -> Result<Self> {
        let profile = match Profile::built_in(name) {
            Some(profile) => profile,
            None => read_profile(Path::new(name))?,
        };
        Ok(Self {
            name: name.to_owned(),
            launch: Launch {
                profile,
                ..Launch::default()
            },
        })
    }
}

fn read_profile(path: &Path) -> Result<Profile> {
    let file = File::open(path).with_context(|| {
        let names = Profile::BUILT_IN.join(", ");
        format!(
            "`{}` is neither a built-in profile ({names}) nor a file",
            path.display()
        )
    })?;
    let mut text = String::new();
    // One byte past the limit is enough for the parser to refuse it.
    let read = file
        .take(Profile::MAX_BYTES as u64 + 1)
        .read_to_string(&mut text);
    read.map_err(anyhow::Error::from)
        .and_then(|_| Ok(Profile::parse(&text)?))
        .with_context(|| format!("bad profile {}", path.display()))
}

/// The loader's variables for a process that uses the libraries in `runtime_folder`, on the
/// emulated driver if `emulate`. Whatever they hold already stays, after our own entries.
pub(crate) fn loader_env(
    runtime_folder: &Path,
    emulate: bool,
) -> Result<Vec<(OsString, OsString)>> {
    let mut variables = Vec::new();
    let mut folders = vec![runtime_folder.to_owned()];
    if emulate {
        let shim = embedded::PRELOAD.path()?;
        // LD_PRELOAD has no way to quote a space, but a bare name is sought on the library path.
        let entry = match (shim.parent(), shim.file_name()) {
            (Some(folder), Some(name)) if contains_any(&shim, b" :") => {
                folders.push(folder.to_owned());
                name
            }
            _ => shim.as_os_str(),
        };
        variables.push(prepend("LD_PRELOAD", entry.to_owned()));
    }
    for folder in &folders {
        ensure!(
            !contains_any(folder, b":;"),
            "the loader cannot search {}, as its path has a colon or semicolon",
            folder.display()
        );
    }
    variables.push(prepend("LD_LIBRARY_PATH", env::join_paths(folders)?));
    Ok(variables)
}

fn contains_any(path: &Path, separators: &[u8]) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    bytes.iter().any(|byte| separators.contains(byte))
}

fn prepend(variable: &str, mut value: OsString) -> (OsString, OsString) {
    // An empty entry would mean the current folder.
    if let Some(existing) = env::var_os(variable).filter(|existing| !existing.is_empty()) {
        value.push(":");
        value.push(existing);
    }
    (variable.into(), value)
}
