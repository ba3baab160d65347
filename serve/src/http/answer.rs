//! Sends a request's events as one answer or as a stream, and notices when its client has left.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout_at};

use super::socket::{Connection, Peer};
use crate::api::{Chunk, Writer};
use crate::error::ApiError;
use crate::worker::Event;

/// How often the connection is looked at.
const GLANCE: Duration = Duration::from_millis(20);

/// Dropping it cancels the request's jobs.
pub struct Answer {
    writer: Box<dyn Writer>,
    events: UnboundedReceiver<Event>,
    connection: Arc<Connection>,
    next_glance: Instant,
}

/// An event, or else what has become of the client.
type Next = Result<Event, Peer>;

impl Answer {
    pub fn new(writer: Box<dyn Writer>, events: UnboundedReceiver<Event>, connection: Arc<Connection>) -> Answer {
        Answer { writer, events, connection, next_glance: Instant::now() + GLANCE }
    }

    async fn next(&mut self) -> Next {
        if Instant::now() < self.next_glance
            && let Ok(event) = timeout_at(self.next_glance, self.events.recv()).await
        {
            return Ok(event.unwrap_or_else(|| Event::Failed(ApiError::Internal("the reply was lost".into()))));
        }
        self.next_glance = Instant::now() + GLANCE;
        Err(self.connection.peer())
    }

    pub async fn whole(mut self) -> Response {
        loop {
            match self.next().await {
                Ok(Event::Failed(error)) => return error.into_response(),
                Ok(event @ Event::Done(_)) => {
                    self.writer.take(event);
                    return super::json(&self.writer.whole());
                }
                Ok(event) => drop(self.writer.take(event)),
                Err(Peer::Present) => {}
                Err(Peer::Doubtful) => self.connection.send_first_byte(),
                // Nobody will read it.
                Err(Peer::Gone) => return ().into_response(),
            }
        }
    }

    pub fn stream(mut self) -> Response {
        let opening: Vec<_> = self.writer.open().into_iter().map(frame).collect();
        let rest = stream::unfold((Some(self), false), |(answer, mut has_asked)| async move {
            let mut answer = answer?;
            let (frames, goes_on) = match answer.next().await {
                Ok(event) => {
                    let goes_on = !matches!(event, Event::Done(_) | Event::Failed(_));
                    (answer.writer.take(event).into_iter().map(frame).collect(), goes_on)
                }
                // A comment settles the doubt, and clients skip it.
                Err(Peer::Doubtful) if !std::mem::replace(&mut has_asked, true) => {
                    (vec![sse::Event::default().comment("")], true)
                }
                Err(peer) => (Vec::new(), peer != Peer::Gone),
            };
            Some((stream::iter(frames), (goes_on.then_some(answer), has_asked)))
        });
        let frames = stream::iter(opening).chain(rest.flatten()).map(Ok::<_, Infallible>);
        Sse::new(frames).keep_alive(KeepAlive::default()).into_response()
    }
}

fn frame(Chunk { name, data }: Chunk) -> sse::Event {
    name.map_or_else(sse::Event::default, |name| sse::Event::default().event(name)).data(data)
}
