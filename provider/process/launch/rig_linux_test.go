package launch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/process/confine"
)

func TestMain(m *testing.M) {
	switch {
	case len(os.Args) > 1 && os.Args[1] == Command:
		os.Exit(Main(os.Args[2:]))
	case len(os.Args) > 1 && os.Args[1] == "attempt":
		for _, line := range os.Args[2:] {
			verb, object, _ := strings.Cut(line, " ")
			err := attempt(verb, object)
			if errno, ok := errors.AsType[unix.Errno](err); ok {
				fmt.Println(unix.ErrnoName(errno))
			} else {
				fmt.Println(err)
			}
		}
		return
	case len(os.Args) > 1 && os.Args[1] == "serve":
		for _, address := range os.Args[2:] {
			if err := attempt("listen", address); err != nil {
				panic(err)
			}
		}
		fmt.Println(os.Getpid())
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	os.Exit(m.Run())
}

// attempt makes the system calls that a shell cannot.
func attempt(verb, object string) error {
	pid, _ := strconv.Atoi(object)
	withFile := func(use func(fd int) error) error {
		fd, err := unix.Open(object, unix.O_RDONLY, 0)
		if err != nil {
			return err
		}
		return use(fd)
	}
	switch verb {
	case "read":
		return withFile(unix.Close)
	case "write":
		return os.WriteFile(object, []byte("x"), 0o644)
	case "truncate":
		return unix.Truncate(object, 0)
	case "remove":
		return unix.Unlink(object)
	case "link":
		return unix.Link(object, "linked")
	case "chmod":
		return unix.Chmod(object, 0o755)
	case "fchmod":
		return withFile(func(fd int) error { return unix.Fchmod(fd, 0o755) })
	case "chown":
		return unix.Chown(object, -1, os.Getegid())
	case "touch":
		return unix.UtimesNano(object, []unix.Timespec{{Sec: 1}, {Sec: 2}})
	case "setxattr":
		return unix.Setxattr(object, "user.mark", nil, 0)
	case "listen":
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		return errors.Join(err, unix.Bind(fd, &unix.SockaddrUnix{Name: object}), unix.Listen(fd, 100))
	case "connect":
		_, err := net.Dial("unix", object)
		return err
	case "connect-within":
		fd, err := unix.Open(filepath.Dir(object), unix.O_PATH, 0)
		if err != nil {
			return err
		}
		return attempt("connect", fmt.Sprintf("/proc/self/fd/%d/%s", fd, filepath.Base(object)))
	case "connect-slowly":
		return connectSlowly(object)
	case "replace-broker":
		return replaceBroker()
	case "signal-reaped":
		fd := -1
		if err := (&exec.Cmd{Path: "/bin/true", SysProcAttr: &syscall.SysProcAttr{PidFD: &fd}}).Run(); err != nil {
			return err
		}
		return unix.PidfdSendSignal(fd, 0, nil, 0)
	case "dial":
		_, err := net.Dial("tcp", object)
		return err
	case "kill":
		return unix.Kill(pid, 0)
	case "tgkill":
		return unix.Tgkill(pid, pid, 0)
	case "pidfd":
		fd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			return err
		}
		return unix.PidfdSendSignal(fd, 0, nil, 0)
	case "setown":
		_, err := unix.FcntlInt(1, unix.F_SETOWN, pid)
		return err
	case "setsig":
		return withFile(func(fd int) error {
			_, err := unix.FcntlInt(uintptr(fd), unix.F_SETSIG, int(unix.SIGKILL))
			return err
		})
	case "prlimit":
		return unix.Prlimit(pid, unix.RLIMIT_CORE, &unix.Rlimit{}, nil)
	case "renice":
		return unix.Setpriority(unix.PRIO_PROCESS, pid, 19)
	case "trace":
		return unix.PtraceSeize(pid)
	}
	return errors.New("no such verb")
}

