//! Getting a sign-in's code out of a browser: on this machine by a redirect, elsewhere by pasting.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_sdk::{BrowserLogin, Login};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::saved::variable;
use crate::output;

/// As long as the server gives a sign-in.
pub const SIGN_IN_WAIT: Duration = Duration::from_secs(600);
const REQUEST_WAIT: Duration = Duration::from_secs(10);
/// Browsers send along the cookies of every port of this machine.
const MAX_INPUT_BYTES: u64 = 64 << 10;
/// Browsers open connections that they never use.
const MAX_CONNECTIONS: usize = 16;

/// The program that shows a URL to whoever typed the command, if there is one.
pub fn opener() -> Option<String> {
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].map(variable) != [None, None];
    variable("BROWSER").or_else(|| match variable("SSH_CONNECTION") {
        Some(_) => None,
        None if cfg!(target_os = "macos") => Some("open".to_owned()),
        None => has_screen.then(|| "xdg-open".to_owned()),
    })
}

pub async fn sign_in(url: &str, opener: Option<String>) -> Result<Login> {
    let login = BrowserLogin::begin(url).await?;
    let finish = async {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await;
        if let (Some(opener), Ok(listener)) = (opener, listener) {
            let page = login.url(Some(listener.local_addr()?.port()));
            if open(&opener, &page) {
                output::note(&format!(
                    "sign in at {page} in the browser; if none opened, run this again with --no-browser"
                ));
                return redirected(&login, listener).await;
            }
        }
        pasted(&login).await
    };
    let finished = timeout(SIGN_IN_WAIT, finish).await;
    finished
        .ok()
        .context("nobody signed in within ten minutes")?
}

pub fn open(opener: &str, page: &str) -> bool {
    let mut command = Command::new(opener);
    command.arg(page).stdin(Stdio::null());
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().is_ok()
}

async fn pasted(login: &BrowserLogin) -> Result<Login> {
    let page = login.url(None);
    output::note(&format!("sign in at {page} in any browser"));
    output::note("then paste the code that it shows, and press Enter");
    let code = read_line().await?;
    ensure!(!code.trim().is_empty(), "no code was given");
    Ok(login.finish(&code).await?)
}

pub async fn read_line() -> Result<String> {
    let mut line = String::new();
    bounded(tokio::io::stdin()).read_line(&mut line).await?;
    Ok(line)
}

/// Any program on this machine can call here, so a wrong code does not end the wait.
async fn redirected(login: &BrowserLogin, listener: TcpListener) -> Result<Login> {
    first_visit(&listener, |browser| visit(login, browser)).await
}

/// The query of an OAuth answer that a browser brings.
pub async fn first_query(listener: &TcpListener) -> Result<String> {
    let visit = |mut browser: TcpStream| async move {
        let query = timeout(REQUEST_WAIT, query_in_request(&mut browser)).await;
        let query = query.ok()?.filter(|query| query.contains("state="))?;
        show(browser, "Close this page, and go back to your terminal.").await;
        Some(query)
    };
    first_visit(listener, visit).await
}

async fn first_visit<T, F: Future<Output = Option<T>>>(
    listener: &TcpListener,
    visit: impl Fn(TcpStream) -> F,
) -> Result<T> {
    let mut visits = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if visits.len() < MAX_CONNECTIONS => {
                visits.push(visit(accepted?.0));
            }
            Some(outcome) = visits.next() => {
                if let Some(done) = outcome {
                    return Ok(done);
                }
            }
        }
    }
}

async fn visit(login: &BrowserLogin, mut browser: TcpStream) -> Option<Login> {
    let query = timeout(REQUEST_WAIT, query_in_request(&mut browser)).await;
    let outcome = login.finish(query.ok()??.strip_prefix("code=")?).await;
    let text = match &outcome {
        Ok(_) => "You are signed in to Berth, and can close this page.".to_owned(),
        Err(error) => format!("Berth could not sign you in: {error}"),
    };
    show(browser, &text).await;
    outcome.ok()
}

async fn show(mut browser: TcpStream, text: &str) {
    let answer = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: text/plain; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{text}",
        text.len()
    );
    browser.write_all(answer.as_bytes()).await.ok();
}

async fn query_in_request(browser: &mut TcpStream) -> Option<String> {
    let mut lines = bounded(browser).lines();
    let first = lines.next_line().await.ok()??;
    // Closing with the headers unread would reset the connection before the answer is shown.
    while let Ok(Some(header)) = lines.next_line().await
        && !header.is_empty()
    {}
    let (query, _) = first.strip_prefix("GET /?")?.split_once(' ')?;
    Some(query.to_owned())
}

fn bounded<R: AsyncRead>(source: R) -> BufReader<tokio::io::Take<R>> {
    BufReader::new(source.take(MAX_INPUT_BYTES))
}
