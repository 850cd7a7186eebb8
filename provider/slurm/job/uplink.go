//go:build linux

package job

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	dialTimeout      = 5 * time.Second
	handshakeTimeout = 5 * time.Second
	// dialStagger is the head start that each of the agent's addresses has on the next.
	dialStagger = 100 * time.Millisecond
	// addressesTimeout is how long the shared folder may take before the last known addresses are tried.
	addressesTimeout = 2 * time.Second

	// The wait before a try is an eighth of the time that the agent has been away, within these bounds.
	// The pod's Services are back only with the link.
	minRedialDelay = 100 * time.Millisecond
	maxRedialDelay = 4 * time.Second
	// steadyLink is how long a link must last for its loss to count as a new absence.
	steadyLink = 2 * time.Second
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// linkState is the zero value until the first try has ended.
type linkState struct {
	// agent is nil while there is no link.
	agent *link.Agent
	// away says that the last try failed, or that the link has broken since.
	away bool
	// finished says that the agent has the final Report.
	finished bool
}

// uplink keeps the job's link to the agent, wherever that is.
type uplink struct {
	dir   spool.JobDir
	key   []byte
	dial  dialFunc
	log   *slog.Logger
	state *latest[linkState]
	// redial cuts the wait before the next try short.
	redial chan struct{}

	reading singleflight.Group
	// addresses are the last that were read, and working is the last that led to the agent.
	addresses []string
	working   string
}

func newUplink(dir spool.JobDir, key []byte, dial dialFunc, log *slog.Logger) *uplink {
	return &uplink{dir: dir, key: key, dial: dial, log: log, state: newLatest(linkState{}), redial: make(chan struct{}, 1)}
}

// run serves the pod to the agent and sends it the Reports, until ctx ends.
func (u *uplink) run(ctx context.Context, pod link.Pod, reports *reporter) {
	awaySince := time.Now()
	for logged := false; ctx.Err() == nil; {
		if agent, err := u.connect(ctx, pod); err == nil {
			u.log.Info("connected to the agent", "address", u.working)
			connectedAt := time.Now()
			u.state.set(linkState{agent: agent})
			if reports.send(ctx, agent) {
				u.state.set(linkState{agent: agent, finished: true})
				return
			}
			agent.Close()
			if time.Since(connectedAt) > steadyLink {
				awaySince = time.Now()
			}
			logged = false
		} else if !logged {
			u.log.Warn("cannot reach the agent; the pod goes on without it", "error", err)
			logged = true
		}
		u.state.set(linkState{away: true})
		select {
		case <-time.After(wait.Jitter(min(max(time.Since(awaySince)/8, minRedialDelay), maxRedialDelay), 0.5)):
		case <-u.redial:
		case <-ctx.Done():
		}
	}
}

// connect gives every address its turn. Handshakes do not overlap, as the agent keeps only a job's newest link.
func (u *uplink) connect(ctx context.Context, pod link.Pod) (*link.Agent, error) {
	errs := []error{u.readAddresses()}
	untried := slices.Clone(u.addresses)
	if i := slices.Index(untried, u.working); i > 0 {
		untried[0], untried[i] = untried[i], untried[0]
	}
	for len(untried) > 0 {
		conn, address, err := u.dialFirst(ctx, untried)
		if err != nil {
			return nil, errors.Join(append(errs, err)...)
		}
		handshake, cancel := context.WithTimeout(ctx, handshakeTimeout)
		agent, err := link.Connect(handshake, conn, u.dir.UID(), u.key, pod)
		cancel()
		if err == nil {
			u.working = address
			return agent, nil
		}
		conn.Close()
		errs = append(errs, fmt.Errorf("%s: %w", address, err))
		untried = slices.DeleteFunc(untried, func(other string) bool { return other == address })
	}
	return nil, errors.Join(append(errs, errors.New("no address leads to the agent"))...)
}

// readAddresses keeps the old ones if it fails.
func (u *uplink) readAddresses() error {
	select {
	case read := <-u.reading.DoChan("", func() (any, error) { return u.dir.Node().ReadAgent() }):
		if read.Err == nil {
			u.addresses = read.Val.([]string)
		}
		return read.Err
	case <-time.After(addressesTimeout):
		return errors.New("the shared folder does not answer")
	}
}

// dialFirst returns the first connection that any of the addresses accepts.
func (u *uplink) dialFirst(ctx context.Context, addresses []string) (net.Conn, string, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout+time.Duration(len(addresses))*dialStagger)
	defer cancel()
	type result struct {
		conn    net.Conn
		address string
		err     error
	}
	results, returned := make(chan result), make(chan struct{})
	defer close(returned)
	start := func(address string) {
		conn, err := u.dial(ctx, "tcp", address)
		select {
		case results <- result{conn, address, err}:
		case <-returned:
			if err == nil {
				conn.Close()
			}
		}
	}
	var errs []error
	for started := 0; len(errs) < len(addresses); {
		var next <-chan time.Time
		if started < len(addresses) {
			go start(addresses[started])
			started++
			next = time.After(dialStagger)
		}
		select {
		case <-next:
		case dialled := <-results:
			if dialled.err == nil {
				return dialled.conn, dialled.address, nil
			}
			errs = append(errs, dialled.err)
		}
	}
	return nil, "", errors.Join(errs...)
}
