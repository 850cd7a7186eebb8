package node

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/provider"
)

// Describe is Controller.Node for an agent that has no API server. last is the last known Node, or nil.
func (s Settings) Describe(ctx context.Context, p Describer, last *v1.Node) (*v1.Node, provider.NodeInfo, error) {
	info, err := s.askProvider(ctx, p)
	if err != nil {
		return nil, info, err
	}
	s.ServerVersion = version.MustParseSemantic("0.0.0")
	return description{Settings: s, info: info}.compose(last, time.Now()), info, nil
}

// HostAddress picks the Node's address where no connection to the API server shows it: the first
// of the last known ones that the host still has, else that of the default route, else the loopback address.
func HostAddress(last []string) netip.Addr {
	own, _ := net.InterfaceAddrs() // with an error, the host has none of them
	for _, text := range last {
		isIt := func(address net.Addr) bool {
			prefix, err := netip.ParsePrefix(address.String())
			return err == nil && prefix.Addr().String() == text
		}
		if ip, err := netip.ParseAddr(text); err == nil && (ip.IsLoopback() || slices.ContainsFunc(own, isIt)) {
			return ip
		}
	}
	if routed, err := utilnet.ChooseHostInterface(); err == nil {
		ip, _ := netip.AddrFromSlice(routed)
		return ip.Unmap()
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}
