package isolate

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// The caller starts a guard, which starts an init, which starts the program.
// Each is this binary, and knows its part by its name.
const (
	guardName = "isolate-guard"
	initName  = "isolate-init"

	// lifelineFD is a pipe that ends when the caller does.
	lifelineFD = 3
)

// Possible says why this process cannot be isolated, or returns nil.
func Possible() error {
	if os.Geteuid() != 0 {
		return errors.New("containers need root")
	}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	const wanted = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN
	if sets[0].Effective&wanted != wanted {
		return errors.New("containers need root with CAP_SYS_ADMIN and CAP_NET_ADMIN")
	}
	return nil
}

func run() (int, error) {
	if err := Possible(); err != nil {
		return 0, err
	}
	// A parent-death signal and a new cgroup namespace both belong to one thread.
	runtime.LockOSThread()
	var stage func() (int, error)
	switch name, detail, _ := strings.Cut(os.Args[0], " "); name {
	case guardName:
		stage = guard
	case initName:
		stage = func() (int, error) { return runInit(detail) }
	default:
		return call()
	}
	code, err := stage()
	if err == nil {
		syscall.Exit(code) // os.Exit idles for a second under the race detector
	}
	return code, err
}

func call() (int, error) {
	lifeline, held, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer lifeline.Close()
	defer held.Close()
	cmd := self(guardName)
	cmd.ExtraFiles = []*os.File{lifeline}
	// In its own session, the guard survives a kill of the caller's process group.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := start(cmd); err != nil {
		return 0, err
	}
	return wait(cmd)
}

// guard stays on the host, to clear up after the namespaces however they end.
func guard() (code int, err error) {
	syscall.CloseOnExec(lifelineFD)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	temp, err := os.MkdirTemp("", "vk")
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(temp)) }()
	if err := os.Chmod(temp, os.ModeSticky|0o777); err != nil {
		return 0, err
	}
	if err := os.Setenv("TMPDIR", temp); err != nil {
		return 0, err
	}
	groups, err := plannedGroups("isolate-" + filepath.Base(temp))
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, groups.remove()) }()
	if err := groups.create(); err != nil {
		return 0, err
	}

	cmd := self(initName + " " + groups.encode())
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Pdeathsig:  syscall.SIGKILL,
	}
	if err := start(cmd); err != nil {
		return 0, fmt.Errorf("make namespaces: %w", err)
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.NewFile(lifelineFD, "lifeline"))
		_ = cmd.Process.Kill()
	}()
	return wait(cmd)
}

// runInit is PID 1. When it returns, the kernel kills all that is left inside.
func runInit(encodedGroups string) (int, error) {
	groups, err := decodeGroups(encodedGroups)
	if err != nil {
		return 0, err
	}
	if err := groups.enter(); err != nil {
		return 0, fmt.Errorf("enter cgroups: %w", err)
	}
	if err := furnish(groups); err != nil {
		return 0, err
	}
	path, err := os.Executable()
	if err != nil {
		return 0, err
	}
	cmd := self(path)
	cmd.Path = path
	if err := start(cmd); err != nil {
		return 0, err
	}
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if pid == cmd.Process.Pid {
			return exitCode(status), nil
		}
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return 0, err
		}
	}
}

// self keeps the arguments as they are, since the program may parse them before it calls Run.
func self(name string) *exec.Cmd {
	return &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{name}, os.Args[1:]...),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}
}

// start starts cmd, and from then on hands it the signals that ask for an end.
func start(cmd *exec.Cmd) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	return nil
}

func wait(cmd *exec.Cmd) (int, error) {
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	return exitCode(cmd.ProcessState.Sys().(syscall.WaitStatus)), nil
}

func exitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
