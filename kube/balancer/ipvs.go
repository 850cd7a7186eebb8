package balancer

import "net"

// ipvsLink is where kube-proxy, in IPVS mode, puts every published address that is not the host's
// own. The ipMode Proxy would stop that, but in it kube-proxy carries no traffic either.
const ipvsLink = "kube-ipvs0"

func hostUsesIPVS() bool {
	_, err := net.InterfaceByName(ipvsLink)
	return err == nil
}
