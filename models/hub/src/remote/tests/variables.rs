//! The standard variables.

use super::*;
use crate::remote::url::Url;

fn token(user: &User) -> Option<String> {
    Some(user.environment().token().unwrap()?.header.to_str().unwrap().into())
}

fn proxy_host(user: &User, url: &str) -> Option<String> {
    let proxy = proxy::choose(&user.environment(), &Url::parse(url).unwrap().origin);
    Some(proxy.unwrap()?.host().into())
}

#[test]
fn each_variable_for_the_cache_outranks_the_one_before() {
    let mut user = User::new().with("PART", "p").with("HF_HUB_CACHE", "");
    let home = user.home.path().to_owned();
    assert_eq!(user.environment().cache().unwrap(), home.join(".cache/huggingface/hub"));
    for (name, value, expected) in [
        ("XDG_CACHE_HOME", "~/x", home.join("x/huggingface/hub")),
        ("HF_HOME", "~", home.join("hub")),
        ("HUGGINGFACE_HUB_CACHE", "~/$PART/${PART}é", home.join("p/pé")),
        ("HF_HUB_CACHE", "$UNSET/${UNSET}/${a/$/~$", "$UNSET/${UNSET}/${a/$/~$".into()),
    ] {
        user = user.with(name, value);
        assert_eq!(user.environment().cache().unwrap(), expected);
    }
    let error = user.with("HF_HUB_CACHE", "~other/x").environment().cache().unwrap_err();
    assert!(error.to_string().contains("HF_HUB_CACHE is ~other/x"), "{error}");
}

#[test]
fn each_source_of_the_token_outranks_the_one_before() {
    let mut user = User::new();
    assert_eq!(token(&user), None);
    put(&user.home.path().join(".cache/huggingface/token"), "a\r\n");
    put(&user.home.path().join("other"), " b\n");
    assert_eq!(token(&user).unwrap(), "Bearer a");
    for (name, value, expected) in [
        ("HF_TOKEN_PATH", "~/other", "Bearer b"),
        ("HUGGING_FACE_HUB_TOKEN", "c", "Bearer c"),
        ("HF_TOKEN", "d\n", "Bearer d"),
    ] {
        user = user.with(name, value);
        assert_eq!(token(&user).unwrap(), expected);
    }
    assert_eq!(token(&user.with("HF_HUB_DISABLE_IMPLICIT_TOKEN", "Yes")), None);
}

#[test]
fn a_wrong_value_is_refused_by_name_without_its_secret() {
    let server = Server::with_files(model());
    for (name, value) in [
        ("HF_TOKEN", "secret\u{7}"),
        ("HF_TOKEN_PATH", "~/long"),
        ("HF_ENDPOINT", "ftp://me:secret@hub.test"),
        ("HF_HUB_ETAG_TIMEOUT", "-1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"),
        ("ALL_PROXY", "socks5://me:secret@proxy.test"),
    ] {
        let user = User::of(&server).with(name, value);
        put(&user.home.path().join("long"), "secret".repeat(4000));
        assert!(!user.expect_error(name).contains("secret"));
    }
    assert!(server.requests().is_empty());
}

#[test]
fn the_first_offline_variable_that_is_set_decides() {
    let user = User::new().with("TRANSFORMERS_OFFLINE", "true").with("HF_HUB_OFFLINE", "");
    assert_eq!(user.environment().offline(), Some("TRANSFORMERS_OFFLINE"));
    assert_eq!(user.with("HF_HUB_OFFLINE", "0").environment().offline(), None);
}

#[test]
fn an_endpoint_may_have_a_path_and_a_timeout_may_be_huge() {
    let server = Server::with_files(model());
    let user = User::new()
        .with("HF_ENDPOINT", &format!("{}/mirror/", server.origin))
        .with("HF_HUB_ETAG_TIMEOUT", &u64::MAX.to_string())
        .with("HF_HUB_DOWNLOAD_TIMEOUT", &"9".repeat(30));
    assert_eq!(user.read(folder::WEIGHTS), weights());
    assert_eq!(server.requests()[0].path, "/mirror/owner/model/resolve/main/config.json");
}

#[test]
fn a_proxy_is_chosen_by_scheme() {
    let user = User::new().with("HTTPS_PROXY", "secure.test:3128");
    assert_eq!(proxy_host(&user, "http://hub.test"), None);
    let user = user.with("ALL_PROXY", "http://all.test");
    assert_eq!(proxy_host(&user, "http://hub.test").unwrap(), "all.test");
    assert_eq!(proxy_host(&user, "https://hub.test").unwrap(), "secure.test");
    let user = user.with("https_proxy", "lower.test");
    assert_eq!(proxy_host(&user, "https://hub.test").unwrap(), "lower.test");
}

#[test]
fn requests_go_to_the_chosen_proxy() {
    let proxy = Server::new(|_| Response::new(403));
    let server = Server::with_files(model());
    User::of(&server).with("HTTPS_PROXY", &proxy.origin).fetch("main").unwrap();
    assert!(proxy.requests().is_empty());
    User::of(&server).with("HTTP_PROXY", &proxy.origin).expect_error("through the proxy");
    assert_eq!(proxy.requests()[0].method, "CONNECT");
}

#[test]
fn no_proxy_exempts_domains_ports_and_networks() {
    for (list, url, is_exempt) in [
        ("a.test, *", "https://hub.test", true),
        ("Hub.test", "https://cdn.hub.test", true),
        ("hub.test", "https://myhub.test", false),
        (".hub.test", "https://hub.test", false),
        ("*.hub.test", "https://cdn.hub.test", true),
        ("hub.test:443", "https://hub.test", true),
        ("hub.test:80,,", "https://hub.test", false),
        ("http://hub.test", "https://hub.test", false),
        ("192.0.2.0/24", "http://192.0.2.7:8080", true),
        ("192.0.2.0/30", "http://192.0.2.7", false),
        ("::1", "http://[::1]:8080", true),
        ("[::1]", "http://[::1]:8080", true),
    ] {
        let user = User::new().with("ALL_PROXY", "proxy.test").with("NO_PROXY", list);
        assert_eq!(proxy_host(&user, url).is_none(), is_exempt, "{list} for {url}");
    }
}
