//! Reading and changing the settings of a table's optimizer.

use super::{Ack, Table};
use crate::{
    Result,
    kv::{
        OptimizerSettings, Rule, WeightDecay,
        protocol::{Change, ReadSettings, Update},
        rule::Setting,
    },
};

impl Table {
    /// Sets the optimizer's learning rate, for every client.
    ///
    /// The change is queued and reported as a [`push`](Self::push) is. So this client's earlier pushes
    /// get the old rate and its later ones the new, with no wait between them.
    ///
    /// # Cancel safety
    ///
    /// As for [`push`](Self::push).
    pub async fn set_rate(&self, rate: f64) -> Result<Ack> {
        self.change(Setting::Rate(rate)).await
    }

    /// As [`set_rate`](Self::set_rate), for all of the rule's numbers. Its kind cannot change.
    ///
    /// # Cancel safety
    ///
    /// As for [`push`](Self::push).
    pub async fn set_rule(&self, rule: Rule) -> Result<Ack> {
        self.change(Setting::Rule(rule)).await
    }

    /// As [`set_rate`](Self::set_rate), for the weight decay.
    ///
    /// # Cancel safety
    ///
    /// As for [`push`](Self::push).
    pub async fn set_weight_decay(&self, decay: WeightDecay) -> Result<Ack> {
        self.change(Setting::WeightDecay(decay)).await
    }

    /// The present settings on the table's first server, with this client's earlier changes applied.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future changes nothing.
    pub async fn optimizer_settings(&self) -> Result<OptimizerSettings> {
        match self.layout.shards.first().map(|shard| (shard, self.client.link(shard.server))) {
            Some((shard, link)) if link.check_recent().is_ok() => {
                link.call(ReadSettings { table: shard.table.clone() }, self.client.patience).await
            }
            // Nothing can have changed them.
            _ => Ok(self.layout.definition.settings()),
        }
    }

    async fn change(&self, setting: Setting) -> Result<Ack> {
        let checked = self.layout.definition.settings().with(setting.clone(), self.dtype());
        checked.map_err(|error| self.about(error))?;
        let mut parts = Vec::new();
        for shard in &self.layout.shards {
            // A server of the first release would pass over the change, and report success.
            self.client.link(shard.server).check_recent()?;
            let change = Change { table: shard.table.clone(), setting: setting.clone() };
            parts.push((shard.server, Update::Change(change)));
        }
        let room = self.client.reserve(0).await?;
        Ok(self.client.commit(self.name(), parts, room))
    }
}
