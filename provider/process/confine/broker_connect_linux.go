package confine

import (
	"encoding/binary"
	"errors"
	"strings"
	"time"
	"unsafe"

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
