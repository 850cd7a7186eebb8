//go:build linux

package exports

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/homedns"
	"github.com/vkubelet/vkubelet/provider/slurm/egress"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

const (
	// maxPorts bounds the listeners, which count against the pod's memory.
	maxPorts                   = 1024
	dnsPort, maxDNSConnections = 53, 64
	// acceptPause follows a failure to accept, such as for want of descriptors.
	acceptPause = 100 * time.Millisecond
)

// Options are what a Server needs of its job.
type Options struct {
	// Namespace is the pod's, and Domain the cluster's.
	Namespace, Domain string
	// Upstream are the name servers for all other names, as the pod reaches them.
	Upstream []string
	// Carry joins a connection of the pod's to a Service until it ends. After an error the connection is reset.
	Carry func(ctx context.Context, conn net.Conn, service types.NamespacedName, port int32) error
	Event func(provider.Event)
	Log   *slog.Logger
}

// Server stands for the exported Services in the network of this process, which is the pod's.
type Server struct {
	options Options
	network *network
	// names has each Service with its one address.
	names atomic.Pointer[map[types.NamespacedName]spool.Service]

	listeners map[servicePort]*net.TCPListener
	// problems have had their events.
	problems sets.Set[string]

	connections      *semaphore.Weighted
	failures, limits rate.Sometimes
}

type servicePort struct {
	service types.NamespacedName
	address netip.AddrPort
}

// Start serves names at egress.NameServerIP until ctx ends. Its error says what the kernel has refused.
func Start(ctx context.Context, options Options) (*Server, error) {
	network, err := newNetwork()
	if err != nil {
		return nil, err
	}
	s := &Server{
		options: options, network: network, listeners: map[servicePort]*net.TCPListener{},
		connections: semaphore.NewWeighted(link.MaxConnections),
		failures:    rate.Sometimes{Interval: time.Minute}, limits: rate.Sometimes{Interval: 10 * time.Minute},
	}
	s.names.Store(new(map[types.NamespacedName]spool.Service))
	if err := s.serveNames(ctx); err != nil {
		network.close()
		return nil, err
	}
	return s, nil
}

func (s *Server) serveNames(ctx context.Context) error {
	address := netip.AddrPortFrom(netip.MustParseAddr(egress.NameServerIP), dnsPort)
	if err := s.network.add(address.Addr()); err != nil {
		return err
	}
	udp, err := s.network.listenUDP(address)
	if err != nil {
		return err
	}
	tcp, err := s.network.listenTCP(address)
	if err != nil {
		return errors.Join(err, udp.Close())
	}
	options := homedns.Options{Domain: s.options.Domain, Lookup: s.lookup}
	for _, server := range s.options.Upstream {
		if ip, err := netip.ParseAddr(server); err == nil && ip != address.Addr() {
			options.Upstream = append(options.Upstream, netip.AddrPortFrom(ip, dnsPort))
		}
	}
	go func() {
		if err := homedns.Serve(ctx, udp, netutil.LimitListener(tcp, maxDNSConnections), options); err != nil {
			s.warn(ReasonUnreachable, "The job's name server has stopped: "+err.Error())
		}
	}()
	return nil
}

func (s *Server) lookup(name types.NamespacedName) *v1.Service {
	exported, found := (*s.names.Load())[name]
	if !found {
		return nil
	}
	service := &v1.Service{Spec: v1.ServiceSpec{ClusterIPs: exported.ClusterIPs}}
	for _, port := range exported.Ports {
		service.Spec.Ports = append(service.Spec.Ports, v1.ServicePort{Name: port.Name, Port: port.Port})
	}
	return service
}

