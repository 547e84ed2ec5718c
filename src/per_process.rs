//! State that a forked child does not inherit.
//!
//! Python's data loaders fork while the network's threads run. The child has none of those threads,
//! so a lock that one of them held stays locked, and a seeded generator repeats its parent's numbers.

use std::sync::OnceLock;

/// For a static. Each process that uses it gets a default value of its own.
pub(crate) struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

/// The value of this process or of a forebear, and the place for its child's.
struct Generation<T> {
    process: u32,
    value: T,
    child: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get(&self) -> &T {
        self.of(std::process::id())
    }

    fn of(&self, process: u32) -> &T {
        let new = || Box::new(Generation { process, value: T::default(), child: Self::new() });
        let generation = self.0.get_or_init(new);
        if generation.process == process { &generation.value } else { generation.child.of(process) }
    }
}

/// A random value from the system, for an id that no other process may share.
#[cfg(any(feature = "graph", feature = "kv"))]
pub(crate) fn random_id<T>() -> T
where
    rand::distr::StandardUniform: rand::distr::Distribution<T>,
{
    rand::RngExt::random(&mut rand::rand_core::UnwrapErr(rand::rngs::SysRng))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_child_has_its_own_value_while_its_parents_is_locked() {
        let state = PerProcess::<Mutex<u8>>::new();
        let mut parents = state.of(1).lock().unwrap();
        *parents = 7;
        *state.of(2).try_lock().unwrap() += 1;
        assert_eq!(*state.of(2).try_lock().unwrap(), 1);
    }
}
