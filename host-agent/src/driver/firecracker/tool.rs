//! Runs the host's programs that make disks and unpack the kernel.

use std::time::Duration;

use tokio::process::Command;
use tokio::time::timeout;

use super::output::printable;
use crate::driver::DriverError;

/// The slowest of them downloads the kernel.
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// Gives what the program printed.
pub async fn run(action: &'static str, command: &mut Command) -> Result<Vec<u8>, DriverError> {
    let program = command.as_std().get_program().display().to_string();
    let message = match timeout(TIME_LIMIT, command.kill_on_drop(true).output()).await {
        Ok(Ok(output)) if output.status.success() => return Ok(output.stdout),
        Ok(Ok(output)) => {
            let complaint = printable(&String::from_utf8_lossy(&output.stderr));
            format!("{program} failed ({}): {complaint}", output.status)
        }
        Ok(Err(error)) => format!("{program} cannot be run: {error}; see `berth doctor`"),
        Err(_) => format!("{program} did not end within {TIME_LIMIT:?}"),
    };
    Err(DriverError::Runtime { action, message })
}
