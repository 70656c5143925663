//! The console's cookies, and telling the console's requests from those that another site causes.
//!
//! `SameSite` is not enough: a sandbox's pages under the sandbox domain are the same site.

use axum::Extension;
use berth_model::Caller;
use berth_scheduler::Scheduler;
use cookie::{Cookie, SameSite};
use http::header::{AUTHORIZATION, COOKIE, HOST, ORIGIN, SET_COOKIE, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use url::Url;

use crate::admission;
use crate::e2b::carries;
use crate::public::{Api, ApiError, ErrorCode, Result};

const CSRF_HEADER: HeaderName = HeaderName::from_static("berth-csrf");
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

#[derive(Clone, Copy)]
pub(super) enum Jar {
    Session,
    /// A sign-in that is at the identity provider.
    SignIn,
}

/// Every REST answer loses its `Set-Cookie` headers, and then gets these.
#[derive(Clone)]
pub(crate) struct SetCookies(Vec<Cookie<'static>>);

impl SetCookies {
    pub(super) fn of(cookies: impl Into<Vec<Cookie<'static>>>) -> Extension<Self> {
        Extension(Self(cookies.into()))
    }

    pub fn write(self, headers: &mut HeaderMap) {
        for cookie in self.0 {
            if let Ok(value) = HeaderValue::try_from(cookie.to_string()) {
                headers.append(SET_COOKIE, value);
            }
        }
    }
}

impl Jar {
    /// Browsers let no other host set a `__Host-` cookie. They keep no cookies apart by port,
    /// though, so the name does that for installations that share a machine.
    fn name(self, public_url: &str) -> String {
        let purpose = match self {
            Self::Session => "session",
            Self::SignIn => "sign_in",
        };
        let prefix = if is_secure(public_url) { "__Host-" } else { "" };
        match Url::parse(public_url).ok().and_then(|url| url.port()) {
            Some(port) => format!("{prefix}berth_{purpose}_{port}"),
            None => format!("{prefix}berth_{purpose}"),
        }
    }

    /// It lasts until the browser closes, or until what it holds expires.
    pub(super) fn holding(self, scheduler: &Scheduler, value: String) -> Cookie<'static> {
        let same_site = match self {
            Self::Session => SameSite::Strict,
            // It must come along when the provider sends the browser back.
            Self::SignIn => SameSite::Lax,
        };
        Cookie::build((self.name(scheduler.public_url()), value))
            .path("/")
            .http_only(true)
            .same_site(same_site)
            .secure(is_secure(scheduler.public_url()))
            .build()
    }

    pub(super) fn emptied(self, scheduler: &Scheduler) -> Cookie<'static> {
        let mut cookie = self.holding(scheduler, String::new());
        cookie.make_removal();
        cookie
    }

    pub(super) fn read(self, scheduler: &Scheduler, headers: &HeaderMap) -> Option<String> {
        let name = self.name(scheduler.public_url());
        let lines = headers.get_all(COOKIE).into_iter();
        let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
        let mut cookies = lines.flat_map(Cookie::split_parse).flatten();
        let cookie = cookies.find(|cookie| cookie.name() == name)?;
        Some(cookie.value().to_owned())
    }
}

fn is_secure(public_url: &str) -> bool {
    public_url.starts_with("https:")
}

/// The holder of the bearer token, or without one of the session.
pub(crate) async fn caller(api: &Api, parts: &Parts) -> Result<Caller> {
    let (scheduler, headers) = (&api.scheduler, &parts.headers);
    let session = Jar::Session.read(scheduler, headers);
    let Some(session) = session.filter(|_| !headers.contains_key(AUTHORIZATION)) else {
        return api.authenticate(headers).await;
    };
    require_own_origin(scheduler, parts)?;
    let team = admission::chosen_team(headers);
    let caller = scheduler.authenticate_session(&session, team.as_deref());
    let caller = caller.await?;
    let shows_token = |token: String| carries(headers, CSRF_HEADER, &token);
    // A page can add no header to a WebSocket, but cannot hide its origin either.
    if headers.contains_key(UPGRADE) || parts.method == Method::CONNECT {
        if !headers.contains_key(ORIGIN) {
            return Err(forged("a WebSocket with a session needs an Origin header"));
        }
    } else if !matches!(parts.method, Method::GET | Method::HEAD)
        && !scheduler.csrf_token(&caller).is_some_and(shows_token)
    {
        return Err(forged(
            "with a session, send the `csrf_token` of GET /session as the header Berth-CSRF",
        ));
    }
    Ok(admission::admit(scheduler, caller).await?)
}

/// Refuses what a browser says that another origin asked for.
pub(super) fn require_own_origin(scheduler: &Scheduler, parts: &Parts) -> Result<()> {
    let host = match parts.uri.authority() {
        Some(authority) => Some(authority.as_str()),
        None => parts.headers.get(HOST).and_then(|host| host.to_str().ok()),
    };
    match is_from_own_origin(&parts.headers, scheduler.public_url(), host) {
        true => Ok(()),
        false => Err(forged("a session works only on the console's own pages")),
    }
}

fn is_from_own_origin(headers: &HeaderMap, public_url: &str, host: Option<&str>) -> bool {
    let scheme = if is_secure(public_url) {
        "https"
    } else {
        "http"
    };
    let as_dialled = host.map(|host| format!("{scheme}://{host}"));
    let own = [Some(public_url), as_dialled.as_deref()]
        .into_iter()
        .flatten();
    let mut own = own.filter_map(|url| Some(Url::parse(url).ok()?.origin().ascii_serialization()));
    // `none` is the person's own doing, such as a bookmark.
    (headers.get(FETCH_SITE)).is_none_or(|site| site == "same-origin" || site == "none")
        && (headers.get(ORIGIN)).is_none_or(|origin| own.any(|own| *origin == own))
}

fn forged(message: &str) -> ApiError {
    ApiError::new(ErrorCode::PermissionDenied, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_consoles_own_origin_passes() {
        for (name, value, passes) in [
            (ORIGIN, "https://api.berth.test", true),
            (ORIGIN, "https://replica:7070", true),
            (ORIGIN, "http://api.berth.test", false),
            (ORIGIN, "https://api.berth.test:444", false),
            (ORIGIN, "https://80-a.berth.test", false),
            (ORIGIN, "null", false),
            (FETCH_SITE, "same-origin", true),
            (FETCH_SITE, "same-site", false),
            (FETCH_SITE, "cross-site", false),
        ] {
            let headers = HeaderMap::from_iter([(name, HeaderValue::from_static(value))]);
            let own = is_from_own_origin(&headers, "https://api.berth.test", Some("replica:7070"));
            assert_eq!(own, passes, "{value}");
        }
    }

    #[test]
    fn no_other_host_or_installation_shares_a_cookie() {
        let name = |url| Jar::Session.name(url);
        assert_eq!(name("https://berth.test"), "__Host-berth_session");
        assert_eq!(name("http://127.0.0.1:7070"), "berth_session_7070");
    }
}
