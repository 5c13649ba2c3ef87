//! Reads one repository on one server, by the OCI distribution protocol.

use image_reference::{Digest, Target};
use parking_lot::Mutex;
use reqwest::header::{ACCEPT, HeaderName, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use url::Url;
use vm_agent_proto::v1::Credential;

use super::auth::Challenge;
use super::digest::has_digest;
use super::error::PullError;
use super::manifest::{self, Descriptor};
use super::transport::{self, Retries, Transport, successful};

const MAX_TOKEN_BYTES: u64 = 1 << 20;

#[derive(Clone)]
enum Auth {
    None,
    Password,
    Token(String),
}

pub(super) struct Repository<'a> {
    transport: &'a Transport,
    server: &'a Url,
    name: &'a str,
    credential: Option<&'a Credential>,
    auth: Mutex<Auth>,
}

impl<'a> Repository<'a> {
    pub(super) fn new(
        transport: &'a Transport,
        server: &'a Url,
        name: &'a str,
        credential: Option<&'a Credential>,
    ) -> Self {
        Self { transport, server, name, credential, auth: Mutex::new(Auth::None) }
    }

    /// Asks with HEAD, which Docker Hub does not count as a pull. `None` if a GET must tell: some servers send no
    /// digest, some do not know HEAD, and only a GET's refusal says why.
    pub(super) async fn digest_of(&self, target: &Target) -> Result<Option<Digest>, PullError> {
        let (url, mut retries) = (self.url("manifests", &target.to_string()), Retries::default());
        let response = loop {
            match self.request(Method::HEAD, &url, Some((ACCEPT, manifest::MEDIA_TYPES.into()))).await {
                Ok(response) => break response,
                Err(error @ PullError::Refused { .. }) if !error.is_transient() => return Ok(None),
                Err(error) => retries.after(error).await?,
            }
        };
        Ok(match target {
            Target::Digest(digest) => Some(digest.clone()),
            Target::Tag(_) => {
                let header = response.headers().get("docker-content-digest");
                header.and_then(|digest| digest.to_str().ok()?.to_owned().try_into().ok())
            }
        })
    }

    /// A manifest or an index, checked against its digest if it was asked for by one.
    pub(super) async fn manifest(&self, target: &Target) -> Result<Vec<u8>, PullError> {
        let url = self.url("manifests", &target.to_string());
        let body = self.document(&url, manifest::MEDIA_TYPES, "manifest", manifest::MAX_MANIFEST_BYTES).await?;
        match target {
            Target::Digest(digest) if !has_digest(&body, digest) => Err(PullError::Mismatch(digest.clone())),
            _ => Ok(body),
        }
    }

    pub(super) fn blob_url(&self, blob: &Descriptor) -> Url {
        self.url("blobs", &blob.digest.to_string())
    }

    pub(super) async fn config(&self, url: &Url, config: &Descriptor) -> Result<Vec<u8>, PullError> {
        let body = self.document(url, "*/*", "configuration", manifest::MAX_CONFIG_BYTES).await?;
        if has_digest(&body, &config.digest) { Ok(body) } else { Err(PullError::Mismatch(config.digest.clone())) }
    }

    pub(super) fn transport(&self) -> &Transport {
        self.transport
    }

    fn url(&self, kind: &str, reference: &str) -> Url {
        let mut url = self.server.clone();
        url.set_path(&format!("{}/v2/{}/{kind}/{reference}", self.server.path().trim_end_matches('/'), self.name));
        url
    }

    async fn document(&self, url: &Url, accept: &str, what: &'static str, limit: u64) -> Result<Vec<u8>, PullError> {
        let mut retries = Retries::default();
        loop {
            let attempt = async {
                transport::read(self.request(Method::GET, url, Some((ACCEPT, accept.into()))).await?, what, limit).await
            };
            match attempt.await {
                Ok(body) => return Ok(body),
                Err(error) => retries.after(error).await?,
            }
        }
    }

    /// Meets a challenge whenever one comes, since a token can run out during a pull.
    pub(super) async fn request(
        &self,
        method: Method,
        url: &Url,
        header: Option<(HeaderName, String)>,
    ) -> Result<Response, PullError> {
        let auth = self.auth.lock().clone();
        let response = self.send(&method, url, header.as_ref(), &auth).await?;
        let asker = response.url().clone();
        if asker.origin() != self.server.origin() {
            // A vanity name redirects to a registry that wants a token even for public images. Only the server itself
            // may say where the password goes, so that token is asked for without it.
            let name = asker.path().strip_prefix("/v2/").and_then(|path| path.rsplitn(3, '/').nth(2));
            if name.is_none() && response.status() == StatusCode::FORBIDDEN {
                // This is storage, not a registry, so no other login would help.
                let (server, storage) = (transport::host(self.server), transport::host(&asker));
                return Err(PullError::Protocol(format!(
                    "{server} redirects to {storage}, which answered 403 Forbidden"
                )));
            }
            let Some(Challenge::Bearer(realm)) = challenge(&response, name.unwrap_or(self.name)) else {
                return successful(response).await;
            };
            let auth = Auth::Token(self.token(&realm, &Auth::None).await?);
            return successful(self.send(&method, &asker, header.as_ref(), &auth).await?).await;
        }
        let auth = match challenge(&response, self.name) {
            Some(Challenge::Bearer(realm)) => Auth::Token(self.token(&realm, &Auth::Password).await?),
            Some(Challenge::Basic) if self.credential.is_some() => Auth::Password,
            _ => return successful(response).await,
        };
        *self.auth.lock() = auth.clone();
        successful(self.send(&method, url, header.as_ref(), &auth).await?).await
    }

