//! The speed and the error of each lossy encoding, on one core, stripe by stripe as pipes use it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tensorduct::wire::{Assembly, Layout};
use tensorduct::{Encoding, Message, Tensor};

use crate::report::{self, at_least, at_most};

const ELEMENTS: usize = 10_000_000;

pub fn run() -> Result<()> {
    let rng = &mut StdRng::seed_from_u64(0);
    let values: Vec<f32> = (0..ELEMENTS).map(|_| rng.sample(rand_distr::StandardNormal)).collect();
    let (mut rows, mut bars) = (Vec::new(), Vec::new());
    for encoding in [Encoding::F16, Encoding::BF16, Encoding::Int8] {
        let message =
            Message::new().with_tensor("x", Tensor::from(values.clone()).with_encoding(encoding)?);
        let (mut rates, mut error) = ([Vec::new(), Vec::new()], 0.0);
        for _ in 0..9 {
            let (received, times) = carry(&message)?;
            rates
                .iter_mut()
                .zip(times)
                .for_each(|(rates, time)| rates.push(4e-9 * ELEMENTS as f64 / time.as_secs_f64()));
            let pairs = values.iter().zip(received.tensor("x")?.as_slice::<f32>()?);
            error = pairs.map(|(sent, got)| f64::from(sent - got).powi(2)).sum::<f64>()
                / ELEMENTS as f64;
        }
        let [encode, decode] = rates.map(|rates| report::median(rates).context("no run"));
        let (encode, decode) = (encode?, decode?);
        rows.push([
            encoding.to_string(),
            format!("{encode:.1}"),
            format!("{decode:.1}"),
            format!("{error:.1e}"),
        ]);
        if encoding == Encoding::Int8 {
            bars.push(at_least("int8", "GB/s encoded", encode, 2.0));
            bars.push(at_least("int8", "GB/s decoded", decode, 2.0));
            bars.push(at_most("int8", "mean squared error ÷ 1e-4", error / 1e-4, 1.0));
        }
    }
    let headings = ["", "Encode, GB/s of f32", "Decode, GB/s of f32", "Mean squared error"];
    println!("{}\n{}", report::table(headings, &rows), report::bars(&bars));
    Ok(())
}

/// The message that arrives, and the time spent at each end.
fn carry(message: &Message) -> Result<(Message, [Duration; 2])> {
    let (descriptor, shift) = (message.descriptor(), *Layout::SHIFTS.end());
    let layout = Layout::new(descriptor, shift)?;
    let assembly = Assembly::new(descriptor, shift, None)?;
    let mut times = [Duration::ZERO; 2];
    for index in 0..layout.stripes() {
        let start = Instant::now();
        let pieces = layout.cut(message, index)?;
        let cut = Instant::now();
        let mut reader = assembly.reader(index)?;
        assembly.write(&mut reader, 0, &pieces[0])?;
        assembly.end(reader)?;
        times = [times[0] + (cut - start), times[1] + cut.elapsed()];
    }
    Ok((assembly.finish(descriptor.clone())?, times))
}
