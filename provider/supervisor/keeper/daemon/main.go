// Package daemon is the keeper: the process behind `vkubelet keeper` that is the parent of every
// container. Package keeper holds its client, its protocol and its records.
//
// A provider whose containers run under the keeper lists [Command] in its Kind, and needs nothing
// else from this package.
//
// A task starts in three steps, so that no crash makes a command run twice: its process is created
// (a trampoline, or an OCI runtime's init), the intent to run it is written to disk, and only then
// may it execute the command. A new keeper adopts the tasks that it finds in the records.
//
// It does the work of conmon or a containerd shim. Those are separate programs that run once for
// each container, where this is one process in the same static binary.
package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/podexec"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// The arguments after "keeper" with which the keeper executes this binary again. A keeper of an
// earlier release may execute a newer binary, so they must never change.
const (
	serviceMode = "service"
	lingerMode  = "linger"
	launchMode  = "launch"
)

const (
	crashFile = "crash.log"
	maxLog    = 1 << 20

	// readyFD takes the reason why an on-demand keeper could not start. It is
	// closed once this keeper or another serves.
	readyFD = 3

	// deletionDelay gives a deletion of the state directory time to finish.
	deletionDelay = 500 * time.Millisecond
)

// Command is the hidden command that a provider lists if the keeper holds its containers.
func Command() provider.Command {
	return provider.Command{Name: keeper.CommandName, Run: Main, Stop: stopForReset}
}

func stopForReset(ctx context.Context, stateDir string, log *slog.Logger) error {
	client, err := keeper.Open(keeper.Config{StateDir: stateDir, Log: log})
	if err != nil {
		return err
	}
	return client.Shutdown(ctx)
}

// Main is the hidden `vkubelet keeper` command, and returns its exit code. args
// follow the word "keeper". Without any, it serves stateDir until a signal stops
// it, taking over from another keeper when that one ends.
func Main(args []string, stateDir func() (string, error)) int {
	err := procio.CloseOnExecAll()
	switch {
	case err != nil:
	case len(args) == 1 && args[0] == launchMode:
		return runTrampoline()
	case len(args) > 1 && args[0] == podexec.AwaitMode:
		var code int
		if code, err = podexec.Await(args[1:]); err == nil {
			return code
		}
	case len(args) == 2 && args[0] == keeper.OnDemandMode:
		ready := os.NewFile(readyFD, "ready")
		if err = runKeeper(args[1], ready, func() error { return beginLingering(args[1]) }); err != nil {
			_, _ = ready.WriteString(err.Error())
		}
		procio.Close(ready)
	case len(args) == 3 && args[0] == serviceMode:
		err = runAsService(args[1], args[2])
	case len(args) == 2 && args[0] == lingerMode:
		err = linger(args[1])
	case len(args) == 0:
		var dir string
		if dir, err = stateDir(); err != nil {
			fmt.Fprintln(os.Stderr, "vkubelet keeper:", err)
			return 2 // a restart would not help
		}
		fmt.Fprintln(os.Stderr, "vkubelet keeper: a restart may lose exit codes:", becomeStandIn(dir))
		err = runKeeper(dir, nil, func() error { return nil })
	default:
		fmt.Fprintln(os.Stderr, "vkubelet keeper takes no arguments")
		return 2
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "vkubelet keeper:", err)
		return 1
	}
	return 0
}

// runAsService runs the keeper as the stand-in's child. It dies with the stand-in, so that a service
// manager can kill a keeper that hangs, unless it stops gracefully and has to linger.
func runAsService(stateDir, standInPID string) error {
	// The parent-death signal is a setting of this thread.
	runtime.LockOSThread()
	if err := proc.SetParentDeathSignal(syscall.SIGKILL); err != nil {
		return err
	}
	standIn := os.Getppid()
	if strconv.Itoa(standIn) != standInPID {
		return errors.New("the process that started the keeper has ended")
	}
	return runKeeper(stateDir, nil, func() error {
		if err := proc.SetParentDeathSignal(0); err != nil {
			return err
		}
		if err := syscall.Kill(standIn, syscall.SIGUSR1); err != nil {
			return os.NewSyscallError("kill", err)
		}
		return beginLingering(stateDir)
	})
}

// runKeeper serves stateDir. ready is set for an on-demand keeper, which yields to any other and
// exits when idle. If the keeper stops while it has children, it calls stay with the lock still held.
func runKeeper(stateDir string, ready *os.File, stay func() error) error {
	onDemand := ready != nil
	proc.SetName()
	if err := proc.ForbidDumps(); err != nil {
		return err
	}
	// Most of the keeper's heap never changes, so the default would let garbage double it.
	debug.SetGCPercent(50)
	runtime.MemProfileRate = 0
	syscall.Umask(proc.Umask)
	store, err := keeper.OpenTaskStore(stateDir)
	if err != nil {
		return err
	}
	lock, err := takeLock(store, !onDemand)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	defer procio.Close(lock)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	log := openLog(store)
	if err := proc.BecomeSubreaper(); err != nil {
		return err
	}
	listener, err := unixsocket.Listen(store.Dir, keeper.SocketFile)
	if err == nil {
		err = os.Chmod(store.Path(keeper.SocketFile), 0o600)
	}
	if err != nil {
		return err
	}
	s := newServer(store, log)
	err = s.run(listener, ready, signals)
	_ = listener.Close()
	if s.stop() {
		// stay does not return, so the error must be logged here.
		if err != nil {
			log.Error("the keeper cannot go on serving", "error", err)
		}
		log.Info("staying as the parent of running tasks, to note their exit codes", "pid", os.Getpid())
		err = errors.Join(err, stay())
	}
	return err
}

