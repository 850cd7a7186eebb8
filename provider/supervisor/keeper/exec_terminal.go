package keeper

import (
	"context"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// openTerminal gives the command a terminal of its own.
func (w *execWiring) openTerminal(spec *Spec, streams provider.Streams) error {
	master, slave, err := openTerminal()
	if err != nil {
		return err
	}
	giveTo(spec.User, slave)
	w.input, w.stdio[0], w.stdio[1], w.stdio[2] = master, slave, slave, slave
	w.pump(master, streams.Stdout)
	if spec.Bundle != "" {
		return makeInputRaw(slave)
	}
	return nil
}

// receiveTerminal waits for the runtime to send a terminal, or to end without.
func (w *execWiring) receiveTerminal(ctx context.Context, exited <-chan struct{}, streams provider.Streams) error {
	go func() {
		select {
		case <-exited:
		case <-ctx.Done():
		}
		_ = w.socket.listener.SetDeadline(time.Now())
	}()
	conn, err := w.socket.listener.AcceptUnix()
	if err != nil {
		// A quick command leaves its terminal in the socket's queue.
		conn, err = w.socket.acceptQueued(lingerTime)
	}
	if err != nil {
		return err
	}
	closeFiles(w.stdio[:]...)
	if w.input, w.stdio[0], err = readTerminal(conn); err == nil {
		w.pump(w.input, streams.Stdout)
	}
	return err
}
