//! Changes JSON as a tree, since few changes to its bytes leave it well formed.

use std::collections::BTreeSet;
use std::path::Path;

use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};
use vttc_testkit::Random;

const INTEGERS: [i64; 12] = [-1, 0, 1, 2, 3, 32, 64, 255, 1024, 1 << 20, (1 << 32) - 1, i64::MAX];
const FLOATS: [f64; 6] = [-1.0, 0.0, 1e-300, 0.5, 1e30, 1e300];

pub struct JsonMutator {
    /// New keys and strings are taken from these.
    words: Vec<String>,
}

impl JsonMutator {
    /// Takes its words from the code in these folders of the repository: those in quotes, and the names of fields.
    pub fn knowing(folders: &[&str]) -> JsonMutator {
        let mut paths =
            Vec::from_iter(folders.iter().map(|it| Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(it)));
        let mut words = BTreeSet::new();
        while let Some(path) = paths.pop() {
            if let Ok(entries) = path.read_dir() {
                paths.extend(entries.map(|entry| entry.unwrap().path()));
                continue;
            }
            for line in std::fs::read_to_string(path).unwrap().lines() {
                let field =
                    line.split_once(": ").filter(|_| line.ends_with(',')).and_then(|it| it.0.rsplit(' ').next());
                let found = line.split('"').skip(1).step_by(2).chain(field);
                words.extend(found.filter(|word| !word.contains([' ', '{', '('])).map(String::from));
            }
        }
        JsonMutator { words: words.into_iter().collect() }
    }

    /// For `fuzz_mutator!`, if an input is two bytes and then JSON. Any other, and some of those, go to libFuzzer.
    pub fn mutate(&self, data: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
        let mut random = Random::new(seed.into());
        let tree = data.get(2..size).filter(|_| random.below(8) > 0).and_then(|json| serde_json::from_slice(json).ok());
        if let Some(mut tree) = tree {
            for _ in 0..=random.below(2) {
                let other = pick(&mut tree, &mut random).clone();
                self.change(pick(&mut tree, &mut random), other, &mut random);
            }
            let json = tree.to_string();
            if 2 + json.len() <= most {
                data[2..][..json.len()].copy_from_slice(json.as_bytes());
                return 2 + json.len();
            }
        }
        fuzzer_mutate(data, size, most)
    }

    fn change(&self, value: &mut Value, other: Value, random: &mut Random) {
        let mut word = || self.words[random.below(self.words.len())].clone();
        let (key, word) = (word(), word());
        let new = match random.below(8) {
            0 | 1 => other,
            2 => word.clone().into(),
            3 | 4 => INTEGERS[random.below(INTEGERS.len())].into(),
            5 => FLOATS[random.below(FLOATS.len())].into(),
            _ => json!([null, true, false, [], {}, "", u64::MAX])[random.below(7)].take(),
        };
        match (random.below(4), value) {
            (0, value) => *value = new,
            (1, Value::Object(fields)) if !fields.is_empty() => {
                let key = fields.keys().nth(random.below(fields.len())).unwrap().clone();
                fields.remove(&key);
            }
            (1, Value::Array(items)) if !items.is_empty() => _ = items.remove(random.below(items.len())),
            (1, Value::String(text)) => text.insert_str(text.floor_char_boundary(random.below(text.len() + 1)), &word),
            (_, Value::Object(fields)) => _ = fields.insert(key, new),
            (_, Value::Array(items)) => items.insert(random.below(items.len() + 1), new),
            (_, Value::String(text)) => {
                let (mut bytes, room) = (text.clone().into_bytes(), text.len() + 32);
                bytes.resize(room, 0);
                let length = fuzzer_mutate(&mut bytes, text.len(), room);
                *text = String::from_utf8_lossy(&bytes[..length]).into();
            }
            (_, value) => *value = new,
        }
    }
}

fn pick<'a>(value: &'a mut Value, random: &mut Random) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
    if count == 0 || random.below(4) == 0 {
        return value;
    }
    let child = match value {
        Value::Object(fields) => fields.values_mut().nth(random.below(count)).unwrap(),
        items => &mut items[random.below(count)],
    };
    pick(child, random)
}

/// Has libFuzzer use a [`JsonMutator`] that knows these folders.
#[macro_export]
macro_rules! mutate_json {
    ($($folder:literal),+) => {
        static MUTATOR: std::sync::LazyLock<$crate::JsonMutator> =
            std::sync::LazyLock::new(|| $crate::JsonMutator::knowing(&[$($folder),+]));
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
            MUTATOR.mutate(data, size, most, seed)
        });
    };
}
