package confine

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Broker decides the system calls that the filter hands it. It must be an ancestor of the confined
// processes, as Yama lets no other process read their memory.
//
// A call whose arguments are plain numbers is checked, and then left to the kernel. If an argument
// is a pointer or a descriptor, another thread could change what it refers to after the check. The
// broker then takes a copy, and makes the call itself.
type Broker struct {
	listener int
	rules    pathRules
	// volumes are the paths of this pod's volumes. podDirs adds the directories that hold other pods'.
	volumes, podDirs []string
	sharedMounts     map[uint64]uint32
	// ownSockets caches the cookies of sockets that the pod is known to hold.
	ownSockets [64]atomic.Uint64
	ipcNotes   string
	handlers   map[int]callHandler
	// holdsSignals is set if a caller handles no signal until it has its answer.
	holdsSignals bool
	// isLauncher reports whether all descendants of a process belong to this pod.
	isLauncher func(pid int) bool
}

// callHandler returns the result of the call, or errProceed.
type callHandler func(*Broker, *seccompCall) error

// errProceed has the kernel carry the call out. No system call fails with it.
const errProceed = unix.Errno(1 << 16)

func handlers(method Method) map[int]callHandler {
	all := processHandlers()
	all[unix.SYS_CONNECT] = (*Broker).connect
	all[unix.SYS_SHMGET] = getIPC("shm", 2)
	all[unix.SYS_SEMGET] = getIPC("sem", 2)
	all[unix.SYS_MSGGET] = getIPC("msg", 1)
	if method == Landlock {
		maps.Copy(all, attributeHandlers())
	}
	return all
}

// NewBroker takes the listener that Enter returned in the child with this PID. It works out the
// rules again, because the child's are in another process and may be of another mount namespace.
func NewBroker(policy *Policy, child, listener int, isLauncher func(pid int) bool) (*Broker, error) {
	mounts, err := readMounts()
	if err != nil {
		return nil, err
	}
	b := &Broker{rules: policy.rules(mounts), ipcNotes: policy.IPCNotes, handlers: handlers(policy.Method), holdsSignals: canHoldSignals(), isLauncher: isLauncher}
	for _, volume := range policy.Volumes {
		b.volumes = append(b.volumes, volume.Path)
	}
	b.podDirs = slices.Concat(b.volumes, policy.Secrets)
	b.sharedMounts = sharedMounts(b.rules, mounts)
	if b.listener, err = copyDescriptor(child, listener); err != nil {
		return nil, fmt.Errorf("take a descriptor from a child, which needs Linux 5.6 and kernel.yama.ptrace_scope below 2: %w", err)
	}
	// A signal can interrupt a call until the broker has received it. From Linux 6.6 the broker
	// can take over the caller's CPU, which shortens that time.
	_ = unix.IoctlSetInt(b.listener, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	return b, nil
}

func copyDescriptor(pid, fd int) (int, error) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(process)
	return unix.PidfdGetfd(process, fd, 0)
}

// notification is the kernel's struct seccomp_notif.
type notification struct {
	id     uint64
	thread uint32
	_      uint32
	number int32
	_      uint32
	_      uint64
	args   [6]uint64
}

// notificationReply is the kernel's struct seccomp_notif_resp.
type notificationReply struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

func (b *Broker) ioctl(request uintptr, arg unsafe.Pointer) error {
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(b.listener), request, uintptr(arg)); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// Serve returns when no confined process is left.
func (b *Broker) Serve() {
	// With nobody listening, the calls fail instead of hanging.
	defer unix.Close(b.listener)
	for {
		c := &seccompCall{broker: b}
		err := b.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&c.notification))
		if err == nil {
			go b.answer(c)
		} else if !errors.Is(err, unix.ENOENT) || b.hasNoCallers() {
			return
		}
	}
}

func (b *Broker) hasNoCallers() bool {
	state := []unix.PollFd{{Fd: int32(b.listener)}}
	_, err := unix.Poll(state, 0)
	return err == nil && state[0].Revents&unix.POLLHUP != 0
}