// Set makes these the Services that the pod reaches. Open connections are left to the gateway. Calls must not overlap.
func (s *Server) Set(ctx context.Context, services []spool.Service) {
	reachable, problems := choose(services, s.options.Namespace)
	names, wanted := map[types.NamespacedName]spool.Service{}, sets.New[servicePort]()
	for _, service := range reachable {
		names[nameOf(service)] = service
		for _, port := range service.Ports {
			wanted.Insert(servicePort{nameOf(service), netip.AddrPortFrom(netip.MustParseAddr(service.ClusterIPs[0]), uint16(port.Port))})
		}
	}
	// These go first, as an address may have passed to another Service.
	for port, listener := range s.listeners {
		if !wanted.Has(port) {
			listener.Close()
			delete(s.listeners, port)
		}
	}
	for port := range wanted {
		if err := s.listen(ctx, port); err != nil {
			problems.Insert(fmt.Sprintf("The pod cannot reach the Service %s: %v", port.service, err))
		}
	}
	s.names.Store(&names)
	for _, problem := range sets.List(problems.Difference(s.problems)) {
		s.warn(reasonSkipped, problem)
	}
	s.problems = problems
}

func nameOf(service spool.Service) types.NamespacedName {
	return types.NamespacedName{Namespace: service.Namespace, Name: service.Name}
}

// choose returns the Services that can be served, each with its IPv4 address alone, and says why the others cannot.
func choose(services []spool.Service, namespace string) (reachable []spool.Service, problems sets.Set[string]) {
	problems = sets.New[string]()
	// No other namespace can crowd out the pod's own.
	isOwn := func(service spool.Service) bool { return service.Namespace == namespace }
	own := slices.DeleteFunc(slices.Clone(services), func(service spool.Service) bool { return !isOwn(service) })
	ports, leftOut := 0, 0
	for _, service := range append(own, slices.DeleteFunc(slices.Clone(services), isOwn)...) {
		i := slices.IndexFunc(service.ClusterIPs, func(text string) bool {
			ip, _ := netip.ParseAddr(text)
			return ip.Is4()
		})
		switch {
		case i < 0:
			problems.Insert(fmt.Sprintf("The pod cannot reach the Service %s, which has no IPv4 address: a pod in a Slurm job has no IPv6", nameOf(service)))
		case ports+len(service.Ports) > maxPorts:
			if leftOut++; leftOut == 1 {
				problems.Insert(fmt.Sprintf("The pod cannot reach the Service %s, and perhaps others: a job listens at %d ports of Services at most", nameOf(service), maxPorts))
			}
		default:
			ports += len(service.Ports)
			service.ClusterIPs = service.ClusterIPs[i : i+1]
			reachable = append(reachable, service)
		}
	}
	return reachable, problems
}

func (s *Server) listen(ctx context.Context, port servicePort) error {
	if s.listeners[port] != nil {
		return nil
	}
	if err := s.network.add(port.address.Addr()); err != nil {
		return err
	}
	listener, err := s.network.listenTCP(port.address)
	if err != nil {
		return err
	}
	s.listeners[port] = listener
	go s.accept(ctx, listener, port)
	return nil
}

func (s *Server) accept(ctx context.Context, listener net.Listener, port servicePort) {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for {
		conn, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			s.logFailure(port, err)
			time.Sleep(acceptPause)
		case !s.connections.TryAcquire(1):
			s.limits.Do(func() {
				s.warn(ReasonLimit, fmt.Sprintf("A connection to the Service %s was reset: %v", port.service, link.ErrTooManyConnections))
			})
			tunnel.Abort(conn)
		default:
			go func() {
				defer s.connections.Release(1)
				if err := s.options.Carry(ctx, conn, port.service, int32(port.address.Port())); err != nil {
					s.logFailure(port, err)
					tunnel.Abort(conn)
				}
			}()
		}
	}
}

func (s *Server) logFailure(port servicePort, err error) {
	s.failures.Do(func() {
		s.options.Log.Warn("cannot connect the pod to a Service", "service", port.service.String(), "error", err)
	})
}

func (s *Server) warn(reason, message string) {
	s.options.Event(provider.Event{Warning: true, Reason: reason, Message: message})
}
