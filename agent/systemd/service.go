// Package systemd reports the agent's state to the service manager that started it, if one
// did. For commands that are run by hand, it reads the service's settings and installs its key.
package systemd

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

const (
	// statusPeriod is how soon the status line follows a change that nothing announces.
	statusPeriod = 10 * time.Second
	// queryTimeout keeps a busy systemd from delaying an ordinary stop.
	queryTimeout = 2 * time.Second
)

// Service is the agent as systemd sees it.
type Service struct {
	log     *slog.Logger
	managed bool
	wake    chan struct{}

	mu    sync.Mutex
	waits map[string]error
}

// Connect finds out whether systemd listens.
func Connect(log *slog.Logger) *Service {
	s := &Service{log: log, wake: make(chan struct{}, 1), waits: map[string]error{}}
	s.managed = s.notify("STATUS=starting")
	return s
}

func (s *Service) notify(lines ...string) bool {
	sent, err := daemon.SdNotify(false, strings.Join(lines, "\n"))
	if err != nil {
		s.log.Warn("cannot notify systemd", "error", err)
	}
	return sent
}

// Waiting puts what the agent waits for into the status line, until it is called
// with a nil reason.
func (s *Service) Waiting(what string, reason error) {
	s.mu.Lock()
	if reason == nil {
		delete(s.waits, what)
	} else {
		s.waits[what] = reason
	}
	s.mu.Unlock()
	s.refresh()
}

// Ready ends the unit's start.
func (s *Service) Ready() {
	s.notify(daemon.SdNotifyReady)
	s.refresh()
}

func (s *Service) refresh() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Run keeps the status line current until ctx ends, and feeds the watchdog for as
// long as alive returns nil.
func (s *Service) Run(ctx context.Context, status func() string, alive func(context.Context) error) error {
	if !s.managed {
		return nil
	}
	limit, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		return err
	}
	period := statusPeriod
	if limit > 0 {
		period = min(period, limit/4)
	}
	ticks := time.NewTicker(period)
	defer ticks.Stop()
	for shown := ""; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-s.wake:
		case <-ticks.C:
		}
		line := s.describeWaits(status())
		if err := alive(ctx); err != nil && ctx.Err() == nil {
			line = "stuck: " + err.Error()
			s.log.Error("the agent is stuck, so it does not feed systemd's watchdog", "error", err)
		} else if limit > 0 {
			s.notify(daemon.SdNotifyWatchdog)
		}
		if line != shown {
			// A line break would start another field of the protocol.
			s.notify("STATUS=" + strings.Join(strings.Fields(line), " "))
			shown = line
		}
	}
}

func (s *Service) describeWaits(status string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, what := range slices.Sorted(maps.Keys(s.waits)) {
		status += fmt.Sprintf("; waiting for %s: %v", what, s.waits[what])
	}
	return status
}

// HostIsStopping reports whether the host is shutting down or rebooting, rather than only this unit stopping.
func (s *Service) HostIsStopping(ctx context.Context) bool {
	if !s.managed {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	// It exits with an error for every answer but "running".
	state, _ := exec.CommandContext(ctx, "systemctl", "is-system-running").Output()
	return strings.TrimSpace(string(state)) == "stopping"
}

// Stopping says that the agent is exiting, and may need this long.
func (s *Service) Stopping(within time.Duration) {
	s.notify(daemon.SdNotifyStopping, fmt.Sprintf("EXTEND_TIMEOUT_USEC=%d", within.Microseconds()))
}
