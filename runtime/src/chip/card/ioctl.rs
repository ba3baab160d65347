//! The requests of tt-kmd's `ioctl.h` that vttc makes. Each struct is the header's, with its `in` and `out` flattened.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) trait Request: FromBytes + IntoBytes + Immutable {
    /// The driver's numbers encode neither a size nor a direction.
    const NUMBER: u32;
    const NAME: &str;
}

macro_rules! requests {
    ($($name:literal = $index:literal, $request:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $request {
            $(pub(super) $field: $type),*
        }

        impl Request for $request {
            const NUMBER: u32 = 0xFA00 | $index;
            const NAME: &str = $name;
        }
    )*};
}

requests! {
    "GET_DEVICE_INFO" = 0, GetDeviceInfo {
        output_size: u32,
        filled_size: u32, vendor_id: u16, device_id: u16, subsystem_vendor_id: u16, subsystem_id: u16,
        bus_dev_fn: u16, max_dma_buf_size_log2: u16, pci_domain: u16, reserved: u16,
    }
    "ALLOCATE_DMA_BUF" = 3, AllocateDmaBuf {
        requested_size: u32, buf_index: u8, flags: u8, reserved0: [u8; 2], reserved1: [u64; 2],
        physical_address: u64, mapping_offset: u64, size: u32, reserved2: u32, noc_address: u64, reserved3: u64,
    }
    "GET_DRIVER_INFO" = 5, GetDriverInfo {
        output_size: u32,
        filled_size: u32, api_version: u32, version: [u8; 3], reserved: u8,
    }
    "PIN_PAGES" = 7, PinPages {
        output_size: u32, flags: u32, virtual_address: u64, size: u64,
        physical_address: u64, noc_address: u64,
    }
    "ALLOCATE_TLB" = 11, AllocateTlb {
        size: u64, reserved0: u64,
        id: u32, reserved1: u32, mmap_offset_uc: u64, mmap_offset_wc: u64, reserved2: u64,
    }
    "CONFIGURE_TLB" = 13, ConfigureTlb {
        id: u32, reserved0: u32, addr: u64, x_end: u16, y_end: u16, x_start: u16, y_start: u16,
        noc: u8, mcast: u8, ordering: u8, linked: u8, static_vc: u8, reserved1: [u8; 3], reserved2: [u32; 2],
        reserved3: u64,
    }
    "SET_NOC_CLEANUP" = 14, SetNocCleanup {
        argsz: u32, flags: u32, enabled: u8, x: u8, y: u8, noc: u8, reserved: u32, addr: u64, data: u64,
    }
    "SET_POWER_STATE" = 15, SetPowerState {
        argsz: u32, flags: u32, reserved: u8, validity: u8, power_flags: u16, power_settings: [u16; 14],
    }
}

/// The bytes of a request from the offset of its `out` part on.
pub(super) const fn size_from<R>(offset: usize) -> u32 {
    (size_of::<R>() - offset) as u32
}

pub(super) const DMA_BUF_NOC_DMA: u8 = 2;
pub(super) const PIN_NOC_DMA: u32 = 2;
pub(super) const PIN_NOC_TOP_DOWN: u32 = 4;

pub(super) const POWER_TOP_CLOCK: u16 = 1;
pub(super) const POWER_DRAM_PHY: u16 = 2;
pub(super) const POWER_TENSIX: u16 = 4;
pub(super) const POWER_L2CPU: u16 = 8;
/// Says that those four flags are meant, and none of the settings.
pub(super) const POWER_VALIDITY: u8 = 4;

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    macro_rules! assert_layout {
        ($request:ident = $number:literal, $size:literal bytes: $($field:ident $offset:literal),*) => {
            assert_eq!(($request::NUMBER, size_of::<$request>()), ($number, $size), stringify!($request));
            $(assert_eq!(offset_of!($request, $field), $offset, stringify!($request.$field));)*
        };
    }

    /// The numbers were printed by a C program that includes tt-kmd's `ioctl.h` (commit 4af7192) and applies `sizeof`
    /// and `offsetof`, built with GCC for x86-64. PIN_PAGES is taken with `tenstorrent_pin_pages_out_extended`.
    #[test]
    fn requests_match_the_drivers_header() {
        assert_layout!(GetDeviceInfo = 0xFA00, 24 bytes: output_size 0, filled_size 4, vendor_id 8, device_id 10,
            subsystem_vendor_id 12, subsystem_id 14, bus_dev_fn 16, max_dma_buf_size_log2 18, pci_domain 20);
        assert_layout!(AllocateDmaBuf = 0xFA03, 64 bytes: requested_size 0, buf_index 4, flags 5, physical_address 24,
            mapping_offset 32, size 40, noc_address 48);
        assert_layout!(GetDriverInfo = 0xFA05, 16 bytes: output_size 0, filled_size 4, api_version 8, version 12);
        assert_layout!(PinPages = 0xFA07, 40 bytes: output_size 0, flags 4, virtual_address 8, size 16,
            physical_address 24, noc_address 32);
        assert_layout!(AllocateTlb = 0xFA0B, 48 bytes: size 0, id 16, mmap_offset_uc 24, mmap_offset_wc 32);
        assert_layout!(ConfigureTlb = 0xFA0D, 48 bytes: id 0, addr 8, x_end 16, y_end 18, x_start 20, y_start 22,
            noc 24, mcast 25, ordering 26, linked 27, static_vc 28);
        assert_layout!(SetNocCleanup = 0xFA0E, 32 bytes: argsz 0, flags 4, enabled 8, x 9, y 10, noc 11, addr 16,
            data 24);
        assert_layout!(SetPowerState = 0xFA0F, 40 bytes: argsz 0, flags 4, validity 9, power_flags 10,
            power_settings 12);
        assert_eq!((DMA_BUF_NOC_DMA, PIN_NOC_DMA, PIN_NOC_TOP_DOWN, POWER_VALIDITY), (2, 2, 4, 4));
        assert_eq!([POWER_TOP_CLOCK, POWER_DRAM_PHY, POWER_TENSIX, POWER_L2CPU], [1, 2, 4, 8]);
    }
}
