//! NumPy arrays with one row for each edge, or one for each end.

use std::io::{self, BufReader, Read};

use npyz::{DType, Deserialize, NpyFile, Order, TypeChar};

use super::{
    edges::{Edges, push},
    options::EdgeListOptions,
};
use crate::{Error, ErrorKind, Result};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The magic, the version and the header's length, which has 4 bytes from version 2 on.
pub(super) const PREFIX_BYTES: usize = 12;

/// NumPy itself refuses a longer header, since parsing one is costly.
const MAX_HEADER_BYTES: u32 = 10_000;

/// Reads a file that begins with `prefix`, and says how.
pub(super) fn read(
    input: impl Read,
    prefix: &[u8],
    options: &EdgeListOptions,
    edges: &mut Edges,
) -> Result<String> {
    let header_bytes = match *prefix {
        [.., 1, _, a, b, _, _] => u32::from_le_bytes([a, b, 0, 0]),
        [.., a, b, c, d] => u32::from_le_bytes([a, b, c, d]),
        _ => 0,
    };
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Error::invalid("its .npy header is damaged; save it again with numpy.save"));
    }
    if options.skip_lines.is_some_and(|count| count > 0) {
        return Err(Error::invalid(
            "it is a .npy array, which has no lines for EdgeListOptions::skip_lines",
        ));
    }
    let mut input = BufReader::new(input);
    let file = NpyFile::new(&mut input).map_err(damaged)?;
    let &[rows, columns] = file.shape() else {
        let shape = file.shape();
        return Err(Error::invalid(format!(
            "its shape is {shape:?}, where edges have [E, 2] or [2, E]"
        )));
    };
    let by_rows = has_row_per_end(rows, columns, options)?;
    let (width, count) = if by_rows { (rows, columns) } else { (columns, rows) };
    let ends = options.numbered_columns()?.unwrap_or([0, 1]).map(|end| end as u64);
    if ends.iter().any(|&end| end >= width) {
        let text = format!(
            "its shape is [{rows}, {columns}], so each edge has only {width} values, counted from 0"
        );
        return Err(Error::invalid(text));
    }
    if width.checked_mul(count).is_none() {
        return Err(Error::invalid("its .npy header is damaged; save it again with numpy.save"));
    }

    let ends_are_apart = by_rows == (file.order() == Order::C);
    let mut ids = [Vec::new(), Vec::new()];
    let mut index = 0;
    for_each_value(file, |id| {
        let (edge, place) = if ends_are_apart {
            (index % count, index / count)
        } else {
            (index / width, index % width)
        };
        index += 1;
        let Some(end) = ends.iter().position(|&end| end == place) else { return Ok(()) };
        let text = "an end is not a node id, which is a whole number from 0 that the array's type holds exactly";
        push(&mut ids[end], id.ok_or_else(|| Error::invalid(format!("edge {edge}: {text}")))?)
    })?;
    // Reading to the end also has gzip check its checksum.
    if input.read(&mut [0])? > 0 {
        return Err(Error::invalid("more follows its array; save the edges as one array"));
    }
    for (edge, (&source, &destination)) in ids[0].iter().zip(&ids[1]).enumerate() {
        edges
            .push([source, destination], false)
            .map_err(|error| error.context(format!("edge {edge}")))?;
    }
    let each = if by_rows { "rows" } else { "columns" };
    Ok(format!(
        "a NumPy array, with sources and destinations in {each} {} and {}",
        ends[0], ends[1]
    ))
}

fn has_row_per_end(rows: u64, columns: u64, options: &EdgeListOptions) -> Result<bool> {
    let stated = options.numbered_columns()?;
    let picked = stated.is_some();
    match (rows, columns) {
        _ if options.row_per_end && (rows == 2 || picked) => Ok(true),
        _ if options.row_per_end => Err(Error::invalid(format!(
            "it has {rows} rows; set EdgeListOptions::columns to the rows of the sources and the destinations"
        ))),
        // Two rows are the ends, so there it picks which is which.
        _ if picked => Ok(rows == 2 && columns > 2 && stated.iter().flatten().all(|&end| end < 2)),
        (2, 2) => Err(Error::invalid(
            "its shape is [2, 2]; set EdgeListOptions::row_per_end if its first row holds the sources, \
             or EdgeListOptions::columns to 0,1 if each row is an edge",
        )),
        (2, _) => Ok(true),
        (_, 2) => Ok(false),
        _ => Err(Error::invalid(format!(
            "its shape is [{rows}, {columns}]; set EdgeListOptions::columns to those of the source and the \
             destination, and EdgeListOptions::row_per_end if they are rows"
        ))),
    }
}

/// Gives `visit` each value in the file's order, or `None` for one that is not an id.
fn for_each_value(
    file: NpyFile<impl Read>,
    visit: impl FnMut(Option<i64>) -> Result<()>,
) -> Result<()> {
    let dtype = file.dtype();
    let kind = match &dtype {
        DType::Plain(plain) => Some((plain.type_char(), plain.size_field())),
        _ => None,
    };
    match kind {
        Some((TypeChar::Int, 1)) => each(file, integer::<i8>, visit),
        Some((TypeChar::Int, 2)) => each(file, integer::<i16>, visit),
        Some((TypeChar::Int, 4)) => each(file, integer::<i32>, visit),
        Some((TypeChar::Int, 8)) => each(file, integer::<i64>, visit),
        Some((TypeChar::Uint, 1)) => each(file, integer::<u8>, visit),
        Some((TypeChar::Uint, 2)) => each(file, integer::<u16>, visit),
        Some((TypeChar::Uint, 4)) => each(file, integer::<u32>, visit),
        Some((TypeChar::Uint, 8)) => each(file, integer::<u64>, visit),
        Some((TypeChar::Float, 4)) => {
            each(file, |value: f32| float(value.into(), f32::MANTISSA_DIGITS), visit)
        }
        Some((TypeChar::Float, 8)) => {
            each(file, |value: f64| float(value, f64::MANTISSA_DIGITS), visit)
        }
        _ => Err(Error::invalid(format!(
            "its type is {}; save the ids with .astype(\"int64\")",
            dtype.descr()
        ))),
    }
}

fn each<T: Deserialize>(
    file: NpyFile<impl Read>,
    to_id: impl Fn(T) -> Option<i64>,
    mut visit: impl FnMut(Option<i64>) -> Result<()>,
) -> Result<()> {
    let mut values = file.data::<T>().map_err(|error| damaged(io::Error::other(error)))?;
    values.try_for_each(|value| visit(to_id(value.map_err(damaged)?)))
}

fn integer<T: TryInto<i64>>(value: T) -> Option<i64> {
    value.try_into().ok().filter(|id| (0..i64::MAX).contains(id))
}

/// A float past its `digits` binary digits may be another id, rounded.
fn float(value: f64, digits: u32) -> Option<i64> {
    let exact = 0.0..(1u64 << digits) as f64;
    (exact.contains(&value) && value.fract() == 0.0).then_some(value as i64)
}

fn damaged(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => error.into(),
        None => {
            Error::caused(ErrorKind::InvalidInput, "its .npy data is damaged or cut short", error)
        }
    }
}
