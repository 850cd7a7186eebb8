package keeper

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// lingerTime is how long Exec waits for output from a command's background children.
	lingerTime = 250 * time.Millisecond
	// abortPatience is how long a cancelled Exec waits for a write to its streams.
	abortPatience = time.Second
)

// Exec runs a command as a child of the calling process, in a session of its
// own. Of spec it uses Args, Env, Dir, User, NoNewPrivileges and ConsoleSocket.
// A non-zero exit is a *provider.ExitError. When ctx ends or a write to the streams fails, the
// session is killed and the cause returned. Stdout and Stderr may be one writer.
//
// Set Bundle if the command is an OCI runtime's exec in the foreground. Its
// terminal then passes keys on untouched, even those typed before the runtime is up.
func Exec(ctx context.Context, spec Spec, streams provider.Streams) error {
	cmd := spec.command()
	if err := cmp.Or(context.Cause(ctx), cmd.check()); err != nil {
		return err
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)

	wiring := &execWiring{abort: abort, tty: streams.TTY}
	defer wiring.close()
	if err := wiring.open(&spec, streams); err != nil {
		return err
	}
	process, err := startCommand(&cmd, wiring.stdio, streams.TTY && wiring.socket == nil)
	if err != nil {
		return err
	}
	setOOMScore(process.Pid, spec.OOMScoreAdj)
	var status error
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		status = awaitStatus(process)
	}()
	if wiring.socket != nil {
		if err := wiring.receiveTerminal(ctx, exited, streams); err != nil {
			if isClosed(exited) && status != nil {
				return status
			}
			killSession(process)
			return cmp.Or(context.Cause(ctx), fmt.Errorf("receive the command's terminal: %w", err))
		}
	}
	if streams.Stdin != nil {
		go func() {
			_, _ = io.Copy(wiring.input, streams.Stdin)
			if !streams.TTY {
				closeFiles(wiring.input)
			}
		}()
	}
	if streams.TTY {
		go followResizes(ctx, streams.Resize, func(size provider.TerminalSize) { resize(wiring.input, size) })
	}

	result := make(chan error, 1)
	go func() {
		<-exited
		wiring.drain()
		result <- status
	}()
	select {
	case err := <-result:
		if ctx.Err() == nil {
			return err
		}
		killSession(process)
	case <-ctx.Done():
		killSession(process)
		select {
		case <-result:
		case <-time.After(abortPatience):
		}
	}
	return context.Cause(ctx)
}

func awaitStatus(process *os.Process) error {
	state, err := process.Wait()
	if err != nil || state.Success() {
		return err
	}
	return &provider.ExitError{Code: exitCode(state.Sys().(syscall.WaitStatus))}
}

// startCommand forks from a thread of its own, whose settings the command inherits.
func startCommand(cmd *command, stdio [3]*os.File, tty bool) (process *os.Process, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		// The thread stays locked, so that it ends with this goroutine.
		runtime.LockOSThread()
		if err = confineThread(cmd.NoNewPrivileges); err != nil {
			return
		}
		setThreadUmask(taskUmask)
		attr := &os.ProcAttr{
			Dir: cmd.Dir,
			// Nil would pass on the caller's environment.
			Env:   append([]string{}, cmd.Env...),
			Files: stdio[:],
			Sys:   &syscall.SysProcAttr{Setsid: true, Setctty: tty, Credential: cmd.credential()},
		}
		err = cmd.search(func(path string) (err error) {
			process, err = os.StartProcess(path, cmd.Args, attr)
			return err
		})
	}()
	<-done
	return process, err
}

// killSession also ends the sessions that the leader's descendants began, as the
// command of an OCI runtime's exec does.
func killSession(leader *os.Process) {
	// The leader goes last: its children can be found only while it is their parent.
	_ = leader.Signal(syscall.SIGSTOP)
	sessions := map[int]bool{leader.Pid: true}
	_ = new(killer).killAll(func(table *processTable) []processInfo {
		found := table.subtrees(func(p processInfo) bool { return sessions[p.session] }, nil)
		for _, p := range found {
			// Zero stands for a session that is out of sight.
			sessions[p.session] = p.session > 0
		}
		if len(found) == 1 {
			return found
		}
		return slices.DeleteFunc(found, func(p processInfo) bool { return p.PID == leader.Pid })
	})
	// The process table may have been out of reach.
	_ = leader.Kill()
}

// execWiring joins a command's stdio to a client's streams.
type execWiring struct {
	abort  context.CancelCauseFunc
	chunks chunkPool
	// stdio is the command's ends. They stay open while it runs, or a command that
	// closed its terminal would be hung up on.
	stdio [3]*os.File
	// input is the other end of stdin, or the terminal's master.
	input *os.File
	tty   bool
	// socket is set if the command sends the terminal.
	socket  *consoleSocket
	pumps   []*pump
	writing sync.Mutex
}

func (w *execWiring) open(spec *Spec, streams provider.Streams) (err error) {
	switch {
	case w.tty && spec.ConsoleSocket != "":
		if w.socket, err = listenForTerminal(spec.Dir, spec.ConsoleSocket); err != nil {
			return err
		}
		null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
		w.stdio = [3]*os.File{null, null, null}
		return err
	case w.tty:
		return w.openTerminal(spec, streams)
	}
	user := spec.User
	if w.stdio[0], w.input, err = os.Pipe(); err != nil {
		return err
	}
	giveTo(user, w.stdio[0])
	if streams.Stdin == nil {
		closeFiles(w.input)
	}
	for i, out := range []io.Writer{streams.Stdout, streams.Stderr} {
		if out == nil {
			// Unlike a pipe, this outlasts Exec for a child in the background.
			if w.stdio[1+i], err = os.OpenFile(os.DevNull, os.O_WRONLY, 0); err != nil {
				return err
			}
			continue
		}
		source, end, err := os.Pipe()
		if err != nil {
			return err
		}
		giveTo(user, end)
		w.stdio[1+i] = end
		w.pump(source, out)
	}
	return nil
}

func (w *execWiring) pump(source *os.File, out io.Writer) {
	w.pumps = append(w.pumps, startPump(source, &w.chunks, func(data []byte) {
		if out == nil {
			return
		}
		w.writing.Lock()
		defer w.writing.Unlock()
		if _, err := out.Write(data); err != nil {
			w.abort(err)
		}
	}))
}

// drain returns when all that the command wrote has been passed on.
func (w *execWiring) drain() {
	closeFiles(w.stdio[:]...)
	for _, p := range w.pumps {
		p.stopAt(time.Now().Add(lingerTime))
	}
	for _, p := range w.pumps {
		<-p.done
	}
}

// close does not wait: a pump may be stuck in a write to the client.
func (w *execWiring) close() {
	closeFiles(w.stdio[:]...)
	for _, p := range w.pumps {
		p.stopAt(time.Now())
	}
	if w.socket != nil {
		w.socket.close()
	}
	// A terminal's master is its pump's to close.
	if !w.tty {
		closeFiles(w.input)
	}
}
