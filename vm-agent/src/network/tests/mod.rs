//! The rules at work. Each test has namespaces of its own for the instance, the pod and the rest of the VPC.

mod guards;
mod services;
mod steering;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::thread::UnshareFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use vm_agent_proto::v1::PodSpec;

use super::rules::{Network, NetworkSettings};
use super::{Dialer, kernel};
use crate::namespaces::{on_own_thread, pin, unshare};
use crate::test_support::{Privilege, isolated, shell};

const ADDRESS: &str = "10.0.0.1";
const AGENT_PORT: u16 = 9440;
const METADATA: &str = "10.0.0.254:1338";
/// How long silence must last to count as a drop. On a slow machine that may hide a fault, but cannot invent one.
const SILENCE: Duration = Duration::from_millis(300);

/// A network namespace; by default the test's own.
#[derive(Clone, Default)]
struct Place(Option<PathBuf>);

struct World {
    network: Network,
    dir: PathBuf,
    instance: Place,
    pod: Place,
    /// It has 10.0.0.2, 10.0.0.3, fd00::2 and the metadata service's address, and is the instance's gateway.
    vpc: Place,
}

fn spec() -> PodSpec {
    PodSpec { ip: ADDRESS.into(), ..PodSpec::default() }
}

fn settings(dir: &Path) -> NetworkSettings {
    NetworkSettings {
        dir: dir.to_owned(),
        agent_port: AGENT_PORT,
        has_key_pair: true,
        zone: None,
        metadata: vec![METADATA.parse().unwrap()],
        uses_namespace: true,
    }
}

fn with_pod(spec: PodSpec, test: impl AsyncFnOnce(World)) {
    isolated(Privilege::Full, || {
        let dir = tempfile::tempdir().unwrap().keep();
        let file = dir.join("vpc");
        on_own_thread(|| unshare(UnshareFlags::NEWNET).and_then(|()| pin("net", &file))).unwrap().unwrap();
        shell(&format!(
            "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
             ip link set lo up; ip link add eth0 type veth peer name far netns {}; ip link set eth0 up
             ip address add {ADDRESS}/24 dev eth0; ip address add fd00::1/64 dev eth0 nodad
             ip route add default via 10.0.0.2; ip -6 route add default via fd00::2",
            file.display()
        ));
        let vpc = Place(Some(file));
        vpc.shell(
            "ip link set lo up; ip link set far up; ip address add fd00::2/64 dev far nodad
             for host in 2 3 254; do ip address add 10.0.0.$host/24 dev far; done",
        );
        let test = async {
            let network = Network::prepare(settings(&dir)).await.unwrap();
            network.apply_pod(&spec).await.unwrap();
            let pod = Place(settings(&dir).namespace().filter(|_| !spec.host_network));
            test(World { network, dir, instance: Place::default(), pod, vpc }).await;
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), test).await }).unwrap();
    });
}

impl Place {
    fn within<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> T {
        match &self.0 {
            Some(file) => kernel::in_namespace(file, work).unwrap(),
            None => work().unwrap(),
        }
    }

    fn shell(&self, script: &str) -> String {
        self.within(|| Ok(shell(script)))
    }

    fn udp(&self, address: &str) -> UdpSocket {
        let socket = self.within(|| std::net::UdpSocket::bind(address));
        socket.set_nonblocking(true).unwrap();
        UdpSocket::from_std(socket).unwrap()
    }

    /// Answers each byte, over TCP and UDP, with `answer`.
    fn serve(&self, address: &str, answer: u8) -> SocketAddr {
        let tcp = self.within(|| std::net::TcpListener::bind(address));
        tcp.set_nonblocking(true).unwrap();
        let (tcp, udp) = (TcpListener::from_std(tcp).unwrap(), self.udp(address));
        let converse = move |mut stream: TcpStream| async move {
            while stream.read_u8().await.is_ok() && stream.write_u8(answer).await.is_ok() {}
        };
        tokio::spawn(async move {
            let mut request = [0];
            loop {
                tokio::select! {
                    Ok((stream, _)) = tcp.accept() => drop(tokio::spawn(converse(stream))),
                    Ok((_, client)) = udp.recv_from(&mut request) => drop(udp.send_to(&[answer], client).await),
                }
            }
        });
        address.parse().unwrap()
    }

    async fn connect(&self, address: &str) -> io::Result<TcpStream> {
        Dialer { namespace: self.0.clone() }.connect(address).await
    }

    async fn ask(&self, address: &str) -> Result<u8, ErrorKind> {
        async { ask(&mut self.connect(address).await?).await }.await.map_err(|error| error.kind())
    }

    async fn ask_udp(&self, from: &str, address: &str) -> Result<u8, ErrorKind> {
        let client = self.udp(from);
        client.connect(address).await.unwrap();
        ask_udp(&client).await.map_err(|error| error.kind())
    }
}

async fn ask(stream: &mut TcpStream) -> io::Result<u8> {
    stream.write_u8(0).await?;
    stream.read_u8().await
}

async fn ask_udp(client: &UdpSocket) -> io::Result<u8> {
    let mut answer = [0];
    client.send(b"?").await?;
    client.recv(&mut answer).await.map(|_| answer[0])
}

async fn is_silent(work: impl Future) -> bool {
    tokio::time::timeout(SILENCE, work).await.is_err()
}
