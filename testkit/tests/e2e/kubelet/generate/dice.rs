//! Seeded choices. What is left out is `null`.

use serde::Serialize;
use serde_json::{Value, json};

pub struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.0.u8(..100) < percent
    }

    pub fn pick<T>(&mut self, choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> T {
        self.0.choice(choices).unwrap()
    }

    pub fn maybe(&mut self, percent: u8, value: impl Serialize) -> Value {
        if self.chance(percent) { json!(value) } else { Value::Null }
    }

    pub fn any<const N: usize>(&mut self, percent: u8, choices: [impl Serialize; N]) -> Value {
        let choice = self.pick(choices);
        self.maybe(percent, choice)
    }

    pub fn rarely<const N: usize>(&mut self, choices: [impl Serialize; N]) -> Value {
        self.any(15, choices)
    }

    /// Each with that chance, in any order.
    pub fn some(&mut self, percent: u8, choices: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let mut chosen: Vec<_> = choices.into_iter().filter(|_| self.chance(percent)).collect();
        self.0.shuffle(&mut chosen);
        chosen
    }
}
