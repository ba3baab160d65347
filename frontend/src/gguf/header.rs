//! The header of one GGUF file, as ggml's `docs/gguf.md` specifies it.

use vttc_ir::Encoding;

use crate::error::quoted;
use crate::files::Buffer;
use crate::metadata::{Kind, Metadata, Value};
use crate::{Error, limits};

pub struct Header<'a> {
    pub metadata: Metadata<'a>,
    pub entries: Vec<Entry>,
    pub length: usize,
}

/// A tensor as the header describes it; nothing about it is checked yet.
pub struct Entry {
    pub name: String,
    pub shape: Vec<u64>,
    pub encoding: Result<Encoding, u32>,
    pub offset: u64,
}

/// Reads a header of at most `budget` bytes.
pub fn read(file: &Buffer, budget: usize) -> Result<Header<'_>, Error> {
    recognise(file)?;
    let mut cursor = Cursor { file, at: 4, budget };
    check_version(file, cursor.u32()?)?;
    let tensor_count = cursor.count("tensors", limits::TENSORS)?;
    let key_count = cursor.count("keys", limits::KEYS)?;

    let mut metadata = Metadata::new();
    let mut problems = Vec::new();
    for _ in 0..key_count {
        let key = cursor.name()?;
        let kind = cursor.kind()?;
        let value = cursor.value(kind, 0)?;
        if metadata.contains_key(&key) {
            problems.push(format!("duplicate key {}", quoted(&key)));
        }
        metadata.insert(key, value);
    }
    if !problems.is_empty() {
        return Err(Error::Damaged { path: file.path.clone(), problems });
    }
    let entries = (0..tensor_count).map(|_| cursor.entry()).collect::<Result<_, _>>()?;
    Ok(Header { metadata, entries, length: cursor.at })
}

fn recognise(file: &Buffer) -> Result<(), Error> {
    file.refuse_failed_download()?;
    let what = match &file[..file.len().min(4)] {
        start if b"GGUF".starts_with(start) => return Ok(()),
        b"FUGG" => BIG_ENDIAN,
        b"lmgg" | b"fmgg" | b"tjgg" => "a GGML file, the format before GGUF; download a GGUF of the model",
        b"PK\x03\x04" => "a zip archive, perhaps a PyTorch checkpoint; use the model's GGUF or safetensors files",
        _ if file.get(4..10) == Some(b"\0\0\0\0{\"") => "a safetensors file; give the folder that holds it",
        [b'{', ..] => "JSON, not a model; give a GGUF file, or a folder of safetensors",
        _ => "not a model: a GGUF file starts with the letters GGUF",
    };
    Err(Error::not_a_model(&file.path, what))
}

const BIG_ENDIAN: &str = "a big-endian GGUF file; download the usual little-endian one";

fn check_version(file: &Buffer, version: u32) -> Result<(), Error> {
    let what = match version {
        2 | 3 => return Ok(()),
        _ if (1..=3).contains(&version.swap_bytes()) => BIG_ENDIAN.into(),
        1 => "GGUF version 1, which is obsolete; download or convert the model again".into(),
        _ => format!("GGUF version {version}; vttc reads versions 2 and 3"),
    };
    Err(Error::not_a_model(&file.path, what))
}

struct Cursor<'a> {
    file: &'a Buffer,
    at: usize,
    budget: usize,
}

impl<'a> Cursor<'a> {
    fn damaged(&self, problem: String) -> Error {
        Error::damaged(&self.file.path, format!("{problem} (near byte {})", self.at))
    }

    fn bytes(&mut self, count: usize) -> Result<&'a [u8], Error> {
        let end = self.at.saturating_add(count);
        if end > self.budget {
            return Err(self.damaged(format!("the header is over the limit of {} MiB", limits::HEADER_BYTES >> 20)));
        }
        let file = self.file;
        let bytes = file.get(self.at..end).ok_or_else(|| Error::CutOff {
            path: file.path.clone(),
            length: file.len(),
            place: "inside its header".into(),
        })?;
        self.at = end;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, Error> {
        Ok(u32::from_le_bytes(self.bytes(4)?.try_into().expect("four bytes")))
    }

    fn u64(&mut self) -> Result<u64, Error> {
        Ok(u64::from_le_bytes(self.bytes(8)?.try_into().expect("eight bytes")))
    }

    fn count(&mut self, of: &str, limit: usize) -> Result<usize, Error> {
        match self.u64()? {
            count if count <= limit as u64 => Ok(count as usize),
            count => Err(self.damaged(format!("it claims {count} {of}, and the limit is {limit}"))),
        }
    }

    fn name(&mut self) -> Result<String, Error> {
        let length = self.count("bytes in a name", limits::NAME_BYTES)?;
        let name = str::from_utf8(self.bytes(length)?).map_err(|_| self.damaged("a name is not UTF-8".into()))?;
        Ok(name.into())
    }

    fn kind(&mut self) -> Result<Kind, Error> {
        let id = self.u32()?;
        Kind::from_id(id).ok_or_else(|| self.damaged(format!("a value has the unknown type {id}")))
    }

    fn value(&mut self, kind: Kind, depth: usize) -> Result<Value<'a>, Error> {
        match kind {
            Kind::Array => self.array(depth + 1),
            Kind::Text => {
                let length = self.count("bytes in a string", limits::HEADER_BYTES)?;
                Ok(Value::Text(self.bytes(length)?))
            }
            _ => Ok(Value::take(kind, &mut self.bytes(kind.least_bytes())?).expect("a number's bytes")),
        }
    }

    fn array(&mut self, depth: usize) -> Result<Value<'a>, Error> {
        if depth > limits::ARRAY_NESTING {
            return Err(self.damaged(format!("arrays are nested more than {} deep", limits::ARRAY_NESTING)));
        }
        let kind = self.kind()?;
        let length = self.count("elements in an array", limits::HEADER_BYTES / kind.least_bytes())?;
        let start = self.at;
        if matches!(kind, Kind::Text | Kind::Array) {
            for _ in 0..length {
                self.value(kind, depth)?;
            }
        } else {
            self.bytes(length * kind.least_bytes())?;
        }
        let file = self.file;
        Ok(Value::Array { kind, length, bytes: file[start..self.at].into() })
    }

    fn entry(&mut self) -> Result<Entry, Error> {
        let name = self.name()?;
        let rank = self.u32()?;
        if rank as usize > limits::DIMENSIONS {
            let (name, limit) = (quoted(&name), limits::DIMENSIONS);
            return Err(self.damaged(format!("tensor {name} claims {rank} dimensions, and the limit is {limit}")));
        }
        let shape = (0..rank).map(|_| self.u64()).collect::<Result<_, _>>()?;
        let id = self.u32()?;
        Ok(Entry { name, shape, encoding: Encoding::from_id(id).ok_or(id), offset: self.u64()? })
    }
}
