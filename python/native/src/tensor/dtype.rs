//! Dtypes as NumPy, PyTorch and DLPack name them.

use dlpark::ffi::{DLDataType, DLDataTypeCode};
use pyo3::prelude::*;
use tensorduct::DType;

use crate::error::invalid;

const DTYPES: [(DType, &str, DLDataType); 22] = [
    (DType::Bool, "bool", DLDataType::BOOL),
    (DType::U8, "uint8", DLDataType::U8),
    (DType::I8, "int8", DLDataType::I8),
    (DType::U16, "uint16", DLDataType::U16),
    (DType::I16, "int16", DLDataType::I16),
    (DType::U32, "uint32", DLDataType::U32),
    (DType::I32, "int32", DLDataType::I32),
    (DType::U64, "uint64", DLDataType::U64),
    (DType::I64, "int64", DLDataType::I64),
    (DType::F16, "float16", DLDataType::F16),
    (DType::BF16, "bfloat16", DLDataType::BF16),
    (DType::F32, "float32", DLDataType::F32),
    (DType::F64, "float64", DLDataType::F64),
    (DType::F8E4M3, "float8_e4m3fn", DLDataType::F8E4M3FN),
    (DType::F8E5M2, "float8_e5m2", DLDataType::F8E5M2),
    (DType::C64, "complex64", DLDataType::C64),
    (DType::F8E8M0, "float8_e8m0fnu", byte_of(DLDataTypeCode::FLOAT8_E8M0FNU)),
    (DType::F8E4M3Fnuz, "float8_e4m3fnuz", byte_of(DLDataTypeCode::FLOAT8_E4M3FNUZ)),
    (DType::F8E5M2Fnuz, "float8_e5m2fnuz", byte_of(DLDataTypeCode::FLOAT8_E5M2FNUZ)),
    (DType::PackedF4, "float4_e2m1fn_x2", DLDataType::new(DLDataTypeCode::FLOAT4_E2M1FN, 4, 2)),
    // No framework has these, so they are exported as bytes.
    (DType::PackedF6E2M3, "packed_float6_e2m3fn", DLDataType::U8),
    (DType::PackedF6E3M2, "packed_float6_e3m2fn", DLDataType::U8),
];

const fn byte_of(code: DLDataTypeCode) -> DLDataType {
    DLDataType::scalar(code, 8)
}

/// A dtype that Python gives by its name, or as NumPy's or PyTorch's own object.
pub struct PythonDType(pub DType);

impl<'py> FromPyObject<'_, 'py> for PythonDType {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let text = object.getattr_opt("__name__")?.unwrap_or_else(|| object.to_owned()).to_string();
        let name = text.trim_start_matches("torch.");
        let found = DTYPES.iter().find(|row| row.1 == name).map(|row| Self(row.0));
        found.ok_or_else(|| invalid(format!("{text:?} is not a dtype; {}", choices())).into())
    }
}

pub fn dtype_name(dtype: DType) -> &'static str {
    row_of(dtype).1
}

pub(super) fn to_dlpack(dtype: DType) -> DLDataType {
    row_of(dtype).2
}

/// The error says what is wrong with the tensor.
pub(super) fn from_dlpack(dtype: DLDataType) -> Result<DType, String> {
    let found = DTYPES.iter().find(|row| row.2.matches(dtype)).map(|row| row.0);
    found.ok_or_else(|| match dtype.code == DLDataType::C64.code {
        true => format!("its dtype is complex{}; view it as real numbers", dtype.bits),
        false => format!("its dtype, of {} bits, is not supported; {}", dtype.bits, choices()),
    })
}

fn row_of(dtype: DType) -> (DType, &'static str, DLDataType) {
    *DTYPES.iter().find(|row| row.0 == dtype).expect("the table has every dtype")
}

fn choices() -> String {
    format!("use one of {}", DTYPES.map(|row| row.1).join(", "))
}
