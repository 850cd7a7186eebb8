// Package unixsocket has Unix sockets whose paths may be longer than a socket's address.
package unixsocket

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
)

// maxSocketPath is the longest address that both Linux and macOS take.
const maxSocketPath = 103

// withSocketPath calls use with a name for a socket in dir that is short enough.
func withSocketPath[T any](dir, name string, use func(path string) (T, error)) (T, error) {
	if path := filepath.Join(dir, name); len(path) <= maxSocketPath {
		return use(path)
	}
	alias, release, err := shortAlias(dir)
	if err != nil {
		var none T
		return none, err
	}
	defer release()
	return use(filepath.Join(alias, name))
}

// Listen replaces the Unix socket called name in dir, whose path may be of any length.
func Listen(dir, name string) (*net.UnixListener, error) {
	_ = os.Remove(filepath.Join(dir, name))
	listener, err := withSocketPath(dir, name, func(path string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	})
	if err != nil {
		return nil, err
	}
	// By the time it closes, another listener may have taken the name.
	listener.SetUnlinkOnClose(false)
	return listener, nil
}

// Dial connects to the Unix socket called name in dir, whose path may be of any length.
func Dial(ctx context.Context, dir, name string) (net.Conn, error) {
	return withSocketPath(dir, name, func(path string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	})
}

// PeerUser returns the effective user ID that the other end had when it connected.
func PeerUser(conn *net.UnixConn) (int, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var uid int
	failure := raw.Control(func(fd uintptr) { uid, err = peerUser(int(fd)) })
	return uid, errors.Join(failure, err)
}
