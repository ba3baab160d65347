//! The reader of format 1, which is released. Its types mirror the stored bytes, and must never change. Only their
//! conversions follow the model.
//!
//! Format 1 also fixes the tiles, the quantised activations and the mailbox records as [`crate::tile`],
//! [`crate::activations`] and [`crate::mailbox`] have them. Before one of those changes, copy it here.

mod lane;
mod manifest;

/// Where its machine code counts barriers. A card's firmware writes to the same word; see [`crate::abi::FIRMWARE`].
pub const RELEASED: u32 = 0x10;
pub const PAGE_POSITIONS: u32 = 256;

pub(crate) fn decode(bytes: &[u8]) -> postcard::Result<crate::Manifest> {
    postcard::from_bytes::<manifest::Manifest>(bytes).map(Into::into)
}

fn convert<T: Into<U>, U>(stored: Vec<T>) -> Vec<U> {
    stored.into_iter().map(Into::into).collect()
}

/// Declares a stored enum whose variants the model has under the same names.
macro_rules! stored_enum {
    ($name:ident as $model:ty: $($variant:ident $(($field:ident: $type:ty))?),+) => {
        #[derive(serde::Deserialize)]
        enum $name {
            $($variant $(($type))?),+
        }

        impl From<$name> for $model {
            fn from(stored: $name) -> Self {
                match stored {
                    $($name::$variant $(($field))? => Self::$variant $(($field))?),+
                }
            }
        }
    };
}
use stored_enum;
