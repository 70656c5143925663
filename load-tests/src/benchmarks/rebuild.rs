//! A template's rebuild with nothing changed, against its first build.

use std::time::Instant;

use anyhow::{Result, bail};
use berth_sdk::{Client, NewBuild};

use super::milliseconds;
use crate::Options;
use crate::report::{Figure, Target, median};
use crate::server::Server;

const ROUNDS: usize = 5;
/// Small steps that need no network: slower ones would only flatter the ratio.
const DOCKERFILE: &str = r#"FROM base
WORKDIR /app
COPY <<EOF hello.c
int main(void) { return 0; }
EOF
RUN gcc -O2 -o hello hello.c
RUN python3 -m venv --without-pip venv
"#;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let server = Server::start(&options.berth, "scheduler.pool_target = 0").await?;
    // An installation's first snapshot also stores `base`, which is no cost of a build.
    build(&server.client, "warm-up", "FROM base").await?;
    let first = build(&server.client, "measured", DOCKERFILE).await?;
    let mut rebuilds = Vec::new();
    for _ in 0..ROUNDS {
        rebuilds.push(build(&server.client, "measured", DOCKERFILE).await?);
    }
    let rebuild = median(&rebuilds);
    Ok(vec![
        Figure::new("the first build", first, "ms"),
        Figure::new("a rebuild with nothing changed", rebuild, "ms"),
        Figure::new("that, of the first build", 100.0 * rebuild / first, "%")
            .with_target(Target::Under(10.0)),
    ])
}

pub async fn build(client: &Client, name: &str, dockerfile: &str) -> Result<f64> {
    let new = NewBuild {
        name: name.into(),
        dockerfile: dockerfile.into(),
        ..NewBuild::default()
    };
    let start = Instant::now();
    let id = client.start_build(&new).await?.id;
    if let Some(error) = client.follow_build(&id, |_| {}).await?.error {
        bail!("the build of {name} failed: {error}");
    }
    Ok(milliseconds(start))
}
