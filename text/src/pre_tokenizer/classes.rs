//! One byte for each character: ASCII stands for itself, and any other character for its class.

use unicode_general_category::{GeneralCategory, get_general_category};

use super::utf8_width;

pub const LETTER: u8 = 0x80;
pub const MARK: u8 = 0x81;
pub const NUMBER: u8 = 0x82;
pub const PUNCTUATION: u8 = 0x83;
pub const SPACE: u8 = 0x84;
pub const SYMBOL: u8 = 0x85;
pub const OTHER: u8 = 0x86;

// The ranges of code points that DeepSeek's patterns list. Each is a flag beside the class.
pub const HAN_OR_KANA: u8 = 0x08;
pub const ASIAN: u8 = 0x10;
pub const CASED: u8 = 0x20;
pub const WIDE_SIGN: u8 = 0x40;

/// From the pattern of `deepseek-llm`: roughly the letters outside ASCII that have a case.
#[rustfmt::skip]
const CASED_RANGES: &[(u32, u32)] = &[
    (0xB5, 0xB5), (0xC0, 0xD6), (0xD8, 0xF6), (0xF8, 0x1BA), (0x1BC, 0x1BF), (0x1C4, 0x293), (0x295, 0x2AF),
    (0x370, 0x373), (0x376, 0x376), (0x377, 0x377), (0x37B, 0x37D), (0x37F, 0x37F), (0x386, 0x386), (0x388, 0x38A),
    (0x38C, 0x38C), (0x38E, 0x3A1), (0x3A3, 0x3F5), (0x3F7, 0x481), (0x48A, 0x52F), (0x531, 0x556), (0x10A0, 0x10C5),
    (0x13A0, 0x13F5), (0x13F8, 0x13FD), (0x1C90, 0x1CBA), (0x1CBD, 0x1CBF), (0x1D00, 0x1D2B), (0x1D6B, 0x1D77),
    (0x1D79, 0x1D9A), (0x1E00, 0x1F15), (0x1F18, 0x1F1D), (0x1F20, 0x1F45), (0x1F48, 0x1F4D), (0x1F50, 0x1F57),
    (0x1F59, 0x1F59), (0x1F5B, 0x1F5B), (0x1F5D, 0x1F5D), (0x1F5F, 0x1F7D), (0x1F80, 0x1FB4), (0x1FB6, 0x1FBC),
    (0x1FBE, 0x1FBE), (0x1FC2, 0x1FC4), (0x1FC6, 0x1FCC), (0x1FD0, 0x1FD3), (0x1FD6, 0x1FDB), (0x1FE0, 0x1FEC),
    (0x1FF2, 0x1FF4), (0x1FF6, 0x1FFC), (0x2102, 0x2102), (0x2107, 0x2107), (0x210A, 0x2113), (0x2115, 0x2115),
    (0x2119, 0x211D), (0x2124, 0x2124), (0x2126, 0x2126), (0x2128, 0x2128), (0x212A, 0x212D), (0x212F, 0x2134),
    (0x2139, 0x2139), (0x213C, 0x213F), (0x2145, 0x2149), (0x214E, 0x214E), (0x2183, 0x2183), (0x2184, 0x2184),
    (0x2C00, 0x2C7B), (0x2C7E, 0x2CE4), (0x2CEB, 0x2CEE), (0x2CF2, 0x2CF2), (0x2CF3, 0x2CF3), (0xA640, 0xA66D),
    (0xA680, 0xA69B), (0xA722, 0xA76F), (0xA771, 0xA787), (0xA78B, 0xA78E), (0xAB70, 0xABBF), (0xFB00, 0xFB06),
    (0xFB13, 0xFB17), (0xFF21, 0xFF3A), (0xFF41, 0xFF5A), (0x10400, 0x1044F), (0x104B0, 0x104D3), (0x104D8, 0x104FB),
    (0x10C80, 0x10CB2), (0x10CC0, 0x10CF2), (0x118A0, 0x118DF), (0x1E900, 0x1E943),
];

