//! The proxy for an origin, chosen as Python's `httpx` chooses it. `ureq`'s own choice takes no
//! account of the scheme.

use std::net::IpAddr;

use isobit_core::{Error, Result};
use ureq::Proxy;

use super::environment::Environment;
use super::url::{Origin, Url};

/// The proxy for requests to `origin`, or `None` to connect directly.
pub(super) fn choose(environment: &Environment, origin: &Origin) -> Result<Option<Proxy>> {
    if let Some(no_proxy) = ProxyVariable::read(environment, "no")
        && no_proxy.value.split(',').any(|entry| exempts(entry.trim(), origin))
    {
        return Ok(None);
    }
    let variable = ProxyVariable::read(environment, origin.scheme)
        .or_else(|| ProxyVariable::read(environment, "all"));
    let Some(ProxyVariable { name, value: mut address }) = variable else { return Ok(None) };
    if !address.contains("://") {
        address.insert_str(0, "http://");
    }
    if Url::parse(&address).is_some()
        && let Ok(proxy) = Proxy::new(&address)
    {
        return Ok(Some(proxy));
    }
    // The value is not shown, since it may hold a password.
    Err(Error::invalid(format!(
        "{name} is not the address of an http:// or https:// proxy; correct it, or add {} to NO_PROXY",
        origin.host
    )))
}

struct ProxyVariable {
    name: String,
    value: String,
}

impl ProxyVariable {
    /// Reads `{prefix}_proxy`. The lower-case name wins over the upper-case one, even if its value is empty.
    fn read(environment: &Environment, prefix: &str) -> Option<Self> {
        let mut name = format!("{prefix}_proxy");
        if !environment.is_defined(&name) {
            name.make_ascii_uppercase();
            // In a CGI program, `HTTP_PROXY` comes from a header of the request, and so cannot be trusted.
            if name == "HTTP_PROXY" && environment.is_defined("REQUEST_METHOD") {
                return None;
            }
        }
        let value = environment.text(&name)?;
        Some(Self { name, value })
    }
}

/// Whether an entry of `NO_PROXY` covers `origin`. After an optional scheme, an entry is a network in CIDR notation, or
/// `*`, an IP address or a domain, each with an optional port.
fn exempts(entry: &str, origin: &Origin) -> bool {
    let entry = entry.to_ascii_lowercase();
    let entry = match entry.split_once("://") {
        Some((scheme, rest)) if scheme == origin.scheme || scheme == "all" => rest,
        Some(_) => return false,
        None => &entry,
    };
    let entry = entry.trim_end_matches('/');
    if let Some((network, prefix_len)) = entry.split_once('/') {
        return is_in_network(&origin.host, network, prefix_len).unwrap_or(false);
    }
    let host = match entry.rsplit_once(':') {
        // The colons of a bare IPv6 address do not start a port.
        Some((host, port)) if parse_ip(entry).is_none() => {
            if port.parse() != Ok(origin.port) {
                return false;
            }
            host
        }
        _ => entry,
    };
    if let Some(ip) = parse_ip(&origin.host) {
        return host == "*" || parse_ip(host) == Some(ip);
    }
    let domain = host.trim_start_matches('*');
    if domain.is_empty() {
        return host == "*";
    }
    // With a leading dot, only subdomains match.
    if domain.starts_with('.') {
        return origin.host.ends_with(domain);
    }
    origin.host == domain || origin.host.ends_with(&format!(".{domain}"))
}

fn parse_ip(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    bare.unwrap_or(host).parse().ok()
}

/// `None` if either address or the prefix length is malformed, or the addresses are of different families.
fn is_in_network(host: &str, network: &str, prefix_len: &str) -> Option<bool> {
    let shared_bits = match (parse_ip(host)?, parse_ip(network)?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= prefix_len.parse().ok()?)
}
