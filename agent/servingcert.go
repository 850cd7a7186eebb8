package agent

import (
	"context"
	"crypto/tls"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/vkubelet/vkubelet/httpapi"
	"github.com/vkubelet/vkubelet/kube/join"
)

// servingCertificate is the kubelet API's: a given one, one from a CSR, or a self-signed one.
type servingCertificate struct {
	node    *servedNode
	current atomic.Pointer[tls.Certificate]
}

// newServingCertificate keeps the certificate current for the rest of the agent's life. It waits for no approval.
func (n *servedNode) newServingCertificate() (*servingCertificate, error) {
	a, s := n.agent, &servingCertificate{node: n}
	address, _ := n.gatewayAddress()
	if err := s.choose(address); err != nil {
		return nil, err
	}
	if a.Config.CertFile != "" {
		a.reloadPair("serving", string(a.Config.CertFile), string(a.Config.KeyFile), s.current.Load, func(cert *tls.Certificate) {
			address, _ := n.gatewayAddress()
			s.current.Store(cert)
			s.warnIfLacking(address)
		})
	}
	a.launch("serving certificate", func(ctx context.Context) error { s.follow(ctx, address); return nil })
	return s, a.publishExpiry("serving", s.current.Load)
}

func (s *servingCertificate) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return s.current.Load(), nil
}

// request is for the host's addresses, and the gateway's if that is valid.
func (s *servingCertificate) request(gateway netip.Addr) join.Serving {
	a := s.node.agent
	request := join.Serving{Client: s.node.client, Dir: a.Config.PKIDir(), NodeName: a.Config.NodeName, Log: a.Log}
	addresses := a.Config.NodeIPs(s.node.ip)
	if gateway.IsValid() && !slices.Contains(addresses, gateway) {
		addresses = append(addresses, gateway)
	}
	for _, address := range addresses {
		request.IPs = append(request.IPs, address.AsSlice())
	}
	return request
}

// choose serves the best certificate that can be had at once.
func (s *servingCertificate) choose(gateway netip.Addr) (err error) {
	config := s.node.agent.Config
	if config.ServingCert != nil {
		s.current.CompareAndSwap(nil, config.ServingCert)
		s.warnIfLacking(gateway)
		return nil
	}
	var cert *tls.Certificate
	if config.ServingCertCSR {
		// One that lacks the gateway's address is still better than a self-signed one.
		cert = s.request(netip.Addr{}).Stored()
	}
	if cert == nil {
		if cert, err = httpapi.SelfSigned(config.PKIDir(), config.NodeName, s.request(gateway).IPs); err != nil {
			return err
		}
	}
	s.current.Store(cert)
	return nil
}

// follow gets and renews the certificate of a CSR, and starts afresh whenever the gateway has another address.
func (s *servingCertificate) follow(ctx context.Context, gateway netip.Addr) {
	a := s.node.agent
	for {
		requesting, cancel := context.WithCancel(ctx)
		var renewal sync.WaitGroup
		if request := s.request(gateway); a.Config.ServingCertCSR {
			renewal.Go(func() { request.Run(requesting, s.current.Store) })
		}
		gateway = s.awaitMove(ctx, gateway)
		cancel()
		renewal.Wait()
		if ctx.Err() != nil {
			return
		}
		if err := s.choose(gateway); err != nil {
			a.Log.Error("the serving certificate lacks the gateway's address", "address", gateway, "error", err)
		}
	}
}

func (s *servingCertificate) awaitMove(ctx context.Context, from netip.Addr) netip.Addr {
	for {
		address, changed := s.node.gatewayAddress()
		if address != from {
			return address
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return from
		}
	}
}

func (s *servingCertificate) warnIfLacking(gateway netip.Addr) {
	if gateway.IsValid() && s.current.Load().Leaf.VerifyHostname(gateway.String()) != nil {
		s.node.agent.Log.Warn("the certificate in APISERVER_CERT_LOCATION lacks the gateway's address, so clients that verify it will fail; add the address to it",
			"address", gateway)
	}
}
