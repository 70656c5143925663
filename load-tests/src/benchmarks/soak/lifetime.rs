//! The life of one sandbox. Most run a command and are killed; the rest take the other ways there are.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_sdk::{Command, Input, Keep, NewSandbox, Sandbox};
use tokio::time::timeout;

use crate::benchmarks::gateway::sites::{OPENED_HOST, PLAIN_HOST, Sites};
use crate::server::Server;

/// So many lifetimes in a row hold every kind.
pub const CYCLE: u32 = 50;
const FILE_BYTES: usize = 256 << 10;

pub async fn live(server: &Server, number: u32) -> Result<()> {
    let create = async || server.client.create(&NewSandbox::default()).await;
    match number % CYCLE {
        0 => pause_and_resume(create().await?).await,
        1 => expire(create().await?).await,
        2 | 27 => download(server).await,
        3 | 28 => copy_a_file(create().await?).await,
        4 | 29 => leave_a_command(create().await?).await,
        5 | 30 => hang_up(server, number / CYCLE).await,
        _ => {
            let sandbox = server.e2b.create(None).await?;
            server.e2b.run(&sandbox, "/bin/true", &[]).await?;
            server.e2b.kill(&sandbox).await
        }
    }
}

async fn pause_and_resume(sandbox: Sandbox) -> Result<()> {
    sandbox.pause(Keep::Everything).await?;
    sandbox.resume(Keep::Everything, None).await?;
    let output = sandbox.exec(Command::new("true")).await?;
    ensure!(output.status.success(), "a command failed after a resume");
    Ok(sandbox.kill().await?)
}

/// The round waits for its end.
async fn expire(sandbox: Sandbox) -> Result<()> {
    sandbox.set_timeout(Duration::from_secs(1)).await?;
    Ok(())
}

/// Plain, spliced and intercepted.
async fn download(server: &Server) -> Result<()> {
    let sandbox = server.e2b.create(Some(Sites::network())).await?;
    let script = format!(
        "curl -fsS --insecure http://{PLAIN_HOST}/ https://{PLAIN_HOST}/ https://{OPENED_HOST}/ \
         > /dev/null"
    );
    server.e2b.run(&sandbox, "sh", &["-c", &script]).await?;
    server.e2b.kill(&sandbox).await
}

async fn copy_a_file(sandbox: Sandbox) -> Result<()> {
    let content = vec![b'x'; FILE_BYTES];
    sandbox.write("/tmp/file", content.clone()).await?;
    ensure!(
        sandbox.read("/tmp/file").await? == content,
        "a file changed"
    );
    Ok(sandbox.kill().await?)
}

/// It is killed while a client still waits for output.
async fn leave_a_command(sandbox: Sandbox) -> Result<()> {
    let sleeper = Command::new("sleep").arg("600");
    let _attached = sandbox.spawn(sleeper, Input::None).await?;
    Ok(sandbox.kill().await?)
}

/// The client leaves a little later each time. A sandbox whose answer was already on its way is
/// left to its time-out.
async fn hang_up(server: &Server, cycle: u32) -> Result<()> {
    let patience = Duration::from_millis((1 + cycle % 20).into());
    let new = NewSandbox {
        timeout_seconds: Some(2),
        ..NewSandbox::default()
    };
    if let Ok(created) = timeout(patience, server.client.create(&new)).await {
        created?;
    }
    Ok(())
}
