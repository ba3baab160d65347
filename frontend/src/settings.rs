//! Typed reading of the keys under one prefix. A wrong value is noted and read as absent, so that one pass finds
//! every problem.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::limits;
use crate::metadata::{Metadata, Value};

pub struct Settings<'a> {
    metadata: &'a Metadata<'a>,
    prefix: &'a str,
    problems: RefCell<BTreeSet<String>>,
    /// The keys that are present and have been looked up, without the prefix.
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Settings<'a> {
    pub fn new(metadata: &'a Metadata<'a>, prefix: &'a str) -> Settings<'a> {
        Settings { metadata, prefix, problems: RefCell::default(), read: RefCell::default() }
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.borrow().iter().cloned().collect()
    }

    pub fn get(&self, key: &str) -> Option<&'a Value<'a>> {
        self.metadata.get(&format!("{}.{key}", self.prefix)).inspect(|_| _ = self.read.borrow_mut().insert(key.into()))
    }

    /// The value of a key that nothing has looked up yet.
    pub fn unread(&self, key: &str) -> Option<&'a Value<'a>> {
        let was_read = self.read.borrow().contains(key);
        if was_read { None } else { self.get(key) }
    }

    /// Notes a problem, as "`key` is VALUE, but `reason`".
    pub fn refuse(&self, key: &str, reason: impl Display) {
        let value = self.get(key).map_or("absent".into(), Value::to_string);
        self.problems.borrow_mut().insert(format!("`{}.{key}` is {value}, but {reason}", self.prefix));
    }

    pub fn require(&self, key: &str) {
        if self.get(key).is_none() {
            self.problems.borrow_mut().insert(format!("the key `{}.{key}` is missing", self.prefix));
        }
    }

    fn expect<T>(&self, key: &str, expected: impl Display, value: Option<T>) -> Option<T> {
        if value.is_none() {
            self.refuse(key, format_args!("must be {expected}"));
        }
        value
    }

    /// A value for the whole model. An array that repeats it for each block will do.
    pub fn read<T>(&self, key: &str, expected: impl Display, convert: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let value = self.get(key)?;
        let repeated = || {
            let mut elements = value.elements()?;
            let first = elements.next()?;
            let same = elements.by_ref().take(limits::BLOCKS).all(|element| element == first);
            convert(&first).filter(|_| same && elements.next().is_none())
        };
        self.expect(key, expected, convert(value).or_else(repeated))
    }

    /// A value for one block: its element of an array, or else the value for all.
    pub fn read_at<T>(
        &self,
        key: &str,
        block: usize,
        expected: impl Display,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Option<T> {
        let Some(mut elements) = self.get(key)?.elements() else { return self.read(key, expected, convert) };
        let value = elements.nth(block).and_then(|element| convert(&element));
        self.expect(key, format_args!("{expected} for each block"), value)
    }

    pub fn list<T>(
        &self,
        key: &str,
        of: &str,
        lengths: RangeInclusive<usize>,
        convert: impl Fn(Value) -> Option<T>,
    ) -> Option<Vec<T>> {
        let value = self.get(key)?;
        let fits = matches!(value, Value::Array { length, .. } if lengths.contains(length));
        let list = value.elements().filter(|_| fits).and_then(|elements| elements.map(convert).collect());
        let (least, most) = lengths.into_inner();
        let count = if least == most { most.to_string() } else { format!("{least} to {most}") };
        self.expect(key, format_args!("an array of {count} {of}"), list)
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.read(key, "a string", |value| value.text())
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.read(key, "true or false", |value| value.flag())
    }

    pub fn positive(&self, key: &str) -> Option<f32> {
        self.read(key, "a positive number", |value| value.number().filter(|number| number.is_normal() && *number > 0.0))
    }

    /// A positive number for which 0 stands for none.
    pub fn unless_zero(&self, key: &str) -> Option<f32> {
        self.get(key).filter(|value| value.number() != Some(0.0)).and_then(|_| self.positive(key))
    }

    pub fn integer(&self, key: &str, range: RangeInclusive<usize>) -> Option<usize> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, expected, |value| value.integer().filter(|integer| range.contains(integer)))
    }

    /// A count that must be there. If it is wrong, tracing goes on with 1.
    pub fn count(&self, key: &str, limit: usize) -> usize {
        self.require(key);
        self.integer(key, 1..=limit).unwrap_or(1)
    }

    /// As [`Settings::count`], for a count that may differ between blocks.
    pub fn count_at(&self, key: &str, block: usize, limit: usize) -> usize {
        self.require(key);
        let count = |value: &Value| value.integer().filter(|count| (1..=limit).contains(count));
        self.read_at(key, block, format_args!("a whole number from 1 to {limit}"), count).unwrap_or(1)
    }
}