    async fn send(
        &self,
        method: &Method,
        url: &Url,
        header: Option<&(HeaderName, String)>,
        auth: &Auth,
    ) -> Result<Response, PullError> {
        let prepare = |mut request: RequestBuilder, trusted: bool| {
            if let Some((name, value)) = header {
                request = request.header(name, value);
            }
            match (auth, self.credential) {
                (Auth::Password, Some(user)) if trusted => request.basic_auth(&user.username, Some(&user.password)),
                (Auth::Token(token), _) if trusted => request.bearer_auth(token),
                _ => request,
            }
        };
        self.transport.send(method, self.server, url, prepare).await
    }

    async fn token(&self, realm: &Url, auth: &Auth) -> Result<String, PullError> {
        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }

        let response = successful(self.send(&Method::GET, realm, None, auth).await?).await?;
        let body = transport::read(response, "token", MAX_TOKEN_BYTES).await?;
        // The parser's error is left out, because it can quote the token.
        let grant = serde_json::from_slice::<Grant>(&body).ok();
        let token = grant.and_then(|it| it.token.into_iter().chain(it.access_token).find(|token| !token.is_empty()));
        token.ok_or_else(|| PullError::Protocol(format!("{} sent no token", transport::host(realm))))
    }
}

fn challenge(response: &Response, repository: &str) -> Option<Challenge> {
    if response.status() != StatusCode::UNAUTHORIZED {
        return None;
    }
    let headers = response.headers().get_all(WWW_AUTHENTICATE);
    headers.iter().find_map(|header| Challenge::parse(header.to_str().ok()?, repository))
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::extract::RawQuery;
    use axum::http::HeaderMap;
    use axum::response::{IntoResponse, Redirect};
    use axum::routing::get;
    use reqwest::header::{AUTHORIZATION, HOST};
    use tokio::net::TcpListener;

    use super::*;

    async fn serve(router: Router) -> Url {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(listener, router).into_future());
        url
    }

    #[tokio::test]
    async fn a_refusal_by_storage_is_not_blamed_on_the_login() {
        let storage = serve(Router::new().route("/bucket", get(|| async { StatusCode::FORBIDDEN }))).await;
        let target = storage.join("/bucket?signature=secret").unwrap();
        let redirect = move || std::future::ready(Redirect::temporary(target.as_str()));
        let server = serve(Router::new().route("/v2/app/manifests/1", get(redirect))).await;

        let client = Transport::default();
        let error =
            Repository::new(&client, &server, "app", None).manifest(&Target::Tag("1".into())).await.unwrap_err();
        let (from, to) = (transport::host(&server), transport::host(&storage));
        assert_eq!(error.to_string(), format!("{from} redirects to {to}, which answered 403 Forbidden"));
    }

    #[tokio::test]
    async fn a_registry_behind_a_redirect_gets_its_token_and_never_the_password() {
        let token = |RawQuery(query): RawQuery, headers: HeaderMap| async move {
            assert_eq!(query.as_deref(), Some("scope=repository%3Aowner%2Fapp%3Apull"));
            assert!(!headers.contains_key(AUTHORIZATION));
            r#"{"token": "anonymous"}"#
        };
        let manifest = |headers: HeaderMap| async move {
            if headers.get(AUTHORIZATION).is_some_and(|given| given == "Bearer anonymous") {
                return "content".into_response();
            }
            let challenge = format!(r#"Bearer realm="http://{}/token""#, headers[HOST].to_str().unwrap());
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, challenge)]).into_response()
        };
        let real = Router::new().route("/token", get(token)).route("/v2/owner/app/manifests/1", get(manifest));
        let target = serve(real).await.join("/v2/owner/app/manifests/1").unwrap();
        let redirect = move || std::future::ready(Redirect::temporary(target.as_str()));
        let vanity = serve(Router::new().route("/v2/app/manifests/1", get(redirect))).await;

        let (transport, credential) =
            (Transport::default(), Credential { username: "u".into(), password: "p".into(), ..Credential::default() });
        let repository = Repository::new(&transport, &vanity, "app", Some(&credential));
        assert_eq!(repository.manifest(&Target::Tag("1".into())).await.unwrap(), b"content");
    }
}
