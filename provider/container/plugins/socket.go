package plugins

import (
	"context"
	"errors"
	"io/fs"
	"math"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

const (
	// A socket appears just before its plugin listens, so the first retry comes soon.
	firstRetry, lastRetry = 50 * time.Millisecond, 2 * time.Minute
	// maxRedial is short, since a driver that restarts keeps its registration, and a local dial costs little.
	maxRedial = 2 * time.Second
)

// Dial returns a client of a plugin's socket. It connects on first use, and again after a restart of the plugin.
func Dial(socket string) (*grpc.ClientConn, error) {
	dir, name := filepath.Split(strings.TrimPrefix(socket, "unix://"))
	redial := backoff.DefaultConfig
	redial.BaseDelay, redial.MaxDelay = firstRetry, maxRedial
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: callTimeout}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return unixsocket.Dial(ctx, dir, name) }))
}

// Serve answers on a socket inside the folder until ctx ends. While Watch runs, a socket that is deleted comes back.
// prepare, unless it is nil, is called each time just before the socket appears.
func (d *Dir) Serve(ctx context.Context, socket string, prepare func(), register func(*grpc.Server)) error {
	return d.keepTrying(ctx, d.Path(socket), func() error {
		dir, name := filepath.Split(d.Path(socket))
		if err := os.MkdirAll(dir, folderMode); err != nil {
			return err
		}
		if d.answers(filepath.Split(socket)) {
			return errKubelet
		}
		if err := os.Remove(d.Path(socket)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if prepare != nil {
			prepare()
		}
		listener, err := unixsocket.Listen(dir, name)
		if err != nil {
			return err
		}
		serving, end := context.WithCancel(ctx)
		defer end()
		d.mu.Lock()
		d.servers[d.Path(socket)] = end
		d.mu.Unlock()
		d.endDeletedServers()

		server := grpc.NewServer(grpc.WaitForHandlers(true))
		defer server.Stop()
		register(server)
		defer context.AfterFunc(serving, server.Stop)()
		return server.Serve(listener)
	})
}

func (d *Dir) endDeletedServers() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for path, end := range d.servers {
		if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
			d.log.Warn("a socket of the node's was deleted, and is made again", "path", path)
			delete(d.servers, path)
			end()
		}
	}
}

// keepTrying repeats work until ctx ends, and logs each new error. No failure of a plugin stops the node.
func (d *Dir) keepTrying(ctx context.Context, path string, work func() error) error {
	if !d.claimed() {
		return nil
	}
	delay := wait.Backoff{Duration: firstRetry, Factor: 2, Cap: lastRetry, Steps: math.MaxInt}
	last := errors.New("")
	for ctx.Err() == nil {
		if err := work(); err != nil && ctx.Err() == nil && err.Error() != last.Error() {
			d.log.Warn("a plugin's socket does not work", "path", path, "error", err)
			last = err
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay.Step()):
		}
	}
	return nil
}
