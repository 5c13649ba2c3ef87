//! Seccomp profiles: the default one, and those that the instance's image brings.

use std::fs;
use std::path::{Component, Path};

use oci_spec::OciSpecError;
use oci_spec::runtime::LinuxSeccompAction::{ScmpActAllow, ScmpActErrno};
use oci_spec::runtime::LinuxSeccompOperator::{ScmpCmpEq, ScmpCmpLt, ScmpCmpMaskedEq};
use oci_spec::runtime::{Arch, Capabilities, Capability, LinuxSeccomp, LinuxSeccompArgBuilder, LinuxSyscallBuilder};
use serde_json::Value;
use vm_agent_proto::v1::{Seccomp, Security};

use crate::runtime::api::Error;

/// Calls that touch only what the container owns. Runc skips names that an architecture lacks.
const ALLOWED: &[&str] = &[
    // Descriptors and their data.
    "open openat openat2 creat close close_range dup dup2 dup3 fcntl ioctl flock pipe pipe2 memfd_create memfd_secret \
     read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile splice tee vmsplice \
     copy_file_range readahead fadvise64 fallocate truncate ftruncate sync syncfs fsync fdatasync sync_file_range \
     cachestat io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    // Names and attributes of files.
    "stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64 getcwd chdir \
     fchdir mkdir mkdirat rmdir mknod mknodat link linkat symlink symlinkat readlink readlinkat unlink unlinkat \
     rename renameat renameat2 umask chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes \
     utimensat futimesat name_to_handle_at getxattr lgetxattr fgetxattr getxattrat setxattr lsetxattr fsetxattr \
     setxattrat listxattr llistxattr flistxattr listxattrat removexattr lremovexattr fremovexattr removexattrat \
     statmount listmount",
    // Waiting for events.
    "select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd \
     eventfd2 inotify_init inotify_init1 inotify_add_watch inotify_rm_watch fanotify_mark",
    // Memory.
    "brk mmap munmap mremap mprotect mseal madvise mincore msync mlock mlock2 mlockall munlock munlockall membarrier \
     remap_file_pages pkey_alloc pkey_free pkey_mprotect map_shadow_stack",
    // Processes and threads.
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid getsid \
     setsid prctl arch_prctl modify_ldt set_tid_address set_thread_area get_thread_area set_robust_list \
     get_robust_list rseq futex futex_wait futex_waitv futex_wake futex_requeue pidfd_open process_mrelease ptrace \
     process_vm_readv process_vm_writev uretprobe",
    // Scheduling and limits.
    "sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam sched_setparam \
     sched_getscheduler sched_setscheduler sched_get_priority_min sched_get_priority_max sched_rr_get_interval \
     getpriority setpriority ioprio_get ioprio_set getcpu getrlimit setrlimit prlimit64 getrusage times",
    // Identity, and giving up rights.
    "getuid geteuid getresuid setuid setreuid setresuid setfsuid getgid getegid getresgid setgid setregid setresgid \
     setfsgid getgroups setgroups capget capset seccomp landlock_create_ruleset landlock_add_rule \
     landlock_restrict_self lsm_get_self_attr lsm_set_self_attr lsm_list_modules",
    // Signals.
    "kill tkill tgkill pidfd_send_signal pause alarm sigaltstack signalfd signalfd4 restart_syscall rt_sigaction \
     rt_sigprocmask rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo rt_sigreturn",
    // Clocks, timers and facts about the system.
    "time gettimeofday clock_gettime clock_getres adjtimex clock_adjtime nanosleep clock_nanosleep getitimer \
     setitimer timer_create timer_delete timer_gettime timer_settime timer_getoverrun timerfd_create timerfd_gettime \
     timerfd_settime uname sysinfo getrandom",
    // Sockets.
    "socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt sendto \
     sendmsg sendmmsg recvfrom recvmsg recvmmsg",
    // IPC.
    "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink \
     mq_timedsend mq_timedreceive mq_notify mq_getsetattr",
    // The same for 32-bit programs.
    "_llseek _newselect mmap2 fcntl64 stat64 lstat64 fstat64 fstatat64 statfs64 fstatfs64 truncate64 ftruncate64 \
     sendfile64 fadvise64_64 arm_fadvise64_64 arm_sync_file_range sync_file_range2 chown32 fchown32 lchown32 \
     getuid32 geteuid32 getresuid32 setuid32 setreuid32 setresuid32 setfsuid32 getgid32 getegid32 getresgid32 \
     setgid32 setregid32 setresgid32 setfsgid32 getgroups32 setgroups32 ugetrlimit waitpid sigreturn sigprocmask \
     socketcall ipc send recv set_tls cacheflush breakpoint clock_gettime64 clock_getres_time64 clock_adjtime64 \
     clock_nanosleep_time64 futex_time64 ppoll_time64 pselect6_time64 recvmmsg_time64 rt_sigtimedwait_time64 \
     semtimedop_time64 utimensat_time64 timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64 \
     mq_timedsend_time64 mq_timedreceive_time64 io_pgetevents_time64 sched_rr_get_interval_time64",
];

