//! Who is let in: holders of the key, and of web pages only those that were named.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::Server;
use crate::error::ApiError;

fn text<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// Load balancers probe `/health` without a key.
pub async fn require_key(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let bearer = text(&request, "authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let mut given = bearer.into_iter().chain(text(&request, "x-api-key"));
    let has_key = server.options.api_key.as_ref().is_none_or(|key| given.any(|given| same_secret(given.trim(), key)));
    if has_key || request.uri().path() == "/health" { Ok(next.run(request).await) } else { Err(ApiError::Unauthorized) }
}

/// Takes as long wherever the two differ.
fn same_secret(a: &str, b: &str) -> bool {
    a.bytes().zip(b.bytes()).fold(a.len() ^ b.len(), |seen, (a, b)| std::hint::black_box(seen | usize::from(a ^ b)))
        == 0
}

fn is_named(origins: &[String], origin: &str) -> bool {
    origins.iter().any(|named| named == "*" || named == origin)
}

/// Any page that the user visits can make the browser send a request to a server on this machine.
pub async fn refuse_other_sites(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let origin = text(&request, "origin");
    if is_cross_site(&request) && !origin.is_some_and(|origin| is_named(&server.options.origins, origin)) {
        return Err(ApiError::CrossSite(origin.unwrap_or("another site").into()));
    }
    Ok(next.run(request).await)
}

fn is_cross_site(request: &Request) -> bool {
    let follows_link = request.method() == Method::GET && text(request, "sec-fetch-mode") == Some("navigate");
    match (text(request, "sec-fetch-site"), text(request, "origin")) {
        // The browser's own verdict holds even where a proxy has changed `Host`.
        (Some(site), _) => !["same-origin", "none"].contains(&site) && !follows_link,
        // Over plain HTTP to another machine, browsers give none.
        (None, Some(origin)) => {
            let forwarded = text(request, "x-forwarded-host").into_iter().flat_map(|hosts| hosts.split(','));
            let own = origin.split_once("://").map_or(origin, |(_, authority)| authority);
            !forwarded.chain(text(request, "host")).any(|host| host.trim().eq_ignore_ascii_case(own))
        }
        (None, None) => false,
    }
}

/// Answers the preflights of the named origins, and lets their pages read answers. `None` if none is named.
pub fn cors(origins: &[String]) -> Option<CorsLayer> {
    let named = origins.to_vec();
    let allows = move |origin: &HeaderValue, _: &_| origin.to_str().is_ok_and(|origin| is_named(&named, origin));
    let layer = CorsLayer::new()
        .allow_origin(AllowOrigin::predicate(allows))
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .allow_private_network(true)
        .expose_headers([header::RETRY_AFTER]);
    (!origins.is_empty()).then_some(layer)
}
