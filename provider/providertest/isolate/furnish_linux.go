package isolate

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	resolvConf = "/etc/resolv.conf"
	inert      = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
)

// furnish makes the new namespaces look like a freshly booted host.
func furnish(groups cgroups) error {
	if err := mount("", "/", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	resolvPath, _ := filepath.EvalSymlinks(resolvConf)
	resolvText, _ := os.ReadFile(resolvConf)

	// Left underneath, the host's cgroups would still be in the mount table.
	_ = unix.Unmount("/sys", unix.MNT_DETACH)
	for _, m := range []struct {
		kind, target string
		flags        uintptr
		options      string
	}{
		{"proc", "/proc", inert, ""},
		{"sysfs", "/sys", inert, ""},
		{"tmpfs", "/run", 0, "mode=755"},
		{"tmpfs", "/var/log", 0, "mode=755"},
		{"tmpfs", "/dev/shm", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
	} {
		if err := mount(m.kind, m.target, m.flags, m.options); err != nil {
			return err
		}
	}
	if err := groups.mount(); err != nil {
		return err
	}
	// systemd-resolved keeps the file in /run.
	if strings.HasPrefix(resolvPath, "/run/") {
		if err := os.MkdirAll(filepath.Dir(resolvPath), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(resolvPath, resolvText, 0o644); err != nil {
			return err
		}
	}
	if err := mount("", "/", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return err
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bring up loopback: %w", err)
	}
	return os.WriteFile(marker, nil, 0o644)
}

func mount(kind, target string, flags uintptr, options string) error {
	if err := unix.Mount(kind, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", kind, target, err)
	}
	return nil
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}
