//! Keeps one odd tag from making a whole listing unreadable.

use aws_smithy_runtime_api::client::interceptors::Intercept;
use aws_smithy_runtime_api::client::interceptors::context::BeforeDeserializationInterceptorContextMut;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::config_bag::ConfigBag;
use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use crate::BoxError;

/// An SDK interceptor that replaces the characters which XML cannot carry in each reply.
///
/// Anyone who may tag a resource can put one there, and the SDK would refuse every page that lists that resource.
#[derive(Clone, Copy, Debug)]
pub struct ValidXml;

impl ValidXml {
    /// Whether XML 1.0 can carry this character.
    pub fn allows(character: char) -> bool {
        matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
    }
}

impl Intercept for ValidXml {
    fn name(&self) -> &'static str {
        "ValidXml"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let body = context.response_mut().take_body();
        let whole = async move { Ok::<_, BoxError>(Frame::data(replace_invalid(body.collect().await?.to_bytes()))) };
        *context.response_mut().body_mut() = SdkBody::from_body_1_x(StreamBody::new(futures::stream::once(whole)));
        Ok(())
    }
}

fn replace_invalid(xml: Bytes) -> Bytes {
    // Replies run to megabytes and are nearly always plain ASCII.
    if xml.is_ascii() && !xml.iter().any(|&byte| byte < b' ' && !ValidXml::allows(byte.into())) {
        return xml;
    }
    String::from_utf8_lossy(&xml).replace(|character| !ValidXml::allows(character), "\u{fffd}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_xml_cannot_carry_is_replaced() {
        assert_eq!(replace_invalid("<a>é\t\n🦀</a>".into()), "<a>é\t\n🦀</a>");
        assert_eq!(replace_invalid("a\u{ffff}b\u{fffe}".into()), "a\u{fffd}b\u{fffd}");
        assert_eq!(replace_invalid("a\0\x1b".into()), "a\u{fffd}\u{fffd}");
    }
}
