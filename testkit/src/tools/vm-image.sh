#!/bin/sh
# Builds the machine image of `sandbox --vms` in the folder $1: a kernel, an initrd and a Debian disk. Needs root.
# It has what users' images have: systemd, cgroup v2, cloud-init, systemd-resolved, sshd and nftables.
set -eu

PATH=$PATH:/usr/sbin:/sbin
exec 9>"$1.lock"
flock 9
[ ! -d "$1" ] || exit 0
out=$1.part
root=$out/root
rm -rf "$out" && mkdir "$out"

# put PATH: writes the standard input to a file of the image.
put() { mkdir -p "$root/${1%/*}" && cat >"$root/$1"; }

# tiny-initramfs only keeps the kernel's package from bringing a generator that takes minutes.
INITRD=No mmdebstrap --variant=essential --dpkgopt=force-unsafe-io \
  --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  --dpkgopt='path-exclude=/usr/share/man/*' \
  --include=linux-image-cloud-amd64,tiny-initramfs,busybox-static,xz-utils,kmod,udev,dbus,systemd-sysv \
  --include=systemd-resolved,cloud-init,openssh-server,qemu-guest-agent,iproute2,procps,nftables,runc \
  --include=e2fsprogs,nfs-kernel-server \
  trixie "$root"

# Under emulation each of these steps would cost seconds of every boot.
kernel=$(ls "$root/usr/lib/modules")
find "$root/usr/lib/modules" -name '*.ko.xz' -exec "$(command -v xz)" -d {} +
chroot "$root" depmod "$kernel"
chroot "$root" systemd-hwdb update
find "$root/usr/lib/systemd/system-generators" -mindepth 1 ! -name systemd-debug-generator -delete
find "$root/usr/lib/udev/rules.d" -mindepth 1 ! -name '70-power-switch.rules' ! -name '60-input-id.rules' \
  ! -name '50-udev-default.rules' ! -name '99-systemd.rules' -delete
chroot "$root" systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
  e2scrub_reap.service fstrim.timer getty.target ldconfig.service systemd-firstboot.service \
  systemd-journal-catalog-update.service systemd-pstore.service systemd-sysusers.service systemd-update-done.service \
  cloud-init-hotplugd.socket dev-hugepages.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
  sys-kernel-config.mount sys-fs-fuse-connections.mount modprobe@.service systemd-binfmt.service \
  systemd-hwdb-update.service systemd-network-generator.service systemd-udev-load-credentials.service \
  nfs-blkmap.service nfs-client.target nfs-server.service rpcbind.service rpcbind.socket fsidd.service

# The agent's log goes to the sandbox's log folder.
put etc/systemd/system/agent-log.service <<'END'
[Service]
ExecStart=journalctl --follow --lines=all --boot --output=cat --unit=solopod-agent.service
StandardOutput=file:/dev/vport0p2
END

chroot "$root" systemctl enable systemd-networkd systemd-resolved nftables
chroot "$root" systemctl add-wants multi-user.target cloud-init.target qemu-guest-agent.service agent-log.service
ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
chroot "$root" systemd-machine-id-setup

put etc/systemd/network/eth0.network <<'END'
[Match]
Name=eth0
[Network]
DHCP=ipv4
LinkLocalAddressing=no
IPv6AcceptRA=no
END

put etc/systemd/system.conf.d/emulation.conf <<'END'
[Manager]
DefaultTimeoutStartSec=10min
DefaultDeviceTimeoutSec=10min
END

# Tests reach a machine through it, also when the machine has run out of memory.
put etc/systemd/system/qemu-guest-agent.service <<'END'
[Unit]
DefaultDependencies=no
[Service]
ExecStart=/usr/sbin/qemu-ga --path /dev/vport0p1
Restart=always
OOMScoreAdjust=-1000
END

# One kind of host key, made once.
rm "$root"/etc/ssh/ssh_host_ecdsa* "$root"/etc/ssh/ssh_host_rsa*
chroot "$root" systemctl mask sshd-keygen.service

put etc/cloud/cloud.cfg.d/99-sandbox.cfg <<'END'
datasource_list: [NoCloud]
network: {config: disabled}
users: []
cloud_init_modules: [bootcmd, write_files, set_hostname]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts_per_once, scripts_per_boot, scripts_per_instance, scripts_user, final_message]
END

# Debian's own initrd is far too slow under emulation. The second disk holds this instance's files as a tar archive,
# and a third holds the agent, unless the image has none.
initrd=$out/initrd.d
mkdir -p "$initrd/bin" "$initrd/dev" "$initrd/root"
cp "$root/usr/bin/busybox" "$initrd/bin/sh"
chroot "$root" modprobe --all --show-depends --set-version "$kernel" \
  virtio_pci virtio_blk virtio_net virtio_console nvme ext4 evdev button |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
  cp "$root$module" "$initrd" && echo "insmod /${module##*/}"
done >"$initrd/modules"
cat >"$initrd/init" <<'END'
#!/bin/sh
set -e
mount -t devtmpfs dev /dev
. /modules
mount -t ext4 /dev/vda /root
tar -xf /dev/vdb -C /root
[ ! -e /dev/vdc ] || mount -t ext4 -o ro /dev/vdc /root/usr/local/bin
exec switch_root /root /sbin/init
END
chmod +x "$initrd/init"
for applet in insmod mount tar switch_root; do ln -s sh "$initrd/bin/$applet"; done
(cd "$initrd" && find . | "$root/usr/bin/busybox" cpio -o -H newc) >"$out/initrd"

cp "$root/boot/vmlinuz-$kernel" "$out/kernel"
mke2fs -q -t ext4 -d "$root" "$out/disk" 2G
chmod a+r "$out/kernel"
rm -rf "$root" "$initrd"
mv "$out" "$1"
