package relay

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// requestTimeout bounds a greeting, a table's transfer, and the wait for a stream to be accepted.
	requestTimeout = 30 * time.Second
	// windowBudget is by how many bytes the streams of a link may read ahead beyond their first windows.
	windowBudget = 64 << 20
)

// Link is the agent's end of the tunnel to a relay.
type Link struct{ *tunnel.Session }

// Connect greets the relay. It owns conn from then on, and ctx bounds the greeting only.
func Connect(ctx context.Context, conn net.Conn) (Link, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := tunnel.Send(conn, greeting{Version})
	if err == nil {
		_, err = tunnel.ReceiveAnswer[greeting](conn)
	}
	if !keep() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = conn.Close()
		return Link{}, fmt.Errorf("greet the relay: %w", err)
	}
	return Link{tunnel.Client(conn, tunnel.NewBudget(windowBudget))}, nil
}

// Push returns once the relay serves the table.
func (l Link) Push(ctx context.Context, table Table) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stream, err := tunnel.Open(ctx, l.Session, order{Table: true})
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, stream.Abort)()
	if err := json.NewEncoder(stream).Encode(table); err != nil {
		return err
	}
	_, err = tunnel.ReceiveAnswer[struct{}](stream)
	return err
}

// Dial connects to a pod from the relay. ctx bounds the dialling only. If the pod does not answer, the error is a [*tunnel.Refusal].
func (l Link) Dial(ctx context.Context, pod netip.AddrPort) (*tunnel.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return tunnel.Open(ctx, l.Session, order{Dial: pod})
}
