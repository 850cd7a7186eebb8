//go:build linux

package namespace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"
)

// Pinned reports whether a namespace is mounted at path. A crash or an unmount leaves a bare file there.
func Pinned(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.NSFS_MAGIC
}

// threadNamespace is the calling thread's namespace of the pin's kind. Pins in a Set's folder are named as in /proc.
func threadNamespace(pin string) string {
	if filepath.Dir(pin) == netnsDir {
		return "/proc/thread-self/ns/net"
	}
	return "/proc/thread-self/ns/" + filepath.Base(pin)
}

// inside runs work on a thread that has joined the pinned namespace.
func inside(pin string, work func() error) error {
	return onLockedThread(pin, func() error {
		target, err := os.Open(pin)
		if err != nil {
			return err
		}
		defer target.Close()
		if err := unix.Setns(int(target.Fd()), 0); err != nil {
			return fmt.Errorf("enter the namespace %s: %w", pin, err)
		}
		return work()
	})
}

// onLockedThread runs work, which may move its thread to another namespace of the
// pin's kind, and moves the thread back.
func onLockedThread(pin string, work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread stands for the process in /proc. While it is
			// held here, the second attempt cannot land on it.
			defer runtime.UnlockOSThread()
			done <- onLockedThread(pin, work)
			return
		}
		original, err := os.Open(threadNamespace(pin))
		if err != nil {
			runtime.UnlockOSThread()
			done <- err
			return
		}
		defer original.Close()
		err = work()
		if returnErr := unix.Setns(int(original.Fd()), 0); returnErr != nil {
			// A thread that is still locked ends with its goroutine.
			done <- errors.Join(err, fmt.Errorf("leave the namespace %s: %w", pin, returnErr))
			return
		}
		runtime.UnlockOSThread()
		done <- err
	}()
	return <-done
}

// Dial connects to a port on the pod's loopback, over IPv4 or else IPv6. It returns a *net.TCPConn.
func (s Set) Dial(ctx context.Context, port int32) (io.ReadWriteCloser, error) {
	var conn net.Conn
	err := inside(s.Network(), func() error {
		// Given one literal address, a Dialer opens its socket on the calling thread.
		var dialer net.Dialer
		var err4, err6 error
		if conn, err4 = dialer.DialContext(ctx, "tcp4", fmt.Sprintf("127.0.0.1:%d", port)); err4 == nil {
			return nil
		}
		if conn, err6 = dialer.DialContext(ctx, "tcp6", fmt.Sprintf("[::1]:%d", port)); err6 == nil {
			return nil
		}
		return fmt.Errorf("%w; %w", err4, err6)
	})
	if err != nil {
		if conn != nil {
			conn.Close()
		}
		return nil, fmt.Errorf("connect to port %d inside the pod: %w", port, err)
	}
	return conn, nil
}

// SetSysctls sets each in turn, inside the pod's own namespaces only.
func (s Set) SetSysctls(sysctls []v1.Sysctl) error {
	for _, asked := range sysctls {
		if err := s.setSysctl(sysctl.NormalizeName(asked.Name), asked.Value); err != nil {
			return fmt.Errorf("set sysctl %q to %q: %w", asked.Name, asked.Value, err)
		}
	}
	return nil
}

func (s Set) setSysctl(name, value string) error {
	// In the dotted form a slash stands for a dot, as in net.ipv4.conf.eth0/100.rp_filter.
	path := strings.NewReplacer(".", "/", "/", ".").Replace(name)
	if !fs.ValidPath(path) {
		return errors.New("the name is not valid")
	}
	var pin string
	switch kind, _, _ := sysctl.GetNamespace(name); kind {
	case sysctl.NetNamespace:
		pin = s.Network()
	case sysctl.IPCNamespace:
		pin = s.IPC()
	case sysctl.UTSNamespace:
		pin = s.UTS()
	}
	if !Pinned(pin) {
		return errors.New("it is not in a namespace of the pod's own")
	}
	return inside(pin, func() error {
		file, err := os.OpenFile("/proc/sys/"+path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		// The kernel ignores an empty write, but takes an empty line for a value.
		_, err = file.WriteString(value + "\n")
		return errors.Join(err, file.Close())
	})
}
