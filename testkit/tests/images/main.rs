//! The agent's image store against the test registry and against the CNCF's `docker-registry`.

#![cfg(test)]

mod distribution;
mod machine;
mod prefetch;
mod pulls;
