package main

import (
	"net"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// listenerVariable names the descriptor that the demo hands down into its namespaces.
const listenerVariable = "DEMO_LISTENER_FD"

// hostListener listens on the host's loopback. A socket stays in the network
// namespace where it was made, so the first run makes it and the others inherit it.
func hostListener() (net.Listener, error) {
	if fd, err := strconv.Atoi(os.Getenv(listenerVariable)); err == nil {
		if !isolate.Inside() {
			return nil, nil // This run only passes it on.
		}
		file := os.NewFile(uintptr(fd), "listener")
		defer file.Close()
		return net.FileListener(file)
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	file, err := listener.File()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// The copy survives exec, and is clear of the low numbers that a child is given.
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD, 100)
	if err != nil {
		return nil, err
	}
	return listener, os.Setenv(listenerVariable, strconv.Itoa(fd))
}
