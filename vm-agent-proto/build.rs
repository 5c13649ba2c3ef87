//! Compiles the protocol, with no `protoc`.

fn main() -> anyhow::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["agent.proto"], ["proto"])?;
    let secrets = ["Blob", "Credential", "EnvRequest", "File", "Variable"];
    tonic_prost_build::configure()
        .bytes(".")
        .build_transport(false)
        .codec_path("crate::codec::LeanCodec")
        .skip_debug(secrets.map(|secret| format!(".solopod.agent.v1.{secret}")))
        .compile_fds(descriptors)?;
    Ok(())
}
