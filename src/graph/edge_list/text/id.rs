//! Node ids, as programs print numbers.

use super::lines::excerpt;
use crate::{Error, Result};

/// A whole number from 0: `7`, or as pandas (`7.0`), NumPy (`7.000e+00`) and R (`1e+05`) write one.
pub(super) fn id(field: &str) -> Option<i64> {
    if let Ok(id) = field.parse::<i64>() {
        return (0..i64::MAX).contains(&id).then_some(id);
    }
    let (mantissa, exponent) = field.split_once(['e', 'E']).unwrap_or((field, "0"));
    // Julia and Java write no sign here, and as many digits as the value needs.
    let is_shortest = !exponent.starts_with('+');
    let exponent = exponent.parse::<usize>().ok()?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
    {
        return None;
    }
    // In much of the world, `1.000` is a thousand.
    if mantissa == field && fraction.len() == 3 && whole.len() <= 3 && whole != "0" {
        return None;
    }
    // Where digits are left out, they may have been rounded away: by `%g`, which keeps six; by a
    // fixed precision, which shows itself in final zeros; or by a spreadsheet, from 1E+11 on. R
    // leaves out only zeros, and only of numbers with few other digits.
    let may_be_rounded = fraction.len() > 3 || fraction.ends_with('0') || exponent >= 11;
    if exponent > fraction.len() && may_be_rounded && !is_shortest {
        return None;
    }
    if fraction.bytes().skip(exponent).any(|byte| byte != b'0') {
        return None;
    }
    let value: f64 = field.parse().ok()?;
    (value < (1u64 << f64::MANTISSA_DIGITS) as f64).then_some(value as i64)
}

pub(super) fn is_id(field: &str) -> bool {
    id(field).is_some()
}

pub(super) fn node(field: &str) -> Result<i64> {
    id(field).ok_or_else(|| {
        let field = excerpt(field);
        Error::invalid(format!(
            "{field:?} is not a node id; write a whole number from 0, in plain digits"
        ))
    })
}

/// Whether a field starts as a number does, and so was probably not meant as a word.
pub(super) fn is_numeric(field: &str) -> bool {
    field.trim_start_matches(['-', '+', '.', '(', '[']).starts_with(|c: char| c.is_ascii_digit())
}
