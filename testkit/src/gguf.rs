//! A GGUF writer that checks nothing, so that it can write odd and wrong files too.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use vttc_ir::Encoding;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// Its type is that of the first element.
    Array(Vec<Value>),
    U64(u64),
    I64(i64),
    F64(f64),
    /// A type id, and whatever is to follow it.
    Raw(u32, Vec<u8>),
}

const U32: u32 = 4;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;

impl Value {
    pub fn array<T: Into<Value>>(elements: impl IntoIterator<Item = T>) -> Value {
        Value::Array(elements.into_iter().map(Into::into).collect())
    }

    /// The type id and the bytes.
    fn encode(&self) -> (u32, Vec<u8>) {
        match self {
            Value::U8(value) => (0, value.to_le_bytes().into()),
            Value::I8(value) => (1, value.to_le_bytes().into()),
            Value::U16(value) => (2, value.to_le_bytes().into()),
            Value::I16(value) => (3, value.to_le_bytes().into()),
            Value::U32(value) => (U32, value.to_le_bytes().into()),
            Value::I32(value) => (5, value.to_le_bytes().into()),
            Value::F32(value) => (6, value.to_le_bytes().into()),
            Value::Bool(value) => (7, vec![u8::from(*value)]),
            Value::Text(text) => (TEXT, string(text)),
            Value::Array(elements) => {
                let kind = elements.first().map_or(0, |first| first.encode().0);
                let mut bytes = [&kind.to_le_bytes()[..], &(elements.len() as u64).to_le_bytes()].concat();
                bytes.extend(elements.iter().flat_map(|element| element.encode().1));
                (ARRAY, bytes)
            }
            Value::U64(value) => (10, value.to_le_bytes().into()),
            Value::I64(value) => (11, value.to_le_bytes().into()),
            Value::F64(value) => (12, value.to_le_bytes().into()),
            Value::Raw(kind, bytes) => (*kind, bytes.clone()),
        }
    }

    /// Anything but a string, an array or a `u32` stays raw.
    fn read(kind: u32, input: &mut impl Read) -> io::Result<Value> {
        Ok(match kind {
            U32 => Value::U32(read_u32(input)?),
            TEXT => Value::Text(read_string(input)?),
            ARRAY => {
                let (kind, length) = (read_u32(input)?, read_u64(input)?);
                Value::Array((0..length).map(|_| Value::read(kind, input)).collect::<io::Result<_>>()?)
            }
            0 | 1 | 7 => Value::Raw(kind, read_bytes::<1>(input)?.into()),
            2 | 3 => Value::Raw(kind, read_bytes::<2>(input)?.into()),
            5 | 6 => Value::Raw(kind, read_bytes::<4>(input)?.into()),
            10..=12 => Value::Raw(kind, read_bytes::<8>(input)?.into()),
            _ => return Err(io::Error::other(format!("unknown value type {kind}"))),
        })
    }
}

impl From<usize> for Value {
    fn from(value: usize) -> Value {
        Value::U32(value.try_into().expect("a count fits 32 bits"))
    }
}

impl From<f32> for Value {
    fn from(value: f32) -> Value {
        Value::F32(value)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Value {
        Value::Bool(value)
    }
}

impl From<&str> for Value {
    fn from(value: &str) -> Value {
        Value::Text(value.into())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// The contiguous dimension first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub data: Vec<u8>,
    /// What the header says in place of the true offset.
    pub claimed_offset: Option<u64>,
}

impl Tensor {
    /// A tensor that has no data yet.
    pub fn new(name: &str, shape: &[usize], encoding: Encoding) -> Tensor {
        Tensor {
            name: name.into(),
            shape: shape.into(),
            type_id: encoding as u32,
            data: Vec::new(),
            claimed_offset: None,
        }
    }

    pub fn f32(name: &str, shape: &[usize], values: &[f32]) -> Tensor {
        let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Tensor { data, ..Tensor::new(name, shape, Encoding::F32) }
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::from_id(self.type_id).unwrap_or_else(|| panic!("{} has the unknown type {}", self.name, self.type_id))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gguf {
    pub version: u32,
    pub metadata: Vec<(String, Value)>,
    pub tensors: Vec<Tensor>,
}

impl Default for Gguf {
    fn default() -> Gguf {
        Gguf { version: 3, metadata: Vec::new(), tensors: Vec::new() }
    }
}

impl Gguf {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.iter().find(|(other, _)| other == key).map(|(_, value)| value)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.remove(key);
        self.metadata.push((key.into(), value.into()));
    }

    /// Removes the key or the tensor of this name.
    pub fn remove(&mut self, name: &str) {
        self.metadata.retain(|(key, _)| key != name);
        self.tensors.retain(|tensor| tensor.name != name);
    }

    pub fn tensor_mut(&mut self, name: &str) -> &mut Tensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap_or_else(|| panic!("no tensor {name}"))
    }

