package relay

import (
	"context"
	"net"
	"net/netip"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/vkubelet/vkubelet/provider/homedns"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// A pod asks before its address is known, so strangers' questions cannot simply be dropped. Each address has this rate.
	strangerQuestionsPerSecond, strangerQuestionBurst = 100, 200
	maxStrangers                                      = 4096
	// These bound the TCP connections to the name server: of each address, and of all pods or all strangers.
	maxSourceDNSConnections, maxDNSConnections = 32, 512
)

// ServeDNS answers for the home cluster's domain from the table, and passes other questions on, until ctx ends.
func (s *Server) ServeDNS(ctx context.Context, udp net.PacketConn, tcp net.Listener, domain string, upstream []netip.AddrPort) error {
	questions := limitedPackets{udp, s, lru.New(maxStrangers)}
	connections := limitedListener{
		Listener: tcp, server: s,
		pods:      NewLimiter[netip.Addr](maxSourceDNSConnections, maxDNSConnections),
		strangers: NewLimiter[netip.Addr](maxSourceDNSConnections, maxDNSConnections),
	}
	return homedns.Serve(ctx, questions, connections, homedns.Options{Domain: domain, Lookup: s.lookup, Upstream: upstream})
}

func (s *Server) lookup(name types.NamespacedName) *v1.Service {
	if table := s.table.Load(); table != nil {
		return table.services[name]
	}
	return nil
}

type limitedPackets struct {
	net.PacketConn
	server *Server
	// strangers has a rate.Limiter for each address.
	strangers *lru.Cache
}

func (l limitedPackets) ReadFrom(p []byte) (int, net.Addr, error) {
	for {
		n, from, err := l.PacketConn.ReadFrom(p)
		if err != nil || l.allows(sourceOf(from)) {
			return n, from, err
		}
	}
}

func (l limitedPackets) allows(source netip.Addr) bool {
	if !l.server.isStranger(source) {
		return true
	}
	limiter, found := l.strangers.Get(source)
	if !found {
		limiter = rate.NewLimiter(strangerQuestionsPerSecond, strangerQuestionBurst)
		l.strangers.Add(source, limiter)
	}
	return limiter.(*rate.Limiter).Allow()
}

type limitedListener struct {
	net.Listener
	server          *Server
	pods, strangers *Limiter[netip.Addr]
}

func (l limitedListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		source, limiter := sourceOf(conn.RemoteAddr()), l.pods
		if l.server.isStranger(source) {
			limiter = l.strangers
		}
		if release, ok := limiter.Acquire(source); ok {
			return &limitedConn{conn, release}, nil
		}
		tunnel.Abort(conn)
	}
}

// limitedConn is used by pointer, as the name server keys a map with it.
type limitedConn struct {
	net.Conn
	release func()
}

func (l *limitedConn) Close() error {
	l.release()
	return l.Conn.Close()
}
