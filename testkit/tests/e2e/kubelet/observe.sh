#!/bin/sh
# observe NAME PLAN PORT LISTED WRITTEN HOOK ARGUMENT...
# Prints what the container sees. Then it does what PLAN says for this run: exit with a code, hang until a probe or a
# hook has it killed, or serve on PORT until it is stopped.
trap 'signal=TERM' TERM
trap 'signal=USR1' USR1
name=$1 plan=$2 port=$3 listed=$4 written=$5 hook=$6 state=/dev/shm/$1
shift 6
PATH=/bin signal= run=0
exec 2>&1
[ ! -e $state.run ] || read -r run <$state.run
echo $((run + 1)) >$state.run

echo '## process'
echo "arguments=$#:$*"
echo "directory=$PWD"
echo "is first=$(($$ == 1))"
if [ -t 0 ]; then echo 'input=terminal'; elif [ -p /proc/$$/fd/0 ]; then echo 'input=pipe'; fi
if [ -n "$hook" ]; then
  until [ -s $state.hook ]; do sleep 0.1; done
  read -r hook <$state.hook
  echo "hook=$hook"
fi
echo '## env'
tr '\0\n' '\n~' </proc/$$/environ
echo '## kernel'
cd /sys/fs/cgroup
grep -sH '' cpu/cpu.shares cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us memory/memory.limit_in_bytes \
  memory/memory.memsw.limit_in_bytes memory/memory.stat cpu.max cpu.weight memory.max memory.swap.max memory.oom.group
cd /proc/sys
grep -sH '' kernel/hostname kernel/shm_rmid_forced net/ipv4/ip_unprivileged_port_start net/ipv4/ping_group_range
cd /proc/$$
grep -sH '' status limits oom_score_adj
echo '## mount'
cat mountinfo
echo '## write'
for dir in $written; do
  if { echo "KEY=from $name" >$dir/$name.env; } 2>/dev/null; then echo "$dir=yes"; else echo "$dir=no"; fi
done
# A volume may be another container's /dev/shm, where that one keeps its changing state.
list() { find $listed /etc/hostname /etc/resolv.conf ! -name 'app-*' ! -name 'sidecar-*' "$@" 2>/dev/null; }
echo '## file'
stat -c '%n=%F %a %u:%g' / /dev/shm $(list) 2>/dev/null
stat -c '%n=%a %u:%g' /etc/hosts
echo '## content'
# A kubelet empties and writes this file whenever another container starts.
until grep -H '' /etc/hosts; do :; done
grep -sH '' $(list -type f ! -name token ! -path '/image/*' ! -path '/dev/*')
if [ -d /image ]; then
  echo '## image'
  find /image ! -type d -exec stat -c '%n=%s %h %y %N' {} +
  md5sum /image/*sparse* | sed 's/\(.*\)  \(.*\)/\2 sum=\1/'
fi

set -- $plan
if [ $run -lt $# ]; then shift $run; else shift $(($# - 1)); fi
case $1 in
  hang) : >$state.hung ;;
  serve) httpd -p $port -h /www ;;
  serve-untidily) nc -ll -p $port -e /www/answer & ;;
  *) echo "exit $1" >/dev/termination-log && exit $1 ;;
esac
echo "## $1"
while [ -z "$signal" ]; do sleep 2 & wait $!; done
rm -f $state.hung
cd /dev/shm
# Sidecars are stopped last, one by one.
case $name in sidecar*) before=$(echo *.stopped) ;; esac
echo $signal $(cat $state.pre-stop 2>/dev/null) $before >/dev/termination-log
: >$state.stopped
[ $((port % 2)) = 0 ]
