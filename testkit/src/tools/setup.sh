#!/bin/sh
# Gets the programs that the sandbox needs; with `kubelet`, `tests`, `vms`, `arm` or `image`, also those that they need.
# A program that is already in the cache folder or on PATH is left alone.
set -eu

KUBERNETES=1.34.3
ETCD=3.6.5
COREDNS=1.12.1
HELM=3.19.0
IAM_SIMULATE=0.1.173
DEBIAN_PROGRAMS=docker-cli,docker.io,haproxy,iptables,postgresql-17,rsyslog

cache=${XDG_CACHE_HOME:-$HOME/.cache}/solopod
missing=

say() { printf 'set-up: %s\n' "$*" >&2; }
lack() { missing="$missing
  - $*"; }

# Looks where `testkit::tools` looks, in the same order.
locate() (
  PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
  for folder in "$cache"/*/bin; do
    if [ -x "$folder/$1" ]; then echo "$folder/$1" && return; fi
  done
  command -v "$1"
)

have() {
  for program; do locate "$program" >/dev/null || return 1; done
}

have_kubernetes() {
  have kube-apiserver kube-scheduler kube-controller-manager kubectl &&
    "$(locate kube-apiserver)" --version | grep -qF "v${KUBERNETES%.*}."
}

have_static_busybox() { have busybox && ! ldd "$(locate busybox)" >/dev/null 2>&1; }

# from_conda FOLDER PACKAGE...
from_conda() {
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  prefix=$cache/$1 && shift
  say "getting $* from conda-forge"
  rm -rf "$prefix"
  "$conda" create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
    { rm -rf "$prefix" && return 1; }
}

# download URL CHECKSUMS_URL: leaves the checked file in $work.
download() {
  name=${1##*/}
  say "downloading $name"
  curl --fail --location --progress-bar --output "$work/$name" "$1" || return 1
  # The list is either one bare checksum or lines of a checksum and a name.
  wanted=$(curl --fail --location --silent --show-error "$2" |
    awk -v name="$name" 'NF == 1 || $2 ~ name "$" { print $1; exit }')
  [ "$(sha256sum <"$work/$name")" = "$wanted  -" ] || { say "$name does not match its published checksum" && return 1; }
}

# keep FOLDER FILE...: moves finished programs into the cache.
keep() {
  folder=$cache/$1/bin && shift
  mkdir -p "$folder" && chmod +x "$@" && mv "$@" "$folder"
}

# from_archive FOLDER URL CHECKSUMS_URL MEMBER
from_archive() {
  download "$2" "$3" && tar -xzf "$work/${2##*/}" -C "$work" "$4" && keep "$1" "$work/$4"
}

kubernetes_release() {
  for program in kube-apiserver kube-scheduler kube-controller-manager kubectl; do
    url=https://dl.k8s.io/release/v$KUBERNETES/bin/linux/$arch/$program
    download "$url" "$url.sha256" || return 1
  done
  keep "kubernetes-$KUBERNETES" "$work"/kube*
}

etcd_release() {
  url=https://github.com/etcd-io/etcd/releases/download/v$ETCD
  from_archive etcd "$url/etcd-v$ETCD-linux-$arch.tar.gz" "$url/SHA256SUMS" "etcd-v$ETCD-linux-$arch/etcd"
}

coredns_release() {
  url=https://github.com/coredns/coredns/releases/download/v$COREDNS/coredns_${COREDNS}_linux_$arch.tgz
  from_archive coredns "$url" "$url.sha256" coredns
}

helm_release() {
  url=https://get.helm.sh/helm-v$HELM-linux-$arch.tar.gz
  from_archive helm "$url" "$url.sha256sum" "linux-$arch/helm"
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else command -v sudo >/dev/null && sudo "$@"; fi
}

refresh_apt() { [ -e "$work/refreshed" ] || { as_root apt-get update -q >&2 && : >"$work/refreshed"; }; }

