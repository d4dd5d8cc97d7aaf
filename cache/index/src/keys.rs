//! The bytes of the keys, in cells of a few sizes. An allocation each would cost 20 bytes more.

const CHUNK_BYTES: usize = 64 << 10;
/// Cell sizes rise in small steps up to this length of key, and in large ones beyond.
const SHORT_KEY_BYTES: usize = 256;
const SMALL_STEP_BYTES: usize = 4;
const LARGE_STEP_BYTES: usize = 64;

/// Where a key's bytes are. The default stands for no key.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub struct KeyAt {
    cell: u32,
    len: u16,
}

impl KeyAt {
    pub fn len(self) -> usize {
        self.len.into()
    }

    fn cell_bytes(self) -> usize {
        let is_short = self.len() <= SHORT_KEY_BYTES;
        self.len().next_multiple_of(if is_short { SMALL_STEP_BYTES } else { LARGE_STEP_BYTES })
    }

    fn class(self) -> usize {
        self.cell_bytes() / SMALL_STEP_BYTES
    }

    /// A power of two, so that finding a cell takes no division.
    fn cells_per_chunk(self) -> usize {
        CHUNK_BYTES / self.cell_bytes().next_power_of_two()
    }

    fn place(self) -> (usize, std::ops::Range<usize>) {
        let (cell, cells) = (self.cell as usize, self.cells_per_chunk());
        let start = (cell & (cells - 1)) * self.cell_bytes();
        (cell >> cells.trailing_zeros(), start..start + self.len())
    }
}

#[derive(Default)]
struct CellSize {
    chunks: Vec<Box<[u8]>>,
    cells: u32,
    free: Vec<u32>,
}

#[derive(Default)]
pub struct Keys {
    classes: Vec<CellSize>,
    pub bytes: usize,
}

impl Keys {
    pub fn get(&self, at: KeyAt) -> &[u8] {
        let (chunk, range) = at.place();
        &self.classes[at.class()].chunks[chunk][range]
    }

    pub fn add(&mut self, key: &[u8]) -> KeyAt {
        let mut at = KeyAt { cell: 0, len: key.len().try_into().expect("keys are short") };
        if self.classes.len() <= at.class() {
            self.classes.resize_with(at.class() + 1, CellSize::default);
        }
        let class = &mut self.classes[at.class()];
        at.cell = class.free.pop().unwrap_or_else(|| {
            class.cells += 1;
            class.cells - 1
        });
        let (chunk, range) = at.place();
        if chunk == class.chunks.len() {
            class.chunks.push(vec![0; at.cells_per_chunk() * at.cell_bytes()].into());
        }
        class.chunks[chunk][range].copy_from_slice(key);
        self.bytes += at.cell_bytes();
        at
    }

    pub fn remove(&mut self, at: KeyAt) {
        let class = &mut self.classes[at.class()];
        class.free.push(at.cell);
        if class.free.len() == class.cells as usize {
            *class = CellSize::default();
        }
        self.bytes -= at.cell_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_every_length_keep_their_bytes_as_cells_are_reused() {
        let (mut rng, mut keys, mut live) =
            (fastrand::Rng::with_seed(1), Keys::default(), Vec::new());
        for step in 0..20_000 {
            let mut key = vec![0; if step % 2 == 0 { rng.usize(1..=4096) } else { 100 }];
            rng.fill(&mut key);
            live.push((keys.add(&key), key));
            if step % 3 == 0 {
                keys.remove(live.swap_remove(rng.usize(..live.len())).0);
            }
        }
        assert!(live.iter().all(|(at, key)| keys.get(*at) == key));
        live.into_iter().for_each(|(at, _)| keys.remove(at));
        assert!(keys.bytes == 0 && keys.classes.iter().all(|class| class.chunks.is_empty()));
    }
}
