//! Compiles the protocol, with no `protoc`.

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["agent.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .codec_path("crate::codec::LeanCodec")
        .skip_debug(["Blob", "Credential", "File", "Variable"].map(|secret| format!(".solopod.agent.v1.{secret}")))
        .compile_fds(descriptors)?;
    Ok(())
}
