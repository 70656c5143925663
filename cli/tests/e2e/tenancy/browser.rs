//! As much of a browser as signing in needs: cookies, redirects and forms.

use std::collections::BTreeMap;

use http::header::{COOKIE, LOCATION, SET_COOKIE};
use reqwest::{Method, RequestBuilder, Response, Url};

use crate::harness::PATIENCE;

const MAX_REDIRECTS: usize = 10;

/// Follows no redirect and uses no proxy.
pub fn http() -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    (builder.timeout(PATIENCE)).redirect(reqwest::redirect::Policy::none())
}

/// Every server here is on one host, and so gets every cookie.
#[derive(Clone)]
pub struct Browser {
    http: reqwest::Client,
    pub cookies: BTreeMap<String, String>,
}

impl Browser {
    pub fn new() -> Self {
        Self {
            http: http().build().unwrap(),
            cookies: BTreeMap::new(),
        }
    }

    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.http
            .request(method, url)
            .header(COOKIE, self.cookie_header())
    }

    pub fn cookie_header(&self) -> String {
        let pairs = self
            .cookies
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        Vec::from_iter(pairs).join("; ")
    }

    pub async fn send(&mut self, request: RequestBuilder) -> Response {
        let response = request.send().await.unwrap();
        for line in response.headers().get_all(SET_COOKIE) {
            let pair = line.to_str().unwrap().split(';').next().unwrap();
            match pair.split_once('=').unwrap() {
                (name, "") => self.cookies.remove(name),
                (name, value) => self.cookies.insert(name.to_owned(), value.to_owned()),
            };
        }
        response
    }

    pub async fn get(&mut self, url: &str) -> Response {
        self.send(self.request(Method::GET, url)).await
    }

    /// Follows redirects, but not to a URL that `stops`.
    pub async fn follow(
        &mut self,
        mut response: Response,
        stops: impl Fn(&Url) -> bool,
    ) -> Response {
        for _ in 0..MAX_REDIRECTS {
            match destination(&response).filter(|url| !stops(url)) {
                Some(url) => response = self.get(url.as_str()).await,
                None => return response,
            }
        }
        panic!("too many redirects, the last from {}", response.url());
    }
}

pub fn destination(response: &Response) -> Option<Url> {
    let location = response.headers().get(LOCATION)?.to_str().unwrap();
    Some(response.url().join(location).unwrap())
}
