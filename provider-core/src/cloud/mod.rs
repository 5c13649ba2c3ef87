//! What every caller of an AWS API needs: sorted errors, token buckets, retries and batches.
//!
//! All of it runs on tokio's clock, and none of it needs a service's SDK.

mod backoff;
mod batcher;
mod bucket;
mod error;
mod gate;
#[doc(hidden)]
pub mod iam;
mod listing;
mod valid_xml;

#[doc(hidden)]
pub use backoff::Backoff;
#[doc(hidden)]
pub use batcher::Batcher;
#[doc(hidden)]
pub use bucket::TokenBucket;
pub use error::{CloudError, ErrorClass};
pub use gate::Gate;
pub use listing::{all_pages, filter_values};
pub use valid_xml::ValidXml;
