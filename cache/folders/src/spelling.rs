//! A key as a path, and back.
//!
//! A key that is text and can be a path is that path. Any other is `hex=` and its bytes in
//! hexadecimal, cut into directories that end in `+` where one name cannot hold it.

use std::borrow::Cow;

use tierio_types::entry::is_file_name;

const PREFIX: &str = "hex=";
const GOES_ON: &str = "+/";
const BYTES_PER_NAME: usize = 120;

fn is_text(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() && !"\t\n\r".contains(c))
}

fn spell(key: &[u8]) -> String {
    let name = |part: &[u8]| format!("{PREFIX}{}", hex::encode(part));
    key.chunks(BYTES_PER_NAME).map(name).collect::<Vec<_>>().join(GOES_ON)
}

fn unspell(path: &str) -> Option<Vec<u8>> {
    let parts = path.split(GOES_ON).map(|name| hex::decode(name.strip_prefix(PREFIX)?).ok());
    let key = parts.collect::<Option<Vec<_>>>()?.concat();
    (spell(&key) == path).then_some(key)
}

pub fn path_of(key: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(key) {
        Ok(text)
            if is_text(text) && text.split('/').all(is_file_name) && unspell(text).is_none() =>
        {
            text.into()
        }
        _ => spell(key).into(),
    }
}

/// Gives `None` for a path that is not text.
pub fn as_text(path: &std::path::Path) -> Option<&str> {
    path.to_str().filter(|text| is_text(text))
}

pub fn key_of(path: &str) -> Cow<'_, [u8]> {
    unspell(path).map_or(path.as_bytes().into(), Cow::Owned)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_keys_that_cannot_be_paths_are_spelt() {
        for plain in ["a/b.bin", "50%", "a%20b", "模型", "hex=", "hex=0", "hex=AB", "d/hex=00"] {
            assert_eq!(path_of(plain.as_bytes()), plain);
        }
        let spelt = [(&b"\0\xff"[..], "hex=00ff"), (b"a/", "hex=612f"), (b"..", "hex=2e2e")];
        spelt.into_iter().for_each(|(key, path)| assert_eq!(path_of(key), path));
        assert_eq!(path_of(b"hex=00"), "hex=6865783d3030");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_key_is_a_path_that_leads_back_to_it(
            key in prop_oneof![
                prop::collection::vec(any::<u8>(), 1..600),
                "(hex=|00|\\+|/|\\.|x{250}|é){1,6}".prop_map(String::into_bytes),
            ],
        ) {
            let path = path_of(&key);
            prop_assert!(is_text(&path) && path.split('/').all(is_file_name));
            prop_assert_eq!(&*key_of(&path), &key[..]);
        }
    }
}
