//! Protocol buffers, with little room set aside.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstDecoder, ProstEncoder};

/// A buffer grows to fit its messages. tonic would begin with 8 KiB, for each of an idle pod's streams.
const FIRST_BUFFER_BYTES: usize = 256;
/// Messages that are ready together are sent once they fill this much, as is tonic's default.
const FLUSH_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct LeanCodec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent: Message + 'static, Received: Message + Default + 'static> Codec for LeanCodec<Sent, Received> {
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = ProstDecoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(FIRST_BUFFER_BYTES, FLUSH_BYTES))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(FIRST_BUFFER_BYTES, FLUSH_BYTES))
    }
}
