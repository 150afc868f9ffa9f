# PID 1 runs this script to set up the guest and start the guest agent. The VM stops when the guest agent ends.
set -eu
export PATH=/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir -p /dev/pts /dev/shm /dev/mqueue /scratch /etc/docker
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ip link set lo up
modprobe -a br_netfilter veth nft_compat nft_chain_nat xt_nat xt_tcpudp tun virtio_balloon

# The host gets back only the pages on the kernel's main free lists, so keep each processor's own list short.
echo 512 > /proc/sys/vm/percpu_pagelist_high_fraction
# Compaction would wake an idle guest twice a second, and make a clone copy the pages that it shares.
echo 0 > /proc/sys/vm/compaction_proactiveness
# Linux reserves 5% of each second so that real-time processes cannot starve others. The timer for that keeps waking an
# idle guest, so reserve 5% of every four seconds instead. A kernel before 6.12 has no such timer.
mount -t debugfs debugfs /sys/kernel/debug
for server in /sys/kernel/debug/sched/fair_server/cpu*; do
    if [ -d "$server" ]; then
        echo 4000000000 > "$server/period"
        echo 200000000 > "$server/runtime"
    fi
done
umount /sys/kernel/debug

# The disk is thrown away with the VM, so it needs no journal.
mkfs.ext4 -q -m 0 -O ^has_journal,^resize_inode,sparse_super2 -i 16384 \
    -E nodiscard,lazy_itable_init=1,num_backup_sb=0 "$SCRATCH"
mount -o noatime,noinit_itable,nobarrier "$SCRATCH" /scratch

# Containers share one cgroup that leaves the guest agent and Docker enough memory and processes to answer.
echo '+cpu +cpuset +io +memory +pids' > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/docker
total_kib=$(sed -n 's/^MemTotal: *\([0-9]*\) kB/\1/p' /proc/meminfo)
echo "$((total_kib - 256 * 1024))K" > /sys/fs/cgroup/docker/memory.max
echo 4096 > /sys/fs/cgroup/docker/pids.max
echo 32768 > /proc/sys/kernel/threads-max
ulimit -n 1048576
ulimit -p unlimited
echo -1000 > /proc/self/oom_score_adj

# Without forwarding, one Compose network cannot reach another, and Docker needs no firewall rules.
cat > /etc/docker/daemon.json <<JSON
{
  "data-root": "/scratch/docker", "storage-driver": "overlay2",
  "default-runtime": "crun", "runtimes": {"crun": {"path": "/usr/bin/crun"}},
  "iptables": false, "ip-forward": false, "ip-masq": false, "dns": ["198.18.0.1"],
  "log-driver": "json-file", "log-opts": {"max-size": "10m"}
}
JSON
cat > /etc/containerd.toml <<TOML
version = 2
root = "/scratch/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri"]
TOML
# Start containerd here. If Docker starts it, Docker waits only 15 s, which is too short on a busy emulated host.
(
    containerd --config /etc/containerd.toml &
    echo $! > /run/containerd.pid
    while [ ! -S /run/containerd/containerd.sock ] && kill -0 $!; do sleep 0.5; done
    dockerd --containerd /run/containerd/containerd.sock || touch /run/dockerd.failed
) > /run/dockerd.log 2>&1 &

cd /opt
# This shell stays as PID 1, and collects orphans while it waits. Unlike tini, it does not wake every second.
python3 -m agent
exit
