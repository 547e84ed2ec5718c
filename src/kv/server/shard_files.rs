//! Copying a shard's rows to its file, and from the files of any number of servers. It blocks.

use std::{ops::Range, path::Path};

use bytemuck::{bytes_of, pod_collect_to_vec};

use super::{
    column::{Column, Columns},
    keys::{ABSENT, Keys},
    shard::Shard,
    tables::Entry,
};
use crate::{
    Error, ErrorKind, Result,
    kv::{
        buckets::bucket,
        columns::{IDLE, IDS},
        protocol::WrittenFile,
        snapshot::{
            BLOCK_BYTES, Folder, Format, Manifest, ShardWriter, Span, file_name, read_shard,
        },
    },
};

pub(super) fn write_shard(entry: &Entry, path: &Path, format: Format) -> Result<WrittenFile> {
    let definition = &entry.info.definition;
    let shut = entry.gate.blocking_write();
    let shard = entry.shard.blocking_read();
    let settings = Some(shard.settings.clone()).filter(|now| *now != definition.settings());
    if format == Format::FIRST && (settings.is_some() || !definition.suits_first_release()) {
        let text = format!(
            "the first release's snapshots cannot hold the settings of table {:?}; save with a client that is up to date",
            definition.name
        );
        return Err(Error::new(ErrorKind::Refused, text));
    }
    let create = |count| ShardWriter::create(path, format, definition, &shard.rows, count);
    let writer = match shard.keys() {
        Ok(keys) => {
            let now = keys.now();
            // Listed once, since a pull may meanwhile keep a row from expiring.
            let live = Vec::from_iter(keys.live(0..keys.len(), now).map(|slot| slot as u32));
            write_keyed(&shard, keys, &live, now, create(live.len())?)?
        }
        Err(_) => write_dense(&shard, create(shard.rows.len())?)?,
    };
    // Pushes need not wait for the disk.
    drop((shard, shut));
    Ok(WrittenFile { checksum: writer.commit()?, settings })
}

fn write_dense(shard: &Shard, mut writer: ShardWriter) -> Result<ShardWriter> {
    for name in writer.columns() {
        match shard.column(name).expect("a shard has the columns of its definition") {
            Column::Private(tensor) => {
                tensor.bytes().chunks(BLOCK_BYTES).try_for_each(|block| writer.append(block))?
            }
            // Another process may be writing it, so the bytes that are summed must be a copy.
            shared => {
                let len = shared.spec().byte_len();
                let mut buffer = vec![0; BLOCK_BYTES];
                for offset in (0..len).step_by(BLOCK_BYTES) {
                    let block = &mut buffer[..BLOCK_BYTES.min(len - offset)];
                    shared.load(offset, block);
                    writer.append(block)?;
                }
            }
        }
    }
    Ok(writer)
}

/// Writes the rows in `slots`, with how long they have been idle at `now`.
fn write_keyed(
    shard: &Shard,
    keys: &Keys,
    slots: &[u32],
    now: i64,
    mut writer: ShardWriter,
) -> Result<ShardWriter> {
    let mut block = Vec::new();
    for name in writer.columns() {
        let column = shard.column(name);
        for slot in slots.iter().map(|&slot| slot as usize) {
            match column {
                Some(Column::Paged(pages)) => block.extend_from_slice(pages.row(slot)),
                _ if name == IDS => block.extend_from_slice(bytes_of(&keys.id(slot))),
                _ => block.extend_from_slice(bytes_of(&keys.idle(slot, now).max(0))),
            }
            if block.len() >= BLOCK_BYTES {
                writer.append(&block)?;
                block.clear();
            }
        }
    }
    writer.append(&block)?;
    Ok(writer)
}

