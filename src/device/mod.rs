//! Choosing between the machine's GPUs and emulated ones.

mod machine;
pub(crate) mod visible;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use hsa_stress_emulator::{Launch, Profile};

pub(crate) use machine::Machine;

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

pub(crate) fn read_profile(path: &Path) -> Result<Profile> {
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
