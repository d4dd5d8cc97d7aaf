//! Model files of one tensor a layer, laid out by name as text, so that layer 10 is before layer 2.

use std::ops::Range;

use serde_json::json;

use super::{MIB, random_bytes};

pub const LAYER_BLOCKS: usize = 8;

pub struct Weights {
    pub bytes: Vec<u8>,
    names: Vec<String>,
}

fn name(layer: usize) -> String {
    format!("layers.{layer}.weight")
}

impl Weights {
    /// The header is padded to one block.
    pub fn safetensors(layers: impl IntoIterator<Item = usize>) -> Self {
        Self::new(layers, |tensors| {
            let mut header = json!({});
            for (name, start) in tensors {
                let (len, end) = (LAYER_BLOCKS * MIB, start + LAYER_BLOCKS * MIB);
                header[name] = json!({"dtype": "U8", "shape": [len], "data_offsets": [start, end]});
            }
            let mut head = [&(MIB - 8).to_le_bytes(), header.to_string().as_bytes()].concat();
            head.resize(MIB, b' ');
            head
        })
    }

    /// The header takes three blocks, as with a real vocabulary.
    pub fn gguf(layers: impl IntoIterator<Item = usize>) -> Self {
        Self::new(layers, |tensors| {
            let (word, long) =
                (|n: u32| n.to_le_bytes().to_vec(), |n: usize| n.to_le_bytes().to_vec());
            let text = |text: &str| [long(text.len()), text.into()].concat();
            let mut fields = vec![b"GGUF".into(), word(3), long(tensors.len()), long(2)];
            fields.extend([text("general.alignment"), word(4), word(1 << 20)]);
            fields.extend([text("tokenizer.ggml.tokens"), word(9), word(8), long(200_000)]);
            fields.push(text("token").repeat(200_000));
            for (name, start) in tensors {
                fields.extend([
                    text(name),
                    word(1),
                    long(LAYER_BLOCKS * MIB / 4),
                    word(0),
                    long(start),
                ]);
            }
            let mut head = fields.concat();
            head.resize(3 * MIB, 0);
            head
        })
    }

    fn new(
        layers: impl IntoIterator<Item = usize>,
        head: impl Fn(Vec<(&String, usize)>) -> Vec<u8>,
    ) -> Self {
        let mut names: Vec<_> = layers.into_iter().map(name).collect();
        names.sort();
        let mut bytes = head(names.iter().zip((0..).step_by(LAYER_BLOCKS * MIB)).collect());
        bytes.extend(random_bytes(1, names.len() * LAYER_BLOCKS * MIB));
        Self { bytes, names }
    }

    pub fn blocks_of(&self, layer: usize) -> Range<usize> {
        let after = self.names.iter().rev().position(|it| *it == name(layer)).unwrap();
        let end = self.bytes.len() / MIB - after * LAYER_BLOCKS;
        end - LAYER_BLOCKS..end
    }

    /// An index of these shards.
    pub fn index(shards: &[(&str, &Self)]) -> String {
        let mut map = json!({});
        for (file, shard) in shards {
            shard.names.iter().for_each(|name| map[name] = json!(file));
        }
        json!({"metadata": {}, "weight_map": map}).to_string()
    }
}
