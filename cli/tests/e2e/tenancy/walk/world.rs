//! A team that has one of everything, callers of every strength in it, and another team.

use std::collections::BTreeMap;

use berth_model::{Permission, Permissions};
use berth_sdk::{Client, Command, Keep, McpProgram, McpTransport, NewKey, Sandbox, SecretChange};
use serde_json::Value;

use super::call::Header;
use super::routes::LOG_FILTER;
use super::rule::with_parameters;
use crate::harness::{Berth, Mock, eventually};
use crate::tenancy::browser::http;
use crate::tenancy::sessions::signed_in;
use crate::tenancy::{long_lived, operator, person, text};

pub const TEAM: &str = "owners";
const OTHER_TEAM: &str = "strangers";
const HOST: &str = "api.example.test";
const VOLUME_MIB: u32 = 64;
const TEMPLATE: &str = "owned-template";
const CONTEXT: &str = "ownedcontext";
const ROLES: [&str; 4] = ["viewer", "member", "approver", "administrator"];

pub struct Actor {
    pub name: String,
    pub is_person: bool,
    pub permissions: Permissions,
    pub token: String,
}

impl Actor {
    pub fn headers(&self) -> Vec<Header> {
        vec![("authorization", format!("Bearer {}", self.token))]
    }
}

pub struct World {
    pub server: Berth,
    pub http: reqwest::Client,
    pub http2: reqwest::Client,
    /// What each placeholder of the rules stands for.
    pub objects: BTreeMap<&'static str, String>,
    /// Those that let their holder into one of the objects.
    pub object_tokens: Vec<String>,
    /// The same of the other team's objects, and those that were given to a reader.
    pub wrong_tokens: Vec<Header>,
    /// The weakest first.
    pub owners: Vec<Actor>,
    pub strangers: Vec<Actor>,
    /// An operator's.
    pub session: Vec<Header>,
    pub sandbox: Sandbox,
    _mock: Mock,
}

impl World {
    pub async fn start() -> Self {
        let mock = Mock::start(&[HOST]).await;
        let mut server =
            Berth::unstarted(&format!("[scheduler]\npool_target = 0\n{}", mock.config()));
        server.log_filter = Some(LOG_FILTER);
        server.start().await;
        let owners = populate(&server, TEAM).await;
        let strangers = populate(&server, OTHER_TEAM).await;
        let team = operator(&server).with_team(TEAM);
        let (sandbox, objects) = furnish(&team).await;
        let link = team.sign_in_link(None).await.unwrap();
        let (browser, session) = signed_in(&link.url).await;
        let mut world = Self {
            http: http().build().unwrap(),
            http2: http().http2_prior_knowledge().build().unwrap(),
            session: vec![
                ("cookie", browser.cookie_header()),
                ("berth-csrf", text(&session["csrf_token"]).to_owned()),
            ],
            object_tokens: Vec::new(),
            wrong_tokens: Vec::new(),
            server,
            objects,
            owners,
            strangers,
            sandbox,
            _mock: mock,
        };
        world.begin_a_build().await;
        world.gather_tokens().await;
        world
    }

