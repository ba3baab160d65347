//! What NoC requests touch, and when their cores know that they are done.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::order::{Knowledge, Means, Touch};
use super::{Flight, Races, Space, UNSETTLED};
use crate::Refusal;
use crate::fabric::LONGEST_FLAG;
use crate::grid::{CORES, CoreId, Node};
use crate::request::{Counter, Kind, Request};

impl Races {
    pub fn send(&mut self, request: &Request, initiator: usize) -> Result<Flight, Refusal> {
        self.rules.send(request, initiator)?;
        self.errata.send(request);
        let Request { core, pc, noc, id, kind, .. } = *request;
        let in_flight = &mut self.in_flight[core.tile()][noc];
        in_flight.by_kind[kind.reply_counter()] += 1;
        in_flight.by_id[id] += 1;
        require!(in_flight.by_id[id] < 256, "256 requests with id {id} are outstanding, and their counter has 8 bits");

        let knowledge = self.publish(core);
        let is_flag =
            kind != Kind::Read && request.far.len() <= LONGEST_FLAG && matches!(request.peer, Node::Tensix(_));
        let means = if let Kind::Atomic { .. } = kind { Means::Atomic } else { Means::Transfer(kind) };
        let access = self.access(means, core, pc, UNSETTLED, is_flag.then(|| knowledge.clone()));
        self.far.send(request, &access, &knowledge)?;
        // A multicast leaves its outstanding count off zero.
        let by_id = (kind != Kind::Multicast).then_some(Counter::Outstanding(id));
        let counters = [Some(Counter::Replies(kind.reply_counter())), by_id];
        if means != Means::Atomic {
            self.cores[core.index()].requests.push((noc, counters, access.settled.clone()));
            let touch = |writes| Touch { access: &access, writes, knowledge: &knowledge, finished: None };
            self.touch(Space::L1(core.tile()), request.near.clone(), touch(kind == Kind::Read))?;
            if kind == Kind::Multicast && !is_flag {
                for &tile in
                    request.receivers.iter().filter(|&&tile| tile != core.tile() || request.near != request.far)
                {
                    self.touch(Space::L1(tile), request.far.clone(), touch(true))?;
                }
            } else if !is_flag && let Some(space) = Space::of(request.peer) {
                self.touch(space, request.far.clone(), touch(kind != Kind::Read))?;
            }
        }
        Ok(Flight { access, knowledge })
    }

    /// A flag tells its news only from when it lands. Other writes have owned their bytes since they were sent.
    pub fn land(&mut self, flight: &Flight, node: Node, bytes: Range<usize>) -> Result<(), Refusal> {
        let Some(space) = Space::of(node) else {
            if node == Node::Host {
                self.host.learn(&flight.knowledge);
            }
            return Ok(());
        };
        let mut access = flight.access.clone();
        if access.means == Means::Atomic {
            // A count tells the news of all who have added to it.
            let mut news = Knowledge { heard: Arc::new([0; CORES]), own: None };
            news.learn(&flight.knowledge);
            for (_, history) in self.shadows[space.index()].runs(bytes.clone()) {
                history.write.iter().filter_map(|write| write.news.as_ref()).for_each(|earlier| news.learn(earlier));
            }
            access = self.access(Means::Atomic, access.core, access.pc, UNSETTLED, Some(news));
        } else if access.news.is_none() {
            return Ok(());
        }
        if space == Space::L1(access.core.tile()) {
            // A flag may be multicast onto its own source.
            for (_, history) in self.shadows[space.index()].runs(bytes.clone()) {
                history.reads.retain(|read| !Arc::ptr_eq(read, &access));
            }
        }
        self.touch(space, bytes, Touch { access: &access, writes: true, knowledge: &flight.knowledge, finished: None })
    }

    pub fn replied(&mut self, request: &Request) {
        let in_flight = &mut self.in_flight[request.core.tile()][request.noc];
        in_flight.by_kind[request.kind.reply_counter()] -= 1;
        in_flight.by_id[request.id] -= 1;
    }

    /// Replies overtake each other, so a counter proves something only when all that it counts are back.
    pub fn counter_read(&mut self, core: CoreId, noc: usize, counter: Counter) -> Result<(), Refusal> {
        let in_flight = &self.in_flight[core.tile()][noc];
        let left = match counter {
            Counter::Replies(index) => in_flight.by_kind[index],
            Counter::Outstanding(id) => {
                self.rules.read_outstanding(core, noc, id)?;
                in_flight.by_id[id]
            }
        };
        if left == 0 {
            if counter == Counter::Replies(Kind::Multicast.reply_counter()) {
                self.errata.acknowledged(core, noc);
            }
            let state = &mut self.cores[core.index()];
            let done =
                state.requests.extract_if(.., |(on, counters, _)| *on == noc && counters.contains(&Some(counter)));
            done.for_each(|(.., mark)| mark.store(state.epoch, Relaxed));
        }
        Ok(())
    }
}
