package keeper

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// CommandName and OnDemandMode are the arguments with which a Client starts a keeper. The state
// directory follows them.
const (
	CommandName  = "keeper"
	OnDemandMode = "on-demand"
)

// ProtocolVersion is that of the protocol on the keeper's socket. A connection carries lines of
// JSON: the keeper's Hello, one Request and its Reply, and then the frames of a subscription or an attach.
//
// Keepers outlive upgrades. Both sides ignore fields that they do not know, so the version changes
// only when an existing field changes its meaning. Whatever an older keeper must not ignore needs a
// new Operation, which it refuses.
const ProtocolVersion = 1

// RuntimeTimeout bounds one call of an OCI runtime. It is the kubelet's runtimeRequestTimeout.
const RuntimeTimeout = 2 * time.Minute

// StopTimeout is how long a keeper that stops waits for the starts and exits in flight.
const StopTimeout = 10 * time.Second

var errProtocol = errors.New("incompatible keeper protocol")

// ProtocolMismatch is the error for a keeper and an agent that speak different versions.
func ProtocolMismatch(keeper, agent int) error {
	return fmt.Errorf("%w: the keeper speaks version %d and the agent version %d; drain the node and restart the keeper",
		errProtocol, keeper, agent)
}

// Hello is the keeper's first line on every connection.
type Hello struct {
	Version int `json:"version"`
	PID     int `json:"pid"`
}

// Operation is what a Request asks for.
type Operation string

// The operations. All but OpSubscribe and OpShutdown are on the task that the Request names.
const (
	OpSubscribe Operation = "subscribe"
	OpStart     Operation = "start"
	OpSignal    Operation = "signal"
	OpAttach    Operation = "attach"
	OpRemove    Operation = "remove"
	// OpStartContainer is OpStart for a task with a bundle.
	OpStartContainer Operation = "start-container"
	OpShutdown       Operation = "shutdown"
)

// Request is the client's first line on every connection.
type Request struct {
	Version int       `json:"version"`
	Op      Operation `json:"op"`
	ID      string    `json:"id,omitempty"`

	Task   *TaskRequest `json:"task,omitempty"`
	Signal int          `json:"signal,omitempty"`
	// Stdin says that an attach has input.
	Stdin bool `json:"stdin,omitempty"`
}

// TaskRequest is a Spec as the protocol carries it.
type TaskRequest struct {
	Command     proc.Command `json:"command"`
	Marker      string       `json:"marker,omitempty"`
	Stdin       bool         `json:"stdin,omitempty"`
	StdinOnce   bool         `json:"stdinOnce,omitempty"`
	TTY         bool         `json:"tty,omitempty"`
	LogPath     string       `json:"logPath"`
	LogMaxSize  int64        `json:"logMaxSize"`
	LogMaxFiles int          `json:"logMaxFiles"`

	Confidential bool   `json:"confidential,omitempty"`
	Bundle       string `json:"bundle,omitempty"`
	// RuntimeTimeout bounds each call of the runtime, or the trampoline's work.
	// Released keepers know it by this name, and without it give a runtime no time at all.
	RuntimeTimeout time.Duration `json:"runtimePatience,omitempty"`
}

func (s *Spec) taskRequest() *TaskRequest {
	return &TaskRequest{
		Command: proc.Command{Args: s.Args, Env: s.Env, Dir: cmp.Or(s.Dir, "/"), User: s.User, NoNewPrivileges: s.NoNewPrivileges},
		Marker:  s.Marker, Stdin: s.Stdin, StdinOnce: s.StdinOnce, TTY: s.TTY,
		LogPath: s.LogPath, LogMaxSize: s.LogLimits.MaxSize, LogMaxFiles: s.LogLimits.MaxFiles, Bundle: s.Bundle,
		Confidential: s.Confidential,
	}
}

// Reply answers a Request. Its zero value means success.
type Reply struct {
	Error      string `json:"error,omitempty"`
	NotFound   bool   `json:"notFound,omitempty"`
	NotRunning bool   `json:"notRunning,omitempty"`
}

// ReplyTo returns the Reply that carries err, which may be nil.
func ReplyTo(err error) Reply {
	if err == nil {
		return Reply{}
	}
	return Reply{
		Error:      err.Error(),
		NotFound:   errors.Is(err, provider.ErrNotFound),
		NotRunning: errors.Is(err, provider.ErrNotRunning),
	}
}

func (r Reply) err() error {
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

// ChangeFrame tells a subscriber to read a task's records again.
type ChangeFrame struct {
	ID string `json:"id"`
}

// InputFrame goes from an attached client to the keeper.
type InputFrame struct {
	Data   []byte `json:"data,omitempty"`
	EOF    bool   `json:"eof,omitempty"`
	Width  uint16 `json:"width,omitempty"`
	Height uint16 `json:"height,omitempty"`
}

// OutputFrame goes from the keeper to an attached client. The last has End.
type OutputFrame struct {
	Stream provider.LogStream `json:"stream,omitempty"`
	Data   []byte             `json:"data,omitempty"`
	End    *Reply             `json:"end,omitempty"`
}

// Conn is either end of a connection to the keeper's socket.
type Conn struct {
	net.Conn
	*json.Decoder
}

// NewConn wraps conn, to send and receive lines of JSON.
func NewConn(conn net.Conn) *Conn {
	return &Conn{Conn: conn, Decoder: json.NewDecoder(conn)}
}

// Encode sends one message. It is safe for concurrent use, because each is a single write.
func (c *Conn) Encode(message any) error { return json.NewEncoder(c.Conn).Encode(message) }
