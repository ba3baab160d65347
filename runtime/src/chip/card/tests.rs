use rustix::fs::OFlags;
use vttc_isa::ethernet;

use super::fake::{ALLOCATED_AT, Fake, Machine, PINNED_AT};
use super::system::{DeviceFile, System};
use super::{list, open, open_together, ports};
use crate::chip::{BankPorts, Chip, ChipError, HOST_MEMORY_BYTES, Sensors, Tile};

const CORE: Tile = Tile { x: 1, y: 2 };
const SOFT_RESET: u64 = 0xFFB1_21B0;
const BANK_END: u64 = 4_278_190_080;

fn p150() -> Fake {
    Fake::new(0xFFF, 0xFF)
}

fn read(chip: &mut dyn Chip, tile: Tile, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    chip.read(tile, address, &mut bytes).unwrap();
    bytes
}

#[track_caller]
fn assert_says<T>(result: Result<T, ChipError>, parts: &[&str]) {
    let message = result.err().expect("it is refused").to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// Opening a p150 that has been spoilt gives this message, and leaves the device closed and untouched.
#[track_caller]
fn assert_refused(spoil: impl FnOnce(&mut Machine), parts: &[&str]) {
    let fake = p150();
    spoil(&mut fake.machine());
    assert_says(open(&fake, 0), parts);
    let machine = fake.machine();
    assert_eq!((machine.open_files, machine.memory.len()), (0, 0));
}

fn held_cores(fake: &Fake) -> usize {
    fake.machine().memory.iter().filter(|&(place, &word)| place.1 == SOFT_RESET && word == 0x4_7800).count()
}

#[test]
fn each_harvesting_pattern_gives_its_working_tiles_and_no_others() {
    // The masks of columns and banks; then the cores, the last column's x, and the banks.
    for (column_mask, bank_mask, cores, last_x, banks) in [
        (0x0FFF, 0xFF, 120, 14, 8),
        (0x3BF7, 0xFF, 120, 14, 8),
        (0x3FFF, 0xFF, 140, 16, 8),
        (0x3FFC, 0xFE, 120, 14, 7),
        (0x1F7F, 0xDF, 120, 14, 7),
    ] {
        let fake = Fake::new(column_mask, bank_mask);
        let mut chip = open(&fake, 0).unwrap();
        let topology = chip.topology().clone();
        assert_eq!((topology.cores(), topology.columns.last(), topology.banks.len()), (cores, Some(&last_x), banks));
        assert_eq!(held_cores(&fake), cores);
        for tile in (0..64).flat_map(|x| (0..64).map(move |y| Tile { x, y })) {
            if chip.write(tile, 0, &[1; 4]).is_err() {
                assert_says(chip.read(tile, 0, &mut [0; 4]), &["neither a working core"]);
                assert_says(chip.write_on_exit(tile, 0, 1), &["neither a working core"]);
            }
        }
        assert_eq!(fake.machine().memory.keys().filter(|place| place.1 == 0).count(), cores + banks);
    }
}

/// The p150's ports are those of tt-metal's `blackhole_140_arch.yaml`, before and after firmware moved its own.
#[test]
fn the_middle_banks_come_first_and_noc_0_takes_the_firmwares_port() {
    let middle = [(18, 14), (18, 17), (18, 20), (18, 23)];
    for (mask, ports, expected) in [
        (0xFF, None, [&middle[..], &[(17, 14), (17, 15), (17, 18), (17, 21)]].concat()),
        (0xFF, Some(0x1110), [&middle[..], &[(17, 12), (17, 16), (17, 19), (17, 22)]].concat()),
        // Without its bank 1, a p100 has the columns swapped and that bank's neighbour last.
        (0xFD, Some(0xF2), vec![(17, 14), (17, 23), (17, 17), (17, 20), (18, 14), (18, 15), (18, 18)]),
        // Without its bank 4, the left column lends one.
        (0xEF, Some(0xF_0002), vec![(18, 14), (17, 18), (18, 17), (18, 20), (17, 23), (17, 12), (17, 15)]),
    ] {
        let fake = Fake::new(0xFFF, mask);
        fake.machine().tags.extend(ports.map(|ports| (72, ports)));
        let banks = open(&fake, 0).unwrap().topology().banks.clone();
        assert_eq!(banks.iter().map(|bank| (bank.noc0.x, bank.noc0.y)).collect::<Vec<_>>(), expected, "{mask:#x}");
        for BankPorts { noc0, noc1 } in banks {
            assert!(noc0 != noc1 && (noc0.x, noc0.y / 3) == (noc1.x, noc1.y / 3), "{noc0:?} and {noc1:?}");
        }
    }
}

#[test]
fn only_ttsims_chip_id_is_taken_for_no_silicon() {
    for (id, is_silicon) in [(None, true), (Some([0, 0]), true), (Some([0x9E37, 1]), true), (Some([0, 1]), false)] {
        let fake = p150();
        fake.machine().tags.extend(id.into_iter().flat_map(|[high, low]| [(61, high), (62, low)]));
        let chip = open(&fake, 0).unwrap();
        assert_eq!((chip.is_card(), chip.is_silicon()), (true, is_silicon));
    }
}

#[test]
fn dram_is_the_same_through_eight_large_windows_or_three_or_none() {
    for large_windows in [8, 3, 0] {
        let fake = p150();
        fake.machine().large_windows = large_windows;
        let mut chip = open(&fake, 0).unwrap();
        let banks = chip.topology().banks.clone();
        let text = |bank: usize| format!("bank {bank} lies across two windows.").into_bytes();
        let places = || (0..8).flat_map(|bank| [(bank, (6 << 20) - 13), (bank, BANK_END - 31)]);
        for (bank, address) in places() {
            chip.write(banks[bank].noc0, address, &text(bank)).unwrap();
        }
        for (bank, address) in places() {
            assert_eq!(read(chip.as_mut(), banks[bank].noc0, address, 31), text(bank));
        }
        let machine = fake.machine();
        assert_eq!(machine.memory[&(banks[7].noc0, 6 << 20)].to_le_bytes(), *b"cros");
        assert_eq!(machine.large_stores > 0, large_windows > 0);
    }
}

#[test]
fn a_write_of_any_alignment_changes_only_its_own_bytes() {
    let mut chip = open(&p150(), 0).unwrap();
    for (start, length) in (0..5).flat_map(|start| (0..11).map(move |length| (start, length))) {
        let mut expected = [0xEE; 16];
        chip.write(CORE, 0, &expected).unwrap();
        let bytes = &b"0123456789"[..length];
        chip.write(CORE, start as u64, bytes).unwrap();
        expected[start..start + length].copy_from_slice(bytes);
        assert_eq!(read(chip.as_mut(), CORE, 0, 16), expected);
        assert_eq!(read(chip.as_mut(), CORE, start as u64, length), bytes);
    }
}

#[test]
fn a_write_has_arrived_when_its_call_returns_and_a_window_is_aimed_once() {
    let fake = p150();
    let mut chip = open(&fake, 0).unwrap();
    let bank = chip.topology().banks[0].noc0;
    let aims = fake.machine().aims;
    for word in 1..4_u32 {
        for (tile, address) in
            [(CORE, 64), (bank, 64), (CORE, SOFT_RESET), (CORE, vttc_isa::tile::NCRISC_ENTRY_ON.into())]
        {
            chip.write(tile, address, &word.to_le_bytes()).unwrap();
            assert_eq!(fake.machine().memory.get(&(tile, address)), Some(&word));
        }
    }
    assert_eq!(fake.machine().aims, aims + 3);
}

#[test]
fn accesses_that_could_hang_a_card_are_refused() {
    let mut chip = open(&p150(), 0).unwrap();
    let bank = chip.topology().banks[0];
    for (tile, address, why) in [
        (CORE, 0x17_FFFE, "neither L1 nor a register"),
        (CORE, 0xFFB0_0000, "neither L1 nor a register"),
        (CORE, 0xFFB1_4000, "neither L1 nor a register"),
        (CORE, u64::MAX, "neither L1 nor a register"),
        (CORE, SOFT_RESET + 2, "whole aligned words"),
        (bank.noc0, BANK_END - 3, "4080 MiB"),
        (bank.noc1, 0, "NoC 0 port"),
    ] {
        assert_says(chip.write(tile, address, &[0; 4]), &[why]);
    }
    assert_says(chip.write_host(HOST_MEMORY_BYTES - 3, &[0; 4]), &["host memory"]);
    assert_says(chip.read_host(usize::MAX, &mut [0; 4]), &["host memory"]);
}

#[test]
fn host_memory_is_allocated_or_else_pinned_and_starts_clear() {
    for (fragmented, iommu, address) in [(false, false, ALLOCATED_AT), (true, true, PINNED_AT)] {
        let fake = p150();
        fake.machine().fragmented = fragmented;
        fake.machine().iommu = iommu;
        fake.machine().memory.insert((Tile::PCIE, 8), u32::MAX);
        let mut chip = open(&fake, 0).unwrap();
        assert_eq!(chip.host_address(), address);
        chip.write_host(9, &[7, 8]).unwrap();
        let mut bytes = [0; 4];
        chip.read_host(8, &mut bytes).unwrap();
        assert_eq!((bytes, fake.machine().memory[&(Tile::PCIE, 8)]), ([0, 7, 8, 0], 0x08_0700));
    }
}

#[test]
fn a_card_is_parked_unless_it_is_busy() {
    let fake = p150();
    let mut chip = open(&fake, 0).unwrap();
    let mut clocks = 0;
    for (busy, power, clock_mhz) in [(None, 0b1110, 800), (Some(true), 0b1111, 1350), (Some(false), 0b1110, 800)] {
        busy.into_iter().for_each(|busy| chip.set_busy(busy).unwrap());
        assert_eq!(fake.machine().power, power);
        assert_eq!(chip.sensors().unwrap(), Some(Sensors { celsius: 47.5, clock_mhz }));
        let before = std::mem::replace(&mut clocks, chip.advance().unwrap());
        assert!(clocks > before);
    }
}

#[test]
fn a_clock_that_stays_idle_or_swings_is_an_error() {
    std::thread::scope(|scope| {
        for clocks in [vec![800], vec![1350, 1100]] {
            scope.spawn(|| {
                let fake = p150();
                fake.machine().clocks = clocks;
                assert_says(open(&fake, 0).unwrap().set_busy(true), &["clock did not settle", "cooling"]);
            });
        }
    });
}

#[test]
fn closing_stops_the_cores_and_the_driver_makes_the_last_write() {
    let fake = p150();
    let mut chip = open(&fake, 0).unwrap();
    chip.write(CORE, SOFT_RESET, &[0; 4]).unwrap();
    chip.write_on_exit(CORE, 0x40, 0xDEAD).unwrap();
    assert_eq!(held_cores(&fake), 119);
    assert_eq!(fake.machine().memory.get(&(CORE, 0x40)), None);
    drop(chip);
    assert_eq!((held_cores(&fake), fake.machine().memory[&(CORE, 0x40)]), (120, 0xDEAD));
    assert_eq!(fake.machine().open_files, 0);
}

#[test]
fn opening_stops_the_cores_that_a_killed_process_left_running() {
    let (fake, last) = (p150(), Tile { x: 14, y: 11 });
    let registers = [SOFT_RESET, 0xFFB1_2234, 0xFFB1_223C];
    fake.machine().memory.extend(registers.map(|register| ((last, register), 1)));
    let _chip = open(&fake, 0).unwrap();
    let machine = fake.machine();
    assert_eq!(registers.map(|register| machine.memory[&(last, register)]), [0x4_7800, 0, 0]);
}

#[test]
fn each_fault_of_the_machine_has_its_own_message() {
    assert_refused(|it| it.devices.clear(), &["tt:0: ", "driver is not loaded", "modprobe tenstorrent"]);
    assert_refused(|it| it.devices = vec![1, 3], &["no such card", "tt:1, tt:3"]);
    assert_refused(|it| it.forbidden = true, &["no permission", "udev"]);
    assert_refused(|it| it.device_id = 0x401E, &["a Wormhole card", "p100 or p150"]);
    assert_refused(|it| it.device_id = 0xFACA, &["not a Blackhole card", "1e52:faca"]);
    assert_refused(|it| it.driver_version = [2, 9, 99], &["driver 2.9.99 is too old", "2.10.0"]);
    assert_refused(|it| (it.api_version, it.driver_version) = (1, [0; 3]), &["unknown version is too old"]);
    assert_refused(|it| it.api_version = 3, &["interface 3", "Update vttc"]);
    assert_refused(|it| it.ignores_exclusive = true, &["ignores an exclusive open", "2.10.0"]);
    assert_refused(|it| it.fragmented = true, &["no IOMMU", "BIOS"]);
    assert_refused(|it| it.was_reset = true, &["reset or removed"]);
}

#[test]
fn each_fault_of_the_card_has_its_own_message() {
    assert_refused(|it| it.reads_ones = true, &["reads all ones", "tt-smi -r"]);
    assert_refused(|it| it.table_pointer = 0, &["no readable telemetry"]);
    assert_refused(|it| it.refuses_power = true, &["did not accept a power setting", "tt-flash"]);
    for missing in [34, 36] {
        assert_refused(|it| it.tags.retain(|(tag, _)| *tag != missing), &["tags 34 and 36", "tt-flash"]);
    }
    assert_refused(|it| it.tags = vec![(34, 0xFFF), (36, 0xFF), (40, 0)], &["translation"]);
    assert_refused(|it| it.tags = vec![(34, 0xFFF), (36, 0x3F)], &["6 DRAM banks"]);
    assert_refused(|it| it.tags.push((72, 0x30)), &["DRAM ports that do not exist (0x30)"]);
    assert_refused(|it| it.tags = vec![(34, 0), (36, 0xFF)], &["0 columns"]);
}

#[test]
fn a_card_has_one_user() {
    let fake = p150();
    let monitor = System::open(&fake, 0, rustix::fs::OFlags::RDWR).unwrap();
    assert_says(open(&fake, 0), &["busy", "/proc/driver/tenstorrent/0/pids"]);
    drop(monitor);
    let _chip = open(&fake, 0).unwrap();
    assert_says(list(&fake).remove(0).1, &["busy"]);
}

#[test]
fn a_card_that_is_lost_during_a_run_says_so() {
    let fake = p150();
    let mut chip = open(&fake, 0).unwrap();
    chip.write(CORE, 0, &[0xFF; 4]).unwrap();
    assert_eq!(read(chip.as_mut(), CORE, 0, 4), [0xFF; 4]);
    fake.machine().reads_ones = true;
    assert_says(chip.read(CORE, 0, &mut [0; 4]), &["reads all ones"]);
    assert_says(chip.write(CORE, 0, &[0; 4]), &["reads all ones"]);
    assert_says(chip.advance(), &["reads all ones"]);
}

#[test]
fn listing_describes_a_card_without_waking_it() {
    let fake = Fake::new(0x3BF7, 0xFB);
    let _monitor = System::open(&fake, 0, rustix::fs::OFlags::APPEND).unwrap();
    let [(0, Ok(info))] = &list(&fake)[..] else { panic!("there is one card") };
    assert_eq!((info.topology.cores(), info.topology.banks.len()), (120, 7));
    assert_eq!((&*info.pci_address, &*info.driver_version), ("0000:c1:01.2", "2.10.0"));
    assert_eq!(info.firmware_version.as_deref(), Some("19.2.1.0"));
    assert_eq!(info.sensors, Some(Sensors { celsius: 47.5, clock_mhz: 800 }));
    assert_eq!(fake.machine().power, 0);
}

/// Each is a card of its own.
struct Cards(Vec<Fake>);

impl System for Cards {
    fn devices(&self) -> Vec<usize> {
        (0..self.0.len()).collect()
    }

    fn open(&self, index: usize, flags: OFlags) -> rustix::io::Result<Box<dyn DeviceFile>> {
        self.0[index].open(0, flags)
    }
}

#[test]
fn a_busy_card_is_named_and_the_others_stay_untouched() {
    let cards = Cards(vec![p150(), p150()]);
    let _other_program = open(&cards, 1).unwrap();
    assert_says(open_together(&cards, &[0, 1]), &["tt:1: the card is busy"]);
    let first = cards.0[0].machine();
    assert_eq!((first.open_files, first.memory.len()), (0, 0));
}

#[test]
fn each_card_pins_the_memory_that_they_share_or_says_why_it_cannot() {
    let cards = Cards(vec![p150(), p150()]);
    cards.0[0].machine().iommu = true;
    let mut chips = open_together(&cards, &[0, 1]).unwrap();
    assert_eq!(chips[0].shared_memory().unwrap(), PINNED_AT);
    assert_says(chips[1].shared_memory(), &["tt:1: ", "no IOMMU", "huge page"]);
}

#[test]
fn only_a_card_with_ethernet_is_asked_for_its_ports_and_its_firmware_is_spared() {
    assert_eq!(ports(&p150(), 0).unwrap(), []);
    let (fake, tile) = (p150(), Tile { x: 24, y: ethernet::ROW });
    fake.machine().tags.push((35, 0x3EDF));
    let published = [(ethernet::PORT_STATE, ethernet::port::UP), (ethernet::LINK_IS_UP, 1), (ethernet::FAR_END + 8, 7)];
    fake.machine().memory.extend(published.map(|(address, word)| ((tile, address.into()), word)));
    let up: Vec<_> =
        ports(&fake, 0).unwrap().into_iter().filter_map(|port| Some((port.tile, port.ends?[1].board))).collect();
    assert_eq!(up, [(tile, 7)]);
    for (register, word) in [(SOFT_RESET, 0x4_7000), (0xFFB9_2000, 1), (0xFFB9_6000, 2)] {
        assert!(ports(&fake, 0).unwrap()[4].is_taken);
        fake.machine().memory.insert((tile, register), word);
    }
    assert!(!crate::chip::ports(&mut *open(&fake, 0).unwrap()).unwrap()[4].is_taken);

    let mut chip = open(&fake, 0).unwrap();
    chip.write(tile, ethernet::FREE.start.into(), &[0; 16]).unwrap();
    for address in [0x6000, ethernet::FREE.end.into(), SOFT_RESET, 0xFFB9_2000] {
        assert_says(chip.write(tile, address, &[0; 4]), &["its firmware has that"]);
    }
}
