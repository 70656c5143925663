//! Chooses the driver. A demand for one is met or refused; only `auto` falls back.

use std::path::Path;
use std::sync::Arc;

use berth_model::Isolation;

use super::firecracker::{self, FirecrackerConfig, FirecrackerDriver};
use super::gvisor::GvisorDriver;
use super::{Driver, DriverContext, DriverError, MachineId};
use crate::IsolationChoice;

/// Gives the driver and the reason for it. `root_image` is what the test VM boots.
pub async fn select(
    choice: IsolationChoice,
    context: DriverContext,
    config: FirecrackerConfig,
    root_image: &Path,
) -> Result<(Arc<dyn Driver>, String), DriverError> {
    firecracker::remove_stale_spares(&context).await?;
    let firecracker = async {
        let driver = FirecrackerDriver::new(context.clone(), config).await?;
        driver.probe(root_image).await?;
        Ok(Arc::new(driver) as Arc<dyn Driver>)
    };
    let gvisor = async { Ok(Arc::new(GvisorDriver::new(context.clone()).await?) as _) };
    choose(choice, firecracker, gvisor).await
}

/// Neither attempt does anything until it is awaited.
async fn choose<D>(
    choice: IsolationChoice,
    firecracker: impl Future<Output = Result<D, DriverError>>,
    gvisor: impl Future<Output = Result<D, DriverError>>,
) -> Result<(D, String), DriverError> {
    if choice == IsolationChoice::Gvisor {
        return Ok((gvisor.await?, "as asked".into()));
    }
    let why_not = match firecracker.await {
        Ok(driver) => return Ok((driver, "a test VM booted".into())),
        Err(error) => format!("Firecracker cannot run: {error}"),
    };
    if choice == IsolationChoice::Firecracker {
        return Err(DriverError::Unusable(why_not));
    }
    match gvisor.await {
        Ok(driver) => Ok((driver, why_not)),
        Err(error) => Err(DriverError::Unusable(format!(
            "{why_not}. Nor can gVisor: {error}"
        ))),
    }
}

/// Removes machines that an earlier host agent left, without booting or fetching anything.
pub async fn remove_machines(
    isolation: Isolation,
    context: DriverContext,
    ids: &[&MachineId],
) -> Result<(), DriverError> {
    match isolation {
        Isolation::Firecracker => {
            for id in ids.iter().copied().chain([&MachineId::probe()]) {
                firecracker::remove(&context, id).await?;
            }
            firecracker::remove_stale_spares(&context).await?;
        }
        Isolation::Gvisor if ids.is_empty() => {}
        Isolation::Gvisor => {
            let driver = GvisorDriver::new(context).await?;
            for id in ids {
                driver.remove(id).await?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use IsolationChoice::{Auto, Firecracker, Gvisor};

    use super::*;

    async fn outcome(choice: IsolationChoice, working: &[&str]) -> String {
        let attempt = |name: &'static str| async move {
            let broken = DriverError::Unusable(format!("no {name}"));
            working.contains(&name).then_some(name).ok_or(broken)
        };
        match choose(choice, attempt("kvm"), attempt("runsc")).await {
            Ok((driver, reason)) => format!("{driver}, since {reason}"),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn only_auto_falls_back_and_it_says_why() {
        let why_not = "Firecracker cannot run: no kvm";
        let cases = [
            (Auto, &["kvm", "runsc"][..], "kvm, since a test VM booted"),
            (Auto, &["runsc"], &format!("runsc, since {why_not}")),
            (Auto, &[], &format!("{why_not}. Nor can gVisor: no runsc")),
            (Firecracker, &["runsc"], why_not),
            (Gvisor, &["kvm", "runsc"], "runsc, since as asked"),
            (Gvisor, &["kvm"], "no runsc"),
        ];
        for (choice, working, expected) in cases {
            assert_eq!(outcome(choice, working).await, expected);
        }
    }
}
