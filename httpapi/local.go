package httpapi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/unixsocket"
)

// The socket has a private folder, because others may pass through the state directory,
// and a socket's own mode can only be set once it exists.
const localDir, localSocket = "local", "agent.sock"

// ListenLocal creates the socket of the local commands, in place of any that a killed agent left.
// The caller must hold the state directory's lock. Closing the listener removes the socket.
func ListenLocal(stateDir string) (net.Listener, error) {
	dir := filepath.Join(stateDir, localDir)
	listener, err := listenPrivately(dir)
	if err != nil {
		return nil, fmt.Errorf("cannot create the local commands' socket in %s: %w", dir, err)
	}
	return localListener{listener, sync.OnceValue(func() error { return errors.Join(listener.Close(), os.RemoveAll(dir)) })}, nil
}

func listenPrivately(dir string) (net.Listener, error) {
	if err := os.RemoveAll(dir); err != nil {
		return nil, err
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	listener, err := unixsocket.Listen(dir, localSocket)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(filepath.Join(dir, localSocket), 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// localListener closes only once, so that it never removes the next agent's socket.
type localListener struct {
	net.Listener
	close func() error
}

func (l localListener) Close() error { return l.close() }

// DialLocal connects to the agent that holds the state directory.
func DialLocal(ctx context.Context, stateDir string) (net.Conn, error) {
	return unixsocket.Dial(ctx, filepath.Join(stateDir, localDir), localSocket)
}

// LocalOptions configures the local commands' socket.
type LocalOptions struct {
	Pods Pods
	// Provider returns nil until the provider is open.
	Provider func() provider.Provider
	// Images is nil if the provider keeps none. It is called whether or not the provider is open.
	Images provider.ImageStore
	Log    *slog.Logger
}

// local serves the kubelet API's pods, logs and exec, and the provider's images.
type local struct {
	LocalOptions
	// kubelet has no provider. Each request gets a copy that has.
	kubelet kubelet
}

type connKey struct{}

// ServeLocal serves the local commands on a listener from ListenLocal, to this process's
// user and to root. It ends as ServeKubelet does.
func ServeLocal(ctx context.Context, listener net.Listener, opts LocalOptions) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stopped, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	l := &local{LocalOptions: opts, kubelet: kubelet{
		KubeletOptions: KubeletOptions{Pods: opts.Pods, Log: opts.Log},
		stopping:       ctx, stopped: stopped, streams: semaphore.NewWeighted(maxStreams),
	}}

	server := newServer(ctx, nil, opts.Log)
	server.Handler = l.routes() // with no limit on bodies, as an archive of images is one
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	}
	return serveUntil(ctx, server, func() error { return server.Serve(listener) }, l.kubelet.shutdown(server))
}

func (l *local) routes() http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, h handler) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			err := checkPeer(r)
			if err == nil {
				err = h(w, r)
			}
			if err != nil {
				l.kubelet.refuse(w, r, err)
			}
		})
	}
	// Only streams are counted, so that the lists can be had however many are open.
	stream := l.kubelet.counted
	route("GET /pods", l.pods)
	route("GET /containerLogs/{namespace}/{pod}/{container}", stream(l.withProvider((*kubelet).containerLogs)))
	route("POST /exec/{namespace}/{pod}/{container}", stream(l.withProvider((*kubelet).exec)))
	route("GET /images", l.withImages(l.listImages))
	route("POST /images", stream(l.importImages))
	route("DELETE /images", l.withImages(l.removeImage))
	route("/", notServed)
	return mux
}

// checkPeer holds even if someone has loosened the socket's mode.
func checkPeer(r *http.Request) error {
	uid, err := unixsocket.PeerUser(r.Context().Value(connKey{}).(*net.UnixConn))
	if err != nil {
		return fmt.Errorf("cannot tell the client's user: %w", err)
	}
	if owner := os.Geteuid(); uid != owner && uid != 0 {
		return refusef(http.StatusForbidden, "the agent serves only root and its own user (%d), and this is user %d: try sudo", owner, uid)
	}
	return nil
}

func notOpen() error {
	return refusef(http.StatusServiceUnavailable, "the agent does not know its pods yet: it is starting, waiting for the API server, or a standby; its log says which")
}

func (l *local) pods(w http.ResponseWriter, r *http.Request) error {
	if l.Provider() == nil && len(l.Pods.Pods()) == 0 {
		return notOpen()
	}
	return l.kubelet.pods(w, r)
}

func (l *local) withProvider(h func(*kubelet, http.ResponseWriter, *http.Request) error) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		k := l.kubelet
		if k.Provider = l.Provider(); k.Provider == nil {
			return notOpen()
		}
		return h(&k, w, r)
	}
}
