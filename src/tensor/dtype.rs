//! Element types as run-time values.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// The type of a tensor's elements.
///
/// ```
/// use tensorduct::DType;
///
/// let dtype: DType = "bf16".parse()?;
/// assert_eq!((dtype, dtype.size()), (DType::BF16, 2));
/// # Ok::<(), tensorduct::Error>(())
/// ```
// The discriminants are the codes on the wire, so they never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(
    any(feature = "group", feature = "rpc", feature = "shm"),
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "lowercase")
)]
#[non_exhaustive]
pub enum DType {
    /// A truth value in one byte.
    Bool = 1,
    /// An unsigned 8-bit integer.
    U8 = 2,
    /// A signed 8-bit integer.
    I8 = 3,
    /// An unsigned 16-bit integer.
    U16 = 4,
    /// A signed 16-bit integer.
    I16 = 5,
    /// An unsigned 32-bit integer.
    U32 = 6,
    /// A signed 32-bit integer.
    I32 = 7,
    /// An unsigned 64-bit integer.
    U64 = 8,
    /// A signed 64-bit integer.
    I64 = 9,
    /// An IEEE 754 half-precision float.
    F16 = 10,
    /// A 16-bit float with the exponent range of `f32`.
    BF16 = 11,
    /// An IEEE 754 single-precision float.
    F32 = 12,
    /// An IEEE 754 double-precision float.
    F64 = 13,
    /// An 8-bit float with 4 exponent bits and 3 mantissa bits.
    F8E4M3 = 14,
    /// An 8-bit float with 5 exponent bits and 2 mantissa bits.
    F8E5M2 = 15,
    /// A complex number: two `f32`, the real part first. This and the dtypes below are only
    /// [carried](Self::is_only_carried).
    C64 = 16,
    /// An 8-bit power of two, which scales a block of smaller floats.
    F8E8M0 = 17,
    /// As `F8E4M3`, with another bias and no negative zero.
    F8E4M3Fnuz = 18,
    /// As `F8E5M2`, with another bias, no infinity and no negative zero.
    F8E5M2Fnuz = 19,
    /// One byte of packed 4-bit floats (E2M1). The last dimension counts bytes, of two floats each.
    PackedF4 = 20,
    /// One byte of packed 6-bit floats (E2M3). The last dimension counts bytes, three for four floats.
    PackedF6E2M3 = 21,
    /// The same for E3M2.
    PackedF6E3M2 = 22,
}

impl DType {
    /// Every dtype, in the order of their codes.
    pub(crate) const ALL: [Self; 22] = [
        Self::Bool,
        Self::U8,
        Self::I8,
        Self::U16,
        Self::I16,
        Self::U32,
        Self::I32,
        Self::U64,
        Self::I64,
        Self::F16,
        Self::BF16,
        Self::F32,
        Self::F64,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::C64,
        Self::F8E8M0,
        Self::F8E4M3Fnuz,
        Self::F8E5M2Fnuz,
        Self::PackedF4,
        Self::PackedF6E2M3,
        Self::PackedF6E3M2,
    ];

    /// The bytes in one element, which is also the alignment of a tensor's data.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F8E8M0 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => 1,
            Self::PackedF4 | Self::PackedF6E2M3 | Self::PackedF6E3M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 8,
        }
    }

    /// Whether tensors of this dtype are only moved and stored, as bytes. Such a dtype has no
    /// [`Element`](crate::Element) type, and nothing adds or reduces it.
    pub const fn is_only_carried(self) -> bool {
        self.code() >= Self::C64.code()
    }

    pub(crate) const fn code(self) -> u8 {
        self as u8
    }

    pub(crate) fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code.checked_sub(1)?)).copied()
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "u8",
            Self::I8 => "i8",
            Self::U16 => "u16",
            Self::I16 => "i16",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::U64 => "u64",
            Self::I64 => "i64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::C64 => "c64",
            Self::F8E8M0 => "f8e8m0",
            Self::F8E4M3Fnuz => "f8e4m3fnuz",
            Self::F8E5M2Fnuz => "f8e5m2fnuz",
            Self::PackedF4 => "packedf4",
            Self::PackedF6E2M3 => "packedf6e2m3",
            Self::PackedF6E3M2 => "packedf6e3m2",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Reads the name that `Display` writes, in either case.
    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text)).ok_or_else(
            || {
                let names = Self::ALL.map(Self::name).join(", ");
                Error::invalid(format!("{text:?} is not a dtype; use one of {names}"))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_pinned() {
        let names: Vec<_> = (0..=255).filter_map(DType::from_code).map(DType::name).collect();
        assert_eq!(
            names.join(" "),
            "bool u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64 f8e4m3 f8e5m2 \
             c64 f8e8m0 f8e4m3fnuz f8e5m2fnuz packedf4 packedf6e2m3 packedf6e3m2"
        );
        for (code, dtype) in (1..).zip(DType::ALL) {
            assert_eq!((dtype.code(), DType::from_code(code)), (code, Some(dtype)));
        }
    }

    #[test]
    fn names_parse_back() {
        for dtype in DType::ALL {
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        }
        assert!("float".parse::<DType>().unwrap_err().to_string().contains("f32"));
    }
}
