package confine

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	// maxAddress is the size of the kernel's struct sockaddr_storage.
	maxAddress = 128
	// signalInterval is how long a caller's signal may wait while the broker waits on its behalf.
	signalInterval = 100 * time.Millisecond
	// errRestart is the kernel's ERESTARTSYS. With a signal pending, the kernel turns it
	// into EINTR or makes the call again, as the signal's handler has asked.
	errRestart = unix.Errno(512)
)

// connect lets the caller reach any network address, but of Unix sockets only the
// pod's own, those in its volumes and the system's.
func (b *Broker) connect(c *seccompCall) error {
	socket, err := c.descriptor(c.intArg(0))
	if err != nil {
		return err
	}
	if size := c.intArg(2); size < 2 || size > maxAddress {
		return unix.EINVAL
	}
	address, err := c.readExactly(c.args[1], c.intArg(2))
	if err != nil {
		return err
	}
	if isUnix(address) && len(address) > 2 {
		if address, err = b.checkUnixAddress(c, address); err != nil {
			return err
		}
	}
	if err := c.stillWaiting(); err != nil {
		return err
	}
	if !b.holdsSignals {
		return connectIdempotently(socket, address)
	}
	flags, err := unix.FcntlInt(uintptr(socket), unix.F_GETFL, 0)
	if err != nil {
		return err
	} else if flags&unix.O_NONBLOCK != 0 {
		return connectOnce(socket, address)
	}
	return c.connectAndWait(socket, address)
}

func isUnix(address []byte) bool { return binary.NativeEndian.Uint16(address) == unix.AF_UNIX }

func connectOnce(socket int, address []byte) error {
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&address[0])), uintptr(len(address))); errno != 0 {
		return errno
	}
	return nil
}

// connectIdempotently allows for a call that the broker has carried out before: a signal
// may have kept the answer from the caller, whose call the kernel then repeats.
func connectIdempotently(socket int, address []byte) error {
	for {
		switch err := connectOnce(socket, address); {
		case errors.Is(err, unix.EISCONN):
			return nil
		case errors.Is(err, unix.EALREADY):
			return unix.EINPROGRESS
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
}

// connectAndWait waits in short steps. The caller handles no signal until it has its
// answer, and programs such as wget end a slow connect with an alarm.
func (c *seccompCall) connectAndWait(socket int, address []byte) error {
	timeout, err := unix.GetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO)
	if err != nil {
		return err
	}
	setTimeout := func(to unix.Timeval) { _ = unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &to) }
	defer setTimeout(*timeout)
	limit, step := time.Duration(timeout.Nano()), signalInterval
	if limit > 0 {
		step = min(limit, step)
	}
	setTimeout(unix.NsecToTimeval(step.Nanoseconds()))

	timedOut := unix.EINPROGRESS
	if isUnix(address) {
		timedOut = unix.EAGAIN
	}
	for start := time.Now(); ; {
		err := connectOnce(socket, address)
		switch {
		case !errors.Is(err, timedOut) && !errors.Is(err, unix.EALREADY) && !errors.Is(err, unix.EINTR):
			return err
		case limit > 0 && time.Since(start) >= limit:
			return timedOut
		case c.stillWaiting() != nil:
			return unix.EINTR
		case c.signalled():
			if limit > 0 {
				return unix.EINTR
			}
			return errRestart
		}
	}
}

// signalled reports whether a signal waits for the calling thread. Of a process's threads,
// the one that the kernel has chosen for it shows the state D until the broker answers.
func (c *seccompCall) signalled() bool {
	s := readThreadStatus(int(c.thread))
	return strings.HasPrefix(s.field("State"), "D") && s.signals("SigPnd", "ShdPnd")&^s.signals("SigBlk") != 0
}

// systemSockets resolve hosts and users, or take log lines. None acts with the caller's authority.
func systemSockets() []string {
	return []string{
		"/run/systemd/resolve/io.systemd.Resolve", "/run/systemd/userdb", "/run/avahi-daemon/socket",
		"/var/lib/sss/pipes/nss", "/run/nslcd/socket",
		"/run/systemd/journal", "/dev/log",
	}
}

// checkUnixAddress returns an address that cannot come to mean another socket.
func (b *Broker) checkUnixAddress(c *seccompCall, address []byte) ([]byte, error) {
	family, name := address[:2], address[2:]
	if abstract := name[0] == 0; abstract {
		return address, b.checkServers(func(s boundSocket) bool { return s.name == string(name) }, nil)
	}
	name, _, _ = bytes.Cut(name, []byte{0})
	file, err := c.openInView(string(name))
	if err != nil {
		return nil, err
	}
	return slices.Concat(family, []byte(descriptorPath(file))), b.checkSocketFile(file)
}

func (b *Broker) checkSocketFile(file int) error {
	path, err := os.Readlink(descriptorPath(file))
	if err != nil {
		return err
	}
	var stat unix.Statx_t
	if err := unix.Statx(file, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_MNT_ID, &stat); err != nil {
		return err
	}
	level := b.rules.access(filepath.Join("/", path))
	device, besideShared := b.sharedMounts[stat.Mnt_id]
	sameFile := func(s boundSocket) bool { return s.file == fileID{uint32(stat.Ino), device} }
	switch {
	case withinAny(path, systemSockets()), level != hidden && slices.Contains(b.volumes, path),
		level == readOnly && withinAny(path, b.volumes), level == writable && !besideShared:
		return nil
	case level == writable:
		// The pod may have moved it here from a shared directory, so what counts is where it was made.
		return b.checkServers(sameFile, b.podDirs)
	case besideShared:
		return b.checkServers(sameFile, nil)
	}
	return unix.EACCES
}

