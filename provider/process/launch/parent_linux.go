package launch

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/process/confine"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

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
		// A signal has ended it, and that is the command's end too.
		return nil //nolint:nilerr // See above.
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
