//! The state of a tile's interface to one NoC.

use crate::Refusal;
use crate::memory::Junk;

/// The registers in which one request is put together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Initiator {
    pub registers: [u32; 11],
    pub free_at: u64,
}

pub(crate) struct Interface {
    pub initiators: [Initiator; 4],
    pub replies: [u32; 3],
    pub outstanding: [u8; 16],
    /// A multicast counts one up, and one down for each receiver, so an earlier program can leave any count behind.
    pub outstanding_is_junk: bool,
    /// The receivers of a linked multicast that the next request must go on with. No reset of a RISC-V clears it.
    pub open_link: Option<Vec<usize>>,
}

impl Interface {
    pub fn new(junk: Option<Junk>) -> Interface {
        let mut interface = Interface {
            initiators: Default::default(),
            replies: [0; 3],
            outstanding: [0; 16],
            outstanding_is_junk: junk.is_some(),
            open_link: None,
        };
        if let Some(mut junk) = junk {
            interface.initiators.iter_mut().for_each(|initiator| initiator.registers.fill_with(|| junk.word()));
            // Close to the top, so that they soon wrap.
            interface.replies.fill_with(|| junk.word() | !0xFF);
        }
        interface
    }

    pub fn clear_outstanding(&mut self, ids: u32) -> Result<(), Refusal> {
        require!(ids == 0xFFFF, "the outstanding counts can only be cleared all at once, not by {ids:#x}");
        (self.outstanding, self.outstanding_is_junk) = ([0; 16], false);
        Ok(())
    }
}