    /// The same model as llama.cpp's converter now writes it with `--fuse-qkv`: DeltaNet's projections, and q, k and
    /// v, are joined by rows. Tensors of different types stay apart.
    pub fn joined(mut self) -> Gguf {
        self.join("attn_qkv_gate", &["attn_qkv", "attn_gate"]);
        self.join("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]);
        self.join("attn_qkv", &["attn_q", "attn_k", "attn_v"]);
        self
    }

    fn join(&mut self, joined: &str, parts: &[&str]) {
        let module = |name: &str| format!(".{name}.");
        let first = module(parts[0]);
        let names = self.tensors.iter().map(|tensor| tensor.name.clone()).filter(|name| name.contains(&first));
        for name in names.collect::<Vec<_>>() {
            let renamed = |to: &str| name.replace(&first, &module(to));
            let mut whole = Tensor { name: renamed(joined), ..self.tensor_mut(&name).clone() };
            let rest: Vec<Tensor> = parts[1..].iter().map(|part| self.tensor_mut(&renamed(part)).clone()).collect();
            if rest.iter().all(|part| part.type_id == whole.type_id) {
                let outputs = whole.shape.len() - 1;
                for part in rest {
                    self.remove(&part.name);
                    whole.shape[outputs] += part.shape[outputs];
                    whole.data.extend(part.data);
                }
                *self.tensor_mut(&name) = whole;
            }
        }
    }

    pub fn alignment(&self) -> usize {
        match self.get("general.alignment") {
            Some(Value::U32(alignment @ 1..)) => *alignment as usize,
            _ => 32,
        }
    }

    /// All that comes before the first tensor, if each takes `size` bytes and its padding.
    pub fn header(&self, size: impl Fn(&Tensor) -> usize) -> Vec<u8> {
        let mut bytes = b"GGUF".to_vec();
        bytes.extend(self.version.to_le_bytes());
        bytes.extend((self.tensors.len() as u64).to_le_bytes());
        bytes.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in &self.metadata {
            let (kind, encoded) = value.encode();
            bytes.extend(string(key));
            bytes.extend(kind.to_le_bytes());
            bytes.extend(encoded);
        }
        let mut offset = 0;
        for tensor in &self.tensors {
            bytes.extend(string(&tensor.name));
            bytes.extend((tensor.shape.len() as u32).to_le_bytes());
            bytes.extend(tensor.shape.iter().flat_map(|length| (*length as u64).to_le_bytes()));
            bytes.extend(tensor.type_id.to_le_bytes());
            bytes.extend(tensor.claimed_offset.unwrap_or(offset as u64).to_le_bytes());
            offset += size(tensor).next_multiple_of(self.alignment());
        }
        bytes.resize(bytes.len().next_multiple_of(self.alignment()), 0);
        bytes
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.header(|tensor| tensor.data.len());
        for tensor in &self.tensors {
            bytes.extend_from_slice(&tensor.data);
            bytes.resize(bytes.len().next_multiple_of(self.alignment()), 0);
        }
        bytes
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        std::fs::write(path, self.to_bytes())
    }

    /// Writes `STEM-00001-of-0000N.gguf` and so on, laid out as `llama-gguf-split` does.
    pub fn write_split(&self, folder: &Path, stem: &str, parts: u16) -> io::Result<Vec<PathBuf>> {
        let boundary = |part: u16| self.tensors.len() * usize::from(part) / usize::from(parts);
        let write = |index: u16| {
            let metadata = if index == 0 { self.metadata.clone() } else { Vec::new() };
            let tensors = self.tensors[boundary(index)..boundary(index + 1)].to_vec();
            let mut part = Gguf { version: self.version, metadata, tensors };
            part.set("split.no", Value::U16(index));
            part.set("split.count", Value::U16(parts));
            part.set("split.tensors.count", Value::I32(self.tensors.len() as i32));
            let path = folder.join(format!("{stem}-{:05}-of-{parts:05}.gguf", index + 1));
            part.write(&path).map(|()| path)
        };
        (0..parts).map(write).collect()
    }

    /// Reads the header of a trusted file. Its tensors come without data.
    pub fn read_header(input: &mut impl Read) -> io::Result<Gguf> {
        if &read_bytes(input)? != b"GGUF" {
            return Err(io::Error::other("not a GGUF file"));
        }
        let mut gguf = Gguf { version: read_u32(input)?, ..Gguf::default() };
        let (tensors, keys) = (read_u64(input)?, read_u64(input)?);
        for _ in 0..keys {
            gguf.metadata.push((read_string(input)?, Value::read(read_u32(input)?, input)?));
        }
        for _ in 0..tensors {
            let name = read_string(input)?;
            let shape = (0..read_u32(input)?).map(|_| Ok(read_u64(input)? as usize)).collect::<io::Result<_>>()?;
            let (type_id, _offset) = (read_u32(input)?, read_u64(input)?);
            gguf.tensors.push(Tensor { name, shape, type_id, data: Vec::new(), claimed_offset: None });
        }
        Ok(gguf)
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn read_bytes<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_u32(input: &mut impl Read) -> io::Result<u32> {
    read_bytes(input).map(u32::from_le_bytes)
}

fn read_u64(input: &mut impl Read) -> io::Result<u64> {
    read_bytes(input).map(u64::from_le_bytes)
}

fn read_string(input: &mut impl Read) -> io::Result<String> {
    let length = read_u64(input)?;
    io::read_to_string(input.take(length))
}
