//! Reads a profile file, placing each error at its line and column.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Chip, Linux, Package, Profile, Untidy};
use crate::names::choose;

pub(super) const VERSION: u32 = 1;
const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;

/// Why a profile was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
#[non_exhaustive]
pub struct ProfileError {
    /// The line, from 1.
    pub line: usize,
    /// The column in characters, from 1.
    pub column: usize,
    /// What is wrong there.
    pub message: String,
}

type Result<T> = std::result::Result<T, ProfileError>;

fn error(text: &str, offset: usize, message: impl Display) -> ProfileError {
    let before = &text[..text.floor_char_boundary(offset)];
    ProfileError {
        line: before.matches('\n').count() + 1,
        column: before.chars().rev().take_while(|&c| c != '\n').count() + 1,
        message: message.to_string(),
    }
}

/// The value that a file gives to one key.
#[derive(Clone, Copy)]
struct Setting<'a> {
    text: &'a str,
    key: &'static str,
    value: &'a Spanned<DeValue<'a>>,
}

/// The settings that `table` has for each of `keys`, which are all that it may have.
fn settings<'a, const N: usize>(
    text: &'a str,
    table: &'a DeTable<'a>,
    keys: [&'static str; N],
) -> Result<[Option<Setting<'a>>; N]> {
    let mut found = [None; N];
    for (name, value) in table {
        let at = name.span().start;
        let index = choose("key", name.get_ref(), keys.into_iter().zip(0..))
            .map_err(|e| error(text, at, format_args!("{e} (of {})", keys.join(", "))))?;
        let key = keys[index];
        if found[index].replace(Setting { text, key, value }).is_some() {
            return Err(error(text, at, format_args!("`{key}` is set twice")));
        }
    }
    Ok(found)
}

fn section<'a, const N: usize>(
    section: Option<Setting<'a>>,
    keys: [&'static str; N],
) -> Result<[Option<Setting<'a>>; N]> {
    let Some(section) = section else {
        return Ok([None; N]);
    };
    let table = section
        .value
        .get_ref()
        .as_table()
        .ok_or_else(|| section.must("be a table"))?;
    settings(section.text, table, keys)
}

impl<'a> Setting<'a> {
    fn error(self, message: impl Display) -> ProfileError {
        error(self.text, self.value.span().start, message)
    }

    fn must(self, rule: impl Display) -> ProfileError {
        self.error(format_args!("`{}` must {rule}", self.key))
    }

    fn string(self) -> Result<&'a str> {
        self.value
            .get_ref()
            .as_str()
            .ok_or_else(|| self.must("be text in quotes"))
    }

    fn flag(self) -> Result<bool> {
        self.value
            .get_ref()
            .as_bool()
            .ok_or_else(|| self.must("be true or false"))
    }

    fn integer(self) -> Option<u64> {
        let integer = self.value.get_ref().as_integer()?;
        u64::from_str_radix(integer.as_str(), integer.radix()).ok()
    }

    fn count(self, most: u32) -> Result<u32> {
        self.integer()
            .and_then(|count| u32::try_from(count).ok())
            .filter(|count| (1..=most).contains(count))
            .ok_or_else(|| self.must(format_args!("be a whole number from 1 to {most}")))
    }

    /// A number of bytes, or a size in quotes that may end in `suffix`.
    fn bytes(self, suffix: &str) -> Option<u64> {
        self.integer().or_else(|| {
            let text = self.string().ok()?.trim().to_ascii_lowercase();
            let size = text.strip_suffix(suffix).unwrap_or(&text).trim_end();
            parse_size::Config::new()
                .with_binary()
                .parse_size(size)
                .ok()
        })
    }

    fn rate(self) -> Result<u64> {
        self.bytes("/s")
            .filter(|rate| *rate == 0 || (MIB..=TIB).contains(rate))
            .ok_or_else(|| self.must("be 0, or from \"1 MiB/s\" to \"1 TiB/s\""))
    }

    fn size(self, range: RangeInclusive<u64>) -> Result<u64> {
        let size = self
            .bytes("")
            .ok_or_else(|| self.must("be a size, such as \"16 GiB\""))?;
        if !range.contains(&size) {
            let (least, most) = (range.start() / MIB, range.end() / MIB);
            return Err(self.must(format_args!("be from {least} MiB to {most} MiB")));
        }
        if !size.is_multiple_of(4096) {
            return Err(self.must("be a whole number of 4 KiB pages"));
        }
        Ok(size)
    }

    fn delay(self) -> Result<Duration> {
        humantime::parse_duration(self.string()?.to_ascii_lowercase().trim())
            .ok()
            .filter(|delay| *delay <= Duration::from_secs(60))
            .ok_or_else(|| self.must("be a time of at most a minute, such as \"30 ms\""))
    }

    fn kfd_minor(self) -> Result<u32> {
        (self.string()?.trim().strip_prefix("1."))
            .and_then(|minor| minor.parse().ok())
            .filter(|minor| (1..=23).contains(minor))
            .ok_or_else(|| self.must("be from \"1.1\" to \"1.23\""))
    }

    fn chip(self) -> Result<&'static Chip> {
        choose(
            "chip",
            self.string()?,
            Chip::ALL.map(|chip| (chip.name, chip)),
        )
        .map_err(|unknown| self.error(unknown))
    }

    /// A flag that may be true only where it is `possible`.
    fn flag_if(self, possible: bool, chip: &Chip) -> Result<bool> {
        match self.flag()? {
            true if !possible => Err(self.must(format_args!("be false on {}", chip.name))),
            flag => Ok(flag),
        }
    }
}

