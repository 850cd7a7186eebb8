// Package homedns is the name server of offloaded pods. It answers for their own cluster's
// domain from the exported Services, and passes all other questions on.
package homedns

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// ttl is in seconds, and is CoreDNS's default for Services.
	ttl = 5
	// upstreamTimeout lets a second server answer within a resolver's usual five seconds.
	upstreamTimeout = 2 * time.Second
	// maxForwarded is the most questions that wait for another server at once.
	maxForwarded = 512
)

// Options say what a server knows.
type Options struct {
	// Domain is the cluster's, such as cluster.local. No question within it is passed on: where the
	// pod runs, the same name may be a stranger's.
	Domain string
	// Lookup returns nil for a Service that is not exported. The answers have its cluster IPs and its ports.
	Lookup func(types.NamespacedName) *v1.Service
	// Upstream are the servers for other names, in order.
	Upstream []netip.AddrPort
}

// Serve answers on both sockets until ctx ends, and then closes them.
func Serve(ctx context.Context, udp net.PacketConn, tcp net.Listener, opts Options) error {
	group, running := errgroup.WithContext(ctx)
	context.AfterFunc(running, func() { _, _ = udp.Close(), tcp.Close() })
	h := handler{opts, semaphore.NewWeighted(maxForwarded)}
	group.Go((&dns.Server{PacketConn: udp, Handler: h, UDPSize: dns.DefaultMsgSize}).ActivateAndServe)
	group.Go((&dns.Server{Listener: tcp, Handler: h}).ActivateAndServe)
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

type handler struct {
	Options
	forwarded *semaphore.Weighted
}

// ServeDNS gets only requests with one question: the library refuses the others.
func (h handler) ServeDNS(w dns.ResponseWriter, request *dns.Msg) {
	network := w.LocalAddr().Network()
	var reply *dns.Msg
	var err error
	if dns.IsSubDomain(dns.Fqdn(h.Domain), request.Question[0].Name) {
		reply = h.answer(request)
	} else if reply, err = h.forward(network, request); err != nil {
		reply = new(dns.Msg).SetRcode(request, dns.RcodeServerFailure)
	}
	size := dns.MaxMsgSize
	if network == "udp" {
		size = dns.MinMsgSize
		if extension := request.IsEdns0(); extension != nil {
			size = int(extension.UDPSize())
		}
	}
	reply.Truncate(size)
	_ = w.WriteMsg(reply) // the client asks again
}

// answer knows the names service.namespace.svc and _port._tcp.service.namespace.svc.
func (h handler) answer(request *dns.Msg) *dns.Msg {
	question := request.Question[0]
	reply := new(dns.Msg).SetRcode(request, dns.RcodeNameError)
	reply.Authoritative, reply.RecursionAvailable = true, true

	suffix := dns.CanonicalName("svc." + h.Domain)
	name, found := strings.CutSuffix(dns.CanonicalName(question.Name), "."+suffix)
	labels := strings.Split(name, ".")
	if !found || len(labels) != 2 && (len(labels) != 4 || labels[1] != "_tcp") {
		return reply
	}
	service := h.Lookup(types.NamespacedName{Name: labels[len(labels)-2], Namespace: labels[len(labels)-1]})
	if service == nil {
		return reply
	}

	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttl}
	for _, port := range service.Spec.Ports {
		if len(labels) == 2 || labels[0] == "_"+port.Name {
			reply.Rcode = dns.RcodeSuccess
			if question.Qtype == dns.TypeSRV {
				target := strings.Join(labels[len(labels)-2:], ".") + "." + suffix
				reply.Answer = append(reply.Answer, &dns.SRV{Hdr: header, Weight: 100, Port: uint16(port.Port), Target: target})
			}
		}
	}
	for _, text := range service.Spec.ClusterIPs {
		switch ip, err := netip.ParseAddr(text); {
		case err != nil || len(labels) != 2:
		case ip.Is4() && question.Qtype == dns.TypeA:
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: ip.AsSlice()})
		case ip.Is6() && question.Qtype == dns.TypeAAAA:
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: ip.AsSlice()})
		}
	}
	return reply
}

// forward tries the next server after a failure or a refusal, as a resolver would.
func (h handler) forward(network string, request *dns.Msg) (reply *dns.Msg, err error) {
	if !h.forwarded.TryAcquire(1) {
		return nil, errors.New("too many questions wait")
	}
	defer h.forwarded.Release(1)
	// Our own answers have no cookie, and c-ares drops such answers from a server that has once passed it one.
	if extension := request.IsEdns0(); extension != nil {
		extension.Option = nil
	}
	client := dns.Client{Net: network, Timeout: upstreamTimeout}
	err = errors.New("there is no other server")
	for _, server := range h.Upstream {
		reply, _, err = client.Exchange(request, server.String())
		if err == nil && reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			break
		}
	}
	return reply, err
}
