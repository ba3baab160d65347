//! The links between routers. Data takes each in turn, first come first served.

use super::take;
use crate::Parameters;
use crate::grid::{Link, Node, ROUTERS, Router, TILES};
use crate::request::Request;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LinkId(usize);

impl LinkId {
    pub fn new(noc: usize, router: Router, link: Link) -> LinkId {
        LinkId((noc * ROUTERS + router.index()) * 4 + link as usize)
    }
}

pub(crate) struct Links {
    free_at: Vec<u64>,
    /// For each NoC and tile: until when a multicast has reserved it, and the tile that sent that.
    reserved: [[(u64, usize); TILES]; 2],
}

impl Default for Links {
    fn default() -> Links {
        Links { free_at: vec![0; 2 * ROUTERS * 4], reserved: [[(0, 0); TILES]; 2] }
    }
}

/// The links after the sender's own, up to the one that leaves the NoC.
fn route(noc: usize, from: Router, to: Router) -> impl Iterator<Item = LinkId> {
    let mut next = Some(from);
    std::iter::from_fn(move || {
        let at = next?;
        let (link, after) = at.next_link(to, noc);
        next = (link != Link::Out).then_some(after);
        Some(LinkId::new(noc, at, link))
    })
}

impl Links {
    /// Returns when the first flit crosses.
    pub fn take(&mut self, link: LinkId, time: u64, flits: u64) -> u64 {
        take(&mut self.free_at[link.0], time, flits)
    }

    /// Keeps a link busy for longer, since its data cannot move on.
    pub fn hold(&mut self, link: LinkId, clocks: u64) {
        self.free_at[link.0] += clocks;
    }

    /// When a packet of one flit arrives. It waits for the data that each link has queued, but delays nobody.
    pub fn small_packet(&self, noc: usize, from: Router, to: Router, time: u64, parameters: &Parameters) -> u64 {
        route(noc, from, to).fold(time, |time, link| time.max(self.free_at[link.0]) + parameters.hop) - parameters.hop
    }

    /// A multicast first reserves all its routers, unless it takes them over from a linked one. Returns when it has.
    pub fn reserve(&mut self, request: &Request, time: u64, flits: u64, parameters: &Parameters) -> u64 {
        let (noc, sender) = (request.noc, request.core.tile());
        let latest = request.receivers.iter().map(|&tile| self.reserved[noc][tile]).max().unwrap_or_default();
        let clashes = latest.0 > time && latest.1 != sender;
        let clash = if clashes { parameters.multicast_clash_per_receiver * request.receivers.len() as u64 } else { 0 };
        let hops = |&tile: &usize| Node::Tensix(sender).router().hops(Node::Tensix(tile).router(), noc);
        let depth = request.receivers.iter().map(hops).max().unwrap_or(0);
        let wait = latest.0.saturating_sub(time) + clash + parameters.multicast_reserve_per_hop * depth;
        let start = if request.follows_link { time } else { time + wait };
        self.keep_reserved(request, start + flits + parameters.multicast_gap);
        start
    }

    /// Its data then needs every link of its tree at once. Returns when the last flit has left.
    pub fn take_tree(&mut self, request: &Request, time: u64, flits: u64, parameters: &Parameters) -> u64 {
        let (noc, from) = (request.noc, Node::Tensix(request.core.tile()).router());
        let routes = request.receivers.iter().flat_map(|&tile| route(noc, from, Node::Tensix(tile).router()));
        let tree: Vec<LinkId> = routes.chain([LinkId::new(noc, from, Link::In)]).collect();
        let end = tree.iter().map(|link| self.free_at[link.0]).fold(time, u64::max) + flits;
        tree.iter().for_each(|link| self.free_at[link.0] = end);
        self.keep_reserved(request, end + parameters.multicast_gap);
        end
    }

    fn keep_reserved(&mut self, request: &Request, until: u64) {
        for &tile in &request.receivers {
            let reserved = &mut self.reserved[request.noc][tile];
            *reserved = (until, request.core.tile()).max(*reserved);
        }
    }
}
