package keeper

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Shutdown ends the keeper, if one runs, and waits until it is gone. A keeper
// with a running task refuses. Stop Run first, or it starts the next.
func (c *Client) Shutdown(ctx context.Context) error {
	if err := c.shutdown(ctx); err != nil {
		return fmt.Errorf("shut down the keeper: %w", err)
	}
	return nil
}

func (c *Client) shutdown(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, reachTimeout, c.hungError())
	defer cancel()
	var keeper identity
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		// A keeper that holds the lock and does not answer is starting or stopping.
		if conn, err := c.connect(ctx); err == nil {
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			greeting, answer, err := exchange(newLink(conn), request{Version: protocolVersion, Op: opShutdown})
			stop()
			_ = conn.Close()
			if errors.Is(err, errProtocol) {
				return err
			} else if err := answer.err(); err != nil {
				return err
			}
			if info, err := lookUpProcess(greeting.PID); err == nil {
				keeper = info.identity
			}
		}
		if kept, err := c.store.kept(); err != nil || !kept && (keeper == identity{} || !keeper.running()) {
			return err
		}
		if !sleep(ctx, pause) {
			return context.Cause(ctx)
		}
	}
}

// shutdown refuses all further work, once the starts and ends in flight are over.
func (s *server) shutdown() error {
	for {
		for _, t := range s.allTasks() {
			if t.runs() {
				if state, err := s.store.state(t.id); err == nil && state.Phase == Running {
					return fmt.Errorf("task %s is running", t.id)
				}
			}
			<-t.released
		}
		s.mu.Lock()
		idle := len(s.tasks) == 0
		s.refuses = s.refuses || idle
		s.mu.Unlock()
		if idle {
			return nil
		}
	}
}
