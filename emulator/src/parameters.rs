//! Every number that the clock depends on, and where it comes from. Rows are those of `docs/emulator.md`.

pub const CLOCKS_PER_SECOND: f64 = 1.35e9;
/// Over eight banks. No published decoding has sustained more over a whole token.
pub const PESSIMISTIC_DRAM_BYTES_PER_SECOND: f64 = 460e9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Stated on this page of tenstorrent/tt-isa-documentation.
    Manual(&'static str),
    /// Read from, or fitted to, these rows of other people's measurements on cards.
    Rows(&'static str),
    Guess,
}

#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    pub name: &'static str,
    pub value: u64,
    pub source: Source,
}

fn cost(value: u64) -> u64 {
    value * 2
}

fn capacity(value: u64) -> u64 {
    value / 2
}

macro_rules! parameters {
    ($($(#[$doc:meta])* $name:ident = $value:expr, $worse:ident, $source:expr;)*) => {
        /// Times are in clocks, and rates in bytes per clock.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Parameters {
            $($(#[$doc])* pub(crate) $name: u64,)*
        }

        impl Default for Parameters {
            fn default() -> Parameters {
                Parameters { $($name: $value,)* }
            }
        }

        impl Parameters {
            /// Every guess twice as bad, and DRAM at 460 GB/s.
            pub fn pessimistic() -> Parameters {
                let guesses = Parameters { $($name: if $source == Guess { $worse($value) } else { $value },)* };
                let per_bank = PESSIMISTIC_DRAM_BYTES_PER_SECOND / 8.0 / CLOCKS_PER_SECOND;
                Parameters { bank_bytes_per_100_clocks: (100.0 * per_bank) as u64, ..guesses }
            }


            pub fn list(&self) -> Vec<Parameter> {
                vec![$(Parameter { name: stringify!($name), value: self.$name, source: $source },)*]
            }
        }
    };
}

use Source::{Guess, Manual, Rows};

parameters! {
    /// From local RAM or the data cache.
    near_load = 2, cost, Manual("BabyRISCV/README");
    l1_load = 8, cost, Manual("BabyRISCV/README");
    register_load = 7, cost, Manual("BabyRISCV/README");
    /// Between stores to different 16-byte lines of L1.
    scattered_store = 5, cost, Manual("BabyRISCV/README");
    misprediction = 5, cost, Manual("BabyRISCV/README");
    /// A division takes one clock per bit of the quotient, and at least this.
    shortest_divide = 6, cost, Rows("20");
    multiply = 2, cost, Rows("20");
    fence = 4, cost, Rows("20");
    /// Of BRISC and NCRISC.
    mover_code_cache_bytes = 4096, capacity, Rows("21");
    trisc_code_cache_bytes = 2048, capacity, Guess;
    /// For lines of 16 bytes that miss, but follow the last.
    clocks_per_100_prefetched_lines = 75, cost, Rows("21");
    code_miss = 16, cost, Guess;

    tensix_queue_depth = 32, capacity, Guess;
    /// From a push until the instruction can issue.
    tensix_push = 4, cost, Rows("14, 17, 19");
    /// From the last unit's end until a STALLWAIT lets the thread go on.
    stall_release = 4, cost, Guess;
    scalar_latency = 3, cost, Guess;
    /// Also the distance between two sums into the same rows of Dst.
    matrix_latency = 6, cost, Rows("14");
    /// Between the matrix unit and the SFPU in the same half of Dst.
    dst_turnaround = 6, cost, Rows("15");
    /// Of multiplications, additions, swaps and lane shuffles.
    vector_latency = 2, cost, Rows("16");
    unpack_setup = 2, cost, Rows("17");
    unpack_latency = 16, cost, Rows("17");
    unpack_bf16_rate = 128, capacity, Rows("17");
    unpack_dst_rate = 45, capacity, Rows("17");
    /// As ttsim has it.
    unpack_bfp8_rate = 128, capacity, Guess;
    /// Wormhole's rates; nobody has measured Blackhole's.
    unpack_bfp4_rate = 64, capacity, Guess;
    unpack_bfp2_rate = 16, capacity, Guess;
    /// Of bytes that are integers, or are transposed. The manual gives bytes 128, and says nothing of transposing.
    unpack_cache_rate = 64, capacity, Guess;
    pack_rate = 64, capacity, Rows("19");
    /// Where the packer adds to L1, which it must then also read.
    pack_add_rate = 32, capacity, Guess;
    pack_latency = 11, cost, Rows("19");
    /// Of all L1's banks: 32, taken to be as wide as Wormhole's.
    l1_rate = 512, capacity, Guess;
    /// They share some of their ports to L1.
    both_unpackers_rate = 164, capacity, Rows("17");

    link_rate = 64, capacity, Manual("NoC/README");
    hop = 9, cost, Manual("NoC/README");
    /// To get on the NoC, and again to get off it.
    interface = 2, cost, Rows("7");
    /// The share of its wait for a link during which a packet also blocks the link behind it.
    blocking_percent = 80, cost, Rows("3, 4");
    /// No more of a wait than this counts for that.
    longest_block = 150, cost, Rows("28");
    /// The share of that wait which the bank that sends the data loses too, since it has little room to buffer.
    bank_stall_percent = 22, cost, Rows("5, 26, 27");
    atomic_interval = 12, cost, Rows("11");
    atomic_latency = 62, cost, Rows("7");
    multicast_reserve_per_hop = 15, cost, Rows("9");
    multicast_gap = 95, cost, Rows("9");
    /// What a multicast loses when it meets another sender's.
    multicast_clash_per_receiver = 23, cost, Rows("10");
    bank_bytes_per_100_clocks = 4741, capacity, Rows("3, 5");
    bank_request = 1, cost, Rows("2");
    /// With more requests than the knee waiting for the average bank, each takes longer: at most by this share, and by half of that with
    /// `pile_up_half` more.
    pile_up_percent = 14, cost, Rows("5, 26, 27");
    pile_up_knee = 20, capacity, Rows("5, 26, 27");
    pile_up_half = 22, capacity, Rows("5, 26, 27");
    /// What a write after a read takes longer, or a read after a write.
    turnaround_percent = 28, cost, Rows("28");
    port_clocks_per_100_requests = 1640, cost, Rows("2");
    /// Row 1 only bounds it: with much more, two requests in flight would not fill a bank.
    dram_read_latency = 130, cost, Guess;
    dram_write_latency = 46, cost, Rows("4");
    host_latency = 1000, cost, Guess;
    /// For host memory that chips share.
    pcie_read_rate = 15, capacity, Rows("35");
    pcie_write_rate = 20, capacity, Rows("35");
    ethernet_latency = 460, cost, Rows("30, 33");
    ethernet_bytes_per_100_clocks = 3600, capacity, Rows("30, 33");
}