    /// It is never started, so it costs nothing.
    async fn begin_a_build(&mut self) {
        let owner = self.owners.last().unwrap().headers();
        let (path, empty_tar) = (format!("/berth/v1/contexts/{CONTEXT}"), "\0".repeat(1024));
        assert_eq!(
            self.call("PUT", &path, &empty_tar, &owner).await.status,
            204
        );
        let answer = self
            .call("POST", "/v3/templates", r#"{"name":"unbuilt"}"#, &owner)
            .await;
        let build: Value = serde_json::from_str(&answer.body).unwrap();
        self.objects
            .insert("build", text(&build["buildID"]).to_owned());
        self.objects.insert("context", CONTEXT.to_owned());
    }

    async fn gather_tokens(&mut self) {
        let other_team = operator(&self.server).with_team(OTHER_TEAM);
        let other = other_team.create(&long_lived()).await.unwrap();
        let field = async |actors: &[Actor], path: String, name: &str| {
            let strongest = actors.last().unwrap().headers();
            let answer = self.call("GET", &path, "", &strongest).await;
            text(&serde_json::from_str::<Value>(&answer.body).unwrap()[name]).to_owned()
        };
        let path = |sandbox: &Sandbox| format!("/sandboxes/{}", sandbox.id());
        let own = field(&self.owners, path(&self.sandbox), "envdAccessToken").await;
        let foreign = field(&self.strangers, path(&other), "envdAccessToken").await;
        let volume = other_team
            .create_volume("theirs", Some(VOLUME_MIB))
            .await
            .unwrap();
        let path = |id: &str| format!("/volumes/{id}");
        let to_other_volume = field(&self.strangers, path(&volume.info().id), "token").await;
        // A viewer is given a volume's token too, but it opens no more than their own does.
        let viewers = field(&self.owners[..1], path(&self.objects["volume"]), "token").await;
        self.object_tokens = vec![own];
        self.wrong_tokens = vec![
            ("x-access-token", foreign),
            ("authorization", format!("Bearer {to_other_volume}")),
            ("authorization", format!("Bearer {viewers}")),
        ];
    }

    /// A rule's target or body with its placeholders filled in, and whether it names an object.
    pub fn fill(&self, template: &str) -> (String, bool) {
        let mut filled = template.to_owned();
        for (name, value) in &self.objects {
            filled = filled.replace(&format!("{{{name}}}"), value);
        }
        let names_an_object = filled != template;
        if template.contains("/{") {
            filled = with_parameters(&filled, |name| name.strip_prefix('=').expect(template));
        }
        (filled, names_an_object)
    }
}

/// Makes a team with a key of each scope and without each scope, and a person of each role.
async fn populate(server: &Berth, name: &str) -> Vec<Actor> {
    operator(server).create_team(name).await.unwrap();
    let (team, mut actors) = (operator(server).with_team(name), Vec::new());
    let scopes = Vec::from_iter(Permission::ALL.into_iter().filter(|one| one.is_scope()));
    let all_but = |left_out: &Permission| {
        Vec::from_iter(scopes.iter().copied().filter(|one| one != left_out))
    };
    for scopes in [Vec::new()].into_iter().chain(scopes.iter().map(all_but)) {
        let request = NewKey {
            scopes: Some(scopes.iter().map(Permission::to_string).collect()),
            ..NewKey::default()
        };
        actors.push(Actor {
            name: format!("a key of {name} with the scopes {scopes:?}"),
            is_person: false,
            permissions: Permissions::of_scopes(&scopes),
            token: team.create_key(&request).await.unwrap().key,
        });
    }
    for role in ROLES {
        actors.push(Actor {
            name: format!("the {role} of {name}"),
            is_person: true,
            permissions: Permissions::of_role(role.parse().unwrap()),
            token: person(server, name, &format!("{role}@{name}.test"), role).await,
        });
    }
    actors
}

async fn furnish(team: &Client) -> (Sandbox, BTreeMap<&'static str, String>) {
    let policy = format!(
        "egress.default = ['{HOST}']\negress.rules = [{{ host = '{HOST}', action = 'ask' }}]\n\
         approvals.timeout_seconds = 3600"
    );
    team.apply_policy(&policy).await.unwrap();
    let sandbox = team.create(&long_lived()).await.unwrap();
    sandbox.write("dir/file", "private").await.unwrap();
    let snapshot = sandbox.snapshot(None, Keep::FilesOnly).await.unwrap();
    sandbox
        .snapshot(Some(TEMPLATE), Keep::FilesOnly)
        .await
        .unwrap();
    let volume = team.create_volume("owned", Some(VOLUME_MIB)).await.unwrap();
    volume.write("/file", "private").await.unwrap();
    let request = Command::new("curl").arg(format!("https://{HOST}/"));
    sandbox.start(request).await.unwrap();
    let held = async || team.approvals().await.unwrap().pop();
    let approval = eventually("a request to be held", held).await;

    let change = SecretChange {
        value: Some("value".to_owned()),
        ..SecretChange::default()
    };
    let secret = team.set_secret("OWNERS_SECRET", &change).await.unwrap();
    let (url, events) = (format!("https://{HOST}/"), ["sandbox.paused".to_owned()]);
    let webhook = team.add_webhook(&url, &events).await.unwrap();
    let program = McpTransport::Stdio(McpProgram {
        command: vec!["cat".to_owned()],
        ..McpProgram::default()
    });
    let server = team.add_mcp_server("owned-server", &program).await.unwrap();
    let objects = [
        ("sandbox", sandbox.id().to_owned()),
        ("snapshot", snapshot.id),
        ("template", TEMPLATE.to_owned()),
        ("volume", volume.info().id.clone()),
        ("approval", approval.id),
        ("secret", secret.name),
        ("webhook", webhook.id),
        ("server", server.name),
        ("key", team.keys().await.unwrap().remove(0).id),
        ("person", team.people().await.unwrap().remove(0).name),
        ("team", team.me().await.unwrap().team.id),
    ];
    (sandbox, objects.into())
}
