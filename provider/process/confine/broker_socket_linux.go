package confine

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// systemSockets answer look-ups of hosts and users, or take log lines. They act for nobody.
func systemSockets() []string {
	return []string{
		"/run/systemd/resolve/io.systemd.Resolve", "/run/systemd/userdb", "/run/avahi-daemon/socket",
		"/var/lib/sss/pipes/nss", "/run/nslcd/socket",
		"/run/systemd/journal", "/dev/log",
	}
}

// maxAddress is the size of the kernel's struct sockaddr_storage.
const maxAddress = 128

// connect lets the caller reach any network address, but of Unix sockets only the
// pod's own, those in its volumes and the system's.
func (b *Broker) connect(c *call) error {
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
	if binary.NativeEndian.Uint16(address) == unix.AF_UNIX && len(address) > 2 {
		if address, err = b.checkUnixAddress(c, address); err != nil {
			return err
		}
	}
	if err := c.stillWaiting(); err != nil {
		return err
	}
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&address[0])), uintptr(len(address))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// checkUnixAddress returns an address that cannot come to mean another socket.
func (b *Broker) checkUnixAddress(c *call, address []byte) ([]byte, error) {
	family, name := address[:2], address[2:]
	if abstract := name[0] == 0; abstract {
		return address, b.checkServer(func(s boundSocket) bool { return bytes.Equal(s.name, name) })
	}
	name, _, _ = bytes.Cut(name, []byte{0})
	file, err := c.openInView(string(name))
	if err != nil {
		return nil, err
	}
	path, err := os.Readlink(descriptorPath(file))
	if err != nil {
		return nil, err
	}
	address = slices.Concat(family, []byte(descriptorPath(file)))
	inVolume := slices.ContainsFunc(b.volumes, func(v Volume) bool { return within(path, v.Path) }) && b.rules.access(filepath.Join("/", path)) != hidden
	if inVolume || b.rules.access(filepath.Join("/", path)) == writable || withinAny(path, systemSockets()) {
		return address, nil
	}
	var stat unix.Stat_t
	if err := unix.Fstat(file, &stat); err != nil {
		return nil, err
	}
	// This is how the kernel itself packs a device's number.
	id := fileID{inode: uint32(stat.Ino), device: unix.Major(stat.Dev)<<20 | unix.Minor(stat.Dev)}
	return address, b.checkServer(func(s boundSocket) bool { return s.file == id })
}

// openInView finds a file as the caller would, whose root may not be the broker's.
func (c *call) openInView(path string) (int, error) {
	const flags = unix.O_PATH | unix.O_CLOEXEC
	if own, isProc := c.ownProcPath(path); isProc {
		return c.keep(unix.Open(own, flags, 0))
	}
	if !filepath.IsAbs(path) {
		dir, err := os.Readlink(c.procPath("cwd"))
		if err != nil {
			return -1, err
		}
		path = dir + "/" + path
	}
	root, err := c.keep(unix.Open(c.procPath("root"), flags, 0))
	if err != nil {
		return -1, err
	}
	for {
		// The kernel asks for another try if anything on the host was renamed meanwhile.
		if fd, err := unix.Openat2(root, path, &unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_IN_ROOT}); err != unix.EAGAIN { //nolint:errorlint // It is a bare errno.
			return c.keep(fd, err)
		}
	}
}

// checkServer fails unless the pod's own processes hold every socket that matches.
func (b *Broker) checkServer(matches func(boundSocket) bool) error {
	all, err := listBoundSockets()
	if err != nil {
		return unix.EACCES
	}
	var wanted []string
	for _, s := range all {
		if matches(s) {
			wanted = append(wanted, fmt.Sprintf("socket:[%d]", s.inode))
		}
	}
	if len(wanted) == 0 {
		return unix.ECONNREFUSED
	}
	processes, _ := procfs.AllProcs()
	for _, p := range processes {
		if inPod, _ := b.inPod(p.PID); inPod {
			held, _ := p.FileDescriptorTargets()
			if wanted = slices.DeleteFunc(wanted, func(s string) bool { return slices.Contains(held, s) }); len(wanted) == 0 {
				return nil
			}
		}
	}
	return unix.EACCES
}

type fileID struct{ inode, device uint32 }

// boundSocket is a Unix socket that others may connect to.
type boundSocket struct {
	inode uint32
	name  []byte
	file  fileID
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
		sockets[i] = boundSocket{inode: order.Uint32(reply[4:]), name: attributes[diagName].Value}
		if file := attributes[diagFile].Value; file != nil {
			sockets[i].file = fileID{order.Uint32(file), order.Uint32(file[4:])}
		}
	}
	return sockets, nil
}
