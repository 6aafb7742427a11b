//! The C library's functions.

use std::ffi::{c_char, c_int, c_long, c_ulong, c_void};

use super::{PollFd, SignalSet};

unsafe extern "C" {
    pub safe fn _exit(code: c_int) -> !;
    pub safe fn epoll_create1(flags: c_int) -> c_int;
    pub safe fn getgid() -> u32;
    pub safe fn getpagesize() -> c_int;
    pub safe fn getuid() -> u32;
    pub safe fn inotify_init1(flags: c_int) -> c_int;
    pub safe fn inotify_rm_watch(fd: c_int, watch: c_int) -> c_int;
    pub safe fn kill(pid: c_int, signal: c_int) -> c_int;
    pub safe fn listen(fd: c_int, backlog: c_int) -> c_int;
    pub safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    #[cfg(target_env = "gnu")]
    pub safe fn mallopt(option: c_int, value: c_int) -> c_int;
    pub safe fn setgid(gid: u32) -> c_int;
    pub safe fn setpgid(pid: c_int, group: c_int) -> c_int;
    pub safe fn setsid() -> c_int;
    pub safe fn setuid(uid: u32) -> c_int;
    pub safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub safe fn sync_file_range(fd: c_int, offset: i64, length: i64, flags: u32) -> c_int;
    pub safe fn umask(mask: u32) -> u32;
    pub safe fn unshare(flags: c_int) -> c_int;
    pub fn access(path: *const c_char, mode: c_int) -> c_int;
    pub fn capget(header: *mut [u32; 2], sets: *mut [[u32; 3]; 2]) -> c_int;
    pub fn capset(header: *mut [u32; 2], sets: *const [[u32; 3]; 2]) -> c_int;
    pub fn clone(
        enter: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
    pub fn close(fd: c_int) -> c_int;
    pub fn connect(fd: c_int, address: *const u8, length: u32) -> c_int;
    pub fn dup2(from: c_int, to: c_int) -> c_int;
    pub fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *const [u32; 4]) -> c_int;
    pub fn epoll_wait(epoll: c_int, events: *mut [u32; 4], count: c_int, timeout: c_int) -> c_int;
    pub fn execve(path: *const c_char, argv: *const *const c_char, env: *const *const c_char) -> c_int;
    pub fn faccessat(directory: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int;
    pub fn fchownat(directory: c_int, path: *const c_char, uid: u32, gid: u32, flags: c_int) -> c_int;
    pub fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub fn fgetxattr(fd: c_int, name: *const c_char, value: *mut u8, size: usize) -> isize;
    pub fn flistxattr(fd: c_int, list: *mut u8, size: usize) -> isize;
    pub fn fork() -> c_int;
    pub fn fremovexattr(fd: c_int, name: *const c_char) -> c_int;
    pub fn fsetxattr(fd: c_int, name: *const c_char, value: *const u8, size: usize, flags: c_int) -> c_int;
    pub fn fstatfs(fd: c_int, status: *mut [u64; 16]) -> c_int;
    pub fn getrlimit(resource: c_int, limit: *mut [u64; 2]) -> c_int;
    pub fn getxattr(path: *const c_char, name: *const c_char, value: *mut u8, size: usize) -> isize;
    pub fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
    pub fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    pub fn linkat(a: c_int, from: *const c_char, b: c_int, to: *const c_char, flags: c_int) -> c_int;
    pub fn listxattr(path: *const c_char, list: *mut u8, size: usize) -> isize;
    pub fn mknod(path: *const c_char, mode: u32, device: u64) -> c_int;
    pub fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    pub fn prctl(option: c_int, ...) -> c_int;
    pub fn readlinkat(directory: c_int, path: *const c_char, target: *mut u8, size: usize) -> isize;
    pub fn removexattr(path: *const c_char, name: *const c_char) -> c_int;
    pub fn setgroups(count: usize, groups: *const u32) -> c_int;
    pub fn setrlimit(resource: c_int, limit: *const [u64; 2]) -> c_int;
    pub fn setxattr(
        path: *const c_char,
        name: *const c_char,
        value: *const u8,
        size: usize,
        flags: c_int,
    ) -> c_int;
    pub fn signalfd(fd: c_int, set: *const SignalSet, flags: c_int) -> c_int;
    pub fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    pub fn sigwaitinfo(set: *const SignalSet, info: *mut [i32; 32]) -> c_int;
    pub fn statfs(path: *const c_char, status: *mut [u64; 16]) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;
    pub fn truncate(path: *const c_char, length: i64) -> c_int;
    pub fn utimensat(at: c_int, path: *const c_char, times: *const u8, flags: c_int) -> c_int;
    pub fn waitid(kind: c_int, id: c_int, info: *mut [u64; 16], flags: c_int) -> c_int;
    pub fn waitpid(pid: c_int, status: *mut c_int, flags: c_int) -> c_int;
}
