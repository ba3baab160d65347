//! The table with which a slot finds where its latest tokens came before.
//!
//! It is indexed by a hash of the last few tokens before a position, and holds the latest such position. The host enters the
//! prompt, and the scheduler what is generated. Entries collide, so the scheduler compares the tokens before it trusts one.

/// How many tokens a key has. Each position is entered under both.
pub const KEY_TOKENS: [u32; 2] = [2, 4];
pub const MULTIPLIER: u32 = 0x9E37_79B1;
pub const RECORD_ENTRIES: u32 = 1024;

/// Of each slot. It is a power of two.
pub fn entries(context: u32) -> u32 {
    context.clamp(RECORD_ENTRIES / 4, 1 << 14).next_power_of_two() * 4
}

/// An entry's index is the top bits of a hash.
pub fn shift(context: u32) -> u32 {
    32 - entries(context).ilog2()
}

pub fn table(tokens: &[u32], context: u32) -> Vec<u32> {
    let mut table = vec![0; entries(context) as usize];
    for (position, key) in (KEY_TOKENS[1]..).zip(tokens.windows(KEY_TOKENS[1] as usize)) {
        let mut hash = 0u32;
        for (count, token) in (1..).zip(key.iter().rev()) {
            hash = (hash ^ token).wrapping_mul(MULTIPLIER);
            if KEY_TOKENS.contains(&count) {
                table[(hash >> shift(context)) as usize] = position;
            }
        }
    }
    table
}
