//! The Rust client for Berth.
//!
//! ```no_run
//! use berth_sdk::{Client, Command, NewSandbox};
//!
//! # async fn example() -> berth_sdk::Result<()> {
//! let client = Client::from_env()?;
//! let sandbox = client.create(&NewSandbox::default()).await?;
//! sandbox.write("hello.py", "print(6 * 7)").await?;
//! let output = sandbox.exec(Command::new("python3").arg("hello.py")).await?;
//! assert_eq!(output.stdout, "42\n");
//! sandbox.kill().await
//! # }
//! ```
//!
//! Calls go over REST, except [`Sandbox::spawn`], which streams both ways over gRPC.
#![warn(missing_docs)]

mod approvals;
mod audit;
mod changes;
mod channel;
mod client;
mod command;
mod error;
mod files;
mod folder;
#[doc(hidden)]
pub mod fuzz;
mod hosts;
mod mcp;
mod observe;
mod policy;
mod pools;
mod process;
mod quotas;
mod sandbox;
mod secrets;
mod sign_in;
mod state;
mod teams;
mod templates;
mod tunnel;
mod volumes;
mod webhooks;

pub use approvals::{Approval, ApprovalScope, HeldTool};
pub use audit::{AuditFilter, AuditFormat, AuditRow, Verification};
pub use changes::{Changes, Commit, FileChange, Mode, Selection};
pub use client::Client;
pub use command::{Command, ExitStatus, Output, ProcessInfo};
pub use error::{Error, Result};
pub use files::{Download, FileInfo, FileKind};
pub use folder::{COPY_DIRECTORY, Copied, CopyOptions, Folder, Obstacle, Withheld};
pub use hosts::{Host, JoinToken};
pub use mcp::{
    McpAuthorization, McpProgram, McpRemote, McpServer, McpTool, McpTransport, NewMcpAuthorization,
};
pub use observe::{LogLine, Port, Sample};
pub use policy::{Decision, Policy};
pub use pools::Pool;
pub use process::{Event, Input, Process, ProcessInput, TerminalSize};
pub use quotas::{InUse, Quota, QuotaLimits, Usage, UsageFilter};
pub use sandbox::{Filter, NewSandbox, Sandbox, SandboxInfo};
pub use secrets::{Secret, SecretChange};
pub use sign_in::{BrowserLogin, Login, SignInLink};
pub use state::{Keep, Snapshot};
pub use teams::{CreatedKey, Key, Me, NewKey, Operator, Person, Team};
pub use templates::{Build, BuildLine, BuildProgress, NewBuild, RegistryLogin, Template};
pub use tunnel::Tunnel;
pub use volumes::{FileAttributes, Volume, VolumeEntry, VolumeEntryKind, VolumeInfo, VolumeMount};
pub use webhooks::{Webhook, WebhookDelivery};
