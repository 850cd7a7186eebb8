package local

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"
	"k8s.io/client-go/tools/remotecommand"
)

// killedBy returns the exit code that a shell reports for a signal.
func killedBy(sig syscall.Signal) error { return exitCode(128 + sig) }

// untilSignal lets a command tidy up after a signal that would have ended it at once. The
// context's cause is then killedBy that signal, unless fail gave another.
func untilSignal(parent context.Context) (ctx context.Context, fail context.CancelCauseFunc, stop func()) {
	ctx, fail = context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(sig) { // as under nohup
			signal.Notify(signals, sig)
		}
	}
	// With this, a write to a closed pipe returns an error.
	brokenPipes := make(chan os.Signal, 1)
	signal.Notify(brokenPipes, syscall.SIGPIPE)
	go func() {
		select {
		case sig := <-signals:
			fail(killedBy(sig.(syscall.Signal)))
		case <-ctx.Done():
		}
	}()
	return ctx, fail, func() {
		signal.Stop(signals)
		signal.Stop(brokenPipes)
		fail(nil)
	}
}

// rawTerminal passes every key on, and tells of its size.
type rawTerminal struct {
	fd      int
	before  *term.State
	resized chan os.Signal
	done    <-chan struct{}
}

func makeRaw(ctx context.Context, file *os.File) (*rawTerminal, error) {
	t := &rawTerminal{fd: int(file.Fd()), resized: make(chan os.Signal, 1), done: ctx.Done()}
	var err error
	if t.before, err = term.MakeRaw(t.fd); err != nil {
		return nil, fmt.Errorf("cannot set up the terminal: %w", err)
	}
	t.resized <- syscall.SIGWINCH // for the first size
	signal.Notify(t.resized, syscall.SIGWINCH)
	return t, nil
}

func (t *rawTerminal) restore() {
	signal.Stop(t.resized)
	_ = term.Restore(t.fd, t.before) // fails only if the terminal is gone
}

// Next implements remotecommand.TerminalSizeQueue.
func (t *rawTerminal) Next() *remotecommand.TerminalSize {
	select {
	case <-t.done:
		return nil
	case <-t.resized:
	}
	width, height, err := term.GetSize(t.fd)
	if err != nil {
		return nil
	}
	return &remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}
}
