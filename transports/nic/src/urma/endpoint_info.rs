//! The endpoint info of UB: liburma's descriptions of a jetty and of the memory that it offers.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use super::Mode;
use super::sys::*;
use crate::Fabric;
use crate::driver::endpoint_info::{EndpointInfo, MemorySpan};

/// A struct of integers that describes an object to other machines. On a bonding device a length
/// and that many bytes follow it.
pub trait ObjectDescription: Copy {
    fn has_trailer(&self) -> bool;
}

impl ObjectDescription for urma_rjetty_t {
    fn has_trailer(&self) -> bool {
        self.flag & RJETTY_HAS_USER_INFO != 0
    }
}

impl ObjectDescription for urma_seg_t {
    fn has_trailer(&self) -> bool {
        self.attr & SEG_HAS_USER_INFO != 0
    }
}

/// liburma's own description of an object, and the token that opens it.
#[derive(Clone, Serialize, Deserialize)]
pub struct UrmaDescriptor<T> {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    pub token: urma_token_t,
    #[serde(skip)]
    kind: PhantomData<T>,
}

impl<T: ObjectDescription> UrmaDescriptor<T> {
    /// # Safety
    /// `raw` has `len` initialised bytes.
    pub unsafe fn copy(raw: *const T, len: u32, token: urma_token_t) -> Self {
        // SAFETY: as the caller has promised.
        let bytes = unsafe { std::slice::from_raw_parts(raw.cast::<u8>(), len as usize) }.to_vec();
        Self { bytes, token, kind: PhantomData }
    }

    /// Returns the struct, or `None` unless there are exactly the bytes that liburma will read.
    fn fields(&self) -> Option<T> {
        let (fields, trailer) = self.bytes.split_at_checked(size_of::<T>())?;
        // SAFETY: there are enough bytes, and any make a `T`.
        let fields = unsafe { fields.as_ptr().cast::<T>().read_unaligned() };
        let is_whole = match trailer.split_first_chunk() {
            Some((&len, rest)) => {
                fields.has_trailer() && u32::from_le_bytes(len) as usize == rest.len()
            }
            None => !fields.has_trailer() && trailer.is_empty(),
        };
        is_whole.then_some(fields)
    }

    /// Copies the struct and its trailer into aligned memory that liburma may read and change.
    pub fn aligned(&self) -> Vec<T> {
        let first = self.fields().expect("it is checked as it is decoded");
        let mut copy = vec![first; self.bytes.len().div_ceil(size_of::<T>())];
        // SAFETY: there is room, and any bytes make a `T`.
        unsafe { copy.as_mut_ptr().cast::<u8>().copy_from(self.bytes.as_ptr(), self.bytes.len()) };
        copy
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct UrmaEndpointInfo {
    pub mode: Mode,
    pub jetty: UrmaDescriptor<urma_rjetty_t>,
    pub segment: UrmaDescriptor<urma_seg_t>,
}

impl UrmaEndpointInfo {
    pub fn span(&self) -> Option<MemorySpan> {
        let segment = self.segment.fields()?;
        Some(MemorySpan { address: u64::from_le_bytes(segment.va), bytes: segment.len })
    }
}

impl EndpointInfo for UrmaEndpointInfo {
    const FABRIC: Fabric = Fabric::Ub;
    const VERSION: u8 = 1;

    fn defect(&self) -> Option<&'static str> {
        // With a driver's extension, liburma would follow pointers that lie behind the struct.
        let is_plain = |jetty: urma_rjetty_t| {
            (jetty.r#type, jetty.trans_mode) == (URMA_JETTY, self.mode.trans_mode())
                && jetty.flag & RJETTY_HAS_DRV_EXT == 0
        };
        if !self.jetty.fields().is_some_and(is_plain) {
            Some("has an impossible jetty")
        } else if self.span().is_none_or(|span| span.wraps()) {
            Some("has an impossible segment")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use proptest::prelude::*;

    use super::*;

    fn descriptor<T>(words: &[(usize, u32)], trailer: &[u8]) -> UrmaDescriptor<T> {
        let mut bytes = vec![0; size_of::<T>()];
        for (offset, word) in words {
            bytes[*offset..][..4].copy_from_slice(&word.to_le_bytes());
        }
        UrmaDescriptor { bytes: [&bytes, trailer].concat(), token: 7, kind: PhantomData }
    }

    fn info(jetty_flag: u32, trailer: &[u8]) -> UrmaEndpointInfo {
        let jetty = [
            (offset_of!(urma_rjetty_t, trans_mode), URMA_TM_RC),
            (offset_of!(urma_rjetty_t, r#type), URMA_JETTY),
            (offset_of!(urma_rjetty_t, flag), jetty_flag),
        ];
        let segment = descriptor(&[(offset_of!(urma_seg_t, len), 4096)], &[]);
        UrmaEndpointInfo { mode: Mode::Rc, jetty: descriptor(&jetty, trailer), segment }
    }

    #[test]
    fn a_trailer_must_be_announced_and_as_long_as_it_says() {
        let trailer = [3, 0, 0, 0, 1, 2, 3];
        let bonded =
            UrmaEndpointInfo::decode(&info(RJETTY_HAS_USER_INFO, &trailer).encode()).unwrap();
        assert_eq!(bonded.jetty.aligned()[1].eid.raw[..trailer.len()], trailer);
        for flawed in [
            info(0, &trailer),
            info(RJETTY_HAS_USER_INFO, &[]),
            info(RJETTY_HAS_USER_INFO, &trailer[..6]),
            info(RJETTY_HAS_DRV_EXT, &[]),
            UrmaEndpointInfo { mode: Mode::Rm, ..info(0, &[]) },
        ] {
            let error = UrmaEndpointInfo::decode(&flawed.encode()).err().unwrap();
            assert_eq!(error.to_string(), "the peer's UB endpoint info has an impossible jetty");
        }
    }

    proptest! {
        #[test]
        fn damaged_endpoint_info_is_refused_or_usable(place: prop::sample::Index, byte: u8) {
            let mut bytes = info(RJETTY_HAS_USER_INFO, &[1, 0, 0, 0, 9]).encode();
            *place.get_mut(&mut bytes) = byte;
            if let Ok(info) = UrmaEndpointInfo::decode(&bytes) {
                prop_assert_eq!(info.jetty.aligned()[0].flag & RJETTY_HAS_DRV_EXT, 0);
                prop_assert_eq!(info.segment.aligned().len(), 1);
                prop_assert!(!info.span().unwrap().wraps());
            }
        }
    }
}
