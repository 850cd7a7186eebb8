package launch

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/process/confine"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// enterMode is the argument of a launcher's child, which confines itself.
const enterMode = "--enter"

// Main is the hidden command, and returns its exit code. args follow its name.
func Main(args []string) int {
	// Namespaces, Landlock and seccomp belong to the thread that calls exec.
	runtime.LockOSThread()
	switch {
	case len(args) == 1 && args[0] == enterMode:
		control := inherit(podexec.ControlFD)
		return reportFailure(control, enter(control))
	case len(args) == 1:
		control := inherit(podexec.ControlFD)
		plan, err := decode(control)
		if err != nil {
			return reportFailure(control, err)
		}
		return run(plan, control, inherit(podexec.ExitFD))
	case len(args) == 2:
		// It is opened now, because the command's user may not be allowed to.
		failure, err := createLocked(failureFile(args[1]))
		if err != nil {
			return reportFailure(os.Stderr, err)
		}
		plan, err := Load(args[1])
		if err != nil {
			return reportFailure(failure, err)
		}
		return run(plan, failure, nil)
	}
	fmt.Fprintln(os.Stderr, "vkubelet launch is for the agent's own use")
	return 2
}

func createLocked(path string) (*os.File, error) {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	return file, errors.Join(unix.Flock(int(file.Fd()), unix.LOCK_EX), os.Rename(file.Name(), path))
}

func inherit(fd int) *os.File {
	syscall.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "the parent's descriptor")
}

func reportFailure(failure io.Writer, err error) int {
	_, _ = io.WriteString(failure, err.Error())
	return proc.StartErrorCode
}

// run closes failure once the command runs. exit is set for an exec.
func run(plan *Plan, failure, exit *os.File) int {
	if plan.Policy == nil {
		return reportFailure(failure, setUpAndExecute(plan))
	}
	child, err := startConfined(plan)
	if err != nil {
		return reportFailure(failure, err)
	}
	_ = failure.Close()
	return child.wait(exit)
}

// setUpAndExecute returns only if the command did not run.
func setUpAndExecute(plan *Plan) error {
	if err := joinCgroups(plan.Cgroups); err != nil {
		return err
	}
	if plan.Account != nil {
		// As a slave, the namespace still gets what the host mounts later.
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("make a mount namespace", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
			return os.NewSyscallError("detach the mount namespace", err)
		}
		if err := addAccount(plan); err != nil {
			return err
		}
	}
	return plan.execute()
}

// execute replaces the process with the command, or returns why it cannot.
func (p *Plan) execute() error {
	command := p.command()
	err := command.Become()
	if p.Confidential {
		return errors.New(proc.Withhold(err.Error()))
	}
	return err
}

// joinCgroups is called after the Go runtime has started, so that its memory is not charged to the container.
func joinCgroups(dirs []string) error {
	for _, dir := range dirs {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0); err != nil {
			return fmt.Errorf("join the container's cgroup: %w", err)
		}
	}
	return nil
}

// enter is the launcher's child. It returns only if the command did not run.
func enter(control *os.File) error {
	// This copy of the control socket only reserves the number. Left open, it would keep the launcher waiting.
	syscall.CloseOnExec(listenerFD)
	plan, err := decode(control)
	if err != nil {
		return err
	}
	if err := joinCgroups(plan.Cgroups); err != nil {
		return err
	}
	if plan.Account != nil {
		if err := addAccount(plan); err != nil {
			return err
		}
	}
	listener, err := plan.Policy.Enter()
	if err != nil {
		return err
	}
	if err := unix.Dup3(listener, listenerFD, unix.O_CLOEXEC); err != nil {
		return os.NewSyscallError("dup3", err)
	}
	if _, err := control.Write([]byte{entered}); err != nil {
		return err
	}
	if _, err := control.Read(make([]byte, 1)); err != nil {
		return errors.New("the launcher has gone")
	}
	return plan.execute()
}

