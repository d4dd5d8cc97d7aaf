use serde_json::json;

use super::*;

const MIB: u64 = 1 << 20;
const SIZE: u64 = 10 * MIB;
const INDEX: &str = r#"{"metadata": {"total_size": 1}, "weight_map": {"lm_head.weight": "a",
    "model.embed_tokens.weight": "d/c", "model.layers.10.w": "a", "model.layers.2.w": "b"}}"#;

fn safetensors(tensors: &[(&str, u64, u64)]) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    for (name, start, end) in tensors {
        header[name] = json!({"dtype": "U8", "shape": [1], "data_offsets": [start, end]});
    }
    let text = format!("{header}  ");
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn good_safetensors() -> Vec<u8> {
    safetensors(&[("b", 0, 3 * MIB), ("tiny", 3 * MIB, 3 * MIB + 8), ("a", 3 * MIB + 8, 9 * MIB)])
}

fn gguf(alignment: u32, tensors: &[(&str, u64)]) -> Vec<u8> {
    let (word, long) = (|n: u32| n.to_le_bytes().to_vec(), |n: u64| n.to_le_bytes().to_vec());
    let text = |text: &str| [long(text.len() as u64), text.into()].concat();
    let mut fields = vec![b"GGUF".into(), word(3), long(tensors.len() as u64), long(3)];
    fields.extend([text("tokens"), word(9), word(8), long(2), text("a"), text("")]);
    fields.extend([text("nested"), word(9), word(9), long(1), word(2), long(2), word(0)]);
    fields.extend([text("general.alignment"), word(4), word(alignment)]);
    for (name, offset) in tensors {
        fields.extend([text(name), word(2), long(4), long(4), word(999), long(*offset)]);
    }
    fields.concat()
}

fn good_gguf() -> Vec<u8> {
    gguf(1 << 20, &[("late", 4 * MIB), ("early", 0)])
}

fn tensor(name: &str, blocks: Range<usize>) -> Tensor {
    Tensor { rank: Rank::of(name.as_bytes()), blocks }
}

#[test]
fn headers_give_the_blocks_of_tensors_in_the_files_order() {
    assert_eq!(tensors(&good_safetensors(), SIZE), Ok(vec![tensor("b", 0..4), tensor("a", 3..10)]));
    assert_eq!(tensors(&good_gguf(), SIZE), Ok(vec![tensor("early", 1..5), tensor("late", 5..10)]));
}

#[test]
fn a_header_that_is_cut_short_asks_for_more_but_never_too_much() {
    for head in [good_safetensors(), good_gguf()] {
        for len in 9..head.len() {
            let outcome = tensors(&head[..len], SIZE);
            assert!(matches!(outcome, Err(Unreadable::Needs(n)) if len < n && n <= head.len()));
        }
    }
    let huge = [&(MAX_HEADER_BYTES as u64).to_le_bytes()[..], b"{"].concat();
    assert_eq!(tensors(&huge, 1 << 40), Err(Unreadable::Invalid));
}

#[test]
fn tensors_that_cannot_be_so_void_the_header() {
    for head in [
        safetensors(&[]),
        safetensors(&[("backwards", 2 * MIB, 0)]),
        safetensors(&[("beyond", 0, SIZE)]),
        safetensors(&[("overflowing", 0, u64::MAX)]),
        safetensors(&[("one", 0, 4 * MIB), ("overlapping", MIB, 5 * MIB)]),
        gguf(0, &[("unaligned", 0)]),
        gguf(32, &[("one", 0), ("beyond", u64::MAX)]),
    ] {
        assert_eq!(tensors(&head, SIZE), Err(Unreadable::Invalid), "{}", head.escape_ascii());
    }
}

#[test]
fn every_block_is_on_the_route_though_a_small_tensor_shares_one_with_a_later_layer() {
    let found =
        [tensor("a.2", 0..1), tensor("a.1", 0..4), tensor("a.3", 3..4), tensor("a.1.b", 4..9)];
    let route = order::route([(0, &found[..])].into_iter());
    assert!((0..9).all(|block| route.find(0, block).is_some()) && route.find(0, 9).is_none());
}

#[test]
fn names_are_ranked_as_their_models_run() {
    for names in [
        &["model.embed_tokens.weight", "model.layers.2.w", "model.layers.10.w", "lm_head.weight"][..],
        &["wte.weight", "h.9.attn.bias", "h.11.attn.bias", "ln_f.bias"],
        &["token_embd.weight", "blk.3.attn_q.weight", "blk.20.attn_k.weight", "output.weight"],
        &["layers.1.experts.2.w1", "layers.1.experts.10.w1", "layers.1.gate", "layers.2.attn"],
    ] {
        assert!(names.iter().map(|name| Rank::of(name.as_bytes())).is_sorted(), "{names:?}");
    }
}

#[test]
fn an_index_gives_its_shards_in_the_models_order_and_none_outside_its_directory() {
    assert_eq!(index::shards(INDEX.as_bytes()).unwrap(), ["d/c", "b", "a"]);
    for path in ["../c", "/c", "", "d//c"] {
        assert_eq!(index::shards(INDEX.replace("d/c", path).as_bytes()), None, "{path}");
    }
    let map: serde_json::Map<_, _> =
        (0..5000).map(|n| (n.to_string(), json!(n.to_string()))).collect();
    assert_eq!(index::shards(json!({"weight_map": map}).to_string().as_bytes()), None);
}

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let at = random.usize(..bytes.len());
    let end = bytes.len().min(at + random.usize(1..=8));
    match random.u8(..6) {
        0 => bytes[at] = random.u8(..),
        1 => bytes[at] = random.choice(*b"0123456789{}[]\",:-e\\\0\x08\x09").unwrap(),
        2 => bytes[at..end].fill(0xff),
        3 => bytes[at..end].fill(0),
        4 => drop(bytes.drain(at + 1..end)),
        _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
    }
}

#[test]
fn mutated_files_give_sound_hints_or_none() {
    let seed = std::env::var("TIERIO_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    for original in [good_safetensors(), good_gguf(), INDEX.into()] {
        let mut accepted = 0;
        for _ in 0..30_000 {
            let mut bytes = original.clone();
            (0..random.u8(1..4)).for_each(|_| mutate(&mut bytes, &mut random));
            match tensors(&bytes, SIZE) {
                Ok(found) => {
                    accepted += 1;
                    assert!(found.iter().all(|it| !it.blocks.is_empty() && it.blocks.end <= 10));
                    assert!(found.is_sorted_by(|a, b| a.blocks.end <= b.blocks.start + 1));
                    let route = order::route([(0, &found[..])].into_iter());
                    assert!(found.iter().all(|it| route.find(0, it.blocks.start).is_some()));
                }
                Err(Unreadable::Needs(n)) => assert!(bytes.len() < n && n as u64 <= SIZE),
                Err(Unreadable::Invalid) => {}
            }
            for shard in index::shards(&bytes).into_iter().flatten() {
                accepted += 1;
                assert!(Path::new(&shard).is_relative() && !shard.split('/').any(|it| it == ".."));
            }
        }
        assert!(accepted > 300, "the mutations reach too little: {accepted}");
    }
}
