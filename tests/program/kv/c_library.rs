//! `libtierio.so` and its header, from a C program.

use std::process::Command;

use super::*;

#[test]
fn a_c_program_uses_every_function() {
    let (world, kv) = served(&[]);
    let libraries = world.program.parent().unwrap();
    let source = repository().join("tests/program/kv/c_library.c");
    succeed(
        Command::new("cc")
            .args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"])
            .arg("-I")
            .args([repository().join("sdk/c/include"), source])
            .arg("-L")
            .arg(libraries)
            .args(["-ltierio", "-o"])
            .arg(world.root.join("client")),
    );
    succeed(world.command(world.root.join("client")).env("LD_LIBRARY_PATH", libraries));
    assert_eq!(kv.get(b"\0b").unwrap().unwrap(), b"second");
}
