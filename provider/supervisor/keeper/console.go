package keeper

import (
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
)

// console is the keeper's side of a task's stdio. It passes output to the log
// and to attached clients.
type console struct {
	dir    taskDir
	chunks *chunkPool
	rests  chan struct{}
	log    *slog.Logger

	output     *crilog.Writer
	outputLost atomic.Bool
	// confidential says that an OCI runtime may quote a Secret's value in the output.
	confidential bool
	// sources become pumps when the command runs.
	sources map[provider.LogStream]*os.File
	pumps   []*pump
	// input is nil if the task takes none.
	input     *os.File
	inputOnce bool
	// Both ends of a terminal stay open: the master fails while no slave is.
	master, slave *os.File

	mu       sync.Mutex
	watchers map[*watcher]struct{}
	closed   bool
}

func (c *console) openLog(run *runRecord) (err error) {
	c.confidential = run.Confidential && run.Container
	c.inputOnce = run.StdinOnce && !run.TTY
	c.output, err = crilog.OpenWriter(run.LogPath, crilog.Limits{MaxSize: run.LogMaxSize, MaxFiles: run.LogMaxFiles})
	return err
}

// create returns the task's ends, which the caller closes even after an error.
func (c *console) create(spec *taskSpec) (stdio [3]*os.File, err error) {
	if spec.TTY {
		return c.createTerminal(spec)
	}
	return c.createFIFOs(spec)
}

func (c *console) createFIFOs(spec *taskSpec) (stdio [3]*os.File, err error) {
	// Any user may reopen these as /dev/stdout; the folder keeps others away.
	for _, name := range []string{stdoutFile, stderrFile} {
		if err := makeFIFO(c.dir.path(name), 0o666); err != nil {
			return stdio, err
		}
	}
	// A task that is a reader of its own output gets no SIGPIPE when the keeper dies.
	if stdio[1], err = openFIFO(c.dir.path(stdoutFile), unix.O_RDWR, true); err != nil {
		return stdio, err
	}
	if stdio[2], err = openFIFO(c.dir.path(stderrFile), unix.O_RDWR, true); err != nil {
		return stdio, err
	}
	if !spec.Stdin {
		stdio[0], err = os.Open(os.DevNull)
	} else if err = makeFIFO(c.dir.path(stdinFile), 0o644); err == nil {
		stdio[0], err = openFIFO(c.dir.path(stdinFile), unix.O_RDONLY, true)
	}
	if err != nil {
		return stdio, err
	}
	return stdio, c.connect()
}

func (c *console) createTerminal(spec *taskSpec) (stdio [3]*os.File, err error) {
	master, slave, err := openTerminal()
	if err != nil {
		return stdio, err
	}
	giveTo(spec.Command.User, slave)
	c.useTerminal(master, slave, spec.Stdin)
	end, err := os.OpenFile(slave.Name(), os.O_RDWR|unix.O_NOCTTY, 0)
	return [3]*os.File{end, end, end}, err
}

func (c *console) useTerminal(master, slave *os.File, takesInput bool) {
	c.master, c.slave = master, slave
	c.sources = map[provider.LogStream]*os.File{provider.Stdout: master}
	if takesInput {
		c.input = master
	}
}

// connect opens the keeper's ends of the task's FIFOs, as many as it can.
func (c *console) connect() error {
	var errs []error
	c.sources = map[provider.LogStream]*os.File{}
	for name, stream := range map[string]provider.LogStream{stdoutFile: provider.Stdout, stderrFile: provider.Stderr} {
		if fifo, err := openFIFO(c.dir.path(name), unix.O_RDWR, false); err != nil {
			errs = append(errs, err)
		} else {
			c.sources[stream] = fifo
		}
	}
	var err error
	c.input, err = openFIFO(c.dir.path(stdinFile), unix.O_WRONLY, false)
	// The task may have no input, or have closed it.
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENXIO) {
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// dropOutput forgets what has been written so far.
func (c *console) dropOutput() {
	for _, source := range c.sources {
		(&pump{source: source, chunks: c.chunks, sink: func([]byte) {}}).drain()
	}
}

// begin passes on the output, which until now has waited in the kernel.
func (c *console) begin() {
	for stream, source := range c.sources {
		c.pump(source, stream)
	}
	c.sources = nil
}

func (c *console) pump(source *os.File, stream provider.LogStream) {
	sink := paced(c.rests, func(data []byte) {
		// A log that cannot be written must not stop the task.
		if c.output != nil {
			if err := c.output.Write(stream, data); err != nil && !c.outputLost.Swap(true) {
				c.log.Error("Could not write a task's log; output is being dropped", "err", err)
			}
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		for w := range c.watchers {
			w.push(stream, data)
		}
	})
	if c.confidential && (stream == provider.Stderr || source == c.master) {
		sink = withholdExecFailure(sink)
	}
	c.pumps = append(c.pumps, startPump(source, c.chunks, sink))
}

// endInput gives the task EOF. The FIFO's absence tells clients to let go of it too.
func (c *console) endInput() {
	_ = os.Remove(c.dir.path(stdinFile))
	// A terminal's master may still hold output.
	if c.input != c.master {
		closeFiles(c.input)
	}
}

// flush drains the output and makes the log durable.
func (c *console) flush() {
	for _, p := range c.pumps {
		p.stopAt(time.Now())
	}
	for _, p := range c.pumps {
		<-p.done
	}
	for _, unread := range c.sources {
		closeFiles(unread)
	}
	closeFiles(c.input, c.slave)
	if c.output != nil {
		if err := c.output.Close(); err != nil {
			c.log.Error("Could not finish a task's log", "err", err)
		}
	}
}

// dismiss ends every attach, once its client has had all the output.
func (c *console) dismiss(reason error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for w := range c.watchers {
		w.end(reason)
	}
}

// watch returns nil if the console was dismissed.
func (c *console) watch() *watcher {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	if c.watchers == nil {
		c.watchers = map[*watcher]struct{}{}
	}
	w := &watcher{wake: make(chan struct{}, 1)}
	c.watchers[w] = struct{}{}
	return w
}

func (c *console) unwatch(w *watcher) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.watchers, w)
}