# from_system DEBIAN_PACKAGE FEDORA_PACKAGE
from_system() {
  say "installing $1 with the system's package manager"
  if command -v apt-get >/dev/null; then
    refresh_apt
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$1" >&2
  else
    command -v dnf >/dev/null && as_root dnf install -y "$2" >&2
  fi
}

# from_deb PACKAGE PROGRAM: takes one program out of a package. Installing these packages
# would start a server or replace the system's own busybox.
from_deb() {
  command -v apt-get >/dev/null || return 1
  say "taking $2 from the package $1"
  (cd "$work" && { apt-get download -q "$1" || { refresh_apt && apt-get download -q "$1"; }; } >&2) &&
    dpkg -x "$work/$1"_*.deb "$work/$1" &&
    file=$(find "$work/$1" -type f -perm -u+x -name "$2" \( -path "*bin/*" -o -path "*/cni/*" \) | grep .) &&
    keep "$2" "$file"
}

from_pypi() {
  say "getting $* from PyPI"
  { python3 -m venv "$cache/aws-venv" && "$cache/aws-venv/bin/pip" install "$@"; } >&2 ||
    { rm -rf "$cache/aws-venv" && return 1; }
}

# Unpacks Debian 13's QEMU with its libraries, so that it conflicts with nothing that is installed.
unpack_qemu() {
  say "unpacking QEMU from Debian"
  tree=$cache/qemu/root libraries=$cache/qemu/root/usr/lib/x86_64-linux-gnu
  rm -rf "$cache/qemu" && mkdir -p "$cache/qemu" &&
    mmdebstrap --variant=extract --include=qemu-system-x86,qemu-utils,qemu-user trixie "$tree" >&2 || return 1
  for program in qemu-system-x86_64 qemu-img qemu-aarch64; do
    case $program in
      qemu-system-*) run="'$libraries/ld-linux-x86-64.so.2' --library-path '$libraries' '$tree/usr/bin/$program' \
        -L '$tree/usr/share/qemu' -L '$tree/usr/share/seabios'" ;;
      qemu-img) run="'$libraries/ld-linux-x86-64.so.2' --library-path '$libraries' '$tree/usr/bin/$program'" ;;
      *) run="'$tree/usr/bin/$program'" ;;
    esac
    printf '#!/bin/sh\nQEMU_MODULE_DIR=%s exec %s "$@"\n' "'$libraries/qemu'" "$run" >"$work/$program"
  done
  keep qemu "$work"/qemu-*
}

# One layer of an image with programs that users run in their pods.
debian_layer() {
  have mmdebstrap || from_system mmdebstrap mmdebstrap || return 1
  say "making an image of Debian's $DEBIAN_PROGRAMS"
  as_root mmdebstrap --variant=extract --include="$DEBIAN_PROGRAMS" --skip=output/dev \
    --extract-hook='cd "$1/usr/share" && rm -rf doc locale man' trixie - >"$work/layer.tar" &&
    mv "$work/layer.tar" "$cache/debian.tar" && echo "$DEBIAN_PROGRAMS" >"$cache/debian.list"
}

for_sandbox() {
  have curl || from_system curl curl || lack curl
  have runc || from_system runc runc || lack runc
  have nft || from_system nftables nftables || lack "nft (package nftables)"
  have ip || from_system iproute2 iproute || lack "ip (package iproute2)"
  have unshare nsenter || from_system util-linux util-linux || lack "unshare and nsenter (package util-linux)"
  have losetup || from_system mount util-linux || lack "losetup (package mount)"
  have mkfs.ext4 || from_system e2fsprogs e2fsprogs || lack "mkfs.ext4 (package e2fsprogs)"
  have_static_busybox || from_deb busybox-static busybox || from_system busybox-static busybox ||
    lack "a statically linked busybox (package busybox-static)"
  have_kubernetes ||
    from_conda "kubernetes-$KUBERNETES" "kubernetes-server=$KUBERNETES" "kubernetes-client=$KUBERNETES" etcd ||
    kubernetes_release || lack "kube-apiserver, kube-scheduler, kube-controller-manager and kubectl ${KUBERNETES%.*}"
  have etcd || from_conda etcd etcd || etcd_release || lack "etcd 3.4 or later"
  have coredns || from_conda coredns coredns || coredns_release || lack coredns
}

