package keeper

import (
	"context"
	"io"
	"os"
	"sync"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// lingerTime is how long a terminal is read after its command has exited.
const lingerTime = 250 * time.Millisecond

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

// feed passes on the client's input and its terminal's size.
func (w *execWiring) feed(ctx context.Context, streams provider.Streams) {
	if streams.Stdin != nil {
		go func() {
			_, _ = io.Copy(w.input, streams.Stdin)
			if !w.tty {
				closeFiles(w.input)
			}
		}()
	}
	if w.tty {
		go followResizes(ctx, streams.Resize, func(size provider.TerminalSize) { resize(w.input, size) })
	}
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

// drain is for after the command's exit. It returns when the command's children
// too have closed the pipes, and all has been passed on. A terminal ends with the command.
func (w *execWiring) drain() {
	closeFiles(w.stdio[:]...)
	if w.tty {
		w.stopAt(time.Now().Add(lingerTime))
	}
	for _, p := range w.pumps {
		<-p.done
	}
}

func (w *execWiring) stopAt(when time.Time) {
	for _, p := range w.pumps {
		p.stopAt(when)
	}
}

// close does not wait: a pump may be stuck in a write to the client.
func (w *execWiring) close() {
	closeFiles(w.stdio[:]...)
	w.stopAt(time.Now())
	if w.socket != nil {
		w.socket.close()
	}
	// A terminal's master is its pump's to close.
	if !w.tty {
		closeFiles(w.input)
	}
}
