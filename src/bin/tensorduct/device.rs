//! `--device`: where a benchmark's tensors lie.

use std::{fmt, str::FromStr};

use tensorduct::{Result, Tensor, TensorMut, TensorSpec, cuda::Device};

use crate::common::blocking;

/// The host's memory, or the number of a GPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct Memory(Option<usize>);

impl Memory {
    pub(crate) fn is_gpu(self) -> bool {
        self.0.is_some()
    }

    /// Fails now if the GPU cannot be used.
    pub(crate) async fn check(self) -> Result<()> {
        blocking(move || self.0.map(Device::open).transpose().map(drop)).await
    }

    pub(crate) async fn zeros(self, spec: &TensorSpec) -> Result<TensorMut> {
        let spec = spec.clone();
        blocking(move || match self.0 {
            Some(number) => TensorMut::zeros_on(&Device::open(number)?, spec.dtype(), spec.shape()),
            None => TensorMut::zeros(spec.dtype(), spec.shape()),
        })
        .await
    }

    /// A copy on the GPU, or else the same `tensor`, which is on the host.
    pub(crate) async fn take_in(self, tensor: Tensor) -> Result<Tensor> {
        if !self.is_gpu() {
            return Ok(tensor);
        }
        let copy = tensor.copy_into(self.zeros(tensor.spec()).await?).await?;
        copy.freeze().with_encoding(tensor.encoding())
    }
}

impl FromStr for Memory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "cpu" => Ok(Self(None)),
            "cuda" => Ok(Self(Some(0))),
            _ => {
                let number = text.strip_prefix("cuda:").and_then(|number| number.parse().ok());
                Ok(Self(Some(number.ok_or("use cpu, cuda or cuda:N")?)))
            }
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(number) => write!(f, "cuda:{number}"),
            None => f.write_str("cpu"),
        }
    }
}
