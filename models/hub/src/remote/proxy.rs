//! The proxy for an origin, chosen as Python's `httpx` chooses it. `ureq`'s own choice takes no
//! account of the scheme.

use std::net::IpAddr;

use isobit_core::{Error, Result};
use ureq::Proxy;

use super::environment::Environment;
use super::url::{Origin, Url};

pub(super) fn choose(environment: &Environment, origin: &Origin) -> Result<Option<Proxy>> {
    if let Some((_, exempt)) = variable(environment, "no")
        && exempt.split(',').any(|entry| exempts(entry.trim(), origin))
    {
        return Ok(None);
    }
    let chosen = variable(environment, origin.scheme).or_else(|| variable(environment, "all"));
    let Some((name, mut address)) = chosen else { return Ok(None) };
    if !address.contains("://") {
        address.insert_str(0, "http://");
    }
    // The value is not shown, since it may hold a password.
    let proxy = Url::parse(&address).and_then(|_| Proxy::new(&address).ok());
    proxy.map(Some).ok_or_else(|| {
        Error::invalid(format!(
            "{name} is not the address of an http:// or https:// proxy; correct it, or add {} to \
             NO_PROXY",
            origin.host
        ))
    })
}

/// The name and value of `{prefix}_proxy`. The lower-case name wins, even if its value is empty.
fn variable(environment: &Environment, prefix: &str) -> Option<(String, String)> {
    let mut name = format!("{prefix}_proxy");
    if !environment.is_defined(&name) {
        name.make_ascii_uppercase();
        // In a CGI program this one comes from a header of the request.
        if name == "HTTP_PROXY" && environment.is_defined("REQUEST_METHOD") {
            return None;
        }
    }
    let value = environment.text(&name)?;
    Some((name, value))
}

/// Whether an entry of `NO_PROXY` covers `origin`.
fn exempts(entry: &str, origin: &Origin) -> bool {
    let entry = entry.to_ascii_lowercase();
    let entry = match entry.split_once("://") {
        Some((scheme, rest)) if scheme == origin.scheme || scheme == "all" => rest,
        Some(_) => return false,
        None => &entry,
    };
    let entry = entry.trim_end_matches('/');
    if let Some((network, bits)) = entry.split_once('/') {
        return is_in_network(&origin.host, network, bits).unwrap_or(false);
    }
    let host = match entry.rsplit_once(':') {
        Some((host, port)) if address(entry).is_none() => {
            if port.parse() != Ok(origin.port) {
                return false;
            }
            host
        }
        _ => entry,
    };
    if let Some(own) = address(&origin.host) {
        return host == "*" || address(host) == Some(own);
    }
    let domain = host.trim_start_matches('*');
    if domain.is_empty() {
        return host == "*";
    }
    if domain.starts_with('.') {
        return origin.host.ends_with(domain);
    }
    origin.host == domain || origin.host.ends_with(&format!(".{domain}"))
}

fn address(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    bare.unwrap_or(host).parse().ok()
}

fn is_in_network(host: &str, network: &str, bits: &str) -> Option<bool> {
    let shared_bits = match (address(host)?, address(network)?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= bits.parse().ok()?)
}
