//! The caller's memory, which values and files' bytes are taken from and put into.

use std::io::{IoSlice, IoSliceMut};

/// The bytes of one value, in any number of parts.
pub trait Source {
    /// The parts in order. They must be the same on every call.
    fn parts(&self) -> impl Iterator<Item = &[u8]>;
}

impl Source for [u8] {
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self)
    }
}

impl Source for [IoSlice<'_>] {
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.iter().map(|part| &**part)
    }
}

impl<T> Source for Vec<T>
where
    [T]: Source,
{
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.as_slice().parts()
    }
}

impl<T, const N: usize> Source for [T; N]
where
    [T]: Source,
{
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.as_slice().parts()
    }
}

impl<T: Source + ?Sized> Source for &T {
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        (**self).parts()
    }
}

/// Room for one value, in any number of parts.
pub trait Sink {
    /// The parts in order. They must be the same on every call.
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]>;
}

impl Sink for [u8] {
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        std::iter::once(self)
    }
}

impl Sink for [IoSliceMut<'_>] {
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.iter_mut().map(|part| &mut **part)
    }
}

impl<T> Sink for Vec<T>
where
    [T]: Sink,
{
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.as_mut_slice().parts_mut()
    }
}

impl<T, const N: usize> Sink for [T; N]
where
    [T]: Sink,
{
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.as_mut_slice().parts_mut()
    }
}

impl<T: Sink + ?Sized> Sink for &mut T {
    fn parts_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        (**self).parts_mut()
    }
}

pub fn capacity(sink: &mut (impl Sink + ?Sized)) -> usize {
    sink.parts_mut().map(|part| part.len()).sum()
}
