//! Rules that a card enforces by hanging, and that are not about the order of two accesses.

use crate::Refusal;
use crate::grid::{CoreId, Node, TILES};
use crate::request::{Kind, Request};

#[derive(Clone, Copy, Default)]
struct InterfaceUse {
    initiator_owners: [Option<CoreId>; 4],
    id_owners: [Option<CoreId>; 16],
    /// The id of a request that was sent from this initiator, until the initiator has been seen free.
    unconfirmed: [Option<usize>; 4],
    multicasts: bool,
    reads_dram: bool,
}

#[derive(Clone, Copy, Default)]
struct BankUse {
    port_nocs: [Option<usize>; 3],
    /// For each NoC, a bit for each port used, and for each choice of virtual channel.
    ports: [u8; 2],
    channels: [u16; 2],
}

pub(crate) struct Rules {
    pub full_power: bool,
    interfaces: Vec<[InterfaceUse; 2]>,
    banks: [BankUse; 8],
}

impl Default for Rules {
    fn default() -> Rules {
        Rules { full_power: false, interfaces: vec![Default::default(); TILES], banks: Default::default() }
    }
}

impl Rules {
    pub fn use_port(&mut self, bank: usize, port: usize, noc: usize) -> Result<(), Refusal> {
        let first = *self.banks[bank].port_nocs[port].get_or_insert(noc);
        require!(first == noc, "both NoCs use port {port} of DRAM bank {bank}, which hangs the chip");
        Ok(())
    }

    pub fn write_initiator(&mut self, core: CoreId, noc: usize, initiator: usize) -> Result<(), Refusal> {
        let interface = &mut self.interfaces[core.tile()][noc];
        let owner = *interface.initiator_owners[initiator].get_or_insert(core);
        require!(owner == core, "initiator {initiator} of NoC {noc} is also used by {owner}");
        require!(
            interface.unconfirmed[initiator].is_none(),
            "initiator {initiator} of NoC {noc} is written before its send register has been read back as free"
        );
        Ok(())
    }

    pub fn initiator_seen_free(&mut self, core: CoreId, noc: usize, initiator: usize) {
        self.interfaces[core.tile()][noc].unconfirmed[initiator] = None;
    }

    pub(super) fn read_outstanding(&self, core: CoreId, noc: usize, id: usize) -> Result<(), Refusal> {
        require!(
            !self.interfaces[core.tile()][noc].unconfirmed.contains(&Some(id)),
            "the outstanding count of id {id} is read before the send register, so the load may pass the request"
        );
        Ok(())
    }

    pub(super) fn send(&mut self, request: &Request, initiator: usize) -> Result<(), Refusal> {
        let Request { core, noc, id, .. } = *request;
        let interface = &mut self.interfaces[core.tile()][noc];
        interface.unconfirmed[initiator] = Some(id);
        let owner = *interface.id_owners[id].get_or_insert(core);
        require!(owner == core, "transaction id {id} of NoC {noc} is also used by {owner}");
        interface.multicasts |= request.kind == Kind::Multicast;
        interface.reads_dram |= request.kind == Kind::Read && matches!(request.peer, Node::Dram { .. });
        require!(
            !(interface.multicasts && interface.reads_dram),
            "the tile both multicasts and reads DRAM on NoC {noc}, which has hung a card"
        );
        if let Node::Dram { bank, port } = request.peer {
            self.use_port(bank, port, noc)?;
            let used = &mut self.banks[bank];
            used.ports[noc] |= 1 << port;
            used.channels[noc] |= if request.channel & 0x80 == 0 { u16::MAX } else { 1 << (request.channel >> 13) };
            require!(
                used.ports[noc].count_ones() == 1 || used.channels[noc].count_ones() == 1,
                "NoC {noc} uses several ports of DRAM bank {bank} and several virtual channels, which can deadlock"
            );
        }
        Ok(())
    }

    /// The next program may share out the tile's initiators and ids differently.
    pub(super) fn reset(&mut self, core: CoreId) {
        self.interfaces[core.tile()] = Default::default();
    }
}
