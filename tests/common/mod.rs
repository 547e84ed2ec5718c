//! What the tests of every layer share.
#![allow(missing_docs)]

use std::{net::Ipv4Addr, time::Duration};

use tensorduct::{
    ClusterKey, Config, Credentials, Endpoint, Error, ErrorKind, Result,
    sim::{Link, Network},
};

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Endpoints that share a key, on loopback or on a simulated network.
#[derive(Debug, Clone)]
pub struct Cluster {
    pub credentials: Credentials,
    network: Option<Network>,
    shares_memory: bool,
}

impl Cluster {
    /// Large messages go through shared memory, as they do by default.
    pub fn loopback() -> Self {
        let credentials = Credentials::from_key(ClusterKey::generate().unwrap());
        Self { credentials, network: None, shares_memory: true }
    }

    /// Everything goes over real sockets.
    pub fn udp() -> Self {
        Self { shares_memory: false, ..Self::loopback() }
    }

    /// 200 Mbit/s and 20 ms, with `loss` and as much reordering.
    pub fn simulated(seed: u64, loss: f64) -> Self {
        Self::over(seed, Link { loss, reorder: loss, ..Link::new(200.0, ms(20)) })
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().expect("a simulated cluster")
    }

    pub fn ip(&self, host: u8) -> Ipv4Addr {
        if self.network.is_some() { Ipv4Addr::new(10, 0, 0, host) } else { Ipv4Addr::LOCALHOST }
    }

    /// An address on which `host` can listen.
    pub fn any_port(&self, host: u8) -> String {
        format!("{}:0", self.ip(host))
    }

    pub fn endpoint(&self, host: u8) -> Endpoint {
        self.endpoint_with(host, Config::default())
    }

    pub fn endpoint_with(&self, host: u8, mut config: Config) -> Endpoint {
        if let Some(network) = &self.network {
            config = config.simulate(network.host(self.ip(host)));
        }
        if !self.shares_memory {
            config = config.shared_memory(false);
        }
        Endpoint::with_config(self.credentials.clone(), config).unwrap()
    }

    /// A cluster on a simulated network of `link`s.
    pub fn over(seed: u64, link: Link) -> Self {
        Self { network: Some(Network::new(seed, link)), ..Self::loopback() }
    }

    /// Cuts a simulated host off, as if it had died, or brings it back.
    pub fn set_dark(&self, host: u8, dark: bool) {
        self.network().set_dark(self.ip(host), dark);
    }
}

/// Asserts that `result` failed with `kind`, and with each of `words` in its text.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else { panic!("succeeded, where {kind:?} was expected") };
    assert_eq!(error.kind(), kind, "{error:?}");
    for word in words {
        assert!(error.to_string().contains(word), "{error:?} does not say {word:?}");
    }
    error
}
