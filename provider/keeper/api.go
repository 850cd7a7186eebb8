package keeper

import (
	"context"
	"errors"
	"log/slog"
	"syscall"

	"github.com/vkubelet/vkubelet/provider"
)

// Config sets up a Client.
type Config struct {
	StateDir string
	Log      *slog.Logger
	// Changed says that State(id) may differ; with an empty id, that any may.
	Changed func(id string)
}

// Client is the agent's handle on the keeper.
type Client struct{}

// Member identifies the processes of a running task.
type Member struct {
	PID    int
	Marker string
}

func Main(args []string, stateDir func() (string, error)) int { return 1 }
func SealDescriptors() error                                  { return errors.ErrUnsupported }
func Open(Config) (*Client, error)                            { return nil, errors.ErrUnsupported }
func (c *Client) Run(ctx context.Context) error               { return errors.ErrUnsupported }
func (c *Client) Start(ctx context.Context, spec Spec) error  { return errors.ErrUnsupported }
func (c *Client) State(id string) (State, error)              { return State{}, errors.ErrUnsupported }
func (c *Client) Signal(ctx context.Context, id string, sig syscall.Signal) error {
	return errors.ErrUnsupported
}
func (c *Client) Attach(ctx context.Context, id string, streams provider.Streams) error {
	return errors.ErrUnsupported
}
func (c *Client) Remove(ctx context.Context, id string) error { return errors.ErrUnsupported }
func (c *Client) List() ([]string, error)                     { return nil, errors.ErrUnsupported }
func Exec(ctx context.Context, spec Spec, streams provider.Streams) error {
	return errors.ErrUnsupported
}
func Members(tasks []Member) ([][]int, error) { return nil, errors.ErrUnsupported }
func KillUser(uid uint32) error               { return errors.ErrUnsupported }
