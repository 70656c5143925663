//! A download through the gateway, against the same guest's plain TCP to a sink in its namespace.
//!
//! Every sink is the benchmark's own: on the host's loopback, or inside the sandbox's namespace.

mod namespace;
mod sink;
pub mod sites;

use anyhow::{Context, Result, ensure};

use self::sink::Sink;
use self::sites::{OPENED_HOST, PLAIN_HOST, Sites};
use super::MIB;
use crate::Options;
use crate::e2b::Sandbox;
use crate::report::{Figure, Target, median};
use crate::server::Server;

const ROUNDS: usize = 3;
/// The gateway adds this header, and the sink answers with it, which shows that TLS was opened.
const MARK: &str = "x-bench-mark";

struct Route {
    label: &'static str,
    url: String,
    is_intercepted: bool,
    target: Option<Target>,
    speeds: Vec<f64>,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let mib = options.transfer_mib;
    let sites = Sites::serve(mib)?;
    let config = format!("scheduler.pool_target = 0\n{}", sites.config());
    let server = Server::start(&options.berth, &config).await?;
    let sandbox = server.e2b.create(Some(Sites::network())).await?;
    let direct = Sink::serve(namespace::listen(&server.installation()?)?, None, mib)?;

    let route = |label, url, is_intercepted, target: Option<f64>| Route {
        label,
        url,
        is_intercepted,
        target: target.map(Target::AtLeast),
        speeds: Vec::new(),
    };
    let mut routes = [
        route(
            "plain TCP in the namespace",
            format!("http://{}/", direct.address),
            false,
            None,
        ),
        route(
            "gateway, plain",
            format!("http://{PLAIN_HOST}/"),
            false,
            Some(0.8),
        ),
        route(
            "gateway, TLS unopened",
            format!("https://{PLAIN_HOST}/"),
            false,
            None,
        ),
        route(
            "gateway, TLS intercepted",
            format!("https://{OPENED_HOST}/"),
            true,
            Some(0.5),
        ),
    ];
    for _ in 0..ROUNDS {
        for route in &mut routes {
            let speed = download(&server, &sandbox, route, mib).await;
            route.speeds.push(speed.context(route.label)?);
        }
    }
    Ok(figures(&routes))
}

/// In MiB/s, as curl in the guest measures it.
async fn download(server: &Server, sandbox: &Sandbox, route: &Route, mib: u32) -> Result<f64> {
    let report = format!("%{{size_download}} %{{time_total}} %header{{{MARK}}}");
    // Trust is not what is measured, and the guest does not know the sink's root.
    let args = [
        "-fsS",
        "--insecure",
        "-o",
        "/dev/null",
        "-w",
        &report,
        &route.url,
    ];
    let printed = server.e2b.run(sandbox, "curl", &args).await?;
    let mut fields = printed.split_whitespace();
    let bytes: usize = fields.next().unwrap_or_default().parse()?;
    let seconds: f64 = fields.next().unwrap_or_default().parse()?;
    ensure!(bytes == mib as usize * MIB, "only {bytes} bytes came");
    let was_intercepted = fields.next().is_some();
    ensure!(
        was_intercepted == route.is_intercepted,
        "intercepted: {was_intercepted}"
    );
    Ok(f64::from(mib) / seconds)
}

/// The first route is the baseline.
fn figures(routes: &[Route]) -> Vec<Figure> {
    let speed = |route: &Route| median(&route.speeds);
    let speeds = routes
        .iter()
        .map(|route| Figure::new(route.label, speed(route), "MiB/s"));
    let ratios = routes.iter().skip(1).map(|route| {
        let ratio = speed(route) / speed(&routes[0]);
        let figure = Figure::new(format!("{}: ratio", route.label), ratio, "x");
        route.target.into_iter().fold(figure, Figure::with_target)
    });
    speeds.chain(ratios).collect()
}
