package keeper

import (
	"context"
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// PID is that of the keeper that serves the state directory now. It starts none.
func PID(ctx context.Context, stateDir string) (int, error) {
	store, err := OpenTaskStore(stateDir)
	if err != nil {
		return 0, err
	}
	conn, err := store.connect(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(failure, err); err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}
