//! One state of an endpoint's credentials, as QUIC takes them.

use std::sync::Arc;

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};

use crate::{Error, Result, tls::Material};

/// A connection keeps the one that it started with.
pub(crate) struct Tls {
    pub(crate) material: Material,
    client: Arc<QuicClientConfig>,
    pub(super) server: Arc<QuicServerConfig>,
}

impl Tls {
    pub(crate) fn new(material: Material) -> Result<Arc<Self>> {
        let client = QuicClientConfig::try_from(material.client_config()?).map_err(unusable)?;
        let server = QuicServerConfig::try_from(material.server_config()?).map_err(unusable)?;
        Ok(Arc::new(Self { material, client: Arc::new(client), server: Arc::new(server) }))
    }

    /// The configuration for a server that is to have `name`, and the name to give QUIC for it.
    pub(super) fn client_for(&self, name: &str) -> Result<(Arc<QuicClientConfig>, String)> {
        let (check, name) = self.material.server_check(name);
        let name = name.to_str().into_owned();
        if check.uri.is_none() {
            return Ok((self.client.clone(), name));
        }
        let config = QuicClientConfig::try_from(self.material.client_config_with(check)?);
        Ok((Arc::new(config.map_err(unusable)?), name))
    }
}

fn unusable(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::invalid(&error).with_source(error)
}
