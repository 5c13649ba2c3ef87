# Process 1 of the ordinary node, in its directory. $1 is its cgroup, and $2 is where the logs go.
set -eu
mount --make-rprivate /
mount --make-rshared /
mount -t proc proc /proc
for dir in /run /var/log /var/lib/kubelet /var/lib/cni; do mkdir -p $dir && mount -t tmpfs node $dir; done
for file in hosts resolv.conf; do mount --bind $file /etc/$file; done

# A kubelet sets these for the whole machine unless they have these values, so it is shown copies.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  [ -e "/proc/sys/${setting%=*}" ] || continue
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done

if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir -p "/sys/fs/cgroup$1"
  sed 's/[a-z_]*/+&/g' "/sys/fs/cgroup${1%/*}/cgroup.controllers" >"/sys/fs/cgroup${1%/*}/cgroup.subtree_control"
else
  for hierarchy in /sys/fs/cgroup/*/; do mkdir -p "$hierarchy$1"; done
fi

containerd --config=containerd.toml >"$2/containerd.log" 2>&1 &
kube-proxy --config=kube-proxy.json >"$2/kube-proxy.log" 2>&1 &
kubelet --config=kubelet.json --kubeconfig=kubeconfig --root-dir="$PWD/kubelet" --cert-dir=kubelet/pki --node-ip="$3" &
# While it waits, the shell also collects containerd's shims.
wait $!
