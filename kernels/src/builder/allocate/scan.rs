//! Linear scan: finds where each value is live, and deals places out to the values in that order.

use std::collections::HashMap;

use crate::builder::{Statement, VIRTUAL};

/// A value is live from statement `first` to statement `last`. They count from 1, and 0 is the program's entry.
#[derive(Clone, Copy)]
pub struct Span {
    pub value: u16,
    pub first: usize,
    pub last: usize,
}

/// In the order of their starts. `touched` lists a statement's values, and `given` is one that the program starts with.
/// A value that is set before a loop and used inside it lives to the loop's end.
pub fn spans(statements: &mut [Statement], given: Option<u16>, touched: fn(&mut Statement) -> Vec<u16>) -> Vec<Span> {
    let mut spans: Vec<Span> = given.into_iter().map(|value| Span { value, first: 0, last: 0 }).collect();
    let mut index_of: HashMap<u16, usize> = given.into_iter().zip(0..).collect();
    for (here, statement) in (1..).zip(statements) {
        for value in touched(statement).into_iter().filter(|&value| value >= VIRTUAL) {
            let index = *index_of.entry(value).or_insert_with(|| {
                spans.push(Span { value, first: here, last: here });
                spans.len() - 1
            });
            spans[index].last = here;
        }
        if let Some(top) = statement.target().filter(|&top| top < here) {
            spans.iter_mut().filter(|span| span.first <= top && span.last > top).for_each(|span| span.last = here);
        }
    }
    spans
}

/// Gives each value one of `count` places for its whole span. Where there are too few, the value that lives longest goes
/// without. Returns the values' places, and the spans that have none.
pub fn deal(spans: &[Span], count: usize) -> (HashMap<u16, u16>, Vec<Span>) {
    let (mut places, mut holders) = (HashMap::new(), Vec::<Span>::new());
    for &span in spans {
        // A statement reads before it writes, so its result may take the place of an operand that ends there.
        let place = match holders.iter().position(|holder| holder.last <= span.first) {
            Some(free) => free,
            None if holders.len() < count => {
                holders.push(span);
                holders.len() - 1
            }
            None => {
                let longest = (0..count).max_by_key(|&place| holders[place].last);
                let Some(place) = longest.filter(|&place| holders[place].last > span.last) else { continue };
                places.remove(&holders[place].value);
                place
            }
        };
        holders[place] = span;
        places.insert(span.value, place as u16);
    }
    let left_out = spans.iter().filter(|span| !places.contains_key(&span.value)).copied().collect();
    (places, left_out)
}
