//! The structures and constants that cross between a program and the driver.
//!
//! Each is declared with its name in the kernel's headers, and a test compares the two. No
//! structure has implicit padding here, so each is its fields end to end, little-endian.

use std::fmt::{self, Write};

/// A value with a fixed encoding.
pub(super) trait Layout: Sized {
    const BYTES: usize;
    /// Reads from the start of `bytes`, which holds at least [`BYTES`](Self::BYTES).
    fn decode(bytes: &[u8]) -> Self;
    /// Writes to the start of `bytes`, which holds at least [`BYTES`](Self::BYTES).
    fn encode(&self, bytes: &mut [u8]);

    /// What the driver log prints for a field of this type, if anything.
    fn logged(&self) -> Option<u64> {
        None
    }

    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; Self::BYTES];
        self.encode(&mut bytes);
        bytes
    }
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Layout for $integer {
            const BYTES: usize = size_of::<Self>();

            fn decode(bytes: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|index| bytes[index]))
            }

            fn encode(&self, bytes: &mut [u8]) {
                bytes[..Self::BYTES].copy_from_slice(&self.to_le_bytes());
            }

            fn logged(&self) -> Option<u64> {
                Some((*self).into())
            }
        }
    )*};
}

integers!(u16, u32, u64);

impl<const N: usize> Layout for [u8; N] {
    const BYTES: usize = N;

    fn decode(bytes: &[u8]) -> Self {
        std::array::from_fn(|index| bytes[index])
    }

    fn encode(&self, bytes: &mut [u8]) {
        bytes[..N].copy_from_slice(self);
    }
}

/// Declares structures that encode themselves, and print as `name=0x…` for the driver log.
///
/// The kernel's name for a field follows it where the two differ. A field whose name begins with
/// `pad` stands for bytes that the driver ignores.
macro_rules! layouts {
    ($($name:ident = $c_type:literal { $($field:ident: $type:ty $(= $c_field:literal)?),* $(,)? })*) => {
        #[cfg(test)]
        #[allow(dead_code, reason = "Linux's headers lack what only AMD's driver has")]
        pub(in crate::driver) const STRUCTURES: &[super::Structure] = &[$(super::Structure {
            c_type: $c_type,
            fields: &[$(([$($c_field,)? stringify!($field)][0], <$type>::BYTES)),*],
        }),*];

        $(
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(in crate::driver) struct $name {
            $(pub $field: $type),*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::decode(&[0; Self::BYTES])
            }
        }

        #[allow(unused_assignments, reason = "the offset past the last field")]
        impl Layout for $name {
            const BYTES: usize = 0 $(+ <$type>::BYTES)*;

            fn decode(bytes: &[u8]) -> Self {
                let mut at = 0;
                $(let $field = <$type>::decode(&bytes[at..]); at += <$type>::BYTES;)*
                Self { $($field),* }
            }

            fn encode(&self, bytes: &mut [u8]) {
                let mut at = 0;
                $(self.$field.encode(&mut bytes[at..]); at += <$type>::BYTES;)*
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                super::write_fields(f, &[$((stringify!($field), self.$field.logged())),*])
            }
        }
        )*
    };
}

/// Declares modules of constants. The kernel's name for each is its module's prefix and its own.
macro_rules! constants {
    ($($module:ident = $prefix:literal { $($name:ident: $type:ty = $value:expr),* $(,)? })*) => {
        #[cfg(test)]
        pub(in crate::driver) const CONSTANTS: &[(&str, u64)] =
            &[$($((concat!($prefix, stringify!($name)), $module::$name as u64),)*)*];

        $(pub(in crate::driver) mod $module {
            $(pub const $name: $type = $value;)*
        })*
    };
}

pub(super) mod drm;
pub(super) mod ipc;
pub(super) mod kfd;

/// One of the kernel's structures, as we believe it to be.
#[cfg(test)]
pub(super) struct Structure {
    pub c_type: &'static str,
    /// The name and size of each field, in order.
    pub fields: &'static [(&'static str, usize)],
}

pub(super) fn is_padding(field: &str) -> bool {
    field.starts_with("pad")
}

fn write_fields(f: &mut fmt::Formatter<'_>, fields: &[(&str, Option<u64>)]) -> fmt::Result {
    let shown = fields.iter().filter(|(name, _)| !is_padding(name));
    let shown = shown.filter_map(|&(name, value)| Some((name, value?)));
    for (index, (name, value)) in shown.enumerate() {
        if index > 0 {
            f.write_char(' ')?;
        }
        write!(f, "{name}={value:#x}")?;
    }
    Ok(())
}

/// `O_CLOEXEC`, as the calls that export a dmabuf take it.
pub(super) const CLOSE_ON_EXEC: u32 = 0o2_000_000;