/// Copies the rows of `shard` out of the files of the manifest's table at `index`.
pub(super) fn fill_shard(
    shard: &mut Shard,
    folder: &Folder,
    manifest: &Manifest,
    index: usize,
) -> Result<()> {
    let table = &manifest.tables[index];
    let ours = shard.rows.clone();
    for saved in &table.shards {
        if saved.rows.start.max(ours.start) >= saved.rows.end.min(ours.end) {
            continue;
        }
        shard.settings = saved.settings.clone().unwrap_or_else(|| table.definition.settings());
        let path = folder.path(&file_name(manifest.version, index, &saved.rows));
        let mut slots = Vec::new();
        read_shard(&path, manifest.format, &table.definition, saved, |span| {
            match shard.keys_mut() {
                Some((keys, columns)) => take_keyed(keys, columns, &ours, &mut slots, span)
                    .map_err(|error| error.context(format!("{path:?}"))),
                None => take_dense(shard, &saved.rows, span),
            }
        })?;
    }
    if let Some((keys, _)) = shard.keys_mut() {
        keys.start_clock();
    }
    Ok(())
}

/// Takes what `shard` holds of a span of the file that has the rows `saved`.
fn take_dense(shard: &mut Shard, saved: &Range<usize>, span: Span<'_>) -> Result<()> {
    let ours = shard.rows.clone();
    let column = shard.column_mut(span.column).expect("the file's columns were checked");
    // Positions are bytes of this column of the whole table.
    let width = column.spec().row_bytes();
    let span_start = saved.start * width + span.bytes.start;
    let start = span_start.max(ours.start * width);
    let end = (span_start + span.bytes.len()).min(ours.end * width);
    let wanted = end.saturating_sub(start);
    let offset = start - ours.start * width;
    match column.private_bytes() {
        _ if wanted == 0 => span.read().map(drop),
        Some(memory) if wanted == span.bytes.len() => {
            span.read_into(&mut memory[offset..][..wanted])
        }
        _ => span.read().map(|bytes| column.store(offset, &bytes[start - span_start..][..wanted])),
    }
}

/// Takes those of a span's rows whose ids are in the buckets `ours`. The file's ids come first, and
/// fill `slots` with a slot for each of its rows.
fn take_keyed(
    keys: &mut Keys,
    columns: &mut Columns,
    ours: &Range<usize>,
    slots: &mut Vec<usize>,
    span: Span<'_>,
) -> Result<()> {
    let (name, mut position) = (span.column, span.bytes.start);
    let mut bytes = span.read()?;
    if name == IDS {
        let mut kept = Vec::new();
        for id in pod_collect_to_vec::<u8, i64>(bytes) {
            if ours.contains(&bucket(id)) {
                slots.push(keys.len() + kept.len());
                kept.push(id);
            } else {
                slots.push(ABSENT);
            }
        }
        return keys.append(&kept, columns);
    }
    if name == IDLE {
        let times = pod_collect_to_vec::<u8, i64>(bytes);
        for (&slot, idle) in slots[position / size_of::<i64>()..].iter().zip(times) {
            if slot != ABSENT {
                keys.set_idle(slot, idle);
            }
        }
        return Ok(());
    }
    let named = columns.iter_mut().find(|(known, _)| *known == name);
    let (_, column) = named.expect("the file's columns were checked");
    let width = column.spec().row_bytes();
    // A span may begin and end inside a row.
    while !bytes.is_empty() {
        let (slot, offset) = (slots[position / width], position % width);
        let piece;
        (piece, bytes) = bytes.split_at(bytes.len().min(width - offset));
        if slot != ABSENT {
            column.row_mut(slot, width)[offset..][..piece.len()].copy_from_slice(piece);
        }
        position += piece.len();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        DType,
        kv::{
            Init, Rule, ServerConfig, TableSpec, WeightDecay, rule::Setting, server::tables::Tables,
        },
    };

    #[test]
    fn the_first_format_refuses_what_it_would_lose() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("shard");
        let tables = Tables::new(ServerConfig::new(1));
        let build =
            |spec: TableSpec| tables.build(spec.definition, 0..2, Init::Zeros, |_| Ok(())).unwrap();
        let dense = || TableSpec::new("t", DType::F32, &[2]).rule(Rule::sgd(1.0));
        let changed = build(dense());
        write_shard(&changed, &path, Format::FIRST).unwrap();
        changed.shard.blocking_write().change(Setting::Rate(0.5)).unwrap();
        for entry in [
            changed,
            build(dense().weight_decay(WeightDecay::L2(0.1))),
            build(dense().rule(Rule::row_adagrad(1.0))),
            build(TableSpec::keyed("t", DType::F32, &[])),
        ] {
            let error = write_shard(&entry, &path, Format::FIRST).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
        }
    }
}
