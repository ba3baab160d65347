//! What a value in the graph can be.

use crate::Precision;

/// How a tensor's numbers are stored. The discriminants are ggml's type ids.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Encoding {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q8_1 = 9,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    Q8_K = 15,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    I8 = 24,
    I16 = 25,
    I32 = 26,
    I64 = 27,
    F64 = 28,
    IQ1_M = 29,
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
    F8_E4M3 = 43,
}

/// Encoding, name, weights per block and bytes per block, as in ggml's `type_traits`.
const TRAITS: [(Encoding, &str, usize, usize); 36] = [
    (Encoding::F32, "F32", 1, 4),
    (Encoding::F16, "F16", 1, 2),
    (Encoding::Q4_0, "Q4_0", 32, 18),
    (Encoding::Q4_1, "Q4_1", 32, 20),
    (Encoding::Q5_0, "Q5_0", 32, 22),
    (Encoding::Q5_1, "Q5_1", 32, 24),
    (Encoding::Q8_0, "Q8_0", 32, 34),
    (Encoding::Q8_1, "Q8_1", 32, 36),
    (Encoding::Q2_K, "Q2_K", 256, 84),
    (Encoding::Q3_K, "Q3_K", 256, 110),
    (Encoding::Q4_K, "Q4_K", 256, 144),
    (Encoding::Q5_K, "Q5_K", 256, 176),
    (Encoding::Q6_K, "Q6_K", 256, 210),
    (Encoding::Q8_K, "Q8_K", 256, 292),
    (Encoding::IQ2_XXS, "IQ2_XXS", 256, 66),
    (Encoding::IQ2_XS, "IQ2_XS", 256, 74),
    (Encoding::IQ3_XXS, "IQ3_XXS", 256, 98),
    (Encoding::IQ1_S, "IQ1_S", 256, 50),
    (Encoding::IQ4_NL, "IQ4_NL", 32, 18),
    (Encoding::IQ3_S, "IQ3_S", 256, 110),
    (Encoding::IQ2_S, "IQ2_S", 256, 82),
    (Encoding::IQ4_XS, "IQ4_XS", 256, 136),
    (Encoding::I8, "I8", 1, 1),
    (Encoding::I16, "I16", 1, 2),
    (Encoding::I32, "I32", 1, 4),
    (Encoding::I64, "I64", 1, 8),
    (Encoding::F64, "F64", 1, 8),
    (Encoding::IQ1_M, "IQ1_M", 256, 56),
    (Encoding::BF16, "BF16", 1, 2),
    (Encoding::TQ1_0, "TQ1_0", 256, 54),
    (Encoding::TQ2_0, "TQ2_0", 256, 66),
    (Encoding::MXFP4, "MXFP4", 32, 17),
    (Encoding::NVFP4, "NVFP4", 64, 36),
    (Encoding::Q1_0, "Q1_0", 128, 18),
    (Encoding::Q2_0, "Q2_0", 64, 18),
    (Encoding::F8_E4M3, "F8_E4M3", 1, 1),
];

impl Encoding {
    pub fn all() -> impl Iterator<Item = Encoding> {
        TRAITS.iter().map(|traits| traits.0)
    }

    pub fn from_id(id: u32) -> Option<Encoding> {
        Self::all().find(|encoding| *encoding as u32 == id)
    }

    pub fn from_name(name: &str) -> Option<Encoding> {
        Self::all().find(|encoding| encoding.name().eq_ignore_ascii_case(name))
    }

    fn traits(self) -> &'static (Encoding, &'static str, usize, usize) {
        TRAITS.iter().find(|traits| traits.0 == self).expect("every encoding has a row")
    }

    pub fn name(self) -> &'static str {
        self.traits().1
    }

    pub fn block_weights(self) -> usize {
        self.traits().2
    }

    pub fn block_bytes(self) -> usize {
        self.traits().3
    }

    /// Bytes of `columns` weights, which must be whole blocks.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_weights() * self.block_bytes()
    }

    /// True for F32, F16 and BF16, which have no blocks.
    pub fn is_dense(self) -> bool {
        matches!(self, Encoding::F32 | Encoding::F16 | Encoding::BF16)
    }

    pub fn is_16_bit(self) -> bool {
        matches!(self, Encoding::F16 | Encoding::BF16)
    }
}

impl std::fmt::Display for Encoding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// How the KV cache stores a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CacheType {
    F32,
    /// Rounded to nearest even and clamped to ±65504. Magnitudes under 2^-14 become 0, as the chip has no subnormals.
    F16,
    /// Rounded to nearest even.
    Bf16,
    /// Integers in ±127 with an f32 scale for each 32 values.
    Q8_0,
    /// Keys for the matrix unit: integers in ±2015, with a power of two for each head.
    Int12 {
        head_dim: u16,
    },
    /// Values for the matrix unit: integers in ±127, with an f32 scale for each head.
    Int8 {
        head_dim: u16,
    },
}

impl CacheType {
    /// How many values share a scale, if it holds integers.
    pub fn run(self) -> Option<usize> {
        match self {
            CacheType::F32 | CacheType::F16 | CacheType::Bf16 => None,
            CacheType::Q8_0 => Some(32),
            CacheType::Int12 { head_dim } | CacheType::Int8 { head_dim } => Some(head_dim.into()),
        }
    }
}

/// All but `Matrix` have a leading token dimension, whose length each trace fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Type {
    /// A token id.
    Token,
    /// A constant of the model. A vector has one row.
    Matrix { encoding: Encoding, rows: usize, columns: usize },
    /// `width` f32 values.
    Plane { width: usize },
    /// `width` values as integers for the matrix unit.
    Quantised { width: usize, precision: Precision },
    /// `width` values, kept together with those of every earlier position.
    Cache { width: usize, stored: CacheType },
    /// The indices of a token's `chosen` experts, as f32, and then their weights.
    Route { experts: usize, chosen: usize },
    /// `width` values for each of a token's `chosen` experts: f32, or integers of some precision.
    Chosen { chosen: usize, width: usize, precision: Option<Precision> },
}

impl Type {
    /// Whether an op computes a row of numbers for each token, as it does not for the token itself or for a weight.
    pub fn has_rows(self) -> bool {
        !matches!(self, Type::Token | Type::Matrix { .. })
    }

    /// The type of one chosen expert's part. Any other type stays as it is.
    pub fn of_one_expert(self) -> Type {
        match self {
            Type::Chosen { width, precision: Some(precision), .. } => Type::Quantised { width, precision },
            Type::Chosen { width, precision: None, .. } => Type::Plane { width },
            other => other,
        }
    }

    /// Values per token, or per row of a matrix.
    pub fn width(self) -> usize {
        match self {
            Type::Token => 1,
            Type::Route { chosen, .. } => chosen.saturating_mul(2),
            Type::Chosen { chosen, width, .. } => chosen.saturating_mul(width),
            Type::Matrix { columns: width, .. }
            | Type::Plane { width }
            | Type::Quantised { width, .. }
            | Type::Cache { width, .. } => width,
        }
    }
}