for_tests() {
  have mkfs.xfs || from_system xfsprogs xfsprogs || lack "mkfs.xfs (package xfsprogs)"
  have helm || from_conda helm kubernetes-helm || helm_release || lack helm
  have docker-registry || from_deb docker-registry docker-registry ||
    lack "docker-registry (the CNCF Distribution registry, under that name)"
  have prometheus || from_deb prometheus prometheus || lack prometheus
  have promtool || from_deb prometheus promtool || from_deb promtool promtool || lack "promtool (part of Prometheus)"
  have aws moto_server cfn-lint || from_pypi awscli 'moto[server]' cfn-lint ||
    lack "aws, moto_server and cfn-lint (pip install awscli 'moto[server]' cfn-lint)"
  have node npm || from_system npm npm || lack "node and npm"
  [ -d "$cache/iam-simulate/node_modules/@cloud-copilot/iam-simulate" ] ||
    npm install --ignore-scripts --prefix "$cache/iam-simulate" "@cloud-copilot/iam-simulate@$IAM_SIMULATE" >&2 ||
    lack "npm's @cloud-copilot/iam-simulate"
  grep -sqx "$DEBIAN_PROGRAMS" "$cache/debian.list" || debian_layer || lack "mmdebstrap, and a way to Debian's packages"
}

for_kubelet() {
  have kubelet kube-proxy || from_conda "kubernetes-node-$KUBERNETES" "kubernetes-node=$KUBERNETES" ||
    lack "kubelet and kube-proxy ${KUBERNETES%.*}"
  for program in containerd containerd-shim-runc-v2; do
    have $program || from_deb containerd $program || lack "$program (package containerd)"
  done
  for program in ptp host-local loopback; do
    have $program || from_deb containernetworking-plugins $program || lack "the CNI plugin $program"
  done
}

for_vms() {
  [ $arch = amd64 ] || { lack "an x86-64 machine, for virtual machines" && return; }
  have mmdebstrap || from_system mmdebstrap mmdebstrap || lack mmdebstrap
  have xz || from_system xz-utils xz || lack "xz (package xz-utils)"
  have qemu-system-x86_64 qemu-img qemu-aarch64 || unpack_qemu || lack "qemu-system-x86_64, qemu-img and qemu-aarch64"
}

for_arm() {
  have aarch64-linux-gnu-gcc || from_system gcc-aarch64-linux-gnu gcc-aarch64-linux-gnu || lack aarch64-linux-gnu-gcc
  [ -e /usr/aarch64-linux-gnu/include/stdio.h ] || from_system libc6-dev-arm64-cross glibc-aarch64-linux-gnu ||
    lack "the C library for Arm (package libc6-dev-arm64-cross)"
}

case $(uname -sm) in
  "Linux x86_64") arch=amd64 ;;
  "Linux aarch64") arch=arm64 ;;
  *) say "the sandbox needs Linux on x86-64 or Arm64, and this is $(uname -sm)" && exit 1 ;;
esac

mkdir -p "$cache"
exec 9>"$cache/set-up.lock"
flock 9
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for_sandbox
case ${1:-} in
  tests) for_kubelet; for_tests ;;
  kubelet) for_kubelet ;;
  vms) for_vms ;;
  arm) for_vms; for_arm ;;
  image) for_arm; have buildah || from_system buildah buildah || lack buildah ;;
esac

if [ -n "$missing" ]; then
  say "could not get these programs. Install them on PATH and try again:$missing"
  exit 1
fi