/// Returns the repaired text, and the class of each of its characters.
pub fn classify(mut text: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (mut repaired, mut classes) = (Vec::with_capacity(text.len()), Vec::with_capacity(text.len()));
    while let Some(&lead) = text.first() {
        let sequence = &text[..utf8_width(lead).min(text.len())];
        let class = match sequence {
            [0..0x80] => Some(lead),
            // llama.cpp lets encoded surrogates through.
            [0xED, 0xA0..0xC0, 0x80..0xC0] => Some(OTHER),
            _ => str::from_utf8(sequence).ok().and_then(|valid| valid.chars().next()).map(class_of),
        };
        repaired.extend_from_slice(if class.is_some() { sequence } else { "\u{FFFD}".as_bytes() });
        classes.push(class.unwrap_or(SYMBOL));
        text = &text[if class.is_some() { sequence.len() } else { 1 }..];
    }
    (repaired, classes)
}

fn class_of(character: char) -> u8 {
    let (general, point) = (general_class(character), u32::from(character));
    let cased = CASED_RANGES.get(CASED_RANGES.partition_point(|&(_, last)| last < point));
    let flags = [
        (HAN_OR_KANA, matches!(point, 0x3040..=0x30FF | 0x4E00..=0x9FA5)),
        (ASIAN, matches!(point, 0x800..=0x9FA5 | 0xAC00..=0xD7FF)),
        (CASED, cased.is_some_and(|&(first, _)| first <= point)),
        (WIDE_SIGN, matches!(point, 0x2018..=0x201F | 0x3000..=0x3002 | 0xFF01..=0xFF0F | 0xFF1A..=0xFF5E)),
    ];
    // llama.cpp replaces white space before it looks at ranges.
    flags.into_iter().filter(|&(_, holds)| holds && general != SPACE).fold(general, |class, (flag, _)| class | flag)
}

pub fn has_flag(class: u8, flag: u8) -> bool {
    !class.is_ascii() && class & flag != 0
}

/// Whether a character outside ASCII is of this class, whatever its flags.
pub fn is_wide(class: u8, general: u8) -> bool {
    class & 0x87 == general
}

fn general_class(character: char) -> u8 {
    use GeneralCategory::*;
    match get_general_category(character) {
        _ if character.is_whitespace() => SPACE,
        // The only letters that llama.cpp's Unicode 15.1 adds to the table's 15.0.
        _ if ('\u{2EBF0}'..='\u{2EE5D}').contains(&character) => LETTER,
        UppercaseLetter | LowercaseLetter | TitlecaseLetter | ModifierLetter | OtherLetter => LETTER,
        NonspacingMark | SpacingMark | EnclosingMark => MARK,
        DecimalNumber | LetterNumber | OtherNumber => NUMBER,
        ConnectorPunctuation | DashPunctuation | OpenPunctuation | ClosePunctuation | InitialPunctuation
        | FinalPunctuation | OtherPunctuation => PUNCTUATION,
        MathSymbol | CurrencySymbol | ModifierSymbol | OtherSymbol => SYMBOL,
        _ => OTHER,
    }
}

pub fn is_letter(class: u8) -> bool {
    class.is_ascii_alphabetic() || is_wide(class, LETTER)
}

pub fn is_letter_or_mark(class: u8) -> bool {
    is_letter(class) || is_wide(class, MARK)
}

pub fn is_number(class: u8) -> bool {
    class.is_ascii_digit() || is_wide(class, NUMBER)
}

pub fn is_space(class: u8) -> bool {
    matches!(class, b'\t'..=b'\r' | b' ' | SPACE)
}

pub fn is_line_end(class: u8) -> bool {
    matches!(class, b'\r' | b'\n')
}

pub fn is_symbol(class: u8) -> bool {
    !(is_space(class) || is_letter(class) || is_number(class))
}

/// `[^\r\n\p{L}\p{N}]`: what may stand before the letters of a word.
pub fn may_lead(class: u8) -> bool {
    !(is_line_end(class) || is_letter(class) || is_number(class))
}
