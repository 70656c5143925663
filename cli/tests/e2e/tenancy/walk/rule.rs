//! Reads `rules.txt`, whose head describes it.

use berth_model::Permission;

const FILE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/e2e/tenancy/walk/rules.txt"
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    Public,
    Token,
    Person,
    Holder(Permission),
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub method: &'static str,
    /// With its query.
    pub target: &'static str,
    pub who: Who,
    pub body: String,
}

pub fn all() -> Vec<Rule> {
    let lines = std::fs::read_to_string(FILE)
        .unwrap()
        .leak()
        .lines()
        .map(str::trim);
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(parse).collect()
}

fn parse(line: &'static str) -> Rule {
    let words = Vec::from_iter(line.split_whitespace());
    let [method, target, who, body @ ..] = words.as_slice() else {
        panic!("a rule needs a method, a path and who may call it: {line}");
    };
    let who = match *who {
        "public" => Who::Public,
        "token" => Who::Token,
        "person" => Who::Person,
        permission => Who::Holder(permission.parse().expect(line)),
    };
    Rule {
        method,
        target,
        who,
        body: body.join(" "),
    }
}

/// A path with each parameter replaced.
pub fn with_parameters(path: &str, replace: impl Fn(&str) -> &str) -> String {
    let segments = path.split('/').map(|segment| {
        let name = segment
            .strip_prefix('{')
            .and_then(|rest| rest.strip_suffix('}'));
        name.map_or(segment, &replace)
    });
    Vec::from_iter(segments).join("/")
}

impl Rule {
    pub fn covers(&self, method: &str, path: &str) -> bool {
        let shape = |path| with_parameters(path, |_| "{}");
        let own = self.target.split('?').next().unwrap();
        (self.method == method || self.method == "*") && shape(own) == shape(path)
    }
}
