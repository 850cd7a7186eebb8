package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"strings"
	"sync"
	"time"
	"unicode"

	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// Each try costs the API server a connection, and a new gateway is dialled at once anyway.
	firstRedial, lastRedial = time.Second, 5 * time.Second
	// quietPeriod is how long a failure goes unreported. The gateway may not have seen a new key yet, or be changing leaders.
	quietPeriod = 2 * time.Second
)

// The reasons of the Node's events.
const (
	reasonLinked      = "GatewayLinked"
	reasonUnavailable = "GatewayUnavailable"
	reasonNoPort      = "GatewayPortsExhausted"
)

// Node is what a link needs of its Node. No function may block.
type Node struct {
	Name string
	// Advertise gets the kubelet API's place at the gateway, or the zero value for the direct path.
	Advertise func(netip.AddrPort)
	Event     func(eventType, reason, message string)
	Log       *slog.Logger
}

// link keeps one Node connected.
type link struct {
	group *Group
	node  Node
	// registered is notified for each new Node object.
	registered                 kube.Signal
	kubeletStreams, podStreams *semaphore.Weighted

	mu sync.Mutex
	// session is nil while the link is down, and failure says why. up is closed when it comes up.
	session *tunnel.Session
	failure error
	up      chan struct{}

	// reportedFailure is the last cause that run reported since the link was up.
	reportedFailure string
}

func newLink(group *Group, node Node) *link {
	return &link{
		group: group, node: node, registered: kube.NewSignal(),
		kubeletStreams: semaphore.NewWeighted(maxKubeletStreams), podStreams: semaphore.NewWeighted(maxPodStreams),
		failure: errors.New("the link to the gateway is not up yet"), up: make(chan struct{}),
	}
}

func (l *link) run(ctx context.Context, dialPod podDialer) {
	// The gateway knows a key only from its Node.
	select {
	case <-l.registered:
	case <-ctx.Done():
		return
	}
	backoff, downSince := kube.Backoff(firstRedial, lastRedial), time.Now()
	for ctx.Err() == nil {
		record, outdated, err := l.group.records.current()
		attempt, cancel := l.attemptContext(ctx, outdated)
		var session *tunnel.Session
		if err == nil {
			session, err = l.connect(attempt, record, dialPod)
		}
		if err == nil {
			upSince := time.Now()
			err = l.serve(attempt, session, dialPod)
			// A link that is dropped again and again backs off like one that fails.
			if downSince = time.Now(); downSince.Sub(upSince) > lastRedial {
				backoff = kube.Backoff(firstRedial, lastRedial)
			}
		}
		if attempt.Err() == nil {
			l.set(nil, err)
			if time.Since(downSince) >= quietPeriod {
				l.reportFailure(err)
				// Its cluster IP is free, and the API server would call whichever Service takes it.
				if errors.Is(err, errNotInstalled) {
					l.node.Advertise(netip.AddrPort{})
				}
			}
		}
		if !kube.Sleep(attempt, backoff.Step()) {
			backoff, downSince = kube.Backoff(firstRedial, lastRedial), time.Now()
		}
		cancel()
	}
}

// attemptContext ends when the link is to be made afresh at once: to another gateway, or for a new Node object.
func (l *link) attemptContext(ctx context.Context, outdated <-chan struct{}) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case <-ctx.Done():
		case <-outdated:
			cancel(errors.New("the gateway has been replaced"))
		case <-l.registered:
			cancel(errors.New("the Node has been registered again"))
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

// connect also decides which path to the kubelet API the Node advertises.
func (l *link) connect(ctx context.Context, record gateway.Record, dialPod podDialer) (*tunnel.Session, error) {
	g := l.group
	if record.Node == l.node.Name {
		l.node.Advertise(netip.AddrPort{})
		return nil, fmt.Errorf("the gateway runs on this node, which cannot depend on it and so advertises its direct path; move it with `kubectl -n %s delete pod %s`",
			g.opts.Namespace, record.Pod)
	}
	if err := g.dials.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	conn, welcome, err := g.dialer.dial(ctx, record, gateway.Hello{Node: l.node.Name, KubeletAPI: g.opts.KubeletAPI, DialsPods: dialPod != nil})
	g.dials.Release(1)
	switch {
	case err != nil:
		return nil, err
	case !g.opts.KubeletAPI:
	case welcome.KubeletPort <= 0 || welcome.KubeletPort > math.MaxUint16:
		l.node.Advertise(netip.AddrPort{})
		l.node.Log.Warn("the gateway has no kubelet port left, so the Node advertises its direct path")
		l.node.Event(v1.EventTypeWarning, reasonNoPort, "The gateway has no port left, so the Node advertises its direct path. Widen VKUBELET_GATEWAY_KUBELET_PORTS.")
	default:
		l.node.Advertise(netip.AddrPortFrom(record.Address, uint16(welcome.KubeletPort)))
	}
	l.reportedFailure = ""
	l.node.Log.Info("linked to the gateway", "pod", g.opts.Namespace+"/"+record.Pod, "address", record.Address, "port", welcome.KubeletPort)
	l.node.Event(v1.EventTypeNormal, reasonLinked, "Linked to the gateway.")
	return tunnel.Client(conn, g.budget), nil
}

// serve returns why the session has ended. It does not wait for the streams' handlers, which a provider could hold up.
func (l *link) serve(ctx context.Context, session *tunnel.Session, dialPod podDialer) error {
	l.set(session, nil)
	go func() {
		_ = tunnel.Serve(session, func(ctx context.Context, request gateway.Request, call tunnel.Call) {
			if err := l.handle(ctx, dialPod, request, call); err != nil {
				l.node.Log.Debug("refused a connection from the gateway", "target", request.Target, "uid", request.Pod, "port", request.Port, "error", err)
				call.Refuse(err)
			}
		})
	}()
	err := errors.New("the connection to the gateway has ended")
	select {
	case <-session.Context().Done():
	case <-ctx.Done(): // which closes the connection
		err = context.Cause(ctx)
	}
	l.set(nil, err)
	if !errors.Is(err, context.Canceled) {
		l.node.Log.Info("lost the link to the gateway", "error", err)
	}
	return err
}

func (l *link) set(session *tunnel.Session, failure error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if session != nil {
		close(l.up)
		l.up = make(chan struct{})
	}
	l.session, l.failure = session, failure
}

func (l *link) state() (session *tunnel.Session, up <-chan struct{}, failure error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.session, l.up, l.failure
}

// await returns the session, or why there was none within the timeout.
func (l *link) await(ctx context.Context, timeout time.Duration) (*tunnel.Session, error) {
	for expired := time.After(timeout); ; {
		session, up, _ := l.state()
		if session != nil && session.Context().Err() == nil {
			return session, nil
		}
		select {
		case <-up:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-expired:
			session, _, failure := l.state()
			return session, failure
		}
	}
}

func (l *link) reportFailure(err error) {
	// Numbers, such as the local port, differ between two tries that fail for one cause.
	cause := strings.Join(strings.FieldsFunc(err.Error(), unicode.IsDigit), "")
	if cause != l.reportedFailure {
		l.reportedFailure = cause
		l.node.Log.Warn("no link to the gateway; retrying", "error", err)
		l.node.Event(v1.EventTypeWarning, reasonUnavailable, "No link to the gateway: "+err.Error())
	}
}