// connectSlowly fills a server's backlog. The next connect has to heed its timeout, and the
// one after that has to let its thread handle a signal, and then go on.
func connectSlowly(path string) error {
	address := &unix.SockaddrUnix{Name: path}
	var sockets [4]int
	for i := range sockets {
		sockets[i], _ = unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	}
	server, first, second, third := sockets[0], sockets[1], sockets[2], sockets[3]
	if err := errors.Join(
		unix.Bind(server, address), unix.Listen(server, 0), unix.Connect(first, address),
		unix.SetsockoptTimeval(second, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Usec: 1000}),
	); err != nil {
		return err
	}
	for err := error(unix.EINTR); !errors.Is(err, unix.EAGAIN); err = unix.Connect(second, address) {
		if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("a connect with a timeout gave %w", err)
		}
	}
	runtime.LockOSThread()
	thread, handled := unix.Gettid(), make(chan os.Signal, 1)
	signal.Notify(handled, unix.SIGUSR1)
	time.AfterFunc(30*time.Second, func() { panic("the connect has not ended") })
	go func() {
		// The thread's status starts with the number of the call in which it waits.
		for status := []byte(nil); !strings.HasPrefix(string(status), fmt.Sprint(unix.SYS_CONNECT, " ")); runtime.Gosched() {
			status, _ = os.ReadFile(fmt.Sprintf("/proc/self/task/%d/syscall", thread))
		}
		_ = unix.Tgkill(os.Getpid(), thread, unix.SIGUSR1)
		<-handled
		for {
			_, _, _ = unix.Accept(server)
		}
	}()
	return unix.Connect(third, address)
}

// replaceBroker waits for the broker's end, and loads a filter with a listener.
func replaceBroker() error {
	for !errors.Is(unix.Kill(os.Getpid(), 0), unix.ENOSYS) {
		time.Sleep(time.Millisecond)
	}
	filter := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&filter))); errno != 0 {
		return errno
	}
	return nil
}

var users atomic.Uint32

// host is an ordinary user's home, with an agent's files and one pod's folders in it.
type host struct {
	*testing.T
	home   string
	user   *syscall.Credential
	policy confine.Policy
}

// eachMethod skips a method that this machine lacks.
func eachMethod(t *testing.T, test func(*host)) {
	t.Parallel()
	for _, method := range []confine.Method{confine.Namespaces, confine.Landlock} {
		t.Run(string(method), func(t *testing.T) {
			t.Parallel()
			h := newHost(t, method)
			if _, err := h.run("/bin/true"); err != nil && os.Getenv("E2E_REQUIRE_CONTAINERS") == "" {
				t.Skip(err)
			}
			test(h)
		})
	}
}

func newHost(t *testing.T, method confine.Method) *host {
	// Not in /tmp, which is to stay open.
	home, err := os.MkdirTemp("/var/tmp", "vk")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(home)) })
	h := &host{T: t, home: home}
	for _, name := range []string{
		"kubeconfig", "notes", "bin/agent", ".ssh/id", ".tools/tool", "state/pki/key", "state/theirs/secret",
		"state/own/file", "state/settings/file", "state/tmp/file", "state/shm/file",
	} {
		must(t, os.MkdirAll(filepath.Dir(h.path(name)), 0o755))
		must(t, os.WriteFile(h.path(name), []byte(name), 0o644))
	}
	must(t, os.WriteFile(h.path("private"), nil, 0o600))
	must(t, exec.Command("cp", fmt.Sprintf("/proc/%d/exe", os.Getpid()), h.path("helper")).Run())
	if os.Geteuid() == 0 {
		id := 1_700_000_000 + uint32(os.Getpid()%10_000)*1000 + users.Add(1)
		h.user = &syscall.Credential{Uid: id, Gid: id, Groups: []uint32{1_699_999_999}}
		must(t, filepath.WalkDir(home, func(path string, _ fs.DirEntry, err error) error {
			return errors.Join(err, os.Chown(path, int(id), int(id)))
		}))
	}
	h.policy = confine.Policy{
		Method: method, Secrets: []string{h.path("kubeconfig"), h.path("bin/agent"), h.path("state")}, Homes: []string{home},
		Readable: []string{h.path(".tools"), h.path("state/pki")},
		Volumes:  []confine.Volume{{Path: h.path("state/own")}, {Path: h.path("state/settings"), ReadOnly: true}},
		Temp:     h.path("state/tmp"), SharedMemory: h.path("state/shm"),
	}
	return h
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (h *host) path(name string) string { return filepath.Join(h.home, name) }

