//! Signing in through a real provider: `oidc-provider`, which `infra/setup.sh --tests` installs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use reqwest::{Method, Response, Url};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::browser::{Browser, destination};
use super::{operator, text, trail};
use crate::harness::{Berth, Cli, PATIENCE, berth};

const SCRIPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../tests/node/identity-provider.js"
);
const CALLBACK: &str = "/berth/v1/oidc/callback";
/// With characters that Basic authentication must encode.
const CLIENT_SECRET: &str = "s3cret:with+odd/signs=";
const GROUPS: &str = "operator_groups = ['platform']
groups = [
    { group = 'engineers', team = 'web', role = 'member' },
    { group = 'leads', team = 'web', role = 'administrator' },
    { group = 'engineers', team = 'zoo', role = 'viewer' },
    { group = 'engineers', team = 'not-made-yet', role = 'viewer' },
]";

struct Company {
    server: Berth,
    scratch: TempDir,
    _provider: Child,
}

async fn first_line(stream: impl AsyncRead + Unpin) -> String {
    let mut lines = BufReader::new(stream).lines();
    let line = timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap();
    line.expect("the program said nothing; has `infra/setup.sh --tests` been run?")
}

impl Company {
    async fn start() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let mut node = Command::new("node");
        node.arg(SCRIPT).arg(scratch.path().join("provider.json"));
        node.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut provider = node
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let issuer = first_line(provider.stdout.as_mut().unwrap()).await;
        let config = format!(
            "[scheduler]\npool_target = 0\n[oidc]\nissuer = '{issuer}/'\nclient_id = 'berth'\n\
             client_secret = '{CLIENT_SECRET}'\n{GROUPS}"
        );
        let server = Berth::private(&config).await;
        for team in ["web", "zoo"] {
            operator(&server).create_team(team).await.unwrap();
        }
        Self {
            server,
            scratch,
            _provider: provider,
        }
    }

    /// Sets what the provider says of its one account.
    fn account(&self, login: &str, email: &str, groups: &[&str]) {
        let settings = json!({
            "redirect_uri": self.url(CALLBACK),
            "client_secret": CLIENT_SECRET,
            "accounts": { login: { "email": email, "email_verified": true, "groups": groups } },
        });
        let file = self.scratch.path().join("provider.json");
        fs::write(file, settings.to_string()).unwrap();
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.server.url())
    }

    async fn console(&self, login: &str) -> (Browser, Response) {
        let start = self.url("/berth/v1/oidc/start?return_to=/console/audit");
        let (mut browser, callback) = at_provider(&start, login).await;
        let response = browser.get(callback.as_str()).await;
        (browser, response)
    }

    async fn me(&self, browser: &mut Browser) -> Value {
        let response = browser.get(&self.url("/berth/v1/me")).await;
        response.json().await.unwrap()
    }

    /// `berth ARGS…` on somebody's laptop.
    fn laptop(&self, args: &[&str]) -> Cli {
        berth(args).env("XDG_CONFIG_HOME", self.scratch.path())
    }

    /// Runs `berth login` with a browser that only prints, and does what it asks for.
    async fn log_in(&self, login: &str, flags: &[&str]) {
        let cli = self.laptop(&[&["login", self.server.url()], flags].concat());
        let mut child = cli.env("BROWSER", "true").command.spawn().unwrap();
        let asked = first_line(child.stderr.as_mut().unwrap()).await;
        let start = asked.split(' ').find(|word| word.starts_with("http"));
        let (mut browser, callback) = at_provider(start.expect(&asked), login).await;
        let response = browser.get(callback.as_str()).await;
        if let Some(listener) = destination(&response) {
            assert!(flags.is_empty() && listener.host_str() == Some("127.0.0.1"));
            let stray = listener.join("/?code=wrong").unwrap();
            let stray = browser.get(stray.as_str());
            assert!(stray.await.text().await.unwrap().contains("could not"));
            let page = browser.get(listener.as_str()).await.text().await.unwrap();
            assert!(page.contains("You are signed in"), "{page}");
        } else {
            let page = response.text().await.unwrap();
            let code = page.lines().last().unwrap();
            // Whoever sees the code, and did not start this sign-in, gets nothing for it.
            for path in ["/berth/v1/tokens", "/berth/v1/session"] {
                let request = browser.request(Method::POST, &self.url(path));
                let response = browser.send(request.json(&json!({ "code": code }))).await;
                assert_eq!(response.status(), 401);
            }
            let pasted = format!(" {code} \r\n");
            let input = child.stdin.as_mut().unwrap();
            input.write_all(pasted.as_bytes()).await.unwrap();
        }
        let output = timeout(PATIENCE, child.wait_with_output()).await;
        let output = output.unwrap().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

/// Fills in the provider's two forms in a new browser, and gives the URL that leads back.
async fn at_provider(start: &str, login: &str) -> (Browser, Url) {
    let (mut browser, leads_back) = (Browser::new(), |url: &Url| url.path() == CALLBACK);
    let response = browser.get(start).await;
    let mut page = browser.follow(response, leads_back).await;
    for prompt in ["login", "consent"] {
        assert_eq!(page.status(), 200, "{:?}", page.text().await);
        let form = [("prompt", prompt), ("login", login), ("password", "any")];
        let request = browser.request(Method::POST, page.url().as_str());
        let response = browser.send(request.form(&form)).await;
        page = browser.follow(response, leads_back).await;
    }
    (browser, destination(&page).unwrap())
}

#[tokio::test]
async fn people_sign_in_through_the_provider_and_their_groups_decide_their_roles() {
    let company = Company::start().await;
    roles_follow_groups(&company).await;
    nobody_else_gets_in(&company).await;
    the_command_line_signs_in_and_out(&company).await;
}

async fn roles_follow_groups(company: &Company) {
    company.account("ada", "Ada@example.test", &["engineers", "leads"]);
    let (mut first, response) = company.console("ada").await;
    let landing = destination(&response).unwrap();
    assert_eq!(landing.as_str(), company.url("/console/audit"));
    let me = company.me(&mut first).await;
    assert_eq!(
        [&me["actor"], &me["team"]["name"], &me["role"]],
        ["person:ada@example.test", "web", "administrator"]
    );
    assert_eq!(me["teams"][1]["role"], "viewer");
    assert!(me["operator"] == false && me["expires_at"].is_string());

    // The next sign-in changes the earlier session too, and a new address changes no name.
    company.account("ada", "lovelace@example.test", &["engineers"]);
    company.console("ada").await;
    assert_eq!(company.me(&mut first).await["role"], "member");
    company.account("ada", "ada@example.test", &["platform"]);
    company.console("ada").await;
    assert_eq!(company.me(&mut first).await["operator"], true);

    company.account("ada", "ada@example.test", &["alumni"]);
    let (_, refusal) = company.console("ada").await;
    assert_eq!(refusal.status(), 403);
    assert!(refusal.text().await.unwrap().contains("none of its groups"));
    assert_eq!(company.me(&mut first).await["code"], "unauthenticated");
    let expected = [
        "team.create person:admin ok",
        "person.set system ok",
        "person.sign_in person:ada@example.test ok",
        "person.set system ok",
        "person.sign_in person:ada@example.test ok",
        "person.remove system ok",
    ];
    assert_eq!(trail(&company.server, "web").await, expected);
}

async fn nobody_else_gets_in(company: &Company) {
    let web = operator(&company.server).with_team("web");
    web.set_role("bob@example.test", "approver").await.unwrap();
    company.account("bob", "bob@example.test", &["engineers"]);
    let (mut bob, callback) = at_provider(&company.url("/berth/v1/oidc/start"), "bob").await;
    let mut replay = bob.clone();
    let mut elsewhere = Browser::new();
    elsewhere.get(&company.url("/berth/v1/oidc/start")).await;
    for browser in [&mut Browser::new(), &mut elsewhere] {
        assert_eq!(browser.get(callback.as_str()).await.status(), 401);
    }
    assert_eq!(bob.get(callback.as_str()).await.status(), 303);
    assert_eq!(company.me(&mut bob).await["role"], "approver");
    assert_eq!(replay.get(callback.as_str()).await.status(), 401);

    for taken in ["bob@example.test", "admin"] {
        company.account("namesake", taken, &["engineers"]);
        let (_, refusal) = company.console("namesake").await;
        assert!(refusal.text().await.unwrap().contains("another account's"));
    }
    let away = company.url("/berth/v1/oidc/start?return_to=@other.test");
    assert_eq!(Browser::new().get(&away).await.status(), 400);
}

async fn the_command_line_signs_in_and_out(company: &Company) {
    company.account("cy", "cy@example.test", &["engineers"]);
    let (file, laptop) = (company.scratch.path().join("berth/login.json"), |args| {
        company.laptop(args)
    });
    company.log_in("cy", &["--no-browser"]).await;
    let me = laptop(&["whoami"]).json().await;
    assert_eq!(
        [&me["actor"], &me["role"]],
        ["person:cy@example.test", "member"]
    );
    let mode = fs::metadata(&file).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let misled = laptop(&["ls"]).env("BERTH_URL", "http://127.0.0.1:1");
    assert!(misled.fails().await.contains("you are signed in at"));

    laptop(&["team", "use", "zoo"]).ok().await;
    company.log_in("cy", &[]).await;
    assert_eq!(laptop(&["whoami"]).json().await["role"], "viewer");
    let there = laptop(&["whoami", "--team", "web"]).json().await;
    assert_eq!(there["role"], "member");

    let saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    laptop(&["logout"]).ok().await;
    assert!(laptop(&["whoami"]).fails().await.contains("berth login"));
    let stale = company.server.cli(&["whoami"]);
    let stale = stale.env("BERTH_TOKEN", text(&saved["token"]));
    assert!(stale.fails().await.contains("revoked"));

    let link = company.server.cli(&["console"]).ok().await;
    let me = laptop(&["login"]).arg(link.trim()).json().await;
    assert_eq!(me["actor"], "person:admin");
}
