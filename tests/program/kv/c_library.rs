//! `libtierio.so` and its header, from a C program.

use super::*;

#[test]
fn a_c_program_uses_every_function() {
    let (world, kv) = served(&[]);
    succeed(&mut c_program(&world, "kv/c_library.c"));
    assert_eq!(kv.get(b"\0b").unwrap().unwrap(), b"second");
}
