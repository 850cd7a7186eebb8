package keeper

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
)

// The arguments with which this binary runs itself.
const (
	commandName  = "keeper"
	onDemandMode = "on-demand"
	serviceMode  = "service"
	lingerMode   = "linger"
	launchMode   = "launch"
	awaitMode    = "await"
)

const (
	// lockFile holds the PID of the keeper that has it locked.
	lockFile  = "lock"
	logFile   = "keeper.log"
	crashFile = "crash.log"
	maxLog    = 1 << 20

	// readyFD takes the reason why an on-demand keeper could not start. It is
	// closed once this keeper or another serves.
	readyFD = 3

	// deletionDelay lets a deletion of the state directory run its course.
	deletionDelay = 500 * time.Millisecond
)

// Main is the hidden `vkubelet keeper` command, and returns its exit code. args
// follow the word "keeper". Without any, it serves stateDir until a signal stops
// it, taking over from another keeper when that one ends.
func Main(args []string, stateDir func() (string, error)) int {
	err := sealDescriptors()
	switch {
	case err != nil:
	case len(args) == 1 && args[0] == launchMode:
		return trampoline()
	case len(args) > 1 && args[0] == awaitMode:
		var code int
		if code, err = awaitDetached(args[1:]); err == nil {
			return code
		}
	case len(args) == 2 && args[0] == onDemandMode:
		ready := os.NewFile(readyFD, "ready")
		if err = keep(args[1], ready, func() error { return beginLingering(args[1]) }); err != nil {
			_, _ = ready.WriteString(err.Error())
		}
		closeFiles(ready)
	case len(args) == 3 && args[0] == serviceMode:
		err = keepAsService(args[1], args[2])
	case len(args) == 2 && args[0] == lingerMode:
		err = linger(args[1])
	case len(args) == 0:
		var dir string
		if dir, err = stateDir(); err != nil {
			fmt.Fprintln(os.Stderr, "vkubelet keeper:", err)
			return 2 // a restart would not help
		}
		fmt.Fprintln(os.Stderr, "vkubelet keeper: a restart may lose exit codes:", becomeStandIn(dir))
		err = keep(dir, nil, func() error { return nil })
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

func keepAsService(stateDir, standInPID string) error {
	parent, err := joinStandIn(standInPID)
	if err != nil {
		return err
	}
	return keep(stateDir, nil, func() error {
		if err := parent.dismiss(); err != nil {
			return err
		}
		return beginLingering(stateDir)
	})
}

// keep serves stateDir. With ready, it gives way to another keeper, and exits when idle.
// If it stops while it has children, it calls stay with the lock still held.
func keep(stateDir string, ready *os.File, stay func() error) error {
	onDemand := ready != nil
	nameProcess()
	if err := ForbidDumps(); err != nil {
		return err
	}
	spareMemory()
	syscall.Umask(taskUmask)
	store, err := openStore(stateDir)
	if err != nil {
		return err
	}
	lock, err := takeLock(store, !onDemand)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return nil
	} else if err != nil {
		return err
	}
	defer closeFiles(lock)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	log := openOwnLog(store)
	if err := becomeSubreaper(); err != nil {
		return err
	}
	listener, err := listen(store)
	if err != nil {
		return err
	}
	s := newServer(store, log)
	err = s.run(listener, ready, signals)
	_ = listener.Close()
	if s.stop() {
		// Staying does not return, so nobody else would report it.
		if err != nil {
			log.Error("The keeper cannot go on serving", "err", err)
		}
		log.Info("Staying as the parent of running tasks, to note their exit codes", "pid", os.Getpid())
		err = errors.Join(err, stay())
	}
	return err
}

// run recovers the tasks, and serves until the keeper should stop.
func (s *server) run(listener net.Listener, ready *os.File, signals <-chan os.Signal) error {
	onDemand := ready != nil
	displaced := watchDisplacement(s.store, s.log)
	if err := s.recoverTasks(); err != nil {
		return err
	}
	go s.accept(listener)
	s.log.Info("Keeper started", "pid", os.Getpid(), "onDemand", onDemand)
	closeFiles(ready)

	for {
		select {
		case sig := <-signals:
			s.log.Info("Keeper stopping; tasks run on", "signal", sig)
			return nil
		case <-s.dismissed:
			return nil
		case <-s.idle.C:
			if onDemand && s.retire() {
				return nil
			}
		case <-s.quiet.C:
			trim()
		case <-displaced:
			time.Sleep(deletionDelay)
			s.killUnrecorded()
			return fmt.Errorf("the lock or the socket in %s was deleted", s.store.dir)
		}
	}
}

func listen(store store) (net.Listener, error) {
	listener, err := listenIn(store.dir, socketFile)
	if err != nil {
		return nil, err
	}
	return listener, os.Chmod(store.path(socketFile), 0o600)
}

// openOwnLog logs to stderr, and to a bounded file if the disk allows.
func openOwnLog(store store) *slog.Logger {
	if crash, err := os.OpenFile(store.path(crashFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err == nil {
		if info, err := crash.Stat(); err == nil && info.Size() > maxLog {
			_ = crash.Truncate(0)
		}
		_ = debug.SetCrashOutput(crash, debug.CrashOptions{})
		closeFiles(crash)
	}
	// A stderr whose reader has gone must not end the keeper.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	var out io.Writer = os.Stderr
	if file, err := crilog.OpenWriter(store.path(logFile), crilog.Limits{MaxSize: maxLog, MaxFiles: 2}); err == nil {
		out = io.MultiWriter(ownLog{file}, out)
	}
	return slog.New(slog.NewTextHandler(out, nil))
}

// ownLog drops what it cannot write, so that stderr still gets it.
type ownLog struct {
	file *crilog.Writer
}

func (l ownLog) Write(line []byte) (int, error) {
	_ = l.file.Write(provider.Stderr, line)
	return len(line), nil
}