func (b *Broker) answer(c *seccompCall) {
	reply := notificationReply{id: c.id}
	if err := b.handlers[int(c.number)](b, c); errors.Is(err, errProceed) {
		reply.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	} else if errno, ok := errors.AsType[unix.Errno](err); ok {
		reply.errno = -int32(errno)
	} else if err != nil {
		reply.errno = -int32(unix.EPERM)
	}
	reply.value = c.result
	// These are closed before the reply, so that no copy keeps a socket open after the caller closes it.
	for _, fd := range c.descriptors {
		_ = unix.Close(fd)
	}
	// This fails only if the caller has been interrupted or killed.
	_ = b.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&reply))
}

// seccompCall is a system call whose thread waits for the broker.
type seccompCall struct {
	notification
	broker *Broker
	// descriptors are the broker's own, to close when the call is over.
	descriptors []int
	// result is what the call returns, if the broker has carried it out.
	result int64
}

// intArg is an argument of the C type int, of whose register the kernel reads only half.
func (c *seccompCall) intArg(i int) int { return int(int32(c.args[i])) }

// closeLater takes the results of an open, and closes the descriptor when the call is over.
func (c *seccompCall) closeLater(fd int, err error) (int, error) {
	if err == nil {
		c.descriptors = append(c.descriptors, fd)
	}
	return fd, err
}

// stillWaiting fails if the thread has gone. What was read under its ID may then belong to another.
func (c *seccompCall) stillWaiting() error {
	return c.broker.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
}

// read returns fewer bytes where the caller's memory ends.
func (c *seccompCall) read(address uint64, size int) []byte {
	data := make([]byte, size+1)
	local := unix.Iovec{Base: &data[0]}
	local.SetLen(size)
	// The kernel copies each part whole or not at all.
	first := min(size, os.Getpagesize()-int(address%uint64(os.Getpagesize())))
	parts := []unix.RemoteIovec{{Base: uintptr(address), Len: first}, {Base: uintptr(address) + uintptr(first), Len: size - first}}
	n, _ := unix.ProcessVMReadv(int(c.thread), []unix.Iovec{local}, parts, 0)
	return data[:max(n, 0)]
}

func (c *seccompCall) readExactly(address uint64, size int) ([]byte, error) {
	if data := c.read(address, size); len(data) == size {
		return data, nil
	}
	return nil, unix.EFAULT
}

func (c *seccompCall) readPath(address uint64) (string, error) {
	data := c.read(address, unix.PathMax)
	if path, _, ended := bytes.Cut(data, []byte{0}); ended {
		return string(path), nil
	} else if len(data) == unix.PathMax {
		return "", unix.ENAMETOOLONG
	}
	return "", unix.EFAULT
}

// descriptor returns a copy of one of the caller's descriptors.
func (c *seccompCall) descriptor(fd int) (int, error) {
	own, err := copyDescriptor(int(c.thread), fd)
	if err == nil || errors.Is(err, unix.EBADF) {
		return c.closeLater(own, err)
	}
	// Only a process's first thread has a pidfd.
	process, err := strconv.Atoi(readThreadStatus(int(c.thread)).field("Tgid"))
	if err != nil {
		return -1, err
	}
	return c.closeLater(copyDescriptor(process, fd))
}

func (c *seccompCall) procPath(name string) string { return fmt.Sprintf("/proc/%d/%s", c.thread, name) }

// ownProcName returns the part of a path that lies in the caller's own directory in /proc.
// Taken as it is, such a path would mean the broker's.
func ownProcName(path string) (string, bool) {
	for prefix, name := range map[string]string{"/proc/self/": "", "/proc/thread-self/": "", "/dev/fd/": "fd/"} {
		if rest, found := strings.CutPrefix(path, prefix); found {
			return name + rest, true
		}
	}
	return "", false
}
