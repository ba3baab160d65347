//! The simulator as a `Chip`. These tests need ttsim, and say so when it is missing.

use vttc_runtime::chip::{Chip, ChipError, HOST_MEMORY_BYTES, Tile, Topology, open_simulator, simulator_path};

const CORE: Tile = Tile { x: 14, y: 11 };
const SOFT_RESET: u64 = 0xFFB1_21B0;
const ONLY_BRISC_RUNS: u32 = 0x4_7000;
const MESSAGE: u32 = 0x1000;

fn simulator(banks: usize) -> Option<Box<dyn Chip>> {
    if simulator_path().is_none() {
        let advice = open_simulator(banks).err().expect("there is no simulator to open").to_string();
        assert!(advice.contains("libttsim_bh.so"), "{advice}");
        vttc_testkit::not_run_on("ttsim");
        return None;
    }
    Some(open_simulator(banks).unwrap())
}

/// RV32 code that sends 16 bytes from `MESSAGE` to an address of the PCIe tile.
fn send_to_host(address: u64) -> Vec<u32> {
    let load = |register: u32, value: u32| {
        let upper = value.wrapping_add(0x800) & !0xFFF;
        [upper | register << 7 | 0x37, value << 20 | register << 15 | register << 7 | 0x13]
    };
    let source = [(0x00, MESSAGE), (0x04, 0), (0x08, CORE.bits())];
    let target = [(0x0C, address as u32), (0x10, (address >> 32) as u32), (0x14, Tile::PCIE.bits())];
    let mut code = load(5, 0xFFB2_0000).to_vec();
    for (offset, value) in source.into_iter().chain(target).chain([(0x1C, 0x2092), (0x20, 16), (0x40, 1)]) {
        code.extend(load(6, value));
        code.push(offset >> 5 << 25 | 6 << 20 | 5 << 15 | 2 << 12 | (offset & 31) << 7 | 0x23);
    }
    code
}

/// Runs code on one core for a moment.
fn run(chip: &mut dyn Chip, code: &[u32], message: &[u8; 16]) -> Result<u64, ChipError> {
    const SPIN: u32 = 0x6F;
    let image: Vec<u8> = code.iter().chain(&[SPIN]).flat_map(|word| word.to_le_bytes()).collect();
    chip.write(CORE, 0, &image)?;
    chip.write(CORE, MESSAGE.into(), message)?;
    chip.write(CORE, SOFT_RESET, &ONLY_BRISC_RUNS.to_le_bytes())?;
    chip.advance()
}

fn host_bytes(chip: &mut dyn Chip, offset: usize) -> [u8; 16] {
    let mut bytes = [0; 16];
    chip.read_host(offset, &mut bytes).unwrap();
    bytes
}

#[test]
fn every_bank_and_core_keeps_its_own_bytes() {
    let Some(mut chip) = simulator(7) else { return };
    let topology = chip.topology().clone();
    assert_eq!(topology, Topology::new(12, 7));
    let banks = topology.banks.iter().map(|ports| (ports.noc0, (4080 << 20) - 600_001, 600_001));
    let cores = topology.columns.iter().flat_map(|&x| (2..12).map(move |y| (Tile { x, y }, 0x17_FF01, 255)));
    let places: Vec<(Tile, u64, u32)> = banks.chain(cores).collect();
    let pattern = |tile: Tile, length| (0..length).map(|at: u32| ((at + tile.bits()) % 1021) as u8).collect::<Vec<_>>();
    for &(tile, address, length) in &places {
        chip.write(tile, address, &pattern(tile, length)).unwrap();
    }
    for &(tile, address, length) in &places {
        let mut bytes = vec![0; length as usize];
        chip.read(tile, address, &mut bytes).unwrap();
        assert!(bytes == pattern(tile, length), "{tile:?}");
    }
    assert_eq!(chip.sensors().unwrap().map(|sensors| sensors.clock_mhz), Some(1000));
}

#[test]
fn simulators_run_side_by_side_and_outlive_the_threads_that_opened_them() {
    let openers: Vec<_> = (0..4).map(|_| std::thread::spawn(|| simulator(8))).collect();
    let mut chips: Vec<_> = openers.into_iter().filter_map(|opener| opener.join().unwrap()).collect();
    let last = HOST_MEMORY_BYTES - 16;
    for (chip, mark) in chips.iter_mut().zip(1..) {
        let code = send_to_host(chip.host_address() + last as u64);
        let clocks = run(chip.as_mut(), &code, &[mark; 16]).unwrap();
        assert!(chip.advance().unwrap() > clocks);
    }
    for (chip, mark) in chips.iter_mut().zip(1..) {
        assert_eq!(host_bytes(chip.as_mut(), last), [mark; 16]);
    }
}

#[test]
fn a_fault_brings_the_simulators_message_and_leaves_host_memory_readable() {
    const EBREAK: u32 = 0x10_0073;
    let Some(mut chip) = simulator(8) else { return };
    let code = [send_to_host(chip.host_address()), vec![EBREAK]].concat();
    let message = run(chip.as_mut(), &code, b"before the fault").unwrap_err().to_string();
    assert!(message.starts_with("the simulator stopped: ") && message.contains("ebreak"), "{message}");
    assert_eq!(&host_bytes(chip.as_mut(), 0), b"before the fault");
    assert_eq!(chip.write(CORE, 0, &[0; 4]).unwrap_err().to_string(), message);
}

#[test]
fn a_write_that_the_simulator_refuses_names_its_tile() {
    let Some(mut chip) = simulator(8) else { return };
    chip.write(CORE, 0xFFFF_FFF0, &[0; 4]).unwrap();
    chip.write(Tile { x: 1, y: 2 }, 0, &[0; 4]).unwrap();
    let error = chip.advance().unwrap_err();
    assert!(matches!(&error, ChipError::Fault { tile: Some(CORE), what } if what.contains("fffffff0")), "{error:?}");
}

#[test]
fn a_core_that_misses_host_memory_is_a_fault() {
    let Some(mut chip) = simulator(8) else { return };
    let code = send_to_host(chip.host_address() - 16);
    let message = run(chip.as_mut(), &code, &[0; 16]).unwrap_err().to_string();
    assert!(message.contains("outside host memory"), "{message}");
}

#[test]
fn the_simulators_process_ignores_ctrl_c_holds_no_other_files_and_ends_with_the_chip() {
    let _inherited = std::fs::File::open("/dev/null").unwrap();
    let Some(mut chip) = simulator(8) else { return };
    let children = || std::fs::read_to_string("/proc/thread-self/children").unwrap();
    let child: i32 = children().trim().parse().unwrap();
    // Its two outputs and its link.
    assert_eq!(std::fs::read_dir(format!("/proc/{child}/fd")).unwrap().count(), 3);
    // SAFETY: this only signals the process that the test started.
    assert_eq!(unsafe { libc::kill(child, libc::SIGINT) }, 0);
    chip.advance().unwrap();
    drop(chip);
    assert_eq!(children(), "");
}
