//! Changing an endpoint's credentials while it runs.

use std::sync::Arc;

use tokio::{task::spawn_blocking, time::sleep};
use tokio_util::sync::CancellationToken;

use super::shared::EndpointContext;
use crate::{
    Credentials, Result,
    sync::lock,
    telemetry::catalog::CERTIFICATE_EXPIRY,
    tls::{LOG_TARGET, LOOK_EVERY, Material},
    transport::Tls,
};

impl EndpointContext {
    /// Uses `credentials` from now on, and follows their files in place of any earlier ones.
    pub(in crate::pipe) fn set_credentials(
        self: &Arc<Self>,
        credentials: Credentials,
    ) -> Result<()> {
        let mut follower = lock(&self.follower);
        self.install(credentials.material())?;
        follower.cancel();
        *follower = self.stopping.child_token();
        if credentials.has_files() {
            let follow = self.clone().follow(credentials, follower.clone());
            let follow = follower.clone().run_until_cancelled_owned(follow);
            self.transport.spawn(async { follow.await.unwrap_or_default() });
        }
        Ok(())
    }

    async fn follow(self: Arc<Self>, credentials: Credentials, replaced: CancellationToken) {
        loop {
            sleep(LOOK_EVERY).await;
            if credentials.claim_look() {
                let looking = credentials.clone();
                let _ = spawn_blocking(move || looking.look_at_files()).await;
            }
            let _one_at_a_time = lock(&self.follower);
            if !replaced.is_cancelled()
                && let Err(error) = self.install(credentials.material())
            {
                tracing::warn!(target: LOG_TARGET, %error, "the changed credentials cannot be used");
            }
        }
    }

    fn install(self: &Arc<Self>, material: Material) -> Result<()> {
        if !material.is_same_as(&self.transport.tls().material) {
            self.transport.set_tls(Tls::new(material.clone())?);
            let context = self.clone();
            self.transport.spawn(async move {
                context.stopping.run_until_cancelled(context.review_sessions()).await;
            });
        }
        if let Some(dates) = material.validity()
            && let Ok(own) = material.identify(material.chain())
        {
            let series = CERTIFICATE_EXPIRY.with(&[("name", own.name().unwrap_or_default())]);
            series.set(dates.not_after.timestamp() as f64);
        }
        Ok(())
    }
}
