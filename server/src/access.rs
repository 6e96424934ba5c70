//! Who may call: holders of a key, or with no keys, programs on this machine. Never a web page.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use isobit::{Error, Result};

use crate::error::{ApiError, ApiResult};

/// The number of the caller's key.
#[derive(Clone, Copy)]
pub(crate) struct Caller(u64);

impl Caller {
    /// The [scope in the cache](isobit::models::GenerateOptions::cache_scope) of this key with a request's salt.
    pub(crate) fn cache_scope(self, salt: Option<&str>) -> u64 {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.0.to_le_bytes()).update(salt.unwrap_or_default().as_bytes());
        u64::from_le_bytes(hasher.finalize().as_bytes().as_chunks().0[0])
    }
}

pub(crate) struct Access {
    /// Hashes compare in constant time.
    keys: Vec<blake3::Hash>,
}

impl Access {
    pub(crate) fn new(address: IpAddr, keys: &[String]) -> Result<Self> {
        if keys.is_empty() && !address.to_canonical().is_loopback() {
            return Err(Error::invalid(format!(
                "other machines can reach {address}, so it needs a key; set ISOBIT_API_KEY, or give --api-key-file"
            )));
        }
        Ok(Self { keys: keys.iter().map(|key| blake3::hash(key.as_bytes())).collect() })
    }

    /// A browser marks a page's requests with `Origin` or `Sec-Fetch-Site`. It may not if the page has pointed its own name
    /// at this machine, but that name is then the `Host`.
    pub(crate) fn refuse_browsers(&self, headers: &HeaderMap) -> ApiResult<()> {
        let forbidden =
            |message| Err(ApiError::new(StatusCode::FORBIDDEN, message).code("forbidden"));
        let is_from_site = headers.get("sec-fetch-site").is_some_and(|site| site != "none");
        if is_from_site || headers.contains_key(ORIGIN) {
            return forbidden("a web page cannot call this server");
        }
        if self.keys.is_empty()
            && !headers.get_all(HOST).iter().all(|host| is_loopback(host.as_bytes()))
        {
            return forbidden(
                "without an API key, the `Host` must be localhost or a loopback address",
            );
        }
        Ok(())
    }

    pub(crate) fn caller(&self, headers: &HeaderMap) -> ApiResult<Caller> {
        if self.keys.is_empty() {
            return Ok(Caller(0));
        }
        let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let given = value
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, key)| key.trim())
            .filter(|key| !key.is_empty())
            .map(|key| blake3::hash(key.as_bytes()));
        match self.keys.iter().position(|&key| Some(key) == given) {
            Some(number) => Ok(Caller(number as u64)),
            None => {
                let message = "give a valid API key, as `Authorization: Bearer KEY`";
                Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
            }
        }
    }
}

fn is_loopback(host: &[u8]) -> bool {
    let Ok(authority) = Authority::try_from(host) else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}
