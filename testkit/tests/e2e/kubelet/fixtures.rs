//! The images and the objects that generated pods refer to.

use serde_json::{Value, json};
use tar::EntryType;
use testkit::registry::{Image, Layer, Registry};

pub const HOST: &str = "generated.test";

const ANSWER: &str = r#"#!/bin/sh
while read -r line && [ ${#line} -gt 1 ]; do :; done
printf 'HTTP/1.1  200\nServed by: us\nPolicy: one;\n\ttwo\n\n'
"#;

/// `plain`, `app` and `forms`, whose entrypoint is `observe.sh`.
pub fn registry() -> Registry {
    let programs = Layer::new().file("observe", 0o755, include_str!("observe.sh")).dir("www", 0o755);
    let programs = programs.file("www/index.html", 0o644, "up").file("www/answer", 0o755, ANSWER);
    let plain = Image::busybox().unwrap().layer(programs).entrypoint(["/observe"]);
    let files = Layer::new()
        .file("etc/passwd", 0o644, "root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n")
        .file("etc/group", 0o644, "root:x:0:\nwheel:x:10:root\napp:x:2345:\nextra:x:3456:app\n")
        .owner(1234, 2345)
        .dir("home/app", 0o755)
        .dir("data", 0o2775)
        .file("data/seed", 0o644, "seed")
        .symlink("data/link", "seed");
    let app = plain.clone().layer(files).user("app").working_dir("/home/app").stop_signal("SIGUSR1");
    let app = app.env("MODE", "image").env("EMPTY", "").volume("/data").volume("/state/");
    let lower = Layer::new().dir("image", 0o755).dir("image/kept", 0o1777).file("image/gone", 0o644, "");
    let lower = lower.dir("image/emptied", 0o755).file("image/emptied/old", 0o644, "");
    let registry = Registry::new();
    registry.push("plain", "1", &plain);
    registry.push("app", "1", &app);
    registry.push("forms", "1", &plain.layer(lower).layer(Layer::verbatim(odd_archive())));
    registry
}

/// Forms of tar that builders write, ending at the last byte of its last file.
fn odd_archive() -> Vec<u8> {
    let leading_map = format!("{:\0<512}abcd", "2\n1\n2\n5\n2\n");
    let version_1 = [("GNU.sparse.major", "1"), ("GNU.sparse.minor", "0"), ("GNU.sparse.realsize", "9")];
    let version_1 = [&version_1[..], &[("GNU.sparse.name", "image/sparse-1")]].concat();
    let version_0 = [("GNU.sparse.size", "9"), ("GNU.sparse.numblocks", "2"), ("GNU.sparse.map", "1,2,5,2")];
    let renamed = [
        ("SCHILY.xattr.user.a", "\n14 path=wrong\n"),
        ("path", "image/renamed"),
        ("mtime", "7.25"),
        ("uid", "3000000"),
    ];
    let mut archive = tar::Builder::new(Vec::new());
    for (records, kind, path, mode, content) in [
        (&version_1[..], EntryType::Regular, "image/GNUSparseFile.0/sparse-1", 0o644, &*leading_map),
        (&version_0, EntryType::Regular, "image/sparse-0", 0o644, "abcd"),
        (&renamed, EntryType::Regular, "image/short", 0o4755, "text"),
        (&[("mtime", "-5")], EntryType::Regular, "image/kept/early", 0o644, ""),
        (&[("linkpath", "image/sparse-0")], EntryType::Link, "image/linked", 0o664, ""),
        (&[("linkpath", "../nowhere")], EntryType::Symlink, "image/implied/dangling", 0o777, ""),
        (&[], EntryType::Fifo, "image/pipe", 0o640, ""),
        (&[], EntryType::Regular, "image/.wh.gone", 0, ""),
        (&[], EntryType::Regular, "image/emptied/.wh..wh..opq", 0, ""),
        (&[], EntryType::Regular, "image/last", 0o644, "whole"),
    ] {
        archive.append_pax_extensions(records.iter().map(|(key, value)| (*key, value.as_bytes()))).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1_700_000_000);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    let bytes = archive.get_ref();
    bytes[..bytes.len() - 512 + "whole".len()].to_owned()
}

pub fn objects() -> [Value; 3] {
    let settings = json!({"app.conf": "one\ntwo\n", "MODE": "fast", "1st-key": "odd name", "EMPTY": ""});
    let keys = json!({"password": "p$(MODE)$$w", "tls.key": "first\nsecond\n"});
    let ports = json!([{"name": "main-port", "port": 5432}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    [
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": settings, "binaryData": {"binary": "YmluYXJ5"}}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": keys}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "my-db"}, "spec": {"ports": ports}}),
    ]
}
