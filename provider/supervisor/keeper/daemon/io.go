package daemon

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// taskIO is the keeper's side of a task's stdio. It passes output to the log and to attached clients.
type taskIO struct {
	dir      keeper.TaskDir
	buffers  *procio.BufferPool
	throttle chan struct{}
	log      *slog.Logger

	output     *crilog.Writer
	outputLost atomic.Bool
	// confidential says that an OCI runtime may quote a Secret's value in the output.
	confidential bool
	// sources become pumps when the command runs.
	sources map[provider.LogStream]*os.File
	pumps   []*procio.Pump
	// input is nil if the task takes none.
	input     *os.File
	inputOnce bool
	// Both ends of a terminal stay open, because reading the master fails while no slave is open.
	master, slave *os.File

	clients procio.Fanout
}

func (s *taskIO) openLog(run *keeper.RunRecord) (err error) {
	s.confidential = run.Confidential && run.Container
	s.inputOnce = run.StdinOnce && !run.TTY
	s.output, err = crilog.OpenWriter(run.LogPath, crilog.Limits{MaxSize: run.LogMaxSize, MaxFiles: run.LogMaxFiles})
	return err
}

// createFIFOs returns the task's ends, as createTerminal does. The caller closes them even after an error.
func (s *taskIO) createFIFOs(spec *keeper.TaskRequest) (stdio [3]*os.File, err error) {
	// The task's user must be able to reopen these as /dev/stdout. The directory's mode keeps others out.
	for _, name := range []string{keeper.StdoutFile, keeper.StderrFile} {
		if err := makeFIFO(s.dir.Path(name), 0o666); err != nil {
			return stdio, err
		}
	}
	// They are opened for reading too, so that the task gets no SIGPIPE when the keeper dies.
	if stdio[1], err = procio.OpenFIFO(s.dir.Path(keeper.StdoutFile), unix.O_RDWR, true); err != nil {
		return stdio, err
	}
	if stdio[2], err = procio.OpenFIFO(s.dir.Path(keeper.StderrFile), unix.O_RDWR, true); err != nil {
		return stdio, err
	}
	if !spec.Stdin {
		stdio[0], err = os.Open(os.DevNull)
	} else if err = makeFIFO(s.dir.Path(keeper.StdinFile), 0o644); err == nil {
		stdio[0], err = procio.OpenFIFO(s.dir.Path(keeper.StdinFile), unix.O_RDONLY, true)
	}
	if err != nil {
		return stdio, err
	}
	return stdio, s.connect()
}

func (s *taskIO) createTerminal(spec *keeper.TaskRequest) (stdio [3]*os.File, err error) {
	master, slave, err := procio.OpenTerminal()
	if err != nil {
		return stdio, err
	}
	spec.Command.User.Chown(slave)
	s.useTerminal(master, slave, spec.Stdin)
	end, err := os.OpenFile(slave.Name(), os.O_RDWR|unix.O_NOCTTY, 0)
	return [3]*os.File{end, end, end}, err
}

func (s *taskIO) useTerminal(master, slave *os.File, takesInput bool) {
	s.master, s.slave = master, slave
	s.sources = map[provider.LogStream]*os.File{provider.Stdout: master}
	if takesInput {
		s.input = master
	}
}

