//go:build linux

package apptainer

import (
	"context"
	"io"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/crilog"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

// stdio is the pod process's side of a run's stdio. It passes output to the log and to attached clients.
type stdio struct {
	buffers *procio.BufferPool
	log     *slog.Logger

	output     *crilog.Writer
	outputLost atomic.Bool
	pumps      []*procio.Pump
	clients    procio.Fanout

	takesInput, inputOnce bool
	// input is nil if the container takes none.
	input *os.File
	// Both ends of a terminal stay open, because reading the master fails while no slave is open.
	master, slave *os.File
}

// openStdio also returns the container's ends, for the caller to close. With a terminal they stay unused.
func openStdio(request supervisor.Request, buffers *procio.BufferPool, log *slog.Logger) (*stdio, [3]*os.File, error) {
	spec := request.Spec
	s := &stdio{buffers: buffers, log: log, takesInput: spec.Stdin, inputOnce: spec.StdinOnce && !spec.TTY}
	var ends [3]*os.File
	var err error
	if s.output, err = crilog.OpenWriter(request.LogPath, request.LogLimits); err != nil {
		return nil, ends, err
	}
	if spec.Stdin && !spec.TTY {
		ends[0], s.input, err = os.Pipe()
	} else {
		ends[0], err = os.Open(os.DevNull)
	}
	if err == nil {
		ends[1], err = s.pipe(provider.Stdout)
	}
	if err == nil {
		ends[2], err = s.pipe(provider.Stderr)
	}
	if err != nil {
		procio.Close(ends[:]...)
		s.close()
	}
	return s, ends, err
}

func (s *stdio) pipe(stream provider.LogStream) (*os.File, error) {
	source, end, err := os.Pipe()
	if err == nil {
		s.pump(source, stream)
	}
	return end, err
}

// openTerminal makes it in the container's devpts, where programs can find it by name.
func (s *stdio) openTerminal(devpts *os.File) (err error) {
	if s.master, s.slave, err = procio.OpenTerminalIn(devpts); err != nil {
		return err
	}
	if s.takesInput {
		s.input = s.master
	}
	s.pump(s.master, provider.Stdout)
	return nil
}

// pump writes the log as it reads, so a slow shared folder holds up only the container that writes.
func (s *stdio) pump(source *os.File, stream provider.LogStream) {
	s.pumps = append(s.pumps, procio.StartPump(source, s.buffers, func(data []byte) {
		s.clients.Write(stream, data)
		// A log that cannot be written must not stop the container.
		if err := s.output.Write(stream, data); err != nil && !s.outputLost.Swap(true) {
			s.log.Error("could not write a container's log; output is being dropped", "error", err)
		}
	}))
}

// close drains the output, completes the log and ends each attach.
func (s *stdio) close() {
	for _, p := range s.pumps {
		p.StopAt(time.Now())
	}
	for _, p := range s.pumps {
		p.Wait()
	}
	procio.Close(s.input, s.slave)
	if err := s.output.Close(); err != nil {
		s.log.Error("could not finish a container's log", "error", err)
	}
	s.clients.End(nil)
}

// Attach implements supervisor.Attacher.
func (r *Runtime) Attach(ctx context.Context, id string, streams provider.Streams) error {
	run := r.run(id)
	if run == nil {
		return provider.ErrNotRunning
	}
	return run.stdio.attach(ctx, streams)
}

func (s *stdio) attach(ctx context.Context, streams provider.Streams) error {
	queue := s.clients.Attach()
	if queue == nil {
		return provider.ErrNotRunning
	}
	defer s.clients.Detach(queue)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { queue.End(ctx.Err()) })
	if streams.Stdin != nil {
		endInput := func() {
			if s.inputOnce {
				procio.Close(s.input)
			}
		}
		defer endInput()
		go func() {
			defer endInput()
			_, _ = io.Copy(inputWriter{s.input}, streams.Stdin)
		}()
	}
	go procio.FollowResizes(ctx, streams.Resize, func(size provider.TerminalSize) { procio.Resize(s.master, size) })
	outputs := map[provider.LogStream]io.Writer{provider.Stdout: streams.Stdout, provider.Stderr: streams.Stderr}
	return queue.Copy(func(stream provider.LogStream, data []byte) (err error) {
		if out := outputs[stream]; out != nil {
			_, err = out.Write(data)
		}
		return err
	})
}

// inputWriter drops the input that nobody reads, as a container runtime does. Its file may be nil.
type inputWriter struct{ file *os.File }

func (w inputWriter) Write(data []byte) (int, error) {
	_, _ = w.file.Write(data)
	return len(data), nil
}
