//! What a core must know before it sends something on to another chip.

use std::sync::Arc;

use vttc_isa::ethernet::{COMMAND, STATUS};

use super::order::{Access, Knowledge};
use super::{Flight, Races};
use crate::Refusal;
use crate::fabric::{ETHERNET_TILES, LONGEST_FLAG};
use crate::grid::{CoreId, Node};
use crate::request::{Kind, Request};

#[derive(Default)]
struct Queue {
    /// The latest command and its core, until a later read has found the queue idle.
    command: Option<(CoreId, Arc<Access>)>,
    /// That read.
    idle: Option<Arc<Access>>,
}

#[derive(Default)]
pub(super) struct Far {
    queues: [Queue; ETHERNET_TILES],
    /// Writes that no command or flag has followed yet. Those to host memory give way to the read that follows them.
    writes: Vec<(CoreId, Node, Kind, Arc<Access>)>,
}

impl Far {
    pub(super) fn send(
        &mut self,
        request: &Request,
        access: &Arc<Access>,
        knowledge: &Knowledge,
    ) -> Result<(), Refusal> {
        let (&Request { core, peer, kind, .. }, is_short) = (request, request.far.len() <= LONGEST_FLAG);
        let is_own = |&(by, to, ..): &(CoreId, Node, Kind, Arc<Access>)| (by, to) == (core, peer);
        let are_done = self.writes.iter().filter(|it| is_own(it)).all(|(.., earlier)| earlier.is_known(knowledge));
        match (peer, kind) {
            (Node::Ethernet(tile), Kind::Write) if request.is_for_register() => {
                let queue = &mut self.queues[tile];
                let is_idle =
                    queue.command.is_none() && queue.idle.as_ref().is_none_or(|read| read.is_known(knowledge));
                require!(
                    is_idle,
                    "an Ethernet queue's register is written by a core that has not heard that the queue is idle"
                );
                if request.far.start == COMMAND as usize {
                    require!(are_done, "an Ethernet queue is started before the writes to its source are acknowledged");
                    queue.command = Some((core, access.clone()));
                    self.writes.retain(|it| !is_own(it));
                }
            }
            (Node::Ethernet(tile), Kind::Read) if request.far.start == STATUS as usize => require!(
                self.queues[tile]
                    .command
                    .as_ref()
                    .is_none_or(|(by, command)| *by == core || command.is_known(knowledge)),
                "an Ethernet queue's status is read by a core that has not heard that the last command has landed"
            ),
            (Node::Shared, Kind::Write) if is_short => {
                let are_read_back = self.writes.extract_if(.., |it| is_own(it)).all(|(.., kind, _)| kind == Kind::Read);
                require!(
                    are_done && are_read_back,
                    "a flag in host memory may pass its message, which was not read back"
                );
            }
            (Node::Shared, Kind::Read) if is_short && are_done && self.writes.iter().any(is_own) => {
                self.writes.retain(|it| !is_own(it));
                self.writes.push((core, peer, kind, access.clone()));
            }
            (Node::Ethernet(_) | Node::Shared, Kind::Write) => self.writes.push((core, peer, kind, access.clone())),
            _ => {}
        }
        Ok(())
    }
}

impl Races {
    /// This read of its status has found an Ethernet tile's queue idle.
    pub fn queue_is_idle(&mut self, tile: usize, read: &Flight) {
        let queue = &mut self.far.queues[tile];
        if queue.command.take_if(|(_, command)| command.serial < read.access.serial).is_some() {
            queue.idle = Some(read.access.clone());
        }
    }
}