// connect opens the keeper's ends of the task's FIFOs, as many as it can.
func (s *taskIO) connect() error {
	var errs []error
	s.sources = map[provider.LogStream]*os.File{}
	for name, stream := range map[string]provider.LogStream{keeper.StdoutFile: provider.Stdout, keeper.StderrFile: provider.Stderr} {
		if fifo, err := procio.OpenFIFO(s.dir.Path(name), unix.O_RDWR, false); err != nil {
			errs = append(errs, err)
		} else {
			s.sources[stream] = fifo
		}
	}
	var err error
	s.input, err = procio.OpenFIFO(s.dir.Path(keeper.StdinFile), unix.O_WRONLY, false)
	// The task may have no input, or have closed it.
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENXIO) {
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// dropOutput discards what has been written so far.
func (s *taskIO) dropOutput() {
	for _, source := range s.sources {
		procio.DiscardPending(source, s.buffers)
	}
}

// startPumps passes on the output, which until now has waited in the kernel.
func (s *taskIO) startPumps() {
	for stream, source := range s.sources {
		s.pump(source, stream)
	}
	s.sources = nil
}

func (s *taskIO) pump(source *os.File, stream provider.LogStream) {
	sink := throttled(s.throttle, func(data []byte) {
		// A log that cannot be written must not stop the task.
		if s.output != nil {
			if err := s.output.Write(stream, data); err != nil && !s.outputLost.Swap(true) {
				s.log.Error("could not write a task's log; output is being dropped", "error", err)
			}
		}
		s.clients.Write(stream, data)
	})
	if s.confidential && (stream == provider.Stderr || source == s.master) {
		sink = withholdExecFailure(sink)
	}
	s.pumps = append(s.pumps, procio.StartPump(source, s.buffers, sink))
}

// endInput gives the task EOF. Deleting the FIFO tells clients to close their ends too.
func (s *taskIO) endInput() {
	_ = os.Remove(s.dir.Path(keeper.StdinFile))
	// A terminal's master may still hold output.
	if s.input != s.master {
		procio.Close(s.input)
	}
}

// flush drains the output and makes the log durable.
func (s *taskIO) flush() {
	for _, p := range s.pumps {
		p.StopAt(time.Now())
	}
	for _, p := range s.pumps {
		p.Wait()
	}
	for _, unread := range s.sources {
		procio.Close(unread)
	}
	procio.Close(s.input, s.slave)
	if s.output != nil {
		if err := s.output.Close(); err != nil {
			s.log.Error("could not finish a task's log", "error", err)
		}
	}
}

func makeFIFO(path string, mode fs.FileMode) error {
	_ = os.Remove(path)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &fs.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	return os.Chmod(path, mode)
}

// The keeper's work on a log is not charged to the pod's cgroup, so a flood must be
// held back here. The pod then waits on its full pipe, and nothing is lost.
const (
	// workSlice is the work after which a stream may have to pause.
	workSlice = 2 * time.Millisecond
	// A stream floods if it keeps the keeper busy for more than one part in floodShare.
	floodShare = 10
	// pauseFactor is the pause per unit of work. One stream pauses at a time, so all floods together
	// get about a third of a core.
	pauseFactor = 3
	// maxPause keeps a stall of the disk, which counts as work, from causing a long pause as well.
	maxPause = 20 * time.Millisecond
)

// throttled wraps one stream's sink. All streams share throttle, which has a capacity of one.
func throttled(throttle chan struct{}, sink func([]byte)) func([]byte) {
	var since time.Time
	var worked time.Duration
	return func(data []byte) {
		began := time.Now()
		if began.Sub(since) > floodShare*workSlice {
			since, worked = began, 0
		}
		sink(data)
		if worked += time.Since(began); worked < workSlice {
			return
		}
		throttle <- struct{}{}
		time.Sleep(min(pauseFactor*worked, maxPause))
		<-throttle
		since = time.Time{}
	}
}

// withholdExecFailure wraps the sink of a container's stderr or terminal. When exec
// fails after `start`, the runtime's error message is the first thing written there.
func withholdExecFailure(sink func([]byte)) func([]byte) {
	first := true
	return func(data []byte) {
		if first && isExecFailure(data) {
			data = []byte("exec: " + proc.Withhold(string(data)) + "\n")
		}
		first = false
		sink(data)
	}
}

func isExecFailure(output []byte) bool {
	const crun, runc = "exec container process", "exec "
	line, _, _ := bytes.Cut(output, []byte("\n"))
	return bytes.Contains(line, []byte(crun)) || bytes.HasPrefix(line, []byte(runc)) && bytes.Contains(output, []byte(": "))
}

// notify wakes the reader of a channel with a capacity of one, without blocking.
func notify(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// attach joins a client to a task until either ends.
func (s *server) attach(client *keeper.Conn, req *keeper.Request) {
	var queue *procio.Queue
	t := s.runningTask(req.ID)
	if t != nil {
		queue = t.io.clients.Attach()
	}
	if queue == nil {
		_ = client.Encode(keeper.ReplyTo(provider.ErrNotRunning))
		return
	}
	defer t.io.clients.Detach(queue)
	if client.Encode(keeper.Reply{}) != nil {
		return
	}
	go func() {
		s.copyInput(t, client, req.Stdin)
		queue.End(nil)
	}()
	reason := queue.Copy(func(stream provider.LogStream, data []byte) error {
		return client.Encode(keeper.OutputFrame{Stream: stream, Data: data})
	})
	_ = client.Encode(keeper.OutputFrame{End: new(keeper.ReplyTo(reason))})
}

// copyInput passes a client's input to the task until the client goes.
func (s *server) copyInput(t *task, client *keeper.Conn, hasStdin bool) {
	stdio := t.io
	endInput := sync.OnceFunc(func() {
		// A keeper that is stopping leaves stdin open for the next keeper.
		if hasStdin && stdio.inputOnce && !isClosed(s.stopping) {
			stdio.endInput()
			s.subscribers.publish(t.id)
		}
	})
	defer endInput()
	for {
		var frame keeper.InputFrame
		if client.Decode(&frame) != nil {
			return
		}
		if len(frame.Data) > 0 && stdio.input != nil {
			// As under a container runtime, input that nobody reads any more is dropped.
			_, _ = stdio.input.Write(frame.Data)
		}
		if frame.Width > 0 && frame.Height > 0 && stdio.master != nil {
			procio.Resize(stdio.master, provider.TerminalSize{Width: frame.Width, Height: frame.Height})
		}
		if frame.EOF {
			endInput()
		}
	}
}