// sharedMounts maps the ID of each shared directory's mount to its device, as the kernel packs
// the number. On btrfs that is not the device that stat gives.
func sharedMounts(r pathRules, mounts mountTable) map[uint64]uint32 {
	devices := map[uint64]uint32{}
	for path, rule := range r {
		if rule.access != shared {
			continue
		}
		var stat unix.Statx_t
		_ = unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_MNT_ID, &stat)
		devices[stat.Mnt_id] = stat.Dev_major<<20 | stat.Dev_minor
		for _, m := range mounts {
			if uint64(m.ID) == stat.Mnt_id {
				devices[stat.Mnt_id] = uint32(m.Major<<20 | m.Minor)
			}
		}
	}
	return devices
}

// openInView finds a file as the caller would, whose root may not be the broker's.
func (c *seccompCall) openInView(path string) (int, error) {
	const flags = unix.O_PATH | unix.O_CLOEXEC
	path, err := c.absolute(path)
	if err != nil {
		return -1, err
	}
	root, err := c.closeLater(unix.Open(c.procPath("root"), flags, 0))
	if err != nil {
		return -1, err
	}
	// The links in /proc would lead the broker to places that the caller cannot reach.
	how := unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS}
	for {
		// The kernel asks for another try if anything on the host was renamed meanwhile.
		if fd, err := unix.Openat2(root, path, &how); !errors.Is(err, unix.EAGAIN) {
			return c.closeLater(fd, err)
		}
	}
}

// absolute spells out a path that starts at the caller's working directory or at one of its descriptors.
func (c *seccompCall) absolute(path string) (string, error) {
	start, rest := "cwd", "/"+path
	if name, isOwn := ownProcName(path); isOwn {
		number, isDescriptor := strings.CutPrefix(name, "fd/")
		if start, _, _ = strings.Cut(number, "/"); isDescriptor {
			start = "fd/" + start
		}
		rest = name[len(start):]
	} else if filepath.IsAbs(path) {
		return path, nil
	}
	dir, err := os.Readlink(c.procPath(start))
	return dir + rest, err
}

// checkServers fails unless every socket that matches is held by the pod's own processes,
// or was made in one of the directories.
func (b *Broker) checkServers(matches func(boundSocket) bool, dirs []string) error {
	all, err := listBoundSockets()
	if err != nil {
		return unix.EACCES
	}
	found := false
	for _, s := range all {
		if !matches(s) {
			continue
		}
		if found = true; !withinAny(filepath.Clean(s.name), dirs) && !b.podHolds(s) {
			return unix.EACCES
		}
	}
	if !found {
		return unix.ECONNREFUSED
	}
	return nil
}

// podHolds remembers what it has found, since the search goes through all of the host's processes.
func (b *Broker) podHolds(s boundSocket) bool {
	known := &b.ownSockets[s.cookie%uint64(len(b.ownSockets))]
	if s.cookie != 0 && known.Load() == s.cookie {
		return true
	}
	processes, _ := procfs.AllProcs()
	for _, p := range processes {
		if inPod, _ := b.inPod(p.PID); !inPod {
			continue
		}
		if held, _ := p.FileDescriptorTargets(); slices.Contains(held, fmt.Sprintf("socket:[%d]", s.inode)) {
			known.Store(s.cookie)
			return true
		}
	}
	return false
}

type fileID struct{ inode, device uint32 }

// boundSocket is a Unix socket that others may connect to.
type boundSocket struct {
	inode uint32
	// cookie is a number that the kernel never uses again.
	cookie uint64
	name   string
	file   fileID
}

// From linux/unix_diag.h.
const (
	diagRequestSize, diagReplySize = 24, 16
	diagName, diagFile             = 0, 1
	stateClosed, stateListening    = 7, 10
)

func listBoundSockets() ([]boundSocket, error) {
	order := binary.NativeEndian
	query := make([]byte, diagRequestSize)
	query[0] = unix.AF_UNIX
	order.PutUint32(query[4:], 1<<stateClosed|1<<stateListening)
	order.PutUint32(query[12:], 1<<diagName|1<<diagFile)
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(query)
	replies, err := request.Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
	if err != nil {
		return nil, err
	}
	sockets := make([]boundSocket, len(replies))
	for i, reply := range replies {
		attributes, err := nl.ParseRouteAttrAsMap(reply[diagReplySize:])
		if err != nil {
			return nil, err
		}
		sockets[i] = boundSocket{inode: order.Uint32(reply[4:]), cookie: order.Uint64(reply[8:]), name: string(attributes[diagName].Value)}
		if file := attributes[diagFile].Value; file != nil {
			sockets[i].file = fileID{order.Uint32(file), order.Uint32(file[4:])}
		}
	}
	return sockets, nil
}
