package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

// A connection carries lines of JSON: the keeper's hello, one request and its
// reply, and then the frames of a subscription or an attach.
//
// Keepers outlive upgrades. Both sides ignore fields that they do not know, so
// protocolVersion changes only when an existing field changes its meaning.
// Whatever an older keeper must not ignore needs a new operation, which it refuses.
const protocolVersion = 1

const socketFile = "keeper.sock"

var errProtocol = errors.New("incompatible keeper protocol")

func protocolMismatch(keeper, agent int) error {
	return fmt.Errorf("%w: the keeper speaks version %d and the agent version %d; drain the node and restart the keeper",
		errProtocol, keeper, agent)
}

type hello struct {
	Version int `json:"version"`
	PID     int `json:"pid"`
}

type operation string

const (
	opSubscribe operation = "subscribe"
	opStart     operation = "start"
	opSignal    operation = "signal"
	opAttach    operation = "attach"
	opRemove    operation = "remove"
	// opStartContainer is opStart for a task with a bundle.
	opStartContainer operation = "start-container"
	opShutdown       operation = "shutdown"
)

type request struct {
	Version int       `json:"version"`
	Op      operation `json:"op"`
	ID      string    `json:"id,omitempty"`

	Task   *taskSpec `json:"task,omitempty"`
	Signal int       `json:"signal,omitempty"`
	// Stdin says that an attach has input.
	Stdin bool `json:"stdin,omitempty"`
}

// taskSpec is a Spec on the wire.
type taskSpec struct {
	Command     command `json:"command"`
	Marker      string  `json:"marker,omitempty"`
	Stdin       bool    `json:"stdin,omitempty"`
	StdinOnce   bool    `json:"stdinOnce,omitempty"`
	TTY         bool    `json:"tty,omitempty"`
	LogPath     string  `json:"logPath"`
	LogMaxSize  int64   `json:"logMaxSize"`
	LogMaxFiles int     `json:"logMaxFiles"`

	Confidential bool   `json:"confidential,omitempty"`
	Bundle       string `json:"bundle,omitempty"`
	// RuntimeTimeout bounds each call of the runtime, or the trampoline's work.
	RuntimeTimeout time.Duration `json:"runtimeTimeout,omitempty"`
}

func (s *Spec) wire() *taskSpec {
	return &taskSpec{
		Command: s.command(), Marker: s.Marker, Stdin: s.Stdin, StdinOnce: s.StdinOnce, TTY: s.TTY,
		LogPath: s.LogPath, LogMaxSize: s.LogLimits.MaxSize, LogMaxFiles: s.LogLimits.MaxFiles, Bundle: s.Bundle,
		Confidential: s.Confidential,
	}
}

type reply struct {
	Error      string `json:"error,omitempty"`
	NotFound   bool   `json:"notFound,omitempty"`
	NotRunning bool   `json:"notRunning,omitempty"`
}

func replyTo(err error) reply {
	if err == nil {
		return reply{}
	}
	return reply{
		Error:      err.Error(),
		NotFound:   errors.Is(err, provider.ErrNotFound),
		NotRunning: errors.Is(err, provider.ErrNotRunning),
	}
}

func (r reply) err() error {
	switch {
	case r.NotFound:
		return provider.ErrNotFound
	case r.NotRunning:
		return provider.ErrNotRunning
	case r.Error != "":
		return errors.New(r.Error)
	default:
		return nil
	}
}

// changeFrame tells a subscriber to read a task's records again.
type changeFrame struct {
	ID string `json:"id"`
}

// inputFrame goes from an attached client to the keeper.
type inputFrame struct {
	Data   []byte `json:"data,omitempty"`
	EOF    bool   `json:"eof,omitempty"`
	Width  uint16 `json:"width,omitempty"`
	Height uint16 `json:"height,omitempty"`
}

// outputFrame goes from the keeper to an attached client. The last has End.
type outputFrame struct {
	Stream provider.LogStream `json:"stream,omitempty"`
	Data   []byte             `json:"data,omitempty"`
	End    *reply             `json:"end,omitempty"`
}

// link is either end of a connection.
type link struct {
	net.Conn
	*json.Encoder
	*json.Decoder
}

func newLink(conn net.Conn) *link {
	return &link{Conn: conn, Encoder: json.NewEncoder(conn), Decoder: json.NewDecoder(conn)}
}

// maxSocketPath is the longest address that both Linux and macOS take.
const maxSocketPath = 103

// withSocketPath calls use with a name for a socket in dir that is short enough.
func withSocketPath[T any](dir, name string, use func(path string) (T, error)) (T, error) {
	if path := filepath.Join(dir, name); len(path) <= maxSocketPath {
		return use(path)
	}
	alias, release, err := shortAlias(dir)
	if err != nil {
		var none T
		return none, err
	}
	defer release()
	return use(filepath.Join(alias, name))
}

// listenIn replaces the socket called name in dir.
func listenIn(dir, name string) (*net.UnixListener, error) {
	_ = os.Remove(filepath.Join(dir, name))
	listener, err := withSocketPath(dir, name, func(path string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	})
	if err != nil {
		return nil, err
	}
	// By the time it closes, the name may be another's.
	listener.SetUnlinkOnClose(false)
	return listener, nil
}
