//! A client's connection: whether it is in use, and whether the client is still there.
//!
//! A client that has left looks just like one that has only closed its sending half and still wants its answer. The two
//! differ once something is sent: the first's machine then resets the connection.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// How every response starts.
const FIRST_BYTE: &[u8] = b"H";

pub struct Connection {
    stream: TcpStream,
    pub activity: Arc<Activity>,
    /// Whether the last write left something behind.
    is_backed_up: AtomicBool,
    /// Whether the next response's first byte has been sent ahead of it.
    sent_ahead: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Present,
    /// It has left, or closed its sending half.
    Doubtful,
    Gone,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Connection {
        let activity = Arc::new(Activity(Mutex::new((0, Instant::now()))));
        Connection { stream, activity, is_backed_up: false.into(), sent_ahead: false.into() }
    }

    pub fn peer(&self) -> Peer {
        if self.stream.peer_addr().is_err() {
            return Peer::Gone;
        }
        match recv(&self.stream, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Peer::Doubtful,
            _ => Peer::Present,
        }
    }

    /// Settles a doubt before a response has begun, by sending its first byte now.
    pub fn send_first_byte(&self) {
        let may_send = !self.sent_ahead.load(Ordering::Relaxed) && !self.is_backed_up.load(Ordering::Relaxed);
        if may_send && self.stream.try_write(FIRST_BYTE).is_ok() {
            self.sent_ahead.store(true, Ordering::Relaxed);
        }
    }
}

/// How many of a connection's requests have a place, and when it was last of use.
pub struct Activity(Mutex<(usize, Instant)>);

/// While one lives, its connection is not closed to make room.
pub struct Busy(Arc<Activity>);

impl Activity {
    fn state(&self) -> MutexGuard<'_, (usize, Instant)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        self.state().0 += 1;
        Busy(self.clone())
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let (requests, since) = *self.state();
        (requests == 0).then_some(since)
    }

    fn touch(&self) {
        self.state().1 = Instant::now();
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.touch();
        self.0.state().0 -= 1;
    }
}

/// The HTTP library's end of a [`Connection`].
pub struct Socket(pub Arc<Connection>);

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.stream.poll_read_ready(context))?;
            match self.0.stream.try_read(buffer.initialize_unfilled()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => {
                    self.0.activity.touch();
                    return Poll::Ready(read.map(|count| buffer.advance(count)));
                }
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Connection { stream, activity, is_backed_up, sent_ahead } = &*self.0;
        if bytes.starts_with(FIRST_BYTE) && sent_ahead.swap(false, Ordering::Relaxed) {
            return Poll::Ready(Ok(FIRST_BYTE.len()));
        }
        is_backed_up.store(true, Ordering::Relaxed);
        loop {
            ready!(stream.poll_write_ready(context))?;
            match stream.try_write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => {
                    is_backed_up.store(written.as_ref().ok() != Some(&bytes.len()), Ordering::Relaxed);
                    activity.touch();
                    return Poll::Ready(written);
                }
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.0.stream, rustix::net::Shutdown::Write)?))
    }
}
