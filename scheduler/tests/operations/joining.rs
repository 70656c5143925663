//! Joining, and what a host's certificate lets it do. These calls go over real TLS.

use std::sync::Arc;
use std::time::Duration;

use berth_model::{HostId, JoinToken, SnapshotId};
use berth_proto::host::control_client::ControlClient;
use berth_proto::host::ledger_client::LedgerClient;
use berth_proto::host::membership_client::MembershipClient;
use berth_proto::host::*;
use berth_proto::transport::{self, Credentials, Peer};
use rcgen::{KeyPair, PublicKeyData};
use tokio::net::TcpListener;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::rig::Rig;

struct Joiner {
    id: HostId,
    key: KeyPair,
    token: JoinToken,
    credentials: Arc<Credentials>,
    server: String,
}

async fn token(rig: &Rig) -> JoinToken {
    let issued = rig.scheduler.join_token(&rig.admin().await, None).await;
    issued.unwrap().0.parse().unwrap()
}

impl Joiner {
    async fn with(rig: &Rig, token: JoinToken) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = listener.local_addr().unwrap().to_string();
        let (scheduler, listener) = (
            rig.scheduler.clone(),
            rig.scheduler.fleet_listener(listener),
        );
        tokio::spawn(async move { scheduler.serve_control(listener.unwrap()).await });
        let key = KeyPair::generate().unwrap();
        let credentials = Credentials::new(&token.authority, key.serialized_der()).unwrap();
        Self {
            id: HostId::random(),
            key,
            token,
            credentials,
            server,
        }
    }

    async fn joined(rig: &Rig) -> Self {
        let joiner = Self::with(rig, token(rig).await).await;
        joiner.join().await.unwrap();
        joiner
    }

    fn channel(&self) -> Channel {
        transport::tls_channel(&self.server, &self.credentials, &Peer::ControlPlane).unwrap()
    }

    fn control(&self) -> ControlClient<Channel> {
        ControlClient::new(self.channel())
    }

    async fn join(&self) -> Result<(), Status> {
        let request = JoinRequest {
            host: self.id.to_string(),
            name: "joiner".into(),
            secret: self.token.secret.to_vec().into(),
            public_key: self.key.subject_public_key_info().into(),
        };
        let issued = MembershipClient::new(self.channel()).join(request).await?;
        self.credentials
            .set_certificate(&issued.get_ref().certificate);
        Ok(())
    }

    async fn renew_as(&self, host: HostId) -> Result<HostCertificate, Status> {
        let host = host.to_string();
        Ok(self
            .control()
            .renew(HostRequest { host })
            .await?
            .into_inner())
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Status>, code: Code, words: &str) {
    let status = outcome.err().expect("the call should have been refused");
    assert!(
        status.code() == code && status.message().contains(words),
        "{status:?}"
    );
}

#[tokio::test]
async fn a_token_admits_one_host_once_and_only_to_its_own_fleet() {
    let (rig, other_fleet) = tokio::join!(Rig::fleet(), Rig::fleet());
    let first = Joiner::with(&rig, token(&rig).await).await;
    assert_refused(
        first.renew_as(first.id).await,
        Code::Unauthenticated,
        "certificate",
    );
    first.join().await.unwrap();
    first.join().await.unwrap();
    let second = Joiner::with(&rig, first.token.clone()).await;
    assert_refused(
        second.join().await,
        Code::PermissionDenied,
        "used or expired",
    );

    let mut usurper = Joiner::with(&rig, token(&rig).await).await;
    for taken in [first.id, rig.host.id] {
        usurper.id = taken;
        assert_refused(usurper.join().await, Code::PermissionDenied, "lost its key");
    }
    usurper.id = HostId::random();
    rig.sql("UPDATE join_tokens SET expires_at = now()").await;
    assert_refused(
        usurper.join().await,
        Code::PermissionDenied,
        "used or expired",
    );

    let misled = Joiner::with(&other_fleet, token(&rig).await).await;
    assert!(transport::was_never_sent(&misled.join().await.unwrap_err()));
    assert_eq!(
        rig.trail()
            .await
            .iter()
            .filter(|row| row.starts_with("host.join"))
            .count(),
        2
    );
}

#[tokio::test]
async fn a_renewed_certificate_works_until_the_host_is_removed() {
    let rig = Rig::fleet().await;
    let host = Joiner::joined(&rig).await;
    let renewed = host.renew_as(host.id).await.unwrap();
    host.credentials.set_certificate(&renewed.certificate);
    assert_ne!(
        host.renew_as(host.id).await.unwrap().certificate,
        renewed.certificate
    );

    rig.scheduler
        .remove_host(&rig.admin().await, "joiner", false)
        .await
        .unwrap();
    assert_refused(
        host.renew_as(host.id).await,
        Code::PermissionDenied,
        "was removed",
    );
    let rejoining = Joiner {
        token: token(&rig).await,
        ..host
    };
    assert_refused(
        rejoining.join().await,
        Code::PermissionDenied,
        "was removed",
    );
}

#[tokio::test]
async fn a_host_acts_only_for_its_own_sandboxes() {
    let rig = Rig::fleet().await;
    let sandbox = rig.sandbox().await;
    let (started, host) = (rig.host.held(&sandbox).unwrap(), Joiner::joined(&rig).await);
    let (own, others) = (host.id.to_string(), rig.host.id.to_string());

    let report = rig.host.compose_report();
    assert_refused(
        host.control().report(report.clone()).await,
        Code::PermissionDenied,
        "only for itself",
    );
    let local_socket = HostReport {
        host: own.clone(),
        ..report
    };
    assert_refused(
        host.control().report(local_socket).await,
        Code::InvalidArgument,
        "HOST:PORT",
    );
    assert_refused(
        host.renew_as(rig.host.id).await,
        Code::PermissionDenied,
        "only for itself",
    );
    for (claimed, code) in [(&others, Code::PermissionDenied), (&own, Code::NotFound)] {
        let request = GetRulesRequest {
            host: claimed.clone(),
            sandbox: started.sandbox.clone(),
        };
        assert_refused(host.control().get_rules(request).await, code, "");
    }

    let (store, snapshot) = (rig.scheduler.store(), SnapshotId::random());
    store
        .begin_snapshot(sandbox.team, snapshot, Duration::from_secs(600))
        .await
        .unwrap();
    for (writer, allowed) in [(rig.host.id, false), (host.id, true)] {
        store.assign_snapshot(snapshot, writer).await.unwrap();
        let mut ledger = LedgerClient::new(host.channel());
        let pin = PinChunksRequest {
            host: own.clone(),
            snapshot: snapshot.to_string(),
            ..Default::default()
        };
        assert_eq!(ledger.pin_chunks(pin).await.is_ok(), allowed);
        let commit = ImageRequest {
            host: own.clone(),
            image: snapshot.to_string(),
        };
        assert_eq!(ledger.commit_image(commit).await.is_ok(), allowed);
    }

    let event = AuditEvent {
        id: uuid::Uuid::new_v4().to_string(),
        team: started.team,
        sandbox: sandbox.id.to_string(),
        kind: "forged".into(),
        detail_json: "{}".into(),
        grant: started.audit_grant,
        ..Default::default()
    };
    let shipment = ShipAuditRequest {
        host: own,
        events: vec![event],
    };
    host.control().ship_audit(shipment).await.unwrap();
    assert!(!rig.trail().await.concat().contains("forged"));
}
