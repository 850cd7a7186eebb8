// Package isolate runs a test binary, or any other program, in mount, network,
// PID, UTS, IPC and cgroup namespaces of its own, where it can make containers
// without touching the host. That takes root on Linux.
//
// Inside, loopback is the only link; /proc, /sys, /run, /var/log, /dev/shm and
// $TMPDIR are private; mounts are shared, but not with the host; and the cgroups
// are rooted at a new group. All of it goes when the program ends or is killed.
package isolate

import (
	"fmt"
	"os"
	"testing"
)

// marker is in the private /run. Unlike a variable, it is still seen by a
// program that runs itself with an empty environment.
const marker = "/run/vkubelet-isolated"

// Main runs the tests in isolation where it can, else in place, and returns the
// exit code. A test binary that also plays other parts, such as the keeper's,
// must look at its arguments before it calls Main.
func Main(m *testing.M) int {
	if Possible() != nil {
		return m.Run()
	}
	return Run(m.Run)
}

// Run calls body in isolation and returns its exit code. It runs the program
// again with the same arguments, so whatever precedes the call happens several times.
func Run(body func() int) int {
	if Inside() {
		return body()
	}
	code, err := run()
	if err != nil {
		fmt.Fprintln(os.Stderr, "isolate:", err)
		return 1
	}
	return code
}

// Inside reports whether this process is isolated.
func Inside() bool {
	_, err := os.Stat(marker)
	return err == nil
}

// Need skips the test unless it is isolated.
func Need(t testing.TB) {
	t.Helper()
	if Inside() {
		return
	}
	err := Possible()
	if err == nil {
		t.Fatal("TestMain must call isolate.Main")
	}
	Skip(t, err.Error())
}

// Skip skips a test for something that the host lacks.
func Skip(t testing.TB, why string) {
	t.Helper()
	t.Skip("SKIPPED: " + why)
}