// trimMemory returns to the system at once what Go's runtime would over many minutes. It collects
// twice, because pooled buffers outlast one collection.
func trimMemory() {
	runtime.GC()
	debug.FreeOSMemory()
}

// openLog logs to stderr, and to a bounded file if the disk allows.
func openLog(store keeper.TaskStore) *slog.Logger {
	if crash, err := os.OpenFile(store.Path(crashFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		if info, err := crash.Stat(); err == nil && info.Size() > maxLog {
			_ = crash.Truncate(0)
		}
		_ = debug.SetCrashOutput(crash, debug.CrashOptions{})
		procio.Close(crash)
	}
	// A broken pipe on stderr must not end the keeper.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	var out io.Writer = os.Stderr
	if file, err := crilog.OpenWriter(store.Path(keeper.LogFile), crilog.Limits{MaxSize: maxLog, MaxFiles: 2}); err == nil {
		out = io.MultiWriter(logFileWriter{file}, out)
	}
	return slog.New(slog.NewTextHandler(out, nil))
}

// logFileWriter drops what it cannot write, so that stderr still gets it.
type logFileWriter struct {
	file *crilog.Writer
}

func (l logFileWriter) Write(line []byte) (int, error) {
	_ = l.file.Write(provider.Stderr, line)
	return len(line), nil
}

// A service manager considers a stop complete when the process that it started
// has ended, but a keeper that has stopped may have to stay as its tasks' parent.
// So that process is a stand-in, and the keeper its child. A shell costs far
// less memory than a second copy of this program.
//
// The stand-in passes a stop on, and ends when the keeper does or sends SIGUSR1.
const standInScript = `trap 'exit 0' USR1
"$@" $$ &
trap 'trap "" TERM INT HUP; stopping=1; kill -CONT $!; kill $!' TERM INT HUP
wait $!
code=$?
[ "$stopping" ] || exit $code
wait $!
exit 0`

// becomeStandIn returns only if it cannot, as on a host with no shell.
func becomeStandIn(stateDir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	args := []string{"sh", "-c", standInScript, "vkubelet-keeper", self, keeper.CommandName, serviceMode, stateDir}
	// Without this a panic exits with code 2, after which the systemd unit is not restarted.
	environ := []string{"GOTRACEBACK=crash"}
	return os.NewSyscallError("execute /bin/sh", syscall.Exec("/bin/sh", args, environ))
}

// takeLock takes the lock that makes this process the store's only keeper. Unless block is set, it
// returns EWOULDBLOCK if another keeper holds it.
func takeLock(store keeper.TaskStore, block bool) (*os.File, error) {
	how := unix.LOCK_EX
	if !block {
		how |= unix.LOCK_NB
	}
	for {
		if err := store.Create(); err != nil {
			return nil, err
		}
		lock, err := os.OpenFile(store.Path(keeper.LockFile), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err := procio.Flock(lock, how); err != nil {
			procio.Close(lock)
			return nil, err
		}
		if held, err := lock.Stat(); err != nil || isAt(held, lock.Name()) {
			// The PID is only for operators to read, and a full disk must not keep the keeper from starting.
			_ = lock.Truncate(0)
			_, _ = lock.WriteString(strconv.Itoa(os.Getpid()) + "\n")
			return lock, err
		}
		// The file was deleted during the wait, so its lock excludes nobody.
		procio.Close(lock)
	}
}

// watchDeletion returns a channel that is closed when the lock or the socket is deleted. The keeper
// is then either not the only one, or unreachable.
func watchDeletion(store keeper.TaskStore, log *slog.Logger) <-chan struct{} {
	lock, lockErr := os.Stat(store.Path(keeper.LockFile))
	socket, socketErr := os.Stat(store.Path(keeper.SocketFile))
	deleted := make(chan struct{})
	if lockErr != nil || socketErr != nil {
		close(deleted)
		return deleted
	}
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		err = watcher.Add(store.Dir)
	}
	if err != nil {
		log.Warn("will not notice if the state directory is deleted", "error", err)
		return nil
	}
	go func() {
		defer close(deleted)
		for isAt(lock, store.Path(keeper.LockFile)) && isAt(socket, store.Path(keeper.SocketFile)) {
			select {
			case <-watcher.Events:
			case <-watcher.Errors:
			}
		}
	}()
	return deleted
}

func isAt(file os.FileInfo, path string) bool {
	now, err := os.Stat(path)
	return err == nil && os.SameFile(file, now)
}
