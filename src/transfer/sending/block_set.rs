//! A set of block numbers, which is searched 64 at a time.

#[derive(Debug, Clone)]
pub(super) struct BlockSet {
    words: Vec<u64>,
    /// All words outside these are 0.
    first: usize,
    end: usize,
}

impl BlockSet {
    pub(super) fn new(blocks: u32) -> Self {
        let words = blocks.div_ceil(64) as usize;
        Self { words: vec![0; words], first: words, end: 0 }
    }

    /// The blocks from `64 * index` on, as bits.
    pub(super) fn word(&self, index: usize) -> u64 {
        self.words[index]
    }

    pub(super) fn contains(&self, block: u32) -> bool {
        self.words[block as usize / 64] >> (block % 64) & 1 == 1
    }

    /// Returns whether it was not there.
    pub(super) fn insert(&mut self, block: u32) -> bool {
        let is_new = !self.contains(block);
        let index = block as usize / 64;
        self.words[index] |= 1 << (block % 64);
        self.first = self.first.min(index);
        self.end = self.end.max(index + 1);
        is_new
    }

    pub(super) fn remove(&mut self, block: u32) {
        self.words[block as usize / 64] &= !(1 << (block % 64));
        while self.first < self.end && self.words[self.first] == 0 {
            self.first += 1;
        }
    }

    pub(super) fn clear(&mut self) {
        self.words[self.first.min(self.end)..self.end].fill(0);
        self.first = self.words.len();
        self.end = 0;
    }

    /// Its lowest block that is also in the set whose words `other` gives.
    pub(super) fn first_in(&self, other: impl Fn(usize) -> u64) -> Option<u32> {
        (self.first..self.end).filter(|&index| self.words[index] != 0).find_map(|index| {
            let both = self.words[index] & other(index);
            (both != 0).then(|| index as u32 * 64 + both.trailing_zeros())
        })
    }
}
