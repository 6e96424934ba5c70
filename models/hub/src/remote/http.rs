//! HTTP requests to the hub.
//!
//! Redirects are followed here and not by `ureq`, because each hop has its own proxy, and only a hop to the hub's own
//! origin may carry the token.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use isobit_core::{Error, Result};
use ureq::http::{Method, Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::{AccessToken, Environment};
use super::retry::{self, Failure};
use super::url::{Origin, Url};
use super::{io_error, proxy};

const MAX_REDIRECTS: usize = 20;

/// A connection pool, with the endpoint, the token and the timeouts that the environment gives.
pub(super) struct Http<'a> {
    agent: Agent,
    environment: &'a Environment,
    endpoint: Url,
    token: Option<AccessToken>,
    head_timeout: Duration,
    get_timeout: Duration,
}

/// The response at the end of any redirects.
pub(super) struct Reply {
    response: Response<Body>,
    /// The server that sent the response.
    pub(super) origin: Origin,
    /// The last `X-Repo-Commit` of the response and the redirects before it.
    pub(super) commit: Option<String>,
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// A header's value, unless it is missing, empty or not ASCII.
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        let value = self.response.headers().get(name)?.to_str().ok()?;
        if value.is_empty() { None } else { Some(value) }
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    pub(super) fn into_body(self) -> impl Read {
        self.response.into_body().into_reader()
    }

    /// Whether this redirect carries the file's metadata. The hub sends a large file's commit and hash as it redirects
    /// to storage, which knows neither, so a `HEAD` request stops here.
    fn describes_file(&self, target: &Url) -> bool {
        let has = |name| self.header(name).is_some();
        let changes_origin = target.origin != self.origin;
        self.commit.is_some() && (has("x-linked-etag") || (changes_origin && has("etag")))
    }
}

impl<'a> Http<'a> {
    pub(super) fn new(environment: &'a Environment) -> Result<Self> {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[allow(
            deprecated,
            reason = "the successor, with post-quantum key exchange, is a far larger C build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .accept_encoding("identity")
            .user_agent(concat!("isobit/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            agent: config.build().into(),
            environment,
            endpoint: environment.endpoint()?,
            token: environment.token()?,
            head_timeout: environment.timeout("HF_HUB_ETAG_TIMEOUT")?,
            get_timeout: environment.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    /// The URL of a percent-encoded path on the hub.
    pub(super) fn url(&self, path: &str) -> Result<Url> {
        let url = self.endpoint.append(path);
        url.ok_or_else(|| io_error("the file's address is too long; check HF_ENDPOINT"))
    }

    /// Whether text from a server repeats the token.
    pub(super) fn reveals_token(&self, text: &str) -> bool {
        let header = self.token.as_ref().and_then(|token| token.header.to_str().ok());
        header
            .and_then(|header| header.strip_prefix("Bearer "))
            .is_some_and(|token| text.contains(token))
    }

    /// What to do about a refusal, given the token that was sent.
    pub(super) fn token_advice(&self) -> String {
        match &self.token {
            Some(token) => format!("check that the token in {} has access", token.source),
            None if self.environment.withholds_token() => {
                "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, so that HF_TOKEN is sent".into()
            }
            None => "set HF_TOKEN to a token that has access".into(),
        }
    }

    /// Requests `url` once, and follows any redirects. `from` asks for the bytes from that offset on, and `what` names
    /// the resource in errors.
    pub(super) fn request(
        &self,
        method: &Method,
        url: &Url,
        from: Option<u64>,
        what: &str,
    ) -> Result<Reply, Failure> {
        let mut url = url.clone();
        let mut commit = None;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(method, &url, from, what)?;
            let mut reply = Reply { response, origin: url.origin.clone(), commit: None };
            reply.commit = reply.header("x-repo-commit").map(String::from).or(commit);
            let status = reply.status();
            if retry::is_transient(&reply) {
                let message = format!("{} answered {status} for {what}; try later", url.origin);
                let retry_after = retry::retry_after(&reply);
                return Err(Failure::Transient { error: io_error(message), retry_after });
            }
            if !status.is_redirection() {
                return Ok(reply);
            }
            let location = reply.response.headers().get("location");
            let Some(target) = location.and_then(|location| url.join(location.as_bytes())) else {
                let problem = format!("{} redirects {what} to no valid address", url.origin);
                return Err(io_error(problem).with_remedy("check HF_ENDPOINT").into());
            };
            if method == Method::HEAD && reply.describes_file(&target) {
                return Ok(reply);
            }
            url = target;
            commit = reply.commit;
        }
        let problem = format!("the hub redirects {what} more than {MAX_REDIRECTS} times");
        Err(io_error(problem).with_remedy("check HF_ENDPOINT").into())
    }

    /// Makes one hop of a request.
    fn send(
        &self,
        method: &Method,
        url: &Url,
        from: Option<u64>,
        what: &str,
    ) -> Result<Response<Body>, Failure> {
        let is_head = method == Method::HEAD;
        let mut request =
            if is_head { self.agent.head(&url.uri) } else { self.agent.get(&url.uri) };
        if let Some(token) = &self.token
            && url.origin == self.endpoint.origin
        {
            request = request.header("authorization", token.header.clone());
        }
        if let Some(from) = from {
            request = request.header("range", format!("bytes={from}-"));
        }
        let proxy = proxy::choose(self.environment, &url.origin)?;
        let route = if proxy.is_some() { " through the proxy" } else { "" };
        let timeout = Some(if is_head { self.head_timeout } else { self.get_timeout });
        let request = request
            .config()
            .proxy(proxy)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .build();
        request.call().map_err(|error| {
            let problem = format!("cannot reach the hub at {}{route} for {what}", url.origin);
            if is_tls(&error) {
                let remedy = "if it has its own certificate, set SSL_CERT_FILE";
                return Failure::Permanent(network_error(&problem, error).with_remedy(remedy));
            }
            let remedy = "check the network, or give a folder";
            Failure::transient(network_error(&problem, error).with_remedy(remedy))
        })
    }
}

fn is_tls(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error) => error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
        other => matches!(other, ureq::Error::Tls(_) | ureq::Error::Rustls(_)),
    }
}

/// The error `problem (cause)`.
///
/// Some of `ureq`'s errors quote URLs and headers, which may hold secrets. Only the kinds that do not are shown, or
/// kept as the source.
pub(super) fn network_error(problem: &str, error: ureq::Error) -> Error {
    let because = |cause: &dyn Display| io_error(format!("{problem} ({cause})"));
    match error {
        ureq::Error::Io(source) => because(&source).with_source(source),
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_)
        | ureq::Error::Tls(_)
        | ureq::Error::Rustls(_) => because(&error).with_source(error),
        ureq::Error::Timeout(_) => {
            because(&"timed out: see HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT")
        }
        _ => because(&"the answer is not valid HTTP"),
    }
}