// addAccount gives the command's user and group their entries, in the caller's own mount
// namespace. ssh refuses to run without one, and looks for ~/.ssh in the home that it names.
func addAccount(plan *Plan) error {
	uid, gid := strconv.Itoa(os.Geteuid()), strconv.Itoa(os.Getegid())
	if plan.User != nil {
		uid, gid = fmt.Sprint(plan.User.UID), fmt.Sprint(plan.User.GID)
	}
	err := errors.Join(
		editDatabase("/etc/passwd", uid, func(name string) []string {
			return []string{cmp.Or(plan.Account.Name, name), "x", uid, gid, "", plan.Account.Home, "/bin/sh"}
		}),
		editDatabase("/etc/group", gid, func(name string) []string { return []string{name, "x", gid, ""} }),
	)
	if err != nil || plan.Policy != nil {
		return err
	}
	// The name service's cache would answer from the host's files. A confined process cannot reach it.
	if err := confine.Overlay("/var/run/nscd/socket", nil); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func editDatabase(path, id string, entry func(name string) []string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return confine.Overlay(path, []byte(withEntry(string(text), id, entry)))
}

// withEntry replaces the line whose third field is id, keeping its name, or adds one.
func withEntry(database, id string, entry func(name string) []string) string {
	lines := strings.FieldsFunc(database, func(r rune) bool { return r == '\n' })
	i := slices.IndexFunc(lines, func(line string) bool {
		fields := strings.Split(line, ":")
		return len(fields) > 2 && fields[2] == id
	})
	if i < 0 {
		i = len(lines)
		lines = append(lines, "pod"+id)
	}
	name, _, _ := strings.Cut(lines[i], ":")
	lines[i] = strings.Join(entry(name), ":")
	return strings.Join(lines, "\n") + "\n"
}

// The launcher sends its child the plan. The child answers with the byte entered, and
// waits for one back, which says that its seccomp listener has been taken from
// listenerFD. All else that it writes is the reason why the command did not run.
const (
	entered    = 0
	listenerFD = podexec.ControlFD + 1
)

// confinedChild is a confined command, as its launcher sees it.
type confinedChild struct{ *os.Process }

func startConfined(plan *Plan) (confinedChild, error) {
	if err := proc.BecomeSubreaper(); err != nil {
		return confinedChild{}, err
	}
	control, theirs, err := procio.SocketPair()
	if err != nil {
		return confinedChild{}, err
	}
	defer control.Close()

	// The command leads a session, as it would with no launcher.
	attr := &syscall.SysProcAttr{Setsid: true, Setctty: giveUpTerminal(), Pdeathsig: syscall.SIGKILL}
	plan.Policy.Prepare(attr)
	signals := make(chan os.Signal, 16)
	signal.Notify(signals)
	process, err := os.StartProcess("/proc/self/exe", []string{os.Args[0], Command, enterMode}, &os.ProcAttr{
		// The last one only keeps listenerFD free.
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr, podexec.ControlFD: theirs, listenerFD: theirs}, Sys: attr,
	})
	_ = theirs.Close()
	if err != nil {
		return confinedChild{}, fmt.Errorf("start a process with %s: %w", plan.Policy.Method, errors.Unwrap(err))
	}
	c := confinedChild{process}
	go c.forward(signals)
	if err := c.handshake(plan, control); err != nil {
		_ = c.Kill()
		_, _ = c.Wait()
		return confinedChild{}, err
	}
	return c, nil
}

// giveUpTerminal reports whether the launcher had one, which its child can then take.
func giveUpTerminal() bool {
	signal.Ignore(syscall.SIGHUP)
	return unix.IoctlSetInt(0, unix.TIOCNOTTY, 0) == nil
}

// handshake sends the plan, starts the broker, and returns once the command runs.
func (c confinedChild) handshake(plan *Plan, control *os.File) error {
	data, err := plan.encode()
	if err != nil {
		return err
	}
	// If the child has ended, the read below says so.
	_, _ = control.Write(data)
	first := make([]byte, 1)
	if _, err := control.Read(first); err != nil {
		return nil //nolint:nilerr // A signal has killed the child, and wait reports that as the command's exit.
	}
	if first[0] == entered {
		isLauncher := func(pid int) bool { return pid == os.Getpid() || IsLauncher(pid, plan.Pod) }
		broker, err := confine.NewBroker(plan.Policy, c.Pid, listenerFD, isLauncher)
		if err != nil {
			return err
		}
		// The launcher stays outside the pod's cgroups. Refused a thread at their limit
		// of processes, its Go runtime would crash, and take the command with it.
		go broker.Serve()
		_, _ = control.Write(first)
		first = nil
	}
	rest, _ := io.ReadAll(control)
	if reason := string(first) + string(rest); reason != "" {
		return errors.New(reason)
	}
	return nil
}

// IsLauncher recognises a pod's launchers by their arguments. A process that imitates those only
// exposes its own children to that pod.
func IsLauncher(pid int, pod string) bool {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	_, args, _ := strings.Cut(string(line), "\x00")
	return strings.HasPrefix(args, Command+"\x00"+pod+"\x00")
}

func (c confinedChild) forward(signals <-chan os.Signal) {
	for sig := range signals {
		// These concern the launcher itself.
		if sig != syscall.SIGCHLD && sig != syscall.SIGURG && sig != syscall.SIGPIPE {
			_ = c.Signal(sig)
		}
	}
}

// wait returns the command's exit code. That of an exec goes to exit at once, and the
// launcher stays as the broker of the daemons that the exec has started.
func (c confinedChild) wait(exit *os.File) int {
	releaseStdio()
	debug.FreeOSMemory()
	code := proc.StartErrorCode
	for {
		pid, status, err := proc.Wait(-1, 0)
		if err != nil {
			return code
		}
		if pid != c.Pid {
			continue
		}
		if code = proc.ExitCode(status); exit == nil {
			return code
		}
		_, _ = exit.Write([]byte{byte(code)})
		_ = exit.Close()
	}
}

// releaseStdio lets the streams end when the command closes them.
func releaseStdio() {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer null.Close()
	for fd := range 3 {
		_ = unix.Dup3(int(null.Fd()), fd, 0)
	}
}