// asUser is a command that is not confined, as the agent and the keeper are not.
func (h *host) asUser(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), args[0], args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: h.user, Setsid: true}
	return cmd
}

// launcher is what the keeper would run, and the path of its plan.
func (h *host) launcher(pod string, args ...string) (*exec.Cmd, string) {
	plan := Plan{Args: args, Dir: h.path("state/own"), Marker: "MARK=1", Pod: pod + filepath.Base(h.home), Policy: &h.policy}
	if h.policy.Method == confine.Namespaces {
		plan.Account = &Account{Home: plan.Dir}
	}
	path := h.path(fmt.Sprint("state/plan", users.Add(1)))
	task, err := plan.Task(h.path("helper"), path)
	must(h.T, errors.Join(err, os.Chmod(path, 0o644)))
	cmd := h.asUser(task.Args...)
	// The race detector would wait a second at each exit.
	cmd.Env = append([]string{"GORACE=atexit_sleep_ms=0"}, task.Env...)
	return cmd, path
}

func (h *host) run(args ...string) (string, error) {
	cmd, plan := h.launcher("pod", args...)
	output, err := cmd.CombinedOutput()
	if reason := StartError(plan); reason != "" {
		err = errors.New(reason)
	}
	return string(output), err
}

func (h *host) shell(script string) string {
	h.Helper()
	output, err := h.run("/bin/sh", "-ec", script)
	if err != nil {
		h.Fatalf("%v: %s", err, output)
	}
	return output
}

// start returns the first line of a command that ends with its input.
func (h *host) start(cmd *exec.Cmd) string {
	h.Helper()
	input, err := cmd.StdinPipe()
	must(h.T, err)
	output, err := cmd.StdoutPipe()
	must(h.T, err)
	cmd.Stderr = os.Stderr
	must(h.T, cmd.Start())
	h.Cleanup(func() {
		_ = input.Close()
		_ = cmd.Wait()
	})
	line, err := bufio.NewReader(output).ReadString('\n')
	must(h.T, err)
	return strings.TrimSpace(line)
}

const succeeded = "<nil>"

// expect makes the attempts as one confined process. Each that must fail has to succeed
// without confinement, or the test would prove nothing.
func (h *host) expect(allowed, denied []string) {
	h.Helper()
	attempts := append(append([]string{h.path("helper"), "attempt"}, denied...), allowed...)
	output, err := h.run(attempts...)
	results := strings.Split(strings.TrimSpace(output), "\n")
	if err != nil || len(results) != len(attempts)-2 {
		h.Fatalf("%v: %s", err, output)
	}
	for i, result := range results {
		if (result == succeeded) != (i >= len(denied)) {
			h.Errorf("%s: %s", attempts[i+2], result)
		}
	}
	free := h.asUser(attempts[:2+len(denied)]...)
	free.Dir = h.path("state/own")
	text, err := free.Output()
	must(h.T, err)
	for i, result := range strings.Fields(string(text)) {
		if result != succeeded && !strings.HasPrefix(denied[i], "trace") {
			h.Errorf("%s fails without confinement too: %s", denied[i], result)
		}
	}
}

// each pairs every verb with every object.
func each(verbs string, objects ...string) (attempts []string) {
	for verb := range strings.FieldsSeq(verbs) {
		for _, object := range objects {
			attempts = append(attempts, verb+" "+object)
		}
	}
	return attempts
}