/// Calls that are allowed to a container that was given the capability for them.
const BY_CAPABILITY: &[(Capability, &str)] = &[
    (
        Capability::SysAdmin,
        "clone clone3 unshare setns mount umount umount2 mount_setattr move_mount open_tree fsopen fsconfig fsmount \
         fspick sethostname setdomainname quotactl quotactl_fd fanotify_init bpf perf_event_open syslog",
    ),
    (Capability::Bpf, "bpf"),
    (Capability::DacReadSearch, "open_by_handle_at"),
    (Capability::Perfmon, "perf_event_open"),
    (Capability::Syslog, "syslog"),
    (Capability::SysBoot, "reboot"),
    (Capability::SysChroot, "chroot"),
    (Capability::SysModule, "init_module finit_module delete_module"),
    (Capability::SysNice, "mbind get_mempolicy set_mempolicy set_mempolicy_home_node"),
    (Capability::SysPacct, "acct"),
    (Capability::SysPtrace, "kcmp pidfd_getfd process_madvise"),
    (Capability::SysRawio, "iopl ioperm"),
    (Capability::SysTime, "settimeofday stime clock_settime clock_settime64"),
    (Capability::SysTtyConfig, "vhangup"),
];

const NEW_NAMESPACE_FLAGS: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// AF_MCTP.
const LAST_SOCKET_FAMILY: u32 = 45;

/// Plain Linux, 32-bit Linux, each also with an old version number, and the query.
const PERSONALITIES: [u32; 5] = [0, 0x8, 0x2_0000, 0x2_0008, u32::MAX];

/// The profile that a container asks for.
pub(super) enum Profile {
    Unconfined,
    RuntimeDefault,
    Local(Value),
}

pub(super) fn profile(security: &Security, dir: &Path) -> Result<Profile, Error> {
    match security.seccomp() {
        _ if security.privileged => Ok(Profile::Unconfined),
        Seccomp::Unconfined => Ok(Profile::Unconfined),
        Seccomp::RuntimeDefault => Ok(Profile::RuntimeDefault),
        Seccomp::Localhost => load(dir, Path::new(&security.seccomp_profile)).map(Profile::Local).map_err(|problem| {
            let path = dir.join(&security.seccomp_profile);
            Error::Create(format!("cannot load the seccomp profile {}: {problem}", path.display()))
        }),
    }
}

fn load(dir: &Path, name: &Path) -> Result<Value, Box<dyn std::error::Error>> {
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(format!("it is not below {}", dir.display()).into());
    }
    let profile: Value = serde_json::from_slice(&fs::read(dir.join(name))?)?;
    // Runc would take a profile without one for no profile at all.
    profile["defaultAction"].as_str().filter(|action| !action.is_empty()).ok_or("it has no defaultAction")?;
    Ok(profile)
}

pub(super) fn runtime_default(capabilities: &Capabilities) -> Result<LinuxSeccomp, OciSpecError> {
    let extra = BY_CAPABILITY.iter().filter(|(capability, _)| capabilities.contains(capability)).map(|(_, it)| it);
    let names: Vec<_> = ALLOWED.iter().chain(extra).flat_map(|it| it.split_whitespace()).map(String::from).collect();
    let rule = |names: Vec<String>, action| LinuxSyscallBuilder::default().names(names).action(action);
    let allow_if = |call: &str, op, value: u32| {
        let first_argument = LinuxSeccompArgBuilder::default().index(0_usize).op(op).value(value).build()?;
        rule(vec![call.into()], ScmpActAllow).args([first_argument]).build()
    };
    // AF_ALG opens the kernel's cryptography, whose flaws have given root. AF_VSOCK reaches the hypervisor, past the
    // network's rules. No rule is open at the top, as a filter compares 64 bits where the kernel reads 32.
    let [algorithms, hypervisor] = [libc::AF_ALG, libc::AF_VSOCK].map(i32::cast_unsigned);
    let mut rules = vec![rule(names, ScmpActAllow).build()?, allow_if("socket", ScmpCmpLt, algorithms)?];
    for family in (algorithms + 1..=LAST_SOCKET_FAMILY).filter(|family| *family != hypervisor) {
        rules.push(allow_if("socket", ScmpCmpEq, family)?);
    }
    for personality in PERSONALITIES {
        rules.push(allow_if("personality", ScmpCmpEq, personality)?);
    }
    if !capabilities.contains(&Capability::SysAdmin) {
        rules.push(allow_if("clone", ScmpCmpMaskedEq, NEW_NAMESPACE_FLAGS.cast_unsigned())?);
        // A filter cannot read its flags. This error makes libc fall back to `clone`.
        rules.push(rule(vec!["clone3".into()], ScmpActErrno).errno_ret(libc::ENOSYS.cast_unsigned()).build()?);
    }
    let architectures = match std::env::consts::ARCH {
        "x86_64" => vec![Arch::ScmpArchX86_64, Arch::ScmpArchX86],
        "aarch64" => vec![Arch::ScmpArchAarch64, Arch::ScmpArchArm],
        _ => Vec::new(),
    };
    let mut profile = LinuxSeccomp::default();
    profile.set_default_action(ScmpActErrno).set_architectures(Some(architectures)).set_syscalls(Some(rules));
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_socket_families_of_the_kernels_cryptography_and_the_hypervisor_are_refused() {
        let profile = runtime_default(&[Capability::SysAdmin].into()).unwrap();
        let rules = || profile.syscalls().iter().flatten().filter(|rule| rule.names().contains(&"socket".into()));
        let is_allowed = |family: u64| {
            rules().any(|rule| {
                rule.args().iter().flatten().all(|argument| match argument.op() {
                    ScmpCmpLt => family < argument.value(),
                    ScmpCmpEq => family == argument.value(),
                    other => panic!("{other:?}"),
                })
            })
        };
        assert_eq!(Vec::from_iter((0..46).filter(|family| !is_allowed(*family))), [38, 40]);
        assert!(!is_allowed(1 << 32 | 38));
    }
}
