package relay

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// linkWait lets a connection outlast a quick restart of the agent.
	linkWait     = 5 * time.Second
	dialTimeout  = 10 * time.Second
	maxTableSize = 16 << 20
	// acceptPause follows a failure to accept, as for lack of file descriptors.
	acceptPause = 100 * time.Millisecond
)

// Server carries connections between pods and the agent.
type Server struct {
	// host is where the ports for Services are bound. It is empty for all addresses.
	host string
	log  *slog.Logger
	// The agent applies the stated limits, and tells the pod. Those here are higher, and bound what waits for it.
	pods, strangers *Limiter[netip.Addr]
	// table is nil until an agent has pushed one, and hasTable is closed then.
	table    atomic.Pointer[indexedTable]
	hasTable chan struct{}

	mu sync.Mutex
	// session is the latest, and replaced is closed when another takes its place.
	session   *tunnel.Session
	replaced  chan struct{}
	listeners map[int32]net.Listener
}

type indexedTable struct {
	services map[types.NamespacedName]*v1.Service
	pods     sets.Set[netip.Addr]
}

// NewServer returns one that binds the ports for Services on host, or on all addresses if that is empty.
func NewServer(host string, log *slog.Logger) *Server {
	return &Server{
		host: host, log: log,
		pods:      NewLimiter[netip.Addr](2*MaxPodConnections, 2*MaxConnections),
		strangers: NewLimiter[netip.Addr](MaxPodConnections, MaxConnections),
		hasTable:  make(chan struct{}), replaced: make(chan struct{}), listeners: map[int32]net.Listener{},
	}
}

// Serve accepts the agent's links until ctx ends, and then closes links. A new one replaces the last.
func (s *Server) Serve(ctx context.Context, links net.Listener) {
	context.AfterFunc(ctx, func() { _ = links.Close() })
	acceptAll(links, func(conn net.Conn) { go s.serveLink(ctx, conn) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeListenersLocked(nil)
}

func acceptAll(listener net.Listener, handle func(net.Conn)) {
	for {
		switch conn, err := listener.Accept(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptPause)
		default:
			handle(conn)
		}
	}
}

func (s *Server) serveLink(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := answerGreeting(conn); err != nil {
		s.log.Warn("refused a link", "error", err)
		return
	}
	session := tunnel.Server(conn, tunnel.NewBudget(windowBudget))
	s.mu.Lock()
	before := s.session
	s.session = session
	close(s.replaced)
	s.replaced = make(chan struct{})
	s.mu.Unlock()
	if before != nil {
		_ = before.Close()
	}

	s.log.Info("the agent has linked")
	err := tunnel.Serve(session, func(linked context.Context, asked order, call tunnel.Call) {
		if asked.Table {
			stream := call.Accept()
			_ = tunnel.SendAnswer(stream, struct{}{}, s.receiveTable(ctx, session, stream))
		} else {
			dialPod(linked, asked.Dial, call)
		}
	})
	s.log.Info("the agent's link has ended", "error", err)
}

func answerGreeting(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(requestTimeout)) // it fails only on a closed connection
	theirs, err := tunnel.Receive[greeting](conn)
	if err == nil && theirs.Version != Version {
		err = fmt.Errorf("the relay speaks version %d and the agent %d: VKUBELET_REMOTE_RELAY_IMAGE must be of the agent's release", Version, theirs.Version)
	}
	return errors.Join(err, tunnel.SendAnswer(conn, greeting{Version}, err), conn.SetDeadline(time.Time{}))
}

func dialPod(ctx context.Context, pod netip.AddrPort, call tunnel.Call) {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", pod.String())
	if err != nil {
		call.Refuse(err)
		return
	}
	tunnel.Splice(ctx, call.Accept(), conn)
}

// receiveTable binds the table's ports before its names are answered.
func (s *Server) receiveTable(ctx context.Context, from *tunnel.Session, stream io.Reader) error {
	var table Table
	if err := json.NewDecoder(io.LimitReader(stream, maxTableSize)).Decode(&table); err != nil {
		return fmt.Errorf("read the table: %w", err)
	}
	indexed := &indexedTable{services: map[types.NamespacedName]*v1.Service{}, pods: sets.New(table.Pods...)}
	ports := sets.New[int32]()
	for _, export := range table.Exports {
		indexed.services[export.Service] = export.AsService()
		for _, port := range export.Ports {
			ports.Insert(port.RelayPort)
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session != from || ctx.Err() != nil {
		return errors.New("the link has ended")
	}
	s.closeListenersLocked(ports)
	for port := range ports {
		if s.listeners[port] != nil {
			continue
		}
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(s.host, strconv.Itoa(int(port))))
		if err != nil {
			return err
		}
		s.listeners[port] = listener
		go acceptAll(listener, func(conn net.Conn) { s.admit(ctx, conn, port) })
	}
	if s.table.Swap(indexed) == nil {
		close(s.hasTable)
	}
	return nil
}

// AsService returns the Service as the node's pods see it.
func (e Export) AsService() *v1.Service {
	service := &v1.Service{Spec: v1.ServiceSpec{ClusterIP: e.Address, ClusterIPs: []string{e.Address}}}
	service.Namespace, service.Name = e.Service.Namespace, e.Service.Name
	for _, port := range e.Ports {
		service.Spec.Ports = append(service.Spec.Ports, v1.ServicePort{Name: port.Name, Port: port.Port})
	}
	return service
}

func (s *Server) closeListenersLocked(except sets.Set[int32]) {
	for port, listener := range s.listeners {
		if !except.Has(port) {
			_ = listener.Close()
			delete(s.listeners, port)
		}
	}
}

// isStranger is false for every address until there is a table.
func (s *Server) isStranger(source netip.Addr) bool {
	table := s.table.Load()
	return table != nil && !table.pods.Has(source)
}

func sourceOf(address net.Addr) netip.Addr {
	source, _ := netip.ParseAddrPort(address.String()) // a socket's address always parses
	return source.Addr().Unmap()
}

// admit does not block.
func (s *Server) admit(ctx context.Context, conn net.Conn, port int32) {
	caller := Caller{Source: sourceOf(conn.RemoteAddr()), RelayPort: port}
	limiter := s.pods
	if s.isStranger(caller.Source) {
		limiter = s.strangers
	}
	release, ok := limiter.Acquire(caller.Source)
	if !ok {
		tunnel.Abort(conn)
		return
	}
	go func() {
		defer release()
		session, stream, err := s.open(ctx, caller)
		if err != nil {
			tunnel.Abort(conn)
			return
		}
		if limiter == s.strangers {
			release() // it was a pod too new for the table
		}
		tunnel.Splice(session.Context(), conn, stream)
	}()
}

func (s *Server) open(ctx context.Context, caller Caller) (*tunnel.Session, *tunnel.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, AddressWait+requestTimeout)
	defer cancel()
	for giveUp := time.After(linkWait); ; {
		s.mu.Lock()
		session, replaced := s.session, s.replaced
		s.mu.Unlock()
		// A port is bound only for a session's table, so there has been one.
		stream, err := tunnel.Open(ctx, session, caller)
		if _, refused := errors.AsType[*tunnel.Refusal](err); err == nil || refused {
			return session, stream, err
		}
		select {
		case <-replaced:
		case <-giveUp:
			return nil, nil, err
		}
	}
}
