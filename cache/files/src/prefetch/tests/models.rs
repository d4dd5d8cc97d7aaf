//! Plans that know the tensors.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::prefetch::model::Tensor;
use crate::prefetch::model::order::{self, Rank};

const SLACK: usize = 9;
const TENSOR: usize = 20;
const LAYERS: usize = 24;

/// Two shards, dealt out and laid out in the order of the names as text.
struct Model(Vec<(String, usize, Range<usize>)>);

impl Model {
    fn new() -> Self {
        let mut names = in_model_order();
        names.sort();
        let half = names.len() / 2;
        let lay = |(n, name)| (name, n / half, n % half * TENSOR..(n % half + 1) * TENSOR);
        Self(names.into_iter().enumerate().map(lay).collect())
    }

    fn blind_plan(&self) -> PrefetchPlan {
        plan_of(&[self.0.len() / 2 * TENSOR; 2], SLACK)
    }

    fn plan(&self) -> PrefetchPlan {
        let header = |shard| {
            let own = self.0.iter().filter(|(_, place, _)| *place == shard);
            let tensor = |(name, _, blocks): &(String, _, Range<usize>)| Tensor {
                rank: Rank::of(name.as_bytes()),
                blocks: blocks.clone(),
            };
            (shard, own.map(tensor).collect::<Vec<_>>())
        };
        let (headers, mut plan) = ([0, 1].map(header), self.blind_plan());
        plan.add_headers(&headers, order::route(headers.iter().map(|(at, it)| (*at, &it[..]))));
        plan
    }

    fn leg(&self, name: &str) -> (usize, Range<usize>) {
        let (_, place, blocks) = self.0.iter().find(|tensor| tensor.0 == name).unwrap();
        (*place, blocks.clone())
    }

    fn blocks(&self, names: &[impl AsRef<str>]) -> Vec<At> {
        let legs = names.iter().map(|name| self.leg(name.as_ref()));
        legs.flat_map(|(place, blocks)| run(place, blocks)).collect()
    }

    /// As the kernel reads them for a mapping: from a little before each to well after it.
    fn mapped(&self, names: &[String]) -> Vec<At> {
        let end = self.0.len() / 2 * TENSOR;
        let legs = names.iter().map(|name| self.leg(name));
        let all =
            legs.flat_map(|(at, it)| run(at, it.start.saturating_sub(2)..end.min(it.end + 8)));
        let mut cached = std::collections::HashSet::new();
        all.filter(|&at| cached.insert(at)).collect()
    }
}

fn in_model_order() -> Vec<String> {
    let layer = |n| ["self_attn", "mlp"].map(|part| format!("model.layers.{n}.{part}.weight"));
    let layers = (0..LAYERS).flat_map(layer);
    ["model.embed.weight".into()]
        .into_iter()
        .chain(layers)
        .chain(["lm_head.weight".into()])
        .collect()
}

#[test]
fn one_touch_fetches_its_tensor_and_then_the_next_layer() {
    let model = Model::new();
    let mut plan = model.plan();
    let (place, blocks) = model.leg("model.layers.9.self_attn.weight");
    plan.touch(place, blocks.start + 5);
    let fetched = drain(&mut plan, WHOLE);
    let has = |name| model.blocks(&[name]).iter().filter(|at| fetched.contains(at)).count();
    assert_eq!(has("model.layers.9.self_attn.weight"), TENSOR - 1);
    assert_eq!(has("model.layers.9.mlp.weight"), TENSOR);
    assert_eq!(fetched.last(), model.blocks(&["model.layers.10.mlp.weight"]).first());
    assert_eq!(fetched.len(), 2 * TENSOR);
}

#[test]
fn mapping_the_headers_touches_no_tensor() {
    let mut plan = Model::new().plan();
    run(0, 0..SLACK)
        .chain(run(1, 0..SLACK))
        .for_each(|(place, block)| _ = plan.touch(place, block));
    assert_eq!(drain(&mut plan, WHOLE), []);
}

#[test]
fn a_stage_gets_its_layers_and_the_rest_only_when_they_have_come() {
    let (model, names) = (Model::new(), in_model_order());
    let (mut plan, stage) = (model.plan(), &names[1 + 2 * 18..]);
    let mut had = Vec::new();
    for (place, block) in model.blocks(stage) {
        plan.touch(place, block);
        had.extend(drain(&mut plan, BUSY));
    }
    let needed = model.blocks(stage);
    assert!(had.iter().all(|at| needed.contains(at)) && had.len() == needed.len() - 1);
    drain(&mut plan, WHOLE);
    assert_eq!(plan.uncovered_blocks, 0);
}

#[test]
fn a_reader_in_the_models_order_is_foreseen_through_the_kernels_noise() {
    let model = Model::new();
    let reads = model.mapped(&in_model_order());
    let (knowing, blind) =
        (misses(&mut model.plan(), reads.clone()), misses(&mut model.blind_plan(), reads));
    assert!(knowing * 2 < blind, "{knowing} against {blind}");
}

#[test]
fn a_reader_in_the_files_order_loses_nothing() {
    let model = Model::new();
    let size = model.0.len() / 2 * TENSOR;
    let reads = || run(0, 0..size).chain(run(1, 0..size));
    assert!(misses(&mut model.plan(), reads()) <= misses(&mut model.blind_plan(), reads()));
}

#[test]
fn a_reader_who_skips_once_and_reads_straight_on_gets_the_files_order_back() {
    let model = Model::new();
    let (mut plan, (place, turn)) = (model.plan(), model.leg("model.layers.20.mlp.weight"));
    let start = model.leg("model.layers.2.mlp.weight");
    assert_eq!(start.0, place);
    run(place, start.1.start..turn.end).for_each(|(place, block)| _ = plan.touch(place, block));
    let mut fetched = drain(&mut plan, PrefetchLimits { window_blocks: 300, ..WINDOW });
    fetched.retain(|&at| at >= (place, turn.end));
    assert!(fetched.is_sorted() && fetched.len() > 8 * TENSOR, "{fetched:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn whatever_readers_do_nothing_is_fetched_twice_or_without_bound(
        runs in prop::collection::vec((0..2usize, 0..460usize, 1..40usize), 0..12),
        whole: bool,
    ) {
        let mut plan = Model::new().plan();
        let mut seen = std::collections::HashSet::new();
        let touches = runs.iter().flat_map(|&(place, start, len)| run(place, start..start + len));
        for (count, (place, block)) in touches.enumerate() {
            plan.touch(place, block);
            seen.insert((place, block));
            for fetched in drain(&mut plan, PrefetchLimits { whole, ..WHOLE }) {
                prop_assert!(seen.insert(fetched));
            }
            prop_assert!(seen.len() <= (count + 1) * (17 + 2 * TENSOR));
            prop_assert_eq!(plan.uncovered_blocks, 1000 - seen.len());
        }
    }
}
