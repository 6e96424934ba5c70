//! Requests. Redirects are followed here and not by `ureq`, because each hop has its own proxy, and
//! its own answer to whether it gets the token.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use isobit_core::Result;
use ureq::http::{Method, Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::{Environment, Token};
use super::retry::{self, Failure};
use super::url::{Origin, Url};
use super::{failed, proxy};

const MAX_REDIRECTS: usize = 20;

pub(super) struct Http<'a> {
    agent: Agent,
    environment: &'a Environment,
    endpoint: Url,
    token: Option<Token>,
    head_timeout: Duration,
    get_timeout: Duration,
}

/// The answer at the end of any redirects.
pub(super) struct Reply {
    response: Response<Body>,
    pub(super) origin: Origin,
    /// The last commit that it or a redirect before it named.
    pub(super) commit: Option<String>,
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        let value = self.response.headers().get(name)?.to_str().ok()?;
        (!value.is_empty()).then_some(value)
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.header(name)?.parse().ok()
    }

    pub(super) fn into_body(self) -> impl Read {
        self.response.into_body().into_reader()
    }

    /// Whether this is a redirect that describes the file, which storage would not do.
    fn describes_file(&self, target: &Url) -> bool {
        let has = |name| self.header(name).is_some();
        let leaves = target.origin != self.origin;
        self.commit.is_some() && (has("x-linked-etag") || (leaves && has("etag")))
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

    /// The address of a percent-encoded path on the hub.
    pub(super) fn url(&self, path: &str) -> Result<Url> {
        let url = self.endpoint.append(path);
        url.ok_or_else(|| failed("the file's address is too long; check HF_ENDPOINT"))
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

    /// Requests `url`, from byte `from` if that is given. Errors call it `what`.
    pub(super) fn follow(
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
                return Err(Failure::Transient(failed(message), retry::requested_wait(&reply)));
            }
            if !status.is_redirection() {
                return Ok(reply);
            }
            let location = reply.response.headers().get("location");
            let Some(target) = location.and_then(|location| url.join(location.as_bytes())) else {
                let problem = format!("{} redirects {what} to no valid address", url.origin);
                return Err(failed(format!("{problem}; check HF_ENDPOINT")).into());
            };
            if method == Method::HEAD && reply.describes_file(&target) {
                return Ok(reply);
            }
            url = target;
            commit = reply.commit;
        }
        let problem = format!("the hub redirects {what} more than {MAX_REDIRECTS} times");
        Err(failed(format!("{problem}; check HF_ENDPOINT")).into())
    }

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
            let fail = |remedy| failed(format!("{problem} ({}); {remedy}", cause(&error)));
            if is_tls(&error) {
                return fail("if it has its own certificate, set SSL_CERT_FILE").into();
            }
            Failure::Transient(fail("check the network, or give a folder"), None)
        })
    }
}

fn is_tls(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Io(error) => error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
        other => matches!(other, ureq::Error::Tls(_) | ureq::Error::Rustls(_)),
    }
}

/// What went wrong, without the addresses and headers that some of `ureq`'s errors quote.
fn cause(error: &ureq::Error) -> String {
    match error {
        ureq::Error::Io(error) => error.to_string(),
        ureq::Error::Timeout(_) => {
            "timed out: see HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT".into()
        }
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_)
        | ureq::Error::Tls(_)
        | ureq::Error::Rustls(_) => error.to_string(),
        _ => "the answer is not valid HTTP".into(),
    }
}

/// The same for an error from reading a body.
pub(super) fn body_cause(error: io::Error) -> String {
    cause(&error.into())
}
