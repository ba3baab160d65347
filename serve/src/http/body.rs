//! Reads requests' bodies, within limits on each and on all together.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::ApiError;

const MAX_BYTES: usize = 8 << 20;
/// For all bodies that are arriving or being parsed.
const TOTAL_BYTES: usize = 128 << 20;
/// So much of each body is outside that total, so that large requests cannot shut small ones out.
const FREE_BYTES: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(60);
const STALL_PATIENCE: Duration = Duration::from_secs(20);
const DISCARD_PATIENCE: Duration = Duration::from_secs(2);

pub struct Budget(Arc<Semaphore>);

/// Dropping it gives its share of the budget back.
pub struct Received {
    bytes: Vec<u8>,
    share: OwnedSemaphorePermit,
}

impl Received {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Budget {
    pub fn new() -> Budget {
        Budget(Arc::new(Semaphore::new(TOTAL_BYTES)))
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.0.clone().try_acquire_many_owned(bytes as u32).map_err(|_| ApiError::Overloaded)
    }

    pub async fn read(&self, body: Body) -> Result<Received, ApiError> {
        let (declared, mut chunks) = (body.size_hint().lower(), body.into_data_stream());
        let gather = async {
            let mut received = Received { bytes: Vec::new(), share: self.take(0)? };
            while declared.max(received.bytes.len() as u64) <= MAX_BYTES as u64 {
                let next = timeout(STALL_PATIENCE, chunks.next()).await;
                let Some(chunk) = next.map_err(|_| ApiError::StalledBody(STALL_PATIENCE.as_secs()))? else {
                    return Ok(received);
                };
                let chunk = chunk.map_err(|error| ApiError::invalid(None, format_args!("bad body: {error}")))?;
                // Only what has come is charged, since a promise of 8 MiB costs a client nothing.
                let owed = (received.bytes.len() + chunk.len()).saturating_sub(FREE_BYTES);
                received.share.merge(self.take(owed - received.share.num_permits())?);
                received.bytes.extend_from_slice(&chunk);
            }
            Err(ApiError::TooLarge(MAX_BYTES))
        };
        let received = timeout(PATIENCE, gather).await.unwrap_or(Err(ApiError::SlowBody(PATIENCE.as_secs())));
        if let Err(ApiError::TooLarge(_) | ApiError::Overloaded) = received {
            // A client that is cut off while it still writes sees a reset and not the reason.
            _ = timeout(DISCARD_PATIENCE, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
        }
        received
    }
}
