package podexec

import (
	"cmp"
	"context"
	"io"
	"os"
	"sync"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// terminalDrainTime is how long a terminal is read after its command has exited.
const terminalDrainTime = 250 * time.Millisecond

// execStreams joins a command's stdio to a client's streams.
type execStreams struct {
	abort   context.CancelCauseFunc
	buffers procio.BufferPool
	// stdio holds the command's ends. They stay open while it runs, or a command that closed its
	// terminal would get SIGHUP.
	stdio [3]*os.File
	// input is the other end of stdin, or the terminal's master.
	input *os.File
	tty   bool
	// socket is set if the command sends the terminal.
	socket  *procio.ConsoleSocket
	pumps   []*procio.Pump
	writing sync.Mutex
}

func (s *execStreams) open(spec *Spec, streams provider.Streams) (err error) {
	switch {
	case s.tty && spec.ConsoleSocket != "":
		if s.socket, err = procio.ListenForTerminal(spec.Command.Dir, spec.ConsoleSocket); err != nil {
			return err
		}
		null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
		s.stdio = [3]*os.File{null, null, null}
		return err
	case s.tty:
		return s.openTerminal(spec, streams)
	}
	user := cmp.Or(spec.StdioOwner, spec.Command.User)
	if s.stdio[0], s.input, err = os.Pipe(); err != nil {
		return err
	}
	user.Chown(s.stdio[0])
	if streams.Stdin == nil {
		procio.Close(s.input)
	}
	for i, out := range []io.Writer{streams.Stdout, streams.Stderr} {
		if out == nil {
			// Unlike a pipe, this outlasts Exec for a child in the background.
			if s.stdio[1+i], err = os.OpenFile(os.DevNull, os.O_WRONLY, 0); err != nil {
				return err
			}
			continue
		}
		source, end, err := os.Pipe()
		if err != nil {
			return err
		}
		user.Chown(end)
		s.stdio[1+i] = end
		s.pump(source, out)
	}
	return nil
}

// copyInput passes on the client's input and its terminal's size.
func (s *execStreams) copyInput(ctx context.Context, streams provider.Streams) {
	if streams.Stdin != nil {
		go func() {
			_, _ = io.Copy(s.input, streams.Stdin)
			if !s.tty {
				procio.Close(s.input)
			}
		}()
	}
	if s.tty {
		go procio.FollowResizes(ctx, streams.Resize, func(size provider.TerminalSize) { procio.Resize(s.input, size) })
	}
}

func (s *execStreams) pump(source *os.File, out io.Writer) {
	s.pumps = append(s.pumps, procio.StartPump(source, &s.buffers, func(data []byte) {
		if out == nil {
			return
		}
		s.writing.Lock()
		defer s.writing.Unlock()
		if _, err := out.Write(data); err != nil {
			s.abort(err)
		}
	}))
}

// drain is called after the command's exit. It returns when the command's children too have closed
// the pipes, and all output has been passed on. A terminal ends with the command.
func (s *execStreams) drain() {
	procio.Close(s.stdio[:]...)
	if s.tty {
		s.stopAt(time.Now().Add(terminalDrainTime))
	}
	for _, p := range s.pumps {
		p.Wait()
	}
}

func (s *execStreams) stopAt(when time.Time) {
	for _, p := range s.pumps {
		p.StopAt(when)
	}
}

// close does not wait: a pump may be stuck in a write to the client.
func (s *execStreams) close() {
	procio.Close(s.stdio[:]...)
	s.stopAt(time.Now())
	if s.socket != nil {
		s.socket.Close()
	}
	// A terminal's master is closed by its pump.
	if !s.tty {
		procio.Close(s.input)
	}
}

// openTerminal gives the command a terminal of its own.
func (s *execStreams) openTerminal(spec *Spec, streams provider.Streams) error {
	open := spec.OpenTerminal
	if open == nil {
		open = procio.OpenTerminal
	}
	master, slave, err := open()
	if err != nil {
		return err
	}
	spec.Command.User.Chown(slave)
	s.input = master
	s.stdio = [3]*os.File{slave, slave, slave}
	s.pump(master, streams.Stdout)
	if spec.OCIRuntime {
		return procio.MakeInputRaw(slave)
	}
	return nil
}

// receiveTerminal waits for the runtime to send a terminal, or to end without.
func (s *execStreams) receiveTerminal(ctx, running context.Context, streams provider.Streams) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(running, cancel)()
	master, slave, err := s.socket.Receive(ctx)
	if err != nil {
		return err
	}
	procio.Close(s.stdio[:]...)
	s.input, s.stdio[0] = master, slave
	s.pump(master, streams.Stdout)
	return nil
}