pub(super) fn profile(text: &str) -> Result<Profile> {
    if text.len() > Profile::MAX_BYTES {
        let limit = Profile::MAX_BYTES >> 10;
        return Err(error(
            text,
            0,
            format_args!("a profile is at most {limit} KiB"),
        ));
    }
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let root = DeTable::parse(text)
        .map_err(|e| error(text, e.span().map_or(0, |span| span.start), e.message()))?;
    // The version comes first, since a later one may have keys that we do not know.
    let version = root
        .get_ref()
        .iter()
        .find(|(key, _)| key.get_ref().eq_ignore_ascii_case("version"));
    if let Some((_, value)) = version {
        let version = Setting {
            text,
            key: "version",
            value,
        };
        if version.integer() != Some(VERSION.into()) {
            return Err(version.must(format_args!(
                "be the number {VERSION}, the only one that this release reads"
            )));
        }
    }
    let top = ["version", "description", "driver", "host", "gpu", "untidy"];
    let [_, description, driver, host, gpu, untidy] = settings(text, root.get_ref(), top)?;
    let [kfd, legacy_ipc] = section(driver, ["kfd-interface", "legacy-ipc"])?;
    let [ram, cpu_nodes] = section(host, ["ram", "cpu-nodes"])?;
    let [chip, count, vram, bar, in_host_ram, xgmi, debug_firmware] = section(
        gpu,
        [
            "chip",
            "count",
            "vram",
            "bar",
            "vram-in-host-ram",
            "xgmi",
            "debug-firmware",
        ],
    )?;

    let missing = |key| {
        let at = gpu.map_or(0, |gpu| gpu.value.span().start);
        error(
            text,
            at,
            format_args!("a profile needs `{key}` in a [gpu] table"),
        )
    };
    let chip = chip.ok_or_else(|| missing("chip"))?.chip()?;
    // Profiles that name no interface were written for Linux 6.12.
    let kfd_minor = kfd.map_or(Ok(17), Setting::kfd_minor)?;
    let unified = chip.package == Package::UnifiedApu;
    let vram_bytes = match vram.or(bar).or(in_host_ram) {
        Some(setting) if unified => {
            return Err(setting.must(format_args!(
                "be left out on {}, whose memory is the host's `ram`",
                chip.name
            )));
        }
        None if unified => 0,
        _ => vram.ok_or_else(|| missing("vram"))?.size(64 * MIB..=TIB)?,
    };
    let vram_in_host_ram = match in_host_ram {
        Some(setting) if chip.is_apu() && Linux::with_kfd_minor(kfd_minor) >= Linux::V7_2 => {
            return Err(setting.must(
                "be left out after interface 1.17, where an APU uses host RAM if `vram` is less than half of it",
            ));
        }
        Some(setting) => setting.flag_if(chip.is_apu(), chip)?,
        None => unified,
    };
    let most_gpus = match chip.package {
        Package::Discrete => super::MOST_GPUS as u32,
        Package::Apu => 1,
        Package::UnifiedApu => 4,
    };
    let gpus = count.map_or(Ok(1), |s| s.count(most_gpus))?;
    Ok(Profile {
        description: description.map_or(Ok(""), Setting::string)?.to_owned(),
        kfd_minor,
        legacy_ipc: legacy_ipc.map_or(Ok(false), Setting::flag)?,
        ram_bytes: ram.map(|s| s.size(256 * MIB..=16 * TIB)).transpose()?,
        cpu_nodes: cpu_nodes.map_or(Ok(if unified { gpus } else { 1 }), |s| s.count(8))?,
        chip,
        gpus,
        vram_bytes,
        bar_bytes: bar
            .map(|s| s.size(MIB..=TIB))
            .transpose()?
            .filter(|&bar| bar < vram_bytes),
        vram_in_host_ram,
        xgmi: xgmi.map_or(Ok(false), |s| s.flag_if(chip.xgmi_sdma_engines > 0, chip))?,
        debug_firmware: debug_firmware.map_or(Ok(chip.debug_firmware), |s| {
            s.flag_if(chip.debug_firmware, chip)
        })?,
        untidy: Box::new(self::untidy(untidy, vram_bytes)?),
    })
}

fn untidy(table: Option<Setting<'_>>, vram_bytes: u64) -> Result<Untidy> {
    let [
        late_free,
        neighbour,
        per_process,
        dead_copy_engine,
        graphics_neighbour,
        gtt_neighbour,
        container,
        wipe_rate,
        page_tables,
        partitions,
    ] = section(
        table,
        [
            "late-free",
            "neighbour",
            "per-process-counter",
            "dead-copy-engine",
            "graphics-neighbour",
            "gtt-neighbour",
            "container",
            "wipe-rate",
            "page-tables",
            "partitions",
        ],
    )?;
    let size = |setting: Option<Setting<'_>>, most| setting.map_or(Ok(0), |s| s.size(0..=most));
    // A GPU with no VRAM of its own serves it from RAM, whose size we may not know yet.
    let most_neighbour_bytes = if vram_bytes == 0 { TIB } else { vram_bytes / 2 };
    Ok(Untidy {
        late_free: late_free.map_or(Ok(Duration::ZERO), Setting::delay)?,
        neighbour_bytes: size(neighbour, most_neighbour_bytes)?,
        per_process_counter: per_process.map_or(Ok(true), Setting::flag)?,
        dead_copy_engine: dead_copy_engine.map_or(Ok(false), Setting::flag)?,
        graphics_neighbour_bytes: size(graphics_neighbour, vram_bytes / 2)?,
        gtt_neighbour_bytes: size(gtt_neighbour, TIB)?,
        container: container.map_or(Ok(false), Setting::flag)?,
        wipe_bytes_per_second: wipe_rate.map_or(Ok(0), Setting::rate)?,
        page_tables: page_tables.map_or(Ok(true), Setting::flag)?,
        partitions: partitions.map_or(Ok(1), |s| s.count(8))?,
    })
}
