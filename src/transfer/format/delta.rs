//! A block as its difference from the same block of an earlier version.
//!
//! Both count as 16-bit words, which suits bf16 and f16, and costs little for other dtypes. A delta
//! is three lists, each compressed apart: the gaps between the words that differ, and the low and
//! the high bytes of their differences. Training moves most values by a few steps of their last
//! bit, so a difference is coded with its sign last, and its high byte is then nearly always 0.

use bytes::BufMut;

use crate::{Error, ErrorKind, Result, wire::Cursor};

/// A gap's byte that passes over this many words, and names none.
const SKIP: u8 = 255;

/// Stretches of this size are compared at once, and most are equal.
const STRETCH_BYTES: usize = 16;

/// The delta that makes `new` of `old`, which is as long, unless it would save under an eighth.
pub(in crate::transfer) fn encode(old: &[u8], new: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut lists = [Vec::new(), Vec::new(), Vec::new()];
    let [gaps, lows, highs] = &mut lists;
    let mut next = 0;
    let stretches = old.chunks(STRETCH_BYTES).zip(new.chunks(STRETCH_BYTES)).enumerate();
    for (stretch, (old, new)) in stretches.filter(|(_, (old, new))| !is_equal(old, new)) {
        let first = stretch * STRETCH_BYTES / 2;
        for (index, (old, new)) in (first..).zip(old.chunks(2).zip(new.chunks(2))) {
            let difference = word(new).wrapping_sub(word(old)) as i16;
            if difference == 0 {
                continue;
            }
            let gap = index - std::mem::replace(&mut next, index + 1);
            gaps.put_bytes(SKIP, gap / usize::from(SKIP));
            gaps.push((gap % usize::from(SKIP)) as u8);
            let [low, high] = ((difference << 1) ^ (difference >> 15)).to_le_bytes();
            lows.push(low);
            highs.push(high);
        }
    }
    let mut delta = Vec::new();
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    for list in lists {
        let compressed = compressor.compress(&list)?;
        delta.put_u32_le(compressed.len() as u32);
        delta.put_slice(&compressed);
    }
    Ok((delta.len() < new.len() - new.len() / 8).then_some(delta))
}

/// Turns the earlier `block` into the new one.
pub(in crate::transfer) fn apply(block: &mut [u8], delta: &[u8]) -> Result<()> {
    let words = block.len().div_ceil(2);
    let mut cursor = Cursor::new(delta, "delta");
    let mut decompressor = zstd::bulk::Decompressor::new()?;
    let mut list = || {
        let len = cursor.u32()?;
        let list = decompressor.decompress(cursor.take(len as usize)?, words);
        list.map_err(|error| Error::caused(ErrorKind::Protocol, "a delta is damaged", error))
    };
    let [gaps, lows, highs] = [list()?, list()?, list()?];
    cursor.end()?;
    apply_lists(block, &gaps, &lows, &highs)
}

pub(in crate::transfer) fn apply_lists(
    block: &mut [u8],
    gaps: &[u8],
    lows: &[u8],
    highs: &[u8],
) -> Result<()> {
    let changes = gaps.iter().filter(|&&gap| gap != SKIP).count();
    if lows.len() != changes || highs.len() != changes {
        return Err(Error::protocol("the lists of a delta differ in length"));
    }
    let mut differences = lows.iter().zip(highs);
    let mut index = 0;
    for &gap in gaps {
        index += usize::from(gap);
        if gap == SKIP {
            continue;
        }
        let (&low, &high) = differences.next().expect("the lists were counted");
        let coded = u16::from_le_bytes([low, high]);
        let difference = (coded >> 1) ^ (coded & 1).wrapping_neg();
        let bytes = block.get_mut(2 * index..).and_then(|rest| rest.chunks_mut(2).next());
        let bytes = bytes.ok_or_else(|| Error::protocol("a delta reaches past its block"))?;
        let value = word(bytes).wrapping_add(difference).to_le_bytes();
        bytes.iter_mut().zip(value).for_each(|(byte, value)| *byte = value);
        index += 1;
    }
    Ok(())
}

/// With the length known, a whole stretch takes one instruction instead of a call.
fn is_equal(old: &[u8], new: &[u8]) -> bool {
    match (old.first_chunk::<STRETCH_BYTES>(), new.first_chunk::<STRETCH_BYTES>()) {
        (Some(old), Some(new)) => old == new,
        _ => old == new,
    }
}

/// The last word of a block of odd length has one byte.
fn word(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)])
}
