//! GGUF's keys and values. Strings and arrays stay in the file until they are asked for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::error::quoted;

pub type Metadata<'a> = BTreeMap<String, Value<'a>>;

/// The types of GGUF's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Unsigned(usize),
    Signed(usize),
    F32,
    F64,
    Bool,
    Text,
    Array,
}

impl Kind {
    pub fn from_id(id: u32) -> Option<Kind> {
        use Kind::*;
        #[rustfmt::skip]
        const BY_ID: [Kind; 13] = [
            Unsigned(1), Signed(1), Unsigned(2), Signed(2), Unsigned(4), Signed(4), F32, Bool, Text, Array,
            Unsigned(8), Signed(8), F64,
        ];
        BY_ID.get(id as usize).copied()
    }

    /// The bytes of one value; for a string or an array, of an empty one.
    pub fn least_bytes(self) -> usize {
        match self {
            Kind::Unsigned(bytes) | Kind::Signed(bytes) => bytes,
            Kind::Bool => 1,
            Kind::F32 => 4,
            Kind::F64 | Kind::Text => 8,
            Kind::Array => 12,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    /// `bytes` are `length` values as the file has them.
    Array {
        kind: Kind,
        length: usize,
        bytes: Cow<'a, [u8]>,
    },
}

impl<'a> Value<'a> {
    /// Takes a number or a string off the front of `bytes`.
    pub fn take(kind: Kind, bytes: &mut &'a [u8]) -> Option<Value<'a>> {
        let mut word = [0; 8];
        word.get_mut(..kind.least_bytes())?.copy_from_slice(bytes.split_off(..kind.least_bytes())?);
        let bits = u64::from_le_bytes(word);
        Some(match kind {
            Kind::Unsigned(_) => Value::Integer(bits.into()),
            Kind::Signed(width) => Value::Integer(((bits << (64 - 8 * width)) as i64 >> (64 - 8 * width)).into()),
            Kind::F32 => Value::Float(f32::from_bits(bits as u32).into()),
            Kind::F64 => Value::Float(f64::from_bits(bits)),
            Kind::Bool => Value::Bool(bits != 0),
            Kind::Text => Value::Text(bytes.split_off(..usize::try_from(bits).ok()?)?),
            Kind::Array => return None,
        })
    }

    pub fn flags(flags: impl Iterator<Item = bool>) -> Value<'a> {
        let bytes: Vec<u8> = flags.map(u8::from).collect();
        Value::Array { kind: Kind::Bool, length: bytes.len(), bytes: bytes.into() }
    }

    /// The elements, if this is an array of numbers or of strings.
    pub fn elements(&self) -> Option<impl Iterator<Item = Value<'_>>> {
        match self {
            Value::Array { kind, bytes, .. } if *kind != Kind::Array => {
                let mut rest: &[u8] = bytes;
                Some(std::iter::from_fn(move || Value::take(*kind, &mut rest)))
            }
            _ => None,
        }
    }

    pub fn integer<T: TryFrom<i128>>(&self) -> Option<T> {
        match self {
            Value::Integer(value) => T::try_from(*value).ok(),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<f32> {
        match *self {
            Value::Integer(value) => Some(value as f32),
            Value::Float(value) => Some(value as f32),
            Value::Bool(value) => Some(value.into()),
            _ => None,
        }
    }

    pub fn flag(&self) -> Option<bool> {
        match *self {
            Value::Bool(flag) => Some(flag),
            Value::Integer(value @ (0 | 1)) => Some(value == 1),
            _ => None,
        }
    }

    /// What is not UTF-8 becomes the ASCII substitute character, which unlike U+FFFD never makes the text longer.
    pub fn text(&self) -> Option<String> {
        let Value::Text(bytes) = self else { return None };
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().first().map(|_| '\x1a'));
        }
        Some(text)
    }
}

impl std::fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Value::Integer(value) => write!(f, "{value}"),
            Value::Float(value) => write!(f, "{:?}", *value as f32),
            Value::Bool(value) => write!(f, "{value}"),
            Value::Text(bytes) => f.write_str(&quoted(&String::from_utf8_lossy(&bytes[..bytes.len().min(512)]))),
            Value::Array { length, .. } => write!(f, "an array of {length}"),
        }
    }
}
