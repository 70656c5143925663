//! Teams, people, keys, the ways in which people sign in, and the policy above all teams.
//!
//! Every change is written together with its audit event. One that takes a right away then has
//! every replica forget what it knows of credentials.

mod keys;
mod oidc;
mod organisation;
mod people;
mod sign_in;
mod teams;

use berth_model::limits;
use berth_model::tenancy::MAX_PERSON_NAME_BYTES;

pub use self::keys::NewKey;
pub(crate) use self::keys::new_key;
pub use self::oidc::{Oidc, OidcOutcome, OidcPurpose, OidcSettings, OidcStart};
pub use self::sign_in::SignInLink;
pub use self::teams::Me;
use crate::{Error, PageRequest};

/// For a listing in order of name: the name to start after, and the limit.
fn by_name(page: PageRequest) -> Result<(String, u32), Error> {
    let (limit, after) = (page.checked_limit()?, page.token.unwrap_or_default());
    limits::check_text("the page token", &after, MAX_PERSON_NAME_BYTES)?;
    Ok((after, limit))
}
