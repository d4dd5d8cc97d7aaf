use std::collections::BTreeMap;

use serde::Deserialize;

use super::*;

#[derive(Serialize, Deserialize)]
struct Note(Vec<u8>);

impl Stashed for Note {
    const KIND: [u8; 8] = *b"testnote";
}

fn successor_of(stash: &Stash) -> Stash {
    Stash::open(stash.memfd().try_clone_to_owned().unwrap()).unwrap()
}

#[test]
fn each_successor_finds_exactly_what_was_set() {
    let (mut rng, mut stash) = (fastrand::Rng::with_seed(1), Stash::new().unwrap().scope(7));
    let (mut entries, mut truth) = (Vec::<StashEntry>::new(), BTreeMap::new());
    let mut last_id = 0;
    for _ in 0..20 {
        for _ in 0..300 {
            let longest = *rng.choice(&[0, 70, 70, 500, 500, 5000, 400_000]).unwrap();
            let (note, word) = (Note(vec![rng.u8(..); rng.usize(..=longest)]), rng.u64(..));
            let place = rng.usize(..entries.len() + 1);
            match rng.u8(..4) {
                _ if place == entries.len() => {}
                0 => {
                    truth.remove(&entries.swap_remove(place).id());
                    continue;
                }
                1 => {}
                _ => {
                    entries[place].set_word(1, word);
                    entries[place].set(&note);
                    truth.insert(entries[place].id(), (note.0, word));
                    continue;
                }
            }
            let entry = stash.add_with(&note, [0, word]);
            assert!(entry.id() > std::mem::replace(&mut last_id, entry.id()));
            truth.insert(entry.id(), (note.0, word));
            entries.push(entry);
        }
        std::mem::forget(entries);
        stash = successor_of(&stash).scope(7);
        assert!(stash.scope(8).take::<Note>().is_empty());
        assert_eq!(stash.peek::<Note>().len(), truth.len());
        let taken = stash.take::<Note>();
        let found = taken.iter().map(|(entry, note)| (entry.id(), (note.0.clone(), entry.word(1))));
        assert!(found.eq(truth.clone()));
        entries = taken.into_iter().map(|(entry, _)| entry).collect();
    }
}

#[test]
fn what_nobody_takes_is_gone_and_its_room_is_used_again() {
    let mut stash = Stash::new().unwrap();
    let fill = |stash: &Stash| {
        (0..5000).for_each(|_| std::mem::forget(stash.add(&Note(vec![1; 100]))));
        stash.shared.memfd.metadata().unwrap().len()
    };
    let bytes = fill(&stash);
    stash = successor_of(&stash);
    stash.discard_untaken();
    assert!(successor_of(&stash).peek::<Note>().is_empty());
    assert_eq!(fill(&stash), bytes);
}
