package local

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// upgrader makes one SPDY connection to the agent's socket. client-go's own dials only TCP.
type upgrader struct {
	session *Session
	conn    net.Conn
	// sawOutcome is set once the agent has said how the command ended. client-go takes
	// a connection that ends without that for a success.
	sawOutcome atomic.Bool
}

// RoundTrip implements http.RoundTripper. Its connection ends with the request's context.
func (u *upgrader) RoundTrip(request *http.Request) (*http.Response, error) {
	conn, err := u.session.dial(request.Context())
	if err != nil {
		return nil, err
	}
	u.conn = conn
	context.AfterFunc(request.Context(), func() { _ = conn.Close() })

	request = request.Clone(request.Context())
	request.Header.Set(httpstream.HeaderConnection, httpstream.HeaderUpgrade)
	request.Header.Set(httpstream.HeaderUpgrade, spdy.HeaderSpdy31)
	_ = conn.SetDeadline(time.Now().Add(answerTimeout))
	if err := request.Write(conn); err != nil {
		return nil, fmt.Errorf("the agent did not take the command: %w", err)
	}
	// No frame is lost in this buffer, since the client sends the first.
	return http.ReadResponse(bufio.NewReader(conn), request)
}

// NewConnection implements httpstream.UpgradeRoundTripper.
func (u *upgrader) NewConnection(response *http.Response) (httpstream.Connection, error) {
	if response.StatusCode != http.StatusSwitchingProtocols {
		return nil, refusal(response)
	}
	_ = u.conn.SetDeadline(time.Time{})
	conn, err := spdy.NewClientConnection(u.conn)
	return outcomeConnection{conn, &u.sawOutcome}, err
}

// outcomeConnection watches the error stream, which carries a success too.
type outcomeConnection struct {
	httpstream.Connection
	sawOutcome *atomic.Bool
}

func (c outcomeConnection) CreateStream(headers http.Header) (httpstream.Stream, error) {
	stream, err := c.Connection.CreateStream(headers)
	if err == nil && headers.Get(v1.StreamType) == v1.StreamTypeError {
		stream = outcomeStream{stream, c.sawOutcome}
	}
	return stream, err
}

type outcomeStream struct {
	httpstream.Stream
	sawOutcome *atomic.Bool
}

func (s outcomeStream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	if n > 0 {
		s.sawOutcome.Store(true)
	}
	return n, err
}
